"""Messages on a service's requests, replies and control topics, and on output topics."""

from collections.abc import Callable, Set
from dataclasses import fields, replace
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import Field, TypeAdapter

from callmesh.protocol.base import (
    CapabilityName,
    Count,
    Digest,
    ErrorText,
    Id,
    Key,
    Part,
    Seconds,
    Time,
    Traceback,
    Usage,
    Word,
)
from callmesh.protocol.blobs import is_reference
from callmesh.protocol.budget import Budget
from callmesh.protocol.limits import (
    MAX_CALLS_PER_LEASE,
    MAX_DEADLOCK_LENGTH,
    MAX_EVENT_TEXT_BYTES,
    MAX_KEYS_PER_ERASURE,
    MAX_RELAYED_EVENTS,
    MAX_RUNS_PER_QUERY,
    MAX_STEPS_PER_MESSAGE,
)
from callmesh.protocol.priority import Priority
from callmesh.protocol.records import CANNOT_BE_OPENED, SEALED
from callmesh.protocol.retry import Retry
from callmesh.protocol.schedule import Schedule, Scheduled, ScheduleName
from callmesh.protocol.secrets import WHOLE_VALUE, SecretFields, hide, masked, redacted, secrets_in
from callmesh.protocol.slotted import (
    Erasable,
    Remembered,
    Stored,
    adapter_of,
    checked,
    field,
    slotted,
)
from callmesh.protocol.steps import StepRow
from callmesh.protocol.value_types import encode_untyped, holds_a_secret
from callmesh.protocol.values import BadValue, Json, parse_value

# Up to the year 5138, so that a time in milliseconds is refused.
StartTime = Annotated[Time, Field(gt=0, le=1e11)]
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


@slotted
class AgentEvent:
    """An event of a handler, on its way to the run that will write it."""

    kind: Word
    at: Time
    execution: Id
    sequence: Count
    text: Annotated[str, Field(max_length=MAX_EVENT_TEXT_BYTES)] | None = None


AgentEvents = Annotated[list[AgentEvent], Field(max_length=MAX_RELAYED_EVENTS)]


@slotted
class Outcome:
    """How an attempt, a call or a run ended: with `failure` if there is one, else `output`."""

    output: Any = None
    failure: Failure | None = None
    usage: Usage = field(default_factory=dict)
    charged: Usage | None = field(
        default=None, description="What a run has cost its budget, unreported attempts included"
    )
    traceback: Traceback | None = field(
        default=None, description="Of an exception that the handler did not expect"
    )
    has_steps: Literal[True] | None = field(
        default=None, description="The callee keeps steps for a later try, until `call_closed`"
    )
    _json: Remembered = field(default=None, init=False)

    @property
    def output_json(self) -> Json:
        known: Json | None = self._json
        if known is None or known.data is not self.output:
            known = self._json = Json.of(self.output)
        return known

    @output_json.setter
    def output_json(self, value: Json) -> None:
        self.output, self._json = value.data, value

    def without(self, secrets: Set[str]) -> "Outcome":
        """For what users' code has raised, which goes on to events, logs and dead letters."""
        if self.failure is None or not secrets:
            return self
        trace = self.traceback and hide(self.traceback, secrets)
        return replace(self, failure=self.failure.without(secrets), traceback=trace)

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
    keyed: Literal[True] | None = Field(default=None, description="`run_id` is a keyed digest")
    overtook: Count | None = Field(
        default=None, description="Earlier records, from this offset on, may be yet to come"
    )


@slotted
class Addressed(Erasable):
    """A message about one call. An id is unique within its capability."""

    __slots__ = ()

    capability: CapabilityName
    call_id: Id


Turn = tuple[Count, Count, Count]


@slotted
class Attempted(Addressed):
    """A message about one attempt at a call."""

    __slots__ = ()

    revision: Count = field(default=0, description="Rises when an operator retries the caller")
    attempt: Count = 1
    waits: Count = field(default=0, description="Rises when the callee was unavailable")
    root: Id | None = field(default=None, description="The tree's first call, if not this one")
    early_digest: Digest | None = field(
        default=None, description="Of the input, if the first try was sent before its commit"
    )

    @property
    def root_id(self) -> str:
        return self.root or self.call_id

    @property
    def turn(self) -> Turn:
        """Orders the requests of one call, and pairs a reply with its request."""
        return self.revision, self.attempt, self.waits

    @property
    def is_first_try(self) -> bool:
        return self.attempt == 1 and not self.waits


