"""`callmesh blobs`."""

import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from callmesh.cli import options
from callmesh.cli.output import EXIT_FAILED, counted, fail, print_json, say
from callmesh.errors import BrokerUnreachable, SetupError, StoreDown

if TYPE_CHECKING:
    from callmesh.kafka.inspector import Inspector
    from callmesh.settings import Settings


@click.group()
def blobs() -> None:
    """Read and tidy the blob store that CALLMESH_BLOBS names."""


@blobs.command()
@click.argument("reference", metavar="JSON")
@options.with_settings
def get(settings: "Settings", reference: str) -> None:
    """Print the value that a reference stands for, or that of a result which has one.

    With - for JSON, it is read from standard input.
    """
    from callmesh.protocol.blobs import REFERENCE, BlobLost, is_reference, reference_in
    from callmesh.storage.storage import Storage

    data = options.parse_json(reference)
    if isinstance(data, dict) and not is_reference(data):
        data = data.get("output")
    if not is_reference(data):
        raise click.UsageError(f"a reference is an object with the key {REFERENCE}")
    if (store := Storage(settings).blobs) is None:
        raise SetupError("there is no blob store to read: set CALLMESH_BLOBS")
    try:
        value = store.read(reference_in(data))
    except BlobLost as error:
        fail(error, EXIT_FAILED)
    sys.stdout.buffer.writelines(piece.replace(b"\n", b"") for piece in value.pieces())
    sys.stdout.buffer.write(b"\n")


@blobs.command()
@click.option(
    "--older-than",
    type=click.FloatRange(0),
    default=86_400,
    show_default=True,
    metavar="SECONDS",
    help="Leave what is newer. Go below two hours only while no work is under way.",
)
@click.option("--every", type=options.seconds, metavar="SECONDS", help="Keep doing it.")
@click.option("--dry-run", is_flag=True, help="Only count.")
@options.output_option
@options.with_inspector
def sweep(
    mesh: "Inspector", older_than: float, every: float | None, dry_run: bool, output: str
) -> None:
    """Delete the blobs and data keys that nothing names. A gateway does this by itself."""
    from callmesh.kafka import sweeping

    def sweep_once() -> None:
        swept = sweeping.sweep(mesh, older_than, dry_run=dry_run)
        if output == "text":
            say(
                f"{'Would delete' if dry_run else 'Deleted'} {counted(swept.blobs, 'blob')} "
                f"({swept.bytes:,} bytes) and {counted(swept.keys, 'data key')}, "
                f"leaving {counted(swept.blobs_kept, 'blob')}."
            )
        else:
            print_json(asdict(swept), output)

    while every is not None:
        try:
            sweep_once()
        except (StoreDown, BrokerUnreachable) as error:
            say(f"Not swept this time: {error}")
        time.sleep(every)
    sweep_once()
