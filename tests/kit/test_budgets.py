"""Budgets hold across parallel calls, child runs, retries and crashes."""

import asyncio
import random

import pytest

from callmesh import CallFailed, Capability, OverBudget, Reserve, Retry, Service, Unavailable
from callmesh.protocol.messages import RetryRun
from callmesh.testing import Mesh
from kit.parts import echo, flow, never, seconds_since, serving

model = Capability("model", int, int)
branch = Capability("branch", list[int], int)
RESERVE = Reserve(tokens=100, usd=0.1)


class Meter:
    """Spends what it is asked to, or its allowance if that is less, and keeps its own bill."""

    def __init__(self):
        self.allowances, self.bill, self.running, self.peak = [], 0, 0, 0

    async def __call__(self, ctx, wanted):
        self.allowances.append(ctx.allowance.tokens)
        spent = wanted if ctx.allowance.tokens is None else min(wanted, ctx.allowance.tokens)
        self.bill += spent
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            await asyncio.sleep(1)
        finally:
            self.running -= 1
        ctx.spend(tokens=spent, usd=spent / 1000)
        return spent


async def outcome(call):
    try:
        return await call
    except CallFailed as failure:
        return failure.kind


def spending(wants, **limits):
    async def workflow(ctx, _):
        with ctx.budget(**limits):
            return await asyncio.gather(*(outcome(ctx.call(model, want)) for want in wants))

    return serving(workflow)


def with_branches(service):
    @service.workflow(branch)
    async def fan_out(ctx, widths):
        below = [widths[1:]] * widths[0]
        calls = [ctx.call(branch, rest) if rest else ctx.call(model, 60) for rest in below]
        return sum(n for n in await asyncio.gather(*map(outcome, calls)) if isinstance(n, int))

    return service


def rows(mesh, kind):
    tables = [rows for _, _, rows in mesh._tables()]
    return [key for table in tables for key in table if key.startswith(kind)]


async def test_parallel_calls_wait_for_reservations_and_the_last_gets_what_is_left():
    meter = Meter()
    async with Mesh(spending([60] * 7, tokens=320), always_replay=True) as mesh:
        mesh.replace(model, meter, reserve=RESERVE)
        assert await mesh.call(flow, "") == [60, 60, 60, 60, 60, 20, "budget"]
        assert (meter.allowances, meter.peak) == ([100, 100, 100, 100, 80, 20], 3)
        assert not mesh.dead_letters
        assert not rows(mesh, "account/")


async def test_money_is_not_lost_to_rounding():
    async with Mesh(spending([100] * 4, usd=0.3)) as mesh:
        mesh.replace(model, Meter(), reserve=RESERVE)
        assert await mesh.call(flow, "") == [100, 100, 100, "budget"]


async def test_a_reserve_grows_with_the_input():
    meter = Meter()
    async with Mesh(spending([5, 12345], tokens=1000)) as mesh:
        mesh.replace(model, meter, reserve=Reserve(tokens=10, tokens_per_byte=2))
        await mesh.call(flow, "")
    assert sorted(meter.allowances) == [12, 20]


async def test_failed_attempts_count_and_waits_do_not():
    seen = []

    def flaky(ctx, _):
        seen.append(ctx.allowance.tokens)
        if len(seen) < 3:
            raise Unavailable
        ctx.spend(tokens=min(70, ctx.allowance.tokens))
        raise OSError("dropped")

    async def workflow(ctx, limit):
        with ctx.budget(**{"tokens": 1000} | {limit: {"tokens": 150, "calls": 2}[limit]}):
            return await outcome(ctx.call(model, 1, retry=Retry(attempts=50))), ctx.usage

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(model, flaky, reserve=RESERVE)
        assert await mesh.call(flow, "tokens") == ["budget", {"tokens": 150}]
        assert seen == [100, 100, 100, 80, 10]
        seen.clear()
        assert await mesh.call(flow, "calls") == ["budget", {"tokens": 140}]


@pytest.mark.parametrize("ending", ["attempt_timeout", "timeout", "cancel"])
async def test_an_attempt_that_never_reports_costs_its_reservation(ending):
    async def workflow(ctx, _):
        with ctx.budget(tokens=130):
            timeout = 5 if ending == "timeout" else None
            call = outcome(ctx.call(echo, "", timeout=timeout, retry=Retry(attempts=1)))
            await asyncio.wait([task := asyncio.create_task(call)], timeout=20)
            task.cancel()
            return await ctx.call(model, 100)

    async with Mesh(serving(workflow)) as mesh:
        attempt_timeout = 5 if ending == "attempt_timeout" else None
        mesh.replace(echo, never, reserve=RESERVE, attempt_timeout=attempt_timeout)
        mesh.replace(model, Meter(), reserve=RESERVE)
        assert await mesh.call(flow, "") == 30


async def test_a_recovered_attempt_is_not_run_again_on_the_same_reservation():
    agents, attempts = Service("agents"), []

    @agents.agent(model, reserve=RESERVE)
    async def hang_once(ctx, _):
        attempts.append((ctx.attempt, ctx.allowance.tokens))
        await asyncio.sleep(0 if ctx.attempt > 1 else 60)
        return 0

    async with Mesh(agents, spending([1], tokens=150)) as mesh:
        run = await mesh.start(flow, "")
        await mesh._run(lambda: attempts, None)
        await mesh.restart(agents)
        assert await run.result() == [0]
    assert attempts == [(1, 100), (2, 50)]
    assert [e.failure.kind for e in mesh.events if e.kind == "retrying"] == ["lost"]


