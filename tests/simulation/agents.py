"""Decides how each execution of an agent's handler goes."""

import math
from collections import Counter

from callmesh.protocol.messages import Failure, Outcome
from callmesh.protocol.retry import Retry
from simulation.plans import answer
from simulation.services import ATTEMPT_TIMEOUT

_ERROR = Failure(kind="error", message="it broke", retryable=True)
_REFUSAL = Failure(kind="terminal", message="it refused")
_AWAY = Failure(kind="unavailable", message="it is away", retryable=True, retry_after=4)


class Agents:
    def __init__(self, rng, clock):
        self._rng = rng
        self._clock = clock
        self._back_at = rng.uniform(0, 30)
        self._executions = Counter()
        self.worked_on, self.guarded = set(), set()

    def run(self, request):
        """The seconds that the handler takes, and its outcome: None if it kills the worker."""
        if not request.is_early:  # or it only reads, and its step may have been rolled back
            self.worked_on.add(request.call_id)
        if request.capability == "guarded":
            self.guarded.add(request.call_id)
        self._executions[request.capability, request.input] += 1
        count = self._executions[request.capability, request.input]
        habit = "fine" if request.capability == "spare" else request.input.partition(":")[2]
        is_out = self._clock.elapsed < self._back_at
        seconds = self._rng.uniform(0, ATTEMPT_TIMEOUT / 2 if habit == "slow" else 0.2)
        allowed = request.budget and request.budget.amounts.get("tokens")
        usage = {"tokens": self._rng.randint(0, allowed)} if allowed else {}
        stamp = f"#{self._executions.total()}" if habit == "stamped" else ""
        success = Outcome(output=answer(request.capability, request.input) + stamp, usage=usage)
        if habit == "poison":
            return 0, None
        # A crash can use up a budgeted call's attempt unrun, and these must still end well.
        is_last_chance = request.budget and request.attempt >= Retry().attempts
        if habit in ("flaky", "hangs_once") and is_last_chance:
            return seconds, success
        if habit in ("hangs", "endless") or (habit == "hangs_once" and count == 1):
            return math.inf, success
        if habit == "broken" or (habit == "flaky" and count < 3) or (habit == "mended" and is_out):
            return seconds, Outcome(failure=_ERROR)
        if habit == "refuses":
            return seconds, Outcome(failure=_REFUSAL)
        return seconds, Outcome(failure=_AWAY) if habit == "away" and is_out else success
