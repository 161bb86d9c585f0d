"""How far a worker has come in one partition, when it takes records out of their order.

The group's offset is that of the first record which is yet to be taken. The later ones that have
been taken are ranges of offsets, which are committed with it as its metadata. So a new owner reads
from the offset, passes over those ranges, and takes every record once.
"""

import itertools
import math
from bisect import bisect_left, bisect_right


class Position:
    def __init__(self, offset: int, ahead: str = "") -> None:
        self.offset = offset
        # Each range's first offset and the one after its last, in order. None touches another.
        self._edges = (
            [*itertools.accumulate(map(int, ahead.split(",")), initial=offset)][1:] if ahead else []
        )

    @property
    def ahead(self) -> str:
        """The lengths of a gap, a range, a gap, and so on."""
        return ",".join(str(b - a) for a, b in itertools.pairwise([self.offset, *self._edges]))

    @property
    def most_characters(self) -> float:
        """Of `ahead`, without writing it: numbers with a given sum are longest when all equal."""
        if not (count := len(self._edges)):
            return 0
        return count * (2 + math.log10((self._edges[-1] - self.offset) / count))

    def has_taken(self, offset: int) -> bool:
        return offset < self.offset or bisect_right(self._edges, offset) % 2 == 1

    def take_ahead(self, start: int, end: int) -> None:
        """`start` is just past the record before, so that transactions' markers leave no gap."""
        first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
        self._edges[first:last] = [start] * (first % 2 == 0) + [end] * (last % 2 == 0)

    def move_to(self, offset: int) -> None:
        """All before it has been taken."""
        self.offset = max(self.offset, offset)
        while self._edges and self._edges[0] <= self.offset:
            self.offset = max(self.offset, self._edges[1])
            del self._edges[:2]
