"""How much of a worker's memory its runs take. Both shares are bounded, in runs and in bytes.

A run that has work under way holds one of its workflow's places. One that only waits is resting,
and the longest resting are left to their rows on disk.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable

from callmesh.core.runs.run import Run
from callmesh.core.state.world import World

MAX_ACTIVE_BYTES = 128_000_000  # for each workflow
_MAX_RESTING_BYTES = 64_000_000
_EVICTIONS_PER_STEP = 16


class Room:
    def __init__(self, world: World) -> None:
        self.active: Counter[str] = Counter()  # by workflow
        self.queued: set[Run] = set()  # resting, and not begun
        self._world = world
        self._active_bytes: Counter[str] = Counter()
        self._places: dict[Run, int] = {}
        self._resting: OrderedDict[Run, tuple[int, Callable[[Run], None]]] = OrderedDict()
        self._resting_bytes = 0

    def is_full(self, workflow: str) -> bool:
        is_crowded = self.active[workflow] >= self._world.service.max_active_runs
        return is_crowded or self._active_bytes[workflow] >= MAX_ACTIVE_BYTES

    def has_place(self, run: Run) -> bool:
        return run in self._places

    def give_place(self, run: Run, size: int) -> None:
        if (before := self._places.get(run)) is None:
            self.remove(run)
            self.active[run.id[0]] += 1
            self._world.tenants.enter(run.id[0], run.row.request.tenant)
        self._places[run] = size
        self._active_bytes[run.id[0]] += size - (before or 0)

    def rest(self, run: Run, evict: Callable[[Run], None]) -> None:
        """`evict` may leave the run where it is. It then rests again when it can go."""
        self.remove(run)
        if run.is_queued:
            self.queued.add(run)
        if self._world.table.has_history:
            self._resting[run] = run.size, evict
            self._resting_bytes += run.size
            self._evict_soon()

    def remove(self, run: Run) -> None:
        if (size := self._places.pop(run, None)) is not None:
            self.active[run.id[0]] -= 1
            self._world.tenants.leave(run.id[0], run.row.request.tenant)
            self._active_bytes[run.id[0]] -= size
        elif resting := self._resting.pop(run, None):
            self._resting_bytes -= resting[0]
        self.queued.discard(run)

    @property
    def _is_crowded(self) -> bool:
        too_many = len(self._resting) > self._world.layout.max_runs_in_memory
        return too_many or self._resting_bytes > _MAX_RESTING_BYTES

    def _evict_soon(self) -> None:
        chores, chore = self._world.chores, (None, "evict", None)
        if self._is_crowded and chores.when(chore) is None:
            chores.set(chore, self._world.now, self._evict)

    def _evict(self) -> None:
        for _ in range(_EVICTIONS_PER_STEP):
            if not self._is_crowded or self._world.is_batch_full:
                break
            run, (size, evict) = self._resting.popitem(last=False)
            self._resting_bytes -= size
            evict(run)
        self._evict_soon()
