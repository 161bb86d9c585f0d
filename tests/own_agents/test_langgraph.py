import asyncio
import operator
import re
from base64 import b64decode
from collections import Counter
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.runtime import Runtime
from langgraph.types import Send, interrupt
from pydantic import BaseModel
from pydantic_core import from_json, to_json

from callmesh import AnswerRefused, CallFailed, Capability, Service
from callmesh.adapters._frameworks.langgraph_saver import Saver
from callmesh.adapters._frameworks.langgraph_steps import StepSaver
from callmesh.adapters.langgraph import serve, tool
from callmesh.testing import Mesh
from own_agents.builders import langchain_model
from own_agents.model_server import script, use
from own_agents.parts import KEYED, Said, chat, run_until, texts

graph, length = Capability("graph", str, str), Capability("length", str, int)


class Text(TypedDict):
    text: str


class Ran(Counter):
    """Nodes that add their names to the text. One that is held never ends its first run."""

    held = ()

    def node(self, name):
        async def run(state):
            self[name] += 1
            if name in self.held and self[name] == 1:
                await asyncio.Event().wait()
            return {"text": f"{state['text']} {name}"}

        return name, run

    def in_thread(self, name):
        def run(state):
            self[name] += 1
            return {"text": f"{state['text']} {name}"}

        return name, run


@pytest.fixture
def ran():
    return Ran()


def line(*nodes, state=Text, **options):
    builder = StateGraph(state).add_sequence(nodes)
    return builder.add_edge(START, nodes[0][0]).compile(**options)


def served(agent, name="graph", **options):
    serve(service := Service("desk"), name, agent, **options)
    return service


async def killed_at(agent, condition, value="go"):
    async with Mesh(served(agent)) as mesh:
        call = await mesh.start(graph, value)
        await run_until(mesh, condition)
        await mesh.restart(served(agent))
        return await call.result()


class Reloading(Saver):
    """Answers each read from its records alone, as the next worker would."""

    def __init__(self):
        self.records = []
        super().__init__(lambda record: self.records.append(from_json(to_json(record))))

    def get_tuple(self, config):
        return Saver(None, self.records).get_tuple(config)

    def list(self, *given, **named):
        return Saver(None, self.records).list(*given, **named)


@pytest.mark.parametrize("make", [lambda: Saver(lambda record: None), Reloading])
async def test_the_saver_passes_langgraphs_conformance_suite(make):
    @checkpointer_test(name="callmesh")
    async def saver():
        yield make()

    report = await validate(saver)
    results = {name: each for name, each in report.results.items() if each.detected}
    print({name: each.tests_passed for name, each in results.items()})
    assert [failure for each in results.values() for failure in each.failures or ()] == []
    assert results.keys() == {"put", "put_writes", "get_tuple", "list", "delete_thread"}
    assert report.passed_all_base()


@pytest.mark.parametrize("point", "abcd")
async def test_each_node_of_a_subgraph_is_a_step(ran, point):
    ran.held = [point]
    agent = line(ran.node("a"), ("inner", line(ran.node("b"), ran.node("c"))), ran.node("d"))
    assert await killed_at(agent, lambda: ran[point]) == "go a b c d"
    assert ran == dict.fromkeys("abcd", 1) | {point: 2}


@pytest.mark.parametrize("point", "abc")
async def test_each_task_of_an_entrypoint_is_a_step(ran, point):
    ran.held = [point]

    @task
    async def add(text, name):
        return (await ran.node(name)[1]({"text": text}))["text"]

    @entrypoint(checkpointer=InMemorySaver())
    async def agent(text):
        return await add(await add(await add(text, "a"), "b"), "c")

    assert await killed_at(agent, lambda: ran[point]) == "go a b c"
    assert ran == dict.fromkeys("abc", 1) | {point: 2}


