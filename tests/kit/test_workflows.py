"""Workflows as plain asyncio: waiting, cancelling, signals, keys and new code."""

import asyncio
import socket
import subprocess
import sys

import pytest
from pydantic import BaseModel

from callmesh import CallFailed, Capability, Service
from callmesh.testing import Mesh, Stalled
from kit.parts import echo, flow, never, other, seconds_since, serving, slow

DAY = 86_400


async def test_a_run_that_left_memory_stays_out_of_it_even_after_a_repeat():
    async def workflow(ctx, text):
        return text + await ctx.receive("go", str)

    async with Mesh(serving(workflow), always_replay=True) as mesh:
        core = mesh._workers["supervisor"].host.core
        for text in "first", "again":
            handle = await mesh.start(flow, text, id="same")
            await mesh.advance(1)
            assert core.census(0).runs == {("flow", "waiting"): 1}
            assert not any(part.runs._residency.runs for part in core._partitions.values())
        await handle.signal("go", "!")
        assert await handle.result() == "first!"


@pytest.mark.parametrize("always_replay", [False, True])
async def test_asyncio_works_and_is_durable(always_replay):
    async def workflow(ctx, text):
        both = await asyncio.gather(ctx.call(echo, "a"), ctx.call(echo, "b"))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(ctx.call(echo, letter)) for letter in "cd"]
        await asyncio.sleep(DAY)
        try:
            async with asyncio.timeout(60):
                await ctx.call(other, "never answered")
        except TimeoutError:
            racers = [asyncio.create_task(ctx.call(c, "e")) for c in (other, echo)]
        done, _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        return [*both, *(task.result() for task in [*tasks, *done])]

    async with Mesh(serving(workflow), always_replay=always_replay) as mesh:
        mesh.replace(echo, slow(1))
        mesh.replace(other, never)
        began = mesh.now()
        assert await mesh.call(flow, "x") == list("abcde")
        assert seconds_since(mesh, began) == DAY + 63
    assert mesh.requests(echo) == list("abcde")
    assert not mesh.dead_letters


async def test_time_and_chance_survive_a_restart_and_differ_between_runs():
    async def workflow(ctx, text):
        drawn = f"{ctx.now()} {ctx.random.random()} {ctx.uuid()}"
        ctx.progress("drawn")
        return [drawn, await ctx.call(echo, drawn)]

    service = serving(workflow)
    async with Mesh(service) as mesh:
        mesh.replace(echo, slow(100))
        runs = [await mesh.start(flow, "x") for _ in range(2)]
        await mesh.advance(50)
        await mesh.restart(service)
        (replayed, first), (_, second) = [await run.result() for run in runs]
    assert replayed == first != second
    assert first.startswith("2026-01-01 00:00:00+00:00")
    assert [event.text for event in mesh.events if event.kind == "progress"] == ["drawn"] * 2


async def test_cancelling_reaches_every_descendant_and_finally_can_still_call():
    child, stopped = Capability("child", str, str), []

    async def hang(ctx, text):
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(text)

    async def branch(ctx, name):
        try:
            return await ctx.call(echo, name)
        finally:
            await ctx.call(other, f"undo {name}")

    async def parent(ctx, text):
        await asyncio.gather(ctx.call(child, "deep"), branch(ctx, "left"), branch(ctx, "right"))

    undone = []

    async def undo(ctx, text):
        await asyncio.sleep(len(text))
        undone.append(text)
        return text

    async with Mesh(serving(parent), serving(branch, child, "below")) as mesh:
        mesh.replace(echo, hang)
        mesh.replace(other, undo)
        run = await mesh.start(flow, "x")
        await mesh.advance(1)
        await run.cancel("not needed")
        await mesh.advance(1)
        await run.cancel("a repeat must not cut the clean-up short")
        with pytest.raises(CallFailed, match=r"\(cancelled\): not needed"):
            await run.result()
        await mesh.advance(60)
        assert sorted(stopped) == ["deep", "left", "right"]
    assert sorted(undone) == ["undo deep", "undo left", "undo right"]
    assert not mesh.dead_letters


async def test_ending_a_run_cancels_the_calls_that_it_left_open():
    contexts = []

    async def workflow(ctx, text):
        forgotten = asyncio.create_task(ctx.call(echo, text))
        await asyncio.sleep(1)
        return forgotten.done()

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(echo, lambda ctx, text: contexts.append(ctx) or never(ctx, text))
        assert await mesh.call(flow, "x") is False
        assert [context.cancelled for context in contexts] == [True]


