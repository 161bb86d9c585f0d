"""Requests that have not begun."""

from sqlite3 import Connection
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, Field

from callmesh.protocol.reports import TenantLoad
from callmesh.views.backlog import Backlog, UnreadRequest
from callmesh.views.tenants import tenants_of
from callmesh_gateway.api.common import Mesh, Text
from callmesh_gateway.headlines import headline_of, value_in
from callmesh_gateway.index.runs import has_run

router = APIRouter(tags=["overview"])


class Waiting(BaseModel):
    """A request that no worker has read."""

    capability: str
    service: str
    sent_at: float
    run_id: str | None = Field(description="Null for a record of an input topic")
    name: str | None = Field(description="Its input's `id`, such as a ticket's")
    title: str | None
    customer: str | None
    input: str = Field(description="JSON text, cut to 2 kB")
    not_before: float | None = Field(description="Until then it is put off, and is not counted")


class BacklogNow(BaseModel):
    at: float = Field(description="When it was counted")
    unread: int
    is_exact: bool = Field(
        description="If not, `unread` is an upper bound, and the rest lacks some"
    )
    queued: int = Field(description="Read, and waiting because a capability is full or paused")
    oldest_wait: float = Field(description="Seconds. Not of waits for a person, signal or timer.")
    capabilities: dict[str, Backlog]
    matching: int = Field(description="How many unread requests pass the filter")
    requests: list[Waiting] = Field(description="The newest of those. Runs' calls are left out.")


class Tenants(BaseModel):
    at: float = Field(description="When the workers were asked")
    tenants: list[TenantLoad] = Field(description="Summed over workers")
    down: list[str] = Field(description="Services that did not answer, and so are left out")


@router.get("/tenants")
async def show_tenants(mesh: Mesh) -> Tenants:
    """What each tenant has running and waiting, for the capabilities that have `fair_by`."""
    at, census = await mesh.census.fresh()
    return Tenants(at=at, tenants=tenants_of(census.standings), down=census.down)


@router.get("/backlog")
async def show_backlog(
    mesh: Mesh,
    words: Text = None,
    capability: Text = None,
    limit: Annotated[int, Query(ge=0, le=500)] = 0,
) -> BacklogNow:
    if (sample := await mesh.sampler.fresh()) is None:
        raise HTTPException(503, "Kafka has not yet said what is unread")
    terms, point = (words or "").casefold().split(), sample.point

    def matches(request: UnreadRequest) -> bool:
        if request.root or capability not in (None, request.capability):
            return False
        text = f"{request.run_id or ''} {request.input}".casefold() if terms else ""
        return all(term in text for term in terms)

    def read(db: Connection) -> list[UnreadRequest]:
        # A worker commits its offset a moment after it begins, and a repeat starts nothing.
        wanted = filter(matches, sample.unread.requests)
        return [each for each in wanted if not has_run(db, each.run_id, each.capability)]

    found = await mesh.read(read)
    found.sort(key=lambda request: request.sent_at, reverse=True)
    return BacklogNow(
        **point._asdict(),
        is_exact=not sample.unread.beyond,
        capabilities=sample.backlogs,
        matching=len(found),
        requests=[_waiting(each) for each in found[:limit]],
    )


def _waiting(request: UnreadRequest) -> Waiting:
    value = value_in(request.input)
    name = value.get("id") if isinstance(value, dict) else None
    shown = str(name) if isinstance(name, str | int) else None
    return Waiting(**request._asdict(), **headline_of(value)._asdict(), name=shown)
