"""Messages on a service's requests, replies and control topics, and on output topics."""

from collections.abc import Set
from functools import cache
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, TypeAdapter

from callmesh.protocol.base import (
    CapabilityName,
    Count,
    ErrorText,
    Id,
    Key,
    Part,
    Seconds,
    Time,
    Traceback,
    Usage,
    Versioned,
    Word,
)
from callmesh.protocol.budget import Budget
from callmesh.protocol.limits import MAX_CALLS_PER_LEASE, MAX_DEADLOCK_LENGTH, MAX_RUNS_PER_QUERY
from callmesh.protocol.retry import Retry
from callmesh.protocol.secrets import WHOLE_VALUE, SecretFields, hide, masked, secrets_in
from callmesh.protocol.values import BadValue, parse_value

Status = Literal["completed", "failed", "cancelled"]
RunState = Literal["running", "waiting", "held", "paused", "parked"]
RunStatus = Literal[RunState, Status]


class Failure(Part):
    kind: Word
    message: ErrorText
    retryable: bool = False
    retry_after: Seconds | None = Field(
        default=None, description="Wait this long, and use no attempt"
    )
    may_have_happened: bool = True
    dead_lettered: bool = Field(default=False, description="Its cause has a dead letter already")

    def without(self, secrets: Set[str]) -> "Failure":
        return self.model_copy(update={"message": hide(self.message, secrets)})


class Outcome(Part):
    """How an attempt, a call or a run ended: with `failure` if there is one, else `output`."""

    output: Any = None
    failure: Failure | None = None
    usage: Usage = Field(default_factory=dict)
    charged: Usage | None = Field(
        default=None, description="What a run has cost its budget, unreported attempts included"
    )
    traceback: Traceback | None = Field(
        default=None, description="Of an exception that the handler did not expect"
    )

    def without(self, secrets: Set[str]) -> "Outcome":
        """For what users' code has raised, which goes on to events, logs and dead letters."""
        if self.failure is None or not secrets:
            return self
        trace = self.traceback and hide(self.traceback, secrets)
        return self.model_copy(
            update={"failure": self.failure.without(secrets), "traceback": trace}
        )

    @property
    def status(self) -> Status:
        if self.failure is None:
            return "completed"
        return "cancelled" if self.failure.kind == "cancelled" else "failed"


class Source(Part):
    """The input record that a request came from."""

    topic: Id
    topic_id: Id
    partition: Count
    offset: Count
    run_id: Id | None = Field(
        default=None, description="The record's identity. Absent if only its parsed value counted."
    )
    counted: bool = Field(default=False, description="Another partition has noted its offset")


class Addressed(Versioned):
    """A message about one call. An id is unique within its capability."""

    capability: CapabilityName
    call_id: Id


Turn = tuple[Count, Count, Count]


class Attempted(Addressed):
    """A message about one attempt at a call."""

    revision: Count = Field(default=0, description="Rises when an operator retries the caller")
    attempt: Count = 1
    waits: Count = Field(default=0, description="Rises when the callee was unavailable")
    root: Id | None = Field(default=None, description="The tree's first call, if not this one")

    @property
    def root_id(self) -> str:
        return self.root or self.call_id

    @property
    def turn(self) -> Turn:
        """Orders the requests of one call, and pairs a reply with its request."""
        return self.revision, self.attempt, self.waits


class Request(Attempted):
    type: Literal["request"] = "request"
    input: Any = None
    parent: Id | None = Field(default=None, description="The calling run, which retries for itself")
    depth: Count = 0
    deadline: Time | None = None
    budget: Budget | None = Field(default=None, description="Set aside for this attempt alone")
    spent: Usage | None = Field(default=None, description="What the runs above have used so far")
    retry: Retry | None = Field(default=None, description="For a caller that is not a run")
    key: Key | None = Field(default=None, description="Set by the service, for a keyed workflow")
    source: Source | None = None
    secrets: SecretFields | None = None

    @property
    def home(self) -> str:
        """What decides the partition that its work lives on."""
        return self.call_id if self.key is None else self.key

    @property
    def shown_input(self) -> Any:
        return masked(self.input, self.secrets.input) if self.secrets else self.input

    def shown_output(self, output: Any) -> Any:
        return masked(output, self.secrets.output) if self.secrets else output

    def carried_secrets(self) -> set[str]:
        return secrets_in(self.input, self.secrets.input) if self.secrets else set()


