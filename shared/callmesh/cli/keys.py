"""`callmesh keys`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from callmesh.cli import options
from callmesh.cli.output import print_rows, say
from callmesh.errors import SetupError

_file = click.argument("path", metavar="FILE", type=click.Path(path_type=Path, dir_okay=False))


@click.group()
def keys() -> None:
    """Make and rotate the key ring that CALLMESH_KEYS names."""


@keys.command()
@_file
@click.option("--standby", is_flag=True, help="Add it for reading only, until `keys use`.")
def new(path: Path, standby: bool) -> None:
    """Make a key ring, or add a key to one. The old keys stay, to read what they encrypted."""
    from callmesh.storage.ring import RingFile

    if not path.exists():
        RingFile.new().write(path)
        say(f"Made {path}. Set CALLMESH_KEYS to it, and keep a copy: without it, all data is lost.")
        return
    ring = RingFile.read(path)
    key_id = ring.add_key()
    ring.current = ring.current if standby else key_id
    ring.write(path)
    if standby:
        say(f"Added key {key_id}. Once every copy has it, run `callmesh keys use {path} {key_id}`.")
    else:
        say(f"Added key {key_id}. Copy the ring to all who have it, and only then restart them.")


@keys.command()
@_file
@click.argument("key_id", metavar="KEY")
def use(path: Path, key_id: str) -> None:
    """Choose the key that encrypts. A process takes it up when it next starts."""
    from callmesh.storage.ring import RingFile

    ring = RingFile.read(path)
    if key_id not in (key.id for key in ring.keys):
        raise SetupError(f"{path} has no key {key_id}: see `callmesh keys list {path}`")
    ring.current = key_id
    ring.write(path)
    say(f"Key {key_id} now encrypts.")


@keys.command("list")
@_file
@options.output_option
def list_keys(path: Path, output: str) -> None:
    """List a ring's keys, without their secrets."""
    from callmesh.storage.ring import RingFile

    ring = RingFile.read(path)
    rows = [
        {"id": key.id, "made": key.made.isoformat(), "encrypts": key.id == ring.current}
        for key in ring.keys
    ]
    columns: dict[str, Any] = {"KEY": "id", "MADE": "made", "USE": _use_of}
    print_rows(rows, output, columns, "")


def _use_of(row: Mapping[str, Any]) -> str:
    return "encrypts" if row["encrypts"] else "only decrypts"
