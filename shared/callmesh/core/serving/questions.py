"""Questions for people: a run's own, and the approval of work before it begins.

A question is only a row, with its deadline in an index, so it can wait for days and holds nothing
in memory. The first valid answer closes it in the step that wakes its asker, so it has one answer.
"""

import json
from collections.abc import Callable
from typing import Any

from callmesh.core.calling.budgets import scopes_for, used_up
from callmesh.core.state.indexes import asked_by
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.workflow.commands import Ask
from callmesh.protocol.json_schema import check_against
from callmesh.protocol.limits import MAX_VALUE_BYTES
from callmesh.protocol.messages import Answer, Failure, Request
from callmesh.protocol.names import digest
from callmesh.protocol.rows import CallEnded, QuestionRow, RunRow, row_key
from callmesh.protocol.secrets import field_names, hide, masked, secrets_in
from callmesh.protocol.value_types import ValueType
from callmesh.protocol.values import BadValue, Json, check_value


class Questions:
    """One partition's. `on_closed` hears of each that is answered or expires."""

    def __init__(self, state: PartitionState, on_closed: Callable[[QuestionRow], None]) -> None:
        self._state = state
        self._world = state.world
        self._on_closed = on_closed

    def __len__(self) -> int:
        return self._state.table.state.count("questions")

    def is_open(self, question_id: str) -> bool:
        return self._get_open(question_id) is not None

    def any_open(self, asker: Request) -> bool:
        return bool(len(self) and self._state.keys_in(asked_by(asker)))

    def ask(self, run: RunRow, command: Ask) -> None:
        now = self._world.now
        limits = [scope.limit.until for scope in scopes_for(run, command.blocks)]
        own = None if command.timeout is None else now + command.timeout
        deadline = min(filter(None, [own, *limits]), default=None)
        row = QuestionRow(
            data_key=run.request.data_key,
            id=command.call_id,
            asker=run.request.without_input(),
            queue=command.queue,
            text=command.text,
            context=command.context,
            answer_schema=command.schema,
            secret_fields=field_names(command.answer_type.shape.secret_fields) or None,
            spent=command.spent,
            asked_at=now,
            deadline=deadline,
            budgeted=deadline != own,
        )
        self._world.called(_as_call(row), Json.of(row.text))
        self._put(row)

    def awaits_approval(self, request: Request, queue: str | None) -> bool:
        """Asks for it, unless this call with this input has been approved, or has asked."""
        if queue is None:
            return False
        given = json.dumps(request.input, sort_keys=True)
        question_id = digest("approval", request.capability, request.call_id, given)
        earlier = self._state.get(_key(question_id), QuestionRow)
        if earlier is None and self._world.layout.ring_digest:  # or it is from before encryption
            question_id = self._world.layout.keyed("approval", question_id)
            earlier = self._state.get(_key(question_id), QuestionRow)
        if earlier and (earlier.state == "open" or earlier.is_granted):
            return not earlier.is_granted
        row = QuestionRow(
            data_key=request.data_key,
            id=question_id,
            asker=request.without_input(),
            approval=True,
            queue=queue,
            text=f"May {request.capability} run with this input?",
            context=request.shown_input,
            answer_schema={"type": "boolean"},
            spent=request.spent or {},
            asked_at=self._world.now,
        )
        self._put(row)
        return True

    def answer(
        self, answer: Answer, type_of: Callable[[QuestionRow], ValueType[Any] | None]
    ) -> None:
        """Raises `BadValue`, which says why the answer is refused."""
        row = self._get_open(answer.question_id)
        if row is None:
            closed = self._state.get(_key(answer.question_id), QuestionRow)
            if not (closed and closed.answer and closed.answer.call_id == answer.call_id):
                raise BadValue(why_closed(answer.question_id, closed))
            return
        check_value(answer.value, "the answer")
        try:
            if not row.approval and (answer_type := type_of(row)):
                answer_type.decode(answer.value, "the answer")
            # Also where the type has passed it, since pydantic would take `true` for 1.
            check_against(row.answer_schema, answer.value, "the answer")
        except BadValue as error:
            secrets = secrets_in(answer.value, row.secret_fields or ())
            raise BadValue(hide(str(error), secrets)) from None
        row.state, row.answer = "answered", answer
        self._close(row)
        self._on_closed(row)

    def secret_fields_of(self, answer: Answer) -> list[str]:
        row = self._state.get(_key(answer.question_id), QuestionRow)
        return (row and row.secret_fields) or []

    def withdraw(self, question_id: str) -> None:
        if row := self._get_open(question_id):
            row.state = "withdrawn"
            self._close(row)

    def withdraw_all(self, asker: Request) -> None:
        is_any_open = "questions" in self._state.table.state.tallies
        for key in self._state.keys_in(asked_by(asker)) if is_any_open else ():
            self.withdraw(self._state.read(key, QuestionRow).id)

    def _get_open(self, question_id: str) -> QuestionRow | None:
        row = self._state.get(_key(question_id), QuestionRow) if len(self) else None
        return row if row and row.state == "open" else None

    def _put(self, row: QuestionRow) -> None:
        self._state.put(_key(row.id), row)
        data = {"question": row.id, "queue": row.queue}
        self._world.event("asked", _as_call(row), text=row.text, data=data)

    def expire(self, key: str) -> None:
        row = self._state.read(key, QuestionRow)
        row.state = "expired"
        self._close(row)
        self._on_closed(row)

    def _close(self, row: QuestionRow) -> None:
        now = self._world.now
        row.closed_at, row.expires_at = now, now + self._world.layout.duplicate_window
        if len(row.encode()) > MAX_VALUE_BYTES:
            row.context = None  # to make room for the answer
        self._state.put(_key(row.id), row)
        if row.answer:
            data = {"question": row.id, "by": row.answer.by}
            text = f"answered by {row.answer.by}"
            self._world.event("answered", _as_call(row), text=text, data=data)
        if not row.approval:
            ended = outcome_of(row)
            value = row.answer and masked(row.answer.value, row.secret_fields or ())
            shown = None if ended.failure else Json.of(ended.output | {"value": value})
            self._world.ended(_as_call(row), shown, ended.failure, {})


