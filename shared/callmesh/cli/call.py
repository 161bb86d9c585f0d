"""`callmesh call`."""

import asyncio
import shlex
import time
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from callmesh.cli import options
from callmesh.cli.output import (
    EXIT_FAILED,
    EXIT_STILL_RUNNING,
    EXIT_USAGE,
    duration,
    fail,
    plain,
    print_json,
    say,
)
from callmesh.errors import CallFailed, SetupError

if TYPE_CHECKING:
    from callmesh.client import Client
    from callmesh.handle import Handle
    from callmesh.settings import Settings

# Long enough for a worker that was just started, and short enough for a mistyped name.
_UNSERVED_SECONDS = 30.0


def _parse_time(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    try:
        return None if text is None else datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise click.BadParameter("use ISO 8601, such as 2030-01-31T09:00+01:00") from None


@click.command(context_settings={"ignore_unknown_options": True})  # JSON can begin with a minus
@click.argument("name")
@click.argument("value", metavar="JSON")
@click.option("--id", "call_id", help="The same id again gives the same outcome.")
@click.option("--follow", is_flag=True, help="Draw the call tree live, on standard error.")
@click.option("--timeout", type=options.seconds, help="Fail the call after this many seconds.")
@click.option("--wait", type=click.FloatRange(0), help="Stop waiting after this many; it goes on.")
@options.priority_option
@click.option("--delay", type=click.FloatRange(0, 10**9), help="Begin after this many seconds.")
@click.option(
    "--at",
    metavar="TIME",
    callback=_parse_time,
    help="Begin at this ISO 8601 time. One with no offset is local.",
)
@click.option("--detach", is_flag=True, help="Print the run's id, and do not wait for its output.")
@options.with_settings
def call(
    name: str,
    value: str,
    call_id: str | None,
    follow: bool,
    wait: float | None,
    detach: bool,
    settings: "Settings",
    **terms: Any,
) -> None:
    """Call a capability, and print its output as JSON.

    With - for JSON, the input is read from standard input. A call that is put off waits in the
    mesh, whether or not this command does, and its --timeout counts from when it begins.
    """
    from callmesh.client import Client

    if terms["delay"] is not None and terms["at"] is not None:
        raise click.UsageError("give either --delay or --at, and not both")
    if detach and (follow or wait is not None):
        raise click.UsageError("--detach does not wait, so it takes no --follow or --wait")
    data = options.parse_json(value)

    async def run() -> Any:
        async with Client._from(settings) as client:
            handle = await _start(client, name, data, call_id, terms)
            if terms["delay"] or terms["at"]:
                _say_when(handle.id, terms["delay"] or terms["at"].timestamp() - time.time())
            if detach:
                return handle.id
            try:
                async with asyncio.timeout(wait):
                    return await (_followed(handle) if follow else handle.result())
            except TimeoutError:
                fail(f"still going: see `callmesh runs result {handle.id}`", EXIT_STILL_RUNNING)

    try:
        answer = asyncio.run(run())
    except CallFailed as error:
        fail(error, EXIT_FAILED)
    click.echo(plain(answer)) if detach else print_json(answer, "jsonl")


def _say_when(run_id: str, seconds: float) -> None:
    from callmesh.protocol.schedule import time_text

    if seconds <= 0:
        say(f"Run {run_id} begins at once, as that time has passed.")
        return
    say(
        f"Run {run_id} begins in {duration(seconds)}, at {time_text(round(time.time() + seconds))}."
    )
    say(f"It needs nobody to wait for it: see `callmesh runs result {shlex.quote(run_id)}`.")


async def _start(
    client: "Client", name: str, data: Any, call_id: str | None, terms: dict[str, Any]
) -> "Handle[Any]":
    known = sorted({entry.capability for entry in client._directory.registrations.values()})
    unserved = name not in known and terms["timeout"] is None
    offered = f"on offer: {', '.join(known) or 'nothing'}"
    if name not in known:
        client._directory.note_unserved(name)  # or the client would say it too
        say(f"waiting for a service to offer {name}{client._directory.suggestion(name)}; {offered}")
    try:
        async with asyncio.timeout(_UNSERVED_SECONDS if unserved else None):
            return await client.start(name, data, id=call_id, **terms)
    except TimeoutError:
        raise SetupError(f"no service offers {name}; {offered}") from None
    except ValueError as error:
        fail(error, EXIT_USAGE)


async def _followed(handle: "Handle[Any]") -> Any:
    from callmesh.cli.drawing import follow

    say(f"run {handle.id}")
    showing = asyncio.create_task(follow(handle.id, handle.events(), stderr=True))
    try:
        await asyncio.wait([result := asyncio.create_task(handle.result())])
        await asyncio.wait([showing], timeout=2)  # the last events travel apart from the reply
        return result.result()
    finally:
        showing.cancel()
        await asyncio.wait([showing])
