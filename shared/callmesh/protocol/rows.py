"""Rows of a service's table, as its state topic stores them."""

import re
from functools import cache
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from callmesh.protocol.base import FORMAT_VERSION, Part, Time, Traceback, Usage, Versioned
from callmesh.protocol.budget import Budget
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.lifecycles import CallState
from callmesh.protocol.messages import (
    Answer,
    Cancel,
    Deferrable,
    Failure,
    Outcome,
    Request,
    Signal,
    Turn,
)
from callmesh.protocol.names import Lane
from callmesh.protocol.retry import Retry
from callmesh.protocol.secrets import FieldNames
from callmesh.protocol.values import explain

_NEEDS_NO_QUOTING = re.compile(r"[A-Za-z0-9_.-]*").fullmatch


def row_key(kind: str, *parts: object) -> str:
    texts = (text if _NEEDS_NO_QUOTING(text) else quote(text, safe="") for text in map(str, parts))
    return "/".join([kind, *texts])


def entry_key(run_key: str, number: int) -> str:
    return f"entry/{run_key.removeprefix('run/')}/{number}"


class Expiring(Versioned):
    expires_at: Time | None = None


class Tries(Part):
    """How a call's attempts have gone so far."""

    used: int = Field(default=0, description="Since the last fallback or redrive")
    retry_at: Time | None = None
    failures: list[Failure] = Field(default_factory=list, description="The last few, in order")
    traceback: Traceback | None = Field(default=None, description="Of the last to have one")
    may_have_happened: bool = False
    usage: Usage = Field(default_factory=dict)


Line = Literal["woken", "called", "new", "job"]


class Dormancy(Part):
    """What an owner needs to know of open work that it keeps only on disk."""

    status: Literal["waiting", "held", "paused", "parked"] = "waiting"
    queued: bool = Field(default=False, description="It waits to begin, or for room to go on")
    unapproved: bool = False
    line: Line | None = Field(default=None, description="Where it waits for room")
    ready_at: Time | None = Field(default=None, description="From when it is in that line")
    due_at: Time | None = Field(default=None, description="Its earliest deadline")


class WorkRow(Expiring):
    """A request that this service has accepted. Once ended, it answers repeats until it expires."""

    request: Request
    reply_to: list[ReplyAddress] = Field(default_factory=list)
    traceparent: str | None = None
    accepted_at: Time
    order: int = Field(description="Order of acceptance on its partition")
    idle: bool = Field(default=False, description="Its caller has been told that it only waits")
    idle_number: int | None = Field(default=None, description="Of the last such message")
    dormant: Dormancy | None = Field(default=None, description="Absent while it is in memory")
    outcome: Outcome | None = None
    ended_at: Time | None = None


class Trial(Part):
    """The evidence against a job that was running at two deaths or more."""

    began_at: Time = Field(description="Of its latest start")
    weight: int = Field(default=0, description="As it will be if the worker dies now")
    verdict_at: Time | None = Field(default=None, description="It fails then, unless cleared")


class JobRow(WorkRow):
    """An agent's work. Key: `job/<capability>/<call id>`."""

    type: Literal["job"] = "job"
    starts: int = Field(default=0, description="Starts that may have killed a worker")
    started_by: list[str] | None = Field(default=None, description="The lives that `starts` counts")
    trial: Trial | None = None
    leased: Literal[True] | None = Field(default=None, description="An earlier owner still runs it")
    spending: bool = Field(default=False, description="It may have begun to use its reservation")
    tries: Tries | None = Field(default=None, description="When the caller is not a run")


class RunRow(WorkRow):
    """A workflow's work. Key: `run/<capability>/<run id>`."""

    type: Literal["run"] = "run"
    revision: int = 0
    revised_at: Time | None = None
    parked: str | None = Field(
        default=None, description="Why the deployed code cannot go on with it"
    )
    paused: bool = False
    recalled: Turn | None = Field(default=None, description="The try that its caller cancelled")
    failed_at: int | None = Field(default=None, description="The entry that a retry goes back to")


class Start(Part):
    kind: Literal["start"] = "start"
    version: int
    memory: dict[str, Any] = Field(default_factory=dict)


