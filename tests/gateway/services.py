"""One service with something for each page of the console. Gates are files in the test's folder."""

import asyncio
import os
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SecretStr

from callmesh import Capability, Retry, Service, TerminalError, Topic, Unavailable
from callmesh.patterns import Task, run_plan
from callmesh_triage import capabilities as the
from callmesh_triage.supervisor.review import review_escalation

FOLDER = Path(os.environ.get("TEST_FOLDER", "."))

write = Capability("write", str, str, description="Streams its input back")
middle = Capability("middle", str, str)
answer = Capability("answer", the.Ticket, dict[str, Any], description="Answers a ticket")
add = Capability("add", list[int], int, description="Adds numbers")
planned = Capability("planned", str, Any)


class Transfer(BaseModel):
    amount: Decimal
    pin: SecretStr


transfer = Capability("transfer", Transfer, Transfer)

service = Service("desk")
service.workflow(the.review)(review_escalation)


@service.workflow(answer, input=Topic("{namespace}.tickets"), key=lambda ticket: ticket.id)
async def answer_ticket(ctx, ticket):
    verb = (ticket.body or "").partition(" ")[0]
    if verb == "ask":
        return {"reply": str(await ctx.ask("How many?", int, queue="numbers"))}
    if verb == "receive":
        return {"reply": await ctx.receive("go", str)}
    reply = await ctx.call(middle, ticket.text)
    if verb == "escalate":
        resolution = the.Resolution(
            ticket_id=ticket.id,
            category="cards",
            confidence=0.4,
            priority="high",
            decision="escalated",
            reply=reply,
            sources=[],
            rounds=1,
            reason=reply,
        )
        passage = the.Passage(heading="", text=ticket.text, score=1)
        hit = the.Hit(name="cards", title=ticket.text, score=1, passages=[passage])
        likely = [the.Candidate(category=name, probability=0.4) for name in ("cards", "fees")]
        escalation = the.Escalation(
            ticket=ticket,
            resolution=resolution,
            evidence=[hit],
            run_id=ctx.run_id,
            candidates=likely,
        )
        ctx.start(the.review, escalation, detach=True)
        return {"reply": reply, "decision": "escalated"}
    return {"reply": reply}


@service.workflow(middle)
async def pass_on(ctx, text):
    hold = "hold" if text.startswith("hold") else "fail"
    return await ctx.call(write, text, retry=Retry(backoff=0.1, on_exhausted=hold))


@service.workflow(planned)
async def run_two_tasks(ctx, text):
    return await run_plan(
        ctx, [Task("first", write, "a"), Task("second", write, text, after=["first"])]
    )


@service.agent(write)
async def write_words(ctx, text):
    """Until gate X opens, `wait X` stops between two tokens, and `hold X` and `fail X` fail."""
    verb, _, rest = text.partition(" ")
    gate = FOLDER / "".join(filter(str.isalnum, rest))[:50]
    ctx.spend(tokens=5, usd=0.01)
    ctx.thinking("Hmm.")
    if verb == "flaky" and ctx.attempt == 1:
        ctx.token("A false start")
        raise OSError("once more")
    if verb in ("hold", "fail") and not gate.exists():
        raise TerminalError(f"{rest} is broken")
    if verb == "down" and not gate.exists():
        raise Unavailable(retry_after=0.1)
    ctx.token("You said: ")
    while verb == "wait" and not gate.exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    ctx.token(text)
    return f"You said: {text}"


@service.agent(add)
async def add_numbers(ctx, numbers):
    ctx.progress("adding")
    return sum(numbers)


@service.agent(transfer)
async def check_pin(ctx, order):
    if not order.amount:
        raise ValueError(f"nothing to pay with {order.pin.get_secret_value()}")
    return order


@service.agent(the.update_ticket)
async def post_reply(ctx, update):
    (FOLDER / f"posted-{update.ticket.id}").write_text(update.resolution.reply)
    return the.Receipt(written="reply")
