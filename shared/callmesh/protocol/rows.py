"""Rows of a service's table, as its state topic stores them."""

import re
from functools import cache
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from callmesh.protocol.audit import ActionTag
from callmesh.protocol.base import FORMAT_VERSION, Time, Traceback, Usage
from callmesh.protocol.budget import Budget
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.lifecycles import CallState
from callmesh.protocol.messages import (
    Answer,
    AnswerTo,
    Cancel,
    Deferrable,
    Failure,
    Outcome,
    Request,
    Signal,
    Status,
    Turn,
)
from callmesh.protocol.names import Lane
from callmesh.protocol.records import CANNOT_BE_OPENED, SEALED
from callmesh.protocol.retry import Retry
from callmesh.protocol.schedule import Schedule
from callmesh.protocol.secrets import FieldNames
from callmesh.protocol.slotted import Erasable, Remembered, Stored, checked, field, slotted
from callmesh.protocol.steps import ConversationRow, StepRow
from callmesh.protocol.values import explain

_NEEDS_NO_QUOTING = re.compile(r"[A-Za-z0-9_.-]*").fullmatch


def row_key(kind: str, *parts: object) -> str:
    for part in parts:
        text = part if type(part) is str else str(part)
        kind = f"{kind}/{text if _NEEDS_NO_QUOTING(text) else quote(text, safe='')}"
    return kind


def entry_key(run_key: str, number: int) -> str:
    return f"entry/{run_key.removeprefix('run/')}/{number}"


@slotted
class Expiring(Erasable):
    expires_at: Time | None = None


@slotted
class Tries:
    """How a call's attempts have gone so far."""

    used: int = field(default=0, description="Since the last fallback or redrive")
    retry_at: Time | None = None
    failures: list[Failure] = field(default_factory=list, description="The last few, in order")
    traceback: Traceback | None = field(default=None, description="Of the last to have one")
    may_have_happened: bool = False
    usage: Usage = field(default_factory=dict)


Line = Literal["woken", "called", "new", "job"]


@slotted
class Dormancy:
    """What an owner needs to know of open work that it keeps only on disk."""

    status: Literal["waiting", "held", "paused", "parked"] = "waiting"
    queued: bool = field(default=False, description="It waits to begin, or for room to go on")
    unapproved: bool = False
    line: Line | None = field(default=None, description="Where it waits for room")
    share: str | None = field(
        default=None, description="`<priority>/<tenant>`, if it has a part of that line to itself"
    )
    ready_at: Time | None = field(default=None, description="From when it is in that line")
    due_at: Time | None = field(default=None, description="Its earliest deadline")

    @property
    def is_in_line(self) -> bool:
        """Whether it waits because its capability is full, or paused."""
        return self.queued and self.line is not None


@slotted
class WorkRow(Expiring):
    """A request that this service has accepted. Once ended, it answers repeats until it expires."""

    request: Request
    reply_to: list[ReplyAddress] = field(default_factory=list)
    traceparent: str | None = None
    accepted_at: Time
    revised_at: Time | None = field(default=None, description="Of a retry, or the end of a delay")
    order: int = field(description="Order of acceptance on its partition")
    idle: bool = field(default=False, description="Its caller has been told that it only waits")
    idle_number: int | None = field(default=None, description="Of the last such message")
    dormant: Dormancy | None = field(default=None, description="Absent while it is in memory")
    outcome: Outcome | None = None
    ended_at: Time | None = None

    @property
    def tried_at(self) -> float:
        """When it was accepted, or last retried."""
        return self.revised_at or self.accepted_at

    def encode(self) -> bytes:
        self.data_key = self.request.data_key
        if (outcome := self.outcome) and outcome.failure is None:
            return self._encode_around(outcome, "output", outcome._json)
        return self._encode_around(self.request, "input", self.request._json)


@slotted
class Trial:
    """The evidence against a job that was running at two deaths or more."""

    began_at: Time = field(description="Of its latest start")
    weight: int = field(default=0, description="As it will be if the worker dies now")
    verdict_at: Time | None = field(default=None, description="It fails then, unless cleared")


