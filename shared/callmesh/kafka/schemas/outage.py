"""Waiting for a Schema Registry that is down: how long between tries, and what to log."""

import logging
import random
import time

log = logging.getLogger("callmesh.worker")

_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 5.0
_REMINDER_SECONDS = 60.0


class RegistryDown(Exception):
    """It did not answer, or asked for patience. The same request may work later."""


class Outage:
    """`effect` and `relief` say in the log what waits, and that it goes on."""

    def __init__(self, effect: str, relief: str) -> None:
        self._effect, self._relief = effect, relief
        self._said_at: float | None = None
        self._pause = _FIRST_PAUSE_SECONDS

    @property
    def is_on(self) -> bool:
        return self._said_at is not None

    def note(self, error: RegistryDown) -> float:
        """Returns the seconds to wait before the next try."""
        now = time.monotonic()
        if self._said_at is None or now - self._said_at > _REMINDER_SECONDS:
            self._said_at = now
            log.warning("%s: %s", self._effect, error)
        pause, self._pause = self._pause, min(2 * self._pause, _MAX_PAUSE_SECONDS)
        return pause * random.uniform(0.5, 1)

    def end(self) -> None:
        if self.is_on:
            log.info("%s: the Schema Registry answers", self._relief)
            self.forget()

    def forget(self) -> None:
        self._said_at, self._pause = None, _FIRST_PAUSE_SECONDS
