"""What the core tells its host for metrics, traces and logs. Nothing depends on any of it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from callmesh.core.state.traces import Span, span_of_call, span_of_work
from callmesh.protocol.lifecycles import CallState
from callmesh.protocol.messages import Outcome, Request, RunState
from callmesh.protocol.reports import Full
from callmesh.protocol.rows import CallRow, WorkRow

Countable = Literal[
    "retries", "waits", "timeouts", "dead_letters", "late_replies", "repeated_requests"
]


class Counted(NamedTuple):
    what: Countable
    capability: str | None


@dataclass(slots=True)
class Queued:
    """Work has begun, this long after it was ready to."""

    capability: str
    seconds: float


@dataclass(slots=True)
class WaitedInKafka:
    """New work was read, this long after it was written."""

    seconds: float


@dataclass(slots=True)
class Stayed:
    """A run's request has stayed in its worker."""

    request: Request


@dataclass(slots=True)
class Ended:
    """A run or an agent's work, as its service saw it; or a call, as the calling run did."""

    kind: Literal["run", "agent", "call"]
    row: WorkRow | CallRow
    began: float
    at: float
    outcome: Outcome
    topic: str | None = None

    @property
    def request(self) -> Request:
        return self.row.request

    @property
    def span(self) -> Span:
        return span_of_call(self.row) if isinstance(self.row, CallRow) else span_of_work(self.row)


Observation = Counted | Queued | WaitedInKafka | Stayed | Ended


class Notice(NamedTuple):
    """A line for the operator."""

    text: str
    about: Request | None = None
    is_run: bool = False
    quoting: str = ""  # the end of the line, which may hold a user's text


@dataclass(slots=True)
class Census:
    """What is open in a worker now, by capability."""

    runs: Counter[tuple[str, RunState]] = field(default_factory=Counter)
    jobs: Counter[str] = field(default_factory=Counter)
    outside_calls: Counter[str] = field(default_factory=Counter)  # to agents, by status
    oldest_wait: dict[str, float] = field(default_factory=dict)
    open_breakers: list[str] = field(default_factory=list)
    # Calls, by the calling workflow, the callee and their state.
    calls: Counter[tuple[str, str, CallState]] = field(default_factory=Counter)
    queued: Counter[str] = field(default_factory=Counter)  # on disk
    full: list[Full] = field(default_factory=list)
    reading_history: int = 0  # partitions
    questions: int = 0
    suspects: int = 0
    partitions: int = 0

    def note_wait(self, capability: str, seconds: float) -> None:
        self.oldest_wait[capability] = max(self.oldest_wait.get(capability, 0.0), seconds)
