"""Whether a capability has room in this worker, be it a workflow or an agent."""

from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.runs.room import Room
from callmesh.core.state.turns import Share
from callmesh.core.state.world import World
from callmesh.protocol.rows import Line


class WorkerGate:
    def __init__(self, world: World, room: Room, scheduler: Scheduler) -> None:
        self._world = world
        self._room = room
        self._scheduler = scheduler

    def is_full(self, capability: str) -> bool:
        return self._room.is_full(capability) or self._scheduler.is_full(capability)

    def is_shut(self, capability: str) -> bool:
        return self._room.is_full(capability) or self._scheduler.is_shut(capability)

    def is_held(self, capability: str, line: Line, share: Share) -> bool:
        if line == "job":
            return self._scheduler.has_enough_of(capability, share)
        tenants, now = self._world.tenants, self._world.now
        is_start = line == "new"
        return line != "called" and tenants.is_limited(
            capability, share.tenant, now, is_start=is_start
        )
