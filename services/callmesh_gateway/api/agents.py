"""Capabilities, and pausing them."""

import time
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from callmesh.protocol.records import Record
from callmesh.protocol.registry import Pause, Registration
from callmesh_gateway.api.common import Asking, Id, Mesh
from callmesh_gateway.gateway import Gateway
from callmesh_gateway.index.actions import Verdict
from callmesh_gateway.waiting import until

router = APIRouter(tags=["capabilities"])

_INDEXING_SECONDS = 2.0


class Agent(BaseModel):
    name: str
    kind: Literal["agent", "workflow"]
    service: str
    description: str
    status: Literal["serving", "paused", "down"]
    breaker_open: bool = Field(description="In some worker that calls it")
    approval: str | None
    keyed: bool
    input_topic: str | None


class AgentDetail(Agent):
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]


def agents_of(mesh: Gateway, entries: list[Registration]) -> list[AgentDetail]:
    directory, tripped = mesh.registry.directory, mesh.registry.open_breakers
    directory.notice_silence()

    def status(entry: Registration) -> Literal["serving", "paused", "down"]:
        if entry.capability in directory.paused:
            return "paused"
        return "down" if entry.service in directory.silent else "serving"

    return [
        AgentDetail(
            **entry.model_dump(),
            name=entry.capability,
            status=status(entry),
            breaker_open=entry.capability in tripped,
        )
        for entry in entries
    ]


@router.get("/capabilities")
async def list_capabilities(mesh: Mesh) -> list[Agent]:
    return [*agents_of(mesh, mesh.registry.directory.serving())]


@router.get("/capabilities/{name}")
async def show_capability(mesh: Mesh, name: Id) -> AgentDetail:
    return agents_of(mesh, [mesh.offer(name)])[0]


@router.post("/capabilities/{name}/{action}", status_code=204)
async def pause_or_resume(
    mesh: Mesh, asker: Asking, name: Id, action: Literal["pause", "resume"]
) -> None:
    """While it is paused, nothing new starts. Calls wait, or use their fallbacks."""
    entry, paused = Pause(capability=mesh.offer(name).capability, at=time.time()), action == "pause"

    def is_so() -> bool:
        return (name in mesh.registry.directory.paused) == paused

    async with mesh.actions.attempt(asker, action, name) as attempt, mesh.actions.lock(entry.key):
        if attempt.earlier and attempt.earlier.state in ("done", "refused"):
            return
        was_so = is_so() and mesh.feed.is_current and attempt.earlier is None
        await mesh.actions.record(attempt)
        value = entry.encode() if paused else None
        await mesh.operator.send(
            Record(mesh.settings.topics.registry, 0, entry.key.encode(), value)
        )
        # No receipt is needed: every worker reads the registry, including those that start later.
        refusal = f"{name} was {'already' if paused else 'not'} paused" if was_so else None
        await mesh.actions.settle(attempt.earlier or attempt.audit, Verdict(was_so, refusal))
        await until(is_so, _INDEXING_SECONDS)