class Reply(Attempted, Outcome):
    type: Literal["reply"] = "reply"
    secret: Literal[True] | None = Field(default=None, description="The output holds a secret")

    @classmethod
    def to(cls, request: Request, outcome: Outcome) -> "Reply":
        return cls(
            capability=request.capability,
            call_id=request.call_id,
            revision=request.revision,
            attempt=request.attempt,
            waits=request.waits,
            root=request.root,
            output=outcome.output,
            failure=outcome.failure,
            usage=outcome.usage,
            charged=outcome.charged,
            secret=True if request.secrets and request.secrets.output else None,
            # A calling run writes the dead letter. Nobody else is shown the callee's code.
            traceback=outcome.traceback if request.parent is not None else None,
        )


class Idle(Attempted):
    """Tells a calling run that its callee only waits, as for a person, or has stopped waiting."""

    type: Literal["idle"] = "idle"
    idle: bool
    number: Count | None = Field(default=None, description="Rises with each, so a late one shows")


class Steering(Addressed):
    """A message for work that the service has, or will get."""

    relayed: bool = Field(default=False, description="Sent on once already, so it stays put")
    relayed_among: Count | None = Field(
        default=None, description="The count of partitions then. After a resize it may move again"
    )

    def as_relayed(self, partitions: int) -> Self:
        return self.model_copy(update={"relayed": True, "relayed_among": partitions})


class Cancel(Steering):
    type: Literal["cancel"] = "cancel"
    reason: ErrorText = "cancelled"
    up_to: Turn | None = Field(
        default=None, description="The last revision, attempt and waits to cancel; absent for all"
    )
    force: bool = Field(default=False, description="End a run without letting it clean up")

    def covers(self, request: Request) -> bool:
        return self.up_to is None or request.turn <= self.up_to


class Signal(Steering):
    type: Literal["signal"] = "signal"
    name: Id
    value: Any = None
    secret: Literal[True] | None = Field(default=None, description="The value holds a secret")
    copied: Literal[True] | None = Field(
        default=None, description="Every partition has it, as its run's key was not known"
    )


class RetryRun(Steering):
    """Restarts a failed run from its failure."""

    type: Literal["retry_run"] = "retry_run"
    revision: Count = Field(description="The revision that failed, so a repeat does nothing")


class PauseRun(Steering):
    """Pauses or resumes a run, and the runs that it has called."""

    type: Literal["pause_run"] = "pause_run"
    paused: bool


class DeadlockProbe(Steering):
    """Follows what a run waits for. If it comes back to its origin, nothing ever frees that key."""

    type: Literal["probe"] = "probe"
    probe_id: Id
    origin: tuple[Time, CapabilityName, Id] = Field(description="Accepted at, workflow, run id")
    path: list[ErrorText] = Field(max_length=MAX_DEADLOCK_LENGTH)


class Answer(Addressed):
    """A person's answer. `capability` is the asker's, and `call_id` is this answer's own id."""

    type: Literal["answer"] = "answer"
    question_id: Id
    value: Any = None
    by: Id
    comment: ErrorText | None = None


class Release(Addressed):
    """Ends the hold on a call. Goes to the service that made the call."""

    type: Literal["release"] = "release"
    letter_id: Id
    action: Literal["redrive", "discard"]


