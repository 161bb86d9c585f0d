"""The figures and the map on the console's first page."""

import time
from sqlite3 import Connection
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from callmesh_gateway.api.agents import Agent, agents_of
from callmesh_gateway.api.common import Indexing, Mesh
from callmesh_gateway.index.writer import EDGE_SECONDS

router = APIRouter(tags=["overview"])

_BUCKETS = 60
# Percentiles come from the latest so many runs of each bucket.
_MAX_DURATIONS = 1000


class Bucket(BaseModel):
    """Of the runs that ended in it, and that no other run had called."""

    at: float
    completed: int = 0
    failed: int = 0
    tokens: float = 0
    usd: float = 0
    median_seconds: float | None = None
    p95_seconds: float | None = None
    backlog: int | None = Field(default=None, description="About how many records are unread")
    oldest_wait: float | None = Field(default=None, description="Of running, held and parked runs")


class Counts(BaseModel):
    open_runs: dict[str, int]
    questions: int
    dead_letters: int
    is_current: bool = Field(description="False while the index is behind Kafka")
    indexing: Indexing | None = Field(description="Null once older records are indexed too")
    workers: list[str] = Field(description="Those that are recovering, or isolating suspects")


class Overview(BaseModel):
    bucket_seconds: float
    buckets: list[Bucket]
    capabilities: list[Agent]
    calls: list[tuple[str, str]] = Field(description="Who has called whom in the last day")
    backlog: dict[str, int] = Field(description="By service")


@router.get("/counts")
async def show_counts(mesh: Mesh) -> Counts:
    """What is open now."""
    conditions = mesh.registry.directory.conditions(time.time())

    def read(db: Connection) -> Counts:
        indexing = Indexing.of(mesh)  # first, so that null means that the counts are complete
        runs = (
            "SELECT status, count(*) FROM runs WHERE ended_at IS NULL AND parent IS NULL GROUP BY 1"
        )
        questions, letters = db.execute(
            "SELECT (SELECT count(*) FROM questions WHERE state = 'open'), "
            "(SELECT count(*) FROM letters WHERE id NOT IN (SELECT id FROM handled))"
        ).fetchone()
        open_runs = {row[0]: row[1] for row in db.execute(runs)}
        return Counts(
            open_runs=open_runs,
            questions=questions,
            dead_letters=letters,
            is_current=mesh.feed.is_current,
            indexing=indexing,
            workers=[f"A worker of {c.service} is {note}" for c in conditions for note in c.notes],
        )

    return await mesh.read(read)


@router.get("/overview")
async def show_overview(
    mesh: Mesh, minutes: Annotated[int, Query(ge=10, le=1440)] = 60
) -> Overview:
    width = minutes * 60 / _BUCKETS
    first = (time.time() // width - _BUCKETS + 1) * width
    buckets = await mesh.read(
        lambda db: [_bucket(db, first + n * width, width) for n in range(_BUCKETS)]
    )
    for at, unread, oldest_wait in list(mesh.backlog.samples):
        if 0 <= (number := int((at - first) // width)) < _BUCKETS:
            buckets[number].backlog, buckets[number].oldest_wait = unread, oldest_wait
    # Old events bring old edges while they are being indexed.
    recent = "SELECT caller, callee FROM edges WHERE seen_at >= ?"
    edges = mesh.database.db.execute(recent, (time.time() - EDGE_SECONDS,))
    return Overview(
        bucket_seconds=width,
        buckets=buckets,
        capabilities=[*agents_of(mesh, mesh.registry.directory.serving())],
        calls=[(caller, callee) for caller, callee in edges],
        backlog=mesh.backlog.of_service,
    )


def _bucket(db: Connection, at: float, width: float) -> Bucket:
    within, span = (
        "FROM runs WHERE ended_at >= ? AND ended_at < ? AND parent IS NULL",
        (at, at + width),
    )
    totals = db.execute(
        "SELECT total(status = 'completed') AS completed, total(status = 'failed') AS failed, "
        f"total(tokens) AS tokens, total(usd) AS usd {within}",
        span,
    ).fetchone()
    latest = f"SELECT ended_at - started_at {within} ORDER BY ended_at DESC LIMIT {_MAX_DURATIONS}"
    bucket = Bucket(at=at, **totals)
    if seconds := sorted(each for (each,) in db.execute(latest, span)):
        bucket.median_seconds = seconds[len(seconds) // 2]
        bucket.p95_seconds = seconds[len(seconds) * 95 // 100]
    return bucket
