"""Keyed runs: one at a time, in order, with a memory that they share.

Only the oldest open run of a key may begin, or two runs would each change the memory without seeing
the other's changes. A key's memory can expire only while the key has no open run, begun or queued.
"""

from typing import Any

from pydantic_core import to_json

from callmesh.core.runs.run import Run
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.limits import MAX_RUNS_PER_KEY
from callmesh.protocol.rows import MemoryRow, row_key
from callmesh.protocol.values import check_size

_MAX_WEIGHT = 16


class Keys:
    """The queues are rebuilt from the runs' rows, which hold their order."""

    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._queues: dict[str, dict[Run, None]] = {}

    def join(self, run: Run) -> None:
        if key := _key(run):
            self._queues.setdefault(key, {})[run] = None
            self._state.expire(key, None)

    def leave(self, run: Run, memory_ttl: float) -> Run | None:
        """Returns the run that is now first in its queue, if any."""
        key = _key(run)
        if key is None:
            return None
        queue = self._queues[key]
        del queue[run]
        if not queue:
            del self._queues[key]
            self._let_memory_expire(key, memory_ttl)
        return next(iter(queue), None)

    def first(self, run: Run) -> Run:
        key = _key(run)
        return next(iter(self._queues[key])) if key else run

    def length(self, run: Run) -> int:
        key = _key(run)
        return len(self._queues[key]) if key else 1

    def weight(self, run: Run) -> int:
        """One busy key must not fill a worker, until its next run would be refused."""
        length = self.length(run) if self.first(run) is run else 0
        return length if length >= MAX_RUNS_PER_KEY else min(length, _MAX_WEIGHT)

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
        deleted = before.keys() - after.keys()
        memory = {
            name: value for name, value in self.load_memory(run).items() if name not in deleted
        }
        memory |= {
            name: value
            for name, value in after.items()
            if name not in before or to_json(before[name]) != to_json(value)
        }
        check_size(len(to_json(memory)), "ctx.memory, with what later runs have added,")
        if memory:
            self._state.put(key, MemoryRow(memory=memory))
        else:
            self._state.delete(key)

    def _let_memory_expire(self, key: str, seconds: float) -> None:
        if row := self._state.get(key, MemoryRow):
            row.expires_at = self._state.world.now + seconds
            self._state.put(key, row)


def _key(run: Run) -> str | None:
    request = run.row.request
    return None if request.key is None else row_key("memory", request.capability, request.key)
