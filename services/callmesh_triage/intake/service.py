"""The intake service: turns word of a changed ticket into one triage run for each new message.

A webhook and the export only say that a ticket has changed, as often as they like. What is new is
decided in one place, by a run keyed on the ticket, which remembers the last comment that it took
in. A run's memory and the runs that it starts are committed together. So no kill can leave a
message remembered and not triaged, or the export's cursor beyond a ticket that was not taken in.
"""

import asyncio
from datetime import datetime, timedelta

from callmesh import Retry, Service, WorkflowContext
from callmesh_triage.capabilities import triage
from callmesh_triage.common.calling import HELPDESK
from callmesh_triage.intake.capabilities import (
    Notice,
    Poll,
    first_start,
    poll_export,
    take_in_ticket,
)
from callmesh_triage.intake.settings import MIN_EXPORT_SECONDS
from callmesh_triage.intake_contract import (
    ExportQuery,
    MessageQuery,
    give_up_ticket,
    read_export,
    read_messages,
    run_id_for,
)

# A ticket is remembered for longer than its messages can be triaged, so none is triaged twice.
MAX_MESSAGE_AGE = timedelta(days=30)
_TICKET_MEMORY = timedelta(days=45)
_FOR_EVER = timedelta(days=36_500)

service = Service("intake")


@service.workflow(
    take_in_ticket,
    key=lambda notice: notice.ticket_id,
    memory_ttl=_TICKET_MEMORY.total_seconds(),
    # It reads the messages before it knows whose they are, and is erased with the runs it starts.
    subject=lambda _: None,
)
async def take_in(ctx: WorkflowContext, notice: Notice) -> list[str]:
    query = MessageQuery(
        ticket_id=notice.ticket_id,
        since=max(notice.since, ctx.now() - MAX_MESSAGE_AGE),
        after=ctx.memory.get("last_comment"),
    )
    found = await ctx.call(read_messages, query, **HELPDESK)
    if found.stranded:
        await ctx.call(give_up_ticket, notice.ticket_id, **HELPDESK)
    started = []
    for message in found.messages:
        run_id = run_id_for(notice.ticket_id, message.comment_id)
        started.append(ctx.start(triage, message.ticket, detach=True, id=run_id))
        ctx.memory["last_comment"] = message.comment_id
    if found.more:
        ctx.start(take_in_ticket, notice, detach=True)
    return started


@service.workflow(poll_export, key=lambda _: "export", memory_ttl=_FOR_EVER.total_seconds())
async def poll(ctx: WorkflowContext, request: Poll) -> int:
    """One page a run, so that no journal grows. All runs have one key, and so keep one pace."""
    await asyncio.sleep(ctx.memory.get("due", 0) - ctx.now().timestamp())
    since = request.since.timestamp()
    query = ExportQuery(
        since=max(request.since, ctx.now() - MAX_MESSAGE_AGE),
        cursor=ctx.memory.get("cursor") if ctx.memory.get("since") == since else None,
    )
    # Jitter takes up to half off a wait, and a retry too must keep to the export's limit.
    page = await ctx.call(read_export, query, retry=Retry(backoff=2 * MIN_EXPORT_SECONDS))
    for ticket_id in page.ticket_ids:
        ctx.start(take_in_ticket, Notice(ticket_id=ticket_id, since=request.since), detach=True)
    pause = MIN_EXPORT_SECONDS if page.more else request.pause
    ctx.memory.update(cursor=page.cursor, since=since, due=ctx.now().timestamp() + pause)
    return len(page.ticket_ids)


@service.workflow(first_start, key=lambda _: "start", memory_ttl=_FOR_EVER.total_seconds())
async def remember_first_start(ctx: WorkflowContext, now: datetime) -> datetime:
    return datetime.fromisoformat(ctx.memory.setdefault("time", now.isoformat()))
