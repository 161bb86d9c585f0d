"""What encryption costs triage-5 on six workers. The variants take turns, on one broker."""

import os
import statistics
import tempfile
from pathlib import Path

import click
import uvloop

from benchmarks.environment import use_defaults
from benchmarks.side_by_side import measuring, on_callmesh
from callmesh.local.broker import LocalBroker
from callmesh.storage.ring import RingFile

_MOST_COST = 0.15
_OFF, _ON = "off", "with a key ring"
_JVM_WARM_UP = measuring.Case(256, seconds=90)


async def rate_of(brokers: str, mesh: str, case: measuring.Case, **settings: str) -> float:
    async with on_callmesh.runtime(mesh, brokers, **settings) as submit:
        await measuring.drive(submit, measuring.WARM_UP)
        return (await measuring.measure(submit, case, None))["per_second"]


@click.command(help=__doc__)
@click.option("--rounds", default=15, show_default=True, type=click.IntRange(1, 99))
def main(rounds: int) -> None:
    use_defaults()
    os.environ["_JAVA_OPTIONS"] = "-XX:TieredStopAtLevel=4"  # as a deployed broker has it
    with LocalBroker() as broker, tempfile.TemporaryDirectory() as folder:
        RingFile.new().write(ring := Path(folder, "ring.json"))
        erasable = {"keys": str(ring), "blobs": Path(folder, "blobs").as_uri()}
        variants = {
            _OFF: ("six_default", {}),
            _ON: ("six_default", {"keys": str(ring)}),
            "with a subject too": ("six_with_subject", erasable),
        }
        uvloop.run(rate_of(broker.address, "six_default", _JVM_WARM_UP))
        rates: dict[str, list[float]] = {name: [] for name in variants}
        for number in range(1, rounds + 1):
            for name, (mesh, settings) in variants.items():
                busy = measuring.CASES["busy"]
                rates[name].append(uvloop.run(rate_of(broker.address, mesh, busy, **settings)))
                click.echo(f"Round {number}, {name}: {rates[name][-1]:.0f} a second", err=True)
    medians = {name: statistics.median(each) for name, each in rates.items()}
    costs = {name: 1 - median / medians[_OFF] for name, median in medians.items()}
    for name, each in rates.items():
        spread = f"{min(each):.0f} to {max(each):.0f}"
        click.echo(
            f"{name}: {medians[name]:.0f} tickets a second ({spread}), {costs[name]:.0%} less"
        )
    if costs[_ON] > _MOST_COST:
        raise SystemExit(f"MISSED: encryption may cost at most {_MOST_COST:.0%}")


if __name__ == "__main__":
    main()
