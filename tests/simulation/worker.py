"""A worker process: the real node, with I/O that takes time and can go wrong."""

import math
from typing import NamedTuple

from callmesh.core.node.node import Transaction
from callmesh.core.serving.ownership import HistoryNeeded
from callmesh.core.state.observations import Stayed
from callmesh.protocol.messages import AgentEvent, Failure, Outcome
from callmesh.testing.host import MemoryHost

# Expiries are far off. Firing them late, together, keeps a seed cheap.
_FAR_SECONDS = 400.0
_STOPPED = Outcome(failure=Failure(kind="error", message="it was stopped", retryable=True))


class _Commit(NamedTuple):
    transaction: Transaction
    cut_while: str
    generation: int
    life: int


class SlowHost(MemoryHost):
    """Its eager records and its announcements take a while to arrive."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.outbox, self._announced = [], set()

    def send_at_once(self, effects):
        self.outbox += effects.eager + effects.announcements
        self._announced |= set(map(id, effects.announcements))

    def transfer(self, transfers):
        """Its worker carries those out."""

    def lose_announcements(self):
        """Nothing else can be lost, because a commit waits for its delivery."""
        self.outbox = [record for record in self.outbox if id(record) not in self._announced]

    def deliver(self):
        self.log.append(self.outbox)
        self.outbox, self._announced = [], set()


class Worker:
    """Goes round waiting, restoring, claiming, serving and releasing, until it is dead.

    From any of those it can go to recovering. Once it has left its group, it is draining.
    """

    def __init__(self, simulation, group, name, machine):
        self.machine = machine
        self.name = name
        self.group = group
        self.state = "waiting"
        self.host = SlowHost(
            group.service,
            simulation.log,
            name,
            store=machine.store,
            has_history=group.has_history,
            stopwatch=self._read_stopwatch,
            **simulation.layout,
        )
        self.node = self.host.node
        simulation.takes.watch(self.host)
        self.host.clock_skew = machine.clock_skew
        self.stalled_until = self.cut_off_until = self.unheard_until = 0.0
        self.lagging_until = {}  # by topic and partition
        self.leaving = self.has_stalled = False
        self.is_unaware = False  # of an eviction that came with no stall
        self.before_commit = self.after_commit = None  # faults that wait for a transaction
        self._simulation, self._clock, self._rng = simulation, simulation.clock, simulation.rng
        self._generation, self._partitions = None, ()
        self._recoveries = self._fenced = 0  # commits of lives before `_fenced` can no longer land
        self._cpu_seconds = 0.0
        self._running = {}
        self._turn_due = self.is_committing = False
        self._alarm = None

    def later(self, seconds, action, *arguments):
        self._clock.after(seconds, self._act, action, arguments)

    def _in_this_life(self, seconds, action, *arguments):
        life = self._recoveries
        self.later(seconds, lambda: life == self._recoveries and action(*arguments))

    def _act(self, action, arguments):
        if (stalled := self.stalled_until - self._simulation.log.now) > 0:
            self.later(stalled + self._latency(), action, *arguments)
        elif self.state != "dead":
            if self.has_stalled:
                self.has_stalled = False
                self.host.core.on_stalled(self.host.now)
            action(*arguments)

    def _latency(self):
        return self._rng.uniform(0.001, self._simulation.latency)

    def _read_stopwatch(self):
        if self._rng.random() < self._simulation.heavy_steps:
            self._cpu_seconds += 0.5
        return self._cpu_seconds

    @property
    def is_unheard(self):
        return self._simulation.log.now < self.unheard_until

    def go_unheard(self, seconds):
        """Its leases may lapse."""
        self.unheard_until = max(self.unheard_until, self._simulation.log.now + seconds + 2)
        self._simulation.repeats.excuse(self)

    def die(self, why, *, by_poison=False):
        if self.state != "dead":
            self._clock.note(self.name, "DIES:", why)
            self._simulation.count_death(self.group, by_poison)
            has_left = self.state == "draining"
            self._end()
            # What had left the process may still arrive, after its successor's replies.
            if self._rng.random() < 0.5:
                self._clock.after(self._rng.uniform(0, 10), self.host.deliver)
            if not has_left:
                self.group.replace(self)

    def _end(self):
        self.state = "dead"
        self.host.crash()
        self.group.processes.remove(self)
        self._simulation.repeats.excuse(self)
        self.machine.clock_skew = self.host.clock_skew
        self.group.idle_machines.append(self.machine)

    # Ownership.

    def on_assigned(self, generation, partitions):
        self.state, self._generation, self._partitions = "restoring", generation, partitions
        self._in_this_life(5 * self._latency(), self._take_over)

    def recover(self, why):
        self._clock.note(self.name, "RECOVERS:", why)
        self._simulation.seen["recoveries"] += 1
        self._recoveries += 1
        self.state, self.is_committing, self.is_unaware = "recovering", False, False
        self.node.recover(why, self.host.now)
        self.host.poll_all()  # a poll can be under way when a commit fails
        self._carry_out(self.host.take_effects())
        self._in_this_life(self._latency(), self._fence)
        self.wake()

    def lose_touch(self):
        if self.state != "draining" and self._is_cut_off:
            self.recover("Kafka does not answer")
            self.group.remove(self)

    def _fence(self):
        if self._is_cut_off:
            seconds = self.cut_off_until - self._simulation.log.now + self._rng.uniform(0, 1)
            self._in_this_life(seconds, self._fence)
            return
        self._fenced = self._recoveries
        if self in self.group.members:
            self.state = "restoring"
            self._take_over()
        else:
            self._rejoin()

    def learn_of_eviction(self):
        if self not in self.group.members and self.state not in ("draining", "recovering"):
            if self.state == "waiting":
                self._rejoin()
            else:
                self.recover("it was evicted")

    def _take_over(self):
        partitions = self._partitions
        if self.group.rebalancing:
            self._rejoin()
            return
        self._clock.note(self.name, "takes", list(partitions))
        for doubt in self.host.begin_reading(partitions):
            self._clock.note(self.name, doubt)
            self._simulation.seen[f"stores not believed, as {doubt.partition(': ')[2]}"] += 1
        self._restore()

    def _restore(self):
        """Reads the state a few records at a time, so that faults can come in between."""
        host = self.host
        if self.group.rebalancing:
            self._rejoin()
            return
        if parts := [part for part in host.unread if part[0] == "state"]:
            for part in parts:
                host.read(part, self._rng.choice([10, None, None]))
            self._in_this_life(self._latency(), self._restore)
            return
        for part in list(host.unread) if self._rng.random() < 0.3 else ():
            host.read(part)
        self._simulation.seen["kept partitions"] += len(host.core._partitions)
        try:
            host.claim()
        except HistoryNeeded:
            self.die("it is in format 1, and has met format 2")
            return
        self.state = "claiming"
        self._cut()

    def _read_history(self, generation):
        if self.state == "serving" and generation == self._generation and self.host.unread:
            self.host.read(self._rng.choice(list(self.host.unread)), self._rng.choice([3, None]))
            self.wake()
            self._in_this_life(
                self._rng.uniform(0, self._simulation.slowest_read), self._read_history, generation
            )

    def _let_go(self):
        self._clock.note(self.name, "lets go")
        self.state = "releasing"
        self.node.stop_serving()
        self.host.core.release(self.host.now)
        self.wake()
        self._commit_when_due()

    def _rejoin(self):
        self.state = "waiting"
        if self.leaving:
            self.state = "draining"
            self.group.remove(self)
            grace = self._rng.choice([0, 2, 30, 30]) if self.host.core.has_leases else 0
            self.later(grace, self._exit)
            self.wake()
        elif self in self.group.members:
            self.group.assign_if_all_let_go()
        else:
            self.group.join(self)

    def _exit(self):
        self._clock.note(self.name, "exits")
        self.node.take_turn(self.host.now, 0)
        self.host.core.give_up(self.host.now)
        self.host.take_effects()
        self.host.deliver()
        self._end()

    # The core's turn.

    def wake(self):
        if not self._turn_due:
            self._turn_due = True
            self.later(self._latency(), self._turn)

    def _turn(self):
        self._turn_due = False
        if self.state != "serving":
            self._tend_handlers()
            return
        if self.group.rebalancing and self in self.group.members:
            self._let_go()
            return
        has_more = self._poll()
        if self.node.take_turn(self.host.now, self._rng.choice([1, 3, 20, 20])) or has_more:
            self.wake()
        self._simulation.seen["full batches"] += self.host.core.is_batch_full
        self._carry_out(self.host.take_effects())
        self._commit_when_due()
        self._set_alarm()

    def _tend_handlers(self):
        if not self._is_cut_off:
            self.host.follow_registry()
        self.node.take_turn(self.host.now, 1)
        self._carry_out(self.host.take_effects())
        self._set_alarm()
        if self.state == "draining" and not self.host.core.is_busy:
            self._exit()

    @property
    def _is_cut_off(self):
        return self._simulation.log.now < self.cut_off_until

    def _deliver(self):
        if self._is_cut_off:
            self.later(self.cut_off_until - self._simulation.log.now, self._deliver)
            return
        if self.is_unheard and self._rng.random() < 0.5:
            self.host.lose_announcements()
        self.host.deliver()

    def _poll(self):
        """Kafka hands partitions over in any order. True if it has held records back."""
        host, has_more = self.host, False
        host.follow_registry()
        if host.directory.silent != self._simulation.silent:
            host.directory.silent = set(self._simulation.silent)
            self.node.on_directory_change()
        if self._rng.random() < self._simulation.carrier_news:
            self._hear_of_carrier()
        places = [p for p in host.fetched if self.lagging_until.get(p, 0) <= host.log.now]
        self._rng.shuffle(places)
        for place in places:
            if host.fetched[place] < len(host.log.partition(*place)) and self._rng.random() < 0.2:
                has_more = True
            elif records := host.poll(place, self._rng.choice([1, 20])):
                self._clock.note(self.name, "fetches", *place, "up to", records[-1].offset)
                has_more |= host.fetched[place] < len(host.log.partition(*place))
        return has_more

    def _hear_of_carrier(self):
        """As from a heartbeat, which may be wrong by now."""
        group = self._rng.choice(self._simulation.groups)
        if group.has_history:
            owned = [n for n in range(group.partitions) if self._rng.random() < 0.8]
            self.host.directory.carriers.note(group.service.name, owned, self.host.now)

    def _set_alarm(self):
        due = self.node.next_due()
        if due is not None and due != self._alarm:
            self._alarm, seconds = due, due - self.host.now
            self.later(seconds * 1.5 if seconds > _FAR_SECONDS else seconds, self._on_alarm, due)

    def _on_alarm(self, due):
        if due == self._alarm:
            self._alarm = None
            self.wake()

    # Agents.

    def _carry_out(self, effects):
        if effects.eager or effects.announcements:
            self.later(self._latency(), self._deliver)
        self._simulation.seen["local calls"] += sum(type(o) is Stayed for o in effects.observations)
        for begin in effects.begin:
            self._begin(begin)
        for transfer in effects.transfers:
            self._simulation.blobs.carry_out(self, transfer)
        for kept in effects.kept:
            self._simulation.steps.on_kept(*kept)
        for execution in effects.stop:
            self._simulation.steps.on_ended(execution)
            self._clock.note(self.name, "stops", execution)
            self._simulation.repeats.on_stopped(execution)
            if outcomes := self._running.get(execution):
                stopped = [_STOPPED] * len(outcomes)
                self.later(self._rng.choice([0, 0, 2]), self._finish, execution, stopped)

    def _begin(self, begin):
        self._clock.note(self.name, "begins", begin.execution, [r.input for r in begin.requests])
        self._simulation.repeats.on_begun(self, begin)
        for request, row in zip(begin.requests, begin.rows, strict=True):
            self._simulation.delays.on_begun(request.call_id)
            is_ahead = self._simulation.commitment.on_handler_begun(request)
            self._simulation.seen["handlers begun before their caller's commit"] += is_ahead
            if request.is_early:
                self._report_start(begin.execution, row)
        seconds, outcomes = zip(*map(self._simulation.agents.run, begin.requests), strict=True)
        self._running[begin.execution] = outcomes
        if any(outcome is None for outcome in outcomes):
            self.later(0, lambda: self.die("a request killed it", by_poison=True))
            return
        self._simulation.steps.on_begun(self, begin)
        if max(seconds) < math.inf:
            # Not `later`: with the process stalled, the order of this and its timeout is unknown.
            self._clock.after(max(seconds), self._finish, begin.execution, outcomes)

    def _report_start(self, execution, row):
        started = AgentEvent(kind="started", at=self.host.now, execution=execution, sequence=0)
        is_last = self._rng.random() < 0.7
        self.later(0, lambda: self.node.on_relayed(row, [started], is_last, self.host.now))

    def _finish(self, execution, outcomes):
        if self._running.pop(execution, None):
            self._simulation.repeats.on_finished(execution)
            self._simulation.steps.on_ended(execution)
            self.node.on_finished(execution, outcomes)
            self.wake()

    # Transactions.

    def _commit_when_due(self):
        seconds = 0 if self.state == "releasing" else self.node.commit_within
        if seconds is not None and not self.is_committing:
            self.is_committing = True
            self._in_this_life(seconds, self._cut)

    def _cut(self):
        # A takeover can end a request, and its reply must not be parted from its row.
        self._carry_out(self.host.take_effects())
        self.is_committing = True
        commit = _Commit(
            self.node.cut(self.host.now), self.state, self._generation, self._recoveries
        )
        self.later(self._latency(), self._commit, commit)

    def _commit(self, commit):
        transaction, is_abandoned = commit.transaction, commit.life != self._recoveries
        if not is_abandoned and (fault := self.before_commit):
            self.before_commit = None
            self.later(fault() or 0, self._commit, commit)
            return
        if commit.life < self._fenced or (is_abandoned and self._is_cut_off):
            return
        self.host.deliver()
        # A transaction with nothing for Kafka goes only to the store, and meets no fence.
        if transaction.offsets and not self.group.accepts(self, commit.generation):
            self._simulation.seen["fenced commits"] += 1
            if not is_abandoned:
                self.recover("its commit was fenced")
            return
        self._clock.note(self.name, "commits")
        self._simulation.seen["abandoned commits that landed"] += is_abandoned
        written_up_to = self.host.commit(transaction)
        self._simulation.repeats.on_committed(f"{self.name}.{commit.life}", transaction.number)
        if is_abandoned:
            return
        if self._rng.random() < 0.05:  # as after a write that was sent twice
            written_up_to = {}
        self._in_this_life(
            self._latency(), self._on_committed, transaction, written_up_to, commit.cut_while
        )
        if fault := self.after_commit:
            self.after_commit = None
            fault()

    def _on_committed(self, transaction, written_up_to, cut_while):
        self.node.on_committed(transaction, written_up_to)
        if self._rng.random() < 0.03:
            self.machine.back_up()
        self.is_committing = False
        if cut_while == "releasing":
            self._rejoin()
            return
        if cut_while == "claiming":
            self.state = "serving"
            self.node.serve(self.host.now)
            self._in_this_life(self._latency(), self._read_history, self._generation)
        self._commit_when_due()
        self.wake()
