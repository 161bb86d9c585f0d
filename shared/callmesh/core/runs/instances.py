"""The bounded set of runs whose code is in memory. Any other is replayed when it next wakes."""

from collections import OrderedDict

from callmesh.core.runs.run import Run
from callmesh.core.workflow.instance import Instance

# Of their rows and journals, which is about what their code has been given.
_MAX_BYTES = 256_000_000


class Instances:
    """By row key, so that a run which is briefly dormant, in its line, needs no replay."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._live: OrderedDict[tuple[int, str], tuple[Instance, int]] = OrderedDict()
        self._bytes = 0

    def take(self, run: Run) -> Instance | None:
        return self._pop((run.partition, run.key))

    def keep(self, run: Run, instance: Instance) -> None:
        self._live[run.partition, run.key] = instance, run.size
        self._bytes += run.size
        while len(self._live) > self._capacity or (
            self._bytes > _MAX_BYTES and len(self._live) > 1
        ):
            self._close(next(iter(self._live)))

    def discard(self, run: Run) -> None:
        self._close((run.partition, run.key))

    def drop(self, partition: int) -> None:
        for name in [name for name in self._live if name[0] == partition]:
            self._close(name)

    def _pop(self, name: tuple[int, str]) -> Instance | None:
        instance, size = self._live.pop(name, (None, 0))
        self._bytes -= size
        return instance

    def _close(self, name: tuple[int, str]) -> None:
        if instance := self._pop(name):
            instance.close()
