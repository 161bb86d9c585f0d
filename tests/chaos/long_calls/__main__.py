"""Runs the drills with long calls open, each with real workers and a broker of its own."""

import os
import signal
import time
from contextlib import closing

import click

from callmesh.local.broker import LocalBroker
from chaos.long_calls.rig import LONG_CALLS, Rig
from chaos.rig import require, say, scratch, wait_for
from on_kafka.proxy import Proxy

MAX_QUICK_SECONDS = 5
PAUSES, MAX_SECONDS_AFTER_PAUSE = (7, 7, 7, 30), 10
MAX_SECONDS_AFTER_DEATH, MAX_DEATHS = 15, 8
LINK_BYTES_PER_SECOND = 40_000_000 // 8
HEAVY_RUNS, HEAVY_STEPS, MAX_STEPS_WAITED = 30, 2, 3
_TURNS_OF_A_HEAVY_STEP = 15_000_000


def scale(rig: Rig, _: LocalBroker) -> None:
    """From one worker of each service to three, and back."""
    rig.open()
    with rig.quick_runs():
        rig.begin_long_calls()
        for service in ("agents", "supervisor") * 2:
            rig.fleet.start(service)
            rig.wait_for_group(service)
        # The first goes too, with every long call still running in it.
        leaving = [_terminate(rig, service) for service in ("agents", "supervisor") * 2]
        _require_still_running(rig)
        wait_for("the long calls", lambda: rig.count_done("long") == LONG_CALLS)
    _judge_deploy(rig, leaving)


def deploy(rig: Rig, _: LocalBroker) -> None:
    """Two workers of each service, each replaced in turn."""
    rig.open()
    for service in "agents", "supervisor":
        rig.fleet.start(service)
        rig.wait_for_group(service)
    with rig.quick_runs():
        rig.begin_long_calls()
        leaving = []
        for service in ("agents", "supervisor") * 2:
            rig.fleet.start(service)
            rig.wait_for_group(service)
            leaving.append(_terminate(rig, service))
        _require_still_running(rig)
        wait_for("the long calls", lambda: rig.count_done("long") == LONG_CALLS)
    _judge_deploy(rig, leaving)


def _terminate(rig: Rig, service: str):
    """Sends SIGTERM to the oldest worker, and waits until the others have its partitions."""
    worker = rig.fleet.workers[service].pop(0)
    worker.terminate()
    rig.wait_for_group(service)
    return worker


def _require_still_running(rig: Rig) -> None:
    require(not rig.count_done("long"), "long calls ended before the faults did")


def _judge_deploy(rig: Rig, leaving: list) -> None:
    rig.finish()
    codes, starts, waits = [w.wait(30) for w in leaving], rig.starts().total(), rig.quick_waits()
    say(f"  {starts} starts; the slowest of {len(waits):,} quick runs took {waits[-1]:.1f} s")
    require(set(codes) == {0}, f"the workers that left ended with {codes}")
    require(starts == LONG_CALLS, f"{starts} starts")
    require(waits[-1] <= MAX_QUICK_SECONDS, f"a quick run took {waits[-1]:.1f} s")


def pauses(rig: Rig, broker: LocalBroker) -> None:
    """The only broker is stopped four times, under two workers of agents."""
    rig.open()
    rig.fleet.start("agents")
    rig.wait_for_group("agents")
    ends = []
    with rig.quick_runs():
        rig.begin_long_calls()
        for seconds in PAUSES:
            time.sleep(1)
            _require_still_running(rig)
            os.kill(broker.process.pid, signal.SIGSTOP)
            try:
                time.sleep(seconds)
            finally:
                os.kill(broker.process.pid, signal.SIGCONT)
            ends.append(time.monotonic())
            wait_for("quick runs", lambda: max(map(rig.sent_at.get, list(rig.done_at))) > ends[-1])
        wait_for("the long calls", lambda: rig.count_done("long") == LONG_CALLS)
    rig.finish()
    starts, took = rig.starts().total(), [rig.flows_again(end) for end in ends]
    say(f"  {starts} starts; quick runs flowed again after {_in_seconds(took)}")
    require(starts == LONG_CALLS, f"{starts} starts")
    require(max(took) <= MAX_SECONDS_AFTER_PAUSE, f"quick runs waited {max(took):.1f} s")


