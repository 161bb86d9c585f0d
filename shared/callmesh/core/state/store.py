"""An ordered store on disk, and the buffer that keeps uncommitted writes out of it.

Kafka is the truth, so the store may hold only what Kafka has committed. A write waits in the
buffer, where reads see it, until its transaction commits. If it reached the store sooner, a worker
that died in that commit would start again from rows that never happened.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from typing import Protocol

Writes = dict[str, bytes | None]  # None deletes


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def keys(self, start: str, stop: str) -> Iterator[str]:
        """In order, from `start` up to but not including `stop`."""

    def write(self, writes: Mapping[str, bytes | None]) -> None:
        """All of them or none, even if the process dies."""

    def clear(self, start: str, stop: str) -> None: ...


class WriteBuffer:
    """It holds two cuts at most: the one being committed, and the next."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.uncut: Writes = {}
        self._unflushed: Writes = {}
        self._in_order: list[str] | None = None  # sorted only when a scan needs it

    def get(self, key: str) -> bytes | None:
        return self._unflushed[key] if key in self._unflushed else self.store.get(key)

    def set(self, key: str, value: bytes | None) -> None:
        if self._in_order is not None and key not in self._unflushed:
            insort(self._in_order, key)
        self._unflushed[key] = self.uncut[key] = value

    def keys(self, start: str, stop: str) -> Iterator[str]:
        """Take what you need of it before the next write."""
        if self._in_order is None:
            self._in_order = sorted(self._unflushed)
        in_order, unflushed = self._in_order, self._unflushed
        places = range(bisect_left(in_order, start), bisect_left(in_order, stop))
        stored = self.store.keys(start, stop)
        if not places:
            return stored
        return heapq.merge(
            (key for key in stored if key not in unflushed),
            (in_order[at] for at in places if unflushed[in_order[at]] is not None),
        )

    def cut(self) -> Writes:
        writes, self.uncut = self.uncut, {}
        return writes

    def flush(self, writes: Writes) -> None:
        """If the store fails, reads still see everything."""
        self.store.write(writes)
        self._unflushed, self._in_order = dict(self.uncut), None