@slotted
class JobRow(WorkRow):
    """An agent's work. Key: `job/<capability>/<call id>`, and then any digest of its request."""

    type: Literal["job"] = "job"
    starts: int = field(default=0, description="Starts that may have killed a worker")
    started_by: list[str] | None = field(default=None, description="The lives that `starts` counts")
    trial: Trial | None = None
    leased: Literal[True] | None = field(default=None, description="An earlier owner still runs it")
    spending: bool = field(default=False, description="It may have begun to use its reservation")
    tries: Tries | None = field(default=None, description="When the caller is not a run")
    # True for a local job, once its call is committed.
    is_committed: Remembered = field(default=None, init=False)


@slotted
class RunRow(WorkRow):
    """A workflow's work. Key: `run/<capability>/<run id>`."""

    type: Literal["run"] = "run"
    revision: int = 0
    parked: str | None = field(
        default=None, description="Why the deployed code cannot go on with it"
    )
    paused: bool = False
    cancelling: Literal[True] | None = field(
        default=None, description="Told to stop, and not ended"
    )
    recalled: Turn | None = field(default=None, description="The try that its caller cancelled")
    failed_at: int | None = field(default=None, description="The entry that a retry goes back to")
    continued: int | None = field(default=None, description="How often it has continued as new")
    carried: tuple[int, int] | None = field(
        default=None, description="The entries and bytes of signals that its journal began with"
    )


@slotted
class Start:
    kind: Literal["start"] = "start"
    version: int
    memory: dict[str, Any] = field(default_factory=dict)
    usage: Usage | None = field(default=None, description="Before it continued as new")


@slotted
class CallEnded(Outcome):
    kind: Literal["outcome"] = "outcome"
    call_id: str


@slotted
class Delayed:
    """A call cannot go on for now, and the workflow has asked to be told."""

    kind: Literal["delay"] = "delay"
    call_id: str
    reason: str
    until: Time | None = None


@slotted
class Kept:
    """Something that a run had done after the point that its retry goes back to."""

    kind: Literal["kept"] = "kept"
    digest: str = field(description="Of the command, which the retried run may give again")
    call_id: str
    outcome: Outcome | None = field(default=None, description="Absent unless it succeeded")


@slotted
class TimerFired:
    kind: Literal["timer"] = "timer"


@slotted
class Signalled:
    kind: Literal["signal"] = "signal"
    name: str
    value: Any = None
    ask_id: str | None = field(default=None, description="Its sender waits for an answer")


@slotted
class Interrupted:
    """The run was cancelled, or passed its deadline."""

    kind: Literal["interrupt"] = "interrupt"
    failure: Failure


Cause = Start | CallEnded | Delayed | Kept | TimerFired | Signalled | Interrupted


@slotted
class Reaction:
    """What the workflow did on receiving an entry. A replay must do the same."""

    digest: str = field(description="`<scheme>:<hash>` of all its commands")
    commands: list[str] = field(description="The first few, for people to read")
    wake_at: Time | None = None
    revision: int = 0
    rules: int = field(
        default=1, description="Which values and sizes were refused. A replay refuses the same."
    )
    unread: list[str] | None = field(
        default=None, description="Hashes of what the workflow's types left out of its values"
    )
    crowded: list[str] | None = field(
        default=None, description="The names of which it has many signals yet to receive"
    )


@slotted
class EntryRow(Erasable):
    """One entry of a run's journal. Key: `entry/<capability>/<run id>/<number>`."""

    type: Literal["entry"] = "entry"
    at: Time
    cause: Annotated[Cause, Field(discriminator="kind")]
    reaction: Reaction | None = field(
        default=None, description="Absent until the entry is delivered"
    )
    is_long: Literal[True] | None = field(
        default=None, description="From here on, the workflow is told to continue as new"
    )
    starts: int = field(default=0, description="Deliveries that may have killed a worker")
    started_by: list[str] | None = field(default=None, description="The lives that `starts` counts")

    def encode(self) -> bytes:
        output = self.cause._json if type(self.cause) is CallEnded else None
        return self._encode_around(self.cause, "output", output)


@slotted
class Route:
    service: str
    lane: Lane
    partition: int
    workflow: bool = False


@slotted
class Scope:
    """One of the budgets that a call is under."""

    number: int
    limit: Budget


@slotted
class LocalJob:
    """The attempt that is out has stayed in the run's worker. The fields are as in a job's row."""

    accepted_at: Time
    starts: int | None = None
    started_by: list[str] | None = None
    trial: Trial | None = None
    leased: Literal[True] | None = None
    spending: Literal[True] | None = None


