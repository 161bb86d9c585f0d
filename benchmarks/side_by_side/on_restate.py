"""triage-5 on Restate: as `calls` to another service, or as `steps` of one handler.

Granian serves the handlers, in one process.
"""

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp
import restate

from benchmarks.side_by_side import measuring, workload

# They are free, because the server has a network of its own: see `servers.py`.
_INGRESS_PORT, _HANDLERS_PORT, _ADMIN_PORT = 8080, 9080, 9070
_START_SECONDS = 60

agents, triage = restate.Service("agents"), restate.Service("triage")
Start = Callable[[str, list[str]], Awaitable[str]]


@agents.handler()
async def step(ctx: restate.Context, work: dict) -> str:
    return await workload.step(**work)


@triage.handler()
async def calls(ctx: restate.Context, work: dict) -> str:
    def start(name: str, inputs: list[str]) -> Awaitable[str]:
        return ctx.service_call(step, {"name": name, "inputs": inputs, "seconds": work["seconds"]})

    return await _flow(start, work["ticket"])


@triage.handler()
async def steps(ctx: restate.Context, work: dict) -> str:
    def start(name: str, inputs: list[str]) -> Awaitable[str]:
        options = restate.RunOptions()
        return ctx.run_typed(name, workload.step, options, name, inputs, work["seconds"])

    return await _flow(start, work["ticket"])


async def _flow(start: Start, ticket: str) -> str:
    """As `workload.flow`, but Restate can replay only its own `gather`."""
    label = await start("classify", [ticket])
    both = await restate.gather(start("search", [label]), start("account", [label]))
    found = [await each for each in both]
    return await start("judge", [await start("draft", [ticket, *found])])


app = restate.app([agents, triage])


@asynccontextmanager
async def runtime(mode: str, host: str) -> AsyncIterator[measuring.Submit]:
    serve = ["--interface=asgi", "--http=2", "--no-log", "--backpressure=4096"]
    serve += [f"--host={host}", f"--port={_HANDLERS_PORT}", f"{__package__}.on_restate:app"]
    with _started([sys.executable, "-m", "granian", *serve]):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:

            async def submit(ticket_id: str, ticket: str, seconds: float) -> str:
                url = f"http://{host}:{_INGRESS_PORT}/triage/{mode}"
                work = {"ticket": ticket, "seconds": seconds}
                once = {"idempotency-key": ticket_id}
                async with http.post(url, json=work, headers=once) as answer:
                    answer.raise_for_status()
                    return await answer.json()

            async def deploy() -> None:
                url = f"http://{host}:{_ADMIN_PORT}/deployments"
                where = {"uri": f"http://{host}:{_HANDLERS_PORT}"}
                async with http.post(url, json=where) as answer:
                    answer.raise_for_status()

            await _until_accepted(deploy)
            await _until_accepted(lambda: submit("first", "a ticket", 0))
            yield submit


@contextmanager
def _started(command: list[str]) -> Iterator[None]:
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            yield
        finally:
            process.terminate()


async def _until_accepted(request: Callable[[], Awaitable[object]]) -> None:
    async with asyncio.timeout(_START_SECONDS):
        while True:
            with suppress(aiohttp.ClientError):
                await request()
                return
            await asyncio.sleep(0.2)


if __name__ == "__main__":
    measuring.main(runtime)
