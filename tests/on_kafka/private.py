"""Services that put a case's text everywhere that a user's text can go."""

import asyncio
import os
from contextlib import suppress
from typing import Any, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from callmesh import (
    CallFailed,
    Capability,
    Reserve,
    Retry,
    Service,
    TerminalError,
    Topic,
    Unavailable,
    patterns,
)
from callmesh.adapters import langgraph
from callmesh.chat import Completion, ToolCall, chat

NOTICES = Topic("{namespace}.notices")
PADDING = "." * 1_000_000


class Case(BaseModel):
    id: str
    who: str
    scene: str
    text: str


story = Capability("story", Case, Any)
inner = Capability("inner", Case, Any)
NAMES = "echo", "reading", "local", "local_reading", "guarded", "batched", "stepping", "trouble"
AGENTS = {name: Capability(name, str, str) for name in NAMES}
echo, trouble = AGENTS["echo"], AGENTS["trouble"]
speak = Capability("speak", patterns.Brief[Any], str)
desk = Capability("desk", patterns.Baton, patterns.HandOver | patterns.Finish)

front, back = Service("front"), Service("back")


async def repeat(ctx, text):
    for say in ctx.progress, ctx.token, ctx.thinking:
        say(text[:100])
    return f"{text}!"


back.agent(echo, reserve=Reserve(tokens=1))(repeat)
back.agent(AGENTS["reading"], read_only=True)(repeat)
back.agent(AGENTS["guarded"], approval="guards")(repeat)
back.batch(AGENTS["batched"])(lambda ctx, texts: texts)
back.agent(speak)(lambda ctx, brief: f"about {brief.task} {brief.request}")
front.agent(AGENTS["local"])(repeat)
front.agent(AGENTS["local_reading"], read_only=True)(repeat)


@back.agent(AGENTS["stepping"])
async def take_steps(ctx, text):
    kept = await ctx.step(text[:100], lambda: repeat(ctx, text))
    if ctx.attempt == 1:
        raise OSError(text[:100])
    return kept


@back.agent(trouble, attempt_timeout=None)
async def go_wrong(ctx, order):
    how, _, text = order.partition(" ")
    if how == "hang":
        await ctx.step("before", lambda: text)
        await asyncio.Event().wait()
    if how == "invalid":
        return {text: text}
    errors = {"terminal": TerminalError, "unavailable": Unavailable, "error": KeyError}
    raise errors[how](text) from ValueError(text)


@back.agent(desk)
async def pass_on(ctx, baton):
    if baton.state:
        return patterns.Finish(answer=baton.request)
    return patterns.HandOver(to="second", reason=baton.request, state={"text": baton.request})


@back.agent(chat)
async def answer_as_a_model(ctx, prompt):
    text = prompt.messages[0].text
    if prompt.tools and len(prompt.messages) == 1:
        call = ToolCall(id="1", name=prompt.tools[0].name, arguments=f'{{"unknown": "{text}"}}')
        return Completion(tool_calls=[call])
    return Completion(text=text)


class State(TypedDict):
    text: str


graph = StateGraph(State).add_node("ask", lambda state: {"text": interrupt(state["text"])})
talk = langgraph.serve(
    front,
    Capability("talk", Case, str),
    graph.add_edge(START, "ask").compile(),
    key=lambda case: case.id,
    prompt=lambda case: {"text": case.text},
    answer=lambda state: state["text"],
)


@front.workflow(
    story,
    input=Topic("{namespace}.cases"),
    output=Topic("{namespace}.results"),
    key=lambda case: case.id,
    subject=lambda case: case.who,
    publishes=[NOTICES],
)
async def tell(ctx, case):
    ctx.progress(case.text[:100], data={"text": case.text[:100]})
    ctx.memory["text"] = case.text
    return await SCENES[case.scene](ctx, case)


@front.workflow(inner, subject=lambda case: case.who)
async def tell_inside(ctx, case):
    return await ctx.call(echo, case.text)


async def every_path(ctx, case):
    agents = [each for name, each in AGENTS.items() if name not in ("trouble", "guarded")]
    with ctx.budget(tokens=100):
        calls = (ctx.call(each, case.text, retry=Retry(backoff=0.01)) for each in agents)
        await asyncio.gather(*calls, ctx.call(inner, case), ctx.call(echo, case.text * 200))
    ctx.start(inner, case, detach=True)
    ctx.start("nobody", case.text, detach=True)
    ctx.publish(NOTICES, case.text)
    return case.text


async def every_pattern(ctx, case):
    text = case.text

    async def judge(draft):
        return patterns.Review(accepted=True, score=1)

    peers = {"first": patterns.Peer(desk, knows=["second"]), "second": patterns.Peer(desk)}
    tasks = [patterns.Task("work", speak, text), patterns.Task("fail", trouble, f"terminal {text}")]
    await asyncio.gather(
        patterns.refine(ctx, lambda rounds: ctx.call(echo, text), judge),
        patterns.tool_loop(ctx, text, instructions=text, tools=[echo], memory=ctx.memory),
        patterns.run_plan(ctx, tasks, notify=NOTICES),
        patterns.hand_off(ctx, text, peers),
        patterns.group_chat(ctx, text, {"a": speak, "b": speak}, until=patterns.Stop.turns(2)),
    )
    with suppress(CallFailed):
        async with patterns.Saga(ctx) as saga:
            await saga.call(echo, text, undo=echo)
            await ctx.call(trouble, f"terminal {text}")
    return text


async def every_failure(ctx, case):
    twice = Retry(attempts=2, backoff=0.01)
    orders = [f"{how} {case.text}" for how in ("terminal", "error", "invalid")]
    calls = [ctx.call(trouble, order, retry=twice) for order in orders]
    calls += [ctx.call(trouble, f"{how} {case.text}", timeout=1) for how in ("hang", "unavailable")]
    calls += [ctx.call("echo", {case.text: 1}), ctx.call("nobody", case.text, timeout=0.1)]
    await asyncio.gather(*calls, return_exceptions=True)
    raise RuntimeError(case.text)


async def with_people(ctx, case):
    answers = await asyncio.gather(
        ctx.ask(case.text, str, context=case.text),
        ctx.call(AGENTS["guarded"], case.text),
        ctx.call(talk, case),
        ctx.receive("go", str),
    )
    return answers[0]


async def held(ctx, case):
    return await ctx.call(trouble, f"terminal {case.text}", retry=Retry(on_exhausted="hold"))


async def big(ctx, case):
    ctx.memory["big"] = await ctx.call(AGENTS["stepping"], case.text + PADDING)
    return ctx.memory["big"]


async def waiting(ctx, case):
    await ctx.call(echo, case.text + os.environ.get("TEST_SUFFIX", ""))
    return await ctx.receive("go", str)


SCENES = {
    each.__name__: each
    for each in (every_path, every_pattern, every_failure, with_people, held, big, waiting)
}
SCENES["hanging"] = lambda ctx, case: ctx.call(trouble, f"hang {case.text}")
SCENES["asking"] = lambda ctx, case: ctx.ask(case.text, str, queue="later")