@slotted
class CallRow(Erasable):
    """An open call of a run. Key: `call/<call id>`."""

    type: Literal["call"] = "call"
    workflow: str
    request: Request = field(description="The attempt that is out, or the next one")
    traceparent: str = field(description="Of the calling run")
    started_at: Time
    retry: Retry
    timeout: float | None = None
    patient: bool = field(default=False, description="The timeout stops while the callee is idle")
    idle: bool = False
    idle_number: int | None = field(default=None, description="Of this attempt's latest `idle`")
    watched: bool = field(default=False, description="The run is yet to be told of a delay")
    choices: list[str] = field(description="The capability, then its fallbacks")
    state: CallState = "unrouted"
    route: Route | None = None
    local: LocalJob | None = None
    former_digest: str | None = field(
        default=None, description="Of its tries at a read-only agent, once it has gone elsewhere"
    )
    tries: Tries = field(default_factory=Tries)
    letter_id: str | None = None
    redriven: Literal[True] | None = field(default=None, description="Held until its run has room")
    moved_from: list[int] | None = field(default=None, description="Partitions, by each resize")
    scopes: list[Scope] = field(default_factory=list, description="Outermost first")
    share: float | None = field(default=None, description="Of what they have left, for a workflow")
    steps: dict[str, Literal["here", "there"]] | None = field(
        default=None, description="By capability: where a failed attempt has left its steps"
    )

    def encode(self) -> bytes:
        self.data_key = self.request.data_key
        return self._encode_around(self.request, "input", self.request._json)


@slotted
class DetachedRow(Erasable):
    """A call that outlives its caller, until someone serves it. Key: `detached/<cap>/<id>`."""

    type: Literal["detached"] = "detached"
    request: Request
    traceparent: str | None = None
    give_up_at: Time


@checked
class QuestionRow(Expiring):
    """A question for a person. Once closed, it is kept until it expires. Key: `question/<id>`."""

    type: Literal["question"] = "question"
    id: str
    asker: Request = field(description="Of the run that asks, or the work to approve; no input")
    approval: bool = False
    queue: str
    text: str
    context: Any = None
    answer_schema: dict[str, Any]
    secret_fields: FieldNames | None = field(default=None, description="Of the answer")
    spent: Usage = field(default_factory=dict)
    asked_at: Time
    deadline: Time | None = None
    budgeted: bool = field(default=False, description="The deadline is a budget's")
    state: Literal["open", "answered", "expired", "withdrawn"] = "open"
    answer: Answer | None = None
    closed_at: Time | None = None

    @property
    def is_granted(self) -> bool:
        return self.answer is not None and self.answer.value is True


@slotted
class AccountRow(Stored):
    """What an open run has used of one budget. Key: `account/<capability>/<run id>/<scope>`."""

    type: Literal["account"] = "account"
    workflow: str
    run_id: str
    scope: int
    charged: Usage


@slotted
class MemoryRow(Expiring):
    """What the runs of one key share. Key: `memory/<capability>/<key>`."""

    type: Literal["memory"] = "memory"
    memory: dict[str, Any]


@slotted
class EarlyRow(Expiring):
    """What came for a call before it began. Key: `early/<capability>/<call id>`."""

    type: Literal["early"] = "early"
    cancel: Cancel | None = None
    paused: bool = False
    signals: list[Signal] = field(default_factory=list)
    actions: list[tuple[str, ActionTag]] | None = field(
        default=None, description="Operators' messages among them, by type, which await receipts"
    )
    moved_for: int | None = field(default=None, description="The partitions of the last resize")


@slotted
class MovedRow(Expiring):
    """Where a keyed run was passed on to. Key: `moved/<capability>/<run id>`."""

    type: Literal["moved"] = "moved"
    key: str


@slotted
class SourceRow(Stored):
    """No offset up to this is yet to come. Key: `source/<capability>/<topic id>/<partition>`."""

    type: Literal["source"] = "source"
    offset: int
    ahead: list[int] | None = field(
        default=None, description="The latest higher ones, which overtook some that were not"
    )


@slotted
class Resize:
    before: int
    after: int


