"""Moves open runs between memory and disk.

A dormant run is only its rows. Its own row says all that could make it move without a message: the
line that it is in, from when, and its earliest deadline. Whatever else concerns it must `load` it
first, which takes that mark off in the same step. A run that changed under its mark would wake at
the wrong time, or never.
"""

from collections.abc import Callable
from functools import partial

from callmesh.core.calling.calls import Calls
from callmesh.core.calling.routes import is_travelling
from callmesh.core.runs.instances import Instances
from callmesh.core.runs.keys import Keys
from callmesh.core.runs.room import Room
from callmesh.core.runs.run import Run
from callmesh.core.runs.waiting import Waiting
from callmesh.core.serving.lines import Lines
from callmesh.core.serving.request_log import RequestLog
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.partition_state import PartitionState, decode_as
from callmesh.core.state.timers import TimerId
from callmesh.core.state.turns import share_of
from callmesh.core.workflow.commands import RunId
from callmesh.protocol.rows import AccountRow, CallRow, Dormancy, Line, RunRow, row_key

# A row cannot say that one of these is set, so a run that has one stays in memory.
_PASSING_TIMERS = "begin", "resume", "idle", "probe", "mail"
_DEADLINES = "run deadline", "not before"
_TIMERS = "wake", *_DEADLINES, "line up", *_PASSING_TIMERS


class Residency:
    """`on_loaded` sets the timers of a run that has come into memory."""

    def __init__(
        self,
        state: PartitionState,
        requests: RequestLog,
        calls: Calls,
        keys: Keys,
        room: Room,
        lines: Lines,
        instances: Instances,
        on_loaded: Callable[[Run], None],
    ) -> None:
        self.runs: dict[str, Run] = {}  # by row key
        self.by_id: dict[RunId, Run] = {}
        self.waiting = Waiting(state, requests, calls, keys, room, self.runs.get, self._evict)
        self._state = state
        self._calls = calls
        self._room = room
        self._lines = lines
        self._instances = instances
        self._on_loaded = on_loaded

    def add(self, key: str, row: RunRow, size: int, *, is_new: bool = False) -> Run:
        run = self.runs[key] = Run(self._state, key, row, size, is_new=is_new)
        self.by_id[run.id] = run
        return run

    def restore(self, key: str, row: RunRow, size: int) -> Run:
        """For a run that had been accepted before: with its calls and its accounts."""
        run = self.add(key, row, size)
        if run.journal.length and row.failed_at is None:
            run.move("begin")
        for part in self._state.keys_in(row_key("parts", *run.id)):
            value = self._state.table.get(part) or b""
            if part.startswith("call/"):
                self._calls.restore(call := decode_as(part, value, CallRow), len(value))
                run.has_redrives |= bool(call.redriven)
                if is_travelling(call):
                    run.wakes_from = self._state.late_replies_until
            else:
                self._calls.budgets.restore(decode_as(part, value, AccountRow))
        return run

    def load(self, key: str) -> Run | None:
        """The open run of that row key, if there is one."""
        if key in self.runs:
            return self.runs[key]
        row = self._state.get(key, RunRow)
        if row is None or (dormancy := row.dormant) is None:
            return None
        row.dormant = None
        run = self.restore(key, row, self._state.put(key, row))
        if dormancy.queued and dormancy.line:
            self.line_up(run, dormancy.line, dormancy.ready_at or 0.0)
        self._on_loaded(run)
        return run

    def on_due(self, key: str) -> None:
        """It fires the deadline itself: a run that is in line would leave again before that did."""
        if run := self.load(key):
            for timer in self._deadlines_of(run):
                self._state.world.timers.fire_if_due(timer, self._state.world.now)

    def line_up(self, run: Run, line: Line, since: float) -> None:
        """It leaves by a timer, because the step that is under way may still use it."""
        run.in_line = line, min(since, run.in_line[1]) if run.in_line else since
        self._state.set_timer("line up", run.key, AT_ONCE, partial(self._join_line, run))
        self.waiting.weigh(run)

    def forget(self, run: Run) -> None:
        """For a run that has ended, or left memory."""
        del self.runs[run.key], self.by_id[run.id]
        self._state.clear_timers(_TIMERS, run.key)
        self.waiting.weigh(run)

    def drop(self) -> None:
        self._instances.drop(self._state.partition)
        for run in self.runs.values():
            run.move("leave memory")
            self._room.remove(run)

    def _deadlines_of(self, run: Run) -> list[TimerId]:
        own: list[TimerId] = [(run.partition, kind, run.key) for kind in _DEADLINES]
        return own + self._calls.deadlines_of(run.id)

    def _join_line(self, run: Run) -> None:
        if run.in_line:
            self._put_away(run)

    def _evict(self, run: Run) -> None:
        if any(self._state.timer(kind, run.key) is not None for kind in _PASSING_TIMERS):
            return
        if self._state.world.transfers.has(run):
            return
        if self._calls.can_leave_memory(run.id) and not self.waiting.is_awaited_on_key(run):
            self._instances.discard(run)
            self._put_away(run)

    def _put_away(self, run: Run) -> None:
        is_held = self._calls.open.any_held(run.id)
        dormancy = Dormancy(status=run.halt or ("held" if is_held else "waiting"))
        dormancy.unapproved = run.phase == "unapproved"
        if run.in_line:
            dormancy.queued, (dormancy.line, dormancy.ready_at) = True, run.in_line
            share = share_of(run.row.request)
            dormancy.share = self._lines.place_for(run.id[0], run.in_line[0], share)
        elif run.begun and not run.halt and run.journal.wake_at is not None:
            dormancy.line, dormancy.ready_at = "woken", run.journal.wake_at
        else:
            dormancy.queued = run.is_queued
        deadlines = map(self._state.world.timers.when, self._deadlines_of(run))
        dormancy.due_at = min((when for when in deadlines if when is not None), default=None)
        self._calls.unload(run.id)
        run.move("leave memory")
        self.forget(run)
        run.row.dormant = dormancy
        run.save()
