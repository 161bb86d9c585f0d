"""One worker's partitions, and what each kind of input does to them.

`node.py` chooses the order of the inputs. It gives none while the batch is full, and only timers
while there is a backlog.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from callmesh.core.agents.away import Away
from callmesh.core.agents.keeping import Keeping
from callmesh.core.agents.leasing import Leasing
from callmesh.core.agents.relay import Relay
from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.calling.breakers import Breakers
from callmesh.core.node.backpressure import Backpressure
from callmesh.core.node.census import loads_of_tenants, note_waits_on_disk, standing_of, waits_of
from callmesh.core.node.condition import ConditionReport
from callmesh.core.node.gate import WorkerGate
from callmesh.core.node.inputs import Inputs
from callmesh.core.node.new_work import NewWork
from callmesh.core.node.partition import Partition
from callmesh.core.node.read_ahead import Unread
from callmesh.core.runs.cpu import CpuTurns
from callmesh.core.runs.instances import Instances
from callmesh.core.runs.quarantine import Quarantine
from callmesh.core.runs.room import Room
from callmesh.core.runs.runs import WorkerRuns
from callmesh.core.serving.lines import Lines
from callmesh.core.state.batch import AT_ONCE, BatchSize
from callmesh.core.state.carriers import carried_for
from callmesh.core.state.directory import Directory
from callmesh.core.state.effects import Effects
from callmesh.core.state.observations import Census
from callmesh.core.state.table import STORE_LAG_SECONDS, Table
from callmesh.core.state.transfers import Transferred
from callmesh.core.state.world import Layout, World
from callmesh.core.workflow.guard import install_io_guard
from callmesh.definitions import WorkflowDefinition
from callmesh.protocol.erasure import leaves_nothing
from callmesh.protocol.messages import AgentEvent, Outcome
from callmesh.protocol.records import Place, Record
from callmesh.protocol.reports import Full, Standing
from callmesh.protocol.rows import JobRow
from callmesh.protocol.steps import StepRow
from callmesh.service import Service


class Core:
    def __init__(
        self,
        service: Service,
        layout: Layout,
        table: Table,
        directory: Directory,
        size: BatchSize,
        stopwatch: Callable[[], float],
    ):
        if service._workflows:
            install_io_guard()
        self._world = world = World(service, layout, table, directory, size)
        self._size = size
        self._numbers = itertools.count()
        self._scheduler = scheduler = Scheduler(world)
        self._away = Away(world, scheduler, self._home_of)
        self._keeping = Keeping(world, scheduler, self._home_of)
        self._relay = Relay(world, scheduler, lambda number: self._partitions[number].runs.calls)
        self.condition = ConditionReport(world, self._count_suspects)
        self.cpu = CpuTurns(world, stopwatch)
        self._breakers = Breakers(world)
        self._room = Room(world)
        self._lines = Lines(world, WorkerGate(world, self._room, scheduler))
        instances = Instances(layout.max_runs_in_memory, world.transfers)
        self._quarantine = quarantine = Quarantine(world, scheduler.suspects.note_company)
        self._shared = WorkerRuns(
            self._breakers, instances, quarantine, self._room, self._lines, self.cpu
        )
        self._partitions: dict[int, Partition] = {}
        self._requests_topic = layout.topics.of(service.name, "requests")
        self._readers: dict[str, list[WorkflowDefinition]] = {}
        for workflow in service._newest_workflows():
            if workflow.input is not None:
                topic = workflow.input._resolve(layout.topics.namespace)
                self._readers.setdefault(topic, []).append(workflow)
        self._backpressure = Backpressure(world, self._lines, self._room, scheduler, self._readers)
        self._inputs = Inputs(world, self._readers)
        self.new_work = NewWork(world, self._lines, self._backpressure, self._readers)
        self.draining = False

    # What a host may ask.

    def census(self, now: float) -> Census:
        self._at(now)
        return self._take_census()

    def _take_census(self) -> Census:
        census = Census(open_breakers=self.open_breakers, partitions=len(self._partitions))
        for partition in self._partitions.values():
            partition.count_into(census)
        note_waits_on_disk(self._lines, census, self.now)
        census.suspects = self._count_suspects()
        census.queued = Counter(self._backpressure.queued)
        census.full = [
            Full(
                capability=name,
                active=self._room.active[name] or census.jobs[name] - census.queued[name],
                queued=census.queued[name],
                waits=waits_of(name, census),
                holds_up_others=self._backpressure.holds_up_others(name),
            )
            for name in self.full_capabilities
        ]
        return census

    def _standing(self) -> Standing:
        world = self._world
        standing = standing_of(self._take_census(), world.layout.worker_id, world.directory)
        in_memory = *self._scheduler.waiting(), *self.new_work.waiting()
        standing.tenants = loads_of_tenants(world, self._lines, in_memory)
        return standing

    def _count_suspects(self) -> int:
        return len(self._scheduler.suspects) + len(self._quarantine)

    @property
    def now(self) -> float:
        return self._world.now

    @property
    def is_serving(self) -> bool:
        return self._world.is_serving

    @property
    def has_leases(self) -> bool:
        return self._world.has_leases

    @property
    def full_capabilities(self) -> list[str]:
        names = [*self._world.service._workflows, *self._scheduler.capabilities]
        return [name for name in names if self._backpressure.is_full(name)]

    @property
    def overflowing(self) -> list[str]:
        """Workflows whose input the service's other workers must hold too: it would come here."""
        return sorted(self._backpressure.overflowing & self._world.service._workflows.keys())

    @property
    def is_busy(self) -> bool:
        """Whether any handler is running whose answer is wanted, or an input is half done."""
        return self._scheduler.is_busy or (self.is_serving and self.has_backlog)

    @property
    def is_batch_full(self) -> bool:
        return self._world.is_batch_full

    @property
    def has_backlog(self) -> bool:
        """Whether an earlier input has left steps to take, by `fire_timer`."""
        return self._world.timers.is_due(AT_ONCE)

    @property
    def open_breakers(self) -> list[str]:
        return self._breakers.open

    def is_new_work(self, topic: str) -> bool:
        """Whether the topic's records can be left to wait."""
        return topic == self._requests_topic or topic in self._readers

    def choose_new_work(self, topic: str, now: float) -> Unread | None:
        self._at(now)
        is_behind = topic == self._requests_topic and self._with_deferred_request() is not None
        must_wait = self.draining or is_behind or self._inputs.is_waiting(topic)
        return None if must_wait else self.new_work.choose(topic)

    def next_due(self) -> float | None:
        dues = self._world.timers.next_due(), self._world.chores.next_due()
        return min((due for due in dues if due is not None), default=None)

    def next_due_for_handlers(self) -> float | None:
        return self._world.handler_timers.next_due()

    # Ownership.

    def adopt(self, number: int, now: float) -> None:
        """Takes over a partition whose state the table has read, unless it is in memory still."""
        self._at(now, "restore")
        if number not in self._partitions:
            partition = Partition(
                self._world, number, self._scheduler, self._away, self._shared, self._standing
            )
            partition.restore()
            self._partitions[number] = partition

    def claim(self, now: float) -> None:
        """Commit this before serving: it is how the next owner can tell that we died."""
        self._at(now)
        for partition in self._partitions.values():
            partition.claim()

    def on_stalled(self, now: float) -> None:
        """The process has stood still, so another worker may be running its jobs by now."""
        if self.is_serving:
            self.claim(now)
            self._scheduler.await_claim()

    def serve(self, now: float) -> None:
        self._at(now)
        self._world.is_serving, self.condition.recovering = True, None
        self._away.on_serving()
        self._keeping.on_ownership_changed()

    def stop_serving(self) -> None:
        self._world.is_serving = False
        self.new_work.clear()

    def release(self, now: float) -> None:
        """Commit this last. A partition can then be dropped, or claimed again."""
        self._at(now)
        self._quarantine.absolve()
        for partition in self._partitions.values():
            partition.release()
        self._keeping.on_ownership_changed()

    def drop(self, number: int) -> None:
        if partition := self._partitions.pop(number, None):
            partition.drop()

    def recover(self, cause: str, now: float) -> None:
        """Forgets all that may be ahead of Kafka, but for handlers and their outcomes.

        What awaited a commit still runs after the next one. Each such action finds that its work
        has been dropped, and only brings its own counts back to zero.
        """
        self._at(now)
        world = self._world
        for number in list(self._partitions):
            self.drop(number)
        world.table.roll_back()
        before = world.effects
        world.effects = Effects(begin=before.begin, stop=before.stop, kept=before.kept)
        world.effects.transfers, world.effects.erased = before.transfers, before.erased
        self._size.reset()
        world.batch += 1
        outlived, world.recoveries = world.life, world.recoveries + 1
        world.early_jobs.on_rolled_back()
        self._away.on_rolled_back()
        self.condition.on_recovery(cause, outlived)

    def give_up(self, now: float) -> None:
        """Stops every handler. Send the announcements, and then end the process."""
        self._at(now)
        self._away.give_up()
        self.condition.say_goodbye()

    def _home_of(self, number: int) -> Leasing | None:
        partition = self._partitions.get(number)
        return partition.jobs.leasing if partition and self.is_serving else None

    # Inputs.

    def begin_turn(self, now: float) -> None:
        self._at(now)
        self.cpu.on_host_returned()
        if recalled := self._world.directory.recalled:
            self._away.on_recalled(recalled)
            recalled.clear()
        if answers := self._world.directory.steps_kept:
            self._keeping.on_answers(answers)
            answers.clear()

    def fire_handler_timer(self, now: float) -> bool:
        """These need no partition, and no room in the batch."""
        self._at(now)
        return self._world.handler_timers.fire_next(now)

    def on_record(
        self, record: Record, now: float, *, is_new_work: bool, overtook: int | None = None
    ) -> bool:
        """False if it must be given again. `overtook` is the first offset that waits before it."""
        self._at(now, record.topic)
        self._size.steps += 1
        if is_new_work:
            self.cpu.note_light_work()
        if record.topic in self._readers:
            return self._inputs.take(record, overtook)
        number = carried_for(record, self._world.layout.partitions)
        if partition := self._partitions.get((record.partition or 0) if number is None else number):
            partition.on_record(record, is_ahead=overtook is not None)
        elif not leaves_nothing(record):
            self._world.effects.records.append(record._replace(partition=number))
        return True

    def on_read_to_end(self, place: Place, end: int) -> None:
        if place.partition in self._partitions:
            self._world.ages.first_ends.setdefault(place, end)

    def fire_timer(self, now: float) -> bool:
        """Fires the earliest timer. False if none was due, or the batch is full."""
        self._at(now, "backlog" if self.has_backlog else "timers")
        fired = not self.is_batch_full and self._world.timers.fire_next(now)
        self._size.steps += fired
        return fired

    def has_made_early_local_calls(self) -> bool:
        """Since it was last asked."""
        return self._world.early_jobs.take_news()

    def has_timer_due(self, now: float) -> bool:
        return self._world.timers.is_due(now) or self._world.handler_timers.is_due(now)

    def has_work_on_disk(self, now: float) -> bool:
        """If not, there is no work to admit, no chore, and no deferred request."""
        world = self._world
        return bool(self._lines.has_any_ready or world.deferring or world.chores.is_due(now))

    def do_chore(self, now: float) -> bool:
        self._at(now, "chores")
        done = self._world.chores.fire_next(now)
        self._size.steps += done
        return done

    def admit_one(self, now: float) -> bool:
        """Takes work out of a line, if its capability has room."""
        self._at(now, "lines")
        admitted = not self.draining and self._lines.admit_one()
        self._size.steps += admitted
        return admitted

    def take_deferred_request(self, now: float) -> bool:
        """These are older than any record of the requests topic, which waits for them."""
        if (partition := self._with_deferred_request()) is None:
            return False
        self._at(now, "deferred")
        backpressure, unread = self._backpressure, self.new_work.topics[self._requests_topic]
        # Where shares take turns, those behind must not wait for these to begin.
        if self.draining or (
            backpressure.at_bound if unread.has_groups else backpressure.holds_requests()
        ):
            return False
        self._size.steps += 1
        partition.deferral.take_request()
        return True

    def _with_deferred_request(self) -> Partition | None:
        for number in sorted(self._world.deferring):
            if self._partitions[number].deferral.has_ready_request:
                return self._partitions[number]
        return None

    def on_history_read(self, number: int, now: float) -> None:
        self._at(now, "restore")
        if number in self._partitions:
            self._partitions[number].on_history_read()

    def on_finished(self, execution: str, outcomes: Sequence[Outcome], now: float) -> None:
        self._at(now)
        self._size.steps += 1
        self._scheduler.on_finished(execution, outcomes)

    def on_steps(self, execution: str, steps: list[StepRow], now: float) -> None:
        self._at(now)
        self._size.steps += 1
        self._keeping.on_taken(execution, steps)

    def on_transferred(self, number: int, result: Transferred, now: float) -> None:
        self._at(now, "blobs")
        self._size.steps += 1
        self._world.transfers.on_done(number, result)

    def on_relayed(self, row: JobRow, events: list[AgentEvent], are_last: bool, now: float) -> None:
        """For the events of a handler that has an early request."""
        self._at(now)
        self._relay.route(row, events, are_last=are_last)

    def on_directory_change(self, now: float) -> None:
        self._at(now, "registry")
        self._scheduler.suspects.on_pardons()
        for partition in self._partitions.values():
            partition.runs.on_directory_change()

    def end_batch(self) -> int:
        """Call when cutting a transaction, and pass the number to `on_committed` after it."""
        self._backpressure.recount()
        self.new_work.on_cut()
        self._size.reset()
        world, chore = self._world, (None, "store", None)
        if not world.table.touched:
            world.chores.clear(chore)
        elif world.chores.when(chore) is None:
            world.chores.set(chore, world.now + STORE_LAG_SECONDS, self._bring_store_up_to_date)
        self._world.batch += 1
        return self._world.batch - 1

    def _bring_store_up_to_date(self) -> None:
        self._world.table.must_store = self._world.effects.commit_soon = True

    def note_committed(self, batch: int) -> None:
        """Call it at once. `on_committed` is a step, which waits until the worker serves."""
        self._world.early_jobs.on_committed(batch)

    def on_committed(self, batch: int, written: Iterable[int], now: float) -> None:
        """`written` are the partitions whose state it has added to."""
        self._at(now)
        self._away.on_committed(batch)
        waiting = self._world.awaiting_commit
        while waiting and waiting[0][0] <= batch:
            timer = None, "committed", next(self._numbers)
            self._world.timers.set(timer, AT_ONCE, waiting.popleft()[1])
        for number in written:
            if partition := self._partitions.get(number):
                partition.sweep.begin_if_due()

    # Outputs.

    def dispatch(self, now: float) -> None:
        """Starts agents. Call it after a whole poll's records, so that batches can form."""
        self._at(now)
        if not self._partitions or self.draining or self.is_batch_full:
            return
        if not (self._quarantine.has_suspects or self._scheduler.has_work):
            return
        # Suspect runs and suspect agents take turns, or one would get the blame for the other.
        if not self._scheduler.is_trying_suspects:
            self._quarantine.next_turn()
        if not self._quarantine.is_trying_suspects:
            self._scheduler.dispatch()
        self.condition.look_for_suspects()

    def take_effects(self) -> Effects:
        self._world.write_events()
        self._size.count(self._world.effects)
        effects, self._world.effects = self._world.effects, Effects()
        effects.eager = self.bundle(effects.eager)
        return effects

    def bundle(self, records: list[Record]) -> list[Record]:
        world = self._world
        return world.directory.carriers.bundle(records, world.topics, world.now)

    def _at(self, now: float, cause: str = "") -> None:
        self._world.now, self._world.cause = now, cause
