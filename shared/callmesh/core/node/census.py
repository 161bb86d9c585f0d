"""Counts what is open without reading it, and says what a full capability waits for."""

import heapq
from collections import Counter
from collections.abc import Iterable
from typing import cast

from callmesh.core.serving.lines import Lines
from callmesh.core.state.directory import Directory
from callmesh.core.state.indexes import time_in
from callmesh.core.state.observations import Census
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.turns import Share
from callmesh.core.state.world import World
from callmesh.protocol.messages import RunState
from callmesh.protocol.reports import Standing, TenantLoad, Wait

_DORMANT = "waiting", "held", "paused", "parked"
_MAX_WAITS = 5
_MAX_NAMED = 100
_MAX_COUNTED, _MAX_COUNTED_EACH = 20_000, 2000


def count_dormant(state: PartitionState, census: Census) -> None:
    for name, (count, _) in state.table.state.tallies.items():
        match name.split("/"):
            case ["run", status, capability] if status in _DORMANT:
                census.runs[capability, cast(RunState, status)] += count
            case ["job", "waiting", _]:
                census.outside_calls["waiting"] += count
            case ["line", "job", capability]:
                census.jobs[capability] += count


def note_waits_on_disk(lines: Lines, census: Census, now: float) -> None:
    for capability, line, _, entries in lines.waiting(1):
        if line == "job" and entries:
            census.note_wait(capability, now - time_in(entries[0].sort_key))


def loads_of_tenants(
    world: World, lines: Lines, in_memory: Iterable[tuple[str, Share, int]]
) -> list[TenantLoad]:
    """It counts only so much of what is on disk."""
    waiting: Counter[tuple[str, str | None]] = Counter()
    for capability, share, count in in_memory:
        waiting[capability, share.tenant] += count
    inexact, counted = set(), 0
    for capability, _, share, entries in lines.waiting(_MAX_COUNTED_EACH):
        waiting[capability, share.tenant] += len(entries)
        if len(entries) == _MAX_COUNTED_EACH:
            inexact.add((capability, share.tenant))
        if (counted := counted + len(entries)) >= _MAX_COUNTED:
            inexact.update(waiting)
            break
    running = world.tenants.running
    names = {
        (capability, tenant) for capability, tenant in (*waiting, *running) if tenant is not None
    }
    return [
        TenantLoad(
            capability=name[0],
            tenant=name[1],
            running=running[name],
            waiting=waiting[name],
            is_limited=world.tenants.is_limited(*name, world.now),
            is_exact=name not in inexact,
        )
        for name in heapq.nlargest(_MAX_NAMED, names, key=lambda n: (waiting[n] + running[n], n))
    ]


def waits_of(workflow: str, census: Census) -> list[Wait]:
    return [
        Wait(callee=callee, state=state, calls=count)
        for (caller, callee, state), count in census.calls.most_common()
        if caller == workflow and state != "held"  # a run that waits for a redrive takes no room
    ][:_MAX_WAITS]


def standing_of(census: Census, worker: str, directory: Directory) -> Standing:
    runs = Counter(census.outside_calls)
    for (_, status), count in census.runs.items():
        runs[status] += count
    unserved: Counter[str] = Counter()
    for (_, callee, _), count in census.calls.items():
        if directory.find(callee) is None:
            unserved[callee] += count
    named = dict(unserved.most_common(_MAX_NAMED))
    return Standing(worker=worker, runs=runs, unserved=named, full=census.full[:_MAX_NAMED])
