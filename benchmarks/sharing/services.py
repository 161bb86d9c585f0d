"""An agent and a workflow that do next to nothing, with and without `fair_by`."""

import time
from operator import attrgetter
from typing import Any

from pydantic import BaseModel

from callmesh import AgentContext, Capability, Service, Topic, WorkflowContext


class Job(BaseModel):
    tenant: str
    number: int
    text: str


# Each gives the time at which it began.
work = Capability("work", Job, float)
step = Capability("step", Job, float)
JOBS, RESULTS = Topic("{namespace}.jobs"), Topic("{namespace}.results")


async def _act(ctx: AgentContext, job: Job) -> float:
    return time.time()


async def _run(ctx: WorkflowContext, job: Job) -> float:
    began = ctx.now().timestamp()
    await ctx.call(step, job)
    return began


def _id_of(job: Job) -> str:
    return f"{job.tenant}-{job.number}"


def _agent(**options: Any) -> Service:
    service = Service("desk")
    service.agent(work, **options)(_act)
    return service


def _workflow(**options: Any) -> Service:
    service = Service("desk")
    service.workflow(work, input=JOBS, output=RESULTS, id=_id_of, **options)(_run)
    service.agent(step)(_act)
    return service


plain_agent, fair_agent = _agent(), _agent(fair_by=attrgetter("tenant"))
plain_workflow, fair_workflow = _workflow(), _workflow(fair_by=attrgetter("tenant"))
