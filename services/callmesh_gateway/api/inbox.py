"""Questions for people."""

import asyncio
from sqlite3 import Connection
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, Field

from callmesh.core.serving.questions import why_closed
from callmesh.errors import AnswerRefused
from callmesh.views.questions import QuestionView
from callmesh_gateway.api.common import Body, Id, Limit, Mesh, Text, Who
from callmesh_gateway.gateway import Gateway, until
from callmesh_gateway.index.runs import question_of

router = APIRouter(tags=["inbox"])

_WORKER_SECONDS = 10.0
_INDEXING_SECONDS = 2.0


class QuestionSummary(BaseModel):
    id: str
    queue: str
    text: str
    approval: bool
    state: Literal["open", "answered", "expired", "withdrawn"]
    capability: str
    run_id: str
    root: str
    key: str | None
    spent: dict[str, float]
    asked_at: float
    deadline: float | None


class QuestionDetail(QuestionSummary):
    context: Any
    answer_schema: dict[str, Any]
    answer: dict[str, Any] | None


class Inbox(BaseModel):
    questions: list[QuestionSummary]
    queues: dict[str, int] = Field(description="How many are open in each")


class NewAnswer(Body):
    value: Any
    comment: Annotated[str, Field(max_length=500)] | None = None


@router.get("/inbox")
async def list_questions(
    mesh: Mesh,
    queue: Text = None,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Limit = 100,
) -> Inbox:
    """The open ones, oldest first."""

    def read(db: Connection) -> Inbox:
        ids = db.execute(
            "SELECT id FROM questions WHERE state = 'open' AND queue = coalesce(?, queue) "
            "ORDER BY asked_at LIMIT ? OFFSET ?",
            (queue, limit, offset),
        ).fetchall()
        views = filter(None, (question_of(db, question_id) for (question_id,) in ids))
        counts = db.execute("SELECT queue, count(*) FROM questions WHERE state = 'open' GROUP BY 1")
        questions = [QuestionSummary(**view.as_json()) for view in views]
        return Inbox(questions=questions, queues=dict(map(tuple, counts)))

    return await mesh.read(read)


@router.get("/inbox/{question_id}")
async def show_question(mesh: Mesh, question_id: Id) -> QuestionDetail:
    return QuestionDetail(**_existing(mesh, question_id).as_json())


@router.post(
    "/inbox/{question_id}/answer",
    status_code=204,
    responses={202: {"description": "No worker has read it yet. It waits for one."}},
)
async def answer_question(mesh: Mesh, user: Who, question_id: Id, body: NewAnswer) -> Response:
    """422 means that it does not fit, and the question stays open. 409 means that it has closed."""
    view = _existing(mesh, question_id)
    if view.row.state != "open":
        raise HTTPException(409, why_closed(question_id, view.row))
    about = {"capability": view.row.asker.capability, "subject": question_id}
    await mesh.record(user, "answer", **about, detail=body.comment)
    try:
        async with asyncio.timeout(_WORKER_SECONDS):
            await mesh.client.answer(view.question, body.value, by=user.name, comment=body.comment)
    except AnswerRefused as refusal:
        is_invalid = str(refusal).startswith("the answer")
        raise HTTPException(422 if is_invalid else 409, str(refusal)) from None
    except TimeoutError:
        return Response(status_code=202)
    await until(lambda: _existing(mesh, question_id).row.state != "open", _INDEXING_SECONDS)
    return Response(status_code=204)


def _existing(mesh: Gateway, question_id: str) -> QuestionView:
    doubt = mesh.why_it_may_lack("question")
    if (view := question_of(mesh.database.db, question_id)) is None:
        raise doubt or HTTPException(404, why_closed(question_id, None))
    return view
