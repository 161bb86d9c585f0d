"""Has handlers take steps, and holds workers to the promise that a committed step stands."""

import zlib

from callmesh.core.agents.job import job_key
from callmesh.core.calling.open_calls import call_key
from callmesh.protocol.rows import decode_row
from callmesh.protocol.steps import StepRow
from simulation.violation import require

_STEPS = 4


class Steps:
    """Handlers of every third input take them, beside whatever else they do."""

    def __init__(self, simulation, *, is_on):
        self._is_on = is_on
        self._simulation = simulation
        self._running = {}  # by execution: its worker, its request, and its line of steps
        self._committed = {}  # by call and place: the execution that was told so

    def on_begun(self, worker, begin):
        request = begin.requests[0]
        if self._is_on and begin.earlier is not None and not zlib.crc32(request.input.encode()) % 3:
            line = [StepRow.parse(value) for value in begin.earlier.steps]
            writers = [None, *(step.execution for step in line)]
            require([step.after for step in line] == writers[:-1], "a mixed line of steps", line)
            self._simulation.seen["steps replayed"] += len(line)
            self._running[begin.execution] = worker, request, line
            self._go_on(begin.execution)

    def on_kept(self, execution, count):
        if execution not in self._running:
            return
        worker, request, line = self._running[execution]
        # A client's call that has failed for good loses its steps, and may then be redriven.
        scope = request.revision if request.parent else request.turn
        call = request.capability, request.call_id, request.early_digest, scope
        for step in line[:count]:
            first = self._committed.setdefault((call, step.place), step.execution)
            is_fine = first == step.execution or self._has_ended(request)
            require(is_fine, call, "has two steps at", step.place, "by", first, "and", execution)
        self._simulation.seen["steps kept"] += 1
        self._simulation.seen["steps kept away"] += bool(worker.host.core._away)
        if count == len(line):
            self._go_on(execution)

    def on_ended(self, execution):
        self._running.pop(execution, None)

    def _has_ended(self, request):
        """Its steps have then gone, and a copy of its request can still run it again."""
        for record in self._simulation.log.in_order:
            key = record.key or b""
            if key == call_key(request.call_id).encode() and record.value is None:
                return True
            if key == job_key(request).encode() and record.value:
                outcome = decode_row("", record.value).outcome
                if outcome and not (outcome.failure and request.parent):
                    return True
        return False

    def _go_on(self, execution):
        worker, _, line = self._running[execution]
        if len(line) < _STEPS:
            worker.later(self._simulation.rng.choice([0, 0.05, 1]), self._take, execution)

    def _take(self, execution):
        if execution not in self._running:
            return
        worker, request, line = self._running[execution]
        for _ in range(self._simulation.rng.choice([1, 1, 2])):
            after = line[-1].execution if line else None
            about = {"call_id": request.call_id, "turn": request.turn, "execution": execution}
            line.append(StepRow(name=f"step {len(line)}", place=len(line), after=after, **about))
            worker.node.on_steps(execution, line[-1:])
        worker.wake()
