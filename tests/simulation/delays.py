"""Holds calls that are put off to their promises: none early, all begun, and no key held up."""

from simulation.violation import require

# Long after all other work has had time to begin.
LONG_DELAY_SECONDS = 1000


class Delays:
    def __init__(self, simulation):
        self._simulation, self._roots = simulation, simulation.people.roots
        self._not_before = {}  # by id
        self._begun = set()

    def on_request(self, request):
        if "not_before" in request:
            self._not_before[request["call_id"]] = request["not_before"]

    def on_begun(self, call_id):
        """One worker may end the delay and a slower one begin, so the fastest clock counts."""
        root, simulation = self._roots.get(call_id), self._simulation
        if call_id not in self._not_before or (root and root.retries):  # a retry begins at once
            return
        early = self._not_before[call_id] - simulation.log.now - simulation.skew
        require(early <= 0, "call", call_id, f"begins {early:.3f} s before its time")
        simulation.seen[f"delayed {'calls' if root else 'detached calls'} begun"] += 1
        self._begun.add(call_id)

    def check_all_begun(self):
        """How a client's call ends is checked with every other's."""
        never = self._not_before.keys() - self._begun - self._roots.keys()
        require(not never or self._simulation.may_blame_the_innocent, "these never begin:", never)
