"""What holds for an agent of any of the three frameworks."""

import json
from dataclasses import replace

import pytest
from pydantic import BaseModel, SecretStr

from callmesh import CallFailed, Capability, Retry, Service, TerminalError, Topic
from callmesh.testing import Mesh
from own_agents.builders import FRAMEWORKS, openai_agent_on_responses
from own_agents.model_server import THOUGHT, TOKENS_IN, TOKENS_OUT, script, text_in, use
from own_agents.parts import KEYED, Said, chat, rows, run_to, run_until, texts

CALL_TOKENS = TOKENS_IN + TOKENS_OUT
TWO_TOOLS = script("s", use("look_up", order="A"), use("look_up", order="B"), "So: {results}")
POINTS = ["s model 1", "look_up A", "s model 2", "look_up B", "s model 3"]
REFUND = script("s", use("look_up", order="A"), use("refund", order="A"), "{results}")
helper = Capability("helper", str, str)
stock = Capability("stock.count", str, int, description="Counts an item")


class Order(BaseModel):
    number: int
    note: str


class Verdict(BaseModel):
    late: bool
    days: int


ON_RESPONSES = replace(FRAMEWORKS["openai_agents"], build=openai_agent_on_responses)


@pytest.fixture(params=[*FRAMEWORKS, "openai_agents on the Responses API"])
def framework(request):
    return FRAMEWORKS.get(request.param, ON_RESPONSES)


@pytest.fixture
def served(framework, model):
    def served(name="helper", *, agent=None, service=None, **options):
        service = service or Service("desk")
        framework.adapter.serve(service, name, framework.build(model.url, **agent or {}), **options)
        return service

    return served


def with_budget(service, **limits):
    """Gives the answer, or the kind of failure, and the usage."""
    boss = Capability("boss", str, tuple[str, dict[str, float]])

    @service.workflow(boss)
    async def run(ctx, text):
        try:
            with ctx.budget(**limits):
                return await ctx.call(helper, text), ctx.usage
        except CallFailed as failure:
            return failure.kind, ctx.usage

    return boss


def with_stock(service):
    @service.agent(stock, concurrency=1)
    async def count(ctx, item):
        if item == "ghost":
            raise TerminalError("there is no such item")
        return len(item)

    return service


@pytest.mark.parametrize("options", [{}, {"always_crash": True}, {"always_replay": True}])
async def test_nothing_runs_twice_and_nothing_is_left(served, model, options):
    async with Mesh(served(), **options) as mesh:
        assert await mesh.call(helper, TWO_TOOLS) == "So: A is late; B is late"
        assert model.seen == dict.fromkeys(POINTS, 1)
        assert rows(mesh, "step/", "conversation/") == []


@pytest.mark.parametrize("point", POINTS)
async def test_a_kill_repeats_only_the_step_that_was_running(served, model, point):
    model.hold(point)
    async with Mesh(served()) as mesh:
        call = await mesh.start(helper, TWO_TOOLS)
        await run_to(mesh, model, point)
        await mesh.restart(served())
        assert await call.result() == "So: A is late; B is late"
    assert model.seen == dict.fromkeys(POINTS, 1) | {point: 2}


async def test_of_parallel_tools_only_the_unfinished_one_is_repeated(served, model):
    both = script("s", use("look_up", order="A") + use("look_up", order="B"), "{results}")
    model.hold("look_up A")
    async with Mesh(served()) as mesh:
        call = await mesh.start(helper, both)
        await run_until(mesh, lambda: {"look_up", "tools"} & {*texts(mesh, "step")})
        await run_to(mesh, model, "look_up A")
        await mesh.restart(served())
        assert await call.result() == "A is late; B is late"
    assert model.seen == {"s model 1": 1, "look_up A": 2, "look_up B": 1, "s model 2": 1}


async def test_a_failed_model_call_is_retried_alone(served, model):
    model.failing["s model 3"] = 2
    service = served()
    boss = with_budget(service, tokens=10_000)
    async with Mesh(service) as mesh:
        answer, usage = await mesh.call(boss, TWO_TOOLS)
    assert (answer, usage["tokens"]) == ("So: A is late; B is late", 3 * CALL_TOKENS)
    assert model.seen == dict.fromkeys(POINTS, 1) | {"s model 3": 3}


async def test_viewers_see_tokens_tools_and_steps(served, framework):
    async with Mesh(served()) as mesh:
        await mesh.call(helper, TWO_TOOLS)
    assert texts(mesh, "token") == ["So:", " A is late; B is late"]
    assert texts(mesh, "progress") == ['look_up({"order":"A"})', 'look_up({"order":"B"})']
    assert texts(mesh, "step").count("model") == 3
    # Only the chat API has these here, and LangChain's client drops them.
    has_thoughts = framework not in (FRAMEWORKS["langgraph"], ON_RESPONSES)
    assert texts(mesh, "thinking") == [THOUGHT] * 3 * has_thoughts


