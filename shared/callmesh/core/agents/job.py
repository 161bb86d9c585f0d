"""A job in memory, the queue that it waits in, and the execution that it is part of."""

from dataclasses import dataclass, field
from typing import Protocol

from callmesh.core.state.turns import FairQueue
from callmesh.definitions import AgentDefinition
from callmesh.protocol.messages import Addressed, AgentEvent, Failure, LeasedCall, Outcome, Request
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import JobRow, row_key
from callmesh.protocol.steps import Earlier, StepRow

MAX_OPEN_JOBS = 50_000
MAX_OPEN_BYTES = 64_000_000


class JobOwner(Protocol):
    def resume(self, job: "Job") -> None:
        """Goes on with it as its row has it."""

    def save(self, job: "Job") -> None: ...

    def on_outcome(self, job: "Job", outcome: Outcome) -> None:
        """Its handler has returned, or has run out of time."""

    def finish(self, job: "Job", outcome: Outcome) -> None:
        """Ends an attempt for which no handler has an outcome."""

    def expire(self, job: "Job") -> None: ...

    def steps_key(self, job: "Job") -> str:
        """What the keys of its steps begin with."""

    def has_steps(self, job: "Job") -> bool: ...

    def earlier(self, job: "Job") -> Earlier: ...


@dataclass(slots=True)
class Tail:
    """The end of a job's steps."""

    count: int
    last: StepRow | None


@dataclass(eq=False, slots=True)
class Job:
    owner: JobOwner
    partition: int
    key: str
    row: JobRow
    size: int
    is_local: bool = False  # see `local.py`
    events: list[AgentEvent] | None = None  # that wait to go with its reply
    agent: "AgentQueue | None" = None
    running: "Running | None" = None
    # It is in no queue. An errand of this worker, or a lease that can lapse, must then wake it.
    is_leased: bool = False
    queued_at: float = 0.0
    ready_since: float | None = None  # if later than its acceptance
    may_have_steps: bool = True  # false spares a new job every look for them
    tail: Tail | None = None  # once it has been looked for

    @property
    def as_leased(self) -> LeasedCall:
        return leased_call(self.row.request, self.is_local)


class Awaiting(Protocol):
    """Takes the outcome of a job that has left its partition."""

    def on_outcome(self, outcome: Outcome) -> None: ...


@dataclass(eq=False, slots=True)
class Running:
    """One execution of a handler. It holds its slot until the host reports its end."""

    id: str
    agent: "AgentQueue"
    # In the order of the handler's inputs. None is in the place of one that is no longer wanted.
    places: list[Job | Awaiting | None]
    tenants: list[str | None]
    begun_at: float | None = None

    @property
    def jobs(self) -> list[Job]:
        return [place for place in self.places if isinstance(place, Job)]

    @property
    def is_wanted(self) -> bool:
        return any(self.places)

    def replace(self, old: Job | Awaiting, new: Awaiting | None) -> None:
        self.places[self.places.index(old)] = new


@dataclass(eq=False, slots=True)
class AgentQueue:
    definition: AgentDefinition
    waiting: FairQueue[Job]
    # Leased only in case they are running. Most will join `waiting` within seconds.
    unclaimed: set[Job] = field(default_factory=set)
    open_jobs: int = 0
    open_bytes: int = 0
    slots_used: int = 0
    next_start: float | None = None
    adopted_from: Registration | None = None

    @property
    def length(self) -> int:
        return len(self.waiting) + len(self.unclaimed)

    def has_long_queue(self, least: int, *, and_more: int = 0) -> bool:
        if (length := self.length - and_more) < least:
            return False
        at_once = self.definition.concurrency * (self.definition.batch_size or 1)
        return length >= max(at_once, least) + at_once * (not self.slots_used)

    @property
    def is_at_bound(self) -> bool:
        """Jobs that are backing off or leased are in no queue, and count only here."""
        return self.open_jobs >= MAX_OPEN_JOBS or self.open_bytes >= MAX_OPEN_BYTES


def lost() -> Outcome:
    """Of a job that may have begun to spend. To run it again would spend one reservation twice."""
    message = "its worker was lost while it ran"
    return Outcome(failure=Failure(kind="lost", message=message, retryable=True))


def leased_call(request: Request, is_local: bool) -> LeasedCall:
    return LeasedCall(
        capability=request.capability,
        call_id=request.call_id,
        turn=request.turn,
        early_digest=request.early_digest,
        local=is_local or None,
    )


def job_key(call: Addressed | LeasedCall) -> str:
    """With any digest, as a run that was rolled back may use the id for another input."""
    if getattr(call, "local", None):
        return local_key(call)
    key, digest = row_key("job", call.capability, call.call_id), getattr(call, "early_digest", None)
    return key if digest is None else f"{key}/{digest}"


def steps_of_job(key: str) -> str:
    return f"step/{key}"


def local_key(call: Addressed | LeasedCall) -> str:
    """No row has it."""
    return f"local/{call.call_id}/{getattr(call, 'early_digest', None)}"
