"""How long a worker waits before it cuts a transaction.

Most of a transaction's cost is in the partitions that it writes to: a request and a marker for
each. So after a wide one the worker lets more gather, for as long again as that commit took. A
worker with little to do writes to few partitions, and never waits.
"""

# Nobody waits on job rows, early calls' rows or events, so their commit is delayed to batch them.
LAZY_SECONDS = 0.2
_LAZY_SECONDS_PER_PARTITION = 0.015
_MAX_LAZY_SECONDS = 0.9  # see `state/ages.py`

_NARROW = 8
_SPACING = 2  # from one cut to the next, in lengths of the commit
_MAX_PAUSE_SECONDS = 0.2


class Pacing:
    def __init__(self) -> None:
        self.lazy_seconds = LAZY_SECONDS
        self._cut_at = self._pause = 0.0

    def on_cut(self, partitions: int, now: float) -> None:
        """`partitions` counts those of every topic that the transaction writes to."""
        self._cut_at = now
        self._pause = _MAX_PAUSE_SECONDS if partitions > _NARROW else 0.0
        wide = partitions * _LAZY_SECONDS_PER_PARTITION
        self.lazy_seconds = min(max(LAZY_SECONDS, wide), _MAX_LAZY_SECONDS)

    def on_committed(self, now: float) -> None:
        self._pause = min(self._pause, _SPACING * max(now - self._cut_at, 0.0))

    def pause_left(self, now: float) -> float:
        """For a transaction that something waits on."""
        return max(min(self._cut_at + self._pause - now, self._pause), 0.0)