async def test_without_streaming_viewers_get_whole_answers(served, model):
    async with Mesh(served(stream=False)) as mesh:
        await mesh.call(helper, TWO_TOOLS)
    assert texts(mesh, "token") == ["So: A is late; B is late"]
    assert not any(request.get("stream") for request in model.requests)


async def test_after_a_kill_the_new_execution_tells_the_whole_story(served, model):
    model.hold("s model 3")
    async with Mesh(served()) as mesh:
        call = await mesh.start(helper, TWO_TOOLS)
        await run_to(mesh, model, "s model 3")
        await mesh.restart(served())
        await call.result()
    last = [event.execution for event in mesh.events if event.kind == "token"][-1]
    told = [e.text for e in mesh.events if e.execution == last and e.kind == "progress"]
    assert told == ['look_up({"order":"A"})', 'look_up({"order":"B"})']


@pytest.mark.parametrize("options", [{}, {"always_crash": True}])
async def test_usage_is_counted_once_and_priced(served, options):
    service = served(price=(2, 10))
    boss = with_budget(service, tokens=10_000)
    async with Mesh(service, **options) as mesh:
        _, usage = await mesh.call(boss, TWO_TOOLS)
    assert usage == {"tokens": 3 * CALL_TOKENS, "usd": pytest.approx(3 * 300e-6)}


@pytest.mark.parametrize("limit", [{"tokens": 2 * CALL_TOKENS}, {"usd": 0.00003}])
async def test_a_budget_stops_an_agent_that_would_go_on(served, model, limit):
    service = served()
    boss = with_budget(service, **limit)
    async with Mesh(service) as mesh:
        kind, usage = await mesh.call(boss, script("s", use("look_up", order="A")))
    assert (kind, usage["tokens"], len(model.requests)) == ("budget", 2 * CALL_TOKENS, 2)


@pytest.mark.parametrize("framework", FRAMEWORKS, indirect=True)
async def test_a_budget_holds_when_the_server_gives_no_usage(served, model):
    model.gives_usage = False
    service = served()
    boss = with_budget(service, tokens=100)
    async with Mesh(service) as mesh:
        kind, _ = await mesh.call(boss, script("s", use("look_up", order="A")))
    assert kind == "budget"


async def test_a_stuck_step_times_out_and_costs_only_what_was_used(served, model):
    model.hold("look_up B")
    service = served(attempt_timeout=30)
    boss = with_budget(service, tokens=4 * CALL_TOKENS)
    async with Mesh(service) as mesh:
        call = await mesh.start(boss, TWO_TOOLS)
        await run_to(mesh, model, "look_up B")
        mesh._log.now += 31
        answer, usage = await call.result()
    assert (answer, usage["tokens"]) == ("So: A is late; B is late", 3 * CALL_TOKENS)
    assert model.seen == dict.fromkeys(POINTS, 1) | {"look_up B": 2}


async def test_an_approval_holds_no_slot_and_survives_a_deploy(served, model):
    async with Mesh(served(concurrency=1, queue="refunds")) as mesh:
        call = await mesh.start(helper, REFUND)
        (question,) = await mesh.questions("refunds")
        assert (question.text, call.status) == ('Allow refund({"order":"A"})?', "waiting")
        assert question.context["arguments"] == {"order": "A"}
        assert await mesh.call(helper, script("other", "hello")) == "hello"
        await mesh.restart(served(agent={"instructions": "Be brief."}))
        await mesh.answer(question, True)
        assert await call.result() == "A is late; A is refunded"
    assert set(model.seen.values()) == {1}
    assert "Be brief." in json.dumps(model.requests[-1])


async def test_a_refusal_reaches_the_model_with_its_reason(served, model):
    async with Mesh(served(), always_crash=True) as mesh:
        call = await mesh.start(helper, REFUND)
        await mesh.answer(*await mesh.questions(), False, comment="too old")
        assert "A person refused this. They said: too old" in await call.result()
    assert model.seen["refund A"] == 0


async def test_a_refusal_holds_after_a_deploy_that_no_longer_asks(served, model, framework):
    async with Mesh(served()) as mesh:
        call = await mesh.start(helper, REFUND)
        (question,) = await mesh.questions()
        await mesh.restart(served(agent={"asks": False}))
        await mesh.answer(question, False)
        if framework is FRAMEWORKS["langgraph"]:
            with pytest.raises(CallFailed, match="its node no longer asks"):
                await call.result()
        else:
            assert "A person refused" in await call.result()
    assert model.seen["refund A"] == 0


