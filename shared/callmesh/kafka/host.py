"""Does a node's I/O. Everything here runs on the event loop."""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from callmesh.core.node.node import Node, Transaction
from callmesh.core.serving.ownership import HistoryNeeded
from callmesh.core.state.directory import Directory
from callmesh.core.state.observations import Census, Counted
from callmesh.core.state.table import Part, Table
from callmesh.core.state.transfers import Transferred
from callmesh.core.state.world import notice_of
from callmesh.disk.rocks import DiskFull, RocksStore
from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.kafka.connection import Connection
from callmesh.kafka.encryption import check_ring
from callmesh.kafka.input_stage import InputStage
from callmesh.kafka.membership import Assignment
from callmesh.kafka.recovery import Recoveries, cause_of
from callmesh.kafka.restore import Survey, read_changelogs
from callmesh.kafka.sender import Receipt
from callmesh.kafka.storage_work import StorageWork
from callmesh.kafka.writer import Abandoned, Writer
from callmesh.monitoring.monitor import Monitor
from callmesh.protocol.events import Draft, event_records
from callmesh.protocol.letters import DeadLetter
from callmesh.protocol.messages import AgentEvent, Outcome
from callmesh.protocol.records import Place, Record
from callmesh.protocol.rows import JobRow
from callmesh.protocol.steps import StepRow
from callmesh.runtime.handlers import Handlers
from callmesh.runtime.logs import warn
from callmesh.runtime.resources import Resources
from callmesh.runtime.stopwatch import Stopwatch

log = logging.getLogger("callmesh.worker")

TICK_SECONDS = 0.25
_RELAY_SECONDS = 0.05  # how long an early handler's events wait for its outcome
_LEAST_ALARM_SECONDS = 0.002
# Steps between turns of the event loop. Each phase of a commit waits for a turn.
_SLICE = 32
# While polls bring a backlog that takes turns, they get most of the loop: any record may be next.
_SLICE_WHILE_READING_AHEAD = 1
_BACKLOG_RECORDS, _BACKLOG_SECONDS = 200, 0.05
# So little history is read before serving, which spares the first messages their deferral.
_SHORT_HISTORY_RECORDS = 20_000
_TEND_SECONDS = 2.0

Fail = Callable[[BaseException], NoReturn]


