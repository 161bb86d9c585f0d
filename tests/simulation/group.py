"""A service's consumer group, as the broker keeps it: members, generations and the fence."""

import itertools

from simulation.machines import Machine
from simulation.worker import Worker

SESSION_SECONDS = 3.0


class Group:
    def __init__(self, simulation, service):
        self.service = service
        self.members = []
        self.processes = []  # also those that are evicted, or draining
        self.generation = 0
        self.rebalancing = False
        self.down = False  # nothing restarts, and callers hear no heartbeat
        self.paused_until = 0.0
        self.has_history = simulation.rng.random() < 0.8  # or it is upgraded along the way
        self.began_upgraded = self.has_history
        self.idle_machines = []
        self._simulation = simulation
        self._clock = simulation.clock
        self._numbers = itertools.count(1)

    @property
    def partitions(self):
        return self._simulation.log.partitions_of(self.service.name)

    @property
    def alive(self):
        return [member for member in self.members if member.state != "dead"]

    @property
    def is_upgraded(self):
        """Whether no worker of it is in format 1, or ever will be."""
        return self.has_history and all(each.host.table.has_history for each in self.processes)

    def deploy(self, services):
        """Replaces its workers with one that has its code from among these."""
        self.service = next(each for each in services if each.name == self.service.name)
        for worker in self.processes:
            worker.leaving = True
        self.start_worker()

    def accepts(self, worker, generation):
        """The fence."""
        return worker in self.members and generation == self.generation

    def start_worker(self, machine=None):
        if self.down or self._simulation.log.now < self.paused_until:
            self._clock.after(SESSION_SECONDS, self.start_worker, machine)
            return
        name = f"{self.service.name}-{next(self._numbers)}"
        self._clock.note(name, "starts")
        worker = Worker(self._simulation, self, name, machine or self._find_machine())
        self.processes.append(worker)
        self.join(worker)

    def join(self, worker):
        self.members.append(worker)
        self.rebalance()

    def evict(self, worker):
        """It goes on for a moment, unless the fence tells it sooner."""
        self.remove(worker)
        worker.later(self._simulation.rng.uniform(0, 1), worker.learn_of_eviction)

    def _find_machine(self):
        simulation, rng = self._simulation, self._simulation.rng
        if not self.idle_machines:
            return Machine(rng.uniform(-simulation.skew, simulation.skew))
        machine = self.idle_machines.pop(rng.randrange(len(self.idle_machines)))
        simulation.seen[f"disks {machine.survive(rng)}"] += 1
        return machine

    def replace(self, worker):
        """The broker misses a dead worker only after its session. Its successor may come sooner."""
        self._clock.after(SESSION_SECONDS, self.remove, worker)
        self._clock.after(self._simulation.rng.uniform(0, 2 * SESSION_SECONDS), self.start_worker)

    def remove(self, worker):
        if worker in self.members:
            self._clock.note(worker.name, "is out of the group")
            self.members.remove(worker)
            self.rebalance()

    def rebalance(self):
        self.rebalancing = True
        for member in self.members:
            member.wake()
        self.assign_if_all_let_go()

    def assign_if_all_let_go(self):
        members, rng = self.members, self._simulation.rng
        if not (self.rebalancing and members and all(m.state == "waiting" for m in members)):
            return
        self.rebalancing = False
        self.generation += 1
        if rng.random() < 0.5:
            rng.shuffle(members)
        partitions = range(self.partitions)
        for place, member in enumerate(members):
            member.on_assigned(self.generation, partitions[place :: len(members)])
