"""Values over 900 kB, with a blob store: handlers see no difference, through any crash."""

import asyncio
import json
from typing import Any

import pytest
from pydantic import BaseModel, SecretStr

from callmesh import CallFailed, Capability, Retry, Service, TerminalError, Topic
from callmesh.core.outside import request_record
from callmesh.core.state import transfers
from callmesh.core.workflow.replay import check_open_runs
from callmesh.errors import StoreDown
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import reference_in
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import Request, RetryRun
from callmesh.testing import Mesh
from callmesh.testing.blobs import MemoryBlobs
from kit.desk import Desk
from kit.parts import echo, flow, serving

BIG = "a line\n" * 150_000
WAYS = pytest.mark.parametrize(
    "way", [{}, {"always_replay": True}, {"always_crash": True}], ids=str
)


@pytest.fixture(autouse=True)
def _with_a_store(monkeypatch):
    monkeypatch.setenv("CALLMESH_BLOBS", "any")


def blobs_of(mesh):
    return mesh._log.blobs.stored


@WAYS
async def test_an_input_an_output_a_signal_and_memory_can_be_big(way):
    async def workflow(ctx, text):
        shouted = await ctx.call(echo, text)
        ctx.memory["all"] = ctx.memory.get("all", "") + await ctx.receive("go", str)
        ctx.start(echo, shouted + "detached", detach=True)
        return [shouted, ctx.memory["all"]]

    async with Mesh(serving(workflow, key=lambda text: text[0]), **way) as mesh:
        mesh.replace(echo, lambda ctx, text: text.upper())
        for turn in 1, 2:
            run = await mesh.start(flow, BIG)
            await run.signal("go", BIG)
            assert await run.result() == [BIG.upper(), BIG * turn]
        assert mesh.requests(echo)[:2] == [BIG, BIG.upper() + "detached"]
        assert mesh.dead_letters == []


@WAYS
async def test_a_value_that_is_passed_on_is_stored_once(way):
    async def workflow(ctx, text):
        copies = await asyncio.gather(*(ctx.call(echo, text) for _ in range(3)))
        return await ctx.call(echo, copies[0])

    async with Mesh(serving(workflow), **way) as mesh:
        mesh.replace(echo, lambda ctx, text: text)
        assert await mesh.call(flow, BIG) == BIG
        assert len(blobs_of(mesh)) == 1


async def test_so_is_one_that_a_run_has_made():
    async def workflow(ctx, text):
        made = text * 1_000_000
        await asyncio.gather(ctx.call("length", made), ctx.call("length", made))
        return await ctx.call("length", made)

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(Capability("length", str, int), lambda ctx, text: len(text))
        assert await mesh.call(flow, "x") == 1_000_000
        assert len(blobs_of(mesh)) == 1


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_big_step_is_kept_across_attempts(in_thread):
    service, taken = Service("agents"), []

    def read() -> str:
        taken.append(1)
        return BIG

    def finish(ctx, text):
        if ctx.attempt == 1:
            raise OSError
        return text

    async def handler(ctx, _):
        return finish(ctx, await ctx.step("read", read))

    service.agent(echo)(
        (lambda c, _: finish(c, c.step_sync("read", read))) if in_thread else handler
    )
    async with Mesh(service) as mesh:
        assert await mesh.call(echo, "") == BIG
        assert (len(taken), len(blobs_of(mesh))) == (1, 1)


async def test_a_call_whose_step_is_lost_fails_and_says_so():
    async def handler(ctx, _):
        await ctx.step("read", lambda: BIG)
        blobs_of(mesh).clear()
        raise OSError

    async with Mesh() as mesh:
        mesh.replace(echo, handler)
        with pytest.raises(CallFailed, match=r"\(blob\): the result of step 'read' is lost"):
            await mesh.call(echo, "")


@WAYS
async def test_a_lost_output_fails_that_call_and_the_run_goes_on(way):
    async def workflow(ctx, text):
        try:
            return await ctx.call(echo, text)
        except CallFailed as failure:
            await asyncio.sleep(1)
            return failure.kind

    async def forgetful(value, data_key, known):
        return mesh._log.blobs._write(value, data_key)._replace(name=f"shared/{'f' * 32}")

    async with Mesh(serving(workflow), **way) as mesh:
        mesh.replace(echo, lambda ctx, text: BIG)
        mesh._log.blobs.save = forgetful
        assert await mesh.call(flow, "x") == "blob"


