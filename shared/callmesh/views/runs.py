"""The state of runs and agent calls, from a partition's rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from callmesh.protocol.messages import Result
from callmesh.protocol.messages import RunStatus as RunStatus
from callmesh.protocol.rows import CallRow, JobRow, QuestionRow, RunRow, decode_row, entry_key
from callmesh.protocol.schedule import time_text
from callmesh.protocol.status import held_letters, status_of
from callmesh.views.backlog import HoldUp, hold_up_of


@dataclass(frozen=True, slots=True)
class RunView:
    service: str
    partition: int
    row: RunRow | JobRow
    status: RunStatus
    detail: str
    held_letters: list[str] = field(default_factory=list)
    is_masked: bool = False  # a worker has hidden the secrets in its output
    hold_up: HoldUp | None = None  # known only from the rows, and not from a worker's report

    @property
    def id(self) -> str:
        return self.row.request.call_id

    @property
    def capability(self) -> str:
        return self.row.request.capability

    @property
    def is_cancelling(self) -> bool:
        return isinstance(self.row, RunRow) and bool(self.row.cancelling)

    @property
    def continued(self) -> int | None:
        """How often it has continued as new."""
        return self.row.continued if isinstance(self.row, RunRow) else None

    @property
    def result(self) -> Result | None:
        return result_of(self.row)

    @property
    def shown_result(self) -> Result | None:
        """Without the secrets in its output."""
        if result := self.result:
            result.output = self.row.request.shown_output(result.output)
        return result

    def as_json(self) -> dict[str, Any]:
        request = self.row.request
        return {
            "run_id": self.id,
            "capability": self.capability,
            "service": self.service,
            "status": self.status,
            "detail": self.detail,
            "cancelling": self.is_cancelling,
            "key": request.key,
            "root": request.root_id,
            "parent": request.parent,
            "started_at": self.row.accepted_at,
            "ended_at": self.row.ended_at,
            "priority": request.priority,
            "tenant": request.tenant,
            "not_before": request.not_before,
            "schedule": request.schedule and request.schedule.name,
            "continued": self.continued,
        }


def put_off_beyond(view: RunView, moment: float) -> str | None:
    """Why it is no use to wait until that moment for the run to answer a query."""
    if (not_before := view.row.request.not_before) is None or not_before <= moment:
        return None
    return f"run {view.id} has no state yet: it is to begin at {time_text(round(not_before))}"


def result_of(row: RunRow | JobRow) -> Result | None:
    revision = row.revision if isinstance(row, RunRow) else row.request.revision
    return Result.of(row.request.call_id, row.outcome, revision) if row.outcome else None


def all_work(service: str, partition: int, rows: Mapping[str, bytes]) -> Iterator[RunView]:
    """Every run, and every call to an agent that came from outside any run."""
    calls: defaultdict[tuple[str, str | None], list[CallRow]] = defaultdict(list)
    questions: dict[tuple[str, str], QuestionRow] = {}
    work: list[tuple[str, RunRow | JobRow]] = []
    for key, value in rows.items():
        if key.startswith(("run/", "job/", "call/", "question/")):
            match row := decode_row(key, value):
                case CallRow():
                    calls[row.workflow, row.request.parent].append(row)
                case QuestionRow(state="open"):
                    questions[row.asker.capability, row.asker.call_id] = row
                case RunRow():
                    work.append((key, row))
                case JobRow() if row.request.parent is None:
                    work.append((key, row))
    for key, row in work:
        name, begun = (row.request.capability, row.request.call_id), entry_key(key, 0) in rows
        status, detail = status_of(row, calls[name], questions.get(name), begun)
        letters, hold_up = held_letters(calls[name]), hold_up_of(row, calls[name], status)
        yield RunView(service, partition, row, status, detail, letters, hold_up=hold_up)


def open_work(service: str, partition: int, rows: Mapping[str, bytes]) -> Iterator[RunView]:
    return (view for view in all_work(service, partition, rows) if view.row.outcome is None)
