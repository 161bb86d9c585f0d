"""Starts, finds and follows runs."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from sqlite3 import Connection, Row
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from pydantic import AwareDatetime, BaseModel, Field

from callmesh.protocol.blobs import is_reference
from callmesh.protocol.json_numbers import from_text
from callmesh.protocol.messages import Result
from callmesh.protocol.priority import Priority
from callmesh.protocol.rows import RunRow
from callmesh.views.runs import RunStatus
from callmesh_gateway.api.common import (
    Body,
    EventStream,
    Id,
    Indexing,
    Key,
    Limit,
    Mesh,
    Reveal,
    Text,
    TheRun,
    Wait,
    Who,
)
from callmesh_gateway.api.downloads import BigValue
from callmesh_gateway.conversation import input_for, text_of
from callmesh_gateway.gateway import RECENT_EVENTS, Run, Terms
from callmesh_gateway.headlines import labels_of
from callmesh_gateway.index import texts
from callmesh_gateway.index.events import Frame
from callmesh_gateway.index.search import Cursor, RunFilter, newest_runs
from callmesh_gateway.viewers import FellBehind

router = APIRouter(tags=["runs"])


class RunSummary(BaseModel):
    run_id: str
    capability: str
    status: RunStatus | Literal["pending"] = Field(description="`pending`: no worker has read it")
    detail: str = ""
    cancelling: bool = Field(
        default=False, description="It has been told to stop, and has not ended"
    )
    title: str | None = Field(default=None, description="Its input's subject, or start")
    customer: str | None = Field(default=None, description="Its input's requester")
    decision: str | None = Field(default=None, description="From its output")
    service: str | None = None
    key: str | None = None
    root: str
    parent: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    usage: dict[str, float] = {}
    priority: Priority | None = None
    tenant: str | None = None
    not_before: float | None = Field(default=None, description="While it is put off")
    schedule: str | None = Field(default=None, description="The name of the one that started it")
    continued: int | None = Field(default=None, description="How often it has continued as new")


class RunDetail(RunSummary):
    kind: Literal["agent", "workflow"] | None = None
    revision: int = Field(default=0, description="How often it has been retried")
    input: Any = Field(default=None, description="Kept until the run completes")
    result: Result | None = None
    text: str | None = Field(default=None, description="What of the output is for whoever asked")
    big_input: BigValue | None = None
    big_output: BigValue | None = None
    erased: bool = Field(default=False, description="Its subject's data has been erased")


class RunPage(BaseModel):
    runs: list[RunSummary]
    next: str | None = Field(description="Pass it as `before`, for the next page")
    indexing: Indexing | None = Field(description="Null once older records are indexed too")


class NewRun(Body):
    input: Any = None
    timeout: Annotated[float, Field(gt=0, le=1e9)] | None = None
    priority: Priority | None = None
    delay: float | None = Field(default=None, description="Seconds after which it begins")
    at: AwareDatetime | None = Field(default=None, description="When it begins, instead of `delay`")


class NewMessage(Body):
    text: str
    thread: Annotated[str, Field(min_length=1, max_length=256)]


def summary_of(db: Connection, row: Row) -> RunSummary:
    headline = texts.headline(db, row["id"], row["capability"])._asdict()
    usage = {name: row[name] for name in ("tokens", "usd") if row[name]}
    return RunSummary(**row, **headline, run_id=row["id"], usage=usage)


def detail_of(run: Run, reveal: bool = False) -> RunDetail:
    if (view := run.view) is None:
        known = RunDetail(run_id=run.id, capability=run.capability, status="pending", root=run.id)
        if run.refusal:
            known.status, known.detail, known.result = "failed", run.refusal.message, run.result
            known.started_at = known.ended_at = run.began
        return known
    request, result = view.row.request, view.result if reveal else view.shown_result
    has_text = result and not result.error and not is_reference(run.result and run.result.output)
    return RunDetail(
        **view.as_json(),
        kind=run.kind,
        revision=view.row.revision if isinstance(view.row, RunRow) else 0,
        usage=result.usage if result else {},
        input=request.input if reveal else request.shown_input,
        result=result,
        decision=labels_of(result and result.output).get("decision"),
        text=text_of(result.output) if result and has_text else None,
        big_input=BigValue.of_run(run, "input"),
        big_output=BigValue.of_run(run, "output"),
        erased=run.is_erased,
    )


@router.post("/capabilities/{name}/runs", responses={202: {"model": RunDetail}})
async def start_run(
    mesh: Mesh,
    user: Who,
    name: Id,
    body: NewRun,
    request: Request,
    response: Response,
    reveal: Reveal,
    key: Key,
    wait: Wait = 0,
) -> RunDetail:
    """Calls any capability. The status is 200 if the run has ended, and 202 if it goes on.

    An idempotency key becomes the run's id.
    """
    # From the request's own JSON, since `body` has lost the digits that a float cannot hold.
    given = request.scope["json"].get("input")
    value = await asyncio.to_thread(from_text, given, mesh.offer(name).input_schema, "the input")
    terms = Terms(body.timeout, body.priority, body.delay, body.at)
    run = await mesh.start(user, name, value, key, terms)
    run = await mesh.ended(run, wait) if wait else run
    response.status_code = 200 if run.has_ended else 202
    return detail_of(run, reveal)


@router.post("/capabilities/{name}/messages", status_code=202)
async def send_message(mesh: Mesh, user: Who, name: Id, body: NewMessage, key: Key) -> RunDetail:
    """Starts a run from a line of chat, which is fitted to the capability's input."""
    schema = mesh.offer(name).input_schema
    value = await asyncio.to_thread(input_for, schema, body.text, body.thread)
    return detail_of(await mesh.start(user, name, value, key))


