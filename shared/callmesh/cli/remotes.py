"""`callmesh agents add` and `remove`."""

import asyncio
import time
from typing import TYPE_CHECKING

import click

from callmesh.cli import options
from callmesh.cli.output import EXIT_FAILED, EXIT_USAGE, fail, say
from callmesh.errors import CallFailed

if TYPE_CHECKING:
    from callmesh.adapters._discovery import Member
    from callmesh.adapters._remotes import Remote
    from callmesh.core.state.directory import Directory
    from callmesh.kafka.inspector import Inspector

_DESCRIBE_SECONDS = 60
_START_BRIDGE = "CALLMESH_BRIDGE_ALLOW=HOST:PORT callmesh worker callmesh.adapters.bridge:service"


@click.command()
@click.argument("name")
@click.argument("url")
@click.option("--protocol", type=click.Choice(["http", "a2a", "mcp"]), default="http")
@click.option(
    "--method", type=click.Choice(["GET", "POST", "PUT", "PATCH", "DELETE"]), default="POST"
)
@click.option("--description", default="", help="For the models that may choose it.")
@click.option(
    "--end/--no-end",
    default=None,
    help="Whether an HTTP stream must have `end` or [DONE].  [default: by its kind]",
)
@options.with_inspector
def add(
    mesh: "Inspector",
    name: str,
    url: str,
    protocol: str,
    method: str,
    description: str,
    end: bool | None,
) -> None:
    """Register a remote agent, for the bridge worker to serve.

    An HTTP endpoint becomes NAME, and an MCP server's tools NAME.TOOL. An A2A agent becomes NAME,
    and its skills NAME.SKILL. Adding a name again replaces it.
    """
    from callmesh.adapters._remotes import BRIDGE, Remote, describe_remote
    from callmesh.core.node.announce import storable
    from callmesh.protocol.limits import MAX_EVENT_TEXT_BYTES
    from callmesh.protocol.names import check_name
    from callmesh.protocol.registry import Registration
    from callmesh.protocol.values import clip, explain

    try:
        given = {"protocol": protocol, "url": url, "method": method, "end": end}
        remote = Remote.model_validate({"name": check_name("capability", name), **given})
    except ValueError as error:
        fail(explain(error).removeprefix("Value error, ").removeprefix("ValueError: "), EXIT_USAGE)
    directory = mesh.directory()
    bridge = directory.find(describe_remote.name)
    if bridge is None or BRIDGE in directory.silent:
        fail(f"no bridge is running: start one with `{_START_BRIDGE}`", EXIT_USAGE)
    members = _describe(mesh, remote)
    changes: dict[str, bytes | None] = dict.fromkeys(_keys_of(directory, name))
    for capability, member in members.items():
        if (other := directory.find(capability)) and other.key not in changes:
            fail(f"{other.service} already serves {capability}: choose another name", EXIT_USAGE)
        own = description if description and member.name is None else member.description
        entry = Registration(
            capability=capability,
            service=BRIDGE,
            kind="agent",
            partitions=bridge.partitions,
            description=clip(own, MAX_EVENT_TEXT_BYTES),
            input_schema=storable(member.input_schema),
            output_schema=storable(member.output_schema),
            remote=remote.model_dump() | {"member": member.name},
            at=time.time(),
        )
        changes[entry.key] = entry.encode()
    _write(mesh, changes)
    say(f"Added {', '.join(members)}.")


@click.command()
@click.argument("name")
@options.with_inspector
def remove(mesh: "Inspector", name: str) -> None:
    """Undo `add`. Calls to it then wait, or use their fallbacks."""
    if not (keys := _keys_of(mesh.directory(), name)):
        fail(f"no remote agent was added as {name}: see `callmesh agents list`", EXIT_USAGE)
    _write(mesh, dict.fromkeys(keys))
    say(f"Removed {name}.")


def _describe(mesh: "Inspector", remote: "Remote") -> dict[str, "Member"]:
    from callmesh.adapters._remotes import describe_remote
    from callmesh.client import Client

    async def ask() -> "dict[str, Member] | str":
        async with Client._from(mesh.cluster.settings) as client:
            return await client.call(describe_remote, remote, timeout=_DESCRIBE_SECONDS)

    try:
        members = asyncio.run(ask())
    except CallFailed as error:
        fail(error, EXIT_FAILED)
    if isinstance(members, str) or not members:
        fail(f"cannot add {remote.name}: {members or 'it offers nothing'}", EXIT_FAILED)
    return members


def _keys_of(directory: "Directory", name: str) -> list[str]:
    entries = directory.registrations.items()
    return [key for key, entry in entries if entry.remote and entry.remote.get("name") == name]


def _write(mesh: "Inspector", changes: dict[str, bytes | None]) -> None:
    from callmesh.kafka.operations import send_atomically
    from callmesh.protocol.records import Record

    records = [Record(mesh.topics.registry, 0, key.encode(), v) for key, v in changes.items()]
    send_atomically(mesh.cluster.clients, [records])
