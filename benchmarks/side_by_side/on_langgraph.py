"""triage-5 on LangGraph, with its Postgres or its SQLite checkpointer."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypedDict

from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.side_by_side import measuring, workload

NEEDS = {
    "classify": ["ticket"],
    "search": ["classify"],
    "account": ["classify"],
    "draft": ["ticket", "search", "account"],
    "judge": ["draft"],
}
State = TypedDict("State", dict.fromkeys(("ticket", *NEEDS), str) | {"seconds": float}, total=False)


def node(name: str) -> Callable:
    async def run(state: dict) -> dict:
        inputs = [state[key] for key in NEEDS[name]]
        return {name: await workload.step(name, inputs, state["seconds"])}

    return run


def build() -> StateGraph:
    graph = StateGraph(State)
    for name, needs in NEEDS.items():
        graph.add_node(name, node(name), input_schema=State)
        before = [each for each in needs if each != "ticket"] or [START]
        graph.add_edge(before if len(before) > 1 else before[0], name)
    return graph


@asynccontextmanager
async def postgres_savers(database: str) -> AsyncIterator[list[AsyncPostgresSaver]]:
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with AsyncConnectionPool(database, min_size=4, kwargs=options, open=False) as pool:
        # A saver locks around every query, so it takes several for commits to overlap.
        savers = [AsyncPostgresSaver(pool) for _ in range(4)]
        await savers[0].setup()
        yield savers


@asynccontextmanager
async def runtime(mode: str, database: str) -> AsyncIterator[measuring.Submit]:
    async with AsyncExitStack() as stack:
        if mode == "postgres":
            savers = await stack.enter_async_context(postgres_savers(database))
        else:  # its defaults: WAL, and synchronous=FULL
            savers = [await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(database))]
        graphs = [build().compile(checkpointer=saver) for saver in savers]

        async def submit(ticket_id: str, ticket: str, seconds: float) -> str:
            graph = graphs[hash(ticket_id) % len(graphs)]
            state = {"ticket": ticket, "seconds": seconds}
            config = {"configurable": {"thread_id": ticket_id}}
            return (await graph.ainvoke(state, config, durability="sync"))["judge"]

        yield submit


if __name__ == "__main__":
    os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
    measuring.main(runtime)
