"""One partition's schedules.

A schedule is a row on the partition of its name. A tick's request is in the transaction that moves
the row on to the next tick, so each tick starts one call, whoever dies. The call's id is the
schedule's name and the tick's time.
"""

from functools import partial
from urllib.parse import unquote

from callmesh.core.outside import control_record, request_record
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.observations import Notice
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.base import NEEDS_FORMAT_2
from callmesh.protocol.limits import MAX_SCHEDULES
from callmesh.protocol.messages import Request, ScheduleCommand, Status
from callmesh.protocol.names import Topics, partition_of
from callmesh.protocol.records import Record
from callmesh.protocol.rows import LastCall, ScheduleRow, row_key
from callmesh.protocol.schedule import (
    MAX_CATCH_UP_SECONDS,
    MISSED_AFTER_SECONDS,
    Schedule,
    Scheduled,
    id_of_call_now,
    time_text,
)
from callmesh.protocol.secrets import hide, secrets_in
from callmesh.protocol.values import BadValue, Json, OverLimit, check_value

# In a rolling deploy, a partition can pass between old code and new several times.
_UNDECLARED_KEPT_SECONDS = 3600.0


class Schedules:
    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._world = state.world

    def home_of(self, name: str) -> int:
        return partition_of(name, self._world.layout.partitions)

    def follow_code(self) -> None:
        """Brings the rows of declared schedules into line with this worker's code."""
        world, here = self._world, self._state.partition
        names = [name for name in world.service._schedules if self.home_of(name) == here]
        if names and not world.table.has_history:
            world.effects.warnings.append(Notice(f"schedule {names[0]} {NEEDS_FORMAT_2}"))
            return
        stored = (unquote(key.partition("/")[2]) for key in self._state.keys_in("declared"))
        for name in dict.fromkeys([*names, *stored]):
            self._state.set_timer("declare", name, AT_ONCE, partial(self._follow_code, name))

    def _follow_code(self, name: str) -> None:
        if schedule := self._world.service._schedules.get(name):
            self._set(schedule, is_declared=True)
        elif (row := self._state.read(_key(name), ScheduleRow)).forget_at is None:
            row.forget_at = self._world.now + _UNDECLARED_KEPT_SECONDS
            self._save(row)

    def carry_out(self, command: ScheduleCommand) -> str | None:
        """Returns the id of any call that it has started. Raises `BadValue` to refuse."""
        row = self._state.get(_key(command.name), ScheduleRow)
        if command.action == "ended":
            if row and row.last and row.last.call_id == command.call_id:
                row.last.status = command.status
                self._save(row)
            return None
        row = row if row and row.forget_at is None else None
        if row and row.declared and command.action in ("add", "remove"):
            raise BadValue(f"schedule {command.name} is declared in code: change it, or pause it")
        if command.action == "add":
            self._set(self._checked(command, is_new=row is None), is_declared=False)
        elif row is None:
            raise BadValue(f"there is no schedule {command.name}")
        elif command.action == "remove":
            self._state.delete(_key(command.name))
        elif command.action == "run":
            return self._call(row, id_of_call_now(command.name, command.call_id))
        elif row.paused != (command.action == "pause"):
            row.paused = not row.paused
            if not row.paused:
                _check_timetable(row.schedule)
                self._move_past(row, self._world.now)
            self._save(row)
        return None

    def on_due(self, key: str) -> None:
        row = self._state.read(key, ScheduleRow)
        if row.forget_at is not None:
            self._state.delete(key)
            return
        try:
            self._tick(row, row.next_at or 0.0)
        except ValueError as error:  # this machine lacks its time zone
            row.paused = True
            self._note(row, f"paused, because {error}")
            self._save(row)

    def _tick(self, row: ScheduleRow, tick: float) -> None:
        if (first := self._first_to_run(row, tick)) != tick:
            row.next_at, before = first, time_text(first or self._world.now)
            self._note(row, f"missed the ticks from {time_text(tick)} to before {before}")
            self._save(row)
            return
        self._move_past(row, tick)
        if row.schedule.overlap == "skip" and row.last and row.last.status is None:
            row.note = f"skipped {time_text(tick)}, as {row.last.call_id} had not ended"
            self._save(row)
        else:
            self._call(row, f"{row.schedule.name}@{time_text(tick)}")

    def _first_to_run(self, row: ScheduleRow, tick: float) -> float | None:
        now, timetable, missed = self._world.now, row.schedule.timetable, row.schedule.missed
        oldest = now - (MAX_CATCH_UP_SECONDS if missed == "all" else MISSED_AFTER_SECONDS)
        if tick >= oldest:
            return tick
        first = timetable.first_after(oldest, tick)
        if missed == "skip" or first is None or first <= now:
            return first
        # No tick is due that is recent enough, so the latest missed one stands for them all.
        return max(timetable.last_before(first) or tick, tick)

    def _move_past(self, row: ScheduleRow, moment: float) -> None:
        """Never back, or a worker whose clock is behind would repeat a tick."""
        if row.next_at is not None and row.next_at <= moment:
            row.next_at = row.schedule.timetable.first_after(moment, row.next_at)

    def _call(self, row: ScheduleRow, call_id: str) -> str:
        world, schedule, here = self._world, row.schedule, self._state.partition
        request = Request(
            capability=schedule.capability,
            call_id=call_id,
            input=schedule.input,
            secrets=schedule.secrets,
            deadline=schedule.timeout and world.now + schedule.timeout,
            priority=schedule.priority,
            schedule=Scheduled(name=schedule.name, service=world.service.name, partition=here),
        )
        if server := world.directory.find(schedule.capability):
            record = request_record(world.topics, server, request, None)
        else:  # so that the call fails where someone will see it
            topic = world.topics.of(world.service.name, "requests")
            record = Record(topic, here, call_id.encode(), request.encode())
        world.effects.records.append(record)
        if schedule.overlap == "allow" or not row.has_open_call:  # ticks go on waiting for that one
            row.last = LastCall(call_id=call_id, at=world.now)
        self._save(row)
        return call_id

    def _checked(self, command: ScheduleCommand, *, is_new: bool) -> Schedule:
        world, schedule = self._world, command.schedule
        if not world.table.has_history:
            raise BadValue(f"a schedule {NEEDS_FORMAT_2}")
        if schedule is None or schedule.name != command.name:
            raise BadValue(f"the command to add {command.name} lacks that schedule")
        if is_new and self._state.table.state.count("schedules") >= MAX_SCHEDULES:
            raise OverLimit(f"its partition has {MAX_SCHEDULES:,} schedules, which is the limit")
        _check_timetable(schedule)
        schedule.secrets = world.secret_fields_of(schedule.capability, schedule.secrets)
        check_value(schedule.input, f"the input of {schedule.capability}")
        if definition := world.service._definition(schedule.capability):
            try:
                definition.capability._decode_input(Json.of(schedule.input))
            except BadValue as error:
                fields = schedule.secrets.input if schedule.secrets else []
                raise type(error)(hide(str(error), secrets_in(schedule.input, fields))) from None
        return schedule

    def _set(self, schedule: Schedule, *, is_declared: bool) -> None:
        """One that it replaces leaves its pause, and its next tick if their timetables agree."""
        before = self._state.get(_key(schedule.name), ScheduleRow)
        row = ScheduleRow(schedule=schedule, declared=is_declared)
        if before:
            row.paused, row.last, row.note = before.paused, before.last, before.note
        if before and before.schedule.timetable == schedule.timetable:
            row.next_at = before.next_at
        else:
            row.next_at = schedule.timetable.first_after(self._world.now)
        if row != before:
            self._save(row)

    def _note(self, row: ScheduleRow, text: str) -> None:
        row.note = text
        self._world.effects.warnings.append(Notice(f"schedule {row.schedule.name} {text}"))

    def _save(self, row: ScheduleRow) -> None:
        self._state.put(_key(row.schedule.name), row)


def end_of_tick(topics: Topics, request: Request, status: Status) -> Record | None:
    """Tells the schedule that made this request, if one did."""
    if (schedule := request.schedule) is None:
        return None
    ended = ScheduleCommand(
        capability=request.capability,
        call_id=request.call_id,
        name=schedule.name,
        action="ended",
        status=status,
    )
    return control_record(topics, schedule.service, schedule.partition, ended)


def _check_timetable(schedule: Schedule) -> None:
    try:
        schedule.timetable.check()
    except ValueError as error:
        raise BadValue(str(error)) from None


def _key(name: str) -> str:
    return row_key("schedule", name)
