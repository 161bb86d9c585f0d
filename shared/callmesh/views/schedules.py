"""Schedules, from a partition's rows and the commands that no worker has read yet."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from callmesh.core.state.partition_state import decode_as
from callmesh.protocol.json_schema import check_against
from callmesh.protocol.messages import ScheduleAction, ScheduleCommand
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import ScheduleRow
from callmesh.protocol.schedule import Schedule
from callmesh.protocol.secrets import hide, masked, secrets_in
from callmesh.protocol.values import BadValue, check_value


class UnreadCommand(NamedTuple):
    service: str
    partition: int
    sent_at: float
    command: ScheduleCommand

    @classmethod
    def of(cls, service: str, record: Record, command: ScheduleCommand) -> Self:
        return cls(service, record.partition or 0, record.timestamp, command)


@dataclass(frozen=True, slots=True)
class ScheduleView:
    service: str
    partition: int
    row: ScheduleRow
    pending: tuple[ScheduleAction, ...] = ()  # unread commands, whose effects `row` already has

    @property
    def name(self) -> str:
        return self.row.schedule.name

    @property
    def status(self) -> str:
        if self.row.paused:
            return "paused"
        return "waiting" if self.row.waits_for_last_call else "active"

    def as_json(self) -> dict[str, Any]:
        row, schedule, last = self.row, self.row.schedule, self.row.last
        return {
            **schedule.model_dump(mode="json", exclude={"secrets", "timetable"}),
            **schedule.timetable.model_dump(mode="json"),
            "input": masked(schedule.input, schedule.secrets.input if schedule.secrets else []),
            "timetable": str(schedule.timetable),
            "service": self.service,
            "declared": row.declared,
            "status": self.status,
            "next_at": None if row.paused else row.next_at,
            "last_call": last and last.call_id,
            "last_at": last and last.at,
            "last_status": last and (last.status or "open"),
            "note": row.note,
            "pending": list(self.pending),
        }


def all_schedules(
    service: str, partition: int, rows: Mapping[str, bytes]
) -> Iterator[ScheduleView]:
    for key, value in rows.items():
        row = decode_as(key, value, ScheduleRow) if key.startswith("schedule/") else None
        if row and row.forget_at is None:
            yield ScheduleView(service, partition, row)


def after_commands(
    views: Iterable[ScheduleView], commands: Iterable[UnreadCommand]
) -> list[ScheduleView]:
    """The schedules as they will be once workers have read the commands, by name.

    Without this, a schedule that was added while the workers are down could not be removed.
    """
    known = {(view.name, view.service): view for view in views}
    for service, partition, _, command in commands:
        action, view = command.action, known.get(key := (command.name, service))
        if action == "ended" or (view and refusal_of(view, action)):
            continue
        if action == "add" and command.schedule:
            view = view or ScheduleView(service, partition, ScheduleRow(schedule=command.schedule))
            is_in_step = view.row.schedule.timetable == command.schedule.timetable
            next_at = view.row.next_at if is_in_step else None
            row = replace(view.row, schedule=command.schedule, next_at=next_at)
        elif view is None or action == "remove":
            known.pop(key, None)
            continue
        else:
            row = view.row if action == "run" else replace(view.row, paused=action == "pause")
        known[key] = replace(view, row=row, pending=(*view.pending, action))
    return [known[key] for key in sorted(known)]


def the_one(
    views: Iterable[ScheduleView], name: str, service: str | None, option: str
) -> ScheduleView:
    """Raises `LookupError` if there is none, and `ValueError` if `option` must choose."""
    found = [view for view in views if view.name == name and service in (None, view.service)]
    if not found:
        raise LookupError(f"there is no schedule {name}" + (f" in {service}" if service else ""))
    if len(found) > 1:
        services = " and ".join(view.service for view in found)
        raise ValueError(f"{services} each have a schedule {name}: name one with {option}")
    return found[0]


def refusal_of(view: ScheduleView, action: ScheduleAction) -> str | None:
    """What a worker would say, for when none is up."""
    if view.row.declared and action in ("add", "remove"):
        return f"schedule {view.name} is declared in {view.service}'s code: change it, or pause it"
    return None


def fitted_to(server: Registration, schedule: Schedule) -> Schedule:
    """With its secret fields named, so that they are hidden even before a worker has read it."""
    if server.internal:
        raise BadValue(f"{server.capability} is internal to {server.service}, and has no schedules")
    check_value(schedule.input, f"the input of {server.capability}")
    return schedule.model_copy(update={"secrets": server.secrets})


def check_input(server: Registration, schedule: Schedule) -> None:
    try:
        check_against(server.input_schema, schedule.input, f"the input of {server.capability}")
    except BadValue as error:
        secrets = secrets_in(schedule.input, server.secrets.input if server.secrets else [])
        raise BadValue(hide(str(error), secrets)) from None
