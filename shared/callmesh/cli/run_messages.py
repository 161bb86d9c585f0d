"""`callmesh runs signal` and `callmesh runs query`: messages to a run's own code."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from callmesh.cli import options
from callmesh.cli.locating import locate_open, one_run, send
from callmesh.cli.output import EXIT_FAILED, EXIT_STILL_RUNNING, EXIT_USAGE, fail, print_json, say
from callmesh.errors import CallFailed

if TYPE_CHECKING:
    from callmesh.handle import Handle
    from callmesh.kafka.inspector import Inspector, Located

_ANSWER_SECONDS = 30.0


@click.command(context_settings={"ignore_unknown_options": True})
@one_run
@click.argument("name")
@click.argument("value", metavar="[JSON]", default="null")
@click.option(
    "--wait",
    type=options.seconds,
    is_flag=False,
    flag_value=_ANSWER_SECONDS,
    metavar="[SECONDS]",
    help="Wait for the run's answer, by default for 30 s, and print it as JSON.",
)
@options.with_inspector
def signal(
    mesh: "Inspector",
    run_id: str,
    capability: str | None,
    name: str,
    value: str,
    wait: float | None,
) -> None:
    """Send a value to a run's `ctx.receive(NAME, ...)`."""
    from callmesh.core.outside import new_signal
    from callmesh.protocol.big import Big

    data, place = options.parse_json(value), locate_open(mesh, run_id, capability)
    if wait is not None:
        try:
            _print_answer(mesh, place, lambda run: run.ask(name, data, timeout=wait))
        except TimeoutError:
            why = f"run {place.call_id} gave no answer in {wait:g} s; the signal still reaches it"
            fail(why, EXIT_STILL_RUNNING)
        return
    blobs = mesh.cluster.clients.storage.blobs
    try:
        message = new_signal(place.capability, place.call_id, name, data, has_store=bool(blobs))
    except ValueError as error:
        fail(error, EXIT_USAGE)
    if blobs and isinstance(message.value, Big):
        message.value = blobs.write(message.value, place.data_key, {}).as_data()
    send(mesh, place, message)
    say(f"Sent {name} to {place.call_id}.")


@click.command()
@one_run
@click.argument("name", required=False)
@click.option(
    "--wait", type=options.seconds, default=_ANSWER_SECONDS, show_default=True, help="Seconds."
)
@options.with_inspector
def query(
    mesh: "Inspector", run_id: str, capability: str | None, name: str | None, wait: float
) -> None:
    """Print what a run's `ctx.on_query(NAME, ...)` gives now, as JSON.

    Without NAME, it prints an object with all of the run's queries. It needs a worker.
    """
    from callmesh.views.runs import put_off_beyond

    place = locate_open(mesh, run_id, capability)
    if mesh.without_workers([place.service]):
        say(f"waiting for a worker of {place.service}, which has none up")
    elif place.view and (why := put_off_beyond(place.view, time.time() + wait)):
        fail(why, EXIT_STILL_RUNNING)
    try:
        _print_answer(mesh, place, lambda run: run.query(name, timeout=wait))
    except TimeoutError as error:
        fail(error, EXIT_STILL_RUNNING)


def _print_answer(
    mesh: "Inspector", place: "Located", ask: Callable[["Handle[Any]"], Awaitable[Any]]
) -> None:
    from callmesh.client import Client

    async def answer() -> Any:
        async with Client._from(mesh.cluster.settings) as client:
            handle = client.handle(place.call_id)
            handle._place = place
            return await ask(handle)

    try:
        print_json(asyncio.run(answer()), "jsonl")
    except CallFailed as error:  # whose own text would say that the run has failed
        fail(f"run {place.call_id} gave no answer: {error.message}", EXIT_FAILED)
    except ValueError as error:
        fail(error, EXIT_USAGE)
