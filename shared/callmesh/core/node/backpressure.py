"""Which topics a worker leaves unread, so that a backlog stays in Kafka.

A full workflow holds back only its own input topic. The requests topic is shared, so it is read on,
and what cannot begin waits on disk. It is held only when no capability has room, or when one has
filled its share of the disk. Replies and control are never held: open work needs them to end.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.runs.room import Room
from callmesh.core.serving.lines import Lines
from callmesh.core.state.world import World
from callmesh.definitions import WorkflowDefinition

_BYTES_PER_QUEUED = 4000  # the bounds on disk are in bytes too: this many for each request allowed
# Format 1 keeps the runs that wait for their turn in memory.
_MAX_QUEUED_IN_MEMORY = 10_000


class Backpressure:
    def __init__(
        self,
        world: World,
        lines: Lines,
        room: Room,
        scheduler: Scheduler,
        readers: Mapping[str, Sequence[WorkflowDefinition]],
    ) -> None:
        # These three are as of the last cut.
        self.queued: Counter[str] = Counter()  # on disk, by capability
        self.overflowing: set[str] = set()
        self.at_bound: set[str] = set()
        self._world = world
        self._lines = lines
        self._room = room
        self._scheduler = scheduler
        self._readers = readers
        self._capabilities = [*world.service._workflows, *world.service._agents]
        self._has_many_deferred = False

    def recount(self) -> None:
        self.queued, deferred, layout = Counter(), 0, self._world.layout
        queued_bytes: Counter[str] = Counter()
        for partition in self._world.table.partitions.values():
            for name, (count, size) in partition.state.tallies.items():
                if name.startswith("deferred/"):
                    deferred += _weight(count, size)
                elif name.startswith("queued/"):
                    self.queued[name.removeprefix("queued/")] += count
                    queued_bytes[name.removeprefix("queued/")] += size
        weights = {name: _weight(count, queued_bytes[name]) for name, count in self.queued.items()}
        self.overflowing = {name for name in weights if weights[name] >= layout.overflow_at}
        self.at_bound = {name for name in weights if weights[name] >= layout.max_queued}
        self._has_many_deferred = deferred >= layout.max_deferred

    def holds(self, topic: str) -> bool:
        """For the requests topic, or an input topic."""
        if self._has_many_deferred or self.holds_requests():  # an input record becomes a request
            return True
        if topic not in self._readers:
            return False
        told = self._world.directory.overflowing
        names = [workflow.capability.name for workflow in self._readers[topic]]
        return all(name in told or self.is_full(name) for name in names)

    def is_stopped(self, topic: str) -> bool:
        """Whether no record of it can be taken, even to wait on disk."""
        if self._has_many_deferred or self.at_bound:
            return True
        told = self._world.directory.overflowing
        names = [workflow.capability.name for workflow in self._readers.get(topic, ())]
        return bool(names) and all(name in told or name in self.overflowing for name in names)

    def is_full(self, capability: str) -> bool:
        if capability in self.overflowing or self._lines.is_backed_up(capability):
            return True
        is_paused = capability in self._world.directory.paused
        return is_paused and self.queued[capability] >= self._world.service.max_active_runs

    def holds_up_others(self, capability: str) -> bool:
        is_shared = len(self._capabilities) > 1 or self._world.service._adopt is not None
        return is_shared and (capability in self.at_bound or not self._world.table.has_history)

    def holds_requests(self) -> bool:
        service = self._world.service
        if not self._world.table.has_history:
            return len(self._room.queued) >= _MAX_QUEUED_IN_MEMORY or any(
                map(self._lines.gate.is_full, [*service._workflows, *self._scheduler.capabilities])
            )
        if self.at_bound:
            return True
        is_known = bool(self._capabilities) and service._adopt is None
        return is_known and all(map(self.is_full, self._capabilities))


def _weight(count: int, size: int) -> int:
    return max(count, size // _BYTES_PER_QUEUED)
