"""Holds workers to the promise that a running call is not begun again, and to their concurrency."""

from collections import Counter

from callmesh.core.agents.job import job_key
from simulation.features import tenant_of
from simulation.violation import require


class Repeats:
    """An attempt is safe from its worker's next commit until its own end is committed.

    It stops being so only if its handler is stopped, or its worker dies or cannot be heard. And a
    worker that has been evicted, and has no reason to think so, may begin anything that it reads.
    """

    def __init__(self, seen):
        self._seen = seen
        self._attempts = {}  # by row key and turn: the worker, the execution, and the batch
        self._committed = {}  # each life's last batch
        self._slots = Counter()
        self._slots_of = {}  # by execution: its agent's, and its tenant's

    def on_begun(self, worker, begin):
        world, name = worker.host.core._world, begin.agent.capability.name
        self._slots_of[begin.execution] = [(worker, name)]
        self._slots[worker, name] += 1
        require(self._slots[worker, name] <= begin.agent.concurrency, name, "has too many running")
        if (fairness := begin.agent.fairness) and fairness.concurrency:
            slot = worker, name, tenant_of(begin.requests[0].input)
            self._slots_of[begin.execution].append(slot)
            self._slots[slot] += 1
            require(self._slots[slot] <= fairness.concurrency, slot[1:], "has too many running")
            self._seen["tenants at their concurrency"] += self._slots[slot] == fairness.concurrency
        for request in begin.requests:
            attempt = job_key(request), request.turn
            if earlier := self._attempts.pop(attempt, None):
                first, _, life, batch = earlier
                is_safe = self._committed.get(life, -1) >= batch and not worker.is_unaware
                require(not is_safe, attempt, "begins again, though", first.name, "has run it")
            elif world.has_leases and not worker.is_unheard:
                self._attempts[attempt] = worker, begin.execution, world.life, world.batch

    def on_committed(self, life, batch):
        self._committed[life] = batch

    def on_finished(self, execution):
        self._slots.subtract(self._slots_of.pop(execution))

    def on_stopped(self, execution):
        self._forget(lambda _, attempt: attempt[1] == execution)

    def on_ended(self, key):
        self._forget(lambda name, _: name[0] == key)

    def excuse(self, worker):
        self._forget(lambda _, attempt: attempt[0] is worker)

    def _forget(self, matches):
        self._attempts = {n: each for n, each in self._attempts.items() if not matches(n, each)}