async def test_nobody_is_asked_about_a_call_that_has_run(served, model):
    model.hold("s model 3")
    async with Mesh(served(agent={"asks": False})) as mesh:
        call = await mesh.start(helper, REFUND)
        await run_to(mesh, model, "s model 3")
        await mesh.restart(served())
        assert await call.result() == "A is late; A is refunded"
    assert model.seen["refund A"] == 1


async def test_parallel_calls_are_approved_one_by_one(served, model):
    both = script("s", use("refund", order="A") + use("refund", order="B"), "{results}")
    async with Mesh(served()) as mesh:
        call = await mesh.start(helper, both)
        for question in await mesh.questions():
            await mesh.answer(question, question.context["arguments"] == {"order": "B"})
        await call.result()
    assert (model.seen["refund A"], model.seen["refund B"]) == (0, 1)


async def test_the_same_call_again_needs_approval_again(served, model):
    async with Mesh(served()) as mesh:
        call = await mesh.start(helper, script("s", *[use("refund", order="A")] * 2, "done"))
        await mesh.answer(*await mesh.questions(), True)
        await mesh.answer(*await mesh.questions(), False)
        await call.result()
    assert model.seen["refund A"] == 1


async def test_a_deploy_that_drops_a_used_tool_never_gives_a_wrong_answer(served, framework):
    async with Mesh(served()) as mesh:
        call = await mesh.start(helper, REFUND)
        (question,) = await mesh.questions()
        await mesh.restart(served(agent={"has_look_up": False}))
        await mesh.answer(question, True)
        if framework is FRAMEWORKS["langgraph"]:  # it goes on from a checkpoint, with no replay
            assert await call.result() == "A is late; A is refunded"
        else:
            with pytest.raises(CallFailed, match=r"code has changed|look_up not found"):
                await call.result()


@pytest.mark.parametrize("options", [{}, {"always_crash": True}])
async def test_a_conversation_goes_on_by_its_key(served, model, options):
    def said(name):
        return Said(chat=name, text=script("s", use("look_up", order="é🙂"), "turn {users}"))

    async with Mesh(served(chat, **KEYED), **options) as mesh:
        assert [await mesh.call(chat, said(name)) for name in "aab"] == [
            "turn 1",
            "turn 2",
            "turn 1",
        ]
        await mesh.restart(served(chat, **KEYED))
        assert await mesh.call(chat, said("a")) == "turn 3"
        assert rows(mesh, "step/") == []
    results = [text_in(m) for m in model.requests[-1]["messages"] if m["role"] == "tool"]
    assert results == ["é🙂 is late"] * 3


async def test_a_turn_that_does_not_complete_is_not_in_the_conversation(served):
    async with Mesh(served(chat, **KEYED)) as mesh:
        await mesh.call(chat, Said(chat="a", text=script("s", "one")))
        call = await mesh.start(chat, Said(chat="a", text=REFUND))
        assert await mesh.questions()
        await call.cancel()
        assert await mesh.call(chat, Said(chat="a", text=script("s", "turn {users}"))) == "turn 2"


async def test_a_conversation_and_a_failed_turn_expire(served, model):
    model.failing["bad model 2"] = 9
    async with Mesh(served(chat, **KEYED, memory_ttl=600, retry=Retry(attempts=1))) as mesh:
        await mesh.call(chat, Said(chat="a", text=script("s", "one")))
        with pytest.raises(CallFailed, match="the model broke"):
            await mesh.call(chat, Said(chat="a", text=script("bad", use("look_up", order="A"), "")))
        assert rows(mesh, "step/")
        assert rows(mesh, "conversation/")
        await mesh.advance(2 * 86_400)
        assert rows(mesh, "step/", "conversation/") == []
        assert await mesh.call(chat, Said(chat="a", text=script("s", "turn {users}"))) == "turn 1"


async def test_structured_input_and_output(served, model):
    judge = Capability("judge", Order, Verdict)
    order = Order(number=7, note=script("s", use("look_up", order="7"), '{"late":true,"days":2}'))
    async with Mesh(served(judge, agent={"output": Verdict}), always_crash=True) as mesh:
        assert await mesh.call(judge, order) == Verdict(late=True, days=2)
    assert json.loads(text_in(model.requests[0]["messages"][-1])) == order.model_dump()


async def test_a_plain_name_gives_a_structured_answer_as_json(served):
    async with Mesh(served(agent={"output": Verdict})) as mesh:
        answer = await mesh.call(helper, script("s", '{"late": true, "days": 2}'))
    assert answer == '{"late":true,"days":2}'


async def test_an_answer_that_does_not_fit_says_so(served):
    judge = Capability("judge", str, Order)
    async with Mesh(served(judge, agent={"output": Verdict})) as mesh:
        with pytest.raises(CallFailed, match=r"number: Field required.*answer="):
            await mesh.call(judge, script("s", '{"late": true, "days": 2}'))


