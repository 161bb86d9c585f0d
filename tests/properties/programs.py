"""Workflows made from data, so that any shape of asyncio code can be replayed.

As a program, it replays the runs in a file of rows, and prints why each would be parked.
"""

import asyncio
import json
import sys
from pathlib import Path

from callmesh import CallFailed, Capability, Service
from callmesh.core.workflow.replay import check_open_runs

step = Capability("step", str, str)
program = Capability("program", list, str)
service = Service("programs")


@service.workflow(program)
async def interpret(ctx, code):
    output = await ctx.call(step, f"0 {await evaluate(ctx, code)}"[:2000])
    await ctx.receive("end")  # the run stays open, so that it has a journal to replay
    return output


async def evaluate(ctx, code):
    return await globals()[f"_{code[0]}"](ctx, *code[1:])


def _tasks(ctx, parts):
    return [asyncio.create_task(evaluate(ctx, part)) for part in parts]


async def _call(ctx, seconds):
    try:
        return await ctx.call(step, f"{seconds} {ctx.uuid().hex[:4]} {ctx.now():%S}")
    except CallFailed as failure:
        return failure.kind


async def _sleep(ctx, seconds):
    return await asyncio.sleep(seconds, "slept")


async def _words(ctx, count):
    return await ctx.call(step, " ".join(["0", *{f"word{n}" for n in range(count)}]))


async def _in_turn(ctx, *parts):
    return ",".join([await evaluate(ctx, part) for part in parts])


async def _gather(ctx, *parts):
    return ",".join(await asyncio.gather(*_tasks(ctx, parts)))


async def _race(ctx, *parts):
    done, pending = await asyncio.wait(_tasks(ctx, parts), return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return ",".join(task.result() for task in done)


async def _as_completed(ctx, *parts):
    return ",".join([await task for task in asyncio.as_completed(_tasks(ctx, parts))])


async def _group(ctx, *parts):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(evaluate(ctx, part)) for part in parts]
    return ",".join(task.result() for task in tasks)


async def _in_time(ctx, *parts):
    try:
        async with asyncio.timeout(2):
            return await _gather(ctx, *parts)
    except TimeoutError:
        return "late"


async def _cleaning_up(ctx, first, *rest):
    try:
        return await evaluate(ctx, first)
    finally:
        await _in_turn(ctx, *rest)


if __name__ == "__main__":
    tables = json.loads(Path(sys.argv[1]).read_text())
    encoded = ({key: value.encode() for key, value in rows.items()} for rows in tables)
    print(json.dumps([why for rows in encoded for _, why in check_open_runs(service, rows)]))
