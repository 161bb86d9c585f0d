"""Answers a query from a run's code, as of its last step."""

from functools import partial

from callmesh.core.runs.blob_waits import wait_for_blob
from callmesh.core.runs.driver import Driver
from callmesh.core.runs.parts import RunParts
from callmesh.core.runs.run import Run
from callmesh.core.runs.stepper import Stepper
from callmesh.core.serving.asks import respond
from callmesh.core.workflow.replay import CannotContinue
from callmesh.core.workflow.run_blobs import NeedsBlob
from callmesh.protocol.blobs import BlobLost
from callmesh.protocol.messages import Failure, QueryRun, Response
from callmesh.protocol.rows import row_key


def answer_query(parts: RunParts, driver: Driver, stepper: Stepper, query: QueryRun) -> None:
    world = parts.state.world

    def after_blob(run: Run) -> None:
        answer_query(parts, driver, stepper, query)
        if run.journal.has_undelivered:  # they came while it waited for the blob
            stepper.wake(run, None)
        else:
            stepper.rest(run)

    if (run := parts.residency.load(row_key("run", query.capability, query.call_id))) is None:
        ended = Failure(kind="ended", message="the run has ended")
        respond(world, query.capability, None, query.answer_to, ended)
        return
    try:
        response = _ask(parts, driver, run, query)
    except NeedsBlob as need:
        wait_for_blob(world, run, need, partial(after_blob, run))
    else:
        respond(world, query.capability, run.row.request.data_key, query.answer_to, response)


def _ask(parts: RunParts, driver: Driver, run: Run, query: QueryRun) -> Response | Failure:
    if not run.begun:
        return Failure(kind="timeout", message="the run has not begun", retryable=True)
    is_busy = run.phase == "quarantined" or parts.state.world.transfers.has(run)
    # A query that has killed one worker must not be run at once by the next.
    if is_busy or not run.journal.delivered or parts.state.suspects_input:
        return Failure(kind="timeout", message="the run is busy", retryable=True)
    try:
        return driver.query(run, query.name)
    except (CannotContinue, BlobLost) as why:
        return Failure(kind="error", message=f"the run cannot be replayed: {why}")
