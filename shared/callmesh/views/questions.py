"""The inbox, from a partition's rows."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from callmesh.errors import AnswerRefused
from callmesh.protocol.rows import QuestionRow, decode_row
from callmesh.protocol.secrets import masked
from callmesh.protocol.slotted import as_json


@dataclass(frozen=True, kw_only=True)
class Question:
    """What a person is asked. An approval takes true or false, and its `context` is the input.

    `run_id` is the asking run, or the call to approve, and `root` is the first run of its tree.
    `spent` is what the runs above it had used when it was asked.
    """

    id: str
    queue: str
    text: str
    context: Any
    answer_schema: dict[str, Any]
    approval: bool
    capability: str
    run_id: str
    root: str = ""
    key: str | None
    spent: dict[str, float]
    asked_at: datetime
    deadline: datetime | None
    _view: "QuestionView" = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class QuestionView:
    service: str
    partition: int
    row: QuestionRow

    @property
    def question(self) -> Question:
        row = self.row
        return Question(
            **self._facts(),
            asked_at=datetime.fromtimestamp(row.asked_at, UTC),
            deadline=None if row.deadline is None else datetime.fromtimestamp(row.deadline, UTC),
            _view=self,
        )

    def as_json(self) -> dict[str, Any]:
        row, answer = self.row, self.row.answer
        return {
            **self._facts(),
            "state": row.state,
            "asked_at": row.asked_at,
            "deadline": row.deadline,
            "answer": answer
            and {"value": self.shown_answer, "by": answer.by, "comment": answer.comment},
        }

    @property
    def shown_answer(self) -> Any:
        answer = self.row.answer
        return answer and masked(answer.value, self.row.secret_fields or ())

    def _facts(self) -> dict[str, Any]:
        shown = {"id", "queue", "text", "context", "answer_schema", "approval", "spent"}
        asker = self.row.asker
        return {
            **as_json(self.row, include=shown),
            "capability": asker.capability,
            "run_id": asker.call_id,
            "root": asker.root_id,
            "key": asker.key,
        }


def all_questions(
    service: str, partition: int, rows: Mapping[str, bytes]
) -> Iterator[QuestionView]:
    """Open ones, and those that closed within the duplicate window."""
    for key, value in rows.items():
        if key.startswith("question/") and isinstance(row := decode_row(key, value), QuestionRow):
            yield QuestionView(service, partition, row)


def find_question(views: Iterable[QuestionView], question_id: str) -> QuestionView:
    for view in views:
        if view.row.id == question_id:
            return view
    raise AnswerRefused(f"there is no question {question_id}")
