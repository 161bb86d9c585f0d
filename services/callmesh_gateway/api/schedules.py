"""Lists and changes schedules."""

import asyncio
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field

from callmesh.core.outside import new_command
from callmesh.protocol.json_numbers import from_text
from callmesh.protocol.messages import ScheduleAction
from callmesh.protocol.names import partition_of
from callmesh.protocol.priority import Priority
from callmesh.protocol.rows import ScheduleRow
from callmesh.protocol.schedule import Missed, Overlap, id_of_call_now, new_schedule
from callmesh.views.schedules import (
    ScheduleView,
    after_commands,
    check_input,
    fitted_to,
    refusal_of,
    the_one,
)
from callmesh_gateway.actions import Attempt
from callmesh_gateway.api.common import Asking, Body, Id, Mesh, Text
from callmesh_gateway.gateway import Gateway, check_format
from callmesh_gateway.index.schedules import every_schedule
from callmesh_gateway.waiting import on_kafka, until

router = APIRouter(tags=["schedules"])

_WORKER_SECONDS = 10.0
_INDEXING_SECONDS = 2.0
# A worker that is up reads a command well within this time, and the index then has its effect.
_READING_SECONDS = 1.0

WorkerWait = Annotated[float, Query(ge=0, le=300, description="Seconds to wait for a worker")]


class ScheduleDetail(BaseModel):
    name: str
    capability: str
    service: str
    input: Any = Field(description="Without its secrets")
    timetable: str
    every: float | None
    cron: str | None
    timezone: str
    overlap: Overlap
    missed: Missed
    priority: Priority | None
    timeout: float | None
    declared: bool = Field(description="In its service's code, so it can be paused and not removed")
    status: Literal["active", "paused", "waiting"] = Field(
        description="`waiting`: for its last call"
    )
    next_at: float | None
    last_call: str | None
    last_at: float | None
    last_status: str | None
    note: str | None = Field(description="About the latest ticks that got no call")
    pending: list[str] = Field(description="Unread commands, whose effects are already shown")


class NewSchedule(Body):
    name: str
    capability: str
    input: Any = None
    every: float | None = Field(default=None, description="Seconds")
    cron: str | None = None
    timezone: str = "UTC"
    overlap: Overlap = "allow"
    missed: Missed = "once"
    priority: Priority | None = None
    timeout: Annotated[float, Field(gt=0, le=1e9)] | None = None


class Change(BaseModel):
    state: Literal["done", "pending"] = Field(description="`pending`: no worker has read it")
    replaced: bool = Field(default=False, description="There was a schedule with that name")
    run_id: str | None = Field(default=None, description="Of the call that `run` starts")


@router.get("/schedules")
async def list_schedules(mesh: Mesh, name: Text = None) -> list[ScheduleDetail]:
    """By name."""
    waiting = []
    if sample := await mesh.sampler.fresh():
        sent_by = sample.began_at - _READING_SECONDS
        waiting = [each for each in sample.unread.schedule_commands if each.sent_at < sent_by]
    views = after_commands(await mesh.read(every_schedule), waiting)
    return [ScheduleDetail(**view.as_json()) for view in views if name in (None, view.name)]


@router.post("/schedules", responses={202: {"model": Change}})
async def add_schedule(
    mesh: Mesh,
    asker: Asking,
    body: NewSchedule,
    request: Request,
    response: Response,
    wait: WorkerWait = _WORKER_SECONDS,
) -> Change:
    """Replaces any with that name. The status is 202 if no worker has read the command yet."""
    offer = mesh.offer(body.capability)
    check_format(offer, "a schedule")
    # From the request's own JSON, since `body` has lost the digits that a float cannot hold.
    given = request.scope["json"].get("input")
    try:
        value = await asyncio.to_thread(from_text, given, offer.input_schema, "the input")
        schedule = fitted_to(offer, new_schedule(**dict(body) | {"input": value}))
        await asyncio.to_thread(check_input, offer, schedule)
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
    name, partition = schedule.name, partition_of(schedule.name, offer.partitions)
    earlier = await on_kafka(mesh.inspector.schedules, name)
    for view in earlier:
        _check_allowed(view, "add")
    about = "add_schedule", offer.capability, name, str(schedule.timetable)
    async with mesh.actions.attempt(asker, *about) as attempt:
        if attempt.earlier is None:
            added = ScheduleView(offer.service, partition, ScheduleRow(schedule=schedule))
            await _send(mesh, attempt, added, "add")
    change = await _outcome(mesh, attempt, offer.service, wait, response)
    if attempt.earlier is None:
        # Last, so that a refusal of the new one leaves the old one in place.
        for view in (each for each in earlier if each.service != offer.service):
            old = view.row.schedule.capability
            async with mesh.actions.attempt(asker, "remove_schedule", old, name) as removal:
                await _send(mesh, removal, view, "remove")
        change.replaced = bool(earlier)
    return change


@router.post("/schedules/{name}/{action}", responses={202: {"model": Change}})
async def change_schedule(
    mesh: Mesh,
    asker: Asking,
    name: Id,
    action: Literal["pause", "resume", "run", "remove"],
    response: Response,
    service: Text = None,
    wait: WorkerWait = _WORKER_SECONDS,
) -> Change:
    """`run` starts a call at once. The status is 202 if no worker has read the command yet."""
    # From Kafka, since the index lacks what was added while the workers are down.
    views = await on_kafka(mesh.inspector.schedules, name)
    mine = [view for view in views if service in (None, view.service)]
    # With no capability, so that a second try finds the first after the schedule is gone.
    async with mesh.actions.attempt(asker, f"{action}_schedule", None, name) as attempt:
        if attempt.earlier is None:
            view = _the_one(views, name, service)
            _check_allowed(view, action)
            attempt.audit.capability = view.row.schedule.capability
            await _send(mesh, attempt, view, action)
    change = await _outcome(mesh, attempt, mine[0].service if mine else None, wait, response)
    change.run_id = id_of_call_now(name, attempt.recorded_id) if action == "run" else None
    return change


def _the_one(views: list[ScheduleView], name: str, service: str | None) -> ScheduleView:
    try:
        return the_one(views, name, service, "?service=")
    except LookupError as error:
        raise HTTPException(404, str(error)) from None
    except ValueError as error:
        raise HTTPException(409, str(error)) from None


def _check_allowed(view: ScheduleView, action: ScheduleAction) -> None:
    if refusal := refusal_of(view, action):
        raise HTTPException(409, refusal)


async def _send(
    mesh: Gateway, attempt: Attempt, view: ScheduleView, action: ScheduleAction
) -> None:
    command = new_command(view.row.schedule, action)
    command.call_id = attempt.id
    await mesh.actions.send(attempt, mesh.operator.schedule_record(view, command))


async def _outcome(
    mesh: Gateway, attempt: Attempt, service: str | None, wait: float, response: Response
) -> Change:
    is_down = service in mesh.registry.services_down
    action = await mesh.actions.outcome(attempt.recorded_id, 0 if is_down else wait)
    if action and action.state == "refused":
        raise HTTPException(409, action.reason)
    if not (action and action.state == "done"):
        response.status_code = 202
        return Change(state="pending")
    # A receipt can be indexed just before the row that was written with it.
    done_at = time.time()
    await until(lambda: mesh.feed.current_at > done_at, _INDEXING_SECONDS)
    return Change(state="done")
