import asyncio
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
from fastmcp import FastMCP
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    CallDeferred,
    FunctionToolset,
    ModelHTTPError,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    UsageLimits,
    UserError,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks, Toolset
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.external_events import wait_for_external_event
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from callmesh import CallFailed, Capability, Retry, Service
from callmesh.adapters._frameworks.pydantic_engine import Durability
from callmesh.adapters.pydantic_ai import serve
from callmesh.protocol.records import Record
from callmesh.protocol.steps import StepRow
from callmesh.testing import Mesh
from own_agents.builders import pydantic_agent, pydantic_model, tools_for
from own_agents.model_server import script, use
from own_agents.parts import texts

helper = Capability("helper", str, str)


def served(agent, name="helper", **options):
    serve(service := Service("desk"), name, agent, **options)
    return service


class Engine:
    """Runs each case through `serve`. To recover, a new worker is given the steps' records."""

    name = "callmesh"

    def __init__(self):
        self._runs = {}

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        return await self._call(agent, prompt, [])

    async def recover(self, run, *, after=None):
        agent, prompt, records = self._runs[run.id]
        return await self._call(agent, prompt, records[:after])

    async def _call(self, agent, prompt, records):
        mesh = Mesh(served(agent, retry=Retry(attempts=1)))
        mesh._log.append(Record(r.topic, r.partition, r.key, r.value) for r in records)
        async with mesh:
            try:
                output = await mesh.call(helper, prompt, id="case")
            except CallFailed as failure:
                output = UserError(failure.message) if "UserError" in failure.message else failure
        state = mesh._log.read(mesh._log.topics.of("desk", "state"))
        kept = [r for r in state if r.key.startswith(b"step/") and r.value]
        self._runs[run_id := str(len(self._runs))] = agent, prompt, kept
        return EngineRun(run_id, output, [StepRow.parse(r.value).name for r in kept])


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine()


async def test_toolsets_need_no_ids(model):
    look_up, refund = tools_for(model.url)
    agent = Agent(
        pydantic_model(model.url),
        toolsets=[FunctionToolset([look_up]).prefixed("shop")],
        capabilities=[Toolset(FunctionToolset([look_up]))],
    )
    agent.toolset(lambda ctx: FunctionToolset([refund]))
    calls = use("shop_look_up", order="A"), use("refund", order="A"), use("look_up", order="B")
    async with Mesh(served(agent), always_crash=True) as mesh:
        answer = await mesh.call(helper, script("s", *calls, "{results}"))
    assert (answer, set(model.seen.values())) == ("A is late; A is refunded; B is late", {1})


async def test_an_mcp_servers_tools_are_steps(model):
    server, numbers = FastMCP("counter"), itertools.count(1)
    server.tool(name="count")(lambda: str(next(numbers)))
    agent = Agent(pydantic_model(model.url), toolsets=[MCPToolset(server)])
    async with Mesh(served(agent), always_crash=True) as mesh:
        assert await mesh.call(helper, script("s", *[use("count")] * 2, "{results}")) == "1; 2"


async def test_the_agent_still_runs_by_itself(model):
    agent, asked = pydantic_agent(model.url), script("s", use("look_up", order="A"), "{results}")
    async with Mesh(served(agent)) as mesh:
        assert await mesh.call(helper, asked) == (await agent.run(asked)).output
    assert agent.name == "agent"  # which `run` infers only if nothing has named it


@dataclass
class Basket:
    lock: asyncio.Lock
    token: str = "never-stored-anywhere"
    items: list[str] = field(default_factory=list)


async def test_what_tools_change_in_deps_survives_a_crash(model):
    agent = Agent(pydantic_model(model.url), deps_type=Basket)

    @agent.tool
    async def add(ctx: RunContext[Basket], item: str) -> int:
        ctx.deps.items.append(item)
        return len(ctx.deps.items)

    service = served(agent, arguments=lambda ctx, text: {"deps": Basket(asyncio.Lock())})
    asked = script(
        "s", use("add", item="a") + use("add", item="b"), use("add", item="c"), "{results}"
    )
    async with Mesh(service, always_crash=True) as mesh:
        assert await mesh.call(helper, asked) == "1; 2; 3"
    assert not any(b"never-stored" in (record.value or b"") for record in mesh._log.in_order)


async def test_deps_that_grow_cost_only_what_is_added(model):
    agent, rng = Agent(pydantic_model(model.url), deps_type=Basket), random.Random(0)

    @agent.tool
    async def add(ctx: RunContext[Basket]) -> None:
        ctx.deps.items.append(rng.randbytes(5000).hex())

    async with Mesh(served(agent, arguments=lambda *_: {"deps": Basket(asyncio.Lock())})) as mesh:
        await mesh.call(helper, script("s", *[use("add")] * 20, "done"))
    assert (
        sum(len(r.value or b"") for r in mesh._log.in_order if b'"changes"' in (r.value or b""))
        < 230_000
    )