def outcome_of(row: QuestionRow) -> CallEnded:
    """A closed question, as an entry for its run's journal."""
    if answer := row.answer:
        output = {"value": answer.value, "by": answer.by, "comment": answer.comment}
        return CallEnded(call_id=row.id, output=output)
    if row.state == "expired" and row.budgeted:
        return CallEnded(call_id=row.id, failure=used_up("seconds"))
    kind, message = ("timeout", "nobody answered in time")
    if row.state == "withdrawn":
        kind, message = "cancelled", "the run stopped waiting"
    failure = Failure(kind=kind, message=message, may_have_happened=False)
    return CallEnded(call_id=row.id, failure=failure)


def denial_of(approval: QuestionRow) -> Failure | None:
    """An approval has no deadline, so it closes only with an answer."""
    answer = approval.answer
    if answer is None or answer.value is True:
        return None
    comment = f": {answer.comment}" if answer.comment else ""
    message = f"{answer.by} refused to approve it{comment}"
    return Failure(kind="denied", message=message, may_have_happened=False)


def why_closed(question_id: str, row: QuestionRow | None) -> str:
    if row is None:
        return f"there is no question {question_id}"
    if row.answer:
        return f"question {row.id} has already been answered, by {row.answer.by}"
    ending = "has expired" if row.state == "expired" else "was withdrawn by its run"
    return f"question {row.id} {ending}"


def _as_call(row: QuestionRow) -> Request:
    """For events. A run's question is a call in its tree; an approval is about the work itself."""
    if row.approval:
        return row.asker
    asker = row.asker
    return Request(
        data_key=row.data_key,
        capability=f"ask:{row.queue}",
        call_id=row.id,
        root=asker.root_id,
        parent=asker.call_id,
    )


def _key(question_id: str) -> str:
    return row_key("question", question_id)
