"""A steady load with a short duplicate window. Memory and the table must level off."""

import asyncio
import itertools
import threading
import time
from contextlib import closing
from statistics import mean
from typing import NamedTuple

import click
import uvloop

from benchmarks.environment import use_defaults
from benchmarks.side_by_side import workload
from benchmarks.side_by_side.measuring import Case, drive
from benchmarks.side_by_side.on_callmesh import client_of, submitting_by, worker_of, workers
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.replica import Replica
from callmesh.launch import Launcher
from callmesh.local.broker import LocalBroker

WINDOW_SECONDS = 60
SAMPLES = 15
RATE = 100  # the stores' caches fill in about 50,000 tickets, which must come in the first third
# From the middle third's mean to the last third's.
MAX_GROWTH = 1.25
MAX_BYTES_PER_TICKET = 1000  # a ratio of whole processes would hide a leak of every ended run


class Sample(NamedTuple):
    supervisor_mib: float
    agents_mib: float
    rows: float


def take_sample(launcher: Launcher, cluster: Cluster) -> Sample:
    with closing(Replica(cluster, "supervisor")) as replica:
        replica.read_history()
        parts = replica.table.partitions.values()
        rows = sum(part.state.count("rows") + part.history.count("rows") for part in parts)
    supervisor, *agents = (own_mib(launcher, name) for name in ("supervisor", *workload.STEPS))
    return Sample(supervisor, sum(agents), rows)


def own_mib(launcher: Launcher, service: str) -> float:
    """Without libraries' pages, which the kernel can drop, and so hide a leak."""
    memory = worker_of(launcher, service).memory_info()
    return (memory.rss - memory.shared) / 2**20


async def load(launcher: Launcher, rate: int, stop: threading.Event) -> int:
    async with client_of(launcher) as client:
        began = time.monotonic()
        for second in itertools.count(1):
            await drive(submitting_by(client), Case(rate, tickets=rate))
            await asyncio.sleep(began + second - time.monotonic())
            if stop.is_set():
                break
    return second * rate


async def watch(launcher: Launcher, minutes: float, rate: int) -> tuple[list[Sample], int]:
    cluster, samples, stop, began = launcher.connect(), [], threading.Event(), time.monotonic()
    loading = asyncio.create_task(load(launcher, rate, stop))
    click.echo("minute " + " ".join(Sample._fields))
    for number in range(1, SAMPLES + 1):
        minute = minutes * number / SAMPLES
        await asyncio.sleep(began + 60 * minute - time.monotonic())
        samples.append(await asyncio.to_thread(take_sample, launcher, cluster))
        cells = (f"{v:{len(n)},.1f}" for n, v in samples[-1]._asdict().items())
        click.echo(f"{minute:6.0f} {' '.join(cells)}")
    stop.set()
    tickets = await loading
    click.echo(f"{tickets:,} tickets, all right")
    return samples, tickets


def judge(samples: list[Sample], tickets_per_third: float) -> None:
    third = len(samples) // 3
    middle, last = (
        Sample(*map(mean, zip(*part, strict=True)))
        for part in (samples[third:-third], samples[-third:])
    )
    growth = {name: new / old for name, old, new in zip(Sample._fields, middle, last, strict=True)}
    kept_mib = last.supervisor_mib + last.agents_mib - middle.supervisor_mib - middle.agents_mib
    kept = kept_mib * 2**20 / tickets_per_third
    click.echo("Growth: " + ", ".join(f"{name} {times:.2f}" for name, times in growth.items()))
    click.echo(f"Memory kept: {kept:,.0f} bytes a ticket")
    growing = [name for name, times in growth.items() if times > MAX_GROWTH]
    if growing or kept > MAX_BYTES_PER_TICKET:
        raise SystemExit(f"{growing[0] if growing else 'memory'} has not levelled off")


@click.command(help=__doc__)
@click.option("--minutes", default=30.0, show_default=True, type=click.FloatRange(1))
@click.option("--rate", default=RATE, show_default=True, type=click.IntRange(1), help="A second.")
def main(minutes: float, rate: int) -> None:
    use_defaults()
    with LocalBroker() as broker, workers(broker.address, duplicate_window=WINDOW_SECONDS) as mesh:
        samples, tickets = uvloop.run(watch(mesh, minutes, rate))
    judge(samples, tickets_per_third=tickets / 3)


if __name__ == "__main__":
    main()
