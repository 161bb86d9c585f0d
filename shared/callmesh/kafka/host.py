"""Feeds the core, and carries out what it decides. Everything here runs on the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NoReturn

from callmesh.core.node.core import Core
from callmesh.core.state.batch import BatchSize
from callmesh.core.state.directory import Directory
from callmesh.core.state.observations import Census, Counted, Notice, Observation
from callmesh.core.state.table import PartitionedRows, Table
from callmesh.errors import BrokerUnreachable
from callmesh.kafka.cluster import Place
from callmesh.kafka.committer import Batch
from callmesh.kafka.connection import Connection
from callmesh.kafka.inbox import Inbox, Lane
from callmesh.kafka.membership import Assignment
from callmesh.kafka.restore import Restored
from callmesh.kafka.topic_ids import TopicChanged
from callmesh.monitoring.monitor import Monitor
from callmesh.protocol.events import Event
from callmesh.protocol.letters import DeadLetter
from callmesh.protocol.messages import Outcome
from callmesh.protocol.records import Record
from callmesh.runtime.handlers import Handlers
from callmesh.runtime.logs import warn
from callmesh.runtime.resources import Resources

# Past each of the committer's own timeouts, because their errors say more.
MAX_COMMIT_SECONDS = 45
# An agent's rows hold nobody up, and nor do events, so they wait for company.
LAZY_COMMIT_SECONDS = 0.2
# Steps between turns of the event loop.
_SLICE = 256
# After a takeover, timers wait for the replies that came meanwhile, but not for ever.
_CATCH_UP_SECONDS = 5.0
# A topic that was made again may bring no record past our position, so an idle worker looks too.
_CHECK_SECONDS = 2.0

Fail = Callable[[BaseException], NoReturn]


class Host:
    def __init__(
        self,
        connection: Connection,
        table: Table,
        rows: PartitionedRows,
        resources: Resources,
        monitor: Monitor,
        fail: Fail,
    ) -> None:
        self.monitor = monitor
        self.connection = connection
        self.fail = fail
        self.core = Core(
            connection.service, connection.layout, table, connection.directory, BatchSize(rows)
        )
        self.handlers = Handlers(
            connection.service,
            resources,
            time.time,
            self._send_event,
            self._on_finished,
            monitor.enter,
        )
        self.serving = False
        self._rows = rows
        self._loop = asyncio.get_running_loop()
        self._assignment: Assignment | None = None
        self._positions: dict[Place, int] = {}
        # Inputs. They wait here through a rebalance, and while the batch is full.
        self._inbox = Inbox()
        self._check_wanted = asyncio.Event()
        self._finished: deque[tuple[str, list[Outcome]]] = deque()
        self._committed_batch: int | None = None
        self._directory_changed = False
        self._catching_up: set[Place] = set()
        self._catch_up_until = 0.0
        self._pump_scheduled = False
        # The next transaction.
        self._batch = Batch()
        self._observations: list[Observation] = []
        self._was_full = False
        self._dirty, self._urgent = asyncio.Event(), asyncio.Event()
        self._committing = asyncio.Lock()
        self._commit_thread = ThreadPoolExecutor(1, "commit")
        monitor.watch(self._census)
        connection.outbox.on_letter = self._on_letter

    def _census(self) -> Census:
        self.monitor.metrics.note_offers(entry.capability for entry in self._directory.serving())
        return self.core.census(time.time())

    # Inputs.

    def on_record(self, record: Record) -> None:
        if record.topic in self.connection.inputs:
            self._inbox.unchecked.put(record)
            self._check_wanted.set()
        elif self.core.is_new_work(record.topic):
            self._inbox.new_work.put(record)
        else:
            self._inbox.open_work.put(record)

    async def check_forever(self) -> NoReturn:
        """Lets input records through once their topic is known to be the one that we began with."""
        thread = ThreadPoolExecutor(1, "check")  # handlers can fill the loop's own pool
        while True:
            await _wait(self._check_wanted, _CHECK_SECONDS)
            self._check_wanted.clear()
            inbox, fetched = self._inbox, len(self._inbox.unchecked)
            try:
                found = await self._loop.run_in_executor(thread, self.connection.topic_ids.check)
            except BrokerUnreachable:
                continue  # the records wait, and a commit will report the outage
            except Exception as error:
                self.fail(error)
            for _ in range(fetched):
                if (record := inbox.unchecked.take()).topic in found:
                    inbox.new_work.put(record)
            self.wake()

    async def tend_forever(self) -> NoReturn:
        """Keeps what the committer knows fresh, off the path of any commit."""
        thread, connection = ThreadPoolExecutor(1, "tend"), self.connection
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            try:
                await self._loop.run_in_executor(
                    self._commit_thread, connection.committer.serve_log
                )
                await self._loop.run_in_executor(thread, connection.destinations.refresh)
            except BrokerUnreachable:
                continue
            except Exception as error:
                self.fail(error)

    def on_polled(self, at_end: Iterable[Place]) -> None:
        self._catching_up.difference_update(at_end)
        self.wake()

    def on_tick(self) -> None:
        self.wake()

    def on_registry(self, records: list[Record]) -> None:
        self._directory_changed |= self.connection.pulse.follow(records, time.monotonic())
        self.wake()

    def _on_finished(self, execution: str, outcomes: list[Outcome]) -> None:
        self._finished.append((execution, outcomes))
        self.wake()

    @property
    def _directory(self) -> Directory:
        return self.connection.directory

    @property
    def wants_records(self) -> bool:
        return not self._inbox.open_work.crowded

    @property
    def paused_places(self) -> frozenset[Place]:
        if not (self._inbox.new_work.crowded or self._inbox.unchecked.crowded):
            return frozenset()
        return frozenset(place for place in self._positions if self.core.is_new_work(place.topic))

    # Ownership.

    def forget_all_but(self, partitions: set[int]) -> dict[int, int]:
        """Returns, for each partition still in memory, how much of its changelog that reflects."""
        written = self.connection.committer.written_up_to
        for number in list(self._rows.partitions):
            if number not in partitions or number not in written:
                self._drop(number)
        self._carry_out()
        return {number: written[number] for number in self._rows.partitions}

    async def take_over(self, assignment: Assignment, restored: Restored) -> None:
        now = time.time()
        for number, rows in restored.rows.items():
            self._drop(number)
            self._rows.partitions[number] = rows
            self.core.adopt(number, rows, now)
        self.core.claim(now)
        self._assignment, self._positions = assignment, dict(restored.offsets)
        # All of them, so that a topic read from its latest record has a place to come back to.
        self._batch.offsets = dict(self._positions)
        await asyncio.shield(self._commit())
        self._catching_up = {p for p in self._positions if not self.core.is_new_work(p.topic)}
        self._catch_up_until = time.monotonic() + _CATCH_UP_SECONDS
        self.serving = True
        self._show_state()
        self.wake()

    async def let_go(self) -> None:
        """Commits what is done. Memory and running handlers stay, in case the partitions return."""
        self.serving, self._inbox = False, Inbox()
        self._show_state()
        if self._assignment is not None:
            self.core.release(time.time())
            await self._commit()
            self._assignment = None

    def drain(self) -> None:
        self.core.draining = True
        self._show_state()

    def _show_state(self) -> None:
        state = "serving" if self.serving else "rebalancing"
        self.monitor.state = "stopping" if self.core.draining else state

    def _drop(self, number: int) -> None:
        self.core.drop(number)
        self._rows.partitions.pop(number, None)

    # The core's turn.

    def wake(self) -> None:
        if not self._pump_scheduled:
            self._pump_scheduled = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_scheduled = False
        if not self.serving:
            return
        try:
            if self._was_full:  # or agents would never start while inputs fill every batch
                self.core.dispatch(time.time())
            for _ in range(_SLICE):
                if self.core.is_batch_full or not self._step(time.time()):
                    break
            else:
                self.wake()
            self.core.dispatch(time.time())
            self._was_full = self.core.is_batch_full
            self._carry_out()
        except BaseException as error:  # half a step may have been applied
            self.fail(error)

    def _step(self, now: float) -> bool:
        """Gives the core one input, finishing old work before taking new. False if none waits."""
        core = self.core
        if self._committed_batch is not None:
            batch, self._committed_batch = self._committed_batch, None
            core.on_committed(batch, now)
        elif core.has_backlog:
            core.fire_timer(now)
        elif self._directory_changed:
            self._directory_changed = False
            core.on_directory_change(now)
        elif self._finished:
            core.on_finished(*self._finished.popleft(), now)
        elif self._inbox.open_work:
            self._handle(self._inbox.open_work, now)
        elif self._timers_may_fire and core.fire_timer(now):
            pass
        elif self._inbox.new_work and not core.is_full:
            self._handle(self._inbox.new_work, now)
        else:
            return False
        return True

    def _handle(self, lane: Lane, now: float) -> None:
        record = lane.take()
        place = Place(record.topic, record.partition or 0)
        if record.offset < self._positions[place]:
            raise TopicChanged(f"{record.topic} went back to offset {record.offset}")
        if lane is self._inbox.new_work and record.timestamp:
            self.monitor.metrics.note_topic_wait(now - record.timestamp)
        self.core.on_record(record, now)
        self._batch.offsets[place] = self._positions[place] = record.offset + 1

    @property
    def _timers_may_fire(self) -> bool:
        return not self._catching_up or time.monotonic() > self._catch_up_until

    # Effects.

    def _carry_out(self) -> None:
        effects, batch, connection = self.core.take_effects(), self._batch, self.connection
        for record in effects.eager_events:
            connection.event_sender.send_and_forget(record)
        sent: list[Record] = []
        for record in effects.eager_replies:
            known = connection.destinations.is_known(record)
            if not (known and connection.sender.send_counted(record, batch.eager_replies)):
                sent.append(record)
        sent += effects.records
        batch.records += sent
        batch.outside_replies += effects.outside_replies
        for begin in effects.begin:
            self.handlers.begin(begin)
        for execution in effects.stop:
            self.handlers.stop(execution)
        for warning in effects.warnings:
            warn(warning)
        self._observations += effects.observations
        events = connection.layout.topics.events
        is_awaited = effects.outside_replies or any(r.topic != events for r in sent)
        if is_awaited or effects.commit_soon or self.core.is_batch_full:
            self._urgent.set()
        if self._urgent.is_set() or sent or batch.offsets or self._rows.changes:
            self._dirty.set()

    def _send_event(self, event: Event) -> None:
        connection, layout = self.connection, self.connection.layout
        event.hide(layout.secrets)
        sender = connection.event_sender if event.kind == "started" else connection.stream_sender
        sender.send_and_forget(event.record(layout.topics, layout.event_partitions))

    def _on_letter(self, letter: DeadLetter) -> None:
        """Called from the committer's thread, or a sender's."""
        warn(Notice(f"dead letter {letter.id}: {letter.failure.message}"))
        counted = Counted("dead_letters", letter.capability)
        self._loop.call_soon_threadsafe(self.monitor.observe, [counted])

    # Transactions.

    async def commit_forever(self) -> NoReturn:
        """Commits as soon as the last commit ends: at once when idle, in big batches under load."""
        while True:
            await self._dirty.wait()
            if not self._urgent.is_set():
                await _wait(self._urgent, LAZY_COMMIT_SECONDS)
            await self._commit()

    async def _commit(self) -> None:
        async with self._committing:
            try:
                number, batch = self._cut()
                observations, self._observations = self._observations, []
                self.wake()
                if self._assignment is not None and batch.offsets:
                    await self._write(batch, self._assignment)
                self.monitor.observe(observations)
            except Exception as error:
                self.fail(error)
            self._committed_batch = number
            self.wake()

    async def _write(self, batch: Batch, assignment: Assignment) -> None:
        commit, began = self.connection.committer.commit, time.monotonic()
        writing = self._commit_thread.submit(commit, batch, assignment.generation)
        # librdkafka can ignore its timeout when a coordinator dies. Its heartbeats would go on,
        # so this worker would keep its partitions, and hold up every rebalance.
        await asyncio.wait([asyncio.wrap_future(writing)], timeout=MAX_COMMIT_SECONDS)
        if not writing.done():
            raise BrokerUnreachable(f"a commit did not end within {MAX_COMMIT_SECONDS} s")
        writing.result()
        self.monitor.metrics.note_commit(time.monotonic() - began)

    def _cut(self) -> tuple[int, Batch]:
        self._carry_out()
        batch, self._batch = self._batch, Batch()
        batch.rows = self._rows.take_changes()
        self._dirty.clear()
        self._urgent.clear()
        # An offset is what fences a transaction, so every partition that it touches has one,
        # even if only a timer fired.
        touched = {partition for partition, _ in batch.rows}
        # An input's offset will not do, because it is left out if its topic has been deleted.
        has_fence = touched or any(p.topic not in self.connection.inputs for p in batch.offsets)
        if not has_fence and (batch.offsets or batch.records or batch.outside_replies):
            touched = set(self._rows.partitions)
        for number in touched:
            place = Place(self.connection.topic("replies"), number)
            batch.offsets[place] = self._positions[place]
        return self.core.end_batch(), batch


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