async def test_plain_functions_are_steps_too(ran):
    inner = line(ran.in_thread("b"), ran.in_thread("c"))

    @task
    def add(text, name):
        return ran.in_thread(name)[1]({"text": text})["text"]

    @entrypoint()
    def agent(text):
        return add(inner.invoke({"text": add(text, "a").result()})["text"], "d").result()

    async with Mesh(served(agent), always_crash=True) as mesh:
        assert await mesh.call(graph, "go") == "go a b c d"
    assert ran == dict.fromkeys("abcd", 1)


async def test_a_node_that_blocks_the_loop_with_a_subgraph_does_not_hang(ran):
    inner = line(ran.in_thread("a"), ran.in_thread("b"))

    async def blocking(state):
        return inner.invoke(state)

    async with Mesh(served(line(("blocking", blocking), ran.node("c")))) as mesh:
        assert await mesh.call(graph, "go") == "go a b c"


async def test_of_a_fan_out_only_the_unfinished_branch_is_repeated(ran):
    class State(Text):
        parts: Annotated[list[str], operator.add]

    async def part(name):
        return {"parts": [(await ran.node(name)[1]({"text": ""}))["text"]]}

    ran.held = ["b"]
    builder = StateGraph(State, input_schema=Text, output_schema=Text)
    builder.add_node(part).add_node("join", lambda state: {"text": "".join(state["parts"])})
    builder.add_conditional_edges(START, lambda _: [Send("part", name) for name in "abc"])
    agent = builder.add_edge("part", "join").compile()
    async with Mesh(served(agent)) as mesh:
        call = await mesh.start(graph, "go")
        await run_until(mesh, lambda: texts(mesh, "step").count("part") == 2)
        await mesh.restart(served(agent))
        assert await call.result() == " a b c"
    assert ran == {"a": 1, "b": 2, "c": 1}


class Size(BaseModel):
    inches: int


class Pizza(BaseModel):
    size: Size


@pytest.mark.parametrize("always_crash", [False, True])
async def test_interrupts_are_questions_in_subgraphs_and_one_after_another(ran, always_crash):
    def order(state):
        name = interrupt("Your name?")
        pizza = interrupt({"question": "Which pizza?", "for": name}, response_schema=Pizza)
        return {"text": f"{state['text']} {name} {pizza.size.inches}"}

    agent = line(ran.node("a"), ("inner", line(ran.node("b"), ("order", order))))
    async with Mesh(served(agent), always_crash=always_crash) as mesh:
        call = await mesh.start(graph, "go")
        (first,) = await mesh.questions()
        await mesh.answer(first, "me")
        (second,) = await mesh.questions()
        assert (first.text, second.text, second.context["for"]) == (
            "Your name?",
            "Which pizza?",
            "me",
        )
        with pytest.raises(AnswerRefused, match="inches"):
            await mesh.answer(second, {"size": {"inches": "big"}})
        await mesh.answer(second, {"size": {"inches": 12}})
        assert await call.result() == "go a b me 12"
    assert ran == {"a": 1, "b": 1}


@pytest.mark.parametrize("answer", [False, None, 0, "", {}])
async def test_an_answer_may_be_empty(answer):
    agent = line(("ask", lambda _: {"text": repr(interrupt("?"))}))
    async with Mesh(served(agent)) as mesh:
        call = await mesh.start(graph, "go")
        await mesh.answer(*await mesh.questions(), answer)
        assert await call.result() == repr(answer)


async def test_a_node_that_fails_after_its_answer_is_not_asked_about_again(ran):
    def flaky(state):
        first = interrupt("first?")
        ran["tries"] += 1
        if ran["tries"] == 1:
            raise OSError
        return {"text": f"{first} {interrupt('second?')}"}

    async with Mesh(served(line(("flaky", flaky))), always_crash=True) as mesh:
        call = await mesh.start(graph, "go")
        await mesh.answer(*await mesh.questions(), "one")
        await mesh.advance(60)
        (second,) = await mesh.questions()
        await mesh.answer(second, "two")
        assert (second.text, await call.result()) == ("second?", "one two")


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_allowed", [False, True])
@pytest.mark.parametrize("stop", [{"interrupt_before": ["b"]}, {"interrupt_after": ["a"]}])
async def test_no_crash_gets_past_a_breakpoint(ran, stop, is_allowed, is_nested):
    agent = line(ran.node("a"), ran.node("b"), **stop)
    agent = line(("inner", agent)) if is_nested else agent
    async with Mesh(served(agent), always_crash=True) as mesh:
        call = await mesh.start(graph, "go")
        (question,) = await mesh.questions()
        assert (ran, question.context["next"]) == ({"a": 1}, ["b"])
        await mesh.answer(question, is_allowed)
        if is_allowed:
            assert await call.result() == "go a b"
        else:
            with pytest.raises(CallFailed, match="A person refused"):
                await call.result()
    assert ran["b"] == is_allowed


