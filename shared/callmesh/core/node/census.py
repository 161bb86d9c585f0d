"""Counts what is open without reading it, and says what a full capability waits for."""

from collections import Counter
from typing import cast

from callmesh.core.state.directory import Directory
from callmesh.core.state.indexes import time_in
from callmesh.core.state.observations import Census
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.messages import RunState
from callmesh.protocol.reports import Standing, Wait

_DORMANT = "waiting", "held", "paused", "parked"
_MAX_WAITS = 5
_MAX_NAMED = 100


def count_dormant(state: PartitionState, census: Census) -> None:
    rows = state.table.state
    for name, (count, _) in rows.tallies.items():
        match name.split("/"):
            case ["run", status, capability] if status in _DORMANT:
                census.runs[capability, cast(RunState, status)] += count
            case ["job", "waiting", _]:
                census.outside_calls["waiting"] += count
            case ["line", "job", capability] if first := rows.first(name):
                census.jobs[capability] += count
                census.note_wait(capability, state.world.now - time_in(first.sort_key))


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
