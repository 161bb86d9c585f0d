"""What a mesh costs with many finished runs, against a tenth as many."""

import json
import time
from collections.abc import Callable
from statistics import median

import click

from benchmarks.scale.rig import PARTITIONS, Rig, get, running, until
from benchmarks.side_by_side.report import table
from callmesh.cli.output import say
from callmesh.local.processes import free_port
from callmesh.protocol.names import partition_of
from callmesh.protocol.registry import entry_partition

_WAITING = "signalled", "signalled_by_key"
_OPEN_RUNS = 500  # of each
_TURNS = 3
_RESULT = """
import asyncio, sys, callmesh
async def main():
    async with callmesh.Client() as client:
        print(await client.handle(sys.argv[1]).result())
asyncio.run(main())
"""

Figures = dict[str, float]
OpenRuns = list[tuple[str, ...]]  # ids, one of each workflow that waits


def open_some_runs(rig: Rig) -> OpenRuns:
    ids = []
    for workflow in _WAITING:
        rig.send(workflow, ({"id": f"s{n}", "key": f"k{n}"} for n in range(_OPEN_RUNS)))
        until(lambda name=workflow: rig.metric("desk", "open_runs", name) == _OPEN_RUNS, 0.5)
        command = "runs", "list", f"--capability={workflow}", "--output=json"
        ids.append(
            [run["run_id"] for run in json.loads(rig.command("-m", "callmesh", *command)[2])]
        )
    return list(zip(*ids, strict=True))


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


def take_over(rig: Rig, open_runs: OpenRuns, *, wipe: bool) -> tuple[float, float]:
    """Seconds from a new worker's start until it has ended open runs, and then new ones."""
    rig.stop("desk", wipe=wipe)
    plain, keyed = open_runs.pop()
    rig.signal("signalled", plain, partition_of(plain, PARTITIONS))
    rig.signal("signalled_by_key", keyed, entry_partition("signalled_by_key", PARTITIONS))
    rig.send("quick", [{"id": f"new-{len(open_runs)}-{number}"} for number in range(60)])
    began, wanted = time.perf_counter(), dict(rig.completed)
    rig.start("desk")
    for workflow in _WAITING:
        rig.wait_for(workflow, wanted.get(workflow, 0) + 1)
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


def measure(rig: Rig, open_runs: OpenRuns, run_id: str, output: str) -> Figures:
    figures = {"The worker's memory, MiB": rig.memory_mib("desk")}
    figures["Its store, MiB"] = rig.disk_mib("desk")
    figures |= find_a_run(rig, run_id, output)
    figures["A gateway with no index shows a new run, s"] = show_in_a_gateway(rig)
    _, figures["A restart with its disk ends new runs, s"] = medians(
        lambda: take_over(rig, open_runs, wipe=False)
    )
    moved, accepted = medians(lambda: take_over(rig, open_runs, wipe=True))
    figures["A new owner with no disk moves open runs, s"] = moved
    figures["It ends new runs, s"] = accepted
    return figures


@click.command(help=__doc__)
@click.option("--runs", default=1_000_000, show_default=True, type=click.IntRange(1000))
def main(runs: int) -> None:
    with running() as rig:
        open_runs = open_some_runs(rig)
        few = measure(rig, open_runs, *finish_runs(rig, 0, runs // 10))
        many = measure(rig, open_runs, *finish_runs(rig, runs // 10, runs))
    rows = [[n, f"{few[n]:,.2f}", f"{many[n]:,.2f}", f"{many[n] / few[n]:.2f}"] for n in few]
    click.echo(table(["Finished runs", f"{runs // 10:,}", f"{runs:,}", "Ratio"], rows))


if __name__ == "__main__":
    main()
