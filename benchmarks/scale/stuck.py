"""A healthy workflow's latency, beside stuck runs of another in the same service."""

import itertools
from statistics import median

import click

from benchmarks.scale.rig import Rig, running, until
from benchmarks.side_by_side.report import table

_SAMPLES = 200
_NUMBERS = itertools.count()


def median_ms(rig: Rig) -> float:
    return 1000 * median(rig.run_one(f"one-{next(_NUMBERS)}") for _ in range(_SAMPLES))


def wait_for_open(rig: Rig, workflow: str, count: int) -> None:
    until(lambda: rig.metric("desk", "open_runs", workflow) >= count, 1)


@click.command(help=__doc__)
@click.option("--runs", default=50_000, show_default=True, type=click.IntRange(3000, 50_000))
def main(runs: int) -> None:
    with running() as rig:
        for _ in range(10):  # until the broker's compiler has warmed up
            median_ms(rig)
        figures = {"Idle": median_ms(rig)}
        requests = (
            {"type": "request", "capability": "stuck", "call_id": f"r{n}", "input": {"id": f"r{n}"}}
            for n in range(runs)
        )
        rig.produce("callmesh.desk.requests", requests)
        wait_for_open(rig, "stuck", runs)
        figures[f"{runs:,} requests wait for a service that is down"] = median_ms(rig)
        rig.send("stuck", ({"id": f"t{number}"} for number in range(runs)))
        figures["As many again wait on its input topic"] = median_ms(rig)
        rig.send("keyed", ({"id": f"k{number}", "key": "hot"} for number in range(runs)))
        wait_for_open(rig, "keyed", runs)
        figures["And as many on one key of a third workflow"] = median_ms(rig)
        _, _, doctor = rig.command("-m", "callmesh", "doctor")
        memory = rig.memory_mib("desk")
    rows = [[name, f"{ms:.1f}", f"{ms / figures['Idle']:.2f}"] for name, ms in figures.items()]
    click.echo(table(["Beside", "Median, ms", "To idle"], rows))
    click.echo(f"\nThe worker has {memory:,.0f} MiB. `callmesh doctor` says:\n{doctor}")


if __name__ == "__main__":
    main()
