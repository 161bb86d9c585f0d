"""Schedules, from a partition's rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from callmesh.core.state.partition_state import decode_as
from callmesh.protocol.rows import ScheduleRow
from callmesh.protocol.secrets import masked


@dataclass(frozen=True, slots=True)
class ScheduleView:
    service: str
    partition: int
    row: ScheduleRow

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
        }


def all_schedules(
    service: str, partition: int, rows: Mapping[str, bytes]
) -> Iterator[ScheduleView]:
    for key, value in rows.items():
        row = decode_as(key, value, ScheduleRow) if key.startswith("schedule/") else None
        if row and row.forget_at is None:
            yield ScheduleView(service, partition, row)