class Result(Versioned):
    """A run's end, on its workflow's output topic."""

    run_id: str
    status: Status
    error: Failure | None = None
    usage: Usage = Field(default_factory=dict)
    output: Any = None
    revision: int = Field(default=0, description="Above zero once an operator has retried the run")

    @classmethod
    def of(cls, run_id: str, outcome: Outcome, revision: int) -> "Result":
        return cls(
            run_id=run_id,
            status=outcome.status,
            error=outcome.failure,
            usage=outcome.usage,
            output=outcome.output,
            revision=revision,
        )

    def encode(self) -> bytes:
        # Read by programs that are not ours, so every field is always there.
        return self.model_dump_json().encode()


class CallClosed(Addressed):
    """Tells the partition that a call was on before a resize to stop passing its replies on."""

    type: Literal["call_closed"] = "call_closed"


class Locate(Addressed):
    """Asks a partition whether it has a run open. One that has sends this back, with `home`."""

    type: Literal["locate"] = "locate"
    up_to: str = Field(max_length=4096, description="The asker's last row that waits for this")
    home: Key | None = Field(default=None, description="The run's key, or else its id")


class Query(Versioned):
    """Asks a partition's owner about its runs: by `ids` if there are any, and else newest first."""

    type: Literal["query"] = "query"
    call_id: Id = Field(description="This query's own id")
    ids: list[Id] = Field(default_factory=list, max_length=MAX_RUNS_PER_QUERY)
    capability: CapabilityName | None = None
    key: Key | None = None
    statuses: list[RunStatus] = Field(default_factory=list, max_length=len(get_args(RunStatus)))
    after: str = Field(default="", max_length=4096, description="The `next` of the last report")
    limit: int = Field(default=MAX_RUNS_PER_QUERY, ge=0, le=MAX_RUNS_PER_QUERY)
    census: bool = Field(default=False, description="Also say what is open, and what is full")

    @property
    def needs_history(self) -> bool:
        return not (self.statuses and set(self.statuses) <= set(get_args(RunState)))


class LeasedCall(Part):
    """One attempt at a call, whose handler has outlived its worker's hold on the partition."""

    capability: CapabilityName
    call_id: Id
    turn: Turn

    @classmethod
    def of(cls, request: Request) -> "LeasedCall":
        return cls(capability=request.capability, call_id=request.call_id, turn=request.turn)


LeasedCalls = Annotated[list[LeasedCall], Field(max_length=MAX_CALLS_PER_LEASE)]


class Lease(Versioned):
    """Tells a partition's owner that another worker is still running these calls."""

    type: Literal["lease"] = "lease"
    life: Id = Field(description="Of the worker that runs them")
    calls: LeasedCalls


class Handback(Versioned):
    """Gives a partition's owner the end of a call that was leased."""

    type: Literal["handback"] = "handback"
    life: Id = Field(description="Of the worker that ran it")
    call: LeasedCall
    outcome: Outcome | None = Field(default=None, description="Absent if the handler was stopped")
    secret: Literal[True] | None = Field(default=None, description="The output holds a secret")


class Tick(Versioned):
    """An owner writes this to its own partition. Having read it, it has read all earlier leases."""

    type: Literal["tick"] = "tick"
    id: Id


AnySteering = Cancel | Signal | RetryRun | PauseRun | DeadlockProbe
# What may name work that has ended, and so may need the history.
Deferrable = Request | Answer | AnySteering
Message = (
    Deferrable | Reply | Idle | Release | CallClosed | Locate | Query | Lease | Handback | Tick
)


def secret_fields_in(message: Message | None) -> list[str]:
    """What a viewer must hide of the message's record."""
    if isinstance(message, Request) and message.secrets:
        return message.secrets.input
    is_secret = isinstance(message, Reply | Signal | Handback) and message.secret
    return [WHOLE_VALUE] if is_secret else []


@cache
def message_adapter() -> TypeAdapter[Message]:
    return TypeAdapter(Annotated[Message, Field(discriminator="type")])


def decode_message(value: bytes | None) -> Message:
    if not value:
        raise BadValue("the message is empty")
    return parse_value(message_adapter(), value, "the message")
