import asyncio
import itertools
import sys
from collections import Counter

import pytest
from agents import (
    Agent,
    FunctionTool,
    GuardrailFunctionOutput,
    MultiProvider,
    RunConfig,
    RunContextWrapper,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    ToolOutputText,
    function_tool,
    handoff,
    input_guardrail,
    tool_input_guardrail,
)
from agents.mcp import MCPServerStdio
from pydantic import BaseModel

from callmesh import CallFailed, Capability, Service
from callmesh.adapters.openai_agents import serve
from callmesh.testing import Mesh
from own_agents.builders import MODEL, client_of, openai_agent, openai_model
from own_agents.model_server import script, use

helper = Capability("helper", str, str)
MCP_SERVER = """
from mcp.server import MCPServer
import itertools
server, numbers = MCPServer("counter"), itertools.count(1)
server.tool(name="count")(lambda: next(numbers))
server.run()
"""


def served(agent, name="helper", **options):
    serve(service := Service("desk"), name, agent, **options)
    return service


def by_name(model):
    provider = MultiProvider(openai_client=client_of(model.url), openai_use_responses=False)
    return {"run_config": RunConfig(model_provider=provider)}


async def answer_of(service, asked, *decisions, always_crash=True):
    async with Mesh(service, always_crash=always_crash) as mesh:
        call = await mesh.start(helper, asked)
        for decision in decisions:
            await mesh.answer(*await mesh.questions(), decision)
        return await call.result()


@pytest.mark.parametrize("link", [lambda agent: agent, handoff])
async def test_steps_go_on_after_a_handoff(model, link):
    expert = openai_agent(model.url)
    front = Agent("front", model=openai_model(model.url), handoffs=[link(expert)])
    expert.handoffs.append(link(front))
    calls = use("transfer_to_helper"), use("refund", order="A"), use("transfer_to_front")
    assert "A is refunded" in await answer_of(served(front), script("s", *calls, "{results}"), True)
    assert set(model.seen.values()) == {1}
    assert "get_all_tools" not in vars(expert)


class Booking(BaseModel):
    flight: int | None = None
    seats: list[str] = []


async def test_what_tools_and_handoffs_change_in_the_context_survives_a_crash(model):
    flights = itertools.count(1)

    def choose_flight(ctx: RunContextWrapper[Booking]):
        ctx.context.flight = next(flights)

    @function_tool
    def book(ctx: RunContextWrapper[Booking], seat: str) -> str:
        ctx.context.seats.append(seat)
        return f"{ctx.context.flight} {ctx.context.seats}"

    seats = Agent("seats", model=openai_model(model.url), tools=[book])
    front = Agent("front", model=seats.model, handoffs=[handoff(seats, on_handoff=choose_flight)])
    service = served(front, arguments=lambda ctx, text: {"context": Booking()})
    calls = use("transfer_to_seats"), use("book", seat="a"), use("book", seat="b")
    answer = await answer_of(service, script("s", *calls, "{results}"))
    assert answer.startswith("1 ['a', 'b']; 1 ['a']")


@pytest.mark.parametrize("options", [{}, {"on_stream": lambda event: None}])
async def test_an_agent_that_is_a_tool_can_wait_for_approval(model, options):
    inner = openai_agent(model.url).clone(model=MODEL)
    outer = Agent("outer", model=MODEL, tools=[inner.as_tool("expert", "Helps", **options)])
    outer.tools += inner.tools
    task = script("inner", *(use("refund", order=each) for each in "AB"), "{results}")
    asked = script("s", use("expert", input=task), use("refund", order="C"), "{results}")
    # Its own tools are inside one step, which a crash would repeat. A wait must not.
    service = served(outer, arguments=by_name(model))
    answer = await answer_of(service, asked, False, True, True, always_crash=False)
    assert answer.endswith("; B is refunded; C is refunded")
    assert "A is refunded" not in answer
    assert set(model.seen.values()) == {1}


@pytest.mark.parametrize("first", ["look_up", "refund"])
async def test_an_agent_that_is_a_tool_does_not_wait_if_a_tool_would_run_again(model, first):
    inner = openai_agent(model.url).clone(model=MODEL)
    outer = Agent("outer", model=MODEL, tools=[inner.as_tool("expert", "Helps")])
    task = script("inner", use(first, order="A"), use("refund", order="B"), "")
    asked, answers = script("s", use("expert", input=task)), [True] * (first == "refund")
    service = served(outer, arguments=by_name(model))
    with pytest.raises(CallFailed, match="would run again after the wait"):
        await answer_of(service, asked, *answers, always_crash=False)
    assert set(model.seen.values()) == {1}


