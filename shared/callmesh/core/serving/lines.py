"""Work that waits on disk for its capability to have room, oldest first.

Each capability has lines of its own, so one that is stuck holds back nothing else. A sleeping run
is in its line already, under the time when it wakes. So a million that wake together stay on disk,
and are let in one by one, as new runs are.

A run that another run has called, and that still counts as that caller's work, needs no room. Its
caller holds a place for both, and if every place were held so, none would ever come free.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, get_args

from callmesh.core.state.indexed_rows import Entry
from callmesh.core.state.indexes import time_in
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.world import World
from callmesh.protocol.rows import Line

_NEED_ROOM: tuple[Line, ...] = "woken", "new", "job"
_WAIT_OUT_A_PAUSE: tuple[Line, ...] = "called", "new"


class _Source(NamedTuple):
    state: PartitionState
    admit: Callable[[str], None]


class Lines:
    """One worker's."""

    def __init__(self, world: World, is_full: Callable[[str], bool]) -> None:
        self.is_full = is_full
        self._world = world
        self._sources: dict[int, _Source] = {}
        # The partitions that may have work whose time has come, by capability and line.
        self._ready: dict[str, dict[str, dict[int, None]]] = {}

    def add(self, state: PartitionState, admit: Callable[[str], None]) -> None:
        """`admit` is given a row's key, and must take the row out of its line."""
        self._sources[state.partition] = _Source(state, admit)
        for index in state.table.state.tallies:
            if index.startswith("line/"):
                state.set_chore(index, 0, partial(self.note, state.partition, index, 0))

    def drop(self, partition: int) -> None:
        del self._sources[partition]

    def note(self, partition: int, index: str, ready_at: float) -> None:
        if ready_at > self._world.now:
            again = partial(self.note, partition, index, 0)
            self._sources[partition].state.set_chore(index, ready_at, again)
        else:
            _, line, capability = index.split("/")
            self._ready.setdefault(capability, {}).setdefault(line, {})[partition] = None

    def must_wait(self, capability: str, line: Line) -> bool:
        """Whether work that has just become ready must join that line."""
        if not self._world.table.has_history:
            return False  # format 1 cannot say that work is dormant
        if self._is_shut(capability, line):
            return True
        ahead: tuple[Line, ...] = ("woken", line) if line == "new" else (line,)
        return capability in self._ready and any(self._first(capability, each) for each in ahead)

    @property
    def has_any_ready(self) -> bool:
        return bool(self._ready)

    def is_backed_up(self, capability: str) -> bool:
        if self.is_full(capability):
            return True
        return capability in self._ready and self._next_for(capability) is not None

    def admit_one(self) -> bool:
        """Capabilities take turns."""
        for capability in list(self._ready):
            if found := self._next_for(capability):
                self._ready[capability] = self._ready.pop(capability)
                entry, partition = found
                self._sources[partition].admit(entry.key)
                return True
        return False

    def _is_shut(self, capability: str, line: Line) -> bool:
        is_paused = line in _WAIT_OUT_A_PAUSE and capability in self._world.directory.paused
        return is_paused or (line in _NEED_ROOM and self.is_full(capability))

    def _next_for(self, capability: str) -> tuple[Entry, int] | None:
        for line in get_args(Line):
            is_ready = line in self._ready.get(capability, ())
            if is_ready and not self._is_shut(capability, line):  # noqa: SIM102
                if found := self._first(capability, line):
                    return found
        return None

    def _first(self, capability: str, line: Line) -> tuple[Entry, int] | None:
        lines = self._ready.get(capability, {})
        if line not in lines:
            return None
        index, firsts = f"line/{line}/{capability}", []
        for partition in list(lines[line]):
            source = self._sources.get(partition)
            entry = source and source.state.table.state.first(index)
            if entry and time_in(entry.sort_key) <= self._world.now:
                firsts.append((entry, partition))
                continue
            del lines[line][partition]
            if entry:
                self.note(partition, index, time_in(entry.sort_key))
        if not firsts:
            del lines[line]
            if not lines:
                del self._ready[capability]
        return min(firsts, default=None)
