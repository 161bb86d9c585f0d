"""A call on a timetable, and the times of its ticks."""

import math
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import Field, StringConstraints, ValidationError, model_validator

from callmesh.protocol.base import CapabilityName, Count, Part, Word
from callmesh.protocol.names import CAPABILITY_PATTERN, SERVICE_PATTERN, check_name
from callmesh.protocol.priority import Priority
from callmesh.protocol.secrets import SecretFields
from callmesh.protocol.values import explain

Overlap = Literal["allow", "skip", "wait"]
Missed = Literal["once", "all", "skip"]
ScheduleName = Annotated[str, StringConstraints(pattern=f"^{CAPABILITY_PATTERN}$")]

# A tick that is later than this has been missed. It is far longer than any takeover.
MISSED_AFTER_SECONDS = 300.0
MAX_CATCH_UP_SECONDS = 30 * 86_400.0

_LEAST_SECONDS, _MOST_SECONDS = 0.1, 10**9
_SOME_DAY = datetime(2024, 1, 1, tzinfo=UTC)


class Timetable(Part):
    every: float | None = Field(default=None, description="Seconds")
    cron: Annotated[str, StringConstraints(max_length=1000)] | None = None
    timezone: Word = "UTC"

    @model_validator(mode="after")
    def _check_numbers(self) -> Self:
        if (self.every is None) == (self.cron is None):
            raise ValueError("a schedule needs either every or cron, and not both")
        if self.every is not None and not _LEAST_SECONDS <= self.every <= _MOST_SECONDS:
            raise ValueError(f"every must be from 0.1 to 1e9 seconds, not {self.every!r}")
        return self

    def check(self) -> None:
        """Apart from parsing, so that a stored row opens on a machine that lacks its time zone."""
        if self.cron is None and self.timezone != "UTC":
            raise ValueError("a time zone is for cron: an interval is the same everywhere")
        if self.cron is not None and len(self.cron.split()) != 5:
            raise ValueError(
                f"cron needs five fields (minute, hour, day, month, weekday), not {self.cron!r}"
            )
        if self.first_after(_SOME_DAY.timestamp()) is None:
            raise ValueError(f"cron {self.cron!r} matches no date")

    def first_after(self, moment: float, known_tick: float | None = None) -> float | None:
        """An interval keeps in step with `known_tick`, and without one begins now."""
        if self.every is None:
            return self._by_cron(moment, backwards=False)
        if known_tick is None:
            known_tick = math.floor(moment) if self.every >= 1 else moment
        # In whole milliseconds, so that no rounding error can repeat a tick or skip one.
        origin, step = round(known_tick * 1000), round(self.every * 1000)
        return (origin + ((round(moment * 1000) - origin) // step + 1) * step) / 1000

    def last_before(self, tick: float) -> float | None:
        if self.every is None:
            return self._by_cron(tick, backwards=True)
        return round(tick - self.every, 3)

    def _by_cron(self, moment: float, *, backwards: bool) -> float | None:
        try:
            start = datetime.fromtimestamp(moment, ZoneInfo(self.timezone))
        except (LookupError, ValueError, OSError):
            raise ValueError(
                f"there is no time zone {self.timezone!r}: use a name such as 'Europe/Paris'"
            ) from None
        try:
            ticks = (each.timestamp() for each in CronSim(self.cron or "", start, backwards))
        except CronSimError as error:
            raise ValueError(f"cron {self.cron!r} is not valid: {str(error).lower()}") from None
        # In an hour that the clock repeats, the next by the clock may be on the wrong side.
        return next((t for t in ticks if (t < moment if backwards else t > moment)), None)

    def __str__(self) -> str:
        return f"every {self.every:g} s" if self.every else f"{self.cron} ({self.timezone})"


class Schedule(Part):
    name: ScheduleName
    capability: CapabilityName
    input: Any = None
    secrets: SecretFields | None = None
    timetable: Timetable
    overlap: Overlap = Field(default="allow", description="At a tick while the last call is open")
    missed: Missed = Field(default="once", description="For ticks over five minutes late")
    priority: Priority | None = None
    timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)


def new_schedule(
    name: str, *, every: float | None, cron: str | None, timezone: str, **fields: Any
) -> Schedule:
    """Raises `ValueError`, in words for whoever wrote it."""
    check_name("schedule", name)
    try:
        timetable = Timetable(every=every, cron=cron, timezone=timezone)
        schedule = Schedule(name=name, timetable=timetable, **fields)
    except ValidationError as error:
        why = explain(error).removeprefix("Value error, ")
        raise ValueError(f"schedule {name}: {why}") from None
    timetable.check()
    if schedule.missed == "all" and schedule.overlap == "skip":
        raise ValueError(
            f"schedule {name}: overlap 'skip' would drop all but the first missed tick: use 'wait'"
        )
    return schedule


class Scheduled(Part):
    """The schedule that has made a call, and is told when it ends."""

    name: ScheduleName
    service: Annotated[str, StringConstraints(pattern=f"^{SERVICE_PATTERN}$")]
    partition: Count


def id_of_call_now(name: str, command_id: str) -> str:
    """Of the call that a `run` command starts."""
    return f"{name}@now-{command_id[:64]}"


def time_text(seconds: float) -> str:
    """As in a tick's id, which must never change."""
    exactness = "milliseconds" if seconds % 1 else "seconds"
    text = datetime.fromtimestamp(seconds, UTC).isoformat(timespec=exactness)
    return text.replace("+00:00", "Z")
