"""The agent on DBOS, and on LangGraph's Postgres saver, each set up as for triage-5."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID

from benchmarks.side_by_side import on_dbos, on_langgraph
from benchmarks.side_by_side.measuring import Submit
from benchmarks.steps import measuring, workload

step = DBOS.step()(workload.work)


@DBOS.workflow()
async def agent(ticket: str) -> str:
    return await workload.agent(step, ticket)


async def submit_to_dbos(call_id: str, ticket: str, _: float) -> str:
    with SetWorkflowID(call_id):
        return await agent(ticket)


@asynccontextmanager
async def runtime(mode: str, database: str) -> AsyncIterator[Submit]:
    if mode == "dbos":
        async with on_dbos.runtime(mode, database):
            yield submit_to_dbos
        return
    async with on_langgraph.postgres_savers(database) as savers:
        graphs = [workload.graph().compile(checkpointer=saver) for saver in savers]

        async def submit(call_id: str, ticket: str, _: float) -> str:
            graph, config = (
                graphs[hash(call_id) % len(graphs)],
                {"configurable": {"thread_id": call_id}},
            )
            return workload.answer_in(
                await graph.ainvoke({"ticket": ticket}, config, durability="sync")
            )

        yield submit


if __name__ == "__main__":
    measuring.main(runtime)
