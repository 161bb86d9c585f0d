"""triage-5: classify, then search and account together, draft, judge. 1 kB in, 300 bytes a step."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable

STEPS = "classify", "search", "account", "draft", "judge"
STEPS_IN_A_ROW = 4

Call = Callable[[str, list[str], float], Awaitable[str]]


def answer(name: str, inputs: list[str]) -> str:
    return hashlib.shake_128("".join([name, *inputs]).encode()).hexdigest(150)


async def step(name: str, inputs: list[str], seconds: float) -> str:
    if seconds:
        await asyncio.sleep(seconds)
    return answer(name, inputs)


async def flow(call: Call, ticket: str, seconds: float) -> str:
    label = await call("classify", [ticket], seconds)
    found = await asyncio.gather(
        call("search", [label], seconds), call("account", [label], seconds)
    )
    draft = await call("draft", [ticket, *found], seconds)
    return await call("judge", [draft], seconds)


def expected(ticket: str) -> str:
    label = answer("classify", [ticket])
    found = answer("search", [label]), answer("account", [label])
    return answer("judge", [answer("draft", [ticket, *found])])
