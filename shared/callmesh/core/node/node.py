"""The order in which a worker takes its inputs, and when it commits.

A host does only I/O. It hands over what it has polled, lets the node take steps, carries out the
effects, and writes each transaction whole. If a write fails, memory is ahead of Kafka, and the host
must throw the node away. The Kafka host, the test kit and the simulator all drive this one class,
so what the simulator proves holds for the order that real workers use.

Old work goes before new: otherwise a backlog would open runs faster than they can end. And every
transaction carries an offset, because the broker checks the group's generation only for offsets.
Without one, a worker that has lost its partitions could still commit what a timer caused.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from callmesh.core.node.core import Core
from callmesh.core.node.record_queue import RecordQueue
from callmesh.core.state.batch import MAX_BATCH_BYTES, BatchSize
from callmesh.core.state.directory import Directory
from callmesh.core.state.effects import Effects
from callmesh.core.state.observations import Observation, WaitedInKafka
from callmesh.core.state.table import Changes, PartitionedRows
from callmesh.core.state.world import Layout
from callmesh.protocol.messages import Outcome
from callmesh.protocol.records import Place, Record, TopicChanged
from callmesh.service import Service

# No caller waits on job rows or events, so their commit is delayed to batch them.
LAZY_COMMIT_SECONDS = 0.2
# After a takeover, timers wait for the replies that came meanwhile, but not for ever.
CATCH_UP_SECONDS = 5.0


@dataclass(slots=True)
class Transaction:
    number: int = 0
    records: list[Record] = field(default_factory=list)
    rows: Changes = field(default_factory=dict)
    offsets: dict[Place, int] = field(default_factory=dict)
    # Both wait for the commit: the replies to be sent, and the observations to be reported.
    outside_replies: list[Record] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)


class Node:
    def __init__(
        self,
        service: Service,
        layout: Layout,
        rows: PartitionedRows,
        directory: Directory,
        max_batch_bytes: int = MAX_BATCH_BYTES,
    ) -> None:
        self.core = Core(service, layout, rows, directory, BatchSize(rows, max_batch_bytes))
        self.serving = False
        self.positions: dict[Place, int] = {}  # of the next record to handle
        self._rows = rows
        self._layout = layout
        self._replies_topic = layout.topics.of(service.name, "replies")
        # Inputs wait here while the batch is full.
        self._open_work = RecordQueue()  # replies and control: never paused
        self._new_work = RecordQueue()  # requests and input: paused while crowded
        self._finished: deque[tuple[str, Sequence[Outcome]]] = deque()
        self._committed: int | None = None
        self._directory_changed = False
        self._catching_up: set[Place] = set()
        self._catch_up_until = 0.0
        self._next = Transaction()
        self._is_awaited = self._was_full = False

    # Inputs.

    def on_record(self, record: Record) -> None:
        (self._new_work if self.core.is_new_work(record.topic) else self._open_work).put(record)

    def on_read_to_end(self, places: Iterable[Place]) -> None:
        self._catching_up.difference_update(places)

    def on_finished(self, execution: str, outcomes: Sequence[Outcome]) -> None:
        self._finished.append((execution, outcomes))

    def on_directory_change(self) -> None:
        self._directory_changed = True

    def on_committed(self, transaction: Transaction) -> None:
        self._committed = transaction.number

    @property
    def wants_records(self) -> bool:
        """If not, the host must stop polling altogether."""
        return not self._open_work.crowded

    def is_paused(self, topic: str) -> bool:
        return self._new_work.crowded and self.core.is_new_work(topic)

    # Ownership.

    def claim(
        self, restored: Mapping[int, dict[str, bytes]], offsets: Mapping[Place, int], now: float
    ) -> None:
        """Commit this, and then call `serve`. A partition that is not restored keeps its memory."""
        for number, rows in restored.items():
            self.drop(number)
            self._rows.partitions[number] = rows
            self.core.adopt(number, rows, now)
        self.core.claim(now)
        self.positions = dict(offsets)
        # All of them, so that a topic read from its latest record has a place to come back to.
        self._next.offsets = dict(offsets)

    def serve(self, now: float) -> None:
        self._catching_up = {p for p in self.positions if not self.core.is_new_work(p.topic)}
        self._catch_up_until = now + CATCH_UP_SECONDS
        self.serving = True

    def stop_serving(self) -> None:
        """What was polled is forgotten. Memory and handlers stay, in case the partitions return."""
        self.serving = False
        self._open_work, self._new_work = RecordQueue(), RecordQueue()

    def drop(self, number: int) -> None:
        self.core.drop(number)
        self._rows.partitions.pop(number, None)

    # Steps.

    def take_turn(self, now: float, most_steps: int) -> bool:
        """Takes steps, and starts agents. True if it stopped only because of `most_steps`."""
        if not self.serving:
            return False
        if self._was_full:  # or agents would never start while inputs fill every batch
            self.core.dispatch(now)
        has_more = all(self.step(now) for _ in range(most_steps))
        self.core.dispatch(now)
        self._was_full = self.core.is_batch_full
        return has_more

    def step(self, now: float) -> bool:
        """Gives the core one input. False if none waits, or the batch is full."""
        core = self.core
        if core.is_batch_full:
            return False
        if self._committed is not None:
            number, self._committed = self._committed, None
            core.on_committed(number, now)
        elif core.has_backlog:
            core.fire_timer(now)
        elif self._directory_changed:
            self._directory_changed = False
            core.on_directory_change(now)
        elif self._finished:
            core.on_finished(*self._finished.popleft(), now)
        elif self._open_work:
            self._handle(self._open_work.take(), now)
        elif not self._is_catching_up(now) and core.fire_timer(now):
            pass
        else:
            return self._take_new_work(now)
        return True

    def next_due(self) -> float | None:
        """When a step will be possible without any further input."""
        due = self.core.next_due()
        if due is None or self.core.has_backlog or not self._catching_up:
            return due
        return max(due, self._catch_up_until)

    def _take_new_work(self, now: float) -> bool:
        if not self._new_work or self.core.is_full:
            return False
        record = self._new_work.take()
        if record.timestamp:
            self._next.observations.append(WaitedInKafka(now - record.timestamp))
        self._handle(record, now)
        return True

    def _handle(self, record: Record, now: float) -> None:
        place = record.place
        if record.offset < self.positions[place]:
            raise TopicChanged(f"{record.topic} went back to offset {record.offset}")
        self.core.on_record(record, now)
        self._next.offsets[place] = self.positions[place] = record.offset + 1

    def _is_catching_up(self, now: float) -> bool:
        return bool(self._catching_up) and now < self._catch_up_until

    # Outputs.

    def take_effects(self) -> Effects:
        """The host carries out what happens at once. The rest has joined the next transaction."""
        effects = self.core.take_effects()
        self.send_in_transaction(effects.records)
        self._next.outside_replies += effects.outside_replies
        self._next.observations += effects.observations
        self._is_awaited |= effects.commit_soon or bool(effects.outside_replies)
        return effects

    def send_in_transaction(self, records: Sequence[Record]) -> None:
        self._next.records += records
        events = self._layout.topics.events
        self._is_awaited = self._is_awaited or any(record.topic != events for record in records)

    @property
    def commit_within(self) -> float | None:
        """In how many seconds to cut the next transaction. None while it would be empty."""
        if self._is_awaited or self.core.is_batch_full:
            return 0.0
        has_content = self._next.records or self._next.offsets or self._rows.changes
        return LAZY_COMMIT_SECONDS if has_content else None

    def cut(self) -> Transaction:
        """Take the effects first. With no offsets, the transaction has nothing to write."""
        transaction, self._next, self._is_awaited = self._next, Transaction(), False
        transaction.rows = self._rows.take_changes()
        self._add_fence(transaction)
        transaction.number = self.core.end_batch()
        return transaction

    def _add_fence(self, transaction: Transaction) -> None:
        offsets, touched = transaction.offsets, {partition for partition, _ in transaction.rows}
        # An input's offset will not do, because it is left out if its topic has been deleted.
        has_fence = touched or any(p.topic not in self._layout.input_topic_ids for p in offsets)
        if not has_fence and (offsets or transaction.records or transaction.outside_replies):
            touched = set(self._rows.partitions)
        for number in touched:
            place = Place(self._replies_topic, number)
            offsets[place] = self.positions[place]
