"""Questions for people."""

import asyncio
from sqlite3 import Connection
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, Field

from callmesh.core.outside import new_answer
from callmesh.core.serving.questions import why_closed
from callmesh.errors import AnswerRefused
from callmesh.protocol.messages import Outcome
from callmesh.views.questions import QuestionView
from callmesh_gateway.actions import Attempt
from callmesh_gateway.api.common import Asking, Body, Id, Limit, Mesh, Text, Wait
from callmesh_gateway.api.downloads import BigValue
from callmesh_gateway.gateway import Gateway
from callmesh_gateway.headlines import headline_of, priority_of
from callmesh_gateway.index.runs import question_of
from callmesh_gateway.waiting import until

router = APIRouter(tags=["inbox"])

_WORKER_SECONDS = 10.0
_INDEXING_SECONDS = 2.0
_MAX_PENDING = 20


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
    title: str | None = Field(description="Its context's subject, or start")
    customer: str | None = Field(description="Its context's requester")
    priority: str | None = Field(description="Its context's")
    pending: list[str] = Field(description="Who has sent an answer that no worker has read")


class QuestionDetail(QuestionSummary):
    context: Any
    big_context: BigValue | None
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
            "ORDER BY asked_at, id LIMIT ? OFFSET ?",
            (queue, limit, offset),
        ).fetchall()
        questions = summaries_of(mesh, db, [question_id for (question_id,) in ids])
        counts = db.execute("SELECT queue, count(*) FROM questions WHERE state = 'open' GROUP BY 1")
        return Inbox(questions=questions, queues=dict(map(tuple, counts)))

    return await mesh.read(read)


@router.get("/inbox/{question_id}")
async def show_question(mesh: Mesh, question_id: Id) -> QuestionDetail:
    view = mesh.question(question_id)
    about = _about(mesh, mesh.database.db, view)
    return QuestionDetail(**about, big_context=BigValue.of_question(view.row))


@router.post(
    "/inbox/{question_id}/answer",
    status_code=204,
    responses={202: {"description": "No worker has read it yet. It waits for one."}},
)
async def answer_question(
    mesh: Mesh, asker: Asking, question_id: Id, body: NewAnswer, wait: Wait = _WORKER_SECONDS
) -> Response:
    """422 means that it does not fit, and the question stays open. 409 means that it has closed."""
    view = mesh.question(question_id)
    # A comment is part of the answer, and must be erased with it.
    about = view.row.asker.capability, question_id, None if view.row.data_key else body.comment
    async with mesh.actions.attempt(asker, "answer", *about) as attempt:
        reply = None if attempt.earlier else await _send(mesh, attempt, view, body)
    if reply is None:
        earlier = await mesh.actions.outcome(attempt.recorded_id, wait)
        is_taken = earlier is not None and earlier.state in ("done", "refused")
        refusal = earlier.reason if earlier and is_taken else None
    else:  # unlike a receipt, this comes from a worker of any release
        is_taken = bool((await asyncio.wait([reply], timeout=wait))[0])
        failure = reply.result().failure if is_taken else None
        refusal = failure.message if failure else None
    if refusal:
        raise HTTPException(422 if refusal.startswith("the answer") else 409, refusal)
    if not is_taken:
        return Response(status_code=202)
    await until(lambda: mesh.question(question_id).row.state != "open", _INDEXING_SECONDS)
    return Response(status_code=204)


async def _send(
    mesh: Gateway, attempt: Attempt, view: QuestionView, body: NewAnswer
) -> asyncio.Future[Outcome]:
    if view.row.state != "open":
        raise HTTPException(409, why_closed(view.row.id, view.row))
    try:
        answer = new_answer(view.row, body.value, attempt.audit.by, body.comment)
    except AnswerRefused as refusal:
        raise HTTPException(422, str(refusal)) from None
    answer.call_id = attempt.id
    record, reply = mesh.operator.prepare_answer(view, answer)
    await mesh.actions.send(attempt, record)
    return reply


def summaries_of(mesh: Gateway, db: Connection, ids: list[str]) -> list[QuestionSummary]:
    views = filter(None, (question_of(db, question_id) for question_id in ids))
    return [QuestionSummary(**_about(mesh, db, view)) for view in views]


def _about(mesh: Gateway, db: Connection, view: QuestionView) -> dict[str, Any]:
    answers = mesh.outcomes.newest(db, _MAX_PENDING, subject=view.row.id, action="answer")
    pending = [each.by for each in reversed(answers) if each.state == "pending"]
    more = {"priority": priority_of(view.row.context), "pending": pending}
    return view.as_json() | headline_of(view.row.context)._asdict() | more
