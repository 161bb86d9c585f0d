"""Circuit breakers: one for each capability that this worker's runs call."""

from collections.abc import Callable

from callmesh.core.state.world import World
from callmesh.protocol.messages import Failure

FAILURES_TO_OPEN = 5
TRIAL_SECONDS = 10.0

_SIGNS_OF_TROUBLE = {"error", "attempt_timeout", "unavailable", "timeout", "crashed"}


class Breaker:
    """Opens after failures in a row, lets one trial through at a time, and closes on a success.

    While it is open, calls with a fallback use that. Calls that were told "unavailable" line up
    behind it, so an outage costs one request per trial and not one per waiting call.
    """

    def __init__(self, world: World, capability: str) -> None:
        self._world = world
        self._timer = (None, "trial", capability)
        self._failures = 0
        self._pause = TRIAL_SECONDS
        self._trial_at = 0.0
        self._waiting: dict[str, Callable[[], None]] = {}

    @property
    def is_open(self) -> bool:
        return self._failures >= FAILURES_TO_OPEN

    @property
    def refuses(self) -> bool:
        return self.is_open and self._world.now < self._trial_at

    def note_request(self) -> None:
        if self.is_open and not self.refuses:
            self._trial_at = self._world.now + self._pause

    def note_outcome(self, failure: Failure | None) -> None:
        if failure is not None and failure.kind in _SIGNS_OF_TROUBLE:
            self._failures += 1
            wanted = TRIAL_SECONDS if failure.retry_after is None else failure.retry_after
            self._pause = min(max(wanted, 0.05), TRIAL_SECONDS)
            self._trial_at = self._world.now + self._pause
            self._arm()
        elif self._failures:
            self._failures = 0
            self._arm()

    def wait(self, call_id: str, send: Callable[[], None]) -> None:
        self._waiting[call_id] = send
        self._arm()

    def forget(self, call_id: str) -> None:
        self._waiting.pop(call_id, None)

    def _arm(self) -> None:
        when = self._trial_at if self.is_open else self._world.now
        self._world.timers.set(self._timer, when if self._waiting else None, self._release_one)

    def _release_one(self) -> None:
        if self._waiting and not self.refuses:
            self._waiting.pop(next(iter(self._waiting)))()
        self._arm()


class Breakers:
    """At most one for each capability that was ever registered."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._breakers: dict[str, Breaker] = {}

    @property
    def open(self) -> list[str]:
        return [capability for capability, breaker in self._breakers.items() if breaker.is_open]

    def __getitem__(self, capability: str) -> Breaker:
        if capability not in self._breakers:
            if self._world.directory.find(capability) is None:
                return Breaker(self._world, capability)  # names that nobody serves are unbounded
            self._breakers[capability] = Breaker(self._world, capability)
        return self._breakers[capability]
