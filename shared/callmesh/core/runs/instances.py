"""The bounded set of runs whose code is in memory. Any other is replayed when it next wakes."""

from collections import OrderedDict

from callmesh.core.runs.run import Run
from callmesh.core.state.transfers import Transfers
from callmesh.core.workflow.instance import Instance

# Of their rows and journals, which is about what their code has been given.
_MAX_BYTES = 256_000_000
# Of their big values. It is a bound of its own, or any small run would push out a big one.
_MAX_BIG_BYTES = 256_000_000


class Instances:
    """By row key, so that a run which is briefly dormant, in its line, needs no replay."""

    def __init__(self, capacity: int, transfers: Transfers) -> None:
        self._transfers = transfers
        self._with_big: dict[tuple[int, str], tuple[Run, int]] = {}
        self._capacity = capacity
        self._live: OrderedDict[tuple[int, str], tuple[Instance, int]] = OrderedDict()
        self._bytes = 0
        self._fetching: dict[tuple[int, str], Instance] = {}

    def take(self, run: Run) -> Instance | None:
        return self._pop((run.partition, run.key))

    def keep(self, run: Run, instance: Instance) -> None:
        self._live[run.partition, run.key] = instance, run.size
        self._bytes += run.size
        if instance.blobs.bytes:
            self._make_room_for(run, instance.blobs.bytes)
        while len(self._live) > self._capacity or (
            self._bytes > _MAX_BYTES and len(self._live) > 1
        ):
            self._close(next(iter(self._live)))

    def keep_for_blob(self, run: Run, instance: Instance) -> None:
        """One that has been let in stays, or its replay would begin again at each big value."""
        if self._transfers.has_let_in(run):
            self._fetching[run.partition, run.key] = instance
            self._make_room_for(run, instance.blobs.bytes)
        else:
            self.keep(run, instance)

    def discard(self, run: Run) -> None:
        self._close((run.partition, run.key))

    def drop(self, partition: int) -> None:
        for name in [name for name in (*self._live, *self._fetching) if name[0] == partition]:
            self._close(name)

    def _make_room_for(self, run: Run, size: int) -> None:
        total = size + sum(held for _, held in self._with_big.values())
        for name, (other, held) in list(self._with_big.items()):
            if total <= _MAX_BIG_BYTES:
                break
            if not self._transfers.has_let_in(other):
                self._close(name)
                total -= held
        self._with_big[run.partition, run.key] = run, size

    def _pop(self, name: tuple[int, str]) -> Instance | None:
        instance, size = self._live.pop(name, (None, 0))
        self._bytes -= size
        self._with_big.pop(name, None)
        return instance or self._fetching.pop(name, None)

    def _close(self, name: tuple[int, str]) -> None:
        if instance := self._pop(name):
            instance.close()
