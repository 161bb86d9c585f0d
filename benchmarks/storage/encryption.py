"""What encryption costs triage-5 on six workers.

A shared machine's speed drifts by more than that within a minute. So the variants' meshes all stay
up, on one broker, and take many short turns. Each is compared with the turn beside it.
"""

import os
import statistics
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import click
import uvloop

from benchmarks.environment import use_defaults
from benchmarks.side_by_side import measuring, on_callmesh
from callmesh.local.broker import LocalBroker
from callmesh.storage.ring import RingFile

_MOST_COST = 0.15
_OFF, _ON = "off", "with a key ring"
_TURN = measuring.CASES["busy"]._replace(seconds=5)
_JVM_WARM_UP = _TURN._replace(seconds=30)

Variants = dict[str, tuple[str, dict[str, str]]]  # a mesh, and its settings


async def rates_in_turns(brokers: str, variants: Variants, rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in variants}
    async with AsyncExitStack() as stack:
        turns = [
            (name, await stack.enter_async_context(on_callmesh.runtime(mesh, brokers, **settings)))
            for name, (mesh, settings) in variants.items()
        ]
        for _, submit in turns:
            await measuring.drive(submit, _JVM_WARM_UP)
        for number in range(1, rounds + 1):
            for name, submit in turns:
                rates[name].append((await measuring.measure(submit, _TURN, None))["per_second"])
                click.echo(f"Round {number}, {name}: {rates[name][-1]:.0f} a second", err=True)
            turns.reverse()
    return rates


@click.command(help=__doc__)
@click.option("--rounds", default=20, show_default=True, type=click.IntRange(2, 99))
def main(rounds: int) -> None:
    use_defaults()
    os.environ["_JAVA_OPTIONS"] = "-XX:TieredStopAtLevel=4"  # as a deployed broker has it
    with LocalBroker() as broker, tempfile.TemporaryDirectory() as folder:
        RingFile.new().write(ring := Path(folder, "ring.json"))
        erasable = {"keys": str(ring), "blobs": Path(folder, "blobs").as_uri()}
        variants: Variants = {  # off is in the middle, so that its turn is beside both others
            _ON: ("six_default", {"keys": str(ring)}),
            _OFF: ("six_default", {}),
            "with a subject too": ("six_with_subject", erasable),
        }
        rates = uvloop.run(rates_in_turns(broker.address, variants, rounds))
    plain, costs = rates.pop(_OFF), {}
    click.echo(f"{_OFF}: {statistics.median(plain):.0f} tickets a second")
    for name, each in rates.items():
        of_rounds = (1 - rate / beside for rate, beside in zip(each, plain, strict=True))
        low, costs[name], high = statistics.quantiles(of_rounds)
        click.echo(
            f"{name}: {statistics.median(each):.0f} tickets a second, "
            f"{costs[name]:.0%} less (quartiles {low:.0%} to {high:.0%})"
        )
    if costs[_ON] > _MOST_COST:
        raise SystemExit(f"MISSED: encryption may cost at most {_MOST_COST:.0%}")


if __name__ == "__main__":
    main()
