"""Reads a namespace from outside, for the client and the command line. Every call blocks.

It asks no worker, so it works when they are all down.
"""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from urllib.parse import quote

from callmesh.core.state.directory import Directory
from callmesh.core.state.table import apply_change
from callmesh.errors import SetupError
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.destinations import partitions_of
from callmesh.kafka.reader import BEGINNING, Reader, from_beginning, read_all
from callmesh.protocol.events import Event
from callmesh.protocol.messages import Request, decode_message
from callmesh.protocol.names import partition_of
from callmesh.protocol.records import Place, Record
from callmesh.protocol.rows import JobRow, RunRow, decode_row, row_key
from callmesh.protocol.values import BadValue
from callmesh.views.letters import Letter, open_letters
from callmesh.views.questions import QuestionView, all_questions
from callmesh.views.redrive import Action, Plan, Planner
from callmesh.views.runs import RunView, all_work

# Workers' clocks may differ from ours.
CLOCK_MARGIN_SECONDS = 300.0


@dataclass(frozen=True, slots=True)
class Located:
    """Where a call is. Without a view, no worker has read its request yet."""

    service: str
    partition: int
    capability: str
    call_id: str
    view: RunView | None = None


class Inspector:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.topics = cluster.settings.topics

    def directory(self) -> Directory:
        """Only a running worker notices silence, so a service with an empty group counts too."""
        directory = self._registry()
        services = {entry.service for entry in directory.registrations.values()}
        groups = {f"{self.topics.namespace}.{name}": name for name in services}
        with suppress(SetupError):  # this login may not ask
            members = self.cluster.members(list(groups))
            directory.silent |= {groups[group] for group, count in members.items() if not count}
        return directory

    def _registry(self) -> Directory:
        directory = Directory()
        for record in read_all(self.cluster, from_beginning(self.cluster, self.topics.registry)):
            directory.apply(record)
        directory.notice_silence()
        return directory

    def services(self) -> list[str]:
        parts = filter(None, map(self.topics.split, self.cluster.topic_names()))
        return [service for service, lane in parts if lane == "state"]

    def runs(self) -> list[RunView]:
        """Every run that is open, or ended within the duplicate window, oldest first."""
        views = [
            view
            for (service, partition), rows in self.tables(self.services()).items()
            for view in all_work(service, partition, rows)
        ]
        return sorted(views, key=lambda view: view.row.accepted_at)

    def questions(self) -> list[QuestionView]:
        """Closed ones too, oldest first."""
        views = [
            view
            for (service, partition), rows in self.tables(
                self.services(), only=b"question/"
            ).items()
            for view in all_questions(service, partition, rows)
        ]
        return sorted(views, key=lambda view: view.row.asked_at)

    def tables(
        self, services: list[str], *, journals: bool = False, only: bytes = b""
    ) -> dict[tuple[str, int], dict[str, bytes]]:
        names = {self.topics.of(service, "state"): service for service in services}
        tables: defaultdict[tuple[str, int], dict[str, bytes]] = defaultdict(dict)
        for record in read_all(self.cluster, from_beginning(self.cluster, *names)):
            value = record.value
            if not (record.key or b"").startswith(only):
                continue
            if value and not journals and (record.key or b"").startswith(b"entry/"):
                value = b""  # that it exists is all that a status needs
            apply_change(tables[names[record.topic], record.partition or 0], record.key, value)
        return tables

    def locate(
        self,
        call_id: str,
        capability: str | None = None,
        *,
        or_key: bool = False,
        to_steer: bool = False,
    ) -> Located:
        """Raises `LookupError`. With `or_key`, a key stands for its latest run."""
        # In this order: a request that leaves the queue meanwhile is in the table by then.
        queued = list(self._queued(call_id))
        views = [view for view in self.runs() if capability in (None, view.capability)]
        matches = [view for view in views if view.id == call_id]
        if or_key and not matches:
            matches = [view for view in views if view.row.request.key == call_id]
            still_open = [view for view in matches if view.row.outcome is None]
            if to_steer and len(still_open) > 1:
                names = ", ".join(view.id for view in still_open[:5])
                raise LookupError(f"key {call_id!r} has several open runs, oldest first: {names}")
            matches = (still_open if to_steer and still_open else matches)[-1:]
        found = {
            place.capability: place for place in queued if capability in (None, place.capability)
        }
        for view in matches:
            found[view.capability] = Located(
                view.service, view.partition, view.capability, view.id, view
            )
        if not found:
            raise LookupError(
                f"no run {call_id!r} in namespace {self.topics.namespace}; "
                "an ended run is forgotten after the duplicate window"
            )
        if len(found) > 1:
            raise LookupError(f"{' and '.join(found)} both have a run {call_id!r}: name one")
        return next(iter(found.values()))

    def watch(self, place: Located) -> Generator[RunRow | JobRow | None, None, None]:
        """The call's latest row, again after every poll, for ever."""
        starts = from_beginning(self.cluster, self.topics.of(place.service, "state"))
        if place.view is not None:
            starts = {p: start for p, start in starts.items() if p.partition == place.partition}
        keys = {row_key(kind, place.capability, place.call_id).encode() for kind in ("run", "job")}
        row = None
        with closing(Reader(self.cluster, starts)) as reader:
            while True:
                for record in reader.poll():
                    if record.key in keys and record.value:
                        row = decode_row(quote(place.call_id), record.value)
                yield row if reader.caught_up and isinstance(row, RunRow | JobRow) else None

    def event_reader(self, root: str, since: float | None) -> Reader:
        topic = self.topics.events
        place = Place(topic, partition_of(root, self.cluster.describe([topic])[topic].partitions))
        if since is None:
            return Reader(self.cluster, {place: BEGINNING})
        return Reader(
            self.cluster, self.cluster.offsets_since([place], since - CLOCK_MARGIN_SECONDS)
        )

    def events(self, root: str, since: float | None = None) -> list[Event]:
        events = []
        with closing(self.event_reader(root, since)) as reader:
            while not reader.caught_up:
                events += events_of(root, reader.poll())
        return events

    def letters(self) -> list[Letter]:
        """Every dead letter that Kafka still has, oldest first."""
        starts = from_beginning(self.cluster, self.topics.dlq, self.topics.handled)
        return open_letters(self.topics, read_all(self.cluster, starts))

    def plan(
        self, letters: list[Letter], action: Action, corrected: bytes | None, reason: str | None
    ) -> list[Plan]:
        """What redriving or discarding each letter would write, as things stand now."""
        directory = self._registry()
        topics = {letter.about.topic for letter in letters if letter.about.topic}
        servers = (directory.find(name or "") for name in {e.about.capability for e in letters})
        topics |= {self.topics.of(server.service, "requests") for server in servers if server}
        # One by one: a topic that this login may not see must refuse only its own letters.
        counts = {topic: partitions_of(self.cluster, topic) for topic in topics}
        planner = Planner(
            self.topics,
            directory,
            self.runs() if any(letter.about.call for letter in letters) else [],
            {topic: count for topic, count in counts.items() if isinstance(count, int) and count},
            time.time(),
        )
        return [planner.plan(letter, action, corrected, reason) for letter in letters]

    def _queued(self, call_id: str) -> Iterator[Located]:
        starts: dict[Place, int] = {}
        owners = {}
        for service in self.services():
            topic = self.topics.of(service, "requests")
            places = from_beginning(self.cluster, topic)
            group = f"{self.topics.namespace}.{service}"
            starts |= places | self.cluster.committed(group, list(places))
            owners[topic] = service
        for record in read_all(self.cluster, starts):
            if record.key == call_id.encode() and (request := _request_in(record)):
                yield Located(
                    owners[record.topic], record.partition or 0, request.capability, call_id
                )


def events_of(root: str, records: list[Record]) -> list[Event]:
    key, events = root.encode(), []
    for record in records:
        if record.key == key:
            try:
                events.append(Event.model_validate_json(record.value or b""))
            except ValueError:
                continue  # a later release's, or not ours
    return events


def _request_in(record: Record) -> Request | None:
    try:
        message = decode_message(record.value)
    except BadValue:
        return None
    return message if isinstance(message, Request) else None
