"""Runs a 20-step agent on each runtime in turn, and prints medians with their range."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import click
import uvloop

from benchmarks.environment import use_defaults
from benchmarks.side_by_side import servers
from benchmarks.side_by_side.measuring import Case, drive
from benchmarks.side_by_side.report import spread, table
from benchmarks.steps import on_callmesh
from benchmarks.steps.workload import STEPS
from callmesh.local.broker import LocalBroker

_PEERS_PYTHON = ".tools/peers/bin/python"
RUNTIMES = {
    "callmesh, ctx.step": (sys.executable, "on_callmesh", "plain"),
    "DBOS": (_PEERS_PYTHON, "on_postgres", "dbos"),
    "LangGraph on callmesh": (sys.executable, "on_callmesh", "graph"),
    "LangGraph on Postgres": (_PEERS_PYTHON, "on_postgres", "graph"),
}
COLUMNS = {  # each figure, and its decimal places
    "Steps a second, 100 at once": (lambda run: run["busy"]["per_second"] * STEPS, 0),
    "ms a step, 100 at once": (lambda run: run["busy"]["median_ms"] / STEPS, 0),
    "CPU ms a step": (lambda run: run["busy"]["cpu_ms"] / STEPS, 2),
    "ms a step, alone": (lambda run: run["alone"]["median_ms"] / STEPS, 1),
}


async def warm_up(brokers: str, seconds: int) -> None:
    async with on_callmesh.runtime("plain", brokers) as submit:
        for in_flight in 1, 100:
            await drive(submit, Case(in_flight, seconds=seconds / 2))


@click.command(help=__doc__)
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(1, 99))
@click.option("--warm-up", "seconds", default=120, show_default=True, help="For the broker's JVM.")
def main(rounds: int, seconds: int) -> None:
    if not Path(_PEERS_PYTHON).exists():
        raise click.UsageError("the peers are not installed: run `make bench-steps`")
    use_defaults()
    # A deployed broker has Java's optimising compiler, which the local one goes without.
    os.environ["_JAVA_OPTIONS"] = "-XX:TieredStopAtLevel=4"
    found: dict[str, list[dict]] = {name: [] for name in RUNTIMES}
    with LocalBroker() as broker:
        uvloop.run(warm_up(broker.address, seconds))
        kafka = servers.Server(broker.address, broker.process.pid)
        for _ in range(rounds):  # in turn, so that noise falls on all alike
            for name, (python, module, mode) in RUNTIMES.items():
                with (
                    nullcontext(kafka) if module == "on_callmesh" else servers.postgres() as server
                ):
                    command = [python, "-m", f"{__package__}.{module}", mode]
                    printed = subprocess.check_output([*command, server.address, str(server.pid)])
                found[name].append(json.loads(printed))
    rows = [
        [name, *(spread([*map(figure, runs)], places) for figure, places in COLUMNS.values())]
        for name, runs in found.items()
    ]
    click.echo(table(["Runtime", *COLUMNS], rows))


if __name__ == "__main__":
    main()
