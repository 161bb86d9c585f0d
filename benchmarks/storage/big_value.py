"""A 200 MB document goes through a workflow and two agents, each of which changes all of it.

The workflow's worker and the second agent's are killed while that agent works. Small calls go
through the same workers throughout, and those that a takeover holds up are not counted.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click

from benchmarks.environment import use_defaults
from callmesh import Client
from callmesh.local.broker import LocalBroker
from callmesh.local.processes import Child
from on_kafka.documents import Document, body_of, process
from on_kafka.private_rig import Private
from on_kafka.rig import Rig, until
from on_kafka.s3 import S3

_SERVICES = "office", "first", "second"
_MOST_TIMES_THE_VALUE = 4
_MOST_SECONDS = 1.0


class SmallCalls:
    def __init__(self, client: Client) -> None:
        self.seconds: list[float] = []
        self._client = client
        self._takeovers = 0
        self._is_taking_over = False

    async def make_forever(self) -> None:
        while True:
            began, takeovers, counts = (
                time.perf_counter(),
                self._takeovers,
                not self._is_taking_over,
            )
            answer = await self._client.call(process, Document(name=f"small {began}", body="ab"))
            if answer.body != "BA":
                raise SystemExit("a small call has a wrong result")
            if counts and takeovers == self._takeovers:
                self.seconds.append(time.perf_counter() - began)

    @contextmanager
    def during_takeover(self) -> Iterator[None]:
        self._is_taking_over, self._takeovers = True, self._takeovers + 1
        yield
        self._is_taking_over = False


async def use_every_partition(client: Client) -> None:
    """A new worker's first write to one is slow, whatever else it does."""
    for number in range(20):
        await client.call(process, Document(name=f"warm {number}", body=""))


def peak_bytes(worker: Child) -> int:
    """Linux's own high-water mark, which no sampling could miss."""
    status = Path(f"/proc/{worker.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


async def measure(private: Private, size: int) -> tuple[dict[str, int], list[float]]:
    rig, peaks = private.rig, {}
    workers = dict(zip(_SERVICES, private.start(*_SERVICES, module="documents"), strict=True))
    async with private.client() as client, private.client() as other:
        await use_every_partition(other)
        small, document = SmallCalls(other), Document(name="gated", body=body_of(size))
        calling = asyncio.create_task(small.make_forever())
        handle = await client.start(process, document)
        await asyncio.to_thread(until, (rig.folder / "gated began").exists)
        with small.during_takeover():
            for name in "office", "second":
                peaks[f"{name}, until killed"] = peak_bytes(workers[name])
                workers[name].kill()
            started = await asyncio.to_thread(private.start, "office", "second", module="documents")
            workers["office"], workers["second"] = started
            await use_every_partition(other)
        rig.open_gate("gated")
        output = await handle.result()
        calling.cancel()
    if output.body != document.body.upper()[::-1]:
        raise SystemExit("the document has a wrong result")
    return peaks | {name: peak_bytes(worker) for name, worker in workers.items()}, small.seconds


@click.command(help=__doc__)
@click.option("--megabytes", default=200, show_default=True, type=click.IntRange(1, 256))
def main(megabytes: int) -> None:
    use_defaults()
    size, missed = megabytes * 10**6, False
    with LocalBroker() as broker:
        for on_s3, encrypted in (False, False), (False, True), (True, False), (True, True):
            with (
                tempfile.TemporaryDirectory() as folder,
                S3(Path(folder, "s3")) if on_s3 else nullcontext() as s3,
                Rig(broker.address, Path(folder), shows_logs=False) as rig,
            ):
                private = Private(rig, encrypted=encrypted)
                if s3:
                    os.environ.update(s3.env)
                    rig.env |= s3.env
                peaks, seconds = asyncio.run(measure(private, size))
            where = ("S3" if on_s3 else "a folder") + (", encrypted" if encrypted else "")
            shown = ", ".join(f"{name} {peak / 1e6:.0f}" for name, peak in peaks.items())
            click.echo(f"On {where}. Peak MB: {shown}.")
            click.echo(f"  The slowest of {len(seconds):,} small calls took {max(seconds):.2f} s.")
            missed |= max(peaks.values()) > _MOST_TIMES_THE_VALUE * size
            missed |= max(seconds) >= _MOST_SECONDS
    if missed:
        raise SystemExit("MISSED: four times the value's size, or a second for a small call")


if __name__ == "__main__":
    main()
