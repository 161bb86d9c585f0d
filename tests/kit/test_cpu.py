"""Runs take turns at the CPU. A step here costs what its input says, on a fake stopwatch."""

import asyncio

import pytest

from callmesh import Capability, Service
from kit.fleet import Fleet

heavy, light, other = (Capability(name, str, str) for name in ("heavy", "light", "other"))
STEP_SECONDS = 2


class Scene:
    def __init__(self):
        self.cpu_seconds, self.steps = 0.0, []
        self.step_began_at, self.lags = {}, []  # how far each step's clock was behind
        self.light_steps, self.slowed_light_step = 0, None  # as by the garbage collector
        service = Service("desk")
        for capability in heavy, light, other:
            service.workflow(capability)(self._workflow)
        self.fleet = Fleet(service, stopwatch=lambda: self.cpu_seconds)
        self.fleet.start().take_over()

    async def _workflow(self, ctx, text):
        for _ in range(3):
            self.steps.append(text)
            self.step_began_at[text] = self.fleet.log.now
            if text.startswith("heavy"):
                self.cpu_seconds += STEP_SECONDS
                self.fleet.log.now += STEP_SECONDS
            else:
                self.cpu_seconds += 0.02 * (self.light_steps == self.slowed_light_step)
                self.light_steps += 1
            began = ctx.now()
            await asyncio.sleep(0.01)
            self.lags.append(self.step_began_at.pop(text) - began.timestamp())
        return text

    def ask_heavy_runs(self):
        for number in range(10):
            self.fleet.ask(f"heavy {number}", heavy)

    def heavy_steps_before_the_end_of(self, text):
        before = len(self.steps)
        assert self.fleet.run(60, until=lambda: self.steps.count(text) == 3)
        return sum(step.startswith("heavy") and step != text for step in self.steps[before:])


@pytest.mark.parametrize("heavy_steps_taken", [1, 15])
def test_a_light_run_waits_for_few_heavy_steps(heavy_steps_taken):
    scene = Scene()
    scene.ask_heavy_runs()
    scene.fleet.run(60, until=lambda: len(scene.steps) >= heavy_steps_taken)
    scene.fleet.ask("light", light)
    assert scene.heavy_steps_before_the_end_of("light") <= 1


def test_a_heavy_run_does_not_wait_for_all_those_of_another_workflow():
    scene = Scene()
    scene.ask_heavy_runs()
    scene.fleet.ask("heavy alone", other)
    assert scene.heavy_steps_before_the_end_of("heavy alone") <= 8


def test_heavy_runs_end_under_a_stream_of_light_ones_and_their_clocks_do_not_lag():
    scene = Scene()
    scene.ask_heavy_runs()
    for number in range(200):
        scene.fleet.ask(f"light {number}", light)
        scene.fleet.run(0.1)
    endings = scene.fleet.endings
    assert [endings.get(f"heavy {number}", "open") for number in range(10)] == [None] * 10
    assert max(scene.lags) < 0.001


@pytest.mark.parametrize(
    ("first_at", "second_at", "times_out"), [(7, 12, False), (7, 25, True), (None, 25, True)]
)
def test_a_wait_for_the_cpu_does_not_decide_whether_a_signal_beats_its_timeout(
    first_at, second_at, times_out
):
    cpu_seconds, service = [0.0], Service("desk")

    async def receive(ctx, name, seconds):
        async with asyncio.timeout(seconds):
            return await ctx.receive(name, str)

    @service.workflow(heavy)
    async def workflow(ctx, text):
        cpu_seconds[0] += 0.02
        if text == "patient":
            first = receive(ctx, "a", 10) if first_at else asyncio.sleep(10, "slept")
            return " ".join(await asyncio.gather(first, receive(ctx, "b", 16)))
        await ctx.receive("go", str)
        cpu_seconds[0] += 1
        fleet.log.now += 1
        return text

    fleet = Fleet(service, stopwatch=lambda: cpu_seconds[0])
    fleet.start().take_over()
    others = [f"{number}" for number in range(24)]
    for text in *others, "patient":
        fleet.ask(text, heavy)
    began = fleet.log.now
    fleet.run(7)
    for text in others:
        fleet.signal(heavy, text, "go")
    if first_at:
        fleet.signal(heavy, "patient", "a")
    fleet.run(60, until=lambda: fleet.log.now > began + second_at)
    fleet.signal(heavy, "patient", "b")
    fleet.run(40)
    (ended,) = (event for event in fleet.events("ended") if event.call_id == "patient")
    assert ended.at > began + 26  # so it did wait
    assert (ended.failure is not None, "TimeoutError" in str(ended.failure)) == (times_out,) * 2


@pytest.mark.parametrize("batch_bytes", range(500, 4000, 250))
def test_a_heavy_run_takes_its_next_entry_wherever_the_batch_fills(batch_bytes):
    cpu_seconds, service = [0.0], Service("desk")

    @service.workflow(other)
    async def parent(ctx, text):
        return await ctx.call(heavy, text)

    @service.workflow(heavy)
    async def child(ctx, text):
        await ctx.receive("a", str)
        cpu_seconds[0] += 1
        return await ctx.receive("b", str)

    fleet = Fleet(service, stopwatch=lambda: cpu_seconds[0], max_batch_bytes=batch_bytes)
    fleet.start().take_over()
    fleet.ask("parent", other)
    fleet.run(3)
    (child_id,) = (event.call_id for event in fleet.events("started") if event.parent)
    fleet.pause(heavy, child_id, True)
    fleet.signal(heavy, child_id, "a")
    fleet.signal(heavy, child_id, "b")
    fleet.run(3)
    fleet.pause(heavy, child_id, False)
    fleet.run(3)
    assert fleet.endings == {child_id: None, "parent": None}


@pytest.mark.parametrize("slowed_step", [0, 20])
def test_one_slow_step_of_a_light_workflow_does_not_put_its_runs_behind_the_heavy_ones(slowed_step):
    scene = Scene()
    scene.ask_heavy_runs()
    scene.fleet.run(60, until=lambda: len(scene.steps) >= 5)
    scene.slowed_light_step = slowed_step
    for number in range(20):
        scene.fleet.ask(f"light {number}", light)
    before = len(scene.steps)
    assert scene.fleet.run(200, until=lambda: scene.light_steps == 60)
    assert sum(step.startswith("heavy") for step in scene.steps[before:]) <= 1
