"""Dead letters."""

import math
from codecs import BOM_UTF8
from sqlite3 import Connection
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field, model_validator
from pydantic_core import from_json

from callmesh.kafka.redriving import carry_out
from callmesh.protocol.blobs import blobs_named_in
from callmesh.protocol.messages import message_in
from callmesh.protocol.records import Record
from callmesh.protocol.secrets import HIDDEN
from callmesh.views import redrive
from callmesh.views.letters import STATE_AFTER, Letter
from callmesh.views.redrive import Plan
from callmesh_gateway.actions import Attempt
from callmesh_gateway.api.common import Asking, Body, Id, Limit, Mesh, Wait
from callmesh_gateway.gateway import Gateway
from callmesh_gateway.index.actions import letter_after
from callmesh_gateway.outcomes import Action
from callmesh_gateway.waiting import on_kafka, until

router = APIRouter(tags=["dead letters"])

_OPEN = "id NOT IN (SELECT id FROM handled)"
_MAX_GROUPS = 200
_MAX_EFFECTS_SHOWN = 100
_INDEXING_SECONDS = 2.0
_WORKER_SECONDS = 2.0


class Cause(BaseModel):
    """What the letters of one group share. `cause` is the error without its numbers and ids."""

    capability: str | None
    state: str
    cause: str


class Group(Cause):
    count: int
    message: str = Field(description="One letter's whole error")
    errors_differ: bool = Field(description="In their numbers, ids or quoted text")
    oldest: float
    newest: float


class LetterSummary(BaseModel):
    id: str
    at: float
    capability: str | None
    state: str
    cause: str
    message: str


class Choice(Body):
    """Either `ids`, or a `group`."""

    ids: Annotated[set[str], Field(max_length=10_000, default_factory=set)]
    group: Cause | None = None
    until: float | None = Field(default=None, description="Leave out any that came later")
    dry_run: bool = False
    reason: Annotated[str, Field(max_length=500)] | None = None
    corrected: str | None = Field(default=None, description="New JSON text for one rejected record")

    @model_validator(mode="after")
    def _names_some(self) -> Self:
        if bool(self.ids) == bool(self.group):
            raise ValueError("give either ids or a group")
        if self.corrected is not None and len(self.ids) != 1:
            raise ValueError("a correction is for exactly one id")
        return self

    def has(self, letter: Letter) -> bool:
        if self.until is not None and letter.about.at > self.until:
            return False
        if self.group is None:
            return letter.about.id in self.ids
        own = Cause(capability=letter.about.capability, state=letter.state, cause=letter.cause)
        return own == self.group


class Effect(BaseModel):
    id: str
    effect: str
    refused: bool


class Handling(BaseModel):
    count: int = Field(description="How many were handled, or would be")
    refused: int
    effects: list[Effect] = Field(description="The first hundred, refusals first")
    action: Action | None = Field(
        default=None, description="Whether the workers took them. Null if nothing was sent."
    )


@router.get("/dead-letters/groups")
async def group_letters(mesh: Mesh) -> list[Group]:
    """Those that are not handled, by cause, the largest group first."""
    query = (
        "SELECT capability, state, cause, count(*) AS count, min(message) AS message, "
        "min(message) != max(message) AS errors_differ, min(at) AS oldest, max(at) AS newest "
        f"FROM letters WHERE {_OPEN} GROUP BY 1, 2, 3 ORDER BY 4 DESC LIMIT ?"
    )
    return await mesh.read(lambda db: [Group(**row) for row in db.execute(query, (_MAX_GROUPS,))])


@router.get("/dead-letters")
async def list_letters(
    mesh: Mesh,
    capability: str | None = None,
    state: str | None = None,
    cause: str | None = None,
    limit: Limit = 50,
) -> list[LetterSummary]:
    """Those that are not handled, newest first."""
    query = (
        f"SELECT id, at, capability, state, cause, message FROM letters WHERE {_OPEN} "
        "AND capability IS coalesce(?, capability) AND state = coalesce(?, state) "
        "AND cause = coalesce(?, cause) ORDER BY at DESC LIMIT ?"
    )
    values = capability, state, cause, limit
    return await mesh.read(lambda db: [LetterSummary(**row) for row in db.execute(query, values)])