async def test_a_crash_between_a_subgraphs_question_and_its_parents_reuses_no_answer(monkeypatch):
    """As when a sibling's writes take the subgraph's record into a commit."""
    take = StepSaver._take
    monkeypatch.setattr(StepSaver, "_take", lambda self, record: take(self, record) or self.flush())
    agent = line(("inner", line(("ask", lambda _: {"text": interrupt("1?") + interrupt("2?")}))))
    async with Mesh(served(agent)) as mesh:
        call = await mesh.start(graph, "go")
        (first,) = await mesh.questions()
        lost = []

        def lose_the_parents(self, record):
            if record.get("interrupts") and not record["space"][1] and not lost:
                lost.append(record)
                raise OSError
            take(self, record) or self.flush()

        monkeypatch.setattr(StepSaver, "_take", lose_the_parents)
        await mesh.answer(first, "one")
        await mesh.advance(60)
        await mesh.answer(*await mesh.questions(), "two")
        assert (await call.result(), len(lost)) == ("onetwo", 1)


async def test_a_deploy_that_renames_the_waiting_node_says_so():
    def ask(state):
        return {"text": interrupt("?")}

    async with Mesh(served(line(("old", ask)))) as mesh:
        call = await mesh.start(graph, "go")
        (question,) = await mesh.questions()
        await mesh.restart(served(line(("new", ask))))
        await mesh.answer(question, "yes")
        with pytest.raises(CallFailed, match=r"code has changed.*leads to old, which has gone"):
            await call.result()


async def test_a_capabilitys_fields_are_the_graphs_state():
    class Asked(BaseModel):
        number: int
        customer: str

    class Doubled(BaseModel):
        doubled: int

    class State(TypedDict):
        number: int
        doubled: int

    def multiply(state, runtime: Runtime):
        return {"doubled": state["number"] * runtime.context["by"]}

    double = Capability("double", Asked, Doubled)
    agent = line(("multiply", multiply), state=State)
    async with Mesh(served(agent, double, arguments={"context": {"by": 2}})) as mesh:
        assert await mesh.call(double, Asked(number=4, customer="c")) == Doubled(doubled=8)
    with pytest.raises(ValueError, match="the graph takes number, doubled"):
        served(agent)


@pytest.mark.parametrize("frequency", [2, 1000])
async def test_a_conversation_keeps_delta_channels_and_a_subgraphs_own_memory(frequency):
    def joined(state, writes):
        return [*state, *(item for write in writes for item in write)]

    class Outer(Text):
        heard: Annotated[list[str], DeltaChannel(joined, snapshot_frequency=frequency)]

    class Inner(Text):
        count: int

    def count(state):
        return {"count": state.get("count", 0) + 1, "text": f"{state.get('count', 0) + 1}:"}

    agent = line(
        ("hear", lambda state: {"heard": [state["text"]]}),
        ("inner", line(("count", count), state=Inner, checkpointer=True)),
        ("say", lambda state: {"text": state["text"] + "".join(state["heard"])}),
        state=Outer,
    )
    options = KEYED | {"prompt": lambda said: {"text": said.text}, "answer": lambda s: s["text"]}
    async with Mesh(served(agent, chat, **options), always_crash=True) as mesh:
        answers = [await mesh.call(chat, Said(chat="c", text=text)) for text in "abcde"]
    assert answers == ["1:a", "2:ab", "3:abc", "4:abcd", "5:abcde"]


