"""Keyed runs: one at a time, in order, with a memory that they share.

Only the oldest open run of a key may begin, or two runs would each change the memory without seeing
the other's changes. A key's memory can expire only while the key has no open run, begun or queued.
"""

from typing import Any

from pydantic_core import to_json

from callmesh.core.runs.run import Run
from callmesh.core.state.indexes import turn_of
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.blobs import is_reference
from callmesh.protocol.rows import MemoryRow, row_key
from callmesh.protocol.values import OverLimit, check_size


class Keys:
    """A key's queue is an index of its runs' rows, so it takes no memory."""

    def __init__(self, state: PartitionState) -> None:
        self._state = state

    def keep_memory(self, run: Run) -> None:
        """For a run that is open. A row that cannot expire also stays out of the history."""
        key = _key(run)
        if key and run.open and (row := self._state.get(key, MemoryRow)) and row.expires_at:
            self._state.put(key, MemoryRow(memory=row.memory, data_key=row.data_key))

    def leave(self, run: Run, memory_ttl: float) -> str | None:
        """For a run whose end is stored. Returns the row key of the next on its key, if any."""
        if (key := _key(run)) is None:
            return None
        if (following := self.holder(run)) is None:
            self._let_memory_expire(key, memory_ttl)
        return following

    def holder(self, run: Run) -> str | None:
        first = self._state.table.state.first(turn_of(run.row.request))
        return first.key if first else None

    def is_first(self, run: Run) -> bool:
        return run.row.request.key is None or self.holder(run) == run.key

    def load_memory(self, run: Run) -> dict[str, Any]:
        key = _key(run)
        row = self._state.get(key, MemoryRow) if key else None
        return row.memory if row else {}

    def save_memory(self, run: Run, before: dict[str, Any], after: dict[str, Any]) -> None:
        """Stores only the run's own changes: if it was retried, later runs have been here.

        Raises `OverLimit` if theirs and its own do not fit together.
        """
        key = _key(run)
        # By their JSON, since Python takes 1, 1.0 and True for equal.
        if key is None or to_json(before) == to_json(after):
            return
        if memory := _merged(before, after, self.load_memory(run)):
            self._state.put(key, MemoryRow(memory=memory, data_key=run.data_key_of_memory))
        else:
            self._state.delete(key)

    def _let_memory_expire(self, key: str, seconds: float) -> None:
        if row := self._state.get(key, MemoryRow):
            row.expires_at = self._state.world.now + seconds
            self._state.put(key, row)


def _merged(before: dict[str, Any], after: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    if any(map(is_reference, (before, after, now))):
        if now != before:
            raise OverLimit("later runs have changed ctx.memory, which is too big to be merged")
        return after
    deleted = before.keys() - after.keys()
    memory = {name: value for name, value in now.items() if name not in deleted}
    memory |= {
        name: value
        for name, value in after.items()
        if name not in before or to_json(before[name]) != to_json(value)
    }
    check_size(len(to_json(memory)), "ctx.memory, with what later runs have added,")
    return memory


def _key(run: Run) -> str | None:
    request = run.row.request
    return None if request.key is None else row_key("memory", request.capability, request.key)
