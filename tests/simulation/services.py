"""The services under test. Every workflow follows a plan that comes in its input."""

import asyncio
from functools import cache, partial

from pydantic import BaseModel

from callmesh import CallFailed, Capability, Reserve, Retry, Service, Topic
from simulation.features import fairness_of


class Order(BaseModel, extra="allow"):  # see blobs.py
    name: str
    key: str = ""
    plan: list


class Report(BaseModel, extra="allow"):
    text: str
    remembered: list[str] = []


WORKFLOWS = {name: Capability(name, Order, Report) for name in ("flow", "keyed", "child")}
READ_ONLY = "lookup", "scan", "peek"
_ACTING = "plain", "batched", "rated", "patient", "inhouse", "metered", "spare", "guarded"
AGENTS = {name: Capability(name, str, str) for name in (*READ_ONLY, *_ACTING)}
ATTEMPT_TIMEOUT = 10.0
NOTICES = Topic("notices")
NUMBERS, LAST_NUMBER = "numbers", -1  # the signals that a `collect` plan receives
_CONTINUING = "again", "collect", "continued"


def input_of(workflow):
    return f"{workflow}.in"


def output_of(workflow):
    return f"{workflow}.out"


@cache
def services(max_active_runs, declaration=None, scheduled=None):
    """One with only workflows, one with only agents, and one with both.

    `declaration` chooses their fairness. `scheduled` is a capability, and its rule for overlap.
    """
    desk = Service("desk", max_active_runs=max_active_runs)
    crew = Service("crew", max_active_runs=max_active_runs)
    tools, fair = Service("tools"), partial(fairness_of, declaration)
    for service, name, handler, key in (
        (desk, "flow", _unkeyed, None),
        (desk, "keyed", _keyed, lambda order: order.key),
        (crew, "child", _unkeyed, None),
    ):
        topics = {"input": Topic(input_of(name)), "output": Topic(output_of(name))}
        topics["publishes"] = [NOTICES]
        service.workflow(WORKFLOWS[name], key=key, **topics, **fair(name, is_workflow=True))(
            handler
        )
    timed = {"attempt_timeout": ATTEMPT_TIMEOUT}
    for declare in (
        tools.agent(
            AGENTS["plain"], concurrency=2, reserve=Reserve(tokens=10), **timed, **fair("plain")
        ),
        tools.batch(AGENTS["batched"], max_size=3, fair_by=fair("batched").get("fair_by"), **timed),
        tools.agent(AGENTS["rated"], concurrency=1, rate="1/s", **timed, **fair("rated")),
        tools.agent(AGENTS["guarded"], approval="guards", **timed, **fair("guarded")),
        tools.agent(AGENTS["patient"], attempt_timeout=None),
        crew.agent(AGENTS["inhouse"], **timed, **fair("inhouse")),
        tools.agent(AGENTS["lookup"], concurrency=2, read_only=True, **timed, **fair("lookup")),
        tools.batch(AGENTS["scan"], max_size=3, read_only=True, **timed),
        crew.agent(AGENTS["peek"], concurrency=2, read_only=True, **timed, **fair("peek")),
        crew.agent(AGENTS["metered"], concurrency=1, reserve=Reserve(tokens=10), **timed),
        crew.agent(AGENTS["spare"], **timed, **fair("spare")),
    ):
        declare(lambda ctx, value: None)  # never run: see agents.py
    for service in desk, crew, tools:
        if scheduled and (definition := service._definition(scheduled[0])):
            value = scheduled_input(scheduled[0], 7)
            service.schedule("coded", definition.capability, value, every=5, overlap=scheduled[1])
    return desk, crew, tools


def scheduled_input(capability, seconds):
    if capability in AGENTS:
        return "tick:slow"
    return {"name": "tick", "key": "a", "plan": ["sleep", seconds]}


async def _unkeyed(ctx, order):
    if order.plan[0] in _CONTINUING:
        return await _last(ctx, order, is_keyed=False)
    return Report(text=await follow(ctx, order.plan), **order.model_extra)


async def _keyed(ctx, order):
    if order.plan[0] in _CONTINUING:
        return await _last(ctx, order, is_keyed=True)
    remembered = _runs_in(ctx.memory)
    ctx.memory[ctx.run_id] = True
    return Report(text=await follow(ctx, order.plan), remembered=remembered, **order.model_extra)


def _runs_in(memory):
    return sorted(name for name in memory if not name.startswith("starts of "))


