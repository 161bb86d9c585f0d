"""Records that are polled but not yet handled. Their offsets are not committed."""

from collections import deque

from callmesh.protocol.records import Record

HIGH_RECORDS = 2000
HIGH_BYTES = 8_000_000


class RecordQueue:
    """Reports itself crowded from a high mark down to half of it, so that pausing is rare."""

    def __init__(self) -> None:
        self._records: deque[Record] = deque()
        self._bytes = 0
        self.crowded = False

    def __len__(self) -> int:
        return len(self._records)

    def put(self, record: Record) -> None:
        self._records.append(record)
        self._bytes += len(record.value or b"")
        if len(self._records) >= HIGH_RECORDS or self._bytes >= HIGH_BYTES:
            self.crowded = True

    def take(self) -> Record:
        record = self._records.popleft()
        self._bytes -= len(record.value or b"")
        if len(self._records) <= HIGH_RECORDS // 2 and self._bytes <= HIGH_BYTES // 2:
            self.crowded = False
        return record
