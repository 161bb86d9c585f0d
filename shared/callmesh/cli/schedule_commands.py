"""Sends commands about schedules, and says what became of each."""

import asyncio
import time
from typing import NoReturn

import click

from callmesh.cli.output import EXIT_FAILED, EXIT_STILL_RUNNING, EXIT_USAGE, fail, say
from callmesh.client import Client
from callmesh.core.outside import new_command
from callmesh.kafka.encryption import check_as_client
from callmesh.kafka.inspector import Inspector
from callmesh.protocol.messages import ScheduleAction, ScheduleCommand
from callmesh.protocol.names import partition_of
from callmesh.protocol.registry import Registration
from callmesh.protocol.schedule import Schedule, id_of_call_now
from callmesh.settings import Settings
from callmesh.views.schedules import (
    ScheduleView,
    check_input,
    fitted_to,
    refusal_of,
    the_one,
)

# Long enough for a worker that was started just before.
_UNSERVED_SECONDS = 10.0
_LOOK_SECONDS = 0.5
_DONE = {"remove": "Removed", "pause": "Paused", "resume": "Resumed"}


def find_schedule(mesh: Inspector, name: str, service: str | None) -> ScheduleView:
    try:
        return the_one(mesh.schedules(name), name, service, "--service")
    except LookupError as error:
        fail(f"{error}: see `callmesh schedules list`", EXIT_USAGE)
    except ValueError as error:
        fail(error, EXIT_USAGE)


def add_schedule(settings: Settings, schedule: Schedule, wait: float) -> None:
    async def add() -> None:
        async with Client._from(settings) as client:
            mesh, name = client._inspector, schedule.name
            server = await _server_of(client, schedule.capability)
            client._check_format(server.capability, "a schedule")
            try:
                fitted = fitted_to(server, schedule)
                if mesh.without_workers([server.service]):  # nobody would hear a later refusal
                    check_input(server, fitted)
            except ValueError as error:
                fail(error, EXIT_USAGE)
            earlier = await asyncio.to_thread(mesh.schedules, name)
            for view in earlier:
                _check_allowed(view, "add")
            home = server.service, partition_of(name, server.partitions)
            if await _send(client, *home, new_command(fitted, "add"), wait):
                verb = "Replaced" if earlier else "Added"
                say(f"{verb} schedule {name}: {schedule.capability}, {schedule.timetable}.")
            elif earlier:
                say(f"It will replace the earlier schedule {name}.")
            # Last, so that a refusal of the new one leaves the old one in place.
            for view in earlier:
                if view.service != server.service:
                    removal = new_command(view.row.schedule, "remove")
                    await _send(client, view.service, view.partition, removal, wait)
                elif view.row.paused:
                    say(f"It is still paused: see `callmesh schedules resume {name}`.")

    asyncio.run(add())


def change_schedule(
    settings: Settings, name: str, service: str | None, action: ScheduleAction, wait: float
) -> None:
    async def change() -> None:
        async with Client._from(settings) as client:
            view = find_schedule(client._inspector, name, service)
            _check_allowed(view, action)
            command = new_command(view.row.schedule, action)
            is_done = await _send(client, view.service, view.partition, command, wait)
            if action == "run":
                click.echo(id_of_call_now(name, command.call_id))
            elif is_done:
                say(f"{_DONE[action]} schedule {name}.")

    asyncio.run(change())


def _check_allowed(view: ScheduleView, action: ScheduleAction) -> None:
    if refusal := refusal_of(view, action):
        fail(refusal, EXIT_FAILED)


async def _server_of(client: Client, capability: str) -> Registration:
    directory = client._directory

    def give_up() -> NoReturn:
        offered = ", ".join(each.capability for each in directory.serving() if not each.internal)
        fail(f"{directory.hint(capability)}; on offer: {offered or 'nothing'}", EXIT_USAGE)

    if server := directory.find(capability):
        return server
    if directory.suggestion(capability):  # more likely mistyped than yet to start
        give_up()
    say(f"waiting up to {_UNSERVED_SECONDS:g} s for a service to offer {capability}")
    try:
        async with asyncio.timeout(_UNSERVED_SECONDS):
            while (server := directory.find(capability)) is None:
                client._directory_changed.clear()
                await client._directory_changed.wait()
                client._check_open()
    except TimeoutError:
        give_up()
    return server


async def _send(
    client: Client, service: str, partition: int, command: ScheduleCommand, wait: float
) -> bool:
    """True once a worker has taken it, and False if the service has no worker."""
    check_as_client(client._directory, client._storage)
    record, reply = client._prepare_command(service, partition, command)
    await client._send(record)
    what, give_up_at = f"{command.action} schedule {command.name}", time.monotonic() + wait
    # Asked again and again, since a killed worker stays in its group until its session ends.
    while not (await asyncio.wait([reply], timeout=_LOOK_SECONDS))[0]:
        if await asyncio.to_thread(client._inspector.without_workers, [service]):
            say(f"No worker of {service} is up. The command to {what} waits in Kafka for one.")
            return False
        if time.monotonic() > give_up_at:
            why = f"no worker of {service} has read the command to {what} yet; it waits in Kafka"
            fail(why, EXIT_STILL_RUNNING)
    if failure := reply.result().failure:
        fail(failure.message, EXIT_FAILED)
    return True
