"""What `callmesh doctor` says of open work: what is stuck or full, and what that waits for."""

from collections import Counter
from collections.abc import Iterator

from callmesh.core.state.directory import Directory
from callmesh.kafka.findings import Finding
from callmesh.kafka.inspector import Inspector
from callmesh.protocol.reports import Full, Standing, Wait
from callmesh.protocol.rows import CallRow, decode_row
from callmesh.views.runs import open_work

_HOW_IT_WAITS = {
    "unrouted": "which is paused, or which nobody serves",
    "unavailable": "which says that it is unavailable",
    "backoff": "which is failing",
    "unfunded": "for want of budget",
}


def check_runs(mesh: Inspector) -> Iterator[Finding]:
    directory = mesh.directory()
    census = mesh.census()
    standings = {each.worker: each for each in census.standings}
    standings["topics"] = _from_topics(mesh, census.down, directory)
    statuses: Counter[str] = Counter()
    unserved: Counter[str] = Counter()
    full: dict[str, list[Full]] = {}
    for standing in standings.values():
        statuses.update(standing.runs)
        unserved.update(standing.unserved)
        for each in standing.full:
            full.setdefault(each.capability, []).append(each)
    findings = [
        Finding(
            "runs",
            "problem",
            f"no service has ever offered {name}; calls waiting: {count:,}",
            "start its service, or correct the name in the workflow",
        )
        for name, count in unserved.items()
    ]
    findings += [_about_full(name, reported, directory) for name, reported in full.items()]
    findings += [
        Finding("runs", "warning", f"{count:,} {status}", f"callmesh runs list --status {status}")
        for status, count in statuses.items()
        if status in ("held", "parked") and count
    ]
    findings += [
        Finding("runs", "warning", f"new work waits while {name} reads its history", "wait for it")
        for name in census.reading_history
    ]
    yield from findings or [Finding("runs", "ok", f"{statuses.total():,} open, and none is stuck")]


def _from_topics(mesh: Inspector, services: list[str], directory: Directory) -> Standing:
    statuses: Counter[str] = Counter()
    unserved: Counter[str] = Counter()
    for home, rows in mesh.tables(services).items():
        statuses.update(view.status for view in open_work(*home, rows))
        calls = (decode_row(key, rows[key]) for key in rows if key.startswith("call/"))
        callees = (call.request.capability for call in calls if isinstance(call, CallRow))
        unserved.update(name for name in callees if directory.find(name) is None)
    return Standing(worker="", runs=statuses, unserved=unserved, full=[])


def _about_full(name: str, reported: list[Full], directory: Directory) -> Finding:
    active, queued = sum(each.active for each in reported), sum(each.queued for each in reported)
    detail = f"{name} is full, with {active:,} under way and {queued:,} queued on disk"
    mend, is_stuck = "if it lasts, add workers, or raise its concurrency or max_active_runs", False
    waits = (wait for each in reported for wait in each.waits)
    if wait := max(waits, key=lambda wait: wait.calls, default=None):
        why = _why(wait, directory)
        detail += f"; its runs wait for {wait.callee}" + (f", {why}" if why else "")
        is_stuck = why is not None and wait.state != "unfunded"
        mend = (
            f"see to {wait.callee}" if is_stuck else f"if it lasts, give {wait.callee} more workers"
        )
    elif name in directory.paused:
        mend = f"callmesh agents resume {name}"
    elif queued and active < queued:
        mend = f"see what they wait for: callmesh runs list --capability {name}"
    if any(each.holds_up_others for each in reported):
        detail += "; the rest of its service takes no new work either"
    return Finding("runs", "problem" if is_stuck else "warning", detail, mend)


def _why(wait: Wait, directory: Directory) -> str | None:
    server = directory.find(wait.callee)
    if server and server.service in directory.silent:
        return f"whose service, {server.service}, is down"
    return _HOW_IT_WAITS.get(wait.state)
