"""The order in which a worker takes its inputs, and when it commits.

A host does only I/O. It hands over what it has polled, lets the node take steps, carries out the
effects, and writes each transaction whole. If a write fails, memory is ahead of Kafka, and the host
must call `recover`. The Kafka host, the test kit and the simulator all drive this one class,
so what the simulator proves holds for the order that real workers use.

Old work goes before new: otherwise a backlog would open runs faster than they can end. What is on
disk takes turns with new work, so that neither can starve the other. And every
transaction carries an offset, because the broker checks the group's generation only for offsets.
Without one, a worker that has lost its partitions could still commit what a timer caused.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from callmesh.core.node.core import Core
from callmesh.core.node.pacing import Pacing
from callmesh.core.node.record_queue import RecordQueue
from callmesh.core.node.waves import Waves
from callmesh.core.state.batch import MAX_BATCH_BYTES, BatchSize
from callmesh.core.state.checkpoint import LogFacts
from callmesh.core.state.directory import Directory
from callmesh.core.state.effects import Effects
from callmesh.core.state.observations import Observation, WaitedInKafka
from callmesh.core.state.position import Position
from callmesh.core.state.table import Changes, Part, StoreBatch, Table
from callmesh.core.state.timers import CATCH_UP_SECONDS
from callmesh.core.state.transfers import Transferred
from callmesh.core.state.world import Layout
from callmesh.protocol.limits import MAX_RELAYED_EVENTS
from callmesh.protocol.messages import AgentEvent, Outcome
from callmesh.protocol.records import Place, Record, TopicChanged
from callmesh.protocol.rows import JobRow
from callmesh.protocol.steps import StepRow
from callmesh.service import Service

# A partition that moved away comes back within a deploy, if at all.
_UNOWNED_KEPT_SECONDS = 3600.0

T = TypeVar("T")


@dataclass(slots=True)
class Transaction:
    number: int = 0
    size: int = 0  # in bytes, with the replies that go beside it
    records: list[Record] = field(default_factory=list)
    events: list[Record] = field(default_factory=list)
    rows: Changes = field(default_factory=dict)
    offsets: dict[Place, int] = field(default_factory=dict)
    ahead: dict[Place, str] = field(default_factory=dict)  # see `state/position.py`
    floors: dict[int, int] = field(default_factory=dict)  # by partition: see `state/sweep.py`
    for_store: StoreBatch = field(default_factory=StoreBatch)
    # Both wait for the commit: the replies to be sent, and the observations to be reported.
    outside_replies: list[Record] = field(default_factory=list)
    observations: list[Observation] = field(default_factory=list)
    partitions: set[int] = field(default_factory=set)  # that it has rows of


class Node:
    def __init__(
        self,
        service: Service,
        layout: Layout,
        table: Table,
        directory: Directory,
        max_batch_bytes: int = MAX_BATCH_BYTES,
        stopwatch: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.batch_size = BatchSize(table, max_batch_bytes)
        self.core = Core(service, layout, table, directory, self.batch_size, stopwatch)
        self.positions: dict[Place, Position] = {}
        self.table = table
        self._layout = layout
        self._replies_topic = layout.topics.of(service.name, "replies")
        # Inputs wait here while the batch is full.
        self._open_work = RecordQueue()  # replies and control: never paused
        self._new_work = self.core.new_work  # requests and input: each is paused while crowded
        self._requests_topic = layout.topics.of(service.name, "requests")
        self._inputs = deque(layout.input_topic_ids)
        self._turns = deque([self._admit, self._do_chore, self._take_request, self._take_input])
        self._waves = Waves()
        self._finished = self._waves.ready
        self._relayed: deque[tuple[JobRow, list[AgentEvent]]] = deque()
        self._steps: deque[tuple[str, list[StepRow]]] = deque()
        self._transferred: deque[tuple[int, Transferred]] = deque()
        self._committed: tuple[int, set[int]] | None = None  # and the partitions written
        self._directory_changed = False
        self._history_read: deque[int] = deque()
        self._catching_up: set[Place] = set()
        self._catch_up_until = 0.0
        self._fetched: dict[Place, int] = {}
        self._next = Transaction()
        self._is_awaited = self._was_full = False
        self._pacing = Pacing()

    @property
    def serving(self) -> bool:
        return self.core.is_serving

    # Inputs.

    def on_record(self, record: Record) -> None:
        if not self.serving:  # its poll was under way when a commit failed, and will be made again
            return
        self._fetched[record.place] = record.offset + 1
        if self.core.is_new_work(record.topic):
            self._new_work.put(record, self.positions[record.place])
        else:
            self._open_work.put(record)

    def on_read_to_end(self, places: Iterable[Place]) -> None:
        for place in places:
            self._catching_up.discard(place)
            if self.serving and place in self._fetched:
                self.core.on_read_to_end(place, self._fetched[place])

    def on_finished(self, execution: str, outcomes: Sequence[Outcome]) -> None:
        self._waves.add((execution, outcomes))

    def on_steps(self, execution: str, steps: list[StepRow]) -> None:
        """Its handler hears in `Effects.kept` when they are committed."""
        self._steps.append((execution, steps))

    def on_relayed(self, row: JobRow, events: list[AgentEvent], are_last: bool, now: float) -> None:
        """Call it before `on_finished`."""
        if self._relayed or len(events) > MAX_RELAYED_EVENTS or self.core.is_batch_full:
            for start in range(0, len(events), MAX_RELAYED_EVENTS):
                self._relayed.append((row, events[start : start + MAX_RELAYED_EVENTS]))
        elif events:
            self.core.on_relayed(row, events, are_last, now)

    def on_transferred(self, number: int, result: Transferred) -> None:
        self._transferred.append((number, result))

    def on_directory_change(self) -> None:
        self._directory_changed = True

    def on_committed(self, transaction: Transaction, written_up_to: Mapping[Part, int]) -> None:
        """`written_up_to` has the offsets just past its rows. Raises if the store fails."""
        earlier = self._committed[1] if self._committed else set()
        self._committed = transaction.number, earlier | transaction.partitions
        self.core.note_committed(transaction.number)
        self.table.flush(transaction.for_store, written_up_to)

    @property
    def wants_records(self) -> bool:
        """If not, the host must stop polling altogether."""
        return not self._open_work.crowded

    def takes_turns(self, topic: str) -> bool:
        return topic in self._new_work.topics and self._new_work.topics[topic].has_groups

    def is_paused(self, topic: str) -> bool:
        return topic in self._new_work.topics and self._new_work.topics[topic].crowded

    # Ownership.

    def begin_reading(
        self, logs: Mapping[Part, LogFacts], now: float
    ) -> tuple[dict[Part, int], list[str]]:
        """Starts a takeover of those partitions, between transactions.

        Returns the offset from which to `read` each, and why any stored copy was not believed.
        """
        numbers = {number for _, number in logs}
        for number in self.table.partitions.keys() - numbers:
            self.drop(number)
        starts, doubts = {}, []
        for (changelog, number), log in logs.items():
            partition = self.table.open(number)
            if doubt := partition.begin_reading(changelog, log, now):
                doubts.append(
                    f"the stored {changelog} of partition {number} is read again: {doubt}"
                )
                self.core.drop(number)
            starts[changelog, number] = partition.position(changelog)
        self.table.forget_unowned(now - _UNOWNED_KEPT_SECONDS)
        return starts, doubts

    def read(self, part: Part, records: Sequence[Record], reached: int) -> None:
        """Cut a transaction after it. All of `state` must be read before the claim."""
        changelog, number = part
        partition = self.table.partitions[number]
        # Every owner writes before it serves, so silence means that our memory is still the truth.
        if changelog == "state" and records:
            self.core.drop(number)
        partition.read(changelog, records, reached)
        self._is_awaited = True
        if changelog == "history" and not partition.is_reading(changelog):
            self._history_read.append(number)

    def is_reading(self, part: Part) -> bool:
        return self.table.partitions[part[1]].is_reading(part[0])

    def claim(self, offsets: Mapping[Place, int], ahead: Mapping[Place, str], now: float) -> None:
        """Commit this, and then call `serve`."""
        for number in self.table.partitions:
            self.core.adopt(number, now)
        self.core.claim(now)
        self.positions = {p: Position(offset, ahead.get(p, "")) for p, offset in offsets.items()}
        self._fetched = dict(offsets)
        # All of them, so that a topic read from its latest record has a place to come back to.
        self._next.offsets = dict(offsets)

    def serve(self, now: float) -> None:
        self._catching_up = {p for p in self.positions if not self.core.is_new_work(p.topic)}
        self._catch_up_until = now + CATCH_UP_SECONDS
        self.core.serve(now)

    def stop_serving(self) -> None:
        """What was polled is forgotten. Memory and handlers stay, in case the partitions return."""
        self.core.stop_serving()
        self._open_work = RecordQueue()

    def recover(self, cause: str, now: float) -> None:
        """After an eviction, or a commit that failed. Fence that commit, and then take over."""
        self.stop_serving()
        self.core.recover(cause, now)
        self.positions, self._next, self._is_awaited = {}, Transaction(), False
        self._committed = None
        self._history_read.clear()

    def drop(self, number: int) -> None:
        self.core.drop(number)
        self.table.partitions.pop(number, None)

    # Steps.

    def take_turn(self, now: float, most_steps: int) -> bool:
        """Takes steps, and starts agents. True if it stopped only to let the host do its I/O."""
        core = self.core
        core.begin_turn(now)
        has_more = False
        if self.serving:
            if self._was_full:  # or agents would never start while inputs fill every batch
                core.dispatch(now)
            has_more = self._take_steps(now, most_steps)
        self._tend_handlers(now)
        if self.serving:
            core.dispatch(now)
            self._was_full = core.is_batch_full
        made = core.has_made_early_local_calls()
        return self._waves.end_turn(now, made_early_calls=made, has_more=has_more)

    @property
    def is_mid_wave(self) -> bool:
        """If so, the commit should wait for a later turn: see `waves.py`."""
        return self._waves.is_mid_wave

    def _take_steps(self, now: float, most_steps: int) -> bool:
        cpu, only_old = self.core.cpu, self.is_mid_wave and bool(self._finished)
        for _ in range(most_steps):
            if not self.step(now, only_old=only_old) or cpu.must_yield:
                return only_old or cpu.must_yield
        return True

    def _tend_handlers(self, now: float) -> None:
        """Leases must be renewed during a rebalance too, and while a commit is slow."""
        due = self.core.next_due_for_handlers()
        if not self.serving or (due is not None and due <= now):
            self._waves.end_lull()
            # First, so that a handler which ended in time beats its timeout.
            while self._relayed or self._steps or self._finished:
                self._take_from_handlers(now)
            while self.core.fire_handler_timer(now):
                pass

    def step(self, now: float, *, only_old: bool = False) -> bool:
        """Gives the core one input. False if none waits, or the batch is full."""
        core = self.core
        if core.is_batch_full:
            return False
        if self._committed is not None:
            (number, written), self._committed = self._committed, None
            self._pacing.on_committed(now)
            core.on_committed(number, written, now)
        elif core.has_backlog:
            core.fire_timer(now)
        elif self._history_read:
            core.on_history_read(self._history_read.popleft(), now)
        elif self._directory_changed:
            self._directory_changed = False
            core.on_directory_change(now)
        elif self._relayed or self._steps or self._finished:
            self._take_from_handlers(now)
        elif self._transferred:
            core.on_transferred(*self._transferred.popleft(), now)
        elif self._open_work:
            self._take_open_work(self._open_work.take(), now)
        # In a lull, a timer that is newer than it must not overtake an outcome that is held.
        elif not (core.has_timer_due(self._waves.lull_began_at or now) and self._fire_timer(now)):
            return not only_old and self._take_other_work(now)
        return True

    def _take_from_handlers(self, now: float) -> None:
        """A handler's events and steps go ahead of its outcome."""
        if self._relayed:
            self.core.on_relayed(*self._relayed.popleft(), False, now)
        elif self._steps:
            self.core.on_steps(*self._steps.popleft(), now)
        else:
            self.core.on_finished(*self._finished.popleft(), now)

    def _fire_timer(self, now: float) -> bool:
        core = self.core
        return core.fire_handler_timer(now) or (
            not self._is_catching_up(now) and core.fire_timer(now)
        )

    def _take_other_work(self, now: float) -> bool:
        if self._inputs or self.core.has_work_on_disk(now):
            return _take_turns(self._turns, lambda take: take(now))
        return self._take_new_work(self._requests_topic, now)

    def next_due(self) -> float | None:
        """When a step will be possible without any further input."""
        can_step = self.serving and not self.core.is_batch_full
        due = self.core.next_due() if can_step else None
        if due is not None and self._catching_up and not self.core.has_backlog:
            due = max(due, self._catch_up_until)
        dues = due, self.core.next_due_for_handlers()
        return min((each for each in dues if each is not None), default=None)

    def _admit(self, now: float) -> bool:
        return self.core.admit_one(now)

    def _do_chore(self, now: float) -> bool:
        return not self._is_catching_up(now) and self.core.do_chore(now)

    def _take_request(self, now: float) -> bool:
        taken = self.core.take_deferred_request(now)
        return taken or self._take_new_work(self._requests_topic, now)

    def _take_input(self, now: float) -> bool:
        """All inputs share one turn, as each record becomes a request that needs a turn too."""
        return _take_turns(self._inputs, lambda topic: self._take_new_work(topic, now))

    def _take_new_work(self, topic: str, now: float) -> bool:
        queue = self._new_work.topics[topic]
        if not queue or (unread := self.core.choose_new_work(topic, now)) is None:
            return False
        record = unread.record
        if self.core.on_record(record, now, is_new_work=True, overtook=queue.overtaken_by(unread)):
            self._new_work.on_taken(unread)
            self._next.offsets[record.place] = self.positions[record.place].offset
            if record.timestamp:
                self._next.observations.append(WaitedInKafka(now - record.timestamp))
        return True

    def _take_open_work(self, record: Record, now: float) -> None:
        position = self.positions[place := record.place]
        if record.offset < position.offset:
            raise TopicChanged(f"{record.topic} went back to offset {record.offset}")
        self.core.on_record(record, now, is_new_work=False)
        self._next.offsets[place] = position.offset = record.offset + 1

    def _is_catching_up(self, now: float) -> bool:
        return bool(self._catching_up) and now < self._catch_up_until

    # Outputs.

    def take_effects(self) -> Effects:
        """The host carries out what happens at once. The rest has joined the next transaction."""
        effects = self.core.take_effects()
        if effects.erased:  # the copies of partitions that have moved away never hear of it
            self.table.forget_unowned(math.inf)
        self.send_in_transaction(effects.records)
        self._next.events += effects.events
        self._next.outside_replies += effects.outside_replies
        self._next.observations += effects.observations
        self._is_awaited |= effects.commit_soon or bool(effects.outside_replies)
        return effects

    def send_in_transaction(self, records: Sequence[Record]) -> None:
        if records:
            self._next.records += records
            self._is_awaited = True

    @property
    def commit_within(self) -> float | None:
        """In how many seconds to cut the next transaction. None while it would be empty."""
        if self.core.is_batch_full:
            return 0.0
        if self._is_awaited:
            return self._pacing.pause_left(self.core.now) if self.serving else 0.0
        has_content = self._next.events or self._next.offsets or self.table.has_changes
        return self._pacing.lazy_seconds if has_content else None

    def cut(self, now: float) -> Transaction:
        """Take the effects first. With no offsets, the transaction has nothing to write."""
        transaction, self._next, self._is_awaited = self._next, Transaction(), False
        transaction.size = self.batch_size.bytes
        transaction.records = self.core.bundle(transaction.records)
        transaction.rows, transaction.for_store = self.table.cut(now, may_lag=self.serving)
        parts = {(changelog, number) for changelog, number, _ in transaction.rows}
        transaction.partitions = {number for _, number in parts}
        places = {record[:2] for record in transaction.records + transaction.events}
        self._pacing.on_cut(len(parts) + len(places), now)
        transaction.floors = {n: each.floor for n, each in self.table.partitions.items()}
        self._add_fence(transaction)
        transaction.ahead = {
            p: text for p in transaction.offsets if (text := self.positions[p].ahead)
        }
        transaction.number = self.core.end_batch()
        return transaction

    def _add_fence(self, transaction: Transaction) -> None:
        offsets, touched = transaction.offsets, transaction.partitions
        sends = transaction.records or transaction.events or transaction.outside_replies
        # An input's offset will not do, because it is left out if its topic has been deleted.
        has_fence = touched or any(p.topic not in self._layout.input_topic_ids for p in offsets)
        if not has_fence and (offsets or sends):
            touched = set(self.table.partitions)
        for number in touched:
            place = Place(self._replies_topic, number)
            offsets[place] = self.positions[place].offset


def _take_turns(queue: deque[T], act: Callable[[T], bool]) -> bool:
    """Goes round from where it last stopped, until one acts."""
    for _ in range(len(queue)):
        queue.rotate(-1)
        if act(queue[-1]):
            return True
    return False
