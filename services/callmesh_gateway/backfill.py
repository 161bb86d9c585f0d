"""Fills in the index's gaps, a little at a time: open work first, and then newest to oldest.

Kafka is only read forwards. So a window at the end of a gap is read into memory, in another thread,
and is then indexed in slices from its newest record back. There is one window at a time.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from callmesh.protocol.records import Place
from callmesh_gateway.index import gaps
from callmesh_gateway.index.rows import changelog_of
from callmesh_gateway.index.writer import Writer
from callmesh_gateway.older_records import MAX_WINDOW_RECORDS, Window
from callmesh_gateway.viewers import MAX_VIEWERS

log = logging.getLogger("callmesh.gateway")

_SLICE_RECORDS = 250  # a new record waits for at most one slice
_FIRST_WINDOW_OFFSETS = 1000
_MAX_GROWTH = 4
_RETRY_SECONDS = 2.0


@dataclass(frozen=True)
class Wishes:
    """What viewers wait for. Any thread may add to it, and a viewer repeats a wish that is lost."""

    partitions: deque[Place] = field(default_factory=lambda: deque(maxlen=MAX_VIEWERS))
    trees: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_VIEWERS))


class _Reading(NamedTuple):
    place: Place
    end: int
    window: Future[Window]


class Backfill:
    """It keeps nothing that matters: a new one goes on from the gaps that the index records."""

    def __init__(
        self, writer: Writer, wishes: Wishes, read: Callable[[Place, range], Future[Window]]
    ) -> None:
        self._writer = writer
        self._wishes = wishes
        self._read = read
        self._reading: _Reading | None = None
        self._slices: list[tuple[Place, Window]] = []  # oldest first
        self._spans: dict[Place, int] = {}  # how many offsets to read next time
        self._retry_at: dict[Place, float] = {}
        self._granted_wish = False
        self._is_done = False

    def step(self) -> bool:
        """Indexes at most one slice, and never waits for Kafka. Whether there is more to do now."""
        if self._is_done:
            return False
        if wished := {self._wishes.trees.popleft() for _ in range(len(self._wishes.trees))}:
            self._writer.mark(wished, MAX_WINDOW_RECORDS)
        if self._reading:
            if not self._reading.window.done():
                return False
            self._cut(self._reading)
            self._reading = None
        if self._slices:
            place, window = self._slices.pop()
            self._writer.fill(place, *window)
            return True
        return self._begin_next()

    def _begin_next(self) -> bool:
        db, now = self._writer.db, time.monotonic()
        if ready := [gap for gap in gaps.every(db) if self._retry_at.get(gap.place, now) <= now]:
            place, offsets, _ = self._choose(ready)
            offsets = offsets[-self._spans.get(place, _FIRST_WINDOW_OFFSETS) :]
            self._reading = _Reading(place, offsets.stop, self._read(place, offsets))
        elif roots := gaps.trees_to_mark(db, self._writer.topics.events, _SLICE_RECORDS):
            self._writer.mark(roots, _SLICE_RECORDS)
            return True
        else:
            self._is_done = not gaps.every(db)
        return False

    def _choose(self, ready: list[gaps.Gap]) -> gaps.Gap:
        """Viewers get every other window at most, so that they cannot hold up the open work."""
        wishes = self._wishes.partitions
        wished = set() if self._granted_wish else {wishes.popleft() for _ in range(len(wishes))}
        awaited = [gap for gap in ready if gap.place in wished]
        self._granted_wish = bool(awaited)
        return max(awaited or ready, key=self._urgency)

    def _urgency(self, gap: gaps.Gap) -> tuple[bool, float]:
        changelog = changelog_of(self._writer.topics, gap.place.topic)
        is_open_work = changelog is not None and changelog.lane == "state"
        return is_open_work, math.inf if gap.time is None else gap.time

    def _cut(self, reading: _Reading) -> None:
        place = reading.place
        if error := reading.window.exception():
            log.warning("older records of %s are not being indexed: %s", place.topic, error)
            self._retry_at[place] = time.monotonic() + _RETRY_SECONDS
            return
        start, records = reading.window.result()
        # Compaction leaves offsets without records, and large records cut a window short.
        growth = 0.8 * MAX_WINDOW_RECORDS / max(len(records), 1)
        is_full = reading.end - start < self._spans.get(place, _FIRST_WINDOW_OFFSETS)
        self._spans[place] = math.ceil(
            (reading.end - start) * min(growth, 1 if is_full else _MAX_GROWTH)
        )
        for first in range(0, len(records) or 1, _SLICE_RECORDS):
            some = records[first : first + _SLICE_RECORDS]
            self._slices.append((place, Window(some[0].offset if first else start, some)))
