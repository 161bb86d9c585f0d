"""Whether a partition's last owner may have read a record, and begun its work."""

from typing import Literal

from callmesh.protocol.records import Place, Record

# A worker that keeps up has committed whatever it read longer ago than this.
_UNCOMMITTED_SECONDS = 1.0

# When a record was written: just after the last owner's last commit, later, or after the takeover.
Age = Literal["oldest", "unread", "fresh"]


class Ages:
    def __init__(self) -> None:
        self.first_ends: dict[Place, int] = {}  # no earlier owner has seen a record past these
        self._first_written: dict[Place, float] = {}

    def of(self, record: Record) -> Age:
        place = record.place
        if place in self.first_ends and record.offset >= self.first_ends[place]:
            return "fresh"
        first = self._first_written.setdefault(place, record.timestamp)
        return "oldest" if record.timestamp <= first + _UNCOMMITTED_SECONDS else "unread"

    def drop(self, partition: int) -> None:
        for known in self.first_ends, self._first_written:
            for place in [place for place in known if place.partition == partition]:
                del known[place]