async def test_a_tools_error_that_a_hook_has_handled_stays_an_error(model):
    tries, hooks = [], Hooks()

    def charge() -> str:
        tries.append(1)
        raise PermissionError("declined")

    @hooks.on.tool_execute_error
    async def tell(ctx, *, error, **_):
        return f"{type(error).__name__} {error}"

    service = served(pydantic_agent(model.url, more=[charge]), arguments={"capabilities": [hooks]})
    async with Mesh(service) as mesh:
        call = await mesh.start(
            helper, script("s", use("charge"), use("refund", order="A"), "{results}")
        )
        await mesh.answer(*await mesh.questions(), True)
        assert (await call.result(), len(tries)) == ("A is refunded; PermissionError declined", 1)


async def test_a_replay_does_not_ask_a_model_that_had_failed_before_its_fallback(model):
    asked = Counter()

    def broken(messages, info):
        asked["broken"] += 1
        raise ModelHTTPError(500, "broken")

    look_up, _ = tools_for(model.url)
    agent = Agent(FallbackModel(FunctionModel(broken), pydantic_model(model.url)), tools=[look_up])
    async with Mesh(served(agent), always_crash=True) as mesh:
        await mesh.call(helper, script("s", use("look_up", order="A"), "done"))
    assert (asked["broken"], len(model.requests)) == (2, 2)


async def test_a_deferred_call_is_a_question_whose_answer_is_its_result(model):
    agent = Agent(pydantic_model(model.url))

    @agent.tool_plain
    def measure(what: str) -> str:
        raise CallDeferred(metadata={"unit": "cm"})

    async with Mesh(served(agent), always_crash=True) as mesh:
        call = await mesh.start(helper, script("s", use("measure", what="door"), "{results}"))
        (question,) = await mesh.questions()
        assert question.context["metadata"] == {"unit": "cm"}
        await mesh.answer(question, {"height": 200})
        assert await call.result() == '{"height":200}'


async def test_a_wait_for_an_external_event_is_a_question(model):
    tokens = []

    async def decide(ctx, requests):
        is_allowed = await wait_for_external_event("May I?", ask=tokens.append)
        return requests.build_results(approve_all=True) if is_allowed else None

    agent = pydantic_agent(model.url)
    service = served(agent, arguments={"capabilities": [HandleDeferredToolCalls(decide)]})
    async with Mesh(service, always_crash=True) as mesh:
        call = await mesh.start(helper, script("s", use("refund", order="A"), "{results}"))
        (question,) = await mesh.questions()
        await mesh.answer(question, True)
        assert (question.text, await call.result(), len(tokens)) == ("May I?", "A is refunded", 1)


@pytest.mark.parametrize("always_crash", [False, True])
async def test_an_agent_that_a_tool_runs_counts_against_the_budget(model, always_crash):
    agent, inner = Agent(pydantic_model(model.url)), Agent(pydantic_model(model.url))

    @agent.tool
    async def delegate(ctx: RunContext) -> str:
        return (await inner.run(script("inner", "done"), usage=ctx.usage)).output

    service, boss = served(agent), Capability("boss", str, float)

    @service.workflow(boss)
    async def run(ctx, text):
        await ctx.call(helper, text)
        return ctx.usage["tokens"]

    async with Mesh(service, always_crash=always_crash) as mesh:
        assert await mesh.call(boss, script("s", use("delegate"), use("delegate"), "ok")) == 550


async def test_a_text_agent_is_asked_for_the_capabilitys_type():
    class Verdict(BaseModel):
        days: int

    judge = Capability("judge", str, Verdict)
    async with Mesh(served(Agent(TestModel()), judge)) as mesh:
        assert await mesh.call(judge, "How late?") == Verdict(days=0)


async def test_a_model_that_cannot_stream_and_an_output_that_is_sent_back():
    agent = Agent(FunctionModel(lambda messages, _: ModelResponse([TextPart(str(len(messages)))])))

    @agent.output_validator
    def check(text: str) -> str:
        if text == "1":
            raise ModelRetry("again")
        return text

    async with Mesh(served(agent), always_crash=True) as mesh:
        assert await mesh.call(helper, "go") == "3"
    assert texts(mesh, "token")[-2:] == ["1", "3"]


async def test_the_agents_own_limit_is_not_retried(model):
    limits = {"usage_limits": UsageLimits(request_limit=2)}
    async with Mesh(served(pydantic_agent(model.url), arguments=limits)) as mesh:
        with pytest.raises(CallFailed, match=r"terminal.*request_limit of 2"):
            await mesh.call(helper, script("s", use("look_up", order="A")))


async def test_a_model_can_be_given_when_it_is_served(model):
    service = served(Agent(), arguments={"model": pydantic_model(model.url)})
    async with Mesh(service, always_crash=True) as mesh:
        assert await mesh.call(helper, script("s", "hello")) == "hello"