@slotted
class OwnerRow(Stored):
    """How the partition's last owner left it. Key: `owner`.

    Version 2 says that part of the table is in the history topic, which stops an older worker.
    """

    v: int = field(default=1, ge=1, le=FORMAT_VERSION, description="Format version")
    type: Literal["owner"] = "owner"
    released: bool = field(description="It let go in good order")
    life: str | None = field(default=None, description="A worker's id, and its count of recoveries")
    unmarked_leases: Literal[True] | None = field(default=None, description="Any job may be leased")
    quick_deaths: int | None = field(default=None, description="Owners in a row that soon died")
    orders_below: int | None = field(default=None, description="No row's `order` has reached this")
    resize: Resize | None = field(default=None, description="One that has begun, and not ended")


@slotted
class DeferredRow(Erasable):
    """A message that waits for the history to be read. Key: `deferred/<its place in line>`."""

    v: int = field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    message: Annotated[Deferrable, Field(discriminator="type")]
    type: Literal["deferred"] = "deferred"
    lane: Lane
    reply_to: ReplyAddress | None = None
    traceparent: str | None = None
    action: ActionTag | None = None
    partition: int = field(description="With `offset` and `written_at`, where it was read")
    offset: int
    written_at: Time
    unopened: Literal[True] | None = field(
        default=None, description="It waits for a big input instead: its own, or an earlier one's"
    )


@slotted
class ForwardRow(Expiring):
    """Where a resize has moved an open call or question. Key: `forward/<its id>`."""

    v: int = field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    type: Literal["forward"] = "forward"
    partition: int


@slotted
class ErasureRow(Stored):
    """Rows under a data key that is gone are yet to be deleted. Key: `erasure/<data key>`."""

    v: int = field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    type: Literal["erasure"] = "erasure"


@slotted
class AskRow(Stored):
    """A signal in a journal, yet to be answered. Key: `ask/<capability>/<run id>/<its id>`."""

    v: int = field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    type: Literal["ask"] = "ask"
    workflow: str
    run_id: str
    answer_to: AnswerTo


@slotted
class MailboxRow(Erasable):
    """Signals that wait for room in a run's journal. Key: `mailbox/<capability>/<run id>`."""

    v: int = field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    type: Literal["mailbox"] = "mailbox"
    workflow: str
    run_id: str
    names: dict[str, tuple[int, int]] = field(
        default_factory=dict, description="For each, its first number, and the one after its last"
    )
    orders: int = field(default=0, description="The next signal's `order`")
    size: int = field(default=0, description="Of its signals' rows")
    give_up_at: Time | None = field(default=None, description="Set once its run has ended")

    @property
    def count(self) -> int:
        return sum(end - first for first, end in self.names.values())


@slotted
class MailRow(Erasable):
    """A signal in a mailbox. Key: `mail/<capability>/<run id>/<its name>/<number>`."""

    v: int = field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    type: Literal["mail"] = "mail"
    order: int = field(description="Of its arrival, among all names")
    signal: Signal


@slotted
class LastCall:
    call_id: str
    at: Time
    status: Status | None = field(default=None, description="Absent while it is open")


@slotted
class ScheduleRow(Stored):
    """A call on a timetable. Key: `schedule/<name>`."""

    v: int = field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    type: Literal["schedule"] = "schedule"
    schedule: Schedule
    declared: bool = field(default=False, description="In the service's code")
    paused: bool = False
    next_at: Time | None = field(default=None, description="Absent once no tick is left")
    last: LastCall | None = None
    note: str | None = field(default=None, description="About the latest ticks that got no call")
    forget_at: Time | None = field(default=None, description="Set once the code has dropped it")

    @property
    def has_open_call(self) -> bool:
        return self.last is not None and self.last.status is None

    @property
    def waits_for_last_call(self) -> bool:
        return self.schedule.overlap == "wait" and self.has_open_call

    @property
    def due_at(self) -> float | None:
        if self.forget_at is not None:
            return self.forget_at
        return None if self.paused or self.waits_for_last_call else self.next_at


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
    | StepRow
    | ConversationRow
    | ErasureRow
    | AskRow
    | MailboxRow
    | MailRow
    | ScheduleRow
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
        if value.startswith(SEALED):
            raise UnreadableRow(f"row {key} {CANNOT_BE_OPENED}") from None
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
