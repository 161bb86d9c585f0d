"""Sleeping runs of 1 kB on one worker, which all wake at the same moment and call an agent."""

import base64
import random
import time

import click

from benchmarks.scale.rig import running, until
from benchmarks.side_by_side.report import table
from callmesh.cli.output import say


@click.command(help=__doc__)
@click.option("--runs", default=1_000_000, show_default=True, type=click.IntRange(1000))
@click.option("--rate", default=600, show_default=True, help="Fewer than it can accept a second.")
def main(runs: int, rate: int) -> None:
    chance = random.Random(1)
    with running() as rig:
        began = time.time()
        wake_at = began + runs / rate + 15
        texts = (base64.b64encode(chance.randbytes(750)).decode() for _ in range(runs))
        rig.send(
            "sleeper", ({"id": f"z{n}", "wake_at": wake_at, "text": t} for n, t in enumerate(texts))
        )
        while rig.metric("desk", "open_runs", "sleeper") < runs:
            if time.time() > wake_at:
                raise SystemExit("some had not begun when the rest woke: lower --rate")
            time.sleep(2)
        accepted, asleep = time.time() - began, rig.memory_mib("desk")
        disk = rig.disk_mib("desk")
        say(f"All sleep, after {accepted:.0f} s. They wake in {wake_at - time.time():.0f} s.")
        time.sleep(max(wake_at - time.time(), 0))
        rig.wait_for("sleeper", runs)
        woken, peak = time.time() - wake_at, rig.memory_mib("desk", "VmHWM")
        until(lambda: not rig.metric("desk", "open_runs", "sleeper"))
    rows = [
        ["To accept them", f"{accepted:,.0f} s"],
        ["The worker's memory while they sleep", f"{asleep:,.0f} MiB"],
        ["Its disk", f"{disk:,.0f} MiB"],
        ["From their waking until all have completed", f"{woken:,.0f} s"],
        ["Its peak memory", f"{peak:,.0f} MiB"],
    ]
    click.echo(table([f"{runs:,} sleeping runs", "Measured"], rows))


if __name__ == "__main__":
    main()