class CallEnded(Outcome):
    kind: Literal["outcome"] = "outcome"
    call_id: str


class Delayed(Part):
    """A call cannot go on for now, and the workflow has asked to be told."""

    kind: Literal["delay"] = "delay"
    call_id: str
    reason: str
    until: Time | None = None


class Kept(Part):
    """Something that a run had done after the point that its retry goes back to."""

    kind: Literal["kept"] = "kept"
    digest: str = Field(description="Of the command, which the retried run may give again")
    call_id: str
    outcome: Outcome | None = Field(default=None, description="Absent unless it succeeded")


class TimerFired(Part):
    kind: Literal["timer"] = "timer"


class Signalled(Part):
    kind: Literal["signal"] = "signal"
    name: str
    value: Any = None


class Interrupted(Part):
    """The run was cancelled, or passed its deadline."""

    kind: Literal["interrupt"] = "interrupt"
    failure: Failure


Cause = Start | CallEnded | Delayed | Kept | TimerFired | Signalled | Interrupted


class Reaction(Part):
    """What the workflow did on receiving an entry. A replay must do the same."""

    digest: str = Field(description="`<scheme>:<hash>` of all its commands")
    commands: list[str] = Field(description="The first few, for people to read")
    wake_at: Time | None = None
    revision: int = 0
    rules: int = Field(
        default=1, description="Which values and sizes were refused. A replay refuses the same."
    )
    unread: list[str] | None = Field(
        default=None, description="Hashes of what the workflow's types left out of its values"
    )


class EntryRow(Versioned):
    """One entry of a run's journal. Key: `entry/<capability>/<run id>/<number>`."""

    type: Literal["entry"] = "entry"
    at: Time
    cause: Annotated[Cause, Field(discriminator="kind")]
    reaction: Reaction | None = Field(
        default=None, description="Absent until the entry is delivered"
    )
    starts: int = Field(default=0, description="Deliveries that may have killed a worker")
    started_by: list[str] | None = Field(default=None, description="The lives that `starts` counts")


class Route(Part):
    service: str
    lane: Lane
    partition: int
    workflow: bool = False


class Scope(Part):
    """One of the budgets that a call is under."""

    number: int
    limit: Budget


class CallRow(Versioned):
    """An open call of a run. Key: `call/<call id>`."""

    type: Literal["call"] = "call"
    workflow: str
    request: Request = Field(description="The attempt that is out, or the next one")
    traceparent: str = Field(description="Of the calling run")
    started_at: Time
    retry: Retry
    timeout: float | None = None
    patient: bool = Field(default=False, description="The timeout stops while the callee is idle")
    idle: bool = False
    idle_number: int | None = Field(default=None, description="Of this attempt's latest `idle`")
    watched: bool = Field(default=False, description="The run is yet to be told of a delay")
    choices: list[str] = Field(description="The capability, then its fallbacks")
    state: CallState = "unrouted"
    route: Route | None = None
    tries: Tries = Field(default_factory=Tries)
    letter_id: str | None = None
    redriven: Literal[True] | None = Field(default=None, description="Held until its run has room")
    moved_from: list[int] | None = Field(default=None, description="Partitions, by each resize")
    scopes: list[Scope] = Field(default_factory=list, description="Outermost first")
    share: float | None = Field(default=None, description="Of what they have left, for a workflow")


class DetachedRow(Versioned):
    """A call that outlives its caller, until someone serves it. Key: `detached/<cap>/<id>`."""

    type: Literal["detached"] = "detached"
    request: Request
    traceparent: str | None = None
    give_up_at: Time


class QuestionRow(Expiring):
    """A question for a person. Once closed, it is kept until it expires. Key: `question/<id>`."""

    type: Literal["question"] = "question"
    id: str
    asker: Request = Field(description="Of the run that asks, or the work to approve; no input")
    approval: bool = False
    queue: str
    text: str
    context: Any = None
    answer_schema: dict[str, Any]
    secret_fields: FieldNames | None = Field(default=None, description="Of the answer")
    spent: Usage = Field(default_factory=dict)
    asked_at: Time
    deadline: Time | None = None
    budgeted: bool = Field(default=False, description="The deadline is a budget's")
    state: Literal["open", "answered", "expired", "withdrawn"] = "open"
    answer: Answer | None = None
    closed_at: Time | None = None

    @property
    def is_granted(self) -> bool:
        return self.answer is not None and self.answer.value is True


