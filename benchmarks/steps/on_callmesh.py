"""The agent on one worker, with default settings, and a client in another process."""

import tempfile
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks.side_by_side.measuring import Submit
from benchmarks.side_by_side.on_callmesh import client_of
from benchmarks.steps import measuring, workload
from callmesh import AgentContext, Capability, Service
from callmesh.adapters import langgraph
from callmesh.cli.output import say
from callmesh.launch import Launcher
from callmesh.settings import Settings

service = Service("steps")
plain = Capability("plain", str, str)
graph = langgraph.serve(
    service,
    "graph",
    workload.graph().compile(),
    prompt=lambda ticket: {"ticket": ticket},
    answer=workload.answer_in,
)


@service.agent(plain, concurrency=256)
async def take_steps(ctx: AgentContext, ticket: str) -> str:
    return await workload.agent(lambda: ctx.step("work", workload.work), ticket)


@asynccontextmanager
async def runtime(mode: str, brokers: str) -> AsyncIterator[Submit]:
    capability = {"plain": plain, "graph": graph}[mode]
    with tempfile.TemporaryDirectory() as folder:
        namespace = f"bench-{uuid.uuid4().hex[:8]}"
        settings = Settings(brokers=brokers, namespace=namespace, state_dir=folder)
        with Launcher(settings, say, Path(folder)) as launcher:
            launcher.start_workers({service.name: "benchmarks.steps.on_callmesh:service"}, {})
            async with client_of(launcher) as client:
                yield lambda call_id, ticket, _: client.call(capability, ticket, id=call_id)


if __name__ == "__main__":
    measuring.main(runtime)
