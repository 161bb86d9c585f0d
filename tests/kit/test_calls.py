"""Timeouts, retries, holds and limits, as a workflow sees them."""

import asyncio
import itertools
from datetime import datetime

import pytest
from pydantic import BaseModel, ConfigDict, Field

from callmesh import CallFailed, Capability, Retry, Service, TerminalError, Topic, Unavailable
from callmesh.protocol import limits
from callmesh.testing import Mesh, Stalled
from kit.parts import calling, echo, flow, never, other, raising, seconds_since, serving, slow

DAY = 86_400


async def test_a_one_day_timeout_takes_no_real_time():
    async with Mesh(calling(timeout=DAY)) as mesh:
        mesh.replace(echo, never)
        began = mesh.now()
        failure = await mesh.call(flow, "x")
        assert seconds_since(mesh, began) == DAY
    assert failure == {
        "kind": "timeout",
        "message": "echo gave no answer within 86400 s",
        "may_have_happened": True,
    }
    assert [letter.failure.kind for letter in mesh.dead_letters] == ["timeout"]


async def test_retries_keep_the_call_id_and_back_off_with_jitter():
    seen = []

    def flaky(ctx, text):
        seen.append((ctx.call_id, ctx.attempt, mesh.now().timestamp()))
        raise OSError(f"failure {ctx.attempt}")

    async with Mesh(calling(retry=Retry(attempts=5, backoff=10, max_backoff=50))) as mesh:
        mesh.replace(echo, flaky)
        failure = await mesh.call(flow, "x")

    ids, attempts, times = zip(*seen, strict=True)
    assert (len(set(ids)), attempts) == (1, (1, 2, 3, 4, 5))
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    shares = [wait / ceiling for wait, ceiling in zip(waits, [10, 20, 40, 50], strict=True)]
    assert all(0.5 <= share <= 1 for share in shares)
    assert len({round(share, 3) for share in shares}) == 4
    assert failure["message"] == "OSError: failure 5"
    (letter,) = mesh.dead_letters
    assert [f.message for f in letter.call.failures] == [f"OSError: failure {n}" for n in attempts]


async def test_the_timeout_covers_retries():
    async with Mesh(calling(timeout=30, retry=Retry(attempts=1000, backoff=4))) as mesh:
        mesh.replace(echo, raising(OSError("down")))
        began = mesh.now()
        failure = await mesh.call(flow, "x")
        assert seconds_since(mesh, began) == 30
    assert failure["message"] == "echo gave no answer within 30 s; last failure: OSError: down"


async def test_an_attempt_timeout_cancels_the_handler_and_is_retried():
    cancelled = []

    async def slow_at_first(ctx, text):
        try:
            await asyncio.sleep(1000 if ctx.attempt == 1 else 1)
        except asyncio.CancelledError:
            cancelled.append(ctx.attempt)
            raise
        return f"attempt {ctx.attempt}"

    async with Mesh(calling()) as mesh:
        mesh.replace(echo, slow_at_first, attempt_timeout=30)
        assert await mesh.call(flow, "x") == "attempt 2"
    assert cancelled == [1]


async def test_unavailable_waits_without_using_attempts():
    attempts = []

    def down_for_a_while(ctx, text):
        attempts.append(ctx.attempt)
        if seconds_since(mesh, began) < 600:
            raise Unavailable("maintenance", retry_after=60)
        return text

    async with Mesh(calling(retry=Retry(attempts=1))) as mesh:
        mesh.replace(echo, down_for_a_while)
        began = mesh.now()
        run = await mesh.start(flow, "x")
        await mesh.advance(90)
        assert run.status == "held"
        assert await run.result() == "x"
    assert attempts == [1] * 11
    assert not mesh.dead_letters


async def test_a_call_waits_for_a_capability_that_nobody_serves_yet():
    async with Mesh(calling(timeout=100)) as mesh:
        patient = await mesh.start(flow, "x")
        await mesh.advance(99)
        mesh.replace(echo, lambda ctx, text: "served")
        assert await patient.result() == "served"


async def test_a_call_that_was_never_sent_says_so():
    async with Mesh(calling(timeout=100)) as mesh:
        assert await mesh.call(flow, "x") == {
            "kind": "timeout",
            "message": "echo has no service, and 100 s have passed",
            "may_have_happened": False,
        }