def killer(rig: Rig, _: LocalBroker, seconds: float = 0) -> None:
    """One call ends its worker as it begins. Each dead worker is started again at once."""

    def restart_the_dead() -> bool:
        for worker in list(rig.fleet.workers["agents"]):
            if worker.poll() is not None:
                rig.fleet.kill("agents", worker)
                rig.fleet.start("agents")
        require(len(rig.lines("deaths.log")) <= MAX_DEATHS, "the killer is never found")
        return bool(rig.failures) and rig.count_done("long") == LONG_CALLS

    rig.open()
    with rig.quick_runs():
        rig.begin_long_calls()
        rig.send("long", "killer", seconds=seconds, text="kill")
        wait_for("a verdict, and the other calls", restart_the_dead, 1200)
    rig.finish(failures=1)
    took = [rig.flows_again(float(at)) for at in rig.lines("deaths.log")]
    say(f"  {len(took)} deaths, and new work was served after {_in_seconds(took)}")
    say(f"  The innocent calls had {rig.starts().total() - rig.starts()['killer']} starts")
    require("died while running" in rig.failures[0]["message"], f"it failed as {rig.failures}")
    require(max(took) <= MAX_SECONDS_AFTER_DEATH, f"new work waited {max(took):.1f} s")


def slow_killer(rig: Rig, broker: LocalBroker) -> None:
    """The same, with a call that ends its worker after 5 s."""
    killer(rig, broker, 5)


def slow_link(rig: Rig, broker: LocalBroker) -> None:
    """One step of 30 MB, from a supervisor whose link carries 40 Mbit/s."""
    with closing(Proxy(broker.address)) as proxy:
        proxy.bytes_per_second = LINK_BYTES_PER_SECOND
        rig.open("--brokers", proxy.address)
        with rig.quick_runs():
            rig.begin_long_calls()
            rig.send("big", "big", count=60, size=500_000)
            wait_for("the big run", lambda: rig.count_done("big"))
            wait_for("the long calls", lambda: rig.count_done("long") == LONG_CALLS)
        rig.finish()
    took, starts = rig.done_at["big"] - rig.sent_at["big"], rig.starts().total()
    slowest = rig.quick_waits()[-1]
    say(f"  It took {took:.0f} s; {starts} starts; the slowest quick run took {slowest:.1f} s")
    require(starts == LONG_CALLS, f"{starts} starts")
    require(not rig.fleet.recoveries(), "a commit failed")


def heavy_steps(rig: Rig, _: LocalBroker) -> None:
    """30 runs whose steps each compute for about a second, in the quick runs' own worker."""
    rig.open()
    alone = []
    for name in "one", "two", "three":
        rig.send("heavy", name, count=1, size=_TURNS_OF_A_HEAVY_STEP)
        alone.append(wait_for("a heavy run", lambda n=name: rig.done_at.get(n)) - rig.sent_at[name])
    with rig.quick_runs():
        rig.begin_long_calls()
        for number in range(HEAVY_RUNS):
            rig.send("heavy", f"heavy-{number}", count=HEAVY_STEPS, size=_TURNS_OF_A_HEAVY_STEP)
        wait_for("the heavy runs", lambda: rig.count_done("heavy") == HEAVY_RUNS, 600)
    rig.finish()
    step, waits = min(alone), rig.quick_waits()
    took = max(at for n, at in rig.done_at.items() if "heavy" in n) - rig.sent_at["heavy-0"]
    say(f"  A heavy step takes {step:.2f} s, and all {HEAVY_RUNS * HEAVY_STEPS} took {took:.0f} s")
    say(f"  The slowest of {len(waits):,} quick runs took {waits[-1] / step:.1f} of those steps")
    require(waits[-1] <= MAX_STEPS_WAITED * step, f"a quick run took {waits[-1]:.1f} s")
    require(rig.starts().total() == LONG_CALLS, f"{rig.starts().total()} starts")


def _in_seconds(times: list[float]) -> str:
    return ", ".join(f"{each:.1f}" for each in times) + " s"


_ALL = scale, deploy, pauses, killer, slow_killer, slow_link, heavy_steps
DRILLS = {drill.__name__.replace("_", "-"): drill for drill in _ALL}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(DRILLS)))
def main(names: tuple[str, ...]) -> None:
    for name in names or DRILLS:
        say(f"{name}: {DRILLS[name].__doc__}")
        with (
            scratch() as folder,
            LocalBroker(data_dir=folder / "broker") as broker,
            closing(Rig(broker.address, folder, name)) as rig,
        ):
            DRILLS[name](rig, broker)


if __name__ == "__main__":
    main()
