"""Work that has been asked for and has not begun, and how long work has been waiting."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from callmesh.protocol.audit import tag_of
from callmesh.protocol.cloudevents import payload_of
from callmesh.protocol.framing import frame_of
from callmesh.protocol.messages import Request, RunStatus, ScheduleCommand, message_in
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import CallRow, JobRow, RunRow
from callmesh.protocol.secrets import SecretFields, joined, masked
from callmesh.protocol.values import Json, preview
from callmesh.views.schedules import UnreadCommand

# A wait that a worker's clock puts just ahead of ours has begun all the same.
_CLOCK_SKEW_SECONDS = 1.0


class UnreadRequest(NamedTuple):
    """`run_id` is None for a record of an input topic: only its workflow can name its run."""

    service: str
    capability: str
    sent_at: float
    run_id: str | None
    root: str | None  # of the run that made the call, if one did
    input: str  # the start of its JSON, without secrets
    not_before: float | None = None

    @property
    def due_at(self) -> float:
        return max(self.sent_at, self.not_before or 0.0)


@dataclass
class Unread:
    """What the services' topics have beyond their groups' offsets."""

    requests: list[UnreadRequest] = field(default_factory=list)
    actions: set[str] = field(default_factory=set)  # whose messages are among them
    schedule_commands: list[UnreadCommand] = field(default_factory=list)
    # Offsets that there was no time to read, by service. Some are not requests.
    beyond: dict[str, int] = field(default_factory=dict)
    _ids: set[tuple[str, str]] = field(default_factory=set)

    def add(
        self,
        record: Record,
        service: str,
        readers: Collection[Registration],
        secrets: Mapping[str, SecretFields | None],
    ) -> None:
        """`readers` are the service's workflows that have the record's topic as their input."""
        if tag := tag_of(record):
            self.actions.add(tag.id)
        for reader in readers:
            shown = _input_in(record, reader.secrets.input if reader.secrets else [])
            about = service, reader.capability, record.timestamp
            self.requests.append(UnreadRequest(*about, None, None, shown))
        request = None if readers else message_in(record.value)
        if isinstance(request, ScheduleCommand):
            self.schedule_commands.append(UnreadCommand.of(service, record, request))
        if isinstance(request, Request) and (request.capability, request.call_id) not in self._ids:
            self._ids.add((request.capability, request.call_id))
            request.secrets = joined(request.secrets, secrets.get(request.capability))
            about = service, request.capability, record.timestamp
            root = request.root_id if request.parent else None
            shown = preview(request.input_for_events())
            self.requests.append(
                UnreadRequest(*about, request.call_id, root, shown, request.not_before)
            )

    def due(self, now: float) -> list[UnreadRequest]:
        """Without the calls that are put off until later."""
        return [each for each in self.requests if (each.not_before or 0.0) <= now]


class HoldUp(NamedTuple):
    """What a run that should be moving waits for. A person, a signal or a timer is no hold-up."""

    capability: str
    since: float  # in the future, for a run that waits for a call which is put off
    # A job's row does not say whether its handler has begun.
    kind: Literal["queue", "job", "other"]


def hold_up_of(row: RunRow | JobRow, calls: list[CallRow], status: RunStatus) -> HoldUp | None:
    own = row.request.capability
    if row.request.not_before is not None and status != "parked":
        return None
    if status == "waiting" and row.dormant and row.dormant.is_in_line:
        return HoldUp(own, row.dormant.ready_at or row.tried_at, "queue")
    if status not in ("running", "held", "parked"):
        return None
    busy = (call for call in calls if not call.idle)
    if status != "parked" and (call := min(busy, key=_due_at, default=None)):
        kind: Literal["queue", "other"] = "queue" if call.state == "unrouted" else "other"
        return HoldUp(call.request.capability, _due_at(call), kind)
    return HoldUp(own, row.tried_at, "job" if isinstance(row, JobRow) else "other")


def _due_at(call: CallRow) -> float:
    return max(call.started_at, call.request.not_before or 0.0)


@dataclass
class Backlog:
    """Of one capability."""

    unread: int = 0
    queued: int = 0  # read, and waiting because the capability is full or paused
    since: float | None = None  # of the longest wait for it, calls that are under way included

    def note_wait(self, since: float) -> None:
        self.since = min(since, self.since or since)


def backlogs_of(
    unread: Unread, hold_ups: Iterable[tuple[HoldUp, int]], paused: Collection[str], now: float
) -> dict[str, Backlog]:
    """By capability. Each hold-up comes with the number of runs that it stands for."""
    backlogs: defaultdict[str, Backlog] = defaultdict(Backlog)
    for request in unread.due(now):
        backlogs[request.capability].unread += 1
        backlogs[request.capability].note_wait(request.due_at)
    for (capability, since, kind), count in hold_ups:
        if since > now + _CLOCK_SKEW_SECONDS:
            continue
        if kind == "queue" or (kind == "job" and capability in paused):
            backlogs[capability].queued += count
        backlogs[capability].note_wait(since)
    return dict(sorted(backlogs.items()))


def _input_in(record: Record, secret_fields: list[str]) -> str:
    try:
        data: Any = from_json(payload_of(record).data or b"")
    except ValueError:
        # A viewer may have no Schema Registry, and must not wait for one that is down.
        frame = frame_of(record)
        return preview(Json.of(f"(a record of schema {frame.schema_id})")) if frame else ""
    return preview(Json.of(masked(data, secret_fields)))
