"""Tenants, schedules and runs that last, for a sample of format 2. It must never change.

From `tests/`: python -m formats.sharing formats/v2/sharing.jsonl
"""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

from callmesh import Capability, Service
from callmesh.testing import Mesh
from formats.scenario import save

collect = Capability("collect", list[int], list[int])
chore = Capability("chore", str, str)
# More than a journal takes in of one name.
CROWD = range(1, 106)


def service(done, *, healthy):
    desk = Service("desk")

    @desk.agent(chore, concurrency=1, attempt_timeout=None, fair_by=lambda text: text[0])
    async def work(ctx, text):
        if not healthy:
            await asyncio.Event().wait()
        done.append(text)
        return text

    @desk.workflow(collect)
    async def gather(ctx, seen):
        ctx.on_query("seen", lambda: seen)
        if not seen:
            ctx.continue_as_new([0])
        asked = await ctx.receive("ask", with_reply=True)
        await ctx.receive("go")
        asked.reply("now")
        return [*seen, *[await ctx.receive("add", int) for _ in CROWD]]

    desk.schedule("hourly", chore, "hourly", cron="0 * * * *", timezone="Asia/Kolkata")
    desk.schedule("paused", chore, "paused", every=60, overlap="skip", priority="low")
    return desk


async def _sample():
    async with Mesh(always_replay=True) as mesh:
        mesh._options |= {"agent_queue": 1, "max_read_ahead": 1}  # so that calls wait on disk
        mesh._launch(service([], healthy=False), mesh._fake_loop)
        run = await mesh.start(collect, [], id="lasting")
        await run.query("seen")
        with suppress(TimeoutError):
            await run.ask("ask", timeout=1)
        for number in CROWD:
            await run.signal("add", number)
        for text in "a1", "a2", "a3", "b1":
            await mesh.start(chore, text, id=text, priority="high" if text == "b1" else None)
        await mesh.start(chore, "later", id="later", delay=600)
        await (await mesh.schedule("paused")).pause()
        await mesh.advance(1)
        return mesh._log.in_order


if __name__ == "__main__":
    save(asyncio.run(_sample()), Path(sys.argv[1]))
