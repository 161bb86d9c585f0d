"""Who has done what, and what became of it."""

import heapq
from itertools import chain
from sqlite3 import Connection
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from callmesh_gateway.api.common import Limit, Mesh, Text, Who
from callmesh_gateway.index import actions, texts
from callmesh_gateway.index.runs import question_of
from callmesh_gateway.outcomes import Action

router = APIRouter(tags=["people"])

_MAX_TITLE_CHARACTERS = 200


class Me(BaseModel):
    name: str
    role: Literal["read", "operator"]
    namespace: str


class AuditEntry(Action):
    title: str | None = Field(description="The run's key or subject, or the question, while known")


@router.get("/me")
async def who_am_i(mesh: Mesh, user: Who) -> Me:
    return Me(name=user.name, role=user.role, namespace=mesh.settings.namespace)


@router.get("/audit")
async def list_actions(
    mesh: Mesh,
    subject: Annotated[list[str] | None, Query(max_length=100, description="Any of these")] = None,
    key: Annotated[str | None, Query(max_length=1024, description="An Idempotency-Key")] = None,
    action: Text = None,
    before: Annotated[int, Query(ge=0, lt=2**63, description="A `position`")] = actions.NEWEST,
    limit: Limit = 100,
) -> list[AuditEntry]:
    """Who has asked any gateway to do what, newest first, and how each stands."""
    wanted = {"key": key, "action": action}

    def read(db: Connection) -> list[AuditEntry]:
        subjects: list[str | None] = [*set(subject or ())] or [None]
        lists = (actions.newest(db, limit, before, subject=each, **wanted) for each in subjects)
        entries = heapq.nlargest(limit, chain.from_iterable(lists), key=lambda each: each.position)
        found = (mesh.outcomes.of(db, entry) for entry in entries)
        return [AuditEntry(**dict(each), title=_title_of(db, each)) for each in found]

    return await mesh.read(read)


def _title_of(db: Connection, action: Action) -> str | None:
    subject, capability = action.subject or "", action.capability or ""
    if action.action == "answer":
        question = question_of(db, subject)
        return question.row.text[:_MAX_TITLE_CHARACTERS] if question else None
    query = "SELECT key FROM runs WHERE id = ? AND capability = ?"
    (key,) = db.execute(query, (subject, capability)).fetchone() or (None,)
    return key or texts.headline(db, subject, capability).title
