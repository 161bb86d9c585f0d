"""Does a node's I/O on the in-memory log. It has no timing of its own."""

from collections.abc import Collection

from callmesh.core.node.announce import registrations, rivalries
from callmesh.core.node.node import Node, Transaction
from callmesh.core.node.undelivered import substitute_for
from callmesh.core.state.batch import MAX_BATCH_BYTES
from callmesh.core.state.directory import Directory
from callmesh.core.state.effects import Effects
from callmesh.core.state.observations import Notice
from callmesh.core.state.table import PartitionedRows, apply_change
from callmesh.core.state.world import Layout
from callmesh.protocol.records import Place, Record
from callmesh.runtime.logs import warn
from callmesh.service import Service
from callmesh.testing.log import MemoryLog, end_of

_STAND_IN = "stand-in-"
_POLL_RECORDS = 500


class MemoryHost:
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
        self.node = Node(service, layout, self.table, self.directory, max_batch_bytes)
        self.core = self.node.core
        self.fetched: dict[Place, int] = {}
        self.clock_skew = 0.0
        self._state_topic = log.topics.of(service.name, "state")
        self._written_up_to: dict[int, int] = {}
        self._registry_position = 0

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
            self.node.on_directory_change()
        return bool(records)

    def assign(self, partitions: Collection[int]) -> list[int]:
        """Restores and claims the partitions. Returns those whose memory could be kept."""
        log, name = self.log, self.service.name
        keep = [
            number
            for number in self.table.partitions
            if number in partitions and self._written_up_to.get(number) == self._end_of(number)
        ]
        for number in [number for number in self.table.partitions if number not in keep]:
            self.node.drop(number)
        self.follow_registry()
        topics = [log.topics.of(name, lane) for lane in ("replies", "control", "requests")]
        self.fetched = {
            Place(topic, number): log.committed.get((name, topic, number), 0)
            for topic in topics + self.inputs
            for number in partitions
        }
        restored: dict[int, dict[str, bytes]] = {n: {} for n in partitions if n not in keep}
        for number, rows in restored.items():
            for record in log.partition(self._state_topic, number):
                apply_change(rows, record.key, record.value)
        self.node.claim(restored, self.fetched, self.now)
        return keep

    def _end_of(self, partition: int) -> int:
        return end_of(self.log.partition(self._state_topic, partition))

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

    def commit(self, transaction: Transaction) -> None:
        self._send(self.records_of(transaction))
        for place, offset in transaction.offsets.items():
            self.log.committed[self.service.name, *place] = offset
        self._written_up_to = {number: self._end_of(number) for number in self.table.partitions}
        self._send(transaction.outside_replies)

    def records_of(self, transaction: Transaction) -> list[Record]:
        return transaction.records + [
            Record(self._state_topic, partition, key.encode(), value)
            for (partition, key), value in transaction.rows.items()
        ]

    def cut_and_commit(self) -> Transaction:
        transaction = self.node.cut()
        self.commit(transaction)
        self.node.on_committed(transaction)
        return transaction

    def crash(self) -> None:
        """Loses all memory. The node is of no further use."""
        for number in self.table.partitions:
            self.core.drop(number)
