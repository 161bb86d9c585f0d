"""What goes wrong, each at a random time before the simulation heals."""

import re

from callmesh.testing.store import MemoryStore
from simulation.clock import COPY_HEADER
from simulation.group import SESSION_SECONDS
from simulation.machines import Machine
from simulation.plans import pick
from simulation.resize import Resize
from simulation.services import NUMBERS, input_of

_WEIGHTS = {"crash": 3, "lose_commit": 3, "doubt_commit": 3, "stall": 2, "stall_in_commit": 3}
_WEIGHTS |= {"rebalance": 3, "add_worker": 1, "roll_worker": 2, "lag": 4, "compact": 2}
_WEIGHTS |= {"outage": 1.5, "turn_clock_back": 0.5, "long_absence": 1.5, "foreign_disk": 1}
_WEIGHTS |= {"resize": 2, "evict": 2, "hang_commit": 3, "fail_commit": 2, "pause_broker": 2}
_WEIGHTS |= {"die_draining": 1, "lose_announcements": 1}
_TAKEOVERS = {"crash": 2, "evict": 1, "rebalance": 2, "outage": 1, "resize": 2}

# A pause's meaning rests on Kafka's order. A signal has no id, so its copy is a second signal, and
# would hide one that a worker had doubled.
_NEVER_COPIED = re.compile(f'"pause_run"|"name":"{NUMBERS}"'.encode())


