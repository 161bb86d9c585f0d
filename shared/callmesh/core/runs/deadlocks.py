"""Finds runs that wait on each other's keys, by sending a probe along what each waits for.

A queued run waits for the holder of its key, and a begun run for the workflows that it has called.
A circle always closes with a newly queued run, so only such a run sends probes, and only at first.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from callmesh.core.calling.calls import Calls
from callmesh.core.runs.keys import Keys
from callmesh.core.runs.residency import Residency
from callmesh.core.runs.run import Run
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.limits import MAX_DEADLOCK_LENGTH
from callmesh.protocol.messages import DeadlockProbe, Failure
from callmesh.protocol.names import digest
from callmesh.protocol.values import clip

_PROBE_AFTER_SECONDS = (1.0, 10.0, 100.0)
_MAX_REMEMBERED = 10_000
_MAX_NAME_BYTES = 200


class Deadlocks:
    def __init__(
        self,
        state: PartitionState,
        keys: Keys,
        calls: Calls,
        residency: Residency,
        fail: Callable[[Run, Failure], None],
    ) -> None:
        self._state = state
        self._keys = keys
        self._calls = calls
        self._residency = residency
        self._fail = fail
        # Many runs wait for one holder, and a probe must not multiply by all the ways to it.
        self._visited: OrderedDict[tuple[str, str], None] = OrderedDict()

    def watch(self, run: Run, probes_sent: int = 0) -> None:
        called = run.row.request.parent is not None
        if called and not self._keys.is_first(run) and probes_sent < len(_PROBE_AFTER_SECONDS):
            when = self._state.world.now + _PROBE_AFTER_SECONDS[probes_sent]
            self._state.set_timer("probe", run.key, when, partial(self._send, run, probes_sent))

    def follow(self, run: Run, probe: DeadlockProbe) -> None:
        queued = not self._keys.is_first(run)
        if queued and probe.origin == _rank(run):
            circle = " waits for ".join([*probe.path, "the first"])
            message = f"these runs wait on each other's keys: {circle}"
            self._fail(run, Failure(kind="deadlock", message=message, may_have_happened=False))
        # Only the youngest waiter's probe goes all the way round, so only that run fails.
        elif not queued or probe.origin > _rank(run):
            self._pass_on(run, probe)

    def _send(self, run: Run, probes_sent: int) -> None:
        if not self._keys.is_first(run):
            self.watch(run, probes_sent + 1)
            probe = DeadlockProbe(
                capability=run.id[0],
                call_id=run.id[1],
                probe_id=digest(run.key, self._state.world.now),
                origin=_rank(run),
                path=[],
            )
            self._pass_on(run, probe)
        self._residency.waiting.weigh(run)  # after its last probe, it can leave memory

    def _pass_on(self, run: Run, probe: DeadlockProbe) -> None:
        is_first = self._keys.is_first(run)
        holder = run if is_first else self._residency.load(self._keys.holder(run) or "") or run
        path = [*probe.path, *map(_name, dict.fromkeys([run, holder]))]
        if (probe.probe_id, holder.key) in self._visited or len(path) > MAX_DEADLOCK_LENGTH:
            return
        self._visited[probe.probe_id, holder.key] = None
        if len(self._visited) > _MAX_REMEMBERED:
            self._visited.popitem(last=False)
        self._calls.tell_children(holder.id, replace(probe, path=path))


def _rank(run: Run) -> tuple[float, str, str]:
    return run.row.revised_at or run.row.accepted_at, *run.id


def _name(run: Run) -> str:
    key = run.row.request.key
    return clip(" ".join(run.id) + ("" if key is None else f" (key {key})"), _MAX_NAME_BYTES)
