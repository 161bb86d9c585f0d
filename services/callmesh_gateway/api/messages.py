"""Messages to a run's own code: signals, which it may answer, and queries."""

import asyncio
import time
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from callmesh.core.outside import new_signal
from callmesh.kafka.inspector import Located
from callmesh.protocol.messages import Outcome, Reply, Signal
from callmesh.protocol.secrets import HIDDEN, hide, hide_within
from callmesh.views.runs import put_off_beyond
from callmesh_gateway.api.common import Asking, Body, Mesh, Reveal, TheRun
from callmesh_gateway.api.steering import open_workflow
from callmesh_gateway.gateway import Run, check_format

router = APIRouter(tags=["runs"])

_QUERY_SECONDS = 8.0


class NewSignal(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    value: Any = None


class RunAnswer(BaseModel):
    value: Any = None
    hidden: bool = Field(default=False, description="It holds a secret, so none of it is shown")


class SignalAnswer(RunAnswer):
    answered: bool = Field(description="If not, the signal still reaches the run")
    error: str | None = Field(
        default=None, description="The run refused it, or ended without answering"
    )


@router.post(
    "/runs/{run_id}/signals",
    status_code=204,
    responses={200: {"model": SignalAnswer}, 202: {"model": SignalAnswer}},
)
async def signal_run(
    mesh: Mesh,
    asker: Asking,
    run: TheRun,
    body: NewSignal,
    reveal: Reveal,
    wait: Annotated[float, Query(ge=0, le=300, description="Seconds to wait for an answer")] = 0,
) -> Response:
    """With `wait`, the status is 200 if the run has answered, and else 202.

    Only the first try with an idempotency key can get the answer.
    """
    about, has_store = (run.capability, run.id, body.name), mesh.big_values.has_store
    signal = await asyncio.to_thread(new_signal, *about, body.value, has_store=has_store)
    # Unlike the other commands, a signal that is sent twice is not refused by its worker.
    if asker.key and not mesh.knows_every_key():
        why = "the index may lack an earlier use of that key: try again shortly"
        raise HTTPException(503, why, {"Retry-After": "5"})
    reply: asyncio.Future[Outcome] | None = None

    def message() -> Signal:
        nonlocal reply
        open_workflow(mesh, run)
        if wait:
            check_format(mesh.offer(run.capability), "an answer to a signal")
            reply = mesh.operator.expect_answer(signal)
        return signal

    await mesh.steer(asker, "signal", run, message, body.name)
    if not wait:
        return Response(status_code=204)
    if reply is None or not (await asyncio.wait([reply], timeout=wait))[0]:
        return JSONResponse(SignalAnswer(answered=False).model_dump(), 202)
    outcome = reply.result()
    error = outcome.failure and hide(outcome.failure.message, _secrets_of(run))
    answer = SignalAnswer(**dict(_shown(run, outcome, reveal)), answered=True, error=error)
    return JSONResponse(answer.model_dump())


@router.get("/runs/{run_id}/state")
async def query_run(
    mesh: Mesh,
    run: TheRun,
    reveal: Reveal,
    name: Annotated[str | None, Query(min_length=1, max_length=256)] = None,
    wait: Annotated[float, Query(gt=0, le=300, description="Seconds")] = _QUERY_SECONDS,
) -> RunAnswer:
    """What the run's `ctx.on_query(name, ...)` gives now. With no name, an object with them all."""
    if run.is_erased:
        raise HTTPException(409, f"run {run.id} has been erased")
    open_workflow(mesh, run)
    check_format(mesh.offer(run.capability), "a query")
    if (view := run.view) is None:
        raise HTTPException(409, f"run {run.id} has no state yet: no worker has read its request")
    if why := put_off_beyond(view, time.time() + wait):
        raise HTTPException(409, why)
    if view.service in mesh.registry.services_down:  # or each poll would leave a query in Kafka
        raise HTTPException(503, f"no worker of {view.service} is running", {"Retry-After": "5"})
    place = Located(view.service, view.partition, run.capability, run.id, view, run.data_key)
    try:
        outcome = await mesh.operator.query(place, name, wait)
    except TimeoutError as error:
        raise HTTPException(503, str(error), {"Retry-After": "5"}) from None
    if failure := outcome.failure:
        status = 422 if failure.kind == "invalid" else 409
        raise HTTPException(status, hide(failure.message, _secrets_of(run)))
    return _shown(run, outcome, reveal)


def _shown(run: Run, outcome: Outcome, reveal: bool) -> RunAnswer:
    if reveal:
        return RunAnswer(value=outcome.output)
    if isinstance(outcome, Reply) and outcome.secret:
        return RunAnswer(value=HIDDEN, hidden=True)
    return RunAnswer(value=hide_within(outcome.output, _secrets_of(run)))


def _secrets_of(run: Run) -> set[str]:
    """Those of its input, which its code may repeat as plain text."""
    return run.view.row.request.carried_secrets() if run.view else set()
