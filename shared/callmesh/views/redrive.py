"""Decides what redriving or discarding a dead letter must write, or why it cannot be done."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic_core import from_json

from callmesh.core.outside import control_record, request_record
from callmesh.core.state.directory import Directory
from callmesh.protocol.audit import ActionTag, with_tag
from callmesh.protocol.framing import frame_in, frame_of, with_value
from callmesh.protocol.letters import FailedCall, Handled
from callmesh.protocol.limits import MAX_ERROR_BYTES, MAX_RECORD_BYTES
from callmesh.protocol.messages import Release, Request
from callmesh.protocol.names import Topics
from callmesh.protocol.records import Record
from callmesh.protocol.values import BadValue, clip
from callmesh.views.letters import STATE_AFTER, Letter
from callmesh.views.runs import RunView

Action = Literal["redrive", "discard"]


class _Refused(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Plan:
    letter_id: str
    effect: str
    records: list[Record] = field(default_factory=list)
    refused: bool = False
    has_receipt: bool = False  # a worker will say whether it took the record


def handled_before(note: Handled) -> Plan:
    return Plan(note.letter_id, f"nothing: it was {STATE_AFTER[note.action]} before")


class Planner:
    """`encode` gives a service's record of JSON its topic's format, or raises `BadValue`."""

    def __init__(
        self,
        topics: Topics,
        directory: Directory,
        runs: Iterable[RunView],
        partitions: Mapping[str, int],
        now: float,
        encode: Callable[[Record, str], Record] = lambda record, _: record,
    ) -> None:
        self._encode = encode
        self._topics = topics
        self._directory = directory
        self._partitions = partitions
        self._now = now
        self._runs: dict[tuple[str, str | None], RunView] = {}
        self._held: dict[str, int] = {}  # each held call's partition, by its letter
        for run in runs:
            self._runs[run.service, run.id] = run
            self._held.update(dict.fromkeys(run.held_letters, run.partition))

    def plan(
        self,
        letter: Letter,
        action: Action,
        corrected: bytes | None,
        reason: str | None,
        action_id: str | None = None,
    ) -> Plan:
        """With an `action_id`, each record that a worker will read asks for a receipt."""
        about = letter.about
        if letter.handled is not None:
            return handled_before(letter.handled)
        try:
            effect, records = self._decide(letter, action, corrected)
        except _Refused as why:
            return Plan(about.id, f"refused: {why}", refused=True)
        note = Handled(
            letter_id=about.id,
            action=action,
            at=self._now,
            reason=reason and clip(reason, MAX_ERROR_BYTES),
        )
        marker = Record(self._topics.handled, None, about.id.encode(), note.encode())
        tag = None
        if action_id and any(self._is_read_by_a_worker(each.topic, letter) for each in records):
            tag = ActionTag(id=action_id, part=about.id, capability=about.capability)
        tagged = [with_tag(record, tag) for record in records]
        return Plan(about.id, effect, [*tagged, marker], has_receipt=tag is not None)

    def _is_read_by_a_worker(self, topic: str, letter: Letter) -> bool:
        server = self._directory.find(letter.about.capability or "")
        return bool(self._topics.split(topic) or (server and server.input_topic == topic))

    def _decide(
        self, letter: Letter, action: Action, corrected: bytes | None
    ) -> tuple[str, list[Record]]:
        about, call = letter.about, letter.about.call
        if call and about.id in self._held and about.capability:
            release = Release(
                capability=about.capability, call_id=call.call_id, letter_id=about.id, action=action
            )
            record = control_record(self._topics, about.service, self._held[about.id], release)
            verb = "resumes" if action == "redrive" else "fails the held call of"
            return f"{verb} run {call.run_id}", [record]
        if action == "discard":
            return "leaves the list", []
        if call is None:
            effect = "sends it to {} again" if corrected is None else "sends the correction to {}"
            return effect.format(about.topic), [self._resend(letter, corrected)]
        if call.run_id is None:
            return f"calls {about.capability} again", [self._call_again(letter)]
        raise _Refused(self._why_closed(about.service, call))

    def _resend(self, letter: Letter, corrected: bytes | None) -> Record:
        about = letter.about
        if about.topic is None or about.topic not in self._partitions:
            raise _Refused(f"its topic, {about.topic or 'unknown'}, does not exist for this login")
        if about.truncated and corrected is None:
            raise _Refused("only the start of the record was kept: give the whole with --file")
        # A record that we read can go back to any partition. One that we sent was addressed.
        if about.offset is None:
            self._check_reachable(about.topic, about.partition)
        partition = (
            about.partition if (about.partition or 0) < self._partitions[about.topic] else None
        )
        record = letter.original._replace(topic=about.topic, partition=partition)
        if self._has_format(about.topic):
            record = self._in_format(letter, record, corrected)
        elif corrected is not None:
            record = record._replace(value=_as_json(corrected))
        if record.size > MAX_RECORD_BYTES:
            raise _Refused(f"it is {record.size:,} bytes; the limit is {MAX_RECORD_BYTES:,}")
        return record

    def _has_format(self, topic: str) -> bool:
        offers = self._directory.registrations.values()
        return any(topic in (offer.formats or ()) for offer in offers)

    def _in_format(self, letter: Letter, record: Record, corrected: bytes | None) -> Record:
        """A record that we read goes back as it was. One that we could not write is still JSON."""
        if corrected is not None:
            is_framed = frame_in(corrected) is not None
            record = with_value(record, corrected if is_framed else _as_json(corrected))
        elif letter.about.offset is not None:
            return record
        try:
            return record if frame_of(record) else self._encode(record, letter.about.service)
        except BadValue as error:
            raise _Refused(str(error)) from None

    def _call_again(self, letter: Letter) -> Record:
        failed = Request.parse(letter.original.value or b"")
        server = self._directory.find(failed.capability)
        if server is None:
            raise _Refused(f"no service offers {failed.capability}")
        was_sent = letter.about.topic is not None
        if (
            server.kind == "workflow"
            and was_sent
            and (server.service, failed.call_id) not in self._runs
        ):
            raise _Refused("its run is past the duplicate window, and would begin from nothing")
        fresh = replace(failed, revision=failed.revision + 1, attempt=1, waits=0, deadline=None)
        fresh.tenant = None  # another service, or other code, may have it now
        record = request_record(self._topics, server, fresh, None)
        self._check_reachable(record.topic, record.partition)
        return record

    def _check_reachable(self, topic: str, partition: int | None) -> None:
        if topic not in self._partitions:
            raise _Refused(f"topic {topic} does not exist")
        if (partition or 0) >= self._partitions[topic]:
            raise _Refused(f"topic {topic} has no partition {partition}")

    def _why_closed(self, service: str, call: FailedCall) -> str:
        run = self._runs.get((service, call.run_id))
        if run is None:
            return f"run {call.run_id} has ended, and is past the duplicate window"
        if run.row.outcome is None:
            return f"run {run.id} no longer waits for this call"
        hint = f"; use `callmesh runs retry {call.root}`" if run.status == "failed" else ""
        return f"run {run.id} has ended ({run.status}){hint}"


def _as_json(data: bytes) -> bytes:
    """The file's JSON as UTF-8, however an editor saved it."""
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        from_json(text)
    except ValueError as error:
        raise _Refused(f"the corrected file is not JSON in UTF-8: {error}") from None
    return text.encode()
