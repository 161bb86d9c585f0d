"""The calls that are open on one partition: in memory, and as rows."""

from collections.abc import Iterable, Iterator

from callmesh.core.state.observations import Census
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.young_rows import ENVELOPE_BYTES
from callmesh.core.workflow.commands import RunId, run_of
from callmesh.protocol.rows import (
    CallRow,
)


class OpenCalls:
    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._world = state.world
        self._open: dict[str, CallRow] = {}
        self._of_run: dict[RunId, dict[str, CallRow]] = {}
        self._sizes: dict[str, int] = {}
        self._bytes_of_run: dict[RunId, int] = {}

    def __iter__(self) -> Iterator[CallRow]:
        return iter(self._open.values())

    def get(self, call_id: str) -> CallRow | None:
        return self._open.get(call_id)

    def of(self, run: RunId) -> Iterable[CallRow]:
        return self._of_run.get(run, {}).values()

    def any_out(self, run: RunId) -> bool:
        for call in self.of(run):  # noqa: SIM110
            if call.state != "held" and not call.idle:
                return True
        return False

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
        return self._bytes_of_run.get(run, 0)

    def save(self, call: CallRow) -> None:
        self.note_size(call, self._state.put(call_key(call.request.call_id), call))

    def save_new(self, call: CallRow) -> None:
        """For a call that goes out in the step that made it, and so most likely ends soon."""
        size = ENVELOPE_BYTES + len(call.request.input_json.text)
        self._state.table.add(call_key(call.request.call_id), call, size)
        self.note_size(call, size)

    def note_size(self, call: CallRow, size: int) -> None:
        call_id, run = call.request.call_id, run_of(call)
        self._bytes_of_run[run] = (
            self._bytes_of_run.get(run, 0) + size - self._sizes.get(call_id, 0)
        )
        self._sizes[call_id] = size

    def forget(self, call: CallRow) -> None:
        call_id, run = call.request.call_id, run_of(call)
        self._bytes_of_run[run] = self.bytes_of(run) - self._sizes.pop(call_id, 0)
        del self._open[call_id], self._of_run[run][call_id]
        if not self._of_run[run]:
            del self._of_run[run], self._bytes_of_run[run]


def call_key(call_id: str) -> str:
    return f"call/{call_id}"  # a run's own ids need no quoting
