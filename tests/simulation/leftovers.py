"""Looks inside the workers once all work has ended, for anything that they still hold."""

from callmesh.core.state.table import apply_change
from callmesh.testing.host import MemoryHost
from simulation.violation import require


def check_idle(worker):
    core = worker.host.core
    agents, room = core._scheduler._agents.values(), core._room
    partitions = core._partitions.values()
    held = {
        "places": len(room._places) + sum(map(abs, room._active_bytes.values())),
        "resting runs": len(room._resting) + room._resting_bytes + len(room.queued),
        "runs": sum(len(partition.runs._residency.runs) for partition in partitions),
        "calls": sum(len(partition.runs.calls.open._sizes) for partition in partitions),
        "waiters on keys": sum(len(p.runs._residency.waiting._awaited) for p in partitions),
        "instances": len(core._shared.instances._live) + core._shared.instances._bytes,
        "runs' big values": len(core._shared.instances._with_big),
        "transfers": len(core._world.transfers._let_in) + len(core._world.transfers._waiting),
        "jobs": sum(abs(agent.open_jobs) + abs(agent.open_bytes) for agent in agents),
        "errands": len(core._away._errands),
        "steps": len(core._keeping._uncommitted),
        "suspects": len(core._scheduler.suspects) + len(core._scheduler.suspects._on_trial),
        "slots": sum(abs(agent.slots_used) for agent in agents),
        "calls behind breakers": sum(len(b._waiting) for b in core._breakers._breakers.values()),
        "shares set aside": list(core._world.holds._held),
        "tenants' places": dict(core._world.tenants.running),
        "tenants' rates": list(core._world.tenants._next_starts),
        "records read ahead": sum(len(t) + len(t._keys) for t in core.new_work.topics.values()),
        "lines": list(core._lines._ready),
        "full capabilities": core.full_capabilities,
    }
    require(not any(held.values()), worker.name, "has nothing to do, and still holds", held)


def check_store(worker):
    """It must have just what a worker with no disk would build, and that must be the whole log."""
    host = worker.host
    if worker.state != "serving" or worker.node.commit_within is not None or worker.is_committing:
        return
    fresh = MemoryHost(host.service, host.log, "fresh", has_history=host.table.has_history)
    fresh.begin_reading(host.table.partitions)
    for part in list(fresh.unread):
        fresh.read(part)
    for number, partition in host.table.partitions.items():
        require(_stored(host, number) == _stored(fresh, number), worker.name, "has a wrong store")
        for changelog in "state", "history":
            rows = dict(partition.items(changelog))
            whole = _fold(host.log, host.service.name, changelog, number)
            require(rows == whole, worker.name, "differs from its", changelog)
            rebuilt = fresh.table.partitions[number].rows(changelog)
            require(partition.rows(changelog).tallies == rebuilt.tallies, worker.name, "miscounts")


def check_empty(log, group):
    for number in range(group.partitions):
        for changelog in "state", "history":
            rows = _fold(log, group.service.name, changelog, number)
            left = [key for key in rows if key != "owner" and not key.startswith("source/")]
            require(not left, "these rows of", group.service.name, "never expire:", left)
    for worker in group.alive:
        check_store(worker)
        require(worker.node.next_due() is None, worker.name, "still has a timer")


def _fold(log, service, changelog, number):
    rows = {}
    for record in log.partition(log.topics.of(service, changelog), number):
        apply_change(rows, record.key, record.value)
    return rows


def _stored(host, number):
    values = host.store.values.items()
    return {
        k: v for k, v in values if k.startswith(f"{number:03}") and not k.endswith("checkpoint")
    }