async def test_a_callers_deadline_ends_the_run():
    async def workflow(ctx, text):
        await asyncio.sleep(DAY)

    async with Mesh(serving(workflow)) as mesh:
        with pytest.raises(CallFailed, match="deadline") as failure:
            await mesh.call(flow, "x", timeout=10)
    assert failure.value.kind == "timeout"


@pytest.mark.parametrize("key", [None, str], ids=["plain", "keyed"])
@pytest.mark.parametrize("text", "abcd")
async def test_early_signals_and_cancellations_are_kept(key, text):
    async def workflow(ctx, text):
        return [await ctx.receive("n", int), await ctx.receive("n", int)]

    async with Mesh(serving(workflow, key=key)) as mesh:
        run, doomed = await mesh.start(flow, text), await mesh.start(flow, text + "!")
        await doomed.cancel()
        await run.signal("n", 1)
        await run.signal("unheard", 7)
        await mesh.advance(3 * DAY)
        assert (run.status, doomed.status) == ("waiting", "cancelled")
        await run.signal("n", "not a number")
        await run.signal("n", 2)
        assert await run.result() == [1, 2]
    assert any("signal n is not valid" in (event.text or "") for event in mesh.events)


async def test_a_signal_that_comes_too_late_is_dead_lettered():
    async def workflow(ctx, text):
        return text

    async with Mesh(serving(workflow)) as mesh:
        run = await mesh.start(flow, "x", id="r")
        await run.result()
        await run.signal("approve", True)
        await mesh.advance()
    assert [letter.failure.message for letter in mesh.dead_letters] == [
        "run r ended before signal approve reached it"
    ]


class Turn(BaseModel):
    user: str
    text: str
    seconds: float = 1


chat = Capability("chat", Turn, list[str])


async def remember(ctx, turn):
    ctx.memory.setdefault("said", []).append(turn.text)
    await asyncio.sleep(turn.seconds)
    if turn.text == "fail":
        raise ValueError("no")
    return ctx.memory["said"]


async def test_keyed_runs_go_in_order_and_share_memory():
    service = serving(remember, chat, key=lambda turn: turn.user, memory_ttl=DAY)
    async with Mesh(service) as mesh:
        began = mesh.now()
        texts = ["1", "2", "fail", "3", "4", "5"]
        runs = [
            await mesh.start(chat, Turn(user="a/b", text=text, seconds=100 - 10 * n))
            for n, text in enumerate(texts)
        ]
        assert await mesh.call(chat, Turn(user="a", text="apart")) == ["apart"]
        assert seconds_since(mesh, began) == 1
        await mesh.restart(service)
        assert await runs[-1].result() == ["1", "2", "3", "4", "5"]

        slow_turn = Turn(user="a/b", text="6", seconds=3 * DAY)
        assert len(await mesh.call(chat, slow_turn)) == 6
        assert len(await mesh.call(chat, Turn(user="a/b", text="7"))) == 7
        await mesh.advance(DAY + 1)
        assert await mesh.call(chat, Turn(user="a/b", text="anew")) == ["anew"]


async def test_a_keyed_run_is_one_run_even_if_a_repeat_has_another_key():
    async with Mesh(serving(remember, chat, key=lambda turn: turn.user)) as mesh:
        turns = [Turn(user=user, text=user) for user in "abcdef"]
        assert [await mesh.call(chat, turn, id="same") for turn in turns] == [["a"]] * 6


async def test_memory_needs_a_key_and_must_be_json():
    async def hoard(ctx, text):
        ctx.memory["thing"] = object()

    for key, message in (None, "needs a keyed workflow"), (str, "ctx.memory is not valid"):
        async with Mesh(serving(hoard, key=key)) as mesh:
            with pytest.raises(CallFailed, match=message):
                await mesh.call(flow, "x")


