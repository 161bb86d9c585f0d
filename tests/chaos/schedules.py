"""A thousand schedules must give one call for each tick, through twenty kills.

The checker works out each schedule's ticks from its timetable alone. It reads the requests that
the workers wrote, since a repeat would be hidden by its id if it read only the results.
"""

import json
import os
import random
import time
from collections import Counter, defaultdict
from datetime import datetime

import click

from callmesh import Capability, Service, Topic
from callmesh.local.broker import LocalBroker
from chaos import topics
from chaos.fleet import Fleet
from chaos.rig import require, say, scratch, wait_for

NAMESPACE, SERVICE, WORKERS = "timetable", "supervisor", 3
COUNT = int(os.environ.get("CHAOS_SCHEDULES", "1000"))
# In seconds. The last is by cron.
PERIODS = {f"s{number}": (5, 7, 10, 15, 60)[number % 5] for number in range(COUNT)}

report = Capability("report", str, str)
supervisor = Service(SERVICE)


@supervisor.workflow(report, output=Topic("{namespace}.results"))
async def write_report(ctx, name):
    return name


for name, period in PERIODS.items():
    timetable = (
        {"cron": "* * * * *", "timezone": "Asia/Kolkata"} if period == 60 else {"every": period}
    )
    supervisor.schedule(name, report, name, **timetable)


def faults_in(requests, results, first, last):
    """`first` and `last` bound the time in which every tick must have had its call."""
    ticks, faults = defaultdict(set), Counter()
    for call_id, times in Counter(requests).items():
        name, _, at = call_id.partition("@")
        ticks[name].add(round(datetime.fromisoformat(at).timestamp()))
        faults["doubled"] += times - 1
    ended = Counter(results)
    for name, period in PERIODS.items():
        fired = ticks[name]
        origin = 0 if period == 60 else min(fired, default=0)
        due = {at for at in range(first, last) if (at - origin) % period == 0}
        faults["lost"] += len(due - fired)
        faults["off the timetable"] += sum((at - origin) % period != 0 for at in fired)
    for call_id in set(requests):
        is_due = datetime.fromisoformat(call_id.partition("@")[2]).timestamp() < last
        faults["without one result"] += ended[call_id] > 1 or (is_due and not ended[call_id])
    return faults


def _ids(address, topic, field):
    entries = topics.read(address, f"{NAMESPACE}.{topic}")
    return [json.loads(entry.value)[field] for entry in entries]


@click.command(help=__doc__)
@click.option("--kills", default=20, show_default=True, type=click.IntRange(1))
@click.option("--seed", default=1, show_default=True)
def main(kills, seed):
    chance = random.Random(seed)
    with scratch() as folder, LocalBroker() as broker:
        fleet = Fleet(broker.address, NAMESPACE, folder, {}, __spec__.name)

        def wait_for_group():
            wait_for("every worker to join", lambda: fleet.check_alive() or fleet.owners(SERVICE))

        try:
            for _ in range(WORKERS):
                fleet.start(SERVICE)
            wait_for_group()
            first = round(time.time()) + 5
            for number in range(1, kills + 1):
                time.sleep(chance.uniform(1, 8))
                worker = chance.choice(fleet.workers[SERVICE])
                fleet.kill(SERVICE, worker)
                if chance.random() < 0.3:
                    fleet.wipe_idle_disks(SERVICE)
                fleet.start(SERVICE)
                say(f"Kill {number}: {worker.name}")
                if chance.random() < 0.7:  # or the next comes in the middle of the takeover
                    wait_for_group()
            wait_for_group()
            last = round(time.time())
            time.sleep(20)
        finally:
            fleet.close()
        requests = _ids(broker.address, f"{SERVICE}.requests", "call_id")
        faults = faults_in(requests, _ids(broker.address, "results", "run_id"), first, last)
        say(f"{COUNT:,} schedules, {kills} kills, {len(requests):,} calls in {last - first} s")
        say(", ".join(f"{count} {fault}" for fault, count in faults.items()))
        require(not +faults, "each tick must have one call")


if __name__ == "__main__":
    main()
