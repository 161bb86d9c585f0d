"""Has a run wait for a big value to be loaded or saved."""

from collections.abc import Callable
from functools import partial

from callmesh.core.runs.run import Run
from callmesh.core.state.transfers import Transferred
from callmesh.core.state.world import World
from callmesh.core.workflow.run_blobs import NeedsBlob, Shelf
from callmesh.protocol.blobs import BlobRef


def wait_for_blob(world: World, run: Run, need: NeedsBlob, go_on: Callable[[], None]) -> None:
    """`go_on` finds it on the run's shelf, or else meets the same need again."""
    go_on = partial(_if_open, run, go_on)
    asked = need.what if isinstance(need.what, BlobRef) else None
    shelve = partial(_shelve, run, asked, need.is_memory, go_on)
    data_key = run.data_key_of_memory if need.is_memory else run.row.request.data_key
    world.transfers.ask(run, need.what, data_key, shelve, go_on)


def _shelve(
    run: Run, asked: BlobRef | None, is_memory: bool, go_on: Callable[[], None], got: Transferred
) -> None:
    shelf = run.shelf = run.shelf or Shelf()
    if isinstance(got, BlobRef) and is_memory:
        shelf.memory = got
    elif isinstance(got, BlobRef):
        shelf.saved[got.digest] = got
    elif asked is not None:
        shelf.loaded[asked] = got
    go_on()


def _if_open(run: Run, go_on: Callable[[], None]) -> None:
    if run.open:
        go_on()
