"""Looks inside the workers once all work has ended, for anything that they still hold."""

from callmesh.core.state.table import apply_change
from simulation.auditor import require


def check_idle(worker):
    core = worker.host.core
    scheduler = core._scheduler
    held = {
        "load": sum(abs(partition.runs.load.runs) for partition in core._partitions.values()),
        "runs": sum(len(partition.runs._open) for partition in core._partitions.values()),
        "instances": len(core._instances._live),
        "bytes of jobs": scheduler._open_bytes,
        "jobs": sum(abs(agent.open_jobs) for agent in scheduler._agents.values()),
        "slots": sum(abs(agent.slots_used) for agent in scheduler._agents.values()),
        "calls behind breakers": sum(len(b._waiting) for b in core._breakers._breakers.values()),
    }
    require(not any(held.values()), worker.name, "has nothing to do, and still holds", held)


def check_empty(log, group):
    owners = {number: w for w in group.alive for number in w.host.table.partitions}
    for number in range(log.partitions):
        rows = {}
        for record in log.partition(log.topics.of(group.service.name, "state"), number):
            apply_change(rows, record.key, record.value)
        left = [key for key in rows if key != "owner" and not key.startswith("source/")]
        require(not left, "these rows of", group.service.name, "never expire:", left)
        worker = owners[number]
        require(worker.host.table.partitions[number] == rows, worker.name, "differs from its log")
        require(worker.host.core.next_due() is None, worker.name, "still has a timer")
