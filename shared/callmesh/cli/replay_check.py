"""`callmesh replay-check`."""

import sys
from typing import TYPE_CHECKING

import click

from callmesh.cli import options
from callmesh.cli.output import EXIT_FAILED, EXIT_USAGE, counted, fail, plain, print_rows, say

if TYPE_CHECKING:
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
    from callmesh.core.workflow.replay import check_open_runs
    from callmesh.loading import load_service

    service, mesh = load_service(target), options.inspector(settings)
    if service.name not in mesh.services():
        fail(f"service {service.name} has no state in namespace {settings.namespace}", EXIT_USAGE)
    directory, blobs = mesh.directory(), mesh.cluster.clients.storage.blobs
    checks = [
        check
        for rows in mesh.tables([service.name], journals=True).values()
        for check in check_open_runs(service, rows, directory, blobs.read if blobs else None)
    ]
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