async def test_a_run_whose_past_is_lost_fails_and_can_be_retried_once_it_is_back():
    async def workflow(ctx, text):
        return await ctx.receive("go", str) + text[0]

    async with Mesh(serving(workflow, output=Topic("out")), always_replay=True) as mesh:
        run = await mesh.start(flow, BIG, id="run")
        await mesh.advance()
        kept = dict(blobs_of(mesh))
        blobs_of(mesh).clear()
        await run.signal("go", "gone ")
        with pytest.raises(CallFailed, match="is missing"):
            await run.result()
        blobs_of(mesh).update(kept)
        run._send(RetryRun(capability="flow", call_id="run", revision=0))
        await mesh.advance()
        assert mesh.read("out")[-1]["output"] == "gone a"


@WAYS
async def test_a_retry_keeps_the_big_results_and_sends_the_big_input_again(way):
    calls = []

    async def workflow(ctx, text):
        return len(await ctx.call(echo, await ctx.call(echo, text) + "second"))

    def handler(ctx, text):
        calls.append(len(text))
        if len(calls) == 2:
            raise TerminalError("not yet")
        return text + "!"

    async with Mesh(serving(workflow, output=Topic("out")), **way) as mesh:
        mesh.replace(echo, handler)
        run = await mesh.start(flow, BIG, id="run")
        await mesh.advance()
        run._send(RetryRun(capability="flow", call_id="run", revision=0))
        await mesh.advance()
        assert [each["output"] for each in mesh.read("out")] == [None, len(BIG) + 8]
        assert [size - len(BIG) for size in calls] == [0, 7, 7]


async def test_a_replay_notices_a_change_in_a_big_input():
    def version(ending):
        async def workflow(ctx, text):
            await ctx.call(echo, text + ending)
            await ctx.receive("go")

        return serving(workflow)

    async with Mesh(version("old")) as mesh:
        mesh.replace(echo, lambda ctx, text: "")
        await mesh.start(flow, BIG)
        await mesh.advance()

        def problems(ending, load=mesh._log.blobs.read):
            tables = [rows for name, _, rows in mesh._tables() if name == "supervisor"]
            return [
                why for t in tables for _, why in check_open_runs(version(ending), t, None, load)
            ]

        assert problems("old") == [None]
        assert "replay differs at entry 0" in problems("new")[0]
        assert "set CALLMESH_BLOBS" in problems("old", None)[0]


async def test_a_worker_that_has_lost_the_setting_parks_a_run_and_loses_nothing():
    async def workflow(ctx, text):
        return await ctx.receive("go", str) + text[0]

    async with Mesh(service := serving(workflow)) as mesh:
        run = await mesh.start(flow, BIG)
        await mesh.advance()
        blobs, mesh._log.blobs = mesh._log.blobs, None
        await mesh.restart(service)
        await run.signal("go", "gone ")
        await mesh.advance()
        assert "set CALLMESH_BLOBS" in mesh._work()[0].detail
        mesh._log.blobs = blobs
        await mesh.restart(service)
        assert await run.result() == "gone a"


async def test_a_run_that_was_refused_a_value_replays_alike_once_there_is_a_store():
    async def workflow(ctx, text):
        refused = await asyncio.gather(ctx.call(echo, BIG), return_exceptions=True)
        await ctx.receive("go")
        return [refused[0].kind, await ctx.call(echo, BIG)]

    mesh = Mesh(service := serving(workflow))
    blobs, mesh._log.blobs = mesh._log.blobs, None
    async with mesh:
        run = await mesh.start(flow, "x")
        await mesh.advance()
        mesh._log.blobs = blobs
        await mesh.restart(service)
        mesh.replace(echo, lambda ctx, text: "taken")
        await run.signal("go")
        assert await run.result() == ["limit", "taken"]


async def test_data_that_looks_like_a_reference_stays_data():
    anything = Capability("anything", Any, Any)

    async def workflow(ctx, value):
        return [await ctx.call("same", value)]

    service = serving(workflow, anything, input=Topic("in"), output=Topic("out"))
    async with Mesh(service) as mesh:
        mesh.replace(Capability("same", Any, Any), lambda ctx, value: value)
        someone_elses = mesh._log.blobs._write(Big.of(BIG), None).as_data()
        mesh.produce("in", someone_elses)
        assert await mesh.call(anything, someone_elses) == [someone_elses]
        assert [each["output"] for each in mesh.read("out")] == [[someone_elses]] * 2


