"""Work that waits on disk for its capability to have room.

Each capability has lines of its own, so one that is stuck holds back nothing else. Within a line,
shares take turns, and each share's work goes oldest first. A sleeping run is in its line already,
under the time when it wakes. So a million that wake together stay on disk, and are let in one by
one, as new runs are.

A run that another run has called, and that still counts as that caller's work, needs no room. Its
caller holds a place for both, and if every place were held so, none would ever come free.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol, cast

from callmesh.core.state.indexed_rows import Entry
from callmesh.core.state.indexes import SHARED_LINES, line_index, time_in
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.turns import COMMON, Share, Turns
from callmesh.core.state.world import World
from callmesh.protocol.rows import Line

_NEED_ROOM: tuple[Line, ...] = "woken", "new", "job"
_WAIT_OUT_A_PAUSE: tuple[Line, ...] = "called", "new"
_IN_ORDER: tuple[Line, ...] = "woken", "called", "new", "job"


class Gate(Protocol):
    def is_full(self, capability: str) -> bool: ...

    def is_shut(self, capability: str) -> bool:
        """Whether it has no room for any share. One that is only full may have some."""

    def is_held(self, capability: str, line: Line, share: Share) -> bool:
        """Whether that share must wait for its own work, and so for `Holds.release`."""


class _Source(NamedTuple):
    state: PartitionState
    admit: Callable[[str], None]


class _Next(NamedTuple):
    entry: Entry
    partition: int
    line: Line
    share: Share


class _Ready(NamedTuple):
    """The shares of one line whose time may have come, and the partitions that have their work."""

    turns: Turns
    partitions: dict[Share, dict[int, None]]


class Lines:
    """One worker's."""

    def __init__(self, world: World, gate: Gate) -> None:
        self.gate = gate
        self._world = world
        self._sources: dict[int, _Source] = {}
        self._ready: dict[str, dict[Line, _Ready]] = {}  # by capability
        self._last_served: dict[str, Line] = {}

    def add(self, state: PartitionState, admit: Callable[[str], None]) -> None:
        """`admit` is given a row's key, and must take the row out of its line."""
        self._sources[state.partition] = _Source(state, admit)
        for index in state.table.state.tallies:
            if index.startswith("line/"):
                state.set_chore(index, 0, partial(self.note, state.partition, index, 0))
        self._find_shares(state, "")

    def _find_shares(self, state: PartitionState, after: str) -> None:
        if after:
            self.note(state.partition, after, 0)
        if index := state.table.state.next_index(SHARED_LINES, after):
            state.set_chore("find shares", 0, partial(self._find_shares, state, index))

    def drop(self, partition: int) -> None:
        del self._sources[partition]

    def note(self, partition: int, index: str, ready_at: float) -> None:
        if ready_at > self._world.now:
            again = partial(self.note, partition, index, 0)
            self._sources[partition].state.set_chore(index, ready_at, again)
            return
        _, line, capability, *text = index.split("/", 3)
        lines, share = (
            self._ready.setdefault(capability, {}),
            Share.parse(*text) if text else COMMON,
        )
        if (ready := lines.get(cast(Line, line))) is None:
            ready = lines[cast(Line, line)] = _Ready(Turns(capability, self._world.holds), {})
        ready.turns.add(share)
        ready.partitions.setdefault(share, {})[partition] = None

    def must_wait(self, capability: str, line: Line, share: Share) -> bool:
        """Whether work that has just become ready must join that line."""
        if not self._world.table.has_history:
            return False  # format 1 cannot say that work is dormant
        if self.is_shut(capability, line) or self.gate.is_held(capability, line, share):
            return True
        ahead: tuple[Line, ...] = ("woken", line) if line == "new" else (line,)
        return capability in self._ready and any(self._first(capability, each) for each in ahead)

    def place_for(self, capability: str, line: Line, share: Share) -> str | None:
        """For `Dormancy.share`. Past a bound, further shares wait with the common one."""
        ready = self._ready.get(capability, {}).get(line)
        shares = ready.partitions if ready else {}
        has_room = share in shares or len(shares) < self._world.layout.max_shares
        # One that is held would come to the front of the common share again and again.
        return share.text_if_own if has_room or self.gate.is_held(capability, line, share) else None

    @property
    def has_any_ready(self) -> bool:
        return bool(self._ready)

    def has_any(self, capability: str, line: Line, share: Share) -> bool:
        """If so, `Holds.release` is called by the time that it has none."""
        ready = self._ready.get(capability, {}).get(line)
        return ready is not None and share in ready.partitions

    def count_shares(self, capability: str) -> int:
        return sum(len(ready.partitions) for ready in self._ready.get(capability, {}).values())

    def has_next(self, capability: str) -> bool:
        """Whether some work of it could be let in now."""
        return capability in self._ready and self._next_for(capability) is not None

    def is_backed_up(self, capability: str) -> bool:
        return self.gate.is_full(capability) or self.has_next(capability)

    def is_shut(self, capability: str, line: Line) -> bool:
        is_paused = line in _WAIT_OUT_A_PAUSE and capability in self._world.directory.paused
        return is_paused or (line in _NEED_ROOM and self.gate.is_shut(capability))

    def admit_one(self) -> bool:
        """Capabilities take turns."""
        for capability in list(self._ready):
            if found := self._next_for(capability):
                lines = self._ready[capability] = self._ready.pop(capability)
                lines[found.line].turns.note_served(found.share)
                self._last_served[capability] = found.line
                self._sources[found.partition].admit(found.entry.key)
                # At once, so that its next can come from Kafka in time for its next turn.
                if self.has_any(capability, found.line, found.share):
                    self._first_of(capability, found.line, found.share)
                return True
        return False

    def waiting(self, most_each: int) -> Iterator[tuple[str, Line, Share, list[Entry]]]:
        """For operators: the oldest of each share's work on each partition."""
        for capability, lines in self._ready.items():
            for line, ready in lines.items():
                for share, partitions in ready.partitions.items():
                    index = line_index(line, capability, share.text_if_own)
                    for source in filter(None, map(self._sources.get, partitions)):
                        entries = source.state.table.state.from_first(index)
                        yield capability, line, share, [*islice(entries, most_each)]

    def _next_for(self, capability: str) -> _Next | None:
        firsts = (
            self._first(capability, line)
            for line in _IN_ORDER
            if line in self._ready.get(capability, ()) and not self.is_shut(capability, line)
        )
        first = next(filter(None, firsts), None)
        # Runs that wake go ahead of new ones, but only every other time of another share's.
        if first and first.line == self._last_served.get(capability) == "woken":
            other = next(filter(None, firsts), None)
            return other if other and other.share != first.share else first
        return first

    def _first(self, capability: str, line: Line) -> _Next | None:
        is_held = partial(self.gate.is_held, capability, line)
        while (ready := self._ready.get(capability, {}).get(line)) and (
            share := ready.turns.first(is_held)
        ):
            if found := self._first_of(capability, line, share):
                return found
        return None

    def _first_of(self, capability: str, line: Line, share: Share) -> _Next | None:
        """Forgets the share if it has none."""
        partitions = self._ready[capability][line].partitions[share]
        index, firsts = line_index(line, capability, share.text_if_own), []
        for partition in list(partitions):
            source = self._sources.get(partition)
            entry = source and source.state.table.state.first(index)
            if entry and time_in(entry.sort_key) <= self._world.now:
                firsts.append(_Next(entry, partition, line, share))
                continue
            del partitions[partition]
            if entry:
                self.note(partition, index, time_in(entry.sort_key))
        if not firsts:
            self._forget(capability, line, share)
        return min(firsts, default=None)

    def _forget(self, capability: str, line: Line, share: Share) -> None:
        lines = self._ready[capability]
        lines[line].turns.remove(share)
        del lines[line].partitions[share]
        if not lines[line].partitions:
            del lines[line]
        if not lines:
            del self._ready[capability]
        self._world.holds.release(capability, share.tenant)
