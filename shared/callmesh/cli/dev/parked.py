"""Tells the developer which open runs the code that now serves does not fit."""

from callmesh.cli.dev.messages import Checked
from callmesh.cli.output import counted, say, shorten

_MAX_LISTED = 5
_MAX_REASON = 400


class ParkedRuns:
    """Remembers the last report, so that each one gives only what the latest change did."""

    def __init__(self, target: str, flags: str) -> None:
        self._target, self._flags = target, flags
        self._before: set[tuple[str, str]] = set()

    def forget(self) -> None:
        self._before = set()

    def report(self, service: str, checked: Checked) -> None:
        problems = {run: why for run, why in checked.problems.items() if why}
        before, self._before = self._before, set(problems)
        if freed := before - problems.keys():
            say(f"{service}: no longer parked: {counted(len(freed), 'run')}")
        if still := before & problems.keys():
            say(f"{service}: still parked by an earlier change: {counted(len(still), 'run')}")
        if not (new := sorted(problems.keys() - before)):
            return
        total = counted(len(checked.problems), "open run")
        say(f"{service}: the new code parks {len(new):,} of {total}:")
        for capability, run_id in new[:_MAX_LISTED]:
            say(f"  {capability} {run_id}: {shorten(problems[capability, run_id], _MAX_REASON)}")
        if len(new) > _MAX_LISTED:
            command = f"callmesh replay-check {self._target}{self._flags}"
            say(f"  and {len(new) - _MAX_LISTED:,} more: {command}")
        say("  They lose nothing, and go on if you undo the change, or keep the old workflow")
        say("  beside a new one with a higher `version`.")
        say(f"  To end one: callmesh runs cancel RUN --force{self._flags}")
