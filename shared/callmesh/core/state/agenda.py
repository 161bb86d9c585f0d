"""Timers that stay on disk: an index in the order of time, with one chore for its first entry."""

from collections.abc import Callable

from callmesh.core.state.indexes import time_in
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.names import Changelog

# Chores take turns with new work, and each piece of that leaves several rows to expire.
_ENTRIES_PER_STEP = 16


class Agenda:
    """`handle` is given the key of each row whose time has come, and must take it off the index."""

    def __init__(
        self, state: PartitionState, changelog: Changelog, index: str, handle: Callable[[str], None]
    ) -> None:
        self._state = state
        self._changelog = changelog
        self._rows = state.table.rows(changelog)
        self._index = index
        self._handle = handle

    def note(self, when: float) -> None:
        self._state.set_chore(f"{self._changelog} {self._index}", when, self._work)

    def look_ahead(self) -> None:
        if first := self._rows.first(self._index):
            self.note(time_in(first.sort_key))

    def _work(self) -> None:
        world = self._state.world
        if self._state.table.is_reading(self._changelog):
            return
        for _ in range(_ENTRIES_PER_STEP):
            first = self._rows.first(self._index)
            if first is None or time_in(first.sort_key) > world.now or world.is_batch_full:
                break
            self._handle(first.key)
        self.look_ahead()
