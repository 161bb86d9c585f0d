"""An open run, and the bounded set of runs whose code is in memory."""

from collections import OrderedDict
from typing import Literal

from callmesh.core.state.partition_state import PartitionState
from callmesh.core.workflow.instance import Instance
from callmesh.core.workflow.journal import Journal
from callmesh.protocol.lifecycles import RUN, RunMove, RunPhase
from callmesh.protocol.rows import RunRow


class Run:
    __slots__ = ("_instances", "_row", "_state", "id", "journal", "key", "load", "phase")

    def __init__(
        self, state: PartitionState, instances: "Instances", key: str, row: RunRow
    ) -> None:
        self.key = key
        self.id = row.request.capability, row.request.call_id
        self.journal = Journal(state, key)
        self.phase: RunPhase = "queued"
        self.load = 0
        self._state = state
        self._instances = instances
        self._row: RunRow | None = row

    def move(self, move: RunMove) -> None:
        self.phase = RUN.after(self.phase, move)

    @property
    def open(self) -> bool:
        """Timers and callbacks can outlive a run, and must do nothing once this is false."""
        return self.phase not in ("ended", "unloaded")

    @property
    def begun(self) -> bool:
        return self.phase in ("begun", "quarantined")

    @property
    def row(self) -> RunRow:
        """Keep no reference past a step: the next may have another copy."""
        if self._row is None:
            self._row = self._state.read(self.key, RunRow)
            self._instances.shrink_later(self)
        return self._row

    @property
    def halt(self) -> Literal["parked", "paused"] | None:
        """Decodes nothing, so it can be asked of every run."""
        if self._row is None:
            return None
        return "parked" if self._row.parked else "paused" if self._row.paused else None

    def shrink(self) -> None:
        """Leaves the row to the table, where it takes a quarter of the memory."""
        if self.open and self.begun and not self.halt:
            self._row = None


class Instances:
    """A run that was pushed out, or never loaded, is replayed when it next wakes."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._live: OrderedDict[Run, Instance] = OrderedDict()
        self._to_shrink: list[Run] = []

    def take(self, run: Run) -> Instance | None:
        return self._live.pop(run, None)

    def keep(self, run: Run, instance: Instance) -> None:
        self._live[run] = instance
        if len(self._live) > self._capacity:
            oldest, instance = self._live.popitem(last=False)
            instance.close()
            self.shrink_later(oldest)

    def discard(self, run: Run) -> None:
        if instance := self.take(run):
            instance.close()

    def shrink_later(self, run: Run) -> None:
        self._to_shrink.append(run)

    def shrink_resting(self) -> None:
        """Only between steps, when every row in memory is as the table has it."""
        while self._to_shrink:
            if (run := self._to_shrink.pop()) not in self._live:
                run.shrink()
