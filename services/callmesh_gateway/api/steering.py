"""Cancels, pauses and retries runs.

A 204 says that Kafka has the command. `/audit` says when a worker has taken or refused it.
"""

from typing import Annotated

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from callmesh.protocol.messages import PauseRun, RetryRun
from callmesh.protocol.rows import RunRow
from callmesh_gateway.api.common import Asking, Body, Mesh, TheRun
from callmesh_gateway.gateway import Gateway, Run, cancellation

router = APIRouter(tags=["runs"])


class Cancellation(Body):
    reason: Annotated[str, Field(max_length=500)] | None = None


class Retrying(BaseModel):
    revision: int | None = Field(default=None, description="The one that was seen to fail")


@router.post("/runs/{run_id}/cancel", status_code=204)
async def cancel_run(
    mesh: Mesh, asker: Asking, run: TheRun, body: Cancellation | None = None
) -> None:
    reason = body.reason if body else None
    await mesh.steer(asker, "cancel", run, lambda: cancellation(_open(run), asker, reason), reason)


@router.post("/runs/{run_id}/pause", status_code=204)
async def pause_run(mesh: Mesh, asker: Asking, run: TheRun) -> None:
    await mesh.steer(asker, "pause", run, lambda: _pause(mesh, run, paused=True))


@router.post("/runs/{run_id}/resume", status_code=204)
async def resume_run(mesh: Mesh, asker: Asking, run: TheRun) -> None:
    await mesh.steer(asker, "resume", run, lambda: _pause(mesh, run, paused=False))


@router.post("/runs/{run_id}/retry", status_code=204)
async def retry_run(mesh: Mesh, asker: Asking, run: TheRun, body: Retrying | None = None) -> None:
    """Restarts a failed or cancelled run from its failure."""
    await mesh.steer(asker, "retry", run, lambda: _retry(run, body))


def _retry(run: Run, seen: Retrying | None) -> RetryRun:
    row = run.view.row if run.view else None
    if seen and isinstance(row, RunRow) and seen.revision not in (None, row.revision):
        raise HTTPException(409, "the run has already been retried")
    if not (isinstance(row, RunRow) and row.outcome and row.outcome.failure) or row.request.parent:
        raise HTTPException(409, "only a workflow's failed run, at the top of its tree, is retried")
    return RetryRun(capability=run.capability, call_id=run.id, revision=row.revision)


def _pause(mesh: Gateway, run: Run, *, paused: bool) -> PauseRun:
    return PauseRun(capability=open_workflow(mesh, run).capability, call_id=run.id, paused=paused)


def _open(run: Run) -> Run:
    if run.has_ended:
        raise HTTPException(409, f"run {run.id} has already ended")
    return run


def open_workflow(mesh: Gateway, run: Run) -> Run:
    if (run.kind or mesh.offer(run.capability).kind) == "agent":
        raise HTTPException(409, f"{run.capability} is an agent, which can only be cancelled")
    return _open(run)
