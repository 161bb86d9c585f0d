"""`callmesh replay-check`."""

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import click

from callmesh.cli import options
from callmesh.cli.output import EXIT_FAILED, EXIT_USAGE, counted, fail, plain, print_rows, say

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector
    from callmesh.protocol.rows import RunRow
    from callmesh.service import Service
    from callmesh.settings import Settings


@click.command("replay-check")
@click.argument("target", metavar="MODULE:SERVICE")
@options.output_option
@options.with_settings
def replay_check(target: str, settings: "Settings", output: str) -> None:
    """Try code against a service's open runs, changing nothing.

    Lists the runs that it would park or misread, and exits with 1 if there are any.
    """
    options.fix_hash_seed()
    from callmesh.loading import load_service

    service, mesh = load_service(target), options.inspector(settings)
    if service.name not in mesh.services():
        fail(f"service {service.name} has no state in namespace {settings.namespace}", EXIT_USAGE)
    checks = replay_open_runs(service, mesh, mesh.tables([service.name], journals=True).values())
    problems = [
        {"run_id": row.request.call_id, "capability": row.request.capability, "problem": problem}
        for row, problem in checks
        if problem
    ]
    if output == "text":
        for found in problems:
            click.echo(plain(f"{found['capability']} {found['run_id']}: {found['problem']}"))
    else:
        print_rows(problems, output, {}, "")
    say(f"Replayed {counted(len(checks), 'open run')}; {len(problems):,} would be parked.")
    sys.exit(EXIT_FAILED if problems else 0)


def replay_open_runs(
    service: "Service", mesh: "Inspector", tables: Iterable[Mapping[str, bytes]]
) -> list[tuple["RunRow", str | None]]:
    """Each open run in the service's tables, and why the code does not fit it."""
    from callmesh.core.workflow.replay import check_open_runs

    directory, blobs = mesh.directory(), mesh.cluster.clients.storage.blobs
    return [
        check
        for rows in tables
        for check in check_open_runs(service, rows, directory, blobs.read if blobs else None)
    ]
