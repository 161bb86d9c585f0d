"""`callmesh schedules`."""

import time
from typing import TYPE_CHECKING, Any

import click

from callmesh.cli import options
from callmesh.cli.output import (
    EXIT_USAGE,
    Row,
    age,
    duration,
    fail,
    print_fields,
    print_json,
    print_rows,
    to_json,
)

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector
    from callmesh.protocol.messages import ScheduleAction
    from callmesh.settings import Settings

_one_schedule = options.stack(
    click.argument("name"),
    click.option("--service", help="If two services declare a schedule with this name."),
)
_wait_option = click.option(
    "--wait",
    type=click.FloatRange(0),
    default=30,
    show_default=True,
    help="Seconds to wait for a worker that is up to take it.",
)


@click.group()
def schedules() -> None:
    """Call capabilities on a timetable.

    While a service has no worker, a change to its schedules waits in Kafka for one.
    """


@schedules.command(context_settings={"ignore_unknown_options": True})  # JSON can begin with a minus
@click.argument("name")
@click.argument("capability")
@click.argument("value", metavar="JSON")
@click.option(
    "--every",
    type=click.FloatRange(0.1, 10**9),
    metavar="SECONDS",
    help="The interval between calls.",
)
@click.option("--cron", metavar="FIELDS", help="Five fields, such as '0 9 * * MON-FRI'.")
@click.option("--timezone", default="UTC", show_default=True, help="For --cron.")
@click.option(
    "--overlap",
    type=click.Choice(["allow", "skip", "wait"]),
    default="allow",
    show_default=True,
    help="For a tick that comes while the last call is open.",
)
@click.option(
    "--missed",
    type=click.Choice(["once", "all", "skip"]),
    default="once",
    show_default=True,
    help="Ticks over five minutes late get one call between them, one each, or none.",
)
@options.priority_option
@click.option("--timeout", type=options.seconds, help="Fail each call after this many seconds.")
@_wait_option
@options.with_settings
def add(settings: "Settings", name: str, value: str, wait: float, **fields: Any) -> None:
    """Add a schedule, or replace the one with that name.

    With - for JSON, the input is read from standard input.
    """
    from callmesh.cli.schedule_commands import add_schedule
    from callmesh.protocol.schedule import new_schedule

    if (fields["every"] is None) == (fields["cron"] is None):
        raise click.UsageError("give either --every SECONDS or --cron FIELDS")
    try:
        schedule = new_schedule(name, input=options.parse_json(value), **fields)
    except ValueError as error:
        fail(error, EXIT_USAGE)
    add_schedule(settings, schedule, wait)


@schedules.command("list")
@options.output_option
@options.with_inspector
def list_schedules(mesh: "Inspector", output: str) -> None:
    """List schedules, with the changes that wait for a worker."""
    columns: dict[str, Any] = {
        **{name.upper(): name for name in ("name", "capability", "timetable", "status")},
        "NEXT": _next_tick,
        "LAST CALL": _last_call,
        "NOTE": lambda row: _pending(row) or row["note"],
    }
    rows = [view.as_json() for view in mesh.schedules()]
    print_rows(rows, output, columns, "No schedules. Add one with `callmesh schedules add`.")


@schedules.command()
@_one_schedule
@options.output_option
@options.with_inspector
def show(mesh: "Inspector", name: str, service: str | None, output: str) -> None:
    """Show a schedule, its next tick and its last call."""
    from callmesh.cli.schedule_commands import find_schedule
    from callmesh.protocol.schedule import time_text

    row = find_schedule(mesh, name, service).as_json()
    if output != "text":
        print_json(row, output)
        return
    print_fields(
        {
            "schedule": name + (", declared in code" if row["declared"] else ""),
            "capability": f"{row['capability']}, on {row['service']}",
            "input": to_json(row["input"]),
            **{key: row[key] for key in ("timetable", "overlap", "missed", "priority")},
            "timeout": row["timeout"] and duration(row["timeout"]),
            "status": row["status"],
            "next tick": row["next_at"] and f"{time_text(row['next_at'])}, {_next_tick(row)}",
            "last call": row["last_call"] and f"{row['last_call']}: {_last_call(row)}",
            "note": row["note"],
            "pending": _pending(row),
        }
    )


def _add_command(action: "ScheduleAction", summary: str) -> None:
    @schedules.command(action, help=summary)
    @_one_schedule
    @_wait_option
    @options.with_settings
    def change(settings: "Settings", name: str, service: str | None, wait: float) -> None:
        from callmesh.cli.schedule_commands import change_schedule

        change_schedule(settings, name, service, action, wait)


_add_command("remove", "Remove a schedule. Calls that it has started go on.")
_add_command("pause", "Start no more calls until it is resumed.")
_add_command("resume", "Undo a pause. The ticks that fell in the pause get no call.")
_add_command("run", "Start a call at once, and print its id.")


def _next_tick(row: Row) -> str | None:
    if row["next_at"] is None:
        return None
    seconds = row["next_at"] - time.time()
    return f"in {duration(seconds)}" if seconds >= 0 else f"due {duration(-seconds)} ago"


def _last_call(row: Row) -> str | None:
    return f"{row['last_status']}, {age(row['last_at'])} ago" if row["last_call"] else None


def _pending(row: Row) -> str | None:
    actions = ", ".join(dict.fromkeys(row["pending"]))
    return f"waiting for a worker of {row['service']}: {actions}" if actions else None
