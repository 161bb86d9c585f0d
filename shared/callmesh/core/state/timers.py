"""Deadlines in time order.

Every timer follows from a row, and is set again when its row is restored. One that did not would
be lost in a takeover, and its work would wait for ever.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable

# The first item is the partition, or None for a timer of the whole worker.
TimerId = tuple[int | None, str, Hashable]

# After a takeover, timers wait for the replies that came meanwhile, but not for ever.
CATCH_UP_SECONDS = 5.0
HISTORY_POLL_SECONDS = 0.1  # for work that cannot go on until the history is read
_SLACK = 1024


class Timers:
    def __init__(self) -> None:
        self._set: dict[TimerId, tuple[float, int, Callable[[], object]]] = {}
        self._heap: list[tuple[float, int, TimerId]] = []
        self._numbers = itertools.count()

    def set(self, timer: TimerId, when: float | None, fire: Callable[[], object]) -> None:
        """Sets or moves a timer. No time clears it."""
        if when is None:
            self.clear(timer)
            return
        number = next(self._numbers)
        self._set[timer] = when, number, fire
        heapq.heappush(self._heap, (when, number, timer))
        # Most timers are cleared long before they are due, and would pile up in the heap.
        if len(self._heap) > 2 * len(self._set) + _SLACK:
            self._rebuild()

    def clear(self, timer: TimerId) -> None:
        self._set.pop(timer, None)

    def clear_kinds(self, partition: int, kinds: Iterable[str], name: Hashable) -> None:
        timers = self._set
        for kind in kinds:
            if (partition, kind, name) in timers:
                del timers[partition, kind, name]

    def when(self, timer: TimerId) -> float | None:
        return self._set[timer][0] if timer in self._set else None

    def drop(self, partition: int) -> None:
        self._set = {timer: item for timer, item in self._set.items() if timer[0] != partition}
        self._rebuild()

    def is_due(self, now: float) -> bool:
        heap = self._heap
        if not heap or heap[0][0] > now:
            return False
        when = self.next_due()
        return when is not None and when <= now

    def next_due(self) -> float | None:
        while self._heap:
            when, number, timer = self._heap[0]
            if timer in self._set and self._set[timer][1] == number:
                return when
            heapq.heappop(self._heap)
        return None

    def fire_next(self, now: float) -> bool:
        if not self.is_due(now):
            return False
        _, _, fire = self._set.pop(heapq.heappop(self._heap)[2])
        fire()
        return True

    def fire_if_due(self, timer: TimerId, now: float) -> None:
        """Ahead of its turn."""
        if (when := self.when(timer)) is not None and when <= now:
            self._set.pop(timer)[2]()

    def _rebuild(self) -> None:
        self._heap = [(when, number, timer) for timer, (when, number, _) in self._set.items()]
        heapq.heapify(self._heap)
