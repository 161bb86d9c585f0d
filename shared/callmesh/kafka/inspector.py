"""Reads a namespace from outside, for the client and the command line. Every call blocks.

It asks the workers about runs, and reads the topics of a service that has none up.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, get_args
from urllib.parse import quote

from pydantic import ValidationError

from callmesh.core.state.directory import Directory
from callmesh.core.state.table import apply_change
from callmesh.errors import SetupError
from callmesh.kafka import finding
from callmesh.kafka.asking import Asking
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.destinations import partitions_of
from callmesh.kafka.encryption import check_as_client
from callmesh.kafka.floors import state_starts
from callmesh.kafka.reader import BEGINNING, Reader, from_beginning, read_all
from callmesh.kafka.schemas.letters import LetterFormats
from callmesh.protocol.events import SIDE_KINDS, Event
from callmesh.protocol.messages import Query, Request, RunState, ScheduleCommand, message_in
from callmesh.protocol.names import partition_of
from callmesh.protocol.records import Place, Record
from callmesh.protocol.reports import Standing
from callmesh.protocol.rows import JobRow, RunRow, decode_row, row_key
from callmesh.views.letters import Letter, open_letters
from callmesh.views.questions import QuestionView, all_questions
from callmesh.views.redrive import Action, Plan, Planner
from callmesh.views.runs import RunView
from callmesh.views.schedules import ScheduleView, UnreadCommand, after_commands, all_schedules

# Workers' clocks may differ from ours.
CLOCK_MARGIN_SECONDS = 300.0
# An agent's events travel apart from its caller's, and can be written after the call's end.
_LATE_EVENT_SECONDS = 2.0
_TOPICS_CHECK_SECONDS = 10.0
# How many of a partition's records are read for a run that continues as new, and so has no bound.
RECENT_EVENTS = 50_000


class Census(NamedTuple):
    standings: list[Standing]
    down: list[str]  # the services that have a partition for which no worker answered
    reading_history: list[str]


@dataclass(frozen=True, slots=True)
class Located:
    """Where a call is. Without a view, no worker has read its request yet."""

    service: str
    partition: int
    capability: str
    call_id: str
    view: RunView | None = None
    data_key: str | None = None  # for a message to it


class Inspector:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.topics = cluster.settings.topics

    def directory(self) -> Directory:
        """Only a running worker notices silence, so a service with an empty group counts too."""
        directory = self._registry()
        services = {entry.service for entry in directory.registrations.values()}
        directory.silent |= self.without_workers(services)
        return directory

    def without_workers(self, services: Collection[str]) -> set[str]:
        groups = {f"{self.topics.namespace}.{name}": name for name in services}
        with suppress(SetupError):  # this login may not ask
            members = self.cluster.members(list(groups))
            return {groups[group] for group, count in members.items() if not count}
        return set()

    def _registry(self) -> Directory:
        directory = Directory()
        for record in read_all(self.cluster, from_beginning(self.cluster, self.topics.registry)):
            directory.apply(record)
        directory.notice_silence()
        return directory

    def services(self) -> list[str]:
        parts = filter(None, map(self.topics.split, self.cluster.topic_names()))
        return [service for service, lane in parts if lane == "state"]

    def asking(self) -> closing[Asking]:
        directory = self._registry()
        check_as_client(directory, self.cluster.clients.storage)
        answering = {name for name, answers in directory.answering.items() if answers}
        up = answering - directory.silent - self.without_workers(answering)
        return closing(Asking(self.cluster, self.services(), up, self.without_workers))

    def find(self, ids: Collection[str]) -> list[RunView]:
        """Those that are open, or ended within the duplicate window."""
        if not ids:
            return []
        with self.asking() as asking:
            return list(finding.by_id(asking, ids))

    def questions(self, *, closed_too: bool = False) -> list[QuestionView]:
        """Oldest first. Even without `closed_too`, a few may be closed."""
        tables = self.tables(self.services(), only=b"question/", history=closed_too)
        views = [view for home, rows in tables.items() for view in all_questions(*home, rows)]
        return sorted(views, key=lambda view: view.row.asked_at)

    def census(self) -> Census:
        with self.asking() as asking:
            reports = asking.ask_workers(Query(call_id="-", limit=0, census=True), asking.homes)
        down = sorted({home.service for home in asking.homes if home not in reports})
        standings = [r.standing for r in reports.values() if r.standing and r.service not in down]
        reading = sorted({each.service for each in reports.values() if each.reading_history})
        return Census(standings, down, reading)

    def schedules(self, name: str | None = None) -> list[ScheduleView]:
        """By name, and as they will be once the workers have read every command.

        For one name, it reads only that name's partition of each service.
        """
        rows: dict[Place, int] = {}
        unread: dict[Place, int] = {}
        for service in self.services():
            starts = state_starts(self.cluster, service)
            if name is not None:
                starts = {
                    p: starts[p] for p in starts if p.partition == partition_of(name, len(starts))
                }
            control = [Place(self.topics.of(service, "control"), p.partition) for p in starts]
            rows |= starts
            with suppress(SetupError):  # this login may read only the rows
                unread |= self._unread_starts(service, control)
        # The commands first: one that a worker takes meanwhile is then seen twice, and not missed.
        commands = []
        with suppress(SetupError):
            commands = [c for c in self._commands(unread) if name in (None, c.command.name)]
        tables = self._fold(rows, False, b"schedule/" if name is None else _schedule_key(name))
        views = (view for home, found in tables.items() for view in all_schedules(*home, found))
        return after_commands((view for view in views if name in (None, view.name)), commands)

    def _unread_starts(self, service: str, places: list[Place]) -> dict[Place, int]:
        """Only of those that have something unread, since making a reader takes time."""
        committed = self.cluster.committed(f"{self.topics.namespace}.{service}", places)
        beginnings, ends = self.cluster.beginnings(places), self.cluster.ends(places)
        starts = {place: max(committed.get(place, 0), beginnings[place]) for place in places}
        return {place: start for place, start in starts.items() if start < ends[place]}

    def _commands(self, starts: dict[Place, int]) -> Iterator[UnreadCommand]:
        for record in read_all(self.cluster, starts):
            owner, command = self.topics.split(record.topic), message_in(record.value)
            if owner and isinstance(command, ScheduleCommand):
                yield UnreadCommand.of(owner[0], record, command)

    def tables(
        self,
        services: list[str],
        *,
        journals: bool = False,
        only: bytes = b"",
        history: bool = False,
    ) -> dict[tuple[str, int], dict[str, bytes]]:
        """The rows of open work, in memory."""
        starts = {p: at for name in services for p, at in state_starts(self.cluster, name).items()}
        tables = self._fold(starts, journals, only)
        if history:
            ended = from_beginning(self.cluster, *self._histories(services))
            for home, rows in self._fold(ended, journals, only).items():
                tables[home] |= rows
        return tables

    def _histories(self, services: Collection[str]) -> set[str]:
        """Those that exist, and that this login can see."""
        return {self.topics.of(name, "history") for name in services} & {
            *self.cluster.topic_names()
        }

    def _fold(
        self, starts: dict[Place, int], journals: bool, only: bytes
    ) -> defaultdict[tuple[str, int], dict[str, bytes]]:
        tables: defaultdict[tuple[str, int], dict[str, bytes]] = defaultdict(dict)
        for record in read_all(self.cluster, starts, lambda r: (r.key or b"").startswith(only)):
            key, value = record.key or b"", record.value
            if owner := self.topics.split(record.topic):
                if value and not journals and key.startswith(b"entry/"):
                    value = b""  # that it exists is all that a status needs
                apply_change(tables[owner[0], record.partition or 0], key, value)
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
        with self.asking() as asking:
            views = _by_id(asking, call_id, capability)
            if or_key and not views:
                views = _by_key(asking, call_id, capability, to_steer)
        found = {}
        if not views:
            queued = (p for p in self._queued(call_id) if capability in (None, p.capability))
            found = {place.capability: place for place in queued}
            with self.asking() as asking:  # a request may have left the queue meanwhile
                views = _by_id(asking, call_id, capability)
        found |= {
            v.capability: Located(
                v.service, v.partition, v.capability, v.id, v, v.row.request.data_key
            )
            for v in views
        }
        if not found:
            raise LookupError(
                f"no run {call_id!r} in namespace {self.topics.namespace}; "
                "an ended run is forgotten after the duplicate window"
            )
        if len(found) > 1:
            raise LookupError(f"{' and '.join(found)} both have a run {call_id!r}: name one")
        return next(iter(found.values()))

    def watch(self, place: Located) -> Generator[RunRow | JobRow | None, None, None]:
        """The call's row once it has ended, and until then None after every poll."""
        keys = {row_key(kind, place.capability, place.call_id).encode() for kind in ("run", "job")}
        while True:
            changelogs = self._changelogs(place.service)
            # From before the question, so that an end which the answer lacks is yet to be read.
            ends = self.cluster.ends(changelogs)
            with closing(Reader(self.cluster, ends, wanted=lambda r: r.key in keys)) as reader:
                with self.asking() as asking:
                    views = _by_id(asking, place.call_id, place.capability)
                    if any(view.is_masked for view in views):  # only the topics have its secrets
                        asking.up.discard(place.service)
                        views = _by_id(asking, place.call_id, place.capability)
                rows = [view.row for view in views]
                check_at = time.monotonic() + _TOPICS_CHECK_SECONDS
                while True:
                    yield next((row for row in rows if row.outcome), None)
                    values = (r.value for r in reader.poll() if r.value)
                    decoded = (decode_row(quote(place.call_id), value) for value in values)
                    rows = [row for row in decoded if isinstance(row, RunRow | JobRow)]
                    if not rows and time.monotonic() > check_at:
                        if self._changelogs(place.service) != changelogs:
                            break  # the service has been upgraded, or resized
                        check_at = time.monotonic() + _TOPICS_CHECK_SECONDS

    def _changelogs(self, service: str) -> set[Place]:
        names = self.topics.of(service, "state"), *self._histories([service])
        return set(from_beginning(self.cluster, *names))

    def event_reader(
        self,
        root: str,
        since: float | None,
        margin: float = CLOCK_MARGIN_SECONDS,
        *,
        lasting: bool = True,
    ) -> Reader:
        place = self._place_of_events(root)
        starts, key = {place: BEGINNING}, root.encode()
        if since is not None:
            starts = self.cluster.offsets_since([place], since - margin)
        return Reader(self.cluster, starts, lasting=lasting, wanted=lambda r: r.key == key)

    def _place_of_events(self, root: str) -> Place:
        topic = self.topics.events
        return Place(topic, partition_of(root, self.cluster.describe([topic])[topic].partitions))

    def events(self, root: str, since: float | None = None) -> list[Event]:
        events = []
        with closing(self.event_reader(root, since, lasting=False)) as reader:
            while not reader.caught_up:
                events += events_of(root, reader.poll())
        return events

    def events_of_run(self, view: RunView) -> list[Event]:
        """Of its whole tree. It reads only from about the run's start to its end."""
        if view.continued:
            return self._recent_events(view)
        events = self._events_while(view, _LATE_EVENT_SECONDS)
        if any(event.kind == "called" and event.call_id == view.id for event in events):
            return events
        return self._events_while(view, CLOCK_MARGIN_SECONDS)  # it was queued, or clocks differ

    def _recent_events(self, view: RunView) -> list[Event]:
        row, root = view.row, view.row.request.root_id
        place, key = self._place_of_events(root), root.encode()
        first = self.cluster.offsets_since([place], row.accepted_at - _LATE_EVENT_SECONDS)[place]
        end = self.cluster.ends([place])[place]
        if row.ended_at is not None:
            end = self.cluster.offsets_since([place], row.ended_at + _LATE_EVENT_SECONDS)[place]
        starts, events = {place: max(first, end - RECENT_EVENTS)}, []
        reader = Reader(self.cluster, starts, lasting=False, wanted=lambda r: r.key == key)
        with closing(reader):
            while not (reader.caught_up or reader.has_reached({place: end})):
                events += events_of(root, reader.poll())
        return events

    def _events_while(self, view: RunView, margin: float) -> list[Event]:
        row, events = view.row, []
        root, stop_at = row.request.root_id, (row.ended_at or math.inf) + margin
        with closing(self.event_reader(root, row.accepted_at, margin, lasting=False)) as reader:
            while not reader.caught_up:
                events += events_of(root, reader.poll())
                if reader.written_at > stop_at:
                    break
        return events

    def letters(self) -> list[Letter]:
        """Every dead letter that Kafka still has, oldest first."""
        starts = from_beginning(self.cluster, self.topics.dlq, self.topics.handled)
        return open_letters(self.topics, read_all(self.cluster, starts))

    def decode(self, letter: Letter) -> Any:
        """The JSON data of a letter that names a schema. Raises `BadValue` to say why not."""
        offers = self._registry().registrations.values()
        return LetterFormats(self.cluster.settings, offers).decode(letter)

    def plan(
        self,
        letters: list[Letter],
        action: Action,
        corrected: bytes | None,
        reason: str | None,
        action_id: str | None = None,
    ) -> list[Plan]:
        """What redriving or discarding each letter would write, as things stand now."""
        directory = self._registry()
        check_as_client(directory, self.cluster.clients.storage)
        topics = {letter.about.topic for letter in letters if letter.about.topic}
        servers = (directory.find(name or "") for name in {e.about.capability for e in letters})
        topics |= {self.topics.of(server.service, "requests") for server in servers if server}
        # One by one: a topic that this login may not see must refuse only its own letters.
        counts = {topic: partitions_of(self.cluster, topic) for topic in topics}
        planner = Planner(
            self.topics,
            directory,
            self.find(
                {call.run_id or call.call_id for each in letters if (call := each.about.call)}
            ),
            {topic: count for topic, count in counts.items() if isinstance(count, int) and count},
            time.time(),
            LetterFormats(self.cluster.settings, directory.registrations.values()).encode,
        )
        return [planner.plan(letter, action, corrected, reason, action_id) for letter in letters]

    def _queued(self, call_id: str) -> Iterator[Located]:
        starts: dict[Place, int] = {}
        owners = {}
        for service in self.services():
            topic = self.topics.of(service, "requests")
            places = from_beginning(self.cluster, topic)
            group = f"{self.topics.namespace}.{service}"
            starts |= places | self.cluster.committed(group, list(places))
            owners[topic] = service
        for record in read_all(self.cluster, starts, lambda r: r.key == call_id.encode()):
            if isinstance(request := message_in(record.value), Request):
                home = owners[record.topic], record.partition or 0
                yield Located(*home, request.capability, call_id, data_key=request.data_key)


def _schedule_key(name: str) -> bytes:
    return row_key("schedule", name).encode(errors="replace")


def _by_id(asking: Asking, call_id: str, capability: str | None) -> list[RunView]:
    try:
        return list(finding.by_id(asking, [call_id], capability))
    except ValidationError:  # no run can have such an id, or such a capability
        return []


def _by_key(asking: Asking, key: str, capability: str | None, to_steer: bool) -> list[RunView]:
    """Its latest run; or to steer, its open one."""
    with suppress(ValidationError):
        newest = partial(finding.newest, asking, key=key, capability=capability)
        still_open = list(newest(statuses=get_args(RunState))) if to_steer else []
        if len(still_open) > 1:
            names = ", ".join(view.id for view in still_open[::-1][:5])
            raise LookupError(f"key {key!r} has several open runs, oldest first: {names}")
        for view in still_open or newest(limit=1):
            return _by_id(asking, view.id, view.capability)
    return []


def events_of(root: str, records: list[Record]) -> list[Event]:
    key, events = root.encode(), []
    for record in records:
        if record.key == key:
            try:
                events.append(Event.model_validate_json(record.value or b""))
            except ValueError:
                continue  # a later release's, or not ours
    return [event for event in events if event.kind not in SIDE_KINDS]
