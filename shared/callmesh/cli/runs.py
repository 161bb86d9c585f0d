"""`callmesh runs`."""

import asyncio
import shlex
import sys
import time
from contextlib import closing, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from callmesh.cli import options, run_messages
from callmesh.cli.locating import locate, locate_open, one_run, send
from callmesh.cli.output import (
    EXIT_FAILED,
    EXIT_STILL_RUNNING,
    EXIT_USAGE,
    age,
    counted,
    duration,
    fail,
    print_fields,
    print_json,
    print_rows,
    say,
    shorten,
)

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector, Located

_STATUSES = ("running", "waiting", "held", "paused", "parked", "completed", "failed", "cancelled")
_TEXT_LIMIT = 100


@click.group(commands=[run_messages.signal, run_messages.query])
def runs() -> None:
    """Inspect and steer runs.

    RUN is a run's id, or a key such as a ticket's id, which stands for its latest run.
    """


@runs.command("list")
@click.option("--status", "statuses", multiple=True, type=click.Choice(_STATUSES))
@click.option("--capability")
@click.option("--key", help="Such as a ticket's id.")
@click.option("--limit", type=click.IntRange(1), help="The latest so many.  [default: 100 as text]")
@click.option(
    "--before", metavar="RUN", help="Only runs that began before this one: the next page."
)
@options.output_option
@options.with_inspector
def list_runs(
    mesh: "Inspector",
    statuses: tuple[str, ...],
    capability: str | None,
    key: str | None,
    limit: int | None,
    before: str | None,
    output: str,
) -> None:
    """List open runs, and those that ended within the duplicate window."""
    from pydantic import ValidationError

    from callmesh.kafka.finding import newest
    from callmesh.protocol.limits import MAX_RUNS_PER_QUERY

    most = limit or (_TEXT_LIMIT if output == "text" else None)
    last = locate(mesh, before, capability).view if before else None
    wanted = {"statuses": sorted(set(statuses)), "capability": capability, "key": key}
    page = min(most + 1, MAX_RUNS_PER_QUERY) if most else MAX_RUNS_PER_QUERY
    rows: list[dict[str, Any]] = []
    with mesh.asking() as asking, suppress(ValidationError):  # no run can have such a name
        views = islice(newest(asking, last, limit=page, **wanted), most and most + 1)
        rows = [view.as_json() for view in views]
    shown = rows[:most][::-1]
    columns: dict[str, Any] = {
        "RUN": "run_id",
        "CAPABILITY": "capability",
        "KEY": lambda row: shorten(row["key"] or "", 32),
        "STATUS": "status",
        "AGE": lambda row: age(row["started_at"]),
        "DETAIL": "detail",
    }
    print_rows(shown, output, columns, "No runs.")
    if len(shown) < len(rows):
        oldest = shlex.quote(shown[0]["run_id"])
        say(f"These are the latest {len(shown):,}. For older ones, add --before {oldest}")


@runs.command()
@one_run
@click.option("--follow", is_flag=True, help="Keep drawing until it ends. As JSON: its events.")
@options.output_option
@options.with_inspector
def show(mesh: "Inspector", run_id: str, capability: str | None, follow: bool, output: str) -> None:
    """Show a run's state, and draw its call tree."""
    from callmesh.cli.drawing import print_tree
    from callmesh.kafka.inspector import RECENT_EVENTS
    from callmesh.protocol.schedule import time_text
    from callmesh.views.tree import call_tree

    place = locate(mesh, run_id, capability)
    view = place.view
    if follow:
        asyncio.run(_follow(mesh, place, output))
        return
    if view is None:
        waiting = {"run_id": place.call_id, "capability": place.capability, "status": "waiting"}
        waiting["detail"] = f"for a worker of {place.service} to read it"
        print_fields(waiting) if output == "text" else print_json(waiting, output)
        return
    row, request = view.row, view.row.request
    tree = call_tree(view.id, mesh.events_of_run(view))
    if output != "text":
        from callmesh.protocol.slotted import as_json

        result = as_json(shown) if (shown := view.shown_result) else None
        print_json({**view.as_json(), "result": result, "tree": tree and tree.as_json()}, output)
        return
    print_fields(
        {
            "run": view.id,
            "capability": f"{view.capability}, on {view.service}",
            "key": request.key,
            "called by": request.parent,
            "schedule": request.schedule and request.schedule.name,
            "priority": request.priority,
            "tenant": request.tenant,
            "status": f"{view.status}: {view.detail}" if view.detail else view.status,
            "accepted" if request.not_before else "began": f"{age(row.accepted_at)} ago",
            "not before": request.not_before and time_text(round(request.not_before)),
            "continued": view.continued and f"as new, {counted(view.continued, 'time')}",
            "took": row.ended_at and duration(row.ended_at - row.accepted_at),
        }
    )
    if row.request.erased:
        say("Its events have been erased, so there is no tree to draw.")
    elif tree is None and view.continued:
        say(f"It has no event among its partition's latest {RECENT_EVENTS:,}, so there is no tree.")
    elif tree is None:
        say("Its events have passed their retention, so there is no tree to draw.")
    else:
        click.echo()
        print_tree(tree)


