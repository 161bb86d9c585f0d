"""`callmesh topics resize`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from callmesh.cli import options
from callmesh.cli.output import counted, print_json, say

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector


@click.command()
@click.argument("service")
@click.argument("count", metavar="N", type=click.IntRange(1, 1000))
@click.option("--dry-run", is_flag=True, help="Only show what would move. Workers may be up.")
@options.output_option
@options.with_inspector
def resize(mesh: "Inspector", service: str, count: int, dry_run: bool, output: str) -> None:
    """Give a service N partitions, keeping its open runs, memory and duplicate window.

    Stop the service's workers first; calls to it wait. If this is interrupted, run it again.
    """
    from callmesh.kafka.resize import Resizer
    from callmesh.protocol.names import check_name

    try:
        check_name("service", service)
    except ValueError as error:
        raise click.UsageError(f"{error}; give its name, and not MODULE:SERVICE") from None
    resized = Resizer(mesh, service, count).run(dry_run=dry_run)
    change = f"from {resized.before} to {resized.after} partitions"
    moved = f"{counted(resized.rows, 'row')} and {counted(resized.messages, 'unread message')}"
    if output != "text":
        print_json(asdict(resized) | {"dry_run": dry_run}, output)
    elif resized.before == resized.after:
        say(f"Service {service} already has {counted(count, 'partition')}.")
    elif dry_run:
        first = f" First stop its {counted(resized.workers, 'worker')}." if resized.workers else ""
        say(f"Would take {service} {change}, moving {moved}.{first}")
    else:
        say(f"Took {service} {change}, moving {moved}. Start its workers again.")
