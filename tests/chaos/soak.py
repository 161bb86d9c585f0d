"""`make chaos`: tickets through a seeded schedule of faults, on three brokers."""

import random
import statistics
from collections import Counter
from dataclasses import dataclass, replace

import click

from callmesh.local.cluster import LocalCluster
from chaos import compaction
from chaos.faults import USUAL_WORKERS, Faults
from chaos.fleet import SERVICES, unexpected_errors
from chaos.rig import Rig, require, say, scratch

# Tickets keep flowing until the last fault is over, up to this many times the plan's.
_MAX_OVERRUN = 20


@dataclass(frozen=True)
class Plan:
    tickets: int
    rate: float
    faults: dict[tuple[str, str | None], int]  # how many of each, by kind and service
    last_fault: str = "kill"  # of a supervisor, so a restore always follows the last compaction
    recovery_target_seconds: float | None = None  # for the median of the kills


def for_each_service(**counts: int) -> dict[tuple[str, str | None], int]:
    return {(kind, service): count for kind, count in counts.items() for service in SERVICES}


_BESIDES_KILLS = for_each_service(stall=5, scale=6, roll=2, kill_broker=1, wipe=2) | {
    ("kill_broker", None): 3,
    ("compact", None): 5,
}
TIMED = Plan(
    tickets=30_000,
    rate=30,
    faults=for_each_service(kill=7) | _BESIDES_KILLS,
    recovery_target_seconds=12,
)
# More than two cores can carry through faults. A time would say only how long the backlog is.
OVERLOADED = Plan(
    tickets=50_000, rate=90, faults=for_each_service(crash=7) | _BESIDES_KILLS, last_fault="crash"
)
SHORT = Plan(
    tickets=2000,
    rate=30,
    faults={
        ("kill", "agents"): 1,
        ("stall", "supervisor"): 1,
        ("scale", "supervisor"): 2,
        ("roll", "agents"): 1,
        ("kill_broker", None): 1,
        ("compact", None): 1,
        ("wipe", "supervisor"): 1,
    },
)
PLANS = {"timed": TIMED, "overloaded": OVERLOADED, "short": SHORT}


def schedule(plan: Plan, chance: random.Random) -> list[tuple[str, str | None]]:
    faults = list(Counter(plan.faults).elements())
    chance.shuffle(faults)
    return [*faults, (plan.last_fault, "supervisor")]


def soak(plan: Plan, seed: int) -> list[float]:
    """Exits if any promise is broken. Returns the seconds that each timed recovery took."""
    with (
        scratch() as folder,
        LocalCluster(folder, 3, compaction.BROKER_PROPERTIES) as cluster,
        Rig(cluster.address, folder, "chaos") as rig,
    ):
        chance = random.Random(seed)
        go_through(plan, seed, chance, rig, faults := Faults(rig, cluster, chance))
        # A fresh start loses nothing, so the checker would not see such a bug.
        errors = unexpected_errors(rig.fleet.logs())
        require(not errors, f"workers met errors that they do not expect: {errors}")
    return [seconds for each in faults.recoveries.values() for seconds in each]


def go_through(plan: Plan, seed: int, chance: random.Random, rig: Rig, faults: Faults) -> None:
    planned = schedule(plan, chance)
    say(f"Seed {seed}: {len(planned)} faults, {plan.rate:g} tickets a second, in {rig.folder}")
    rig.wait_for("three brokers", lambda: len(rig.fleet.admin.list_topics().brokers) == 3)
    rig.start_workers(USUAL_WORKERS)
    rig.start_traffic(seed, plan.rate, plan.tickets * _MAX_OVERRUN)
    rig.wait_for_calm()
    traffic = rig.traffic
    for number, (kind, service) in enumerate(planned, 1):
        due = plan.tickets * number / len(planned)
        what = getattr(faults, kind)(service)
        say(f"{number:2} {kind}: {what} [{traffic.outstanding:,} tickets open]")
        require(traffic.is_sending, "the tickets ran out before the faults did")
        rig.wait_for("more tickets", lambda due=due: len(traffic.sent_at) >= due)
    verdict = rig.finish()
    _report(planned, faults, rig)
    say(verdict)
    require(not verdict.problems, "the checker found problems")


def _report(planned: list, faults: Faults, rig: Rig) -> None:
    kinds = Counter(kind for kind, _ in planned)
    say(f"{len(planned)} faults: " + ", ".join(f"{n} {kind}" for kind, n in kinds.most_common()))
    say(f"{rig.fleet.wiped} disks were wiped")
    for cause, count in rig.fleet.fresh_starts().most_common():
        say(f"Workers started afresh {count} times for: {cause}")
    for cause, count in rig.fleet.recoveries().most_common():
        say(f"Workers recovered {count} times from: {cause}")
    for service, seconds in faults.recoveries.items():
        if seconds:
            say(f"Killed {service}, seconds to serve again: {_summary(seconds)}")


def _summary(seconds: list[float]) -> str:
    median = statistics.median(seconds)
    return f"median {median:.1f}, from {min(seconds):.1f} to {max(seconds):.1f} ({len(seconds)})"


@click.command()
@click.option("--seed", default=1, show_default=True)
@click.option("--plan", "name", default="timed", type=click.Choice(list(PLANS)), show_default=True)
@click.option("--rate", type=click.IntRange(1), help="Tickets a second, in place of the plan's.")
def main(seed: int, name: str, rate: int | None) -> None:
    """Take tickets through faults, and check that none is lost, doubled or wrong.

    A killed worker's partitions serve again once each has taken a ticket, sent after the kill,
    to a result that a read_committed consumer can see.
    """
    plan = PLANS[name]
    recoveries = soak(replace(plan, rate=rate or plan.rate), seed)
    if target := plan.recovery_target_seconds:
        say(f"All kills, seconds to serve again: {_summary(recoveries)}")
        require(statistics.median(recoveries) < target, f"the median must be under {target} s")


if __name__ == "__main__":
    main()
