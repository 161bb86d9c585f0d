"""Two services, on the public API alone. Each start of a long call is a line of `starts.log`."""

import asyncio
import os
import time
from pathlib import Path

from pydantic import BaseModel

from callmesh import AgentContext, Capability, Service, Topic, WorkflowContext

FOLDER = Path(os.environ["CHAOS_FOLDER"])


class Order(BaseModel):
    id: str
    seconds: float = 0
    count: int = 0
    size: int = 0
    text: str = ""


echo, long = Capability("echo", Order, str), Capability("long", Order, str)
supervisor, agents = Service("supervisor"), Service("agents")


def note(name: str, *words: object) -> None:
    with (FOLDER / name).open("a") as log:
        log.write(" ".join(map(str, words)) + "\n")


@agents.agent(echo)
async def answer_at_once(ctx: AgentContext, order: Order) -> str:
    return order.id


@agents.agent(long)
async def answer_late(ctx: AgentContext, order: Order) -> str:
    note("starts.log", order.id)
    await asyncio.sleep(order.seconds)
    if order.text == "kill":
        note("deaths.log", time.monotonic())
        os._exit(9)
    return order.id


def workflow(name: str):
    topics = {"input": Topic(f"{{namespace}}.{name}"), "output": Topic("{namespace}.results")}
    return supervisor.workflow(Capability(f"{name}-run", Order, str), **topics)


@workflow("quick")
async def call_quickly(ctx: WorkflowContext, order: Order) -> str:
    return await ctx.call(echo, order)


@workflow("long")
async def call_at_length(ctx: WorkflowContext, order: Order) -> str:
    return await ctx.call(long, order)


@workflow("big")
async def send_much_in_one_step(ctx: WorkflowContext, order: Order) -> str:
    orders = (Order(id=str(number), text="x" * order.size) for number in range(order.count))
    await asyncio.gather(*(ctx.call(echo, each) for each in orders))
    return order.id


@workflow("heavy")
async def take_heavy_steps(ctx: WorkflowContext, order: Order) -> str:
    for number in range(order.count):
        burn(order.size)
        await ctx.call(echo, Order(id=str(number)))
    return order.id


def burn(turns: int) -> None:
    sum(turn * turn for turn in range(turns))
