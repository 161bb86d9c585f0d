"""Services for the tests on real Kafka. A ticket's steps say what they do."""

import asyncio
import json
import logging
import os
import time
from pathlib import Path

from pydantic import BaseModel, SecretStr

from callmesh import CallFailed, Capability, Retry, Service, TerminalError, Topic

FOLDER = Path(os.environ.get("TEST_FOLDER", "."))
logger = logging.getLogger(__name__)


class Ticket(BaseModel):
    id: str
    steps: list[str]


act = Capability("act", str, str, description="Does what its input says")
handle = Capability("handle", Ticket, list[str])
guarded = Capability("guarded", str, str)
nested = Capability("nested", str, str)

agents = Service("agents")
supervisor = Service("supervisor")


@agents.agent(act, rate=os.environ.get("TEST_RATE"))
async def do(ctx, text):
    with (FOLDER / "effects").open("a") as log:
        effect = {"text": text[:100], "call_id": ctx.call_id, "pid": os.getpid(), "at": time.time()}
        log.write(json.dumps(effect) + "\n")
    verb, _, rest = text.partition(" ")
    gate = FOLDER / rest[:100].replace("/", "").partition(" ")[0]
    ctx.progress(f"doing {verb[:20]}")
    if verb == "wait":
        while not gate.exists():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    elif verb in ("fail", "hold") and not gate.exists():
        raise TerminalError(f"{rest} is broken " + "!" * len(text))
    elif verb == "die":
        os._exit(9)
    elif verb == "nap":
        await asyncio.sleep(0.5)
    _report(ctx, verb, rest)
    return "x" * 2_000_000 if verb == "huge" else text[:100].upper()


def _report(ctx, verb, rest):
    if verb == "log":
        logger.info(rest)
    elif verb == "spend":
        ctx.spend(tokens=12, usd=0.5)
    elif verb == "leak":
        password = os.environ["CALLMESH_KAFKA_SASL_PASSWORD"]
        logger.warning("logging in with %s", password)
        ctx.progress(f"trying {password}")
        raise TerminalError(f"cannot log in with {password}")


agents.agent(guarded, approval="finance")(do)


@supervisor.workflow(
    handle,
    input=Topic("{namespace}.tickets", start=os.environ.get("TEST_START", "earliest")),
    output=Topic("{namespace}.results"),
    key=lambda ticket: ticket.id,
)
async def handle_ticket(ctx, ticket):
    return [await _step(ctx, step + os.environ.get("TEST_SUFFIX", "")) for step in ticket.steps]


@supervisor.workflow(nested)
async def nest(ctx, step):
    return await _step(ctx, step)


async def _step(ctx, step):
    verb, _, rest = step.partition(" ")
    if verb == "log":
        logger.info(rest)
    if verb == "nest":
        return await ctx.call(nested, rest)
    if verb == "receive":
        return await ctx.receive(rest, str)
    if verb == "ask":
        return await ctx.ask(rest, str, queue="desk", context={"note": "\x1b[31mred"})
    if verb == "approve":
        return " ".join(await asyncio.gather(*(_if_approved(ctx, text) for text in rest.split())))
    return await _call_step(ctx, step)


async def _if_approved(ctx, text):
    try:
        return await ctx.call(guarded, text)
    except CallFailed as failure:
        return f"{text}:{failure.kind}"


async def _call_step(ctx, step):
    verb, _, rest = step.partition(" ")
    if verb == "sleep":
        return await asyncio.sleep(float(rest), "SLEPT")
    if verb == "within":
        seconds, _, step = rest.partition(" ")
        return await ctx.call(act, step, timeout=float(seconds))
    if verb == "either":
        return await ctx.call(act, rest, fallback=[spare])
    while verb == "spin":
        pass
    if verb == "exit":
        os._exit(9)
    return await ctx.call(act, step, retry=Retry(on_exhausted="hold" if verb == "hold" else "fail"))


spare = Capability("spare", str, str)
supervisor.agent(spare)(lambda ctx, text: "SPARE")

vault = Service("vault")


@vault.workflow(Capability("issue", str, SecretStr), input=Topic("{namespace}.users"))
async def issue(ctx, user):
    return SecretStr(f"{user}'s password")