@pytest.mark.parametrize("trouble", [raising(OSError("down")), raising(TerminalError("no")), never])
async def test_a_held_call_stays_open_until_it_is_redriven(trouble):
    ids = set()

    def remembering(handler):
        return lambda ctx, text: ids.add(ctx.call_id) or handler(ctx, text)

    async with Mesh(calling(timeout=60, retry=Retry(on_exhausted="hold"))) as mesh:
        mesh.replace(echo, remembering(trouble))
        run = await mesh.start(flow, "x")
        await mesh.advance(30 * DAY)
        with pytest.raises(Stalled, match="echo needs a redrive"):
            await run.result()

        mesh.replace(echo, remembering(slow(59)))
        (letter,) = mesh.dead_letters
        mesh.redrive(letter)
        mesh.redrive(letter)
        assert await run.result() == "x"
    assert ids == {letter.call.call_id}
    assert len(mesh.dead_letters) == 1


async def test_one_cause_leaves_one_letter_however_many_runs_it_fails():
    inner = Capability("inner", str, str)
    service = serving(relaying(inner))
    service.workflow(inner)(relaying(echo))
    async with Mesh(service) as mesh:
        mesh.replace(echo, raising(TerminalError("no such account")))
        with pytest.raises(CallFailed, match="no such account") as failure:
            await mesh.call(flow, "x")
    assert failure.value.kind == "terminal"
    assert [letter.capability for letter in mesh.dead_letters] == ["echo"]
    assert mesh.requests(inner) == mesh.requests(echo) == ["x"]


def relaying(capability):
    async def workflow(ctx, text):
        return await ctx.call(capability, text)

    return workflow


async def test_a_call_from_outside_is_retried_by_the_service_and_dead_lettered():
    async with Mesh() as mesh:
        mesh.replace(echo, lambda ctx, text: text if ctx.attempt == 3 else 1 / 0)
        assert await mesh.call(echo, "third time") == "third time"
        with pytest.raises(CallFailed, match="ZeroDivisionError"):
            await mesh.call(echo, "x", retry=Retry(attempts=2))
    assert [len(letter.call.failures) for letter in mesh.dead_letters] == [2]


async def test_usage_adds_up_over_failed_attempts_and_nested_runs():
    def spender(ctx, text):
        ctx.spend(tokens=10, usd=0.25)
        return text if ctx.attempt == 2 else 1 / 0

    async def twice(ctx, text):
        return await asyncio.gather(ctx.call(inner, text), ctx.call(echo, text))

    inner = Capability("inner", str, str)
    service = serving(twice, output=Topic("results"))
    service.workflow(inner)(relaying(echo))
    async with Mesh(service) as mesh:
        mesh.replace(echo, spender)
        await mesh.call(flow, "x")
    assert [result["usage"] for result in mesh.read("results")] == [{"tokens": 40, "usd": 1.0}]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    when: datetime
    pair: tuple[int, bytes]
    kind: str = Field(alias="class")


async def test_values_keep_their_types_across_the_wire():
    value = Strict(when=datetime(2030, 1, 2), pair=(1, b"x"), **{"class": "\u2028\x00🙂"})
    same = Capability("same", Strict, list[Strict] | None)
    async with Mesh(serving(relaying(same), Capability("relay", Strict, list[Strict]))) as mesh:
        mesh.replace(same, lambda ctx, value: [value])
        assert await mesh.call(Capability("relay", Strict, list[Strict]), value) == [value]


async def test_a_wrong_input_or_output_fails_at_once_and_names_the_cause():
    async with Mesh(calling(Capability("echo", int, int))) as mesh:
        mesh.replace(echo, lambda ctx, text: 5)
        bad_input = await mesh.call(flow, "five")
        assert not mesh.requests(echo)
        with pytest.raises(CallFailed, match=r"output of echo is not valid: .* valid string"):
            await mesh.call(echo, "x")
    assert (bad_input["kind"], bad_input["may_have_happened"]) == ("invalid", False)
    assert "the input of echo is not valid" in bad_input["message"]


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("x" * 900_000, "is 900,002 bytes; the limit is 900,000, unless CALLMESH_BLOBS is set"),
        (nested(101), "is nested 101 deep; the limit is 100"),
    ],
    ids=["size", "nesting"],
)
async def test_an_input_past_a_limit_fails_only_that_call(value, message):
    async def workflow(ctx, text):
        calls = ctx.call("any", value), ctx.call("any", nested(100)), ctx.call("any", "x" * 899_998)
        too_much, *fine = await asyncio.gather(*calls, return_exceptions=True)
        return [too_much.kind, too_much.message, *fine]

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(Capability("any", object, str), lambda ctx, value: "ok")
        assert await mesh.call(flow, "x") == ["limit", f"the input of any {message}", "ok", "ok"]


