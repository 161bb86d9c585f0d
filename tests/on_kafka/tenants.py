"""A workflow whose tenants each have one place. A ticket's id begins with its tenant."""

from callmesh import Service, Topic
from on_kafka.services import act, handle

desk = Service("desk")


@desk.workflow(
    handle,
    input=Topic("{namespace}.tickets"),
    output=Topic("{namespace}.results"),
    id=lambda ticket: ticket.id,
    fair_by=lambda ticket: ticket.id.partition("-")[0],
    tenant_concurrency=1,
)
async def handle_ticket(ctx, ticket):
    return [await ctx.call(act, step, timeout=None) for step in ticket.steps]
