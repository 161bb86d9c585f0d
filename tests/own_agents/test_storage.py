"""What a conversation writes to Kafka, on every topic, and what it leaves in the table."""

import random

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.graph import START, MessagesState, StateGraph

from callmesh import CallFailed, Service
from callmesh.adapters._frameworks import conversation
from callmesh.adapters.langgraph import serve
from callmesh.testing import Mesh
from own_agents.builders import FRAMEWORKS
from own_agents.model_server import script, use
from own_agents.parts import KEYED, Said, chat, rows


def written(mesh):
    return sum(record.size for record in mesh._log.in_order)


def held(mesh):
    tables = (table for _, _, table in mesh._tables())
    return sum(
        len(v) for table in tables for k, v in table.items() if k.startswith("conversation/")
    )


def counting(keeps=None):
    """A graph inside a graph, each with its own copy of the messages."""

    def answer(state):
        dropped = [RemoveMessage(each.id) for each in state["messages"][:-keeps]] if keeps else []
        return {"messages": [*dropped, AIMessage(str(len(state["messages"])))]}

    inner = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile()
    outer = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner").compile()
    serve(service := Service("desk"), chat, inner if keeps else outer, **KEYED)
    return service


@pytest.mark.parametrize("name", [*FRAMEWORKS, "subgraph"])
async def test_200_turns_cost_at_most_15_times_what_20_do(model, name):
    if framework := FRAMEWORKS.get(name):
        framework.adapter.serve(
            service := Service("desk"), chat, framework.build(model.url), **KEYED
        )
    else:
        service = counting()
    rng, sizes = random.Random(0), {}
    async with Mesh(service) as mesh:
        for turn in range(1, 201):
            tools = [use("look_up", order=str(turn))] * (turn % 5 == 0)
            text = script("s", *tools, "{users} " + rng.randbytes(500).hex())
            answer = await mesh.call(chat, Said(chat="a", text=text))
            model.requests.clear()
            if turn in (20, 200):
                sizes[turn] = written(mesh), held(mesh)
    print(name, sizes, [round(many / few, 1) for few, many in zip(*sizes.values(), strict=True)])
    assert answer.split()[0] == ("200" if framework else "399")
    assert all(many <= 15 * few for few, many in zip(sizes[20], sizes[200], strict=True))


async def test_a_history_that_is_trimmed_stays_small():
    rng = random.Random(0)
    async with Mesh(counting(keeps=4)) as mesh:
        for _ in range(80):
            answer = await mesh.call(chat, Said(chat="a", text=rng.randbytes(5000).hex()))
            assert held(mesh) < 250_000
        assert answer == "6"


async def test_a_turn_too_big_for_one_row_and_a_conversation_past_its_limit(monkeypatch):
    monkeypatch.setattr(conversation, "MAX_CONVERSATION_BYTES", 500_000)
    said = [Said(chat="a", text=random.Random(n).randbytes(150_000).hex()) for n in range(3)]
    async with Mesh(counting(), always_crash=True) as mesh:
        assert [await mesh.call(chat, each) for each in said[:2]] == ["1", "3"]
        assert len(rows(mesh, "conversation/")) > 2
        with pytest.raises(CallFailed, match="the limit is 500,000: use a new key"):
            await mesh.call(chat, said[2])
