"""One worker on the in-memory log. It keeps the Kafka host's rules, and has no timing."""

from collections.abc import Collection
from dataclasses import dataclass, field

from callmesh.core.node.announce import registrations, rivalries
from callmesh.core.node.core import Core
from callmesh.core.node.undelivered import substitute_for
from callmesh.core.state.batch import MAX_BATCH_BYTES, BatchSize
from callmesh.core.state.directory import Directory
from callmesh.core.state.effects import Effects
from callmesh.core.state.observations import Notice
from callmesh.core.state.table import PartitionedRows, apply_change
from callmesh.core.state.world import Layout
from callmesh.protocol.records import Record
from callmesh.runtime.logs import warn
from callmesh.service import Service
from callmesh.testing.log import MemoryLog, end_of

_STAND_IN = "stand-in-"


@dataclass
class Transaction:
    batch: int
    records: list[Record]
    offsets: dict[tuple[str, int], int]
    afterwards: list[Record] = field(default_factory=list)


class Node:
    def __init__(
        self,
        service: Service,
        log: MemoryLog,
        name: str,
        max_batch_bytes: int = MAX_BATCH_BYTES,
        **options: int | float,
    ) -> None:
        self.service = service
        self.log = log
        self.table = PartitionedRows()
        self.directory = Directory()
        namespace = log.topics.namespace
        self.inputs = [w.input._resolve(namespace) for w in service._newest_workflows() if w.input]
        self._layout = layout = Layout(
            topics=log.topics,
            partitions=log.partitions,
            event_partitions=log.partitions,
            worker_id=name,
            input_topic_ids={topic: topic for topic in self.inputs},
            **options,  # type: ignore[arg-type]
        )
        size = BatchSize(self.table, max_batch_bytes)
        self.core = Core(service, layout, self.table, self.directory, size)
        self.positions: dict[tuple[str, int], int] = {}
        self.clock_skew = 0.0
        self._state_topic = log.topics.of(service.name, "state")
        self._written_up_to: dict[int, int] = {}
        self._registry_position = 0
        self._records: list[Record] = []
        self._afterwards: list[Record] = []

    @property
    def now(self) -> float:
        return self.log.now + self.clock_skew

    def register(self) -> None:
        log = self.log
        entries = registrations(self.service, log.topics.namespace, log.partitions, log.now)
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
            self.core.on_directory_change(self.now)
        return bool(records)

    def assign(self, partitions: Collection[int]) -> list[int]:
        """Restores the partitions. Returns those kept instead, as nobody else wrote to them."""
        log, name = self.log, self.service.name
        keep = [
            number
            for number in self.table.partitions
            if number in partitions and self._written_up_to.get(number) == self._end_of(number)
        ]
        for number in [number for number in self.table.partitions if number not in keep]:
            self.core.drop(number)
            del self.table.partitions[number]
        self.follow_registry()
        topics = [log.topics.of(name, lane) for lane in ("replies", "control", "requests")]
        self.positions = {
            (topic, number): log.committed.get((name, topic, number), 0)
            for topic in topics + self.inputs
            for number in partitions
        }
        for number in partitions:
            if number not in keep:
                rows = self.table.partitions[number] = {}
                for record in log.partition(self._state_topic, number):
                    apply_change(rows, record.key, record.value)
                self.core.adopt(number, rows, self.now)
        self.core.claim(self.now)
        return keep

    def _end_of(self, partition: int) -> int:
        return end_of(self.log.partition(self._state_topic, partition))

    def readable(self) -> list[tuple[str, int]]:
        """The partitions with a record that this worker would take now."""
        if self.core.is_batch_full or self.core.has_backlog:
            return []
        full = self.core.is_full
        return [
            source
            for source, position in self.positions.items()
            if position < len(self.log.partition(*source))
            and not (full and self.core.is_new_work(source[0]))
        ]

    def consume(self, source: tuple[str, int]) -> Record:
        record = self.log.partition(*source)[self.positions[source]]
        self.positions[source] += 1
        self.core.on_record(record, self.now)
        return record

    def flush(self) -> Effects:
        self.core.dispatch(self.now)
        return self.take_effects()

    def take_effects(self) -> Effects:
        """Sends what goes at once, and keeps the rest for the next transaction."""
        effects = self.core.take_effects()
        self.send_at_once(effects)
        self._records += effects.records
        self._afterwards += effects.outside_replies
        return effects

    def send_at_once(self, effects: Effects) -> None:
        self._send([*effects.eager_events, *effects.eager_replies])

    def _send(self, records: list[Record]) -> None:
        for record in records:
            if record.topic in self.log.missing_topics:
                why = f"topic {record.topic} does not exist"
                writer, number = (self.service.name, self._layout), len(self.log.in_order)
                record, _ = substitute_for(record, why, *writer, self.now, number)
            self.log.append([record])

    def cut(self) -> Transaction:
        rows = [
            Record(self._state_topic, partition, key.encode(), value)
            for (partition, key), value in self.table.take_changes().items()
        ]
        cut = Transaction(
            self.core.end_batch(), self._records + rows, dict(self.positions), self._afterwards
        )
        self._records, self._afterwards = [], []
        return cut

    def commit(self, transaction: Transaction) -> None:
        self._send(transaction.records)
        for (topic, partition), offset in transaction.offsets.items():
            self.log.committed[self.service.name, topic, partition] = offset
        self._written_up_to = {number: self._end_of(number) for number in self.table.partitions}
        self._send(transaction.afterwards)

    def crash(self) -> None:
        """Loses all memory. The node is of no further use."""
        for number in self.table.partitions:
            self.core.drop(number)
