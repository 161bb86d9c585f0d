"""How much of a worker's room one partition's runs take, and telling callers who only waits."""

from functools import partial

from callmesh.core.calling.calls import Calls
from callmesh.core.runs.keys import Keys
from callmesh.core.runs.run import Run
from callmesh.core.serving.request_log import RequestLog
from callmesh.core.state.partition_state import PartitionState

# A shorter wait is not worth a message to the caller.
_IDLE_SECONDS = 1.0


class Load:
    def __init__(
        self, state: PartitionState, requests: RequestLog, calls: Calls, keys: Keys
    ) -> None:
        self.runs = 0
        self._state = state
        self._world = state.world
        self._requests = requests
        self._calls = calls
        self._keys = keys

    def weigh(self, run: Run) -> None:
        """An active run counts, and so does the queue behind it. One that only waits does not."""
        row = run.row
        active = run.open and not (row.parked or row.paused or run.phase == "unapproved")
        active = active and (
            not run.begun or run.phase == "quarantined" or self._calls.open.any_out(run.id)
        )
        load = self._keys.weight(run) if active else 0
        self.runs += load - run.load
        run.load = load
        if row.request.parent is None:
            return
        if active or not run.open:
            self._state.clear_timer("idle", run.key)
            self._requests.report_idle(run.key, row, False)
        elif not row.idle:
            report = partial(self._report_idle, run)
            self._state.set_timer("idle", run.key, self._world.now + _IDLE_SECONDS, report)

    def _report_idle(self, run: Run) -> None:
        self._requests.report_idle(run.key, run.row, True)