async def _last(ctx, order, *, is_keyed):
    """For a plan that continues as new. Each start hands the next what the first remembered."""
    memory, own = ctx.memory if is_keyed else {}, f"starts of {ctx.run_id}"
    is_first = order.plan[0] != "continued"
    starts, remembered, plan = (0, _runs_in(memory), order.plan) if is_first else order.plan[1:]
    if is_keyed and memory.get(own, 0) != starts:
        return Report(text="its memory was not carried over")

    def go_on(rest):
        memory[own] = starts + 1
        rest = ["continued", starts + 1, remembered, rest]
        ctx.continue_as_new(order.model_copy(update={"plan": rest}))

    extra = order.model_extra
    match plan:
        case ["again", first, rest]:
            await follow(ctx, first)
            go_on(rest)
        case ["collect", each, between, received]:
            if not await _collect(ctx, each, between, received):
                go_on(plan)
            text, extra = "collected", extra | {"received": received}
        case _:
            text = await follow(ctx, plan)
    memory[ctx.run_id] = True
    return Report(text=text, remembered=remembered, **extra)


async def _collect(ctx, count, seconds, received):
    """Adds so many numbers to `received`, sleeping after each. True if it has met the last."""
    state = {"received": received, "is_waiting": False}
    ctx.on_query("state", lambda: state)
    for _ in range(count):
        state["is_waiting"] = True
        signal = await ctx.receive(NUMBERS, dict, with_reply=True)
        state["is_waiting"], number = False, signal.value["number"]
        if treatment_of(number) == "reply":
            signal.reply(number)
        elif treatment_of(number) == "refuse":
            signal.refuse("it is unwelcome")
        if number == LAST_NUMBER:
            return True
        received.append(number)
        await asyncio.sleep(seconds)
    return False


def treatment_of(number):
    """What a run does about whoever asks with that number."""
    return ("reply", "refuse", "reply", "leave", "reply")[number % 5]


async def follow(ctx, plan):
    return await _STEPS[plan[0]](ctx, *plan[1:])


async def _call(ctx, capability, value, options):
    value = await ctx.call(
        AGENTS.get(capability) or WORKFLOWS[capability],
        value,
        timeout=options.get("timeout"),
        retry=Retry(on_exhausted="hold" if options.get("hold") else "fail"),
        fallback=["spare"] if options.get("fallback") else [],
        priority=options.get("priority"),
        on_delay=(lambda delay: ctx.progress(delay.reason)) if options.get("watch") else None,
    )
    return value.text if isinstance(value, Report) else value


async def _chain(ctx, name, first, second):
    """Neither input is the same after a rollback: one has the time, and one a fresh answer."""
    stamped = await ctx.call(AGENTS[first], f"{name}@{ctx.now().timestamp() % 1000:.3f}:stamped")
    value = f"{name}.next{stamped[stamped.rindex('#') :]}:fine"
    is_its_own = await ctx.call(AGENTS[second], value) == f"{second}({value})"
    return "chained" if is_its_own else "given another input's reply"


async def _in_turn(ctx, *plans):
    return " ".join([await follow(ctx, plan) for plan in plans])


async def _gather(ctx, *plans):
    return " ".join(await asyncio.gather(*(follow(ctx, plan) for plan in plans)))


async def _group(ctx, *plans):
    # Before Python 3.13, a failed group leaves its task marked as cancelled: see docs/services.md.
    return await asyncio.create_task(_run_group(ctx, plans))


async def _run_group(ctx, plans):
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(follow(ctx, plan)) for plan in plans]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors
    return " ".join(task.result() for task in tasks)


async def _timeout(ctx, seconds, plan):
    try:
        async with asyncio.timeout(seconds):
            return await follow(ctx, plan)
    except TimeoutError:
        return "late"


async def _sleep(ctx, seconds):
    began = ctx.now()
    await asyncio.sleep(seconds)
    return "slept" if (ctx.now() - began).total_seconds() > seconds - 0.001 else "woke early"


async def _catch(ctx, plan):
    try:
        return await follow(ctx, plan)
    except CallFailed as failure:
        return f"caught-{failure.kind}"


async def _finally(ctx, plan, clean_up):
    try:
        return await follow(ctx, plan)
    finally:
        await follow(ctx, clean_up)


async def _receive(ctx):
    value = await ctx.receive("go", str | dict)
    return value if isinstance(value, str) else value["text"]


async def _ask(ctx, name, seconds):
    return await ctx.ask(name, str, timeout=seconds, default="unanswered")


async def _publish(ctx, name):
    ctx.publish(NOTICES, name, key=ctx.run_id)
    return "published"


async def _detach(ctx, capability, value, seconds):
    ctx.start(AGENTS[capability], value, detach=True, delay=seconds)
    return "detached"


async def _budget(ctx, amounts, plan):
    with ctx.budget(**amounts):
        return await follow(ctx, plan)


_STEPS = {
    "ask": _ask,
    "publish": _publish,
    "budget": _budget,
    "call": _call,
    "chain": _chain,
    "detach": _detach,
    "in_turn": _in_turn,
    "gather": _gather,
    "group": _group,
    "timeout": _timeout,
    "sleep": _sleep,
    "catch": _catch,
    "finally": _finally,
    "receive": _receive,
}
