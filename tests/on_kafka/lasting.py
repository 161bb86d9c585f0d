"""Services with schedules, tenants, and runs that last."""

import asyncio
import json
import os
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SecretStr

from callmesh import Capability, Service

FOLDER = Path(os.environ.get("TEST_FOLDER", "."))


class Login(BaseModel):
    user: str
    password: SecretStr


class Tally(BaseModel):
    name: str
    seen: list[int] = []


note = Capability("note", str, str)
sign_in = Capability("sign_in", Login, str)
tally = Capability("tally", Tally, list[int])
keyed_tally = Capability("keyed_tally", Tally, list[int])
keeper = Capability("keeper", Login, Any)
spin = Capability("spin", int, Any)
in_turn = Capability("in_turn", str, str)
far = Capability("far", str, str)

clock, other = Service("clock"), Service("other")


async def write_down(ctx, text):
    with (FOLDER / "effects").open("a") as file:
        file.write(json.dumps({"text": text, "call": ctx.call_id, "at": time.time()}) + "\n")
    return text


async def collect(ctx, state):
    """Adds numbers up until it gets 0, and continues as new after every two."""
    ctx.on_query("seen", lambda: state.seen)
    ctx.on_query("name", lambda: state.name)
    for _ in range(2):
        signal = await ctx.receive("add", int, with_reply=True)
        if signal.value < 0:
            signal.refuse("it is negative")
        elif signal.value == 0:
            signal.reply("done")
            return state.seen
        else:
            state.seen.append(signal.value)
            await ctx.call(note, f"added {signal.value}")
            signal.reply(sum(state.seen))
    return ctx.continue_as_new(state)


async def keep_a_secret(ctx, login):
    ctx.on_query("login", lambda: login)
    ctx.on_query("careless", lambda: f"it is {login.password.get_secret_value()}")
    while True:
        (await ctx.receive("tell", with_reply=True)).reply(login)


async def go_round(ctx, rounds):
    if not rounds:
        return await ctx.receive("stop")
    await asyncio.gather(*(ctx.call(sign_in, Login(user="u", password="p")) for _ in range(10)))
    return ctx.continue_as_new(rounds - 1)


async def greet(ctx, login):
    return login.user


async def wait_at_gate(ctx, tenant):
    while not (FOLDER / "turns").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return tenant


def serve_on(service):
    service.agent(note)(write_down)
    service.agent(sign_in)(greet)
    service.agent(in_turn, fair_by=lambda tenant: tenant, tenant_concurrency=1)(wait_at_gate)
    service.workflow(tally)(collect)
    service.workflow(keyed_tally, key=lambda state: state.name)(collect)
    service.workflow(keeper)(keep_a_secret)
    service.workflow(spin)(go_round)
    service.schedule("yearly", note, "a new year", cron="0 0 1 1 *")


serve_on(clock)
other.agent(far)(write_down)
other.schedule("yearly", far, "a new year", cron="0 0 1 1 *")
