"""Tells the registry when a worker is recovering or isolating suspects, and what it has outlived.

Operators read the first two. The last clears the work that was open when the worker was evicted,
so it is repeated until the worker has read it back.
"""

from collections.abc import Callable

from callmesh.core.state.world import World
from callmesh.protocol.limits import MAX_LIVES_TOLD
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Condition

_LOOK_SECONDS = 1.0
_REPEAT_SECONDS = 5.0
_TIMER = None, "condition", None


class ConditionReport:
    def __init__(self, world: World, count_suspects: Callable[[], int]) -> None:
        self.recovering: str | None = None
        self._world = world
        self._count_suspects = count_suspects
        self._unheard: list[str] = []
        self._told: list[str] = []
        self._told_at = 0.0

    @property
    def current(self) -> Condition:
        world = self._world
        return Condition(
            service=world.service.name,
            worker=world.layout.worker_id,
            at=world.now,
            recovering=self.recovering,
            suspects=self._count_suspects(),
            # Others' too, since compaction keeps only the service's last record.
            outlived=[*world.directory.outlived, *self._unheard][-MAX_LIVES_TOLD:],
        )

    def on_recovery(self, cause: str, outlived: str) -> None:
        self.recovering = cause
        self._unheard = [*self._unheard, outlived][-MAX_LIVES_TOLD:]
        self._look()

    def look_for_suspects(self) -> None:
        if self._world.handler_timers.when(_TIMER) is None and self._count_suspects():
            self._look()

    def say_goodbye(self) -> None:
        self.recovering, self._count_suspects = None, lambda: 0
        self._look()

    def _look(self) -> None:
        world = self._world
        self._unheard = [life for life in self._unheard if life not in world.directory.outlived]
        condition = self.current
        is_stale = bool(condition.notes) and world.now >= self._told_at + _REPEAT_SECONDS
        if self._unheard or is_stale or condition.notes != self._told:
            self._told, self._told_at = condition.notes, world.now
            record = Record(world.topics.registry, 0, condition.key.encode(), condition.encode())
            world.effects.announcements.append(record)
        when = world.now + _LOOK_SECONDS if self._unheard or condition.notes else None
        world.handler_timers.set(_TIMER, when, self._look)
