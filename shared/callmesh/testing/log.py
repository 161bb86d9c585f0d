"""Kafka, as far as the core can tell: partitioned logs, and each group's offsets."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from callmesh.protocol.limits import MAX_LETTER_BYTES, MAX_RECORD_BYTES
from callmesh.protocol.messages import Request
from callmesh.protocol.names import Topics
from callmesh.protocol.records import Place, Record
from callmesh.testing.blobs import MemoryBlobs


class MemoryLog:
    def __init__(self, namespace: str, partitions: int) -> None:
        self.topics = Topics(namespace)
        self.partitions = partitions
        self.resized: dict[str, int] = {}  # the partitions of each service that has more
        self.cluster_id = "memory"
        self.deletions_kept_seconds = 600.0
        self._first_compacted: dict[tuple[str, int, int], float] = {}  # of each tombstone
        self.now = 1_767_225_600.0  # 2026-01-01, so that every run of a test sees the same times
        self.in_order: list[Record] = []
        # Requests that stayed in their worker, each with the count of records before it.
        self.stayed: list[tuple[int, Request]] = []
        self.committed: dict[tuple[str, str, int], int] = {}
        self.ahead: dict[tuple[str, str, int], tuple[int, str]] = {}  # with its offset
        self.floors: dict[tuple[str, int], int] = {}  # by service and partition
        self.missing_topics: set[str] = set()
        self.blobs: MemoryBlobs | None = None
        self._logs: defaultdict[tuple[str, int], list[Record]] = defaultdict(list)

    def append(self, records: Iterable[Record]) -> None:
        for record in records:
            limit = MAX_LETTER_BYTES if record.topic == self.topics.dlq else MAX_RECORD_BYTES
            if record.size > limit:
                raise ValueError(
                    f"a record of {record.size:,} bytes is over the limit of {limit:,}"
                )
            partition = record.partition
            if record.topic == self.topics.registry:
                partition = 0
            elif partition is None:
                partition = zlib.crc32(record.key or b"") % self.partitions
            log = self._logs[record.topic, partition]
            stored = record._replace(partition=partition, offset=end_of(log), timestamp=self.now)
            log.append(stored)
            self.in_order.append(stored)

    def note_stayed(self, requests: Iterable[Request]) -> None:
        self.stayed += [(len(self.in_order), request) for request in requests]

    def ahead_of(self, service: str, place: Place) -> str:
        """As an offset's metadata, it goes when that offset does."""
        offset, ahead = self.ahead.get((service, *place), (None, ""))
        return ahead if offset == self.committed.get((service, *place)) else ""

    def partitions_of(self, service: str) -> int:
        return self.resized.get(service, self.partitions)

    def partition(self, topic: str, partition: int) -> list[Record]:
        return self._logs[topic, partition]

    def read(self, topic: str) -> Iterator[Record]:
        """Every record of a topic, in the order of writing."""
        return (record for record in self.in_order if record.topic == topic)

    def compact(self, topic: str, partition: int) -> None:
        """Keeps the last record of each key, at its offset. The newest record always stays.

        As in Kafka, a tombstone goes once an earlier compaction has kept it for long enough.
        """
        log = self._logs[topic, partition]
        last = {record.key: record for record in log}

        def stays(record: Record) -> bool:
            if record.value is not None or record is log[-1]:
                return True
            since = self._first_compacted.setdefault((topic, partition, record.offset), self.now)
            return self.now - since < self.deletions_kept_seconds

        log[:] = [record for record in log if last[record.key] is record and stays(record)]


def end_of(log: list[Record]) -> int:
    return log[-1].offset + 1 if log else 0
