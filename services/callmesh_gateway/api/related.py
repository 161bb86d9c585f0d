"""What lies around a run: the runs and questions that belong with it, and its calls' values."""

from contextlib import closing
from sqlite3 import Connection
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, Field

from callmesh.kafka.cluster import Cluster
from callmesh.kafka.inspector import CLOCK_MARGIN_SECONDS
from callmesh.kafka.reader import Reader
from callmesh.protocol.events import Event
from callmesh.protocol.records import Place
from callmesh_gateway.api.common import Mesh, TheRun
from callmesh_gateway.api.inbox import QuestionSummary, summaries_of
from callmesh_gateway.api.runs import RunSummary, summary_of
from callmesh_gateway.index.side_events import place_of_value
from callmesh_gateway.waiting import on_kafka

router = APIRouter(tags=["runs"])

MAX_RELATED = 100


class Related(BaseModel):
    """Of the runs that have not expired. Each list has at most 100."""

    started_by: RunSummary | None = Field(description="The run that started this one, detached")
    started: list[RunSummary]
    questions: list[QuestionSummary] = Field(
        description="Of its tree, and of those that it started"
    )


class Value(BaseModel):
    value: Any


@router.get("/runs/{run_id}/related")
async def show_related(mesh: Mesh, run: TheRun) -> Related:
    def linked(db: Connection, theirs: str, ours: str) -> list[RunSummary]:
        query = (
            f"SELECT runs.* FROM links JOIN runs ON (runs.id, runs.capability) = ({theirs}) "
            f"WHERE ({ours}) = (?, ?) ORDER BY position LIMIT {MAX_RELATED}"
        )
        return [summary_of(db, row) for row in db.execute(query, (run.id, run.capability))]

    def read(db: Connection) -> Related:
        starter, detached = "starter_id, starter_capability", "run_id, run_capability"
        started, roots = linked(db, detached, starter), [run.root]
        roots += (each.root for each in started)
        ids = db.execute(
            f"SELECT id FROM questions WHERE root_id IN ({', '.join('?' * len(roots))}) "
            f"ORDER BY state != 'open', asked_at LIMIT {MAX_RELATED}",
            roots,
        )
        return Related(
            started_by=next(iter(linked(db, starter, detached)), None),
            started=started,
            questions=summaries_of(mesh, db, [question_id for (question_id,) in ids]),
        )

    return await mesh.read(read)


@router.get("/runs/{run_id}/values/{side}")
async def show_value(
    mesh: Mesh,
    run: TheRun,
    side: Literal["input", "output"],
    call: Annotated[str | None, Query(max_length=1024, description="By default, the run")] = None,
) -> Value:
    """The whole of a value whose event shows only the start. Secrets stay hidden."""
    is_own, since = call in (None, run.id), run.began - CLOCK_MARGIN_SECONDS
    capability = run.capability if is_own and run.id == run.root else None
    found = place_of_value(mesh.database.db, run.root, call or run.id, side, since, capability)
    if found:
        place = Place(mesh.settings.topics.events, found[0])
        if event := await on_kafka(_event_at, mesh.inspector.cluster, place, found[1]):
            return Value(value=event.data)
    if is_own and run.view:
        result = run.view.shown_result
        kept = run.view.row.request.shown_input if side == "input" else result and result.output
        if kept is not None:
            return Value(value=kept)
    raise HTTPException(404, f"the whole {side} was not kept, or has passed its retention")


def _event_at(cluster: Cluster, place: Place, offset: int) -> Event | None:
    with closing(Reader(cluster, {place: offset}, lasting=False)) as reader:
        while not reader.caught_up:
            for record in reader.poll():
                is_kept = record.offset == offset
                return Event.model_validate_json(record.value or b"") if is_kept else None
    return None
