"""What an operator's retry keeps, and what one busy or paused thing must not hold up."""

import asyncio

import pytest

from callmesh import CallFailed, Capability, Service, TerminalError, Topic, Unavailable
from callmesh.core.state.directory import Directory
from callmesh.protocol.messages import RetryRun
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Pause
from callmesh.testing import Mesh
from callmesh.views.letters import open_letters
from callmesh.views.redrive import Planner
from kit.parts import calling, echo, flow, other, raising, serving, slow

NEWS = Topic("news")


@pytest.mark.parametrize("always_crash", [False, True])
async def test_a_retry_repeats_nothing_that_was_done_after_the_failure(always_crash):
    async def workflow(ctx, text):
        async def bill():
            quote = await ctx.call(echo, "quote")
            ctx.publish(NEWS, quote)
            await ctx.call(echo, "charge")
            ctx.start(echo, "detached", detach=True)
            return await ctx.call(echo, "unfinished")

        billing = asyncio.create_task(bill())
        try:
            await ctx.call(other, "ship")
        except CallFailed:
            await asyncio.sleep(25)
            raise
        return await billing

    calls = []

    async def note(ctx, text):
        calls.append((text, ctx.call_id))
        return await asyncio.sleep(10, text)

    service = serving(workflow, publishes=[NEWS], output=Topic("out"))
    async with Mesh(service, always_crash=always_crash) as mesh:
        mesh.replace(echo, note)
        mesh.replace(other, raising(TerminalError("no van")))
        run = await mesh.start(flow, "", id="run")
        await mesh.advance(100)
        mesh.replace(other, slow(1))
        run._send(RetryRun(capability="flow", call_id="run", revision=0))
        await mesh.advance(100)
    assert [result["output"] for result in mesh.read("out")] == [None, "unfinished"]
    assert sorted(text for text, _ in calls) == ["charge", "detached", "quote", *["unfinished"] * 2]
    assert (len(set(calls)), mesh.read(NEWS)) == (4, ["quote"])


async def results_of_retries(mesh, run, retries):
    for revision in range(retries):
        run._send(RetryRun(capability="flow", call_id="run", revision=revision))
        await mesh.advance(100)
    return [result["status"] for result in mesh.read("out")]


@pytest.mark.parametrize("always_crash", [False, True])
@pytest.mark.parametrize(("seals", "last"), [(False, "completed"), (True, "cancelled")])
async def test_a_retry_finishes_a_failed_clean_up_before_any_work(seals, last, always_crash):
    async def workflow(ctx, text):
        try:
            return await ctx.call(echo, "work")
        except asyncio.CancelledError:
            await ctx.call(other, "refund")
            if seals:
                ctx.seal()
            raise

    async with Mesh(serving(workflow, output=Topic("out")), always_crash=always_crash) as mesh:
        mesh.replace(echo, slow(10))
        mesh.replace(other, raising(TerminalError("no till")))
        run = await mesh.start(flow, "", id="run")
        await mesh.advance(1)
        await run.cancel()
        await mesh.advance(100)
        mesh.replace(other, slow(1))
        assert await results_of_retries(mesh, run, 2) == ["failed", "cancelled", last]


@pytest.mark.parametrize("always_crash", [False, True])
@pytest.mark.parametrize("status", ["cancelled", "failed"])
async def test_a_seal_holds_in_the_very_step_that_ends_the_run(status, always_crash):
    async def workflow(ctx, text):
        try:
            return await ctx.call(echo, "work")
        except (asyncio.CancelledError, CallFailed):
            ctx.publish(NEWS, "undone")
            ctx.seal()
            raise

    service = serving(workflow, publishes=[NEWS], output=Topic("out"))
    async with Mesh(service, always_crash=always_crash) as mesh:
        mesh.replace(echo, slow(10) if status == "cancelled" else raising(TerminalError("no")))
        run = await mesh.start(flow, "", id="run")
        await mesh.advance(1)
        await run.cancel()
        await mesh.advance(100)
        mesh.replace(echo, slow(1))
        assert await results_of_retries(mesh, run, 2) == [status] * 3
    assert mesh.read(NEWS) == ["undone"]


async def test_a_deadline_is_not_delivered_again_after_each_crash():
    async def workflow(ctx, text):
        try:
            await asyncio.sleep(10)
        finally:
            await asyncio.sleep(1)

    async with Mesh(serving(workflow, output=Topic("out")), always_crash=True) as mesh:
        await mesh.start(flow, "", timeout=1)
        await mesh.advance(100)
    assert [result["error"]["kind"] for result in mesh.read("out")] == ["timeout"]


async def test_a_workflows_letter_is_not_redriven_once_its_run_is_forgotten():
    async def workflow(ctx, text):
        raise TerminalError("no")

    async with Mesh(serving(workflow)) as mesh:
        await mesh.start(flow, "")
        await mesh.advance(2 * 86_400)
        topics, directory = mesh._log.topics, Directory()
        list(map(directory.apply, mesh._log.read(topics.registry)))
        (letter,) = open_letters(topics, mesh._log.read(topics.dlq))
    plan = Planner(topics, directory, [], {}, 0).plan(letter, "redrive", None, None)
    assert (plan.refused, "would begin from nothing" in plan.effect) == (True, True)


@pytest.mark.parametrize("trouble", ["paused", "unavailable"])
async def test_a_stopped_agent_does_not_block_the_others_in_its_service(trouble):
    async def down(ctx, text):
        raise Unavailable(retry_after=600)

    service = Service("both")
    service.agent(echo)(down)
    service.agent(other)(slow(0))
    async with Mesh(service) as mesh:
        if trouble == "paused":
            pause = Pause(capability="echo", at=0)
            mesh._log.append([Record(mesh._log.topics.registry, 0, b"pause/echo", pause.encode())])
        calls = [await mesh.start(echo, "") for _ in range(700)]
        began = mesh.now()
        assert await mesh.call(other, "through") == "through"
        assert (mesh.now() - began).total_seconds() < 60
        await mesh.advance()
        assert calls[0].status == ("held" if trouble == "unavailable" else "running")


async def test_one_busy_key_does_not_block_the_others():
    async def workflow(ctx, text):
        return await ctx.call(echo if text == "busy" else other, text, timeout=None)

    service = Service("supervisor", max_active_runs=50)
    service.workflow(flow, key=lambda text: text)(workflow)
    async with Mesh(service) as mesh:
        mesh.replace(other, slow(0))
        for _ in range(100):
            await mesh.start(flow, "busy")
        assert await mesh.call(flow, "quiet") == "quiet"


async def test_a_child_that_is_sent_during_a_pause_is_paused_too():
    child = Capability("child", str, object)
    async with Mesh(calling(child)) as mesh:
        mesh.replace(echo, slow(1))
        run = await mesh.start(flow, "a")
        await mesh.advance(1)
        await run.pause()
        await mesh.advance(1)
        await mesh.restart(serving(calling()._newest("flow").handler, child, "children"))
        await mesh.advance(60)
        assert mesh.requests(echo) == []
        await run.resume()
        assert await run.result() == "a"