async def test_filters_and_guardrails_that_read_the_world_decide_once(model):
    paid = []

    @tool_input_guardrail
    def once(data):
        verdict = ToolGuardrailFunctionOutput
        return verdict.reject_content("already paid") if paid else verdict.allow()

    async def pay(ctx, arguments):
        paid.append(arguments)  # and it returns nothing

    options = {"is_enabled": lambda *_: not paid, "tool_input_guardrails": [once]}
    tool = FunctionTool("pay", "Pays", {"type": "object", "properties": {}}, pay, **options)
    asked = script("s", use("pay"), use("refund", order="A"), "{results}")
    answer = await answer_of(served(openai_agent(model.url, more=[tool])), asked, True)
    assert (answer, len(paid)) == ("A is refunded; None", 1)


async def test_an_agent_that_is_a_tool_with_its_own_model_is_one_step(model):
    outer = Agent("outer", model=openai_model(model.url))
    outer.tools = [openai_agent(model.url).as_tool("expert", "Helps")]

    def asking(name):
        task = script(name, use(name, order="A"), "{results}")
        return script(f"to {name}", use("expert", input=task), "{results}")

    assert await answer_of(served(outer), asking("look_up")) == "A is late"
    assert set(model.seen.values()) == {1}
    with pytest.raises(CallFailed, match="name that agent's model"):
        await answer_of(served(outer), asking("refund"))


class Weather(BaseModel):
    city: str


async def test_a_replayed_result_is_the_same_to_code_and_to_the_model(model):
    @function_tool
    def weather() -> Weather:
        return Weather(city="Oslo")

    @function_tool
    def untyped():
        return Weather(city="Bern")

    @function_tool
    def content():
        return ToolOutputText(text="rich")

    tools, calls = [weather, untyped, content], use("weather") + use("untyped") + use("content")
    agent = Agent("a", model=openai_model(model.url), tools=tools)
    answer = await answer_of(served(agent), script("s", calls, "{results}"))
    assert answer == "city='Bern'; city='Oslo'; rich"
    first = agent.clone(tool_use_behavior="stop_on_first_tool", output_type=Weather)
    service = served(first, answer=lambda result: result.final_output.city)
    assert await answer_of(service, script("s", use("weather"))) == "Oslo"


async def test_a_tool_that_timed_out_or_raised_is_not_run_again(model):
    ran = Counter()

    @function_tool(timeout=0.01)
    async def slow():
        ran["slow"] += 1
        await asyncio.Event().wait()

    @function_tool
    def broken():
        ran["broken"] += 1
        raise OSError

    agent = Agent("a", model=openai_model(model.url), tools=[slow, broken])
    answer = await answer_of(served(agent), script("s", use("slow"), use("broken"), "{results}"))
    assert ("timed out" in answer, ran) == (True, {"slow": 1, "broken": 1})


async def test_a_guardrail_is_a_step_and_its_tripwire_is_final(model):
    checked = []

    @input_guardrail(run_in_parallel=False)
    def polite(ctx, agent, text):
        checked.append(text)
        return GuardrailFunctionOutput(None, tripwire_triggered="rude" in text)

    service = served(openai_agent(model.url).clone(input_guardrails=[polite]))
    assert await answer_of(service, script("s", use("look_up", order="A"), "fine")) == "fine"
    with pytest.raises(CallFailed, match=r"terminal.*InputGuardrailTripwireTriggered"):
        await answer_of(service, script("s", "rude"))
    assert len(checked) == 2


async def test_the_tools_of_an_mcp_server_are_steps(model):
    async with MCPServerStdio(
        {"command": sys.executable, "args": ["-c", MCP_SERVER]}, client_session_timeout_seconds=60
    ) as server:
        agent = Agent("a", model=openai_model(model.url), mcp_servers=[server])
        asked = script("s", use("count"), use("count"), "{results}")
        assert await answer_of(served(agent), asked) == "1; 2"


async def test_a_model_that_cannot_stream_is_asked_whole(model):
    agent = openai_agent(model.url)

    def refuse(*_, **__):
        raise NotImplementedError

    agent.model.stream_response = refuse
    assert await answer_of(served(agent), script("s", "hello")) == "hello"


async def test_a_session_is_refused(model):
    service = served(openai_agent(model.url), arguments={"session": SQLiteSession("a")})
    with pytest.raises(CallFailed, match=r"session cannot be replayed.*key="):
        await answer_of(service, script("s", "hello"))
