"""One run takes 200,000 signals in order, continuing as new. A second does so through two kills.

The run makes a call for every tenth signal, and the sender does not wait for it. So the run falls
behind, and its mailbox is used too.
"""

import asyncio
import os
import signal
import tempfile
import time
from pathlib import Path

import click
import psutil
import uvloop
from pydantic import BaseModel

from benchmarks.environment import use_defaults
from benchmarks.side_by_side.on_callmesh import client_of, worker_of
from callmesh import AgentContext, Capability, Service, TerminalError, WorkflowContext
from callmesh.cli.output import say
from callmesh.launch import Launcher
from callmesh.local.broker import LocalBroker
from callmesh.settings import Settings

_AT_ONCE = 500
_MOST_GROWTH = 0.1


class Progress(BaseModel):
    last: int
    taken: int = 0
    continued: int = 0


count = Capability("count", Progress, Progress)
note = Capability("note", int, int)
service = Service("counter")


@service.agent(note, read_only=True)
async def take_note(ctx: AgentContext, number: int) -> int:
    return number


@service.workflow(count)
async def count_signals(ctx: WorkflowContext, progress: Progress) -> Progress:
    ctx.on_query("taken", lambda: progress.taken)
    while progress.taken < progress.last:
        if ctx.should_continue_as_new:
            ctx.continue_as_new(progress.model_copy(update={"continued": progress.continued + 1}))
        if (number := await ctx.receive("next", int)) != progress.taken:
            raise TerminalError(f"signal {number} came in the place of {progress.taken}")
        if number % 10 == 0:
            await ctx.call(note, number)
        progress.taken += 1
    return progress


async def measure(launcher: Launcher, signals: int, *, kills: bool) -> list[float]:
    """The worker's resident megabytes after each tenth of the signals."""
    sizes: list[float] = []
    async with client_of(launcher) as client:
        run, began = await client.start(count, Progress(last=signals + 1)), time.monotonic()

        async def send() -> None:
            for first in range(0, signals, _AT_ONCE):
                numbers = range(first, min(first + _AT_ONCE, signals))
                await asyncio.gather(*(run.signal("next", number) for number in numbers))

        sending = asyncio.create_task(send())
        for tenth in range(1, 11):
            while await run.query("taken", int, timeout=300) < signals * tenth // 10:  # noqa: ASYNC110
                await asyncio.sleep(0.2)
            worker = worker_of(launcher, service.name)
            sizes.append(worker.memory_info().rss / 1e6)
            if kills and tenth in (3, 7):
                await _kill_and_replace(launcher, worker)
        await sending
        await run.signal("next", signals)
        ended, seconds = await run.result(), time.monotonic() - began
    click.echo(
        f"{signals:,} signals in order in {seconds:.0f} s, {'with two' if kills else 'without'} "
        f"kills. The run continued as new {ended.continued:,} times."
    )
    return sizes


async def _kill_and_replace(launcher: Launcher, worker: psutil.Process) -> None:
    os.kill(worker.pid, signal.SIGKILL)
    await asyncio.to_thread(worker.wait)
    await asyncio.sleep(0.2)  # until its guardian has ended too
    launcher.check()  # which starts it again


@click.command(help=__doc__)
@click.option("--signals", default=200_000, show_default=True, type=click.IntRange(10))
def main(signals: int) -> None:
    use_defaults()
    with LocalBroker() as broker, tempfile.TemporaryDirectory() as folder:
        settings = Settings(brokers=broker.address, state_dir=folder)
        with Launcher(settings, say, Path(folder)) as launcher:
            launcher.start_workers({service.name: "benchmarks.sharing.signals:service"}, {})
            sizes = uvloop.run(measure(launcher, signals, kills=False))
            click.echo(
                f"  The worker's MB after each tenth: {', '.join(f'{n:.0f}' for n in sizes)}"
            )
            uvloop.run(measure(launcher, signals, kills=True))
    if max(sizes[5:]) > max(sizes[:5]) * (1 + _MOST_GROWTH):
        raise SystemExit(f"MISSED: memory grew by over {_MOST_GROWTH:.0%} in the second half")


if __name__ == "__main__":
    main()
