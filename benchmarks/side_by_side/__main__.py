"""Runs triage-5 on each runtime in turn, several times, and prints medians with their range."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import click
import uvloop

from benchmarks.environment import use_defaults
from benchmarks.side_by_side import measuring, on_callmesh, report, servers
from callmesh.local.broker import LocalBroker

_PEERS_PYTHON = ".tools/peers/bin/python"
_INSTALLED = [f".tools/{name}/.installed" for name in ("peers", "peer-servers", "restate")]
# On two cores, Java's compiler is still at work after three minutes of load.
_JVM_WARM_UP = [measuring.Case(256, seconds=20), measuring.Case(1, seconds=10)] * 10


class Runtime(NamedTuple):
    module: str
    mode: str
    server: Callable[[], AbstractContextManager[servers.Server]]
    python: str = _PEERS_PYTHON


OURS = {
    report.SIX: "six_default",
    report.SIX_READ_ONLY: "six_read_only",
    report.ONE: "one_default",
    report.ONE_READ_ONLY: "one_read_only",
    report.ONE_TWICE: on_callmesh.TWO_WORKERS,
    report.NO_CALLS: "no_calls",
}
PEERS = {
    report.RESTATE_CALLS: Runtime("on_restate", "calls", servers.restate),
    report.RESTATE_STEPS: Runtime("on_restate", "steps", servers.restate),
    "LangGraph, SQLite": Runtime("on_langgraph", "sqlite", servers.sqlite),
    "LangGraph, Postgres": Runtime("on_langgraph", "postgres", servers.postgres),
    report.DBOS: Runtime("on_dbos", "postgres", servers.postgres),
    "Temporal": Runtime("on_temporal", "remote", servers.temporal),
    "Temporal, local activities": Runtime("on_temporal", "local", servers.temporal),
}


def run_once(runtime: Runtime) -> report.Figures:
    with runtime.server() as server:
        command = [runtime.python, "-m", f"{__package__}.{runtime.module}", runtime.mode]
        command += [server.address, str(server.pid)]
        return json.loads(subprocess.check_output([*server.enter, *command]))


async def warm_up(brokers: str) -> None:
    async with on_callmesh.runtime(OURS[report.SIX], brokers) as submit:
        for case in _JVM_WARM_UP:
            await measuring.drive(submit, case)


@click.command(help=__doc__)
@click.option("--rounds", default=3, show_default=True, type=click.IntRange(1, 99))
@click.option("--peer", "chosen", multiple=True, type=click.Choice(list(PEERS)), help="Only these.")
@click.option("--chart", type=click.Path(path_type=Path), help="An SVG file to write.")
def main(rounds: int, chosen: tuple[str, ...], chart: Path | None) -> None:
    if not all(map(os.path.exists, _INSTALLED)):
        raise click.UsageError(
            "the peers are not installed: run `make bench` in the project's root"
        )
    if chart and not chart.parent.is_dir():
        raise click.UsageError(f"there is no folder {chart.parent} for the chart")
    use_defaults()
    # A deployed broker has Java's optimising compiler, which the local one goes without.
    os.environ["_JAVA_OPTIONS"] = "-XX:TieredStopAtLevel=4"
    with LocalBroker() as broker:
        click.echo("Warming the broker for five minutes", err=True)
        uvloop.run(warm_up(broker.address))
        kafka = servers.Server(broker.address, broker.process.pid)
        runtimes = {
            name: Runtime("on_callmesh", mode, lambda: nullcontext(kafka), sys.executable)
            for name, mode in OURS.items()
        }
        runtimes |= {name: PEERS[name] for name in chosen or PEERS}
        found: dict[str, list[report.Figures]] = {name: [] for name in runtimes}
        for number in range(1, rounds + 1):  # in turn, so that noise falls on all alike
            for name, runtime in runtimes.items():
                found[name].append(run_once(runtime))
                rate = found[name][-1]["busy"]["per_second"]
                click.echo(f"Round {number}, {name}: {rate:.0f} tickets a second", err=True)
    click.echo(report.tables(found))
    if chart:
        chart.write_bytes(report.chart(found))


if __name__ == "__main__":
    main()
