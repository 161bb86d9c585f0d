"""Two light services. `checker.py` works out the same answers by itself.

Calls take every path: in the worker and across Kafka, each after the commit and before it. A stamp
is random, so a step that is rolled back and taken again gives the calls after it other inputs.

CHAOS_FOLDER is where the effect log goes, and CHAOS_AGENT_SECONDS makes the agents slow.
CHAOS_DOCUMENTS has every tenth ticket pass big values around, and fail if one comes back changed.
"""

import asyncio
import os
import random
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, StrictInt

from callmesh import AgentContext, Capability, Retry, Service, Topic, WorkflowContext
from chaos import sabotage

FOLDER = Path(os.environ["CHAOS_FOLDER"])
AGENT_SECONDS = float(os.environ.get("CHAOS_AGENT_SECONDS", 0))
HAS_DOCUMENTS = "CHAOS_DOCUMENTS" in os.environ
# Two attempts fail by plan. Each takeover can cost one more: a retry joins the recovered
# execution of an earlier attempt, and shares its failure.
RETRY = Retry(attempts=10, backoff=0.1)


class Ticket(BaseModel):
    id: str
    turn: StrictInt
    value: StrictInt
    text: str = ""


class Step(BaseModel):
    effect: str
    value: int


class Answer(BaseModel):
    id: str
    turn: int
    square: int
    reviewed: int | None
    history: list[int]
    receipt: str
    stamp: int
    mirrored: int


handle = Capability("handle", Ticket, Answer)
review = Capability("review", Step, int)
square = Capability("square", Step, int)
record = Capability("record", Step, str)
stamp = Capability("stamp", str, int)
mirror = Capability("mirror", int, int)
note = Capability("note", Step, str)
annotate = Capability("annotate", str, str)
count = Capability("count", str, int)

supervisor = Service("supervisor")
agents = Service("agents")


@supervisor.workflow(
    handle,
    input=Topic("{namespace}.tickets"),
    output=Topic("{namespace}.results"),
    key=lambda ticket: ticket.id,
    subject=lambda ticket: ticket.id if ticket.value % 4 else None,
)
async def handle_ticket(ctx: WorkflowContext, ticket: Ticket) -> Answer:
    def step(name: str, value: int) -> Step:
        return Step(effect=f"{ticket.id}/{ticket.turn}/{name}", value=value)

    if HAS_DOCUMENTS:
        await pass_documents(ctx, ticket)
    stamped = await ctx.call(stamp, ticket.id, retry=RETRY)
    squared, receipt, mirrored, _ = await asyncio.gather(
        ctx.call(square, step("square", ticket.value), retry=RETRY),
        ctx.call(record, step("record", ticket.value), retry=RETRY),
        ctx.call(mirror, stamped, retry=RETRY),
        ctx.call(note, step("note", stamped), retry=RETRY),
    )
    reviewed = await ctx.call(review, step("review", squared)) if ticket.value % 3 == 0 else None
    history = ctx.memory["history"] = [*ctx.memory.get("history", []), ticket.value]
    return Answer(
        id=ticket.id,
        turn=ticket.turn,
        square=squared,
        reviewed=reviewed,
        history=history,
        receipt=receipt,
        stamp=stamped,
        mirrored=mirrored,
    )


async def pass_documents(ctx: WorkflowContext, ticket: Ticket) -> None:
    assert ctx.memory.get("document", ticket.id).startswith(ticket.id)
    if ticket.value % 10 == 0:
        document = f"{ticket.id}, turn {ticket.turn}\n" + "a line of it\n" * 80_000
        annotated, length = await asyncio.gather(
            ctx.call(annotate, document, retry=RETRY), ctx.call(count, document, retry=RETRY)
        )
        assert (annotated, length) == (document + "seen", len(document))
        ctx.memory["document"] = annotated


@supervisor.workflow(review)
async def review_step(ctx: WorkflowContext, step: Step) -> int:
    await asyncio.sleep(0.5)
    return await ctx.call(square, step, retry=RETRY) + 1


def open_effect_log() -> Iterator[int]:
    # One append is one whole line, whichever worker makes it and however that worker ends.
    descriptor = os.open(FOLDER / "effects.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    yield descriptor
    os.close(descriptor)


agents_log, supervisor_log = agents.lifespan(open_effect_log), supervisor.lifespan(open_effect_log)


async def take_effect(ctx: AgentContext, step: Step, log=agents_log, seconds=AGENT_SECONDS) -> None:
    os.write(ctx.resource(log), f"{step.effect} {ctx.call_id} {step.value}\n".encode())
    # Some take long enough to be running when a fault comes.
    await asyncio.sleep(seconds or (0.3 if step.value % 7 == 0 else 0))


@supervisor.agent(stamp, read_only=True)
async def make_stamp(ctx: AgentContext, ticket_id: str) -> int:
    return random.getrandbits(40)


@supervisor.agent(note)
async def note_stamp(ctx: AgentContext, step: Step) -> str:
    await take_effect(ctx, step, supervisor_log, 0)
    return ctx.call_id


@agents.agent(mirror, read_only=True)
async def mirror_stamp(ctx: AgentContext, value: int) -> int:
    return value


@agents.agent(square)
async def square_value(ctx: AgentContext, step: Step) -> int:
    await take_effect(ctx, step)
    if step.value % 20 == 1 and ctx.attempt < 3:
        raise RuntimeError("a planned failure")
    return step.value**2


@agents.agent(record)
async def record_value(ctx: AgentContext, step: Step) -> str:
    await take_effect(ctx, step)
    return ctx.call_id


@agents.agent(annotate)
async def annotate_document(ctx: AgentContext, document: str) -> str:
    await asyncio.sleep(0.3)
    return document + "seen"


@agents.agent(count, read_only=True)
async def count_document(ctx: AgentContext, document: str) -> int:
    return len(document)


if control := os.environ.get("CHAOS_BREAK"):
    sabotage.install(control, FOLDER)
