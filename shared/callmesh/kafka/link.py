"""Sizes transactions by what the link to Kafka has been carrying.

A batch should take a quarter of the transaction's timeout, so that a slow moment does not fail it.
One step cannot be split, so a batch that is still too big gets a longer timeout. That is the
exception, because a dead worker's open transaction holds up its successor for as long.
"""

from callmesh.core.state.batch import MAX_BATCH_BYTES

_FIRST_BYTES_PER_SECOND = 2_000_000
_LEAST_BYTES_PER_SECOND = 50_000
# A smaller transaction's time is mostly round trips.
_LEAST_BATCH_BYTES = 256_000
_MARGIN = 4
_MAX_TIMEOUT_SECONDS = 300.0


class Link:
    def __init__(self, usual_timeout: float) -> None:
        self._usual_timeout = usual_timeout
        self._bytes_per_second = float(_FIRST_BYTES_PER_SECOND)

    @property
    def batch_bytes(self) -> int:
        fitting = int(self._bytes_per_second * self._usual_timeout / _MARGIN)
        return min(max(fitting, _LEAST_BATCH_BYTES), MAX_BATCH_BYTES)

    def timeout_for(self, size: int) -> float:
        expected = size / self._bytes_per_second
        if expected <= self._usual_timeout / 2:
            return self._usual_timeout
        return max(min(expected * _MARGIN, _MAX_TIMEOUT_SECONDS), self._usual_timeout)

    def note_commit(self, size: int, seconds: float) -> None:
        """Believes a slower link at once, and a faster one by halves."""
        if size >= _LEAST_BATCH_BYTES:
            measured = size / max(seconds, 0.001)
            self._believe(min(measured, (self._bytes_per_second + measured) / 2))

    def note_failure(self, size: int, timeout: float) -> None:
        """The link may have been too slow, so the same batch gets at least twice as long."""
        if size >= _LEAST_BATCH_BYTES:
            self._believe(min(self._bytes_per_second, size / timeout))

    def _believe(self, bytes_per_second: float) -> None:
        self._bytes_per_second = max(bytes_per_second, _LEAST_BYTES_PER_SECOND)