@slotted
class Request(Attempted):
    type: Literal["request"] = "request"
    input: Any = None
    parent: Id | None = field(default=None, description="The calling run, which retries for itself")
    depth: Count = 0
    deadline: Time | None = None
    budget: Budget | None = field(default=None, description="Set aside for this attempt alone")
    spent: Usage | None = field(default=None, description="What the runs above have used so far")
    retry: Retry | None = field(default=None, description="For a caller that is not a run")
    key: Key | None = field(default=None, description="Set by the service, for a keyed workflow")
    source: Source | None = None
    secrets: SecretFields | None = None
    has_subject: bool | None = field(
        default=None, description="Set by the service, once it has asked the workflow's `subject`"
    )
    shares_key: Literal[True] | None = field(
        default=None, description="A run has started it, and its data key is that run's"
    )
    erased: Literal[True] | None = field(default=None, description="Its values are gone")
    priority: Priority | None = None
    tenant: Key | None = field(default=None, description="Set by the service, from `fair_by`")
    not_before: StartTime | None = field(default=None, description="It does not begin until then")
    schedule: Scheduled | None = None
    _json: Remembered = field(default=None, init=False)

    def encode(self) -> bytes:
        return self._encode_around(self, "input", self._json)

    @property
    def input_json(self) -> Json:
        known: Json | None = self._json
        if known is None or known.data is not self.input:
            known = self._json = Json.of(self.input)
        return known

    @input_json.setter
    def input_json(self, value: Json) -> None:
        self.input, self._json = value.data, value

    def without_input(self) -> "Request":
        # Every call ends with this, and `replace` is several times slower.
        return Request(
            data_key=self.data_key,
            capability=self.capability,
            call_id=self.call_id,
            revision=self.revision,
            attempt=self.attempt,
            waits=self.waits,
            root=self.root,
            early_digest=self.early_digest,
            parent=self.parent,
            depth=self.depth,
            deadline=self.deadline,
            budget=self.budget,
            spent=self.spent,
            retry=self.retry,
            key=self.key,
            source=self.source,
            secrets=self.secrets,
            has_subject=self.has_subject,
            shares_key=self.shares_key,
            erased=self.erased,
            priority=self.priority,
            tenant=self.tenant,
            not_before=self.not_before,
            schedule=self.schedule,
        )

    @property
    def is_early(self) -> bool:
        """Whether the step that made it may never be committed."""
        return self.early_digest is not None and self.is_first_try

    @property
    def inherited_priority(self) -> Priority | None:
        """For the calls that its run makes. None leaves it to a callee's `priority` function."""
        return None if self.priority == "normal" else self.priority

    @property
    def home(self) -> str:
        """What decides the partition that its work lives on."""
        return self.call_id if self.key is None else self.key

    @property
    def shown_input(self) -> Any:
        return _shown(self.input, self.secrets.input) if self.secrets else self.input

    def input_for_events(self, redact: Callable[[str], str] | None = None) -> Json:
        if redact and not is_reference(self.input):
            return Json.of(redacted(self.shown_input, redact))
        return Json.of(self.shown_input) if self.secrets else self.input_json

    def output_for_events(self, output: Json) -> Json:
        return Json.of(self.shown_output(output.data)) if self.secrets else output

    def shown_output(self, output: Any) -> Any:
        return _shown(output, self.secrets.output) if self.secrets else output

    def carried_secrets(self) -> set[str]:
        return secrets_in(self.input, self.secrets.input) if self.secrets else set()


def _shown(data: Any, secret_fields: list[str]) -> Any:
    """A reference holds no secret, even if one of its fields has a secret's name."""
    return data if is_reference(data) else masked(data, secret_fields)


@slotted
class Reply(Outcome, Attempted):
    type: Literal["reply"] = "reply"
    secret: Literal[True] | None = field(default=None, description="The output holds a secret")
    early_events: AgentEvents | None = field(
        default=None, description="Of an early request's handler"
    )

    @classmethod
    def to(cls, request: Request, outcome: Outcome, events: AgentEvents | None = None) -> "Reply":
        reply = cls(
            data_key=request.data_key,
            capability=request.capability,
            call_id=request.call_id,
            revision=request.revision,
            attempt=request.attempt,
            waits=request.waits,
            root=request.root,
            early_digest=request.early_digest,
            output=outcome.output,
            failure=outcome.failure,
            usage=outcome.usage,
            charged=outcome.charged,
            has_steps=outcome.has_steps,
            early_events=events,
            secret=True if request.secrets and request.secrets.output else None,
            # A calling run writes the dead letter. Nobody else is shown the callee's code.
            traceback=outcome.traceback if request.parent is not None else None,
        )
        reply._json = outcome._json
        return reply

    def encode(self) -> bytes:
        return self._encode_around(self, "output", self._json)