async def test_cancelling_stops_the_agent_and_frees_its_slot(served, model):
    model.hold("look_up A")
    async with Mesh(served(concurrency=1)) as mesh:
        call = await mesh.start(helper, TWO_TOOLS)
        await run_to(mesh, model, "look_up A")
        await call.cancel()
        assert await mesh.call(helper, script("other", "hello")) == "hello"
        model.release_all()
        await mesh.advance(60)
        assert call.status == "cancelled"
    assert model.seen == {"s model 1": 1, "look_up A": 1, "other model 1": 1}


@pytest.mark.parametrize("options", [{}, {"always_crash": True}])
async def test_a_capability_is_a_tool(served, framework, model, options):
    items = "bolt", "ghost", 5
    calls = [call for item in items for call in use("stock_count", input=item)]
    asked = script(
        "s", calls + use("look_up", order="A"), use("stock_count", input="nut"), "{results}"
    )
    service = with_stock(served(agent={"more": [framework.adapter.tool(stock)]}))
    async with Mesh(service, **options) as mesh:
        results = (await mesh.call(helper, asked)).split("; ")
        assert sorted(mesh.requests(stock)) == ["bolt", "ghost", "nut"]
    assert results[:3] == ["3", "4", "A is late"]
    assert "there is no such item" in results[3]
    assert "the arguments are not valid" in results[4]
    assert options or set(model.seen.values()) == {1}


async def test_a_tools_secret_reaches_neither_the_model_nor_viewers(served, framework):
    class Login(BaseModel):
        user: str
        token: SecretStr | None

    log_in = Capability("log_in", str, Login)
    service = served(agent={"more": [framework.adapter.tool(log_in)]})
    service.agent(log_in)(lambda ctx, user: Login(user=user, token="hunter2-hunter2"))
    async with Mesh(service) as mesh:
        answer = await mesh.call(helper, script("s", use("log_in", input="me"), "{results}"))
    assert json.loads(answer) == {"user": "me", "token": "[secret]"}
    assert not any("hunter2" in event.model_dump_json() for event in mesh.events)


async def test_a_full_worker_does_not_deadlock_on_its_own_agents(served, framework):
    """The outer agent's tool is the inner one, whose tool is a third. Each has one slot."""
    inner, service = Capability("inner", str, str), with_stock(Service("desk", max_active_runs=1))
    tool = framework.adapter.tool
    served(inner, service=service, agent={"more": [tool(stock)]}, concurrency=1)
    served(service=service, agent={"more": [tool(inner)]}, concurrency=1)
    task = script("inner", use("stock_count", input="bolt"), "{results} bolts")
    async with Mesh(service) as mesh:
        asked = script("outer", use("inner", input=task), "{results}")
        calls = [await mesh.start(helper, asked) for _ in range(5)]
        assert [await call.result() for call in calls] == ["4 bolts"] * 5


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents"], indirect=True)
@pytest.mark.parametrize("tools", [[stock], ["stock.*"]])
async def test_serve_can_add_tools(served, tools):
    async with Mesh(served(tools=tools), with_stock(Service("shop"))) as mesh:
        assert (
            await mesh.call(helper, script("s", use("stock_count", input="nut"), "{results}"))
            == "3"
        )


@pytest.mark.parametrize("framework", ["pydantic_ai"], indirect=True)
async def test_a_tool_that_nobody_serves_is_named(served):
    async with Mesh(served(tools=["stock.cuont"])) as mesh:
        with pytest.raises(CallFailed, match=r"nobody serves stock\.cuont"):
            await mesh.call(helper, script("s", "hello"))


@pytest.mark.parametrize("framework", ["pydantic_ai"], indirect=True)
async def test_an_agent_reads_and_writes_topics(served):
    async with Mesh(served(input=Topic("asked"), output=Topic("answered"))) as mesh:
        mesh.produce("asked", script("s", "hello"))
        await mesh.advance()
        assert [result["output"] for result in mesh.read("answered")] == ["hello"]


@pytest.mark.parametrize("framework", ["pydantic_ai"], indirect=True)
async def test_the_inner_agent_is_for_its_workflow_alone(served):
    service, names = served(), Capability("names", None, list[str])

    @service.workflow(names)
    async def list_names(ctx, _):
        return [offer.name for offer in await ctx.catalog()]

    async with Mesh(service) as mesh:
        assert await mesh.call(names, None) == ["helper", "names"]
        with pytest.raises(CallFailed, match="only a part of helper"):
            await mesh.call("helper.agent", {"input": "hello"})


def test_mistakes_in_serve_are_named(framework, served):
    with pytest.raises(TypeError, match="expected a"):
        framework.adapter.serve(Service("desk"), "helper", object())
    with pytest.raises(TypeError, match="no option deps: it takes key"):
        served(deps=1)
    with pytest.raises(TypeError, match="key must be a function"):
        served(key="chat")
