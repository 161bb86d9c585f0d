"""Starts Kafka and the five workers, moves one employee, and tells what happens."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import click

from callmesh import Client, Event
from examples.reorganisation.contracts import Move, move_employee
from examples.reorganisation.records import FOLDER_SETTING, switch
from examples.reorganisation.systems import RECORDS

WORKERS = [f"examples.reorganisation.systems:{name}" for name in RECORDS]
WORKERS += ["examples.reorganisation.supervisor:service"]
SYSTEM = click.Choice([*RECORDS, "finance-batch"])
EXAMPLES = """\b
  --fail-once hr                        is tried again
  --fail finance                        goes to another agent
  --fail finance --fail finance-batch   goes to a person
  --fail it                             undoes HR's change
  --down facilities                     is deferred, with a notice
"""


@click.command(help=__doc__, epilog=EXAMPLES)
@click.option("--fail", multiple=True, type=SYSTEM, help="It refuses every change.")
@click.option("--fail-once", multiple=True, type=SYSTEM, help="It loses the first change.")
@click.option("--down", multiple=True, type=SYSTEM, help="It is down at first.")
@click.option("--back-after", default=8.0, show_default=True, help="Seconds until it is back.")
def main(fail: list[str], fail_once: list[str], down: list[str], back_after: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {FOLDER_SETTING: folder, "CALLMESH_NAMESPACE": f"move-{uuid.uuid4().hex[:6]}"}
        for trouble, names in ("fails", fail), ("fails-once", fail_once), ("down", down):
            for name in names:
                switch(name, trouble).touch()
        with workers(folder) as brokers:
            asyncio.run(move(brokers, down, back_after))
        for name, records in RECORDS.items():
            print(f"{name:10} {records.read()}")


@contextmanager
def workers(folder: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    print("Starting the workers", flush=True)
    command = [
        sys.executable,
        "-m",
        "callmesh",
        "dev",
        *WORKERS,
        f"--port={port}",
        f"--data-dir={folder}/broker",
        "--no-reload",
        "--partitions=1",
        "--console-port=0",
    ]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as dev:
        try:
            while b"Ready." not in (said := os.pread(log.fileno(), 1_000_000, 0)):
                try:
                    dev.wait(0.2)
                except subprocess.TimeoutExpired:
                    continue
                sys.exit(said.decode())
            yield os.environ.get("CALLMESH_BROKERS") or f"127.0.0.1:{port}"
        finally:
            dev.terminate()


async def move(brokers: str, down: list[str], back_after: float) -> None:
    for name in down:
        asyncio.get_running_loop().call_later(back_after, switch(name, "down").unlink)
    async with Client(brokers=brokers) as client:
        request = Move(id="M-1", employee="E-100", department="research")
        run = await client.start(move_employee, request)
        async for event in run.events():
            tell(event, f"-b {brokers} -n {os.environ['CALLMESH_NAMESPACE']}")
        for name, report in (await run.result()).reports.items():
            print(f"{name:10} {report.status:8} {report.reason or report.by}")


def tell(event: Event, flags: str) -> None:
    if event.kind == "asked":
        answer = f"""callmesh inbox answer {event.call_id} '{{"action": "done"}}' {flags}"""
        print(f"{event.text}\nAnswer it in another terminal:\n  {answer}", flush=True)
    elif event.data and "notice" in event.data:
        print(f"Notice: {event.data['notice']}", flush=True)
    elif event.parent and event.kind in ("ended", "retrying"):
        print(f"{event.capability}: {event.failure.message if event.failure else event.output}")


if __name__ == "__main__":
    main()
