"""Does a node's I/O on the in-memory log. It has no timing of its own."""

from collections.abc import Callable, Collection
from typing import Any

from callmesh.core.node.announce import registrations, rivalries
from callmesh.core.node.node import Node, Transaction
from callmesh.core.node.undelivered import substitute_for
from callmesh.core.state.batch import MAX_BATCH_BYTES
from callmesh.core.state.checkpoint import LogFacts
from callmesh.core.state.directory import Directory
from callmesh.core.state.effects import Effects, Transfer
from callmesh.core.state.observations import Notice, Stayed
from callmesh.core.state.table import Part, Table
from callmesh.core.state.world import Layout
from callmesh.protocol.names import Changelog
from callmesh.protocol.records import Place, Record
from callmesh.runtime.logs import warn
from callmesh.service import Service
from callmesh.testing.log import MemoryLog, end_of
from callmesh.testing.store import MemoryStore

_STAND_IN = "stand-in-"
_POLL_RECORDS = 500


class MemoryHost:
    def __init__(
        self,
        service: Service,
        log: MemoryLog,
        name: str,
        max_batch_bytes: int = MAX_BATCH_BYTES,
        store: MemoryStore | None = None,
        has_history: bool = True,
        stopwatch: Callable[[], float] = lambda: 0.0,
        **options: Any,
    ) -> None:
        self.service = service
        self.log = log
        self.store = store or MemoryStore()
        self.table = Table(self.store, has_history=has_history)
        self.directory = Directory(service.name)
        namespace = log.topics.namespace
        self.inputs = [w.input._resolve(namespace) for w in service._newest_workflows() if w.input]
        self._layout = layout = Layout(
            topics=log.topics,
            partitions=log.partitions_of(service.name),
            first_partitions=log.partitions if service.name in log.resized else None,
            event_partitions=log.partitions,
            worker_id=name,
            input_topic_ids={topic: topic for topic in self.inputs},
            has_store=log.blobs is not None,
            **options,
        )
        self.node = Node(service, layout, self.table, self.directory, max_batch_bytes, stopwatch)
        self.core = self.node.core
        self.fetched: dict[Place, int] = {}
        self.clock_skew = 0.0
        self.unread: dict[Part, int] = {}  # the offset from which each changelog is yet to be read
        self._registry_position = 0

    @property
    def now(self) -> float:
        return self.log.now + self.clock_skew

    def register(self) -> None:
        log = self.log
        entries = registrations(
            self.service,
            log.topics.namespace,
            self._layout.partitions,
            log.now,
            self._layout.first_partitions,
            has_history=self.table.has_history,
        )
        if not self.service.name.startswith(_STAND_IN):  # taking over is what those are for
            self.follow_registry()
            offers = self.directory.registrations.values()
            real = [offer for offer in offers if not offer.service.startswith(_STAND_IN)]
            for text in rivalries(entries, real, silent=()):
                warn(Notice(text))
        log.append(Record(log.topics.registry, 0, e.key.encode(), e.encode()) for e in entries)

    def follow_registry(self) -> bool:
        records = self.log.partition(self.log.topics.registry, 0)[self._registry_position :]
        self._registry_position += len(records)
        if sum(map(self.directory.apply, records)):
            self.node.on_directory_change()
        return bool(records)

    def assign(self, partitions: Collection[int]) -> None:
        """Restores and claims the partitions."""
        self.begin_reading(partitions)
        for part in list(self.unread):
            self.read(part)
        self.claim()

    def begin_reading(self, partitions: Collection[int]) -> list[str]:
        """Returns why any stored copy was not believed."""
        changelogs: list[Changelog] = ["state", "history"] if self.table.has_history else ["state"]
        logs = {(c, number): self._facts((c, number)) for c in changelogs for number in partitions}
        self.unread, doubts = self.node.begin_reading(logs, self.now)
        return doubts

    def read(self, part: Part, most: int | None = None) -> None:
        log = self._changelog(part)
        unread = [record for record in log if record.offset >= self.unread[part]]
        records = unread[:most]
        self.unread[part] = end_of(log if records == unread else records)
        self.node.read(part, records, self.unread[part])
        if not self.node.is_reading(part):
            del self.unread[part]
        if not self.node.serving:
            self.cut_and_commit()

    def claim(self) -> None:
        log, name = self.log, self.service.name
        self.follow_registry()
        topics = [log.topics.of(name, lane) for lane in ("replies", "control", "requests")]
        self.fetched = {
            Place(topic, number): log.committed.get((name, topic, number), 0)
            for topic in topics + self.inputs
            for number in self.table.partitions
        }
        self.node.claim(self.fetched, {p: log.ahead_of(name, p) for p in self.fetched}, self.now)

    def rows(self, number: int) -> dict[str, bytes]:
        partition = self.table.partitions[number]
        return dict(partition.items("history")) | dict(partition.items("state"))

    def _changelog(self, part: Part) -> list[Record]:
        return self.log.partition(self.log.topics.of(self.service.name, part[0]), part[1])

    def _facts(self, part: Part) -> LogFacts:
        topic, end = self.log.topics.of(self.service.name, part[0]), end_of(self._changelog(part))
        floor = self.log.floors.get((self.service.name, part[1]), 0) if part[0] == "state" else 0
        return LogFacts(
            f"{self.log.cluster_id}/{topic}", floor, end, self.log.deletions_kept_seconds
        )

    def poll(self, place: Place, most: int = _POLL_RECORDS) -> list[Record]:
        """Hands the node what it would accept now of one partition."""
        log, start, records = self.log.partition(*place), self.fetched[place], []
        if self.node.wants_records and not self.node.is_paused(place.topic):
            records = log[start : start + most]
        for record in records:
            self.node.on_record(record)
        self.fetched[place] += len(records)
        if self.fetched[place] >= len(log):
            self.node.on_read_to_end([place])
        return records

    def poll_all(self) -> bool:
        return sum(len(self.poll(place)) for place in self.fetched) > 0

    def take_effects(self) -> Effects:
        effects = self.node.take_effects()
        self.send_at_once(effects)
        self.transfer(effects.transfers)
        self.log.note_stayed(o.request for o in effects.observations if isinstance(o, Stayed))
        return effects

    def send_at_once(self, effects: Effects) -> None:
        self._send([*effects.eager_events, *effects.announcements, *effects.eager])

    def transfer(self, transfers: list[Transfer]) -> None:
        if blobs := self.log.blobs:
            for each in transfers:
                self.node.on_transferred(each.number, blobs.carry_out(each))

    def _send(self, records: list[Record]) -> None:
        for record in records:
            if record.topic in self.log.missing_topics:
                why = f"topic {record.topic} does not exist"
                writer, number = (self.service.name, self._layout), len(self.log.in_order)
                self.log.append(substitute_for(record, why, *writer, self.now, number).records)
            else:
                self.log.append([record])

    def commit(self, transaction: Transaction) -> dict[Part, int]:
        """Returns the offsets just past its rows."""
        name = self.service.name
        self._send(self.records_of(transaction))
        for place, offset in transaction.offsets.items():
            self.log.committed[name, *place] = offset
            self.log.ahead[name, *place] = offset, transaction.ahead.get(place, "")
            if place.topic == self.log.topics.of(name, "replies"):
                self.log.floors[name, place.partition] = transaction.floors[place.partition]
        self._send(transaction.outside_replies)
        parts = {(changelog, number) for changelog, number, _ in transaction.rows}
        return {part: end_of(self._changelog(part)) for part in parts}

    def records_of(self, transaction: Transaction) -> list[Record]:
        return (
            transaction.events
            + transaction.records
            + [
                Record(
                    self.log.topics.of(self.service.name, changelog), number, key.encode(), value
                )
                for (changelog, number, key), value in transaction.rows.items()
            ]
        )

    def cut_and_commit(self) -> None:
        transaction = self.node.cut(self.now)
        self.node.on_committed(transaction, self.commit(transaction))

    def crash(self) -> None:
        """Loses all memory. The node is of no further use."""
        for number in self.table.partitions:
            self.core.drop(number)