async def test_parents_cannot_starve_their_children_on_a_full_worker():
    service, child = Service("supervisor", max_active_runs=2), Capability("child", str, str)
    at_once = []

    @service.workflow(flow)
    async def parent(ctx, text):
        return await ctx.call(child, text)

    @service.workflow(child)
    async def leaf(ctx, text):
        return await ctx.call(echo, text)

    async def counting(ctx, text):
        at_once.append(mesh.now())
        return await slow(1)(ctx, text)

    async with Mesh(service) as mesh:
        mesh.replace(echo, counting)
        runs = [await mesh.start(flow, str(n)) for n in range(10)]
        assert [await run.result() for run in runs] == list(map(str, range(10)))
    assert max(map(at_once.count, at_once)) <= 2


async def test_sleeping_runs_do_not_fill_a_worker():
    service = Service("supervisor", max_active_runs=2)

    @service.workflow(flow)
    async def nap(ctx, text):
        await asyncio.sleep(DAY)

    async with Mesh(service) as mesh:
        runs = [await mesh.start(flow, "x") for _ in range(10)]
        await mesh.advance(DAY)
        assert {run.status for run in runs} == {"completed"}


async def asyncio_socket():
    await asyncio.open_connection("127.0.0.1", 1)


async def blocking_socket():
    with socket.socket() as connection:
        connection.connect(("127.0.0.1", 1))


async def thread():
    await asyncio.to_thread(print)


async def process():
    subprocess.run([sys.executable, "-c", ""])  # noqa: ASYNC221


@pytest.mark.parametrize("do_io", [asyncio_socket, blocking_socket, thread, process])
async def test_io_in_a_workflow_says_to_move_it_to_an_agent(do_io):
    async def workflow(ctx, text):
        await do_io()

    async with Mesh(serving(workflow)) as mesh:
        with pytest.raises(CallFailed, match=r"cannot do I/O .* move it to an agent"):
            await mesh.call(flow, "x")


class TestNewCode:
    @staticmethod
    async def old(ctx, text):
        first = await ctx.call(echo, "one")
        return first + await ctx.call(other, "two")

    @staticmethod
    async def new(ctx, text):
        first = await ctx.call(echo, "uno")
        return first + await ctx.call(other, "dos")

    async def test_a_run_that_diverges_is_parked_and_resumes_under_fixed_code(self):
        async with Mesh(serving(self.old)) as mesh:
            mesh.replace(echo, slow(10))
            mesh.replace(other, slow(10))
            run = await mesh.start(flow, "x")
            await mesh.advance(15)
            await mesh.restart(serving(self.new))
            with pytest.raises(Stalled) as stalled:
                await run.result()
            assert run.status == "parked"
            assert (
                'replay differs at entry 0 (start): the journal has [call echo "one"], '
                'and the code now gives [call echo "uno"]'
            ) in str(stalled.value)

            await mesh.restart(serving(self.old))
            assert await run.result() == "onetwo"
        assert (mesh.requests(echo), mesh.requests(other)) == (["one"], ["two"])

    async def test_versions_live_side_by_side(self):
        both = serving(self.old)
        both.workflow(flow, version=2)(self.new)
        async with Mesh(serving(self.old)) as mesh:
            mesh.replace(echo, slow(10))
            mesh.replace(other, slow(10))
            run = await mesh.start(flow, "x")
            await mesh.advance(5)
            await mesh.restart(serving(self.new, version=2))
            with pytest.raises(Stalled, match="began on version 1 of flow"):
                await run.result()
            await mesh.restart(both)
            assert (await run.result(), await mesh.call(flow, "x")) == ("onetwo", "unodos")

    async def test_an_optional_field_or_another_timeout_parks_nothing(self):
        class Before(BaseModel):
            text: str

        class After(Before):
            language: str = "en"

        def version(model, timeout):
            async def workflow(ctx, text):
                ask = Capability("ask", model, str)
                return await ctx.call(ask, model(text=text), timeout=timeout)

            return serving(workflow)

        async with Mesh(version(Before, 100)) as mesh:
            mesh.replace(Capability("ask", After, str), lambda ctx, ask: slow(10)(ctx, ask.text))
            run = await mesh.start(flow, "x")
            await mesh.advance(5)
            await mesh.restart(version(After, 200))
            assert await run.result() == "x"

    async def test_always_replay_exposes_code_that_is_not_deterministic(self):
        counter = iter(range(100))

        async def workflow(ctx, text):
            return await ctx.call(echo, str(next(counter)))

        async with Mesh(serving(workflow), always_replay=True) as mesh:
            mesh.replace(echo, slow(1))
            with pytest.raises(Stalled, match="replay differs"):
                await mesh.call(flow, "x")
