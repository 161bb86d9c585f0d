"""Holds workers to the promise that a running call is not begun again, and to their concurrency."""

from collections import Counter

from callmesh.core.agents.job import job_key
from simulation.violation import require


class Repeats:
    """An attempt is safe from its worker's next commit until its own end is committed.

    It stops being so only if its handler is stopped, or its worker dies or cannot be heard. And a
    worker that has been evicted, and has no reason to think so, may begin anything that it reads.
    """

    def __init__(self):
        self._attempts = {}  # by row key and turn: the worker, the execution, and the batch
        self._committed = {}  # each life's last batch
        self._slots = Counter()
        self._agent_of = {}

    def on_begun(self, worker, begin):
        world, name = worker.host.core._world, begin.agent.capability.name
        self._agent_of[begin.execution] = worker, name
        self._slots[worker, name] += 1
        require(self._slots[worker, name] <= begin.agent.concurrency, name, "has too many running")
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
        self._slots[self._agent_of.pop(execution)] -= 1

    def on_stopped(self, execution):
        self._forget(lambda _, attempt: attempt[1] == execution)

    def on_ended(self, key):
        self._forget(lambda name, _: name[0] == key)

    def excuse(self, worker):
        self._forget(lambda _, attempt: attempt[0] is worker)

    def _forget(self, matches):
        self._attempts = {n: each for n, each in self._attempts.items() if not matches(n, each)}
