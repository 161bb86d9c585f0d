"""A transaction is at most the bound and one step, whatever one input sets off."""

import asyncio

import pytest

from callmesh import Retry, Service
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Pause
from callmesh.testing import Mesh
from callmesh.testing.host import MemoryHost
from kit.parts import echo, flow, never, other, serving

BIG = "x" * 400_000
MANY = 60
# A step here writes a big value at most three times: in a row, in its journal, and in a record.
MOST = 8_000_000 + 3 * len(BIG) + 10_000


@pytest.fixture(autouse=True)
def sizes(monkeypatch):
    """Of each transaction. All must be within the bound."""
    sizes, commit = [], MemoryHost.commit

    def measure(host, transaction):
        if host.service.name == "supervisor":
            sizes.append(sum(record.size for record in host.records_of(transaction)))
        return commit(host, transaction)

    monkeypatch.setattr(MemoryHost, "commit", measure)
    yield sizes
    assert max(sizes) <= MOST


def set_paused(mesh, name, paused):
    value = Pause(capability=name, at=0).encode() if paused else None
    mesh._log.append([Record(mesh._log.topics.registry, 0, f"pause/{name}".encode(), value)])


async def start_many(mesh, text=""):
    runs = [await mesh.start(flow, text) for _ in range(MANY)]
    await mesh.advance()
    return runs


async def call_with_much(ctx, text):
    return await ctx.call(echo, BIG, fallback=[other])


async def test_small_inputs_that_lead_to_big_records():
    async def workflow(ctx, text):
        ctx.start(echo, BIG, detach=True)

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(echo, never)
        await start_many(mesh)
        assert len(mesh.requests(echo)) == MANY


async def test_calls_whose_service_arrives():
    async with Mesh(serving(call_with_much)) as mesh:
        runs = await start_many(mesh)
        mesh.replace(echo, lambda ctx, text: "done")
        assert [await run.result() for run in runs] == ["done"] * MANY


async def test_a_later_call_does_not_overtake_those_that_are_being_released():
    async def workflow(ctx, text):
        for number in range(MANY):
            ctx.start(echo, f"{number} {BIG}")
            await asyncio.sleep(1)
        await ctx.receive("go", str)
        await ctx.call(echo, f"{MANY} last")

    async with Mesh(serving(workflow)) as mesh:
        run = await mesh.start(flow, "")
        await mesh.advance(2 * MANY)
        mesh.replace(echo, never)
        await run.signal("go", "")
        await mesh.advance()
    assert [int(text.split()[0]) for text in mesh.requests(echo)] == list(range(MANY + 1))


async def test_detached_calls_whose_service_arrives():
    async def workflow(ctx, text):
        ctx.start(echo, BIG, detach=True)

    async with Mesh(serving(workflow)) as mesh:
        await start_many(mesh)
        mesh.replace(echo, never)
        await mesh.advance()
        assert len(mesh.requests(echo)) == MANY


async def test_calls_that_all_move_to_a_fallback():
    async with Mesh(serving(call_with_much)) as mesh:
        mesh.replace(echo, never)
        mesh.replace(other, lambda ctx, text: "second")
        runs = await start_many(mesh)
        set_paused(mesh, "echo", True)
        assert [await run.result() for run in runs] == ["second"] * MANY


async def test_steps_that_wait_for_a_commit_after_a_crash():
    async def workflow(ctx, text):
        await ctx.receive("go", str)
        ctx.start(echo, BIG, detach=True)

    service = serving(workflow)
    async with Mesh(service) as mesh:
        mesh.replace(echo, never)
        runs = await start_many(mesh)
        await mesh.restart(service)
        for run in runs:
            await run.signal("go", "")
        await mesh.advance()
        assert len(mesh.requests(echo)) == MANY


async def test_runs_that_all_begin_when_their_workflow_is_resumed():
    async with Mesh(serving(call_with_much)) as mesh:
        mesh.replace(echo, lambda ctx, text: "done")
        set_paused(mesh, "flow", True)
        runs = await start_many(mesh)
        set_paused(mesh, "flow", False)
        assert [await run.result() for run in runs] == ["done"] * MANY


@pytest.mark.parametrize("kept_by", ["a paused run", "a paused workflow"])
async def test_one_run_with_many_signals_to_catch_up_on(kept_by):
    async def workflow(ctx, text):
        for _ in range(MANY):
            await ctx.receive("go", str)
            ctx.start(echo, BIG, detach=True)

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(echo, never)
        set_paused(mesh, "flow", kept_by == "a paused workflow")
        run = await mesh.start(flow, "")
        await mesh.advance()
        if kept_by == "a paused run":
            await run.pause()
        for _ in range(MANY):
            await run.signal("go", "")
        await mesh.advance()
        set_paused(mesh, "flow", False)
        await run.resume()
        await run.result()
        assert len(mesh.requests(echo)) == MANY


async def test_calls_that_wait_in_line_for_a_budget():
    async def workflow(ctx, text):
        with ctx.budget(tokens=1000):
            calls = []
            for _ in range(MANY):
                calls.append(ctx.start(other, BIG))
                await asyncio.sleep(1)
            return await asyncio.gather(*calls)

    async def child(ctx, text):
        return await asyncio.sleep(2 * MANY, "done")  # the first holds the whole budget

    async with Mesh(serving(workflow), serving(child, other, "children")) as mesh:
        assert await mesh.call(flow, "") == ["done"] * MANY


async def test_a_handler_that_answers_a_whole_batch():
    service = Service("supervisor")
    service.batch(echo, max_size=MANY)(lambda ctx, texts: [BIG] * len(texts))
    async with Mesh(service) as mesh:
        calls = [await mesh.start(echo, "") for _ in range(MANY)]
        assert [await call.result() for call in calls] == [BIG] * MANY


async def test_a_takeover_that_dead_letters_every_open_request():
    service = Service("supervisor")
    service.agent(echo)(never)
    async with Mesh(service) as mesh:
        set_paused(mesh, "echo", True)
        for _ in range(MANY):
            await mesh.start(echo, BIG, retry=Retry(attempts=1))
        await mesh.advance()
        await mesh.restart(Service("supervisor"))
        await mesh.advance()
    assert len(mesh.dead_letters) == MANY


async def test_a_registry_change_that_moves_no_call_writes_nothing(sizes):
    async with Mesh(serving(call_with_much)) as mesh:
        await start_many(mesh)
        before = len(sizes)
        set_paused(mesh, "unrelated", True)
        await mesh.advance()
    assert not sizes[before:]
