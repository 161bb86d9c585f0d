"""The gateway's test service, with what the console's tests need besides."""

import asyncio
from typing import Any

from callmesh import Capability, Retry, TerminalError
from callmesh.patterns import Reassign, Task, run_plan
from gateway.services import FOLDER, add, service, write
from on_kafka import lasting

pay = Capability("pay", str, str)
one_at_a_time = Capability("one_at_a_time", str, str)
tidy = Capability("tidy", str, str)
sealed = Capability("sealed", str, str)
undoable = Capability("undoable", str, Any)
reassigned = Capability("reassigned", str, Any)
refuse = Capability("refuse", list[int], int)
unwrite = Capability("unwrite", str, str)

lasting.serve_on(service)
service.agent(pay, approval="payments")(lambda ctx, text: f"paid {text}")


async def wait_for_gate(name):
    while not (FOLDER / name).exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)


@service.agent(one_at_a_time, concurrency=1)
async def take_turns(ctx, gate):
    await wait_for_gate(gate)
    return gate


@service.agent(Capability("stepwise", str, str))
async def take_steps(ctx, text):
    for name in "plan", text, "plan":
        await ctx.step(name, lambda: "found")
    if ctx.attempt == 1:
        raise ConnectionError("once")
    return await ctx.step("send", lambda: "sent")


@service.agent(unwrite)
async def undo_writing(ctx, text):
    if text.startswith("slow"):
        await wait_for_gate(text.replace(" ", ""))
    return "undone"


@service.agent(refuse)
async def always_fail(ctx, numbers):
    raise TerminalError("not today")


@service.workflow(tidy)
async def wait_and_clean_up(ctx, gate):
    try:
        return await ctx.receive("go", str)
    finally:
        await ctx.call(write, f"wait {gate}")


@service.workflow(sealed)
async def fail_for_good(ctx, text):
    await ctx.call(write, text)
    ctx.seal()
    raise TerminalError("it has all been undone")


@service.workflow(undoable)
async def run_undoable_tasks(ctx, gate):
    tasks = [
        Task("first", write, f"slow {gate}", undo=unwrite),
        Task("second", write, "b", after=["first"], undo=unwrite),
        Task("third", write, "wait never", after=["second"]),
    ]
    return await run_plan(ctx, tasks)


@service.workflow(reassigned)
async def run_a_task_elsewhere(ctx, _):
    task = Task("sum", refuse, [1, 2], retry=Retry(attempts=1), on_failure=[Reassign(add)])
    return await run_plan(ctx, [task])
