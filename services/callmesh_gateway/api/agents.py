"""Capabilities, and who has done what."""

import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from callmesh.protocol.audit import Audit
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Pause, Registration
from callmesh_gateway.api.common import Id, Limit, Mesh, Text, Who
from callmesh_gateway.gateway import Gateway, until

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


class AgentDetail(Agent):
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]


class Me(BaseModel):
    name: str
    role: Literal["read", "operator"]
    namespace: str


class AuditEntry(Audit):
    position: int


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
    mesh: Mesh, user: Who, name: Id, action: Literal["pause", "resume"]
) -> None:
    """While it is paused, nothing new starts. Calls wait, or use their fallbacks."""
    entry, paused = Pause(capability=mesh.offer(name).capability, at=time.time()), action == "pause"
    await mesh.record(user, action, capability=name)
    value = entry.encode() if paused else None
    await mesh.operator.send(Record(mesh.settings.topics.registry, 0, entry.key.encode(), value))
    await until(lambda: (name in mesh.registry.directory.paused) == paused, _INDEXING_SECONDS)


@router.get("/me", tags=["people"])
async def who_am_i(mesh: Mesh, user: Who) -> Me:
    return Me(name=user.name, role=user.role, namespace=mesh.settings.namespace)


@router.get("/audit", tags=["people"])
async def list_actions(
    mesh: Mesh,
    subject: Text = None,
    before: Annotated[int, Query(ge=0, lt=2**63, description="A `position`")] = 2**62,
    limit: Limit = 100,
) -> list[AuditEntry]:
    """Who has asked any gateway to do what, newest first."""
    query = (
        "SELECT position, body FROM audit WHERE position < ? AND subject IS coalesce(?, subject) "
        "ORDER BY position DESC LIMIT ?"
    )
    rows = await mesh.read(lambda db: db.execute(query, (before, subject, limit)).fetchall())
    return [AuditEntry(**dict(Audit.model_validate_json(body)), position=at) for at, body in rows]