class Host:
    def __init__(
        self,
        connection: Connection,
        store: RocksStore,
        resources: Resources,
        monitor: Monitor,
        fail: Fail,
    ) -> None:
        self.monitor = monitor
        self.connection = connection
        self.fail = fail
        self.on_recovery: Callable[[], None] = lambda: None
        storage = connection.storage
        self.storage_work = StorageWork(storage, self._on_transferred, store.purge, fail)
        table = Table(storage.sealed(store), has_history=connection.has_history)
        self.node = Node(
            connection.service,
            connection.layout,
            table,
            connection.directory,
            stopwatch=Stopwatch().read,
        )
        self.core = self.node.core
        self.handlers = Handlers(
            connection.service,
            resources,
            time.time,
            self._send_event,
            self._on_finished,
            self._on_relayed,
            self._on_steps,
            monitor.enter if monitor.is_tracing else None,
            storage.blobs,
        )
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()  # not that of a handler which wakes the core
        self._assignment: Assignment | None = None
        self._reading_history: asyncio.Task[None] | None = None
        self._input_stage = InputStage(connection, self._on_ready, fail)
        self._started: list[Draft] = []  # they go out together, with the next turn's effects
        self._pump_scheduled = False
        self._reads_ahead_until = 0.0
        self._pumped_at, self._stall_seconds = time.time(), connection.clients.session_seconds / 2
        self._eager = Receipt()  # those sent since the last cut
        self._commit_due = asyncio.Event()
        self._commit_timer: asyncio.TimerHandle | None = None
        self._commit_at = math.inf
        self._committing = asyncio.Lock()
        self._writer = Writer(connection)
        self._recoveries = Recoveries()
        self._fencing: asyncio.Task[None] | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._relaying: asyncio.TimerHandle | None = None
        self.node.batch_size.max_bytes = self._writer.link.batch_bytes
        monitor.watch(self._census)
        connection.outbox.on_letter = self._on_letter

    def _census(self) -> Census:
        self.monitor.metrics.note_offers(entry.capability for entry in self._directory.serving())
        return self.core.census(time.time())

    # Inputs.

    def on_input(self, record: Record) -> None:
        self._input_stage.put(record)

    async def check_forever(self) -> NoReturn:
        await self._input_stage.run_forever()

    def _on_ready(self, records: list[Record]) -> None:
        for record in records:
            self.node.on_record(record)
        self.wake()

    async def tend_forever(self) -> NoReturn:
        """Keeps what the committer knows fresh, off the path of any commit."""
        thread, connection = ThreadPoolExecutor(1, "tend"), self.connection
        while True:
            await asyncio.sleep(_TEND_SECONDS)
            self._writer.serve_log()
            try:
                await self._loop.run_in_executor(thread, connection.destinations.refresh)
            except BrokerUnreachable:
                continue
            except Exception as error:
                self.fail(error)

    def note_poll(self, records: list[Record]) -> None:
        if len(records) >= _BACKLOG_RECORDS and self.node.takes_turns(records[-1].topic):
            self._reads_ahead_until = time.time() + _BACKLOG_SECONDS

    def on_polled(self, at_end: Iterable[Place]) -> None:
        self.node.on_read_to_end(at_end)
        self.wake()

    def on_tick(self) -> None:
        self.wake()

    def on_registry(self, records: list[Record]) -> None:
        if self.connection.pulse.follow(records, time.monotonic()):
            self.node.on_directory_change()
            try:
                check_ring(self._directory, self.connection.storage)
            except SetupError as error:
                self.fail(error)
        self.wake()

    def _on_finished(self, execution: str, outcomes: list[Outcome]) -> None:
        self.node.on_finished(execution, outcomes)
        self.wake()

    def _on_steps(self, execution: str, steps: list[StepRow]) -> None:
        self.node.on_steps(execution, steps)
        self.wake()

    def _on_transferred(self, number: int, result: Transferred) -> None:
        self.node.on_transferred(number, result)
        self.wake()

    def _relay(self) -> None:
        self._relaying = None
        self.handlers.relay_events(time.time() - _RELAY_SECONDS)
        self.wake()

    def _on_relayed(self, row: JobRow, events: list[AgentEvent], are_last: bool) -> None:
        try:
            self.node.on_relayed(row, events, are_last, time.time())
        except Exception as error:
            self.fail(error)

    @property
    def _directory(self) -> Directory:
        return self.connection.directory

    @property
    def paused_places(self) -> frozenset[Place]:
        waiting = self._input_stage.crowded_topics
        places = self.node.positions
        return frozenset(p for p in places if p.topic in waiting or self.node.is_paused(p.topic))

    # Ownership.

    async def take_over(self, assignment: Assignment, found: Survey) -> int:
        """Returns the number of records that it had to read before it could serve."""
        await asyncio.shield(self._commit())  # an abandoned takeover may have left reads to store
        starts, doubts = self.node.begin_reading(found.logs, time.time())
        for doubt in doubts:
            log.info("%s", doubt)
        later = {part: start for part, start in starts.items() if part[0] == "history"}
        if sum(found.logs[part].end - at for part, at in later.items()) <= _SHORT_HISTORY_RECORDS:
            later = {}
        count = await self._read({p: at for p, at in starts.items() if p not in later}, found)
        try:
            self.node.claim(found.offsets, found.ahead, time.time())
        except HistoryNeeded:
            self.fail(self.connection.explain_missing_history())
        self._assignment = assignment
        await asyncio.shield(self._commit())
        self.node.serve(time.time())
        self._reading_history = asyncio.create_task(self._read_history(later, found))
        self._show_state()
        self.wake()
        return count

    async def _read_history(self, starts: dict[Part, int], found: Survey) -> None:
        began = time.monotonic()
        try:
            count = await self._read(starts, found)
        except Exception as error:
            self.recover(error)
            return
        self.wake()
        if starts:
            seconds = time.monotonic() - began
            log.info("taking new work (%d records of history read in %.2f s)", count, seconds)

    async def _read(self, starts: dict[Part, int], found: Survey) -> int:
        return await read_changelogs(
            self.connection, self.node, starts, found.logs, lambda: asyncio.shield(self._commit())
        )

    async def let_go(self) -> None:
        """Commits what is done."""
        self._stop_serving()
        if self._assignment is not None:
            self.core.release(time.time())
            await self._commit()
            self._assignment = None

    def _stop_serving(self) -> None:
        self.node.stop_serving()
        if self._reading_history is not None:
            self._reading_history.cancel()
        self._input_stage.clear()
        self._show_state()

    def recover(self, error: Exception) -> None:
        """Goes back to what Kafka has committed, and keeps the handlers. Or else it fails."""
        now = time.monotonic()
        if not self._recoveries.allows(error, now):
            self.fail(error)
        log.warning("recovering: %s", cause_of(error))
        self.monitor.metrics.note_recovery()
        self._writer.abandon()
        self._assignment, self._eager = None, Receipt()
        try:
            self.node.recover(cause_of(error), time.time())
        except Exception as failure:
            self.fail(failure)
        self._stop_serving()
        if self._fencing is None or self._fencing.done():
            self._fencing = asyncio.create_task(self._fence(self._recoveries.begin(now)))
        self.on_recovery()
        self.wake()

    async def _fence(self, pause: float) -> None:
        await asyncio.sleep(pause)
        try:
            await self._writer.fence()
        except Exception as error:
            self.fail(error)

    async def until_writable(self) -> None:
        """Call it before reading where a takeover starts."""
        if self._fencing is not None:
            await asyncio.shield(self._fencing)

    @property
    def is_alone(self) -> bool:
        """With only one partition, a peer would own nothing, and so cannot be ruled out."""
        owned = len(self.node.table.partitions)
        return self.node.serving and owned == self.connection.layout.partitions > 1

    def drain(self) -> None:
        self.core.draining = True
        self._show_state()

    def give_up(self) -> list[Record]:
        """Stops every handler. Returns what their partitions' owners must be told."""
        self.node.stop_serving()
        self.node.take_turn(time.time(), 0)
        self.core.give_up(time.time())
        self.handlers.stop_all()
        return self.node.take_effects().announcements

    def beat(self) -> None:
        core, partitions = self.core, self.node.table.partitions.values()
        self.connection.send_heartbeat(
            core.open_breakers, core.overflowing, [*self.node.table.partitions]
        )
        notes = [f"{name} is full" for name in core.full_capabilities]
        if any(partition.is_reading("history") for partition in partitions):
            notes.append("new work waits for the history to be read")
        self.monitor.notes = notes + self._input_stage.notes + core.condition.current.notes

    def _show_state(self) -> None:
        condition = self.core.condition
        if self.core.draining:
            self.monitor.state = "stopping"
        elif self.node.serving:
            self.monitor.state = "serving"
        else:
            self.monitor.state = "rebalancing" if condition.recovering is None else "recovering"
        if not self.node.serving:
            self.monitor.notes = condition.current.notes

    # The core's turn.

    def wake(self) -> None:
        if not self._pump_scheduled:
            self._pump_scheduled = True
            self._loop.call_soon(self._pump, context=self._context)

    def _pump(self) -> None:
        self._pump_scheduled = False
        pumped_at, self._pumped_at = self._pumped_at, time.time()
        try:
            # By the time of day, which unlike the monotonic clock goes on while a machine sleeps.
            if self._pumped_at - pumped_at > self._stall_seconds:
                self.core.on_stalled(time.time())
            is_reading_ahead = self._pumped_at < self._reads_ahead_until
            steps = _SLICE_WHILE_READING_AHEAD if is_reading_ahead else _SLICE
            has_more = self.node.take_turn(time.time(), steps)
            self._carry_out()  # first, so that handlers and a commit go ahead of the next turn
            if has_more:
                self.wake()
            else:
                self._set_alarm()
        except BaseException as error:  # half a step may have been applied
            self.fail(error)

    def _set_alarm(self) -> None:
        """For what is due before the next tick."""
        due = self.node.next_due()
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        if due is not None and (seconds := due - time.time()) < TICK_SECONDS:
            self._alarm = self._loop.call_later(max(seconds, _LEAST_ALARM_SECONDS), self.wake)

    # Effects.

    def _carry_out(self) -> None:
        effects, connection = self.node.take_effects(), self.connection
        self.storage_work.carry_out(effects)
        connection.sender.send_and_forget(effects.announcements)
        lacks_keys = connection.storage.cipher.keys_to_seal(each.value for each in effects.eager)
        for record in effects.eager:
            known = connection.destinations.is_known(record) and not lacks_keys
            if not (known and connection.sender.send_counted(record, self._eager)):
                self.node.send_in_transaction([record])
        for begin in effects.begin:
            self.handlers.begin(begin)
        if self.handlers.has_early and self._relaying is None:
            self._relaying = self._loop.call_later(_RELAY_SECONDS, self._relay)
        if self._started or effects.eager_events:
            started, self._started = self._records_of(self._started), []
            connection.event_sender.send_and_forget(effects.eager_events + started)
        for execution, count in effects.kept:
            self.handlers.on_kept(execution, count)
        for execution in effects.stop:
            self.handlers.stop(execution)
        for warning in effects.warnings:
            warn(warning)
        if (seconds := self.node.commit_within) is not None:
            self._commit_within(seconds)

    def _commit_within(self, seconds: float) -> None:
        # A millisecond is as fine as the loop's timers are.
        if (when := time.monotonic() + seconds) < self._commit_at - 0.001:
            self._forget_commit_time()
            self._commit_at = when
            if seconds:
                self._commit_timer = self._loop.call_later(seconds, self._commit_due.set)
            else:
                self._commit_due.set()

    def _forget_commit_time(self) -> None:
        if self._commit_timer is not None:
            self._commit_timer.cancel()
        self._commit_timer, self._commit_at = None, math.inf

    def _send_event(self, event: Draft) -> None:
        """A handler's own can come from its thread."""
        if event["kind"] == "started":
            self._started.append(event)
            self.wake()
        else:
            self.connection.stream_sender.send_and_forget(self._records_of([event]))

    def _records_of(self, events: list[Draft]) -> list[Record]:
        layout = self.connection.layout
        return event_records(events, layout.topics, layout.event_partitions, layout.secrets)

    def _on_letter(self, letter: DeadLetter) -> None:
        """Called from the committer's thread, or a sender's."""
        warn(notice_of(letter))
        counted = Counted("dead_letters", letter.capability)
        self._loop.call_soon_threadsafe(self.monitor.observe, [counted])

    # Transactions.

    async def commit_forever(self) -> NoReturn:
        """One at a time, so batches are small when idle and big under load."""
        while True:
            await self._commit_due.wait()
            while self.node.is_mid_wave:  # noqa: ASYNC110
                await asyncio.sleep(0)
            await self._commit()

    async def _commit(self) -> None:
        async with self._committing:
            try:
                try:
                    self.node.on_committed(*await self._cut_and_write())
                except DiskFull:
                    await self._release_at_once()
                    raise
            except Abandoned:
                pass
            except Exception as error:
                self.recover(error)
            self.node.batch_size.max_bytes = self._writer.link.batch_bytes
            self.wake()

    async def _release_at_once(self) -> None:
        """Or the next owner would take this for a crash, and suspect the work that was open."""
        self.node.stop_serving()
        if self._assignment is not None:
            self.core.release(time.time())
            await self._cut_and_write()

    async def _cut_and_write(self) -> tuple[Transaction, dict[Part, int]]:
        self._carry_out()
        transaction, eager = self.node.cut(time.time()), self._eager
        self._eager = Receipt()
        self._commit_due.clear()
        self._forget_commit_time()
        self.wake()
        written_up_to: dict[Part, int] = {}
        assignment = self._assignment
        await self.storage_work.prepare(transaction)
        if self._assignment is not assignment:
            raise Abandoned
        if self._assignment is not None and transaction.offsets:
            began, generation = time.monotonic(), self._assignment.generation
            written_up_to = await self._writer.write(transaction, eager, generation)
            self.monitor.metrics.note_commit(time.monotonic() - began)
        elif transaction.rows:
            raise RuntimeError("rows were written without an assignment, and cannot be committed")
        self.monitor.observe(transaction.observations)
        return transaction, written_up_to