class Faults:
    def __init__(self, simulation):
        self._simulation, self._clock, self._rng = simulation, simulation.clock, simulation.rng
        self._log = simulation.log
        # Each seed leaves some kinds out, so that the rest come thick enough to meet.
        kinds = self._rng.sample(list(_WEIGHTS), self._rng.randint(2, len(_WEIGHTS)))
        self._weights = {kind: _WEIGHTS[kind] for kind in kinds}
        self._copy_rate = self._rng.choice([0, 0.05, 0.3])
        self._storm_seconds = 0

    def schedule(self, seconds):
        self._storm_seconds = seconds
        for group in self._simulation.groups:
            if not group.has_history and self._rng.random() < 0.8:
                self._clock.after(seconds * self._rng.random(), self._upgrade, group)
        for _ in range(self._rng.choice([0, 3, 6, 12])):
            self._clock.after(seconds * self._rng.random() ** 2, self._strike)

    def maybe_copy(self, record):
        """As a producer does that retries a write which had arrived."""
        if self._rng.random() < self._copy_rate and not _NEVER_COPIED.search(record.value):
            self._simulation.seen["copies"] += 1
            copy = record._replace(headers=[*record.headers, COPY_HEADER])
            self._clock.after(self._rng.choice([0, 0.5, 5, 30]), self._log.append, [copy])

    def on_taken_ahead(self, host):
        """Such ranges soon close, so chance alone would seldom leave them to another owner."""
        seen = self._simulation.seen
        is_stormy = self._clock.elapsed < 2 * self._storm_seconds
        if is_stormy and seen["faults aimed at ranges"] < 2 and self._rng.random() < 0.4:
            seen["faults aimed at ranges"] += 1
            group = next(g for g in self._simulation.groups if g.service.name == host.service.name)
            self._clock.after(0, self._strike_at, pick(self._rng, _TAKEOVERS), group)

    def _strike(self):
        self._strike_at(pick(self._rng, self._weights), self._rng.choice(self._simulation.groups))

    def _strike_at(self, kind, group):
        if group.alive:
            worker = self._rng.choice(group.alive)
            self._simulation.seen[kind] += 1
            self._clock.note(worker.name, "FAULT:", kind)
            getattr(self, f"_{kind}")(worker)

    def _upgrade(self, group):
        self._simulation.seen["upgrades"] += 1
        self._clock.note(group.service.name, "gets its history topic")
        group.has_history = True
        for worker in group.alive:
            self._clock.after(self._rng.uniform(0, 5), self._roll_worker, worker)

    def _crash(self, worker):
        worker.die("killed")

    def _lose_commit(self, worker):
        worker.before_commit = lambda: worker.die("killed with a commit on its way")

    def _doubt_commit(self, worker):
        worker.after_commit = lambda: worker.die("killed before it heard that it had committed")

    def _stall(self, worker):
        seconds = self._rng.uniform(0, 4 * SESSION_SECONDS)
        self._clock.note(worker.name, f"stalls for {seconds:.1f} s")
        worker.stalled_until = max(worker.stalled_until, self._log.now + seconds)
        worker.go_unheard(seconds)
        worker.has_stalled |= seconds > SESSION_SECONDS / 2
        worker.wake()
        if seconds > SESSION_SECONDS:
            self._clock.after(SESSION_SECONDS, worker.group.evict, worker)

    def _evict(self, worker):
        worker.is_unaware = True
        worker.group.evict(worker)

    def _hang_commit(self, worker):
        def give_up_on_it():
            worker.recover("its commit hangs")
            return self._rng.choice([0, self._rng.uniform(0, 3)])  # until it reaches Kafka

        worker.before_commit = give_up_on_it

    def _fail_commit(self, worker):
        worker.after_commit = lambda: worker.recover("it did not hear that it had committed")

    def _pause_broker(self, worker):
        """For one service. Its workers lose their sessions, and their handlers go on."""
        group, seconds = worker.group, self._rng.uniform(1, 30)
        for each in group.processes:
            each.cut_off_until = max(each.cut_off_until, self._log.now + seconds)
        group.paused_until = max(group.paused_until, self._log.now + seconds)
        for member in group.alive:
            member.later(0, member.lose_touch)

    def _die_draining(self, worker):
        self._roll_worker(worker)
        self._clock.after(self._rng.uniform(0, 5), worker.die, "killed within its grace period")

    def _lose_announcements(self, worker):
        worker.go_unheard(self._rng.uniform(0, 10))

    def _stall_in_commit(self, worker):
        worker.before_commit = lambda: self._stall(worker)

    def _rebalance(self, worker):
        worker.group.rebalance()

    def _add_worker(self, worker):
        worker.group.start_worker()

    def _roll_worker(self, worker):
        worker.leaving = True
        worker.group.rebalance()
        self._clock.after(self._rng.uniform(0, 2), worker.group.start_worker)

    def _lag(self, worker):
        seconds, lane = (
            self._rng.uniform(0, 20),
            self._rng.choice(["replies", "control", "requests"]),
        )
        for partition in range(worker.group.partitions):
            topic = self._log.topics.of(worker.group.service.name, lane)
            worker.lagging_until[topic, partition] = self._log.now + seconds
        worker.later(seconds, worker.wake)

    def _compact(self, worker):
        self._compact_changelogs(worker.group)
        self._roll_worker(worker)  # so that someone reads it

    def _compact_changelogs(self, group):
        for changelog in "state", "history":
            for partition in range(group.partitions):
                self._log.compact(self._log.topics.of(group.service.name, changelog), partition)

    def _long_absence(self, worker):
        """A machine comes back with its disk, after Kafka has dropped deletions that it lacks."""
        group, kept = worker.group, self._log.deletions_kept_seconds
        worker.die("its machine went away")
        group.idle_machines.remove(worker.machine)
        for seconds in 15, 16 + kept:
            self._clock.after(seconds, self._compact_changelogs, group)
        self._clock.after(17 + kept, group.start_worker, worker.machine)

    def _foreign_disk(self, worker):
        """Another service's store has rows and offsets that look as good as this one's would."""
        others = [group for group in self._simulation.groups if group is not worker.group]
        for other in self._rng.choice(others).alive[:1]:
            store = MemoryStore(other.machine.store.values)
            worker.group.start_worker(Machine(worker.machine.clock_skew, store))

    def _turn_clock_back(self, worker):
        seconds = self._rng.uniform(0, 5)
        worker.host.clock_skew -= seconds
        worker.go_unheard(seconds)

    def _resize(self, worker):
        """Part of it, then some more traffic, and then all of it again."""
        group = worker.group
        if group.has_history and not group.down:
            before, after = group.partitions, group.partitions + self._rng.randint(1, 2)
            resize = Resize(self._simulation.log, group.service, before, after)

            def run(most_writes):
                self._clock.note(group.service.name, "is resized to", after, "; cut:", most_writes)
                self._simulation.seen["writes of resizes"] += resize.run(most_writes)
                self._simulation.takes.on_resized(group.service.name)

            self._clock.after(1, run, self._rng.randrange(20))
            self._clock.after(SESSION_SECONDS, run, None)
            self._outage(worker)

    def _outage(self, worker):
        group = worker.group
        if not group.down:
            group.down = True
            for each in list(group.processes):
                if each.state == "draining":  # it outlasts the rest, and maybe a resize
                    each.go_unheard(20)
                else:
                    each.die("its whole service went down")
            self._simulation.on_outage_changed()
            self._clock.after(self._rng.uniform(SESSION_SECONDS, 20), self._end_outage, group)

    def _end_outage(self, group):
        group.down = False
        self._simulation.on_outage_changed()
        name = group.service.name
        if self._rng.random() < 0.7:
            self._clock.note(name, "has lost the offsets of its input topics")
            self._simulation.seen["expired offsets"] += 1
            for workflow in group.service._workflows:
                for partition in range(self._log.partitions):
                    self._log.committed.pop((name, input_of(workflow), partition), None)
                    self._simulation.takes.on_expired(input_of(workflow), partition)
