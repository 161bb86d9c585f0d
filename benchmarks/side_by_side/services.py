"""triage-5 as six callmesh services or as one, and a workflow that only waits."""

import asyncio
from collections.abc import Sequence
from functools import partial

from pydantic import BaseModel

from benchmarks.side_by_side import workload
from callmesh import AgentContext, Capability, Service, WorkflowContext


class Work(BaseModel):
    inputs: list[str]
    seconds: float


STEPS = {name: Capability(name, Work, str) for name in workload.STEPS}
triage = Capability("triage", Work, str)
wait = Capability("wait", str, str)


async def triage_ticket(ctx: WorkflowContext, ticket: Work) -> str:
    async def call(name: str, inputs: list[str], seconds: float) -> str:
        return await ctx.call(STEPS[name], Work(inputs=inputs, seconds=seconds))

    return await workload.flow(call, ticket.inputs[0], ticket.seconds)


async def triage_with_no_calls(ctx: WorkflowContext, ticket: Work) -> str:
    """The floor: what a run costs before it has made a call."""
    if ticket.seconds:
        await asyncio.sleep(workload.STEPS_IN_A_ROW * ticket.seconds)
    return workload.expected(ticket.inputs[0])


async def wait_for_a_signal(ctx: WorkflowContext, ticket: str) -> str:
    async with asyncio.timeout(86_400):
        return workload.answer(await ctx.receive("go", str), [ticket])


async def _step(name: str, ctx: AgentContext, work: Work) -> str:
    return await workload.step(name, work.inputs, work.seconds)


def _service(name: str, steps: Sequence[str], *, read_only: bool) -> Service:
    service = Service(name)
    if name == "supervisor":
        service.workflow(triage)(triage_ticket)
        service.workflow(wait)(wait_for_a_signal)
    for step in steps:  # with as many slots as Temporal's workers have
        service.agent(STEPS[step], concurrency=2000, read_only=read_only)(partial(_step, step))
    return service


def _mesh(layout: str, *, read_only: bool) -> list[Service]:
    if layout == "one":
        return [_service("supervisor", workload.STEPS, read_only=read_only)]
    agents = [_service(step, [step], read_only=read_only) for step in workload.STEPS]
    return [_service("supervisor", [], read_only=read_only), *agents]


MESHES = {
    f"{layout}_{kind}": _mesh(layout, read_only=kind == "read_only")
    for layout in ("six", "one")
    for kind in ("default", "read_only")
}
MESHES["six_with_subject"] = [Service("supervisor"), *MESHES["six_default"][1:]]
MESHES["six_with_subject"][0].workflow(triage, subject=lambda work: work.inputs[0][:3])(
    triage_ticket
)
MESHES["no_calls"] = [Service("supervisor")]
MESHES["no_calls"][0].workflow(triage)(triage_with_no_calls)
# A worker finds its service as an attribute of this module.
globals().update({f"{mode}_{each.name}": each for mode in MESHES for each in MESHES[mode]})