async def test_fan_out_past_the_limit_fails_only_the_extra_calls(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_CALLS", 50)

    async def workflow(ctx, text):
        calls = (ctx.call(echo, text) for _ in range(51))
        return list(map(str, await asyncio.gather(*calls, return_exceptions=True)))

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(echo, lambda ctx, text: text)
        *fine, extra = await mesh.call(flow, "x")
    assert fine == ["x"] * 50
    assert extra == "echo failed (limit): this would be 51 open calls in one run; the limit is 50"


async def test_endless_recursion_stops_at_the_depth_limit():
    async with Mesh(serving(relaying(flow))) as mesh:
        with pytest.raises(CallFailed, match="33 calls deep; the limit is 32"):
            await mesh.call(flow, "x")
    assert len(mesh.dead_letters) == 1


async def test_an_endless_loop_stops_at_the_journal_limit(monkeypatch):
    monkeypatch.setattr("callmesh.core.workflow.journal.MAX_JOURNAL_ENTRIES", 100)

    async def workflow(ctx, text):
        while text == "for ever":  # noqa: ASYNC110
            await asyncio.sleep(1)

    async with Mesh(serving(workflow)) as mesh:
        with pytest.raises(CallFailed, match="journal has 100 entries; the limit is 100"):
            await mesh.call(flow, "for ever")
        assert await mesh.call(flow, "unharmed") is None


class TestFallbacks:
    async def test_when_attempts_run_out(self):
        async with Mesh(calling(retry=Retry(attempts=2), fallback=[other])) as mesh:
            mesh.replace(echo, raising(OSError()))
            mesh.replace(other, lambda ctx, text: "second" if ctx.attempt == 4 else 1 / 0)
            assert await mesh.call(flow, "x") == "second"
        assert (len(mesh.requests(echo)), len(mesh.requests(other))) == (2, 2)
        assert not mesh.dead_letters

    async def test_when_nobody_serves_the_first(self):
        async with Mesh(calling(fallback=["nor-this", other])) as mesh:
            mesh.replace(other, lambda ctx, text: "third")
            began = mesh.now()
            assert await mesh.call(flow, "x") == "third"
            assert mesh.now() == began

    async def test_not_when_the_request_itself_is_refused(self):
        async with Mesh(calling(fallback=[other])) as mesh:
            mesh.replace(echo, raising(TerminalError("no")))
            mesh.replace(other, lambda ctx, text: "second")
            assert (await mesh.call(flow, "x"))["kind"] == "terminal"

    async def test_within_one_service(self):
        both = Service("both")
        both.agent(echo)(raising(OSError()))
        both.agent(other)(lambda ctx, text: "second")
        async with Mesh(calling(retry=Retry(attempts=1), fallback=[other]), both) as mesh:
            assert await mesh.call(flow, "x") == "second"

    async def test_an_open_breaker_skips_the_first_then_probes_and_closes(self):
        healthy = False
        async with Mesh(calling(retry=Retry(attempts=1), fallback=[other])) as mesh:
            mesh.replace(echo, lambda ctx, text: "first" if healthy else 1 / 0)
            mesh.replace(other, lambda ctx, text: "second")

            async def twenty():
                return {await mesh.call(flow, "x") for _ in range(20)}, len(mesh.requests(echo))

            assert await twenty() == ({"second"}, 5)
            await mesh.advance(11)
            assert await twenty() == ({"second"}, 6)
            healthy = True
            await mesh.advance(11)
            assert await twenty() == ({"first"}, 26)


async def test_an_outage_costs_one_probe_at_a_time_and_ends_by_itself():
    def down_for_ten_minutes(ctx, text):
        if seconds_since(mesh, began) < 600:
            raise Unavailable(retry_after=5)
        return text

    async with Mesh(calling()) as mesh:
        mesh.replace(echo, down_for_ten_minutes)
        began = mesh.now()
        runs = [await mesh.start(flow, str(n)) for n in range(100)]
        assert [await run.result() for run in runs] == list(map(str, range(100)))
        assert seconds_since(mesh, began) <= 605
    assert len(mesh.requests(echo)) <= 100 + 600 / 5 + 100