@router.get("/dead-letters/{letter_id}")
async def show_letter(mesh: Mesh, letter_id: Id) -> dict[str, Any]:
    """Where and why, and the original's key, value and headers, as `dlq show -o json` has them.

    `became` is the new letter, if this one was redriven and refused again.
    """
    db = mesh.database.db
    query = "SELECT body, action, handled.at, reason FROM letters LEFT JOIN handled USING (id)"
    if (row := db.execute(f"{query} WHERE id = ?", (letter_id,)).fetchone()) is None:
        raise HTTPException(404, f"there is no dead letter {letter_id}")
    letter: dict[str, Any] = from_json(row["body"])
    return letter | {
        "state": STATE_AFTER.get(row["action"], letter["state"]),
        "handled": row["action"] and {"at": row["at"], "reason": row["reason"]},
        "became": letter_after(db, letter_id),
    }


@router.post("/dead-letters/{action}")
async def handle_letters(
    mesh: Mesh,
    asker: Asking,
    action: Literal["redrive", "discard"],
    choice: Choice,
    wait: Wait = _WORKER_SECONDS,
) -> Handling:
    """A letter is handled once, however many ask. With `dry_run`, it only counts."""
    async with mesh.actions.attempt(asker, action, detail=choice.reason) as attempt:
        if attempt.earlier and choice.group:  # finish it, without the letters that it has led to
            choice.until = min(choice.until or math.inf, attempt.earlier.at)
        # From Kafka and not the index, which may be a moment behind.
        letters = await on_kafka(lambda: list(filter(choice.has, mesh.inspector.letters())))
        plans = await on_kafka(_plan, mesh, attempt, action, choice, letters)
        if any(plan.records for plan in plans) and not choice.dry_run:
            attempt.audit.capability = letters[0].about.capability
            plans = await _carry_out(mesh, attempt, plans)
    was_sent = attempt.is_recorded or attempt.earlier is not None
    shown = sorted(plans, key=lambda plan: not plan.refused)[:_MAX_EFFECTS_SHOWN]
    return Handling(
        count=sum(bool(plan.records) for plan in plans),
        refused=sum(plan.refused for plan in plans),
        effects=[Effect(id=p.letter_id, effect=p.effect, refused=p.refused) for p in shown],
        action=await mesh.actions.outcome(attempt.recorded_id, wait) if was_sent else None,
    )


def _plan(
    mesh: Gateway, attempt: Attempt, action: redrive.Action, choice: Choice, letters: list[Letter]
) -> list[Plan]:
    if missing := choice.ids - {letter.about.id for letter in letters}:
        raise HTTPException(404, f"there is no dead letter {min(missing)[:100]}")
    corrected = None if choice.corrected is None else choice.corrected.encode()
    if corrected is not None and letters[0].about.call:
        raise HTTPException(409, "only a rejected record can be corrected, and this is a call")
    if corrected is not None and letters[0].about.secret_fields and HIDDEN.encode() in corrected:
        raise HTTPException(409, f"{HIDDEN} stands for a hidden value: put that in its place")
    if corrected is not None and _blobs_in(corrected) - _blobs_in(letters[0].original.value):
        raise HTTPException(409, "a correction cannot name a blob that the record did not")
    reason = ": ".join(filter(None, [attempt.audit.by, choice.reason]))
    return mesh.inspector.plan(letters, action, corrected, reason, attempt.id)


def _blobs_in(value: bytes | None) -> set[str]:
    """Of a message as a worker would read it, however its JSON is spelled."""
    message = message_in(value and value.removeprefix(BOM_UTF8))
    return set(blobs_named_in(message.encode())) if message else set()


async def _carry_out(mesh: Gateway, attempt: Attempt, plans: list[Plan]) -> list[Plan]:
    def announce(todo: list[Plan]) -> list[Record]:
        audit = attempt.audit
        audit.subject = todo[0].letter_id if len(todo) == 1 else f"{len(todo):,} dead letters"
        audit.receipts = sum(plan.has_receipt for plan in todo)
        return [mesh.actions.record_of(audit)]

    async with mesh.actions.lock("dead letters"):  # or our own tries would fence each other
        plans = await on_kafka(carry_out, mesh.inspector.cluster, plans, announce)
    if done := [plan.letter_id for plan in plans if plan.records]:
        attempt.is_recorded = True
        await until(lambda: _is_handled(mesh.database.db, done[-1]), _INDEXING_SECONDS)
    return plans


def _is_handled(db: Connection, letter_id: str) -> bool:
    return db.execute("SELECT 1 FROM handled WHERE id = ?", (letter_id,)).fetchone() is not None
