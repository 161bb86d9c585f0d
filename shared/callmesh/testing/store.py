"""A worker's disk, in memory."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping


class MemoryStore:
    def __init__(self, values: Mapping[str, bytes] | None = None) -> None:
        self.values = dict(values or {})
        self._keys = sorted(self.values)

    def get(self, key: str) -> bytes | None:
        return self.values.get(key)

    def keys(self, start: str, stop: str) -> Iterator[str]:
        places = range(bisect_left(self._keys, start), bisect_left(self._keys, stop))
        return (self._keys[place] for place in places)

    def write(self, writes: Mapping[str, bytes | None]) -> None:
        for key, value in writes.items():
            if value is not None:
                if key not in self.values:
                    insort(self._keys, key)
                self.values[key] = value
            elif self.values.pop(key, None) is not None:
                del self._keys[bisect_left(self._keys, key)]

    def clear(self, start: str, stop: str) -> None:
        self.write(dict.fromkeys(self.keys(start, stop)))
