"""The calls that are open on one partition: in memory, and as rows."""

from collections import Counter
from collections.abc import Iterable, Iterator

from callmesh.core.state.observations import Census
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.workflow.commands import RunId, run_of
from callmesh.protocol.rows import (
    CallRow,
    row_key,
)


class OpenCalls:
    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._world = state.world
        self._open: dict[str, CallRow] = {}
        self._of_run: dict[RunId, dict[str, CallRow]] = {}
        self._sizes: dict[str, int] = {}
        self._bytes_of_run: Counter[RunId] = Counter()

    def __iter__(self) -> Iterator[CallRow]:
        return iter(self._open.values())

    def get(self, call_id: str) -> CallRow | None:
        return self._open.get(call_id)

    def of(self, run: RunId) -> Iterable[CallRow]:
        return self._of_run.get(run, {}).values()

    def any_out(self, run: RunId) -> bool:
        return any(call.state != "held" and not call.idle for call in self.of(run))

    def any_held(self, run: RunId) -> bool:
        return any(call.state in ("held", "unavailable") for call in self.of(run))

    def count_into(self, census: Census) -> None:
        for call in self._open.values():
            census.calls[call.workflow, call.request.capability, call.state] += 1
            # A workflow may be meant to take days. Its own service reports the calls it waits on.
            if not (call.idle or (call.state == "sent" and call.route and call.route.workflow)):
                census.note_wait(call.request.capability, self._world.now - call.started_at)

    def add(self, call: CallRow) -> None:
        call_id = call.request.call_id
        self._open[call_id] = self._of_run.setdefault(run_of(call), {})[call_id] = call

    def bytes_of(self, run: RunId) -> int:
        return self._bytes_of_run[run]

    def save(self, call: CallRow) -> None:
        self.note_size(call, self._state.put(row_key("call", call.request.call_id), call))

    def note_size(self, call: CallRow, size: int) -> None:
        self._bytes_of_run[run_of(call)] += size - self._sizes.get(call.request.call_id, 0)
        self._sizes[call.request.call_id] = size

    def forget(self, call: CallRow) -> None:
        call_id, run = call.request.call_id, run_of(call)
        self._bytes_of_run[run] -= self._sizes.pop(call_id, 0)
        del self._open[call_id], self._of_run[run][call_id]
        if not self._of_run[run]:
            del self._of_run[run], self._bytes_of_run[run]