@slotted
class Progress(Attempted):
    """Gives a calling run the events so far of the handler that has its early request."""

    type: Literal["progress"] = "progress"
    events: AgentEvents

    @classmethod
    def of(cls, request: Request, events: AgentEvents) -> "Progress":
        attempt = {each.name: getattr(request, each.name) for each in fields(Attempted)}
        return cls(**attempt, events=events)


@checked
class Idle(Attempted):
    """Tells a calling run that its callee only waits, as for a person, or has stopped waiting."""

    type: Literal["idle"] = "idle"
    idle: bool
    number: Count | None = field(default=None, description="Rises with each, so a late one shows")


@checked
class Steering(Addressed):
    """A message for work that the service has, or will get."""

    relayed: bool = field(default=False, description="Sent on once already, so it stays put")
    relayed_among: Count | None = field(
        default=None, description="The count of partitions then. After a resize it may move again"
    )

    def as_relayed(self, partitions: int) -> Self:
        return replace(self, relayed=True, relayed_among=partitions)


@checked
class Cancel(Steering):
    type: Literal["cancel"] = "cancel"
    reason: ErrorText = "cancelled"
    up_to: Turn | None = field(
        default=None, description="The last revision, attempt and waits to cancel; absent for all"
    )
    force: bool = field(default=False, description="End a run without letting it clean up")
    early_digest: Digest | None = field(default=None, description="As in the request")

    def covers(self, request: Request) -> bool:
        is_reached = self.up_to is None or request.turn <= self.up_to
        return is_reached and self.early_digest == request.early_digest


class AnswerTo(Part):
    """Asks for a reply with this id, on that partition of the clients' replies."""

    id: Id
    partition: Count


class Response(NamedTuple):
    """A run's answer to a signal or a query."""

    data: Any
    is_secret: bool = False


def response_of(value: Any, what: str) -> Response:
    return Response(encode_untyped(value, what), holds_a_secret(value))


@checked
class Signal(Steering):
    type: Literal["signal"] = "signal"
    name: Id
    value: Any = None
    secret: Literal[True] | None = field(default=None, description="The value holds a secret")
    copied: Literal[True] | None = field(
        default=None, description="Every partition has it, as its run's key was not known"
    )
    answer_to: AnswerTo | None = None


@checked
class QueryRun(Steering):
    """Asks a run's code for its state. A reply that is `retryable` means "ask again"."""

    type: Literal["query_run"] = "query_run"
    name: Id | None = field(default=None, description="Absent for all of the run's queries")
    copied: Literal[True] | None = field(default=None, description="As in a signal")
    answer_to: AnswerTo


@checked
class RetryRun(Steering):
    """Restarts a failed run from its failure."""

    type: Literal["retry_run"] = "retry_run"
    revision: Count = field(description="The revision that failed, so a repeat does nothing")


@checked
class PauseRun(Steering):
    """Pauses or resumes a run, and the runs that it has called."""

    type: Literal["pause_run"] = "pause_run"
    paused: bool


@checked
class DeadlockProbe(Steering):
    """Follows what a run waits for. If it comes back to its origin, nothing ever frees that key."""

    type: Literal["probe"] = "probe"
    probe_id: Id
    origin: tuple[Time, CapabilityName, Id] = field(description="Accepted at, workflow, run id")
    path: list[ErrorText] = field(max_length=MAX_DEADLOCK_LENGTH)


@checked
class Answer(Addressed):
    """A person's answer. `capability` is the asker's, and `call_id` is this answer's own id."""

    type: Literal["answer"] = "answer"
    question_id: Id
    value: Any = None
    by: Id
    comment: ErrorText | None = None


@checked
class Release(Addressed):
    """Ends the hold on a call. Goes to the service that made the call."""

    type: Literal["release"] = "release"
    letter_id: Id
    action: Literal["redrive", "discard"]


@slotted
class Result(Stored):
    """A run's end, on its workflow's output topic."""

    run_id: str
    status: Status
    error: Failure | None = None
    usage: Usage = field(default_factory=dict)
    output: Any = None
    revision: int = field(default=0, description="Above zero once an operator has retried the run")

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
        return adapter_of(Result).dump_json(self)


@checked
class CallClosed(Addressed):
    """A run's call is over. Goes to a callee with its steps, or to its home before a resize."""

    type: Literal["call_closed"] = "call_closed"
    early_digest: Digest | None = field(default=None, description="As in the request")


@checked
class Locate(Addressed):
    """Asks a partition whether it has a run open. One that has sends this back, with `home`."""

    type: Literal["locate"] = "locate"
    up_to: str = field(max_length=4096, description="The asker's last row that waits for this")
    home: Key | None = field(default=None, description="The run's key, or else its id")


