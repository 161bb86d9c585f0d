"""How each action stands. Only the mesh's own word makes one done or refused."""

from collections.abc import Callable
from sqlite3 import Connection
from typing import Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from callmesh.core.serving.questions import why_closed
from callmesh.protocol.audit import Audit
from callmesh_gateway.backlog import Sample
from callmesh_gateway.index import actions, gaps
from callmesh_gateway.index.actions import Entry, Verdict
from callmesh_gateway.index.events import has_erasable, refusal_of
from callmesh_gateway.index.runs import has_run, question_of

State = Literal["pending", "done", "refused", "unknown"]

SKEW_SECONDS = 1.0
# An action's message is in Kafka well within this time of its record, if it ever is.
_SENDING_SECONDS = 15.0
_NO_WORD = "it is not waiting in Kafka, and no worker has said that it read it"
_NOT_RECORDED = "the gateway that took it did not record outcomes"
# The audit topic is never erased, so this stands there for a reason that may quote a subject.
REASON_NOT_KEPT = "the reason is not kept, as it may quote data that can be erased"


class Action(Audit):
    data_keys: SkipJsonSchema[None] = Field(default=None, exclude=True)
    position: int
    state: State = Field(description="`unknown`: the mesh has given no word, and none is due")
    reason: str | None = Field(description="Why it was refused, or is unknown")


class Outcomes:
    """`current_at` gives the time at which the index last had all that Kafka did."""

    def __init__(self, sample: Callable[[], Sample | None], current_at: Callable[[], float]):
        self._sample = sample
        self._current_at = current_at

    def of(self, db: Connection, entry: Entry) -> Action:
        audit = entry.audit
        state: State
        reason: str | None
        if audit.id is None:
            state, reason = "unknown", _NOT_RECORDED
        elif verdict := _best_verdict(db, audit, audit.id):
            state, reason = "refused" if verdict.refused else "done", verdict.reason
        elif self._is_missing(db, audit):
            state, reason = "unknown", _NO_WORD
        else:
            state, reason = "pending", None
        return Action(**dict(audit), position=entry.position, state=state, reason=reason)

    def newest(self, db: Connection, limit: int, **equal: str | None) -> list[Action]:
        return [self.of(db, entry) for entry in actions.newest(db, limit, actions.NEWEST, **equal)]

    def _is_missing(self, db: Connection, audit: Audit) -> bool:
        """Its gateway died before sending it, or a worker of 0.1.0 read it, and gave no receipt."""
        sample = self._sample()
        if sample is None or sample.unread.beyond or sample.began_at < audit.at + _SENDING_SECONDS:
            return False
        # A command for a run that has not begun is kept until it does.
        if audit.id in sample.unread.actions or sample.requests_for(audit.subject or ""):
            return False
        return self._current_at() > sample.ended_at and gaps.progress(db) is None


def _best_verdict(db: Connection, audit: Audit, action_id: str) -> Verdict | None:
    recorded = actions.recorded_verdict(db, action_id)
    if recorded is None:
        return verdict_of(db, audit)
    told = verdict_of(db, audit) if recorded.reason == REASON_NOT_KEPT else None
    return told if told and told.refused else recorded


def verdict_of(db: Connection, audit: Audit) -> Verdict | None:
    """From the workers' receipts and rows."""
    if audit.action == "start":
        return _verdict_of_start(db, audit.subject or "", audit.capability or "", audit.at)
    verdict = actions.verdict_of_receipts(db, audit)
    if verdict is None and audit.action == "answer":
        question = question_of(db, audit.subject or "")
        if question and (row := question.row).state != "open":
            is_taken = row.answer is not None and row.answer.call_id == audit.id
            return Verdict(not is_taken, None if is_taken else why_closed(row.id, row))
    return verdict


def _verdict_of_start(db: Connection, run_id: str, capability: str, at: float) -> Verdict | None:
    if has_run(db, run_id, capability):
        return Verdict(refused=False)
    refusal = refusal_of(db, run_id, capability, at - SKEW_SECONDS)
    return Verdict(True, refusal.message, has_erasable(db, run_id)) if refusal else None
