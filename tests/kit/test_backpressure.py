"""A capability that is full holds back only its own work, and that waits on disk or in Kafka."""

import asyncio

import pytest

from callmesh import CallFailed, Capability, Retry, Service, TerminalError, Topic, Unavailable
from callmesh.core.node.pulse import Pulse
from callmesh.core.state.directory import Directory
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Heartbeat
from callmesh.protocol.reports import Wait
from callmesh.testing import Mesh
from kit.desk import Desk
from kit.parts import echo, other, raising, slow

stuck, healthy = Capability("stuck", str, str), Capability("healthy", str, str)
ROOM = 3


def desk(first, second=None, room=ROOM, **options):
    service = Service("desk", max_active_runs=room)
    service.workflow(stuck, input=Topic("stuck.in"), output=Topic("stuck.out"), **options)(first)
    service.workflow(healthy, input=Topic("healthy.in"))(second or call_other)
    return service


async def call_echo(ctx, text):
    return await ctx.call(echo, text, timeout=None)


async def call_other(ctx, text):
    return await ctx.call(other, text)


def mesh_of(service, **layout):
    mesh = Mesh(service)
    mesh._options |= layout
    return mesh


def host(mesh):
    return mesh._workers["desk"].host


def census(mesh):
    return host(mesh).core.census(mesh._log.now)


def in_memory(mesh):
    return sum(len(each.runs._residency.runs) for each in host(mesh).core._partitions.values())


async def start_many(mesh, count, capability=stuck, prefix=""):
    runs = [await mesh.start(capability, f"{prefix}{number}") for number in range(count)]
    await mesh.advance()
    return runs


class Counting:
    """An agent that takes a second, and notes how many calls it has had at once."""

    def __init__(self):
        self.running = self.most = 0

    async def __call__(self, ctx, text):
        self.running += 1
        self.most = max(self.most, self.running)
        await asyncio.sleep(1)
        self.running -= 1
        return text


async def test_requests_for_a_stuck_workflow_wait_on_disk_and_another_goes_on():
    async with mesh_of(desk(call_echo)) as mesh:
        mesh.replace(echo, raising(Unavailable("down", retry_after=5)))
        mesh.replace(other, lambda ctx, text: "well")
        runs = await start_many(mesh, 40)
        assert await mesh.call(healthy, "") == "well"

        (full,) = census(mesh).full
        assert (full.capability, full.active, full.queued) == ("stuck", ROOM, 40 - ROOM)
        assert full.waits == [Wait(callee="echo", state="unavailable", calls=ROOM)]
        assert (in_memory(mesh), runs[-1].status) == (ROOM, "waiting")
        mesh.replace(echo, lambda ctx, text: text)
        assert [await run.result() for run in runs] == [str(number) for number in range(40)]
        assert not census(mesh).full


async def test_only_the_stuck_workflows_input_is_left_in_kafka():
    async with mesh_of(desk(call_echo)) as mesh:
        mesh.replace(other, lambda ctx, text: text)
        await start_many(mesh, ROOM)
        for number in range(10):
            mesh.produce("stuck.in", f"late {number}")
            mesh.produce("healthy.in", f"fine {number}")
        await mesh.advance(1)
        assert (len(mesh.requests(other)), len(mesh.requests(stuck))) == (10, ROOM)
        mesh.replace(echo, lambda ctx, text: text)
        await mesh.advance(1)
        assert len(mesh.read("stuck.out")) == ROOM + 10


async def test_another_workers_overflow_holds_the_input_too_for_as_long_as_it_says_so():
    async with mesh_of(desk(call_echo)) as mesh:
        directory = Directory("desk")
        pulse, core = Pulse("desk", "registry", directory), host(mesh).core
        for now, service, told, held in (
            (0, "elsewhere", ["stuck"], False),
            (1, "desk", ["stuck"], True),
            (2, "desk", None, True),  # a third worker has room
            (6, "desk", None, False),
        ):
            beat = Heartbeat(service=service, at=0, overflowing=told)
            pulse.follow([Record("registry", 0, beat.key.encode(), beat.encode())], now)
            host(mesh).directory.overflowing = directory.overflowing
            holds = core._backpressure.holds
            assert (holds("stuck.in"), holds("healthy.in")) == (held, False)


async def test_at_the_bound_on_disk_requests_stay_in_kafka_and_the_census_says_so():
    async with mesh_of(desk(call_echo), max_queued=5) as mesh:
        mesh.replace(other, lambda ctx, text: "well")
        await start_many(mesh, ROOM + 5)
        late = await mesh.start(healthy, "")
        await mesh.advance(1)
        assert (late.status, census(mesh).full[0].holds_up_others) == ("pending", True)
        mesh.replace(echo, lambda ctx, text: text)
        assert await late.result() == "well"