@checked
class Query(Stored):
    """Asks a partition's owner about its runs: by `ids` if there are any, and else newest first."""

    type: Literal["query"] = "query"
    call_id: Id = field(description="This query's own id")
    ids: list[Id] = field(default_factory=list, max_length=MAX_RUNS_PER_QUERY)
    capability: CapabilityName | None = None
    key: Key | None = None
    statuses: list[RunStatus] = field(default_factory=list, max_length=len(get_args(RunStatus)))
    after: str = field(default="", max_length=4096, description="The `next` of the last report")
    limit: int = field(default=MAX_RUNS_PER_QUERY, ge=0, le=MAX_RUNS_PER_QUERY)
    census: bool = field(default=False, description="Also say what is open, and what is full")

    @property
    def needs_history(self) -> bool:
        return not (self.statuses and set(self.statuses) <= set(get_args(RunState)))


class LeasedCall(Part):
    """One attempt at a call, whose handler has outlived its worker's hold on the partition."""

    capability: CapabilityName
    call_id: Id
    turn: Turn
    early_digest: Digest | None = Field(default=None, description="As in the request")
    local: Literal[True] | None = Field(default=None, description="Its call's row holds its job")


LeasedCalls = Annotated[list[LeasedCall], Field(max_length=MAX_CALLS_PER_LEASE)]


@checked
class Lease(Stored):
    """Tells a partition's owner that another worker is still running these calls."""

    type: Literal["lease"] = "lease"
    life: Id = field(description="Of the worker that runs them")
    calls: LeasedCalls


@checked
class Handback(Erasable):
    """Gives a partition's owner the end of a call that was leased."""

    type: Literal["handback"] = "handback"
    life: Id = field(description="Of the worker that ran it")
    call: LeasedCall
    outcome: Outcome | None = field(default=None, description="Absent if the handler was stopped")
    secret: Literal[True] | None = field(default=None, description="The output holds a secret")


@slotted
class StepsTaken(Erasable):
    """Gives a partition's owner the next steps of a call that is leased. It renews the lease."""

    type: Literal["steps"] = "steps"
    call: LeasedCall
    steps: Annotated[list[StepRow], Field(min_length=1, max_length=MAX_STEPS_PER_MESSAGE)]


@checked
class Tick(Stored):
    """An owner writes this to its own partition. Having read it, it has read all earlier leases."""

    type: Literal["tick"] = "tick"
    id: Id


@checked
class Erase(Stored):
    """These data keys are gone. Every partition ends their work, and deletes their rows."""

    type: Literal["erase"] = "erase"
    data_keys: list[Digest] = field(max_length=MAX_KEYS_PER_ERASURE)


ScheduleAction = Literal["add", "remove", "pause", "resume", "run", "ended"]


@checked
class ScheduleCommand(Addressed):
    """For the partition of its `name`. `call_id` is its own id, or else the call's that `ended`."""

    type: Literal["schedule_command"] = "schedule_command"
    name: ScheduleName
    action: ScheduleAction
    schedule: Schedule | None = field(default=None, description="To add")
    status: Status | None = field(default=None, description="Of the call that ended")


AnySteering = Cancel | Signal | RetryRun | PauseRun | DeadlockProbe | QueryRun
# What may name work that has ended, and so may need the history.
Deferrable = Request | Answer | AnySteering
Message = (
    Deferrable
    | Reply
    | Progress
    | Idle
    | Release
    | CallClosed
    | Locate
    | Query
    | Lease
    | Handback
    | StepsTaken
    | Tick
    | Erase
    | ScheduleCommand
)


def secret_fields_in(message: Message | None) -> list[str]:
    """What a viewer must hide of the message's record."""
    if isinstance(message, Request) and message.secrets:
        return message.secrets.input
    if isinstance(message, ScheduleCommand) and message.schedule and message.schedule.secrets:
        return message.schedule.secrets.input
    is_secret = isinstance(message, Reply | Signal | Handback) and message.secret
    return [WHOLE_VALUE] if is_secret or isinstance(message, StepsTaken) else []


@cache
def message_adapter() -> TypeAdapter[Message]:
    return TypeAdapter(Annotated[Message, Field(discriminator="type")])


def decode_message(value: bytes | None) -> Message:
    if not value:
        raise BadValue("the message is empty")
    if value.startswith(SEALED):
        raise BadValue(f"the message {CANNOT_BE_OPENED}")
    return parse_value(message_adapter(), value, "the message")


def message_in(value: bytes | None) -> Message | None:
    """For those who only look at a record, and leave it to a worker to refuse a bad one."""
    try:
        return decode_message(value)
    except BadValue:
        return None