async def test_an_entrypoint_gets_its_previous_value():
    @entrypoint()
    def agent(text, *, previous=None):
        return (previous or "") + text

    async with Mesh(served(agent, chat, **KEYED)) as mesh:
        answers = [await mesh.call(chat, Said(chat="c", text=text)) for text in "abc"]
    assert answers == ["a", "ab", "abc"]


async def test_reasoning_goes_to_viewers_apart_from_the_answer():
    blocks = [{"type": "reasoning", "reasoning": "Hmm."}, {"type": "text", "text": "Yes."}]
    model = GenericFakeChatModel(messages=iter([AIMessage(blocks)]), disable_streaming=True)
    agent = line(("ask", lambda s: {"messages": model.invoke(s["messages"])}), state=MessagesState)
    async with Mesh(served(agent)) as mesh:
        assert await mesh.call(graph, "Well?") == "Yes."
    assert (texts(mesh, "thinking"), texts(mesh, "token")) == (["Hmm."], ["Yes."])


async def test_mesh_tools_in_one_tool_node_are_called_together_and_once_each(model):
    tools = [tool(length)]
    bound = langchain_model(model.url).bind_tools(tools)

    async def think(state):
        return {"messages": await bound.ainvoke(state["messages"])}

    builder = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode(tools))
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition)
    service = with_length(builder.add_edge("tools", "think").compile())
    calls = [call for text in ("a", "bb", "bb") for call in use("length", input=text)]
    async with Mesh(service) as mesh:
        assert await mesh.call(graph, script("s", calls, "{results}")) == "1; 2; 2"
        assert sorted(mesh.requests(length)) == ["a", "bb", "bb"]


def with_length(agent, **options):
    service = served(agent, **options)
    service.agent(length)(lambda ctx, text: len(text))
    return service


async def test_a_node_may_call_the_mesh_twice_but_must_ask_the_same_when_it_runs_again(ran):
    measure = tool(length)

    def steady(state):
        return {"text": measure.invoke({"input": "a"}) + measure.invoke({"input": "bb"})}

    def wavering(state):
        ran["wavering"] += 1
        return {"text": measure.invoke({"input": "a" * ran["wavering"]})}

    async with Mesh(with_length(line(("node", steady))), always_crash=True) as mesh:
        assert await mesh.call(graph, "go") == "12"
    async with Mesh(with_length(line(("node", wavering)))) as mesh:
        with pytest.raises(CallFailed, match="calls length with other arguments each time"):
            await mesh.call(graph, "go")
        assert mesh.requests(length) == ["a"]


@pytest.mark.parametrize("always_crash", [False, True])
async def test_the_recursion_limit_holds_across_mesh_calls(model, always_crash):
    limit = {"config": {"recursion_limit": 6}}
    agent = create_agent(langchain_model(model.url), [tool(length)])
    async with Mesh(with_length(agent, arguments=limit), always_crash=always_crash) as mesh:
        assert await mesh.call(graph, script("s", *[use("length", input="a")] * 2, "ok")) == "ok"
        with pytest.raises(CallFailed, match="Recursion limit"):
            await mesh.call(graph, script("s", use("length", input="b")))
        assert mesh.requests(length).count("b") == 3


async def test_a_key_in_the_config_is_not_stored(ran):
    config = {"config": {"configurable": {"api_key": "never-stored-anywhere"}}}
    saved = []
    async with Mesh(served(line(ran.node("a")), arguments=config)) as mesh:
        await mesh.call(graph, "go")
    for record in mesh._log.read(mesh._log.topics.of("desk", "state")):
        saved += map(b64decode, re.findall(rb'"base64":"(.*?)"', record.value or b""))
    assert saved
    assert not any(b"never-stored" in each for each in saved)


async def test_a_node_that_adds_too_much_is_named():
    async with Mesh(served(line(("big", lambda _: {"text": "x" * 900_000})))) as mesh:
        with pytest.raises(CallFailed, match=r"what node big has added is .* the limit is 900,000"):
            await mesh.call(graph, "go")
