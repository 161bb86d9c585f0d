"""Sends the requests and replies for one worker to one of its partitions.

librdkafka makes a request for each partition that it writes to, and a broker's cost follows the
requests. So each worker's heartbeat lists its partitions, and a sender with several records for
them writes all to the lowest: their carrier. A header names the partition that each is for.

A list may be out of date. A worker that reads a record for a partition which it does not own passes
it on, so that costs only time. But the record can then be overtaken, so only a `Loose` one is
ever carried.
"""

from collections import Counter
from collections.abc import Sequence

from callmesh.protocol.headers import FOR_PARTITION
from callmesh.protocol.names import Topics
from callmesh.protocol.records import Record, without_header

# A little over the time between heartbeats. A dead worker's backlog is then spread as usual.
_BELIEVED_SECONDS = 4.0


class Loose(Record):
    """A record whose order among the others of its partition does not matter."""

    __slots__ = ()


class Carriers:
    def __init__(self) -> None:
        # By service and partition: its carrier, and when that was said.
        self._known: dict[str, dict[int, tuple[int, float]]] = {}

    def note(self, service: str, partitions: Sequence[int], at: float) -> None:
        """One worker has said that it owns these."""
        if partitions:
            said = min(partitions), at
            self._known.setdefault(service, {}).update(dict.fromkeys(partitions, said))

    def bundle(self, records: list[Record], topics: Topics, now: float) -> list[Record]:
        if len(records) < 2 or not self._known:
            return records
        known = {
            topic: self._known.get((topics.split(topic) or ("",))[0], {})
            for topic in {record.topic for record in records}
        }
        carriers: list[tuple[str, int] | None] = []
        for record in records:
            said = known[record.topic].get(record.partition or 0) if type(record) is Loose else None
            is_believed = said and abs(now - said[1]) < _BELIEVED_SECONDS
            carriers.append((record.topic, said[0]) if said and is_believed else None)
        counts = Counter(carriers)
        return [
            _carried(record, carrier[1]) if carrier and counts[carrier] > 1 else record
            for record, carrier in zip(records, carriers, strict=True)
        ]


def _carried(record: Record, carrier: int) -> Record:
    topic, partition, key, value, headers, _, _ = record
    if partition is None or partition == carrier:
        return record
    return Record(topic, carrier, key, value, [*headers, (FOR_PARTITION, b"%d" % partition)])


def carried_for(record: Record, partitions: int) -> int | None:
    """The partition that its sender meant it for, if that is not simply where it was written."""
    text = record.header(FOR_PARTITION)
    number = int(text) if text and len(text) <= 4 and text.isdigit() else partitions
    return number if number < partitions else None


def sent_on(record: Record, partition: int) -> Record:
    """For a record whose work has moved, so that the header must not bring it back."""
    return without_header(record, FOR_PARTITION)._replace(partition=partition)
