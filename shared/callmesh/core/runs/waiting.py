"""Decides whether a run has work under way, and tells its caller when it only waits.

A run holds a place only while something that it waits for is itself moving. Otherwise the runs that
hold every place could all be waiting for one that needs a place. That is why a callee that only
waits says so, and why the runs queued on a key say so when the key's holder has no place.
"""

from collections.abc import Callable
from functools import partial

from callmesh.core.calling.calls import Calls
from callmesh.core.runs.keys import Keys
from callmesh.core.runs.room import Room
from callmesh.core.runs.run import Run
from callmesh.core.serving.request_log import RequestLog
from callmesh.core.state.indexes import turn_of
from callmesh.core.state.partition_state import PartitionState

# A shorter wait is not worth a message to the caller.
_IDLE_SECONDS = 1.0


class Waiting:
    """`resident` finds a run in memory by its row's key, and `evict` lets one leave."""

    def __init__(
        self,
        state: PartitionState,
        requests: RequestLog,
        calls: Calls,
        keys: Keys,
        room: Room,
        resident: Callable[[str], Run | None],
        evict: Callable[[Run], None],
    ) -> None:
        self._state = state
        self._world = state.world
        self._requests = requests
        self._calls = calls
        self._keys = keys
        self._room = room
        self._resident = resident
        self._evict = evict
        # By key: the queued runs whose callers still count them as work under way.
        self._awaited: dict[str, dict[Run, None]] = {}

    def weigh(self, run: Run) -> None:
        """Call it after any change to a run."""
        is_active = self._is_active(run)
        if is_active:
            self._room.give_place(run, run.size + self._calls.open.bytes_of(run.id))
        elif run.open:
            self._room.rest(run, self._evict)
        else:
            self._room.remove(run)
        if run.row.request.parent is not None:
            self._tell_caller(run, is_active)
        if run.row.request.key is not None:
            self._watch_key(run, is_active)

    def is_awaited_on_key(self, run: Run) -> bool:
        return run in self._awaited.get(turn_of(run.row.request), ())

    def _is_active(self, run: Run) -> bool:
        if not run.begun or run.halt or run.in_line:
            return False
        is_stepping = run.phase == "quarantined" or run.journal.has_undelivered
        return is_stepping or self._calls.open.any_out(run.id)

    def _tell_caller(self, run: Run, is_active: bool) -> None:
        row = run.row
        if is_active or run.is_queued or not run.open:
            self._state.clear_timer("idle", run.key)
            if is_active:
                self._requests.report_idle(run.key, row, False)
        elif not row.idle:
            report = partial(self._report_idle, run)
            self._state.set_timer("idle", run.key, self._world.now + _IDLE_SECONDS, report)

    def _report_idle(self, run: Run) -> None:
        if run.open:
            self._requests.report_idle(run.key, run.row, True)
            self.weigh(run)

    def _watch_key(self, run: Run, is_active: bool) -> None:
        row, turn = run.row, turn_of(run.row.request)
        is_counted = row.request.parent is not None and not row.idle
        if is_counted and run.phase == "queued" and not self._keys.is_first(run):
            self._awaited.setdefault(turn, {})[run] = None
        elif turn in self._awaited:
            self._awaited[turn].pop(run, None)
            if not self._awaited[turn]:
                del self._awaited[turn]
        if turn in self._awaited and not is_active and not self._state.timer("key idle", turn):
            when = self._world.now + _IDLE_SECONDS
            self._state.set_timer("key idle", turn, when, partial(self._check_holder, turn))

    def _check_holder(self, turn: str) -> None:
        first = self._state.table.state.first(turn)
        holder = first and self._resident(first.key)
        if holder and self._room.has_place(holder):
            return
        for run in list(self._awaited.get(turn, ())):
            if run is not holder:
                timer = self._state.partition, "idle", run.key
                self._world.pace(timer, partial(self._report_idle, run))
