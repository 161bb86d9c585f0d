"""From saving a file to the new code's first answer: `python -m benchmarks.dev_loop`."""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click

from benchmarks.environment import use_defaults
from callmesh import Capability, Client
from callmesh.local.processes import LOOPBACK, Child, free_port

TARGET_SECONDS = 3.0
SOURCE = """
{imports}
from callmesh import AgentContext, Capability, Service, WorkflowContext

edition, ask = Capability("edition", str, int), Capability("ask", str, int)
service = Service("edited")

@service.agent(edition)
async def tell(ctx: AgentContext, text: str) -> int:
    return {number}

@service.workflow(ask)
async def relay(ctx: WorkflowContext, text: str) -> int:
    return await ctx.call(edition, text)
"""
ask = Capability("ask", str, int)


@click.command(help=__doc__)
@click.option("--edits", default=20, show_default=True)
@click.option("--pause", default=3.0, show_default=True, help="Seconds from an answer to an edit.")
@click.option("--imports", multiple=True, metavar="MODULE", help="The service imports it too.")
@click.option("--busy", default=0, help="Processes that spin on a core meanwhile.")
def main(edits: int, pause: float, imports: tuple[str, ...], busy: int) -> None:
    use_defaults()
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        lines = "\n".join(f"import {name}" for name in imports)
        sources = [SOURCE.format(imports=lines, number=number) for number in range(edits + 1)]
        (folder / "edited.py").write_text(sources[0])
        command = [sys.executable, "-m", "callmesh", "dev", "edited:service", f"--port={port}"]
        command.append(f"--console-port={free_port()}")
        dev = Child(command, name="dev", env=os.environ, log=folder / "dev.log", cwd=folder)
        stack.callback(dev.stop, 60)
        while "Ready." not in dev.log_tail():
            if dev.wait(0.2) is not None or "Save a fix" in dev.log_tail():
                sys.exit(dev.log_tail())
        for _ in range(busy):
            stack.enter_context(Child([sys.executable, "-c", "while True: pass"], name="busy"))
        times = asyncio.run(measure(f"{LOOPBACK}:{port}", folder / "edited.py", sources[1:], pause))
    median, worst = statistics.median(times), max(times)
    print(f"median {median:.2f} s, from {min(times):.2f} to {worst:.2f}, in {edits} edits")
    sys.exit(worst >= TARGET_SECONDS and f"that is not under {TARGET_SECONDS} s")


async def measure(brokers: str, file: Path, sources: list[str], pause: float) -> list[float]:
    times = []
    async with Client(brokers=brokers) as client:
        await client.call(ask, "")
        for number, source in enumerate(sources, 1):
            await asyncio.sleep(pause)
            began = time.perf_counter()
            file.write_text(source)  # noqa: ASYNC240
            while await client.call(ask, "", timeout=60) != number:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            times.append(time.perf_counter() - began)
    return times


if __name__ == "__main__":
    main()
