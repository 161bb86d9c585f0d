"""`callmesh backlog`."""

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from callmesh.cli import options
from callmesh.cli.output import age, print_rows, say

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector


@click.command()
@click.option("--tenants", is_flag=True, help="By tenant, for capabilities that have `fair_by`.")
@options.output_option
@options.with_inspector
def backlog(mesh: "Inspector", tenants: bool, output: str) -> None:
    """Count the requests that have not begun, and show the longest wait for each capability.

    No worker has read an unread request. A queued one waits because its capability is full or
    paused. A wait for a person, a signal or a timer is left out, and so is a call that is put off.
    """
    from callmesh.kafka.unread import read_unread
    from callmesh.views.backlog import backlogs_of
    from callmesh.views.runs import open_work

    if tenants:
        _print_tenants(mesh, output)
        return
    directory = mesh.directory()
    unread = read_unread(mesh.cluster, directory.registrations.values())
    tables = mesh.tables(mesh.services())
    runs = (view for home, rows in tables.items() for view in open_work(*home, rows))
    hold_ups = ((view.hold_up, 1) for view in runs if view.hold_up)
    backlogs = backlogs_of(unread, hold_ups, directory.paused, time.time())
    columns: dict[str, Any] = {name.upper(): name for name in ("capability", "unread", "queued")}
    columns["OLDEST WAIT"] = lambda row: age(row["since"])
    exactness = {"is_exact": not unread.beyond}
    rows = [{"capability": name, **asdict(each), **exactness} for name, each in backlogs.items()]
    print_rows(rows, output, columns, "Nothing is waiting.")
    for service, count in unread.beyond.items():
        say(f"{service} has up to {count:,} more unread, which were too many to count.")


def _print_tenants(mesh: "Inspector", output: str) -> None:
    from callmesh.views.tenants import tenants_of

    census = mesh.census()
    columns: dict[str, Any] = {name.upper(): name for name in ("capability", "tenant", "running")}
    columns["WAITING"] = lambda row: f"{row['waiting']}{'' if row['is_exact'] else '+'}"
    columns["NOTE"] = lambda row: "at its own limit" if row["is_limited"] else None
    rows = [load.model_dump() for load in tenants_of(census.standings)]
    print_rows(rows, output, columns, "No tenant has work running or waiting.")
    for service in census.down:
        say(f"No worker of {service} has answered, so any tenants of it are left out.")