class AccountRow(Versioned):
    """What an open run has used of one budget. Key: `account/<capability>/<run id>/<scope>`."""

    type: Literal["account"] = "account"
    workflow: str
    run_id: str
    scope: int
    charged: Usage


class MemoryRow(Expiring):
    """What the runs of one key share. Key: `memory/<capability>/<key>`."""

    type: Literal["memory"] = "memory"
    memory: dict[str, Any]


class EarlyRow(Expiring):
    """What came for a call before it began. Key: `early/<capability>/<call id>`."""

    type: Literal["early"] = "early"
    cancel: Cancel | None = None
    paused: bool = False
    signals: list[Signal] = Field(default_factory=list)
    moved_for: int | None = Field(default=None, description="The partitions of the last resize")


class MovedRow(Expiring):
    """Where a keyed run was passed on to. Key: `moved/<capability>/<run id>`."""

    type: Literal["moved"] = "moved"
    key: str


class SourceRow(Versioned):
    """The highest input offset accepted. Key: `source/<capability>/<topic id>/<partition>`."""

    type: Literal["source"] = "source"
    offset: int


class Resize(Part):
    before: int
    after: int


class OwnerRow(Versioned):
    """How the partition's last owner left it. Key: `owner`.

    Version 2 says that part of the table is in the history topic, which stops an older worker.
    """

    v: int = Field(default=1, ge=1, le=FORMAT_VERSION, description="Format version")
    type: Literal["owner"] = "owner"
    released: bool = Field(description="It let go in good order")
    life: str | None = Field(default=None, description="A worker's id, and its count of recoveries")
    unmarked_leases: Literal[True] | None = Field(default=None, description="Any job may be leased")
    quick_deaths: int | None = Field(default=None, description="Owners in a row that soon died")
    orders_below: int | None = Field(default=None, description="No row's `order` has reached this")
    resize: Resize | None = Field(default=None, description="One that has begun, and not ended")


class DeferredRow(Versioned):
    """A message that waits for the history to be read. Key: `deferred/<its place in line>`."""

    v: int = Field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    type: Literal["deferred"] = "deferred"
    message: Annotated[Deferrable, Field(discriminator="type")]
    lane: Lane
    reply_to: ReplyAddress | None = None
    traceparent: str | None = None
    partition: int = Field(description="With `offset` and `written_at`, where it was read")
    offset: int
    written_at: Time


class ForwardRow(Expiring):
    """Where a resize has moved an open call or question. Key: `forward/<its id>`."""

    v: int = Field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    type: Literal["forward"] = "forward"
    partition: int


Row = (
    JobRow
    | RunRow
    | EntryRow
    | CallRow
    | DetachedRow
    | QuestionRow
    | AccountRow
    | MemoryRow
    | EarlyRow
    | MovedRow
    | SourceRow
    | OwnerRow
    | DeferredRow
    | ForwardRow
)


class UnreadableRow(Exception):
    """Going on without a row would lose work, so whoever meets this stops."""


@cache
def row_adapter() -> TypeAdapter[Row]:
    return TypeAdapter(Annotated[Row, Field(discriminator="type")])


def decode_row(key: str, value: bytes) -> Row:
    try:
        return row_adapter().validate_json(value)
    except ValidationError as error:
        version = _version_of(value)
        if version > FORMAT_VERSION:
            raise UnreadableRow(
                f"row {key} has format version {version}, and this callmesh reads up to "
                f"{FORMAT_VERSION}: upgrade it"
            ) from None
        raise UnreadableRow(f"row {key} cannot be read: {explain(error)}") from None


def _version_of(value: bytes) -> int:
    try:
        return int(from_json(value)["v"])
    except (ValueError, TypeError, KeyError, OverflowError):
        return 0