async def test_a_long_queue_on_one_key_keeps_its_order_and_holds_up_no_other_key():
    service = desk(call_echo, key=lambda text: text.strip("0123456789"))
    async with mesh_of(service, max_runs_in_memory=2) as mesh:
        mesh.replace(echo, slow(1))
        runs = await start_many(mesh, 60, prefix="hot")
        assert await mesh.call(stuck, "cold") == "cold"
        assert (runs[-1].status, in_memory(mesh) <= 3) == ("waiting", True)
        await runs[-1].result()
        hot = [text for text in mesh.requests(echo) if text != "cold"]
        assert hot == [f"hot{number}" for number in range(60)]


@pytest.mark.parametrize("in_memory", [0, 1000])
@pytest.mark.parametrize("cause", ["timer", "signal", "answer", "redrive"])
async def test_runs_that_wake_together_are_admitted_like_new_ones(cause, in_memory):
    async def workflow(ctx, text):
        if cause == "timer":
            await asyncio.sleep(100)
        elif cause == "signal":
            await ctx.receive("go", str)
        elif cause == "answer":
            await ctx.ask("Go?", str)
        return await ctx.call(echo, text, retry=Retry(on_exhausted="hold"))

    async with mesh_of(desk(workflow), max_runs_in_memory=in_memory) as mesh:
        mesh.replace(echo, raising(TerminalError("not yet")))
        runs, agent = await start_many(mesh, 30), Counting()
        mesh.replace(echo, agent)
        for run in runs if cause == "signal" else ():
            await run.signal("go", "now")
        for letter in mesh.dead_letters:
            mesh.redrive(letter)
        for question in await mesh.questions():
            await mesh.answer(question, "yes")
        assert [await run.result() for run in runs] == [str(number) for number in range(30)]
        assert agent.most == ROOM


async def test_the_bound_counts_bytes(monkeypatch):
    monkeypatch.setattr("callmesh.core.runs.room.MAX_ACTIVE_BYTES", 1_000_000)
    async with mesh_of(desk(call_echo, room=1000)) as mesh:
        mesh.replace(echo, agent := Counting())
        for run in await start_many(mesh, 20, prefix="x" * 100_000):
            await run.result()
        assert agent.most == 5  # each has its input in its own row, and in its call's


async def test_a_deadline_and_a_cancellation_reach_runs_that_wait_for_room():
    async with mesh_of(desk(call_echo)) as mesh:
        await start_many(mesh, ROOM)
        timed, cancelled = await mesh.start(stuck, "", timeout=5), await mesh.start(stuck, "")
        await mesh.advance(1)
        await cancelled.cancel()
        for run, kind in (cancelled, "cancelled"), (timed, "timeout"):
            with pytest.raises(CallFailed) as caught:
                await run.result()
            assert (caught.value.kind, caught.value.may_have_happened) == (kind, False)


async def test_runs_that_hold_every_place_cannot_starve_the_holder_of_the_key_they_wait_for():
    async def workflow(ctx, text):
        if text.startswith("parent"):
            return await ctx.call(stuck, "key child", timeout=None)
        await asyncio.sleep(10 if text == "key holder" else 0)
        return await ctx.call(echo, text)

    async with mesh_of(desk(workflow, key=lambda text: text.split()[0])) as mesh:
        mesh.replace(echo, lambda ctx, text: text)
        holder = await mesh.start(stuck, "key holder")
        parents = await start_many(mesh, ROOM, prefix="parent")
        assert await holder.result() == "key holder"
        assert [await parent.result() for parent in parents] == ["key child"] * ROOM


async def test_a_slow_agent_holds_up_no_other_agent_of_its_service():
    service, opened = Service("desk"), asyncio.Event()

    @service.agent(echo, concurrency=1)
    async def wait(ctx, text):
        await opened.wait()
        return text

    service.agent(other)(lambda ctx, text: "well")
    async with mesh_of(service, agent_queue=4) as mesh:
        calls = [await mesh.start(echo, str(number)) for number in range(30)]
        assert await mesh.call(other, "") == "well"
        (full,) = census(mesh).full
        assert (full.capability, full.active, full.queued) == ("echo", 5, 25)
        opened.set()
        assert [await call.result() for call in calls] == [str(number) for number in range(30)]


def test_a_timeout_that_falls_due_in_line_holds_against_a_later_signal():
    async def hog_or_wait(ctx, text):
        if text == "hog":
            return await ctx.call(echo, text, timeout=100)
        try:
            async with asyncio.timeout(10):
                return await ctx.receive("go", str)
        except TimeoutError:
            return "timed out"

    one = Desk(hog_or_wait, room=1)
    one.start("waiter")
    one.start("hog")
    one.log.now += 50
    one.work()
    one.signal("waiter", "late")
    assert not one.replies()
    one.log.now += 100
    one.work()
    assert one.replies() == [None, "timed out"]
