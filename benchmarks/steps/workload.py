"""An agent that takes 20 steps, one after another. Each does no work, and gives 1 kB."""

import operator
import os
from collections.abc import Awaitable, Callable
from typing import Annotated, TypedDict

from langgraph.graph import END, START, StateGraph

from benchmarks.side_by_side.workload import expected

STEPS = 20


async def work() -> str:
    return os.urandom(512).hex()


async def agent(step: Callable[[], Awaitable[str]], ticket: str) -> str:
    return _answer(ticket, [await step() for _ in range(STEPS)])


def _answer(ticket: str, results: list[str]) -> str:
    return expected(ticket) if len(set(results)) == STEPS else "steps are missing"


class State(TypedDict):
    ticket: str
    results: Annotated[list[str], operator.add]  # it grows, as a list of messages does


def graph() -> StateGraph:
    async def node(state: State) -> dict:
        return {"results": [await work()]}

    async def route(state: State) -> str:
        return "node" if len(state["results"]) < STEPS else END

    builder = StateGraph(State).add_node(node).add_edge(START, "node")
    return builder.add_conditional_edges("node", route, ["node", END])


def answer_in(state: State) -> str:
    return _answer(state["ticket"], state["results"])