async def test_without_a_store_such_data_is_refused_by_name(monkeypatch):
    monkeypatch.delenv("CALLMESH_BLOBS")
    async with Mesh() as mesh:
        mesh.replace(same := Capability("same", Any, Any), lambda ctx, value: value)
        with pytest.raises(CallFailed, match="only if CALLMESH_BLOBS is set"):
            await mesh.call(same, {"callmesh:blob": 1})


async def test_an_agent_uses_no_attempt_while_the_store_is_down():
    async with Mesh() as mesh:
        mesh.replace(echo, lambda ctx, text: str(ctx.attempt))
        load = mesh._log.blobs.load

        async def fail(ref):
            raise StoreDown("it is down")

        mesh._log.blobs.load = fail
        big = await mesh.start(echo, BIG, retry=Retry(attempts=1))
        await mesh.advance(60)
        assert (big.status, await mesh.call(echo, "small")) == ("held", "1")
        mesh._log.blobs.load = load
        assert await big.result() == "1"


class SlowDesk(Desk):
    """Its blobs move only when the test says so."""

    def __init__(self, workflow, **options):
        self.asked = []
        super().__init__(workflow, **options)

    def take_over(self, *arguments, **options):
        self.log.blobs, self.asked = self.log.blobs or MemoryBlobs(), []
        unread = super().take_over(*arguments, **options)
        self.host.transfer = self.asked.extend
        return unread

    def start_big(self, text, run_id):
        request = Request(capability="flow", call_id=run_id)
        request.input = self.log.blobs._write(Big.of(text), None).as_data()
        address = ReplyAddress(topic="test.replies", partition=0)
        self._send(
            request_record(self.log.topics, self.host.directory.find("flow"), request, address),
            True,
        )

    def move_blobs(self):
        while self.asked:
            transfer = self.asked.pop(0)
            self.host.node.on_transferred(transfer.number, self.log.blobs.carry_out(transfer))
            self.work()


async def first_word(ctx, text):
    return text.split()[0]


def test_other_runs_go_on_while_one_waits_for_the_store():
    desk = SlowDesk(first_word)
    desk.start_big("big " + BIG, "big")
    desk.start("small")
    assert desk.replies() == ["small"]
    desk.move_blobs()
    assert desk.replies() == ["small", "big"]


def test_a_keys_order_holds_though_a_big_input_hides_its_key_through_a_takeover():
    desk = SlowDesk(first_word, key=lambda text: "one")
    desk.start_big("first " + BIG, "first")
    desk.start("second")
    desk.take_over()
    desk.start("third")
    assert desk.replies() == []
    desk.move_blobs()
    assert desk.replies() == ["first", "second", "third"]


def test_no_row_names_a_blob_before_it_is_saved():
    async def grow(ctx, text):
        return text * 1_000_000

    desk = SlowDesk(grow)
    desk.start("x")
    assert len(desk.asked) == 1
    assert not any(b"callmesh:blob" in (record.value or b"") for record in desk.log.in_order)
    desk.move_blobs()
    assert desk.replies()[0]["bytes"] == 1_000_002


def test_only_so_many_bytes_are_loaded_at_once(monkeypatch):
    monkeypatch.setattr(transfers, "MAX_BIG_BYTES_AT_ONCE", 2 * len(BIG))
    desk = SlowDesk(first_word)
    for number in range(6):
        desk.start_big(f"{number} {BIG}", str(number))
    assert len(desk.asked) == 2
    desk.move_blobs()
    assert desk.replies() == list("012345")


class Filed(BaseModel):
    text: str
    digest: SecretStr


async def test_a_secret_in_a_big_value_is_hidden_in_errors_and_its_reference_stays_whole():
    async def leak(ctx, filed):
        raise TerminalError(f"not with {filed.digest.get_secret_value()}")

    file, service = Capability("file", Filed, str), Service("filing")
    service.agent(file)(leak)
    async with Mesh(service) as mesh:
        with pytest.raises(CallFailed, match=r"not with \[secret\]"):
            await mesh.call(file, Filed(text=BIG, digest="hunter22"))
        (called,) = (event for event in mesh.events if event.kind == "called")
        assert mesh._log.blobs.read(reference_in(json.loads(called.input))).size > len(BIG)