async def test_child_runs_divide_the_budget_and_return_the_rest():
    async def workflow(ctx, _):
        with ctx.budget(tokens=1000):
            first = await asyncio.gather(ctx.call(branch, [1]), ctx.call(branch, [20]))
            return [*first, await ctx.call(branch, [20])]

    async with Mesh(with_branches(serving(workflow))) as mesh:
        mesh.replace(model, Meter(), reserve=RESERVE)
        assert await mesh.call(flow, "") == [60, 500, 440]


@pytest.mark.parametrize("seed", range(10))
async def test_a_deep_tree_stays_within_its_budget_through_restarts(seed):
    chance, meter = random.Random(seed), Meter()
    tokens = chance.randrange(200, 1200)

    async def workflow(ctx, _):
        with ctx.budget(tokens=tokens):
            return await ctx.call(branch, [2, 2, 5])

    service = with_branches(serving(workflow))
    async with Mesh(service) as mesh:
        mesh.replace(model, meter, reserve=RESERVE)
        run = await mesh.start(flow, "")
        for _ in range(3):
            await mesh.advance(chance.uniform(0, 2))
            await mesh.restart(service)
        assert tokens - 4 < await run.result() == meter.bill <= tokens
        assert not rows(mesh, "account/")


async def test_calls_are_counted_through_the_tree():
    async def workflow(ctx, _):
        with ctx.budget(calls=9):
            return await ctx.call(branch, [2, 10]), await outcome(ctx.call(model, 1))

    async with Mesh(with_branches(serving(workflow))) as mesh:
        mesh.replace(model, Meter())
        assert await mesh.call(flow, "") == [6 * 60, "budget"]


async def test_an_inner_budget_is_bound_by_the_outer_and_calls_work_after_both():
    async def workflow(ctx, _):
        with ctx.budget(tokens=100):
            with ctx.budget(tokens=70):
                first = await ctx.call(model, 99)
            with ctx.budget(tokens=70):
                later = asyncio.create_task(ctx.call(model, 99))
            second, free = await later, await ctx.call(echo, "costs nothing")
        return first, second, free, await ctx.call(model, 99)

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(model, Meter(), reserve=RESERVE)
        mesh.replace(echo, lambda ctx, text: text)
        assert await mesh.call(flow, "") == [70, 30, "costs nothing", 99]


async def test_when_time_runs_out_a_child_still_returns_its_best_work():
    async def workflow(ctx, _):
        with ctx.budget(tokens=10_000, seconds=2.5):
            return await ctx.call(branch, [])

    service = serving(workflow)

    @service.workflow(branch)
    async def for_ever(ctx, _):
        rounds = 0
        while await outcome(ctx.call(model, 1)) != "budget":
            rounds += 1
        return rounds

    async with Mesh(service) as mesh:
        mesh.replace(model, Meter(), reserve=RESERVE)
        began = mesh.now()
        assert await mesh.call(flow, "") == 2
        assert seconds_since(mesh, began) == pytest.approx(2.5)


async def test_a_child_that_ignores_the_time_is_cancelled():
    async def workflow(ctx, _):
        with ctx.budget(seconds=5):
            return await outcome(ctx.call(branch, []))

    service = serving(workflow)
    service.workflow(branch)(never)
    async with Mesh(service) as mesh:
        began = mesh.now()
        assert await mesh.call(flow, "") == "budget"
        assert seconds_since(mesh, began) == pytest.approx(15)
        assert not mesh._work()


async def test_an_agent_with_no_reserve_is_stopped_once_it_has_overspent():
    async def workflow(ctx, _):
        with ctx.budget(tokens=100):
            return [await outcome(ctx.call(model, 60)) for _ in range(3)]

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(model, Meter())
        assert await mesh.call(flow, "") == [60, 60, "budget"]


async def test_an_agent_can_refuse_its_allowance():
    def refuse(ctx, _):
        raise OverBudget("too little")

    async with Mesh(spending([1], tokens=5)) as mesh:
        mesh.replace(model, refuse, reserve=RESERVE)
        assert await mesh.call(flow, "") == ["budget"]
        assert (len(mesh.requests(model)), mesh.dead_letters) == (1, [])


async def test_a_redrive_overrules_the_budget():
    async def workflow(ctx, _):
        with ctx.budget(calls=0):
            return await ctx.call(model, 7, retry=Retry(on_exhausted="hold"))

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(model, Meter())
        run = await mesh.start(flow, "")
        await mesh.advance()
        assert run.status == "held"
        mesh.redrive(mesh.dead_letters[0])
        assert await run.result() == 7


async def test_an_operators_retry_starts_the_budget_afresh():
    async def workflow(ctx, _):
        with ctx.budget(seconds=1.5, calls=2):
            return await ctx.call(model, 1) + await ctx.call(model, 2)

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(model, Meter())
        run = await mesh.start(flow, "", id="r")
        await mesh.advance(100)
        assert run.status == "failed"
        run._send(RetryRun(capability="flow", call_id="r", revision=0))
        await mesh.advance(100)
        assert await mesh.call(flow, "", id="r") == 3


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf"), "5", True])
async def test_a_bad_amount_is_named(amount):
    async with Mesh(spending([1], usd=amount)) as mesh:
        with pytest.raises(CallFailed, match="usd must be a number from 0"):
            await mesh.call(flow, "")
