"""Has a run wait for a big value to be loaded or saved."""

from collections.abc import Callable
from functools import partial

from callmesh.core.runs.run import Run
from callmesh.core.state.transfers import Transferred
from callmesh.core.state.world import World
from callmesh.core.workflow.run_blobs import Shelf
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobRef


def wait_for_blob(world: World, run: Run, what: BlobRef | Big, go_on: Callable[[], None]) -> None:
    """`go_on` finds it on the run's shelf, or else meets the same need again."""
    go_on = partial(_if_open, run, go_on)
    shelve = partial(_shelve, run, what if isinstance(what, BlobRef) else None, go_on)
    world.transfers.ask(run, what, run.row.request.data_key, shelve, go_on)


def _shelve(run: Run, asked: BlobRef | None, go_on: Callable[[], None], got: Transferred) -> None:
    shelf = run.shelf = run.shelf or Shelf()
    if isinstance(got, BlobRef):
        shelf.saved[got.digest] = got
    elif asked is not None:
        shelf.loaded[asked] = got
    go_on()


def _if_open(run: Run, go_on: Callable[[], None]) -> None:
    if run.open:
        go_on()
