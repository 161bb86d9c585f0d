"""One service of workflows, and one of the agents that they call."""

import asyncio
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from callmesh import AgentContext, Capability, Service, Topic, Unavailable, WorkflowContext


class Order(BaseModel):
    id: str
    key: str = ""
    wake_at: float = 0
    text: str = ""


echo, down = Capability("echo", str, str), Capability("down", str, str)
desk, tools = Service("desk"), Service("tools")


def _workflow(name: str, **options: Any) -> Callable[[Any], Any]:
    topics = Topic(f"{{namespace}}.{name}-in"), Topic(f"{{namespace}}.{name}-out")
    return desk.workflow(Capability(name, Order, str), input=topics[0], output=topics[1], **options)


@_workflow("quick")
async def call_once(ctx: WorkflowContext, order: Order) -> str:
    return await ctx.call(echo, order.id)


@_workflow("signalled")
async def wait_for_a_signal(ctx: WorkflowContext, order: Order) -> str:
    return await ctx.receive("go", str)


@_workflow("signalled_by_key", key=lambda order: order.key)
async def wait_under_a_key(ctx: WorkflowContext, order: Order) -> str:
    return await ctx.receive("go", str)


@_workflow("sleeper")
async def sleep_and_call(ctx: WorkflowContext, order: Order) -> str:
    await asyncio.sleep(order.wake_at - ctx.now().timestamp())
    return await ctx.call(echo, order.id)


@_workflow("stuck")
async def call_what_is_down(ctx: WorkflowContext, order: Order) -> str:
    return await ctx.call(down, order.id)


@_workflow("keyed", key=lambda order: order.key)
async def hold_the_key(ctx: WorkflowContext, order: Order) -> str:
    return await ctx.call(down, order.id)


@tools.agent(echo, concurrency=2000)
async def say_it_back(ctx: AgentContext, text: str) -> str:
    return text


@tools.agent(down)
async def be_unavailable(ctx: AgentContext, text: str) -> str:
    raise Unavailable("it is down", retry_after=5)
