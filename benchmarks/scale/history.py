"""What a mesh costs with many finished runs, against a tenth as many."""

import json
import time
from collections.abc import Callable
from statistics import median

import click

from benchmarks.scale.rig import Rig, get, running, until
from benchmarks.side_by_side.report import table
from callmesh.cli.output import say
from callmesh.local.processes import free_port

_OPEN_RUNS = 1000
_TURNS = 3
_RESULT = """
import asyncio, sys, callmesh
async def main():
    async with callmesh.Client() as client:
        print(await client.handle(sys.argv[1]).result())
asyncio.run(main())
"""

Figures = dict[str, float]


def finish_runs(rig: Rig, done: int, total: int) -> tuple[str, str]:
    """Returns the id and the output of a run from the middle of them."""
    began, before = time.perf_counter(), rig.completed["quick"]
    rig.send("quick", ({"id": f"q{number}"} for number in range(done, total)))
    rig.wait_for("quick", before + (total - done) // 2)
    middle = rig.latest["quick"]
    rig.wait_for("quick", before + total - done)
    rate = (total - done) / (time.perf_counter() - began)
    say(f"{total:,} runs have finished, at {rate:,.0f} a second")
    return middle["run_id"], middle["output"]


def find_a_run(rig: Rig, run_id: str, output: str) -> Figures:
    figures = {}
    for name, arguments in {
        "`runs show`": ("-m", "callmesh", "runs", "show", run_id),
        "`handle(id).result()`": ("-c", _RESULT, run_id),
    }.items():
        seconds, peaks, said = zip(*(rig.command(*arguments) for _ in range(_TURNS)), strict=True)
        if not all(output in text and "no tree" not in text for text in said):
            raise SystemExit(f"{name} did not show the run: {said}")
        figures |= {f"{name}, s": median(seconds), f"{name}, MB": max(peaks)}
    return figures


def take_over(rig: Rig, open_runs: list[str], *, wipe: bool) -> tuple[float, float]:
    """Seconds from a new worker's start until it has ended an open run, and then a new one."""
    rig.stop("desk", wipe=wipe)
    signal = {"type": "signal", "capability": "signalled", "call_id": open_runs.pop(), "name": "go"}
    rig.produce("callmesh.desk.control", [signal | {"value": "now"}])
    rig.send("quick", [{"id": f"new-{len(open_runs)}-{number}"} for number in range(60)])
    began, wanted = time.perf_counter(), dict(rig.completed)
    rig.start("desk")
    rig.wait_for("signalled", wanted.get("signalled", 0) + 1)
    moved = time.perf_counter() - began
    rig.wait_for("quick", wanted["quick"] + 60)  # some on every partition
    return moved, time.perf_counter() - began


def show_in_a_gateway(rig: Rig) -> float:
    port, began = free_port(), time.perf_counter()
    gateway = rig.spawn("gateway", "gateway", f"--port={port}")
    try:
        until(lambda: get(port, "/readyz"), 0.1)
        rig.run_one(f"seen-{began}")
        until(lambda: rig.latest["quick"]["run_id"] in get(port, "/api/runs"), 0.1)
        return time.perf_counter() - began
    finally:
        gateway.stop(10)


def medians(turn: Callable[[], tuple[float, float]]) -> list[float]:
    return [median(each) for each in zip(*(turn() for _ in range(_TURNS)), strict=True)]


def measure(rig: Rig, open_runs: list[str], run_id: str, output: str) -> Figures:
    figures = {"The worker's memory, MiB": rig.memory_mib("desk")}
    figures["Its store, MiB"] = rig.disk_mib("desk")
    figures |= find_a_run(rig, run_id, output)
    figures["A gateway with no index shows a new run, s"] = show_in_a_gateway(rig)
    _, figures["A restart with its disk ends new runs, s"] = medians(
        lambda: take_over(rig, open_runs, wipe=False)
    )
    moved, accepted = medians(lambda: take_over(rig, open_runs, wipe=True))
    figures["A new owner with no disk moves an open run, s"] = moved
    figures["It ends new runs, s"] = accepted
    return figures


@click.command(help=__doc__)
@click.option("--runs", default=1_000_000, show_default=True, type=click.IntRange(1000))
def main(runs: int) -> None:
    with running() as rig:
        rig.send("signalled", ({"id": f"s{number}"} for number in range(_OPEN_RUNS)))
        until(lambda: rig.metric("desk", "open_runs", "signalled") == _OPEN_RUNS, 0.5)
        _, _, listed = rig.command("-m", "callmesh", "runs", "list", "-o", "json")
        open_runs = [run["run_id"] for run in json.loads(listed)]
        few = measure(rig, open_runs, *finish_runs(rig, 0, runs // 10))
        many = measure(rig, open_runs, *finish_runs(rig, runs // 10, runs))
    rows = [[n, f"{few[n]:,.2f}", f"{many[n]:,.2f}", f"{many[n] / few[n]:.2f}"] for n in few]
    click.echo(table(["Finished runs", f"{runs // 10:,}", f"{runs:,}", "Ratio"], rows))


if __name__ == "__main__":
    main()