@router.get("/runs")
async def list_runs(
    mesh: Mesh,
    search: Annotated[
        str | None, Query(max_length=1024, description="An id or key starts so")
    ] = None,
    words: Annotated[
        str | None, Query(max_length=1024, description="As `search`, or in its input or decision")
    ] = None,
    status: Annotated[list[RunStatus] | None, Query()] = None,
    capability: Text = None,
    children: Annotated[bool, Query(description="Also runs that other runs called")] = False,
    before: Text = None,
    limit: Limit = 50,
) -> RunPage:
    """Newest first."""
    try:
        cursor = Cursor.parse(before) if before else None
    except ValueError:
        raise HTTPException(422, "before must be the `next` of the previous page") from None
    wanted = RunFilter(search, set(status or ()), capability, children, cursor, words)

    def read(db: Connection) -> RunPage:
        indexing = Indexing.of(mesh)  # first, so that null means that the page is complete
        rows = newest_runs(db, wanted, limit + 1)
        runs = [summary_of(db, row) for row in rows[:limit]]
        after = str(Cursor.of(rows[-2])) if len(rows) > limit else None
        return RunPage(runs=runs, next=after, indexing=indexing)

    return await mesh.read(read)


@router.get("/runs/{run_id}")
async def show_run(mesh: Mesh, run: TheRun, reveal: Reveal, wait: Wait = 0) -> RunDetail:
    detail = detail_of(await mesh.ended(run, wait) if wait else run, reveal)
    detail.title, detail.customer = texts.headline(mesh.database.db, run.id, run.capability)
    return detail


@router.get("/runs/{run_id}/events", response_class=EventStream)
async def follow_run(
    mesh: Mesh,
    run: TheRun,
    last_event_id: Annotated[int, Header(ge=-1, lt=2**63)] = -1,
    recent: Annotated[
        bool, Query(description=f"If it has continued as new, begin {RECENT_EVENTS:,} events back")
    ] = False,
) -> EventStream:
    """The events of the run and all below it, and then one named `end`."""
    return EventStream(_as_server_sent(mesh.events(run, last_event_id, recent=recent)))


async def _as_server_sent(batches: AsyncGenerator[list[Frame], None]) -> AsyncIterator[str]:
    yield "retry: 1000\n\n"
    with suppress(FellBehind):
        async with aclosing(batches):
            async for batch in batches:
                yield "".join(f"id: {f.position}\ndata: {f.body}\n\n" for f in batch) or ":\n\n"
        yield "event: end\ndata: {}\n\n"