async def _follow(mesh: "Inspector", place: "Located", output: str) -> None:
    from callmesh.cli.drawing import follow
    from callmesh.client import Client

    async with Client._from(mesh.cluster.settings) as client:
        handle = client.handle(place.call_id)
        handle._place = place
        if output == "text":
            await follow(handle.id, handle.events(), stderr=False)
            return
        async for event in handle.events():
            print_json(event.model_dump(mode="json", exclude_none=True), "jsonl")


@runs.command()
@one_run
@click.option("--wait", type=click.FloatRange(0), help="Seconds.  [default: until it ends]")
@options.output_option
@options.with_inspector
def result(
    mesh: "Inspector", run_id: str, capability: str | None, wait: float | None, output: str
) -> None:
    """Wait for a run to end, and print its result as JSON."""
    from callmesh.protocol.blobs import BlobLost, is_reference, reference_in
    from callmesh.protocol.slotted import as_json
    from callmesh.views.runs import result_of

    place, began = locate(mesh, run_id, capability), time.monotonic()
    ended = place.view.result if place.view and not place.view.is_masked else None
    if ended is None:
        with closing(mesh.watch(place)) as rows:
            while (row := next(rows)) is None or (ended := result_of(row)) is None:
                if wait is not None and time.monotonic() - began > wait:
                    fail(f"run {place.call_id} has not ended", EXIT_STILL_RUNNING)
    if is_reference(ended.output) and (blobs := mesh.cluster.clients.storage.blobs):
        try:
            ended.output = blobs.read(reference_in(ended.output)).data()
        except BlobLost as error:
            fail(error, EXIT_FAILED)
    print_json(as_json(ended), output)
    sys.exit(0 if ended.status == "completed" else EXIT_FAILED)


@runs.command()
@one_run
@click.option("--reason", default="cancelled by an operator")
@click.option("--force", is_flag=True, help="End it now, without running its `finally` blocks.")
@options.with_inspector
def cancel(
    mesh: "Inspector", run_id: str, capability: str | None, reason: str, force: bool
) -> None:
    """Cancel a run, and every call below it."""
    from callmesh.protocol.messages import Cancel

    place = locate_open(mesh, run_id, capability)
    message = Cancel(capability=place.capability, call_id=place.call_id, reason=reason, force=force)
    send(mesh, place, message)
    say(f"Cancelling {place.call_id}.")


@runs.command()
@one_run
@options.with_inspector
def pause(mesh: "Inspector", run_id: str, capability: str | None) -> None:
    """Stop a run, and the runs below it, from going on. Calls that are out still end."""
    say(f"Pausing {_set_paused(mesh, run_id, capability, paused=True)}.")


@runs.command()
@one_run
@options.with_inspector
def resume(mesh: "Inspector", run_id: str, capability: str | None) -> None:
    """Undo a pause."""
    say(f"Resuming {_set_paused(mesh, run_id, capability, paused=False)}.")


def _set_paused(mesh: "Inspector", run_id: str, capability: str | None, *, paused: bool) -> str:
    from callmesh.protocol.messages import PauseRun
    from callmesh.protocol.rows import JobRow

    place = locate_open(mesh, run_id, capability)
    if place.view and isinstance(place.view.row, JobRow):
        fail(f"{place.capability} is an agent: see `callmesh agents pause`", EXIT_USAGE)
    send(mesh, place, PauseRun(capability=place.capability, call_id=place.call_id, paused=paused))
    return place.call_id


@runs.command()
@one_run
@options.with_inspector
def retry(mesh: "Inspector", run_id: str, capability: str | None) -> None:
    """Restart a failed run from its failure, keeping earlier outcomes."""
    from callmesh.protocol.messages import RetryRun
    from callmesh.protocol.rows import RunRow

    place = locate(mesh, run_id, capability)
    view = place.view
    if view is None or view.status not in ("failed", "cancelled"):
        state = view.status if view else "waiting"
        fail(
            f"run {place.call_id} is {state}; only a failed or cancelled one can be retried",
            EXIT_USAGE,
        )
    if view.row.request.erased:
        fail(f"run {view.id} has been erased, and cannot be retried", EXIT_USAGE)
    if not isinstance(view.row, RunRow):
        fail(f"{view.capability} is an agent: redrive the call's dead letter", EXIT_USAGE)
    if view.row.request.parent is not None:
        root = view.row.request.root_id
        fail(f"its caller has moved on: retry run {root}, which will retry this one", EXIT_USAGE)
    revision = view.row.revision
    send(mesh, place, RetryRun(capability=view.capability, call_id=view.id, revision=revision))
    say(f"Retrying {view.id}; its result will be revision {revision + 1}.")
