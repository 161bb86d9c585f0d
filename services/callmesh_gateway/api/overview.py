"""The figures and the map on the console's first page."""

import asyncio
import time
from bisect import bisect
from collections import Counter
from itertools import accumulate
from sqlite3 import Connection
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from callmesh_gateway.api.agents import Agent, agents_of
from callmesh_gateway.api.common import Indexing, Mesh
from callmesh_gateway.index.timing import PeoplesTime
from callmesh_gateway.index.writer import EDGE_SECONDS

router = APIRouter(tags=["overview"])

_BUCKETS = 60
# Percentiles come from the latest so many runs of each bucket.
_MAX_DURATIONS = 1000


class Duration(NamedTuple):
    seconds: float
    runs: float  # that it stands for, in a bucket with too many to look at


class Bucket(BaseModel):
    """Of the runs that ended in it, and that no other run had called."""

    at: float
    completed: int = 0
    failed: int = 0
    tokens: float = 0
    usd: float = 0
    median_seconds: float | None = Field(default=None, description="Without the waits for people")
    p95_seconds: float | None = None
    backlog: int | None = Field(default=None, description="Requests that no worker has read")
    queued: int | None = Field(default=None, description="As in `/backlog`")
    oldest_wait: float | None = Field(default=None, description="As in `/backlog`")


class Counts(BaseModel):
    open_runs: dict[str, int]
    questions: int
    dead_letters: int
    is_current: bool = Field(description="False while the index is behind Kafka")
    indexing: Indexing | None = Field(description="Null once older records are indexed too")
    workers: list[str] = Field(description="Those that are recovering, or isolating suspects")
    down: list[str] = Field(description="Services that have not been heard from for 15 s")


class Overview(BaseModel):
    bucket_seconds: float
    buckets: list[Bucket]
    median_seconds: float | None = Field(description="As in a bucket, of them all")
    p95_seconds: float | None
    capabilities: list[Agent]
    calls: list[tuple[str, str]] = Field(description="Who has called whom in the last day")
    backlog: dict[str, int] = Field(description="Requests that no worker has read, by service")


@router.get("/counts")
async def show_counts(
    mesh: Mesh,
    children: Annotated[bool, Query(description="Also runs that other runs called")] = False,
) -> Counts:
    """What is open now."""
    conditions = mesh.registry.directory.conditions(time.time())
    down = mesh.registry.services_down if mesh.feed.is_current else []

    def read(db: Connection) -> Counts:
        indexing = Indexing.of(mesh)  # first, so that null means that the counts are complete
        runs = (
            "SELECT status, count(*) FROM runs WHERE ended_at IS NULL AND (? OR parent IS NULL) "
            "GROUP BY 1"
        )
        questions, letters = db.execute(
            "SELECT (SELECT count(*) FROM questions WHERE state = 'open'), "
            "(SELECT count(*) FROM letters WHERE id NOT IN (SELECT id FROM handled))"
        ).fetchone()
        open_runs = {row[0]: row[1] for row in db.execute(runs, (children,))}
        return Counts(
            open_runs=open_runs,
            questions=questions,
            dead_letters=letters,
            is_current=mesh.feed.is_current,
            indexing=indexing,
            workers=[f"A worker of {c.service} is {note}" for c in conditions for note in c.notes],
            down=down,
        )

    return await mesh.read(read)


@router.get("/overview")
async def show_overview(
    mesh: Mesh, minutes: Annotated[int, Query(ge=10, le=1440)] = 60
) -> Overview:
    width = minutes * 60 / _BUCKETS
    first = (time.time() // width - _BUCKETS + 1) * width

    def read(db: Connection) -> tuple[list[Bucket], list[float | None]]:
        people = PeoplesTime(db, first)
        found = [_bucket(db, first + n * width, width, people) for n in range(_BUCKETS)]
        return [each for each, _ in found], _percentiles([d for _, some in found for d in some])

    (buckets, (median, p95)), sample = await asyncio.gather(mesh.read(read), mesh.sampler.fresh())
    for at, unread, queued, oldest_wait in [
        *mesh.sampler.history,
        *([sample.point] if sample else []),
    ]:
        if 0 <= (number := int((at - first) // width)) < _BUCKETS:
            bucket = buckets[number]
            bucket.backlog, bucket.queued, bucket.oldest_wait = unread, queued, oldest_wait
    of_service = Counter({each.service: 0 for each in mesh.registry.directory.serving()})
    if sample:
        of_service.update(request.service for request in sample.unread.due(sample.ended_at))
        of_service.update(sample.unread.beyond)
    # Old events bring old edges while they are being indexed.
    recent = "SELECT caller, callee FROM edges WHERE seen_at >= ?"
    edges = mesh.database.db.execute(recent, (time.time() - EDGE_SECONDS,))
    return Overview(
        bucket_seconds=width,
        buckets=buckets,
        median_seconds=median,
        p95_seconds=p95,
        capabilities=[*agents_of(mesh, mesh.registry.directory.serving())],
        calls=[(caller, callee) for caller, callee in edges],
        backlog=of_service,
    )


def _bucket(
    db: Connection, at: float, width: float, people: PeoplesTime
) -> tuple[Bucket, list[Duration]]:
    within, span = (
        "FROM runs WHERE ended_at >= ? AND ended_at < ? AND parent IS NULL",
        (at, at + width),
    )
    totals = db.execute(
        "SELECT total(status = 'completed') AS completed, total(status = 'failed') AS failed, "
        f"total(tokens) AS tokens, total(usd) AS usd, count(*) AS ended {within}",
        span,
    ).fetchone()
    latest = f"SELECT id, tried_at, ended_at {within} ORDER BY ended_at DESC LIMIT {_MAX_DURATIONS}"
    seconds = [people.without(*run) for run in db.execute(latest, span)]
    durations = [Duration(each, totals["ended"] / len(seconds)) for each in seconds]
    median, p95 = _percentiles(durations)
    return Bucket(at=at, **totals, median_seconds=median, p95_seconds=p95), durations


def _percentiles(durations: list[Duration]) -> list[float | None]:
    """The median, and the 95th."""
    ordered = sorted(durations)
    sums = list(accumulate(each.runs for each in ordered))
    return [
        ordered[bisect(sums, share * sums[-1])].seconds if sums else None for share in (0.5, 0.95)
    ]
