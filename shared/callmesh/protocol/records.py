"""A Kafka record, free of any client library."""

from collections.abc import Sequence
from typing import NamedTuple

Headers = Sequence[tuple[str, bytes | None]]

# Generous allowances for the lengths and checksums around a record and each of its headers.
_RECORD_OVERHEAD = 128
_HEADER_OVERHEAD = 10

SEALED = b"\xcaCM1"  # begins an encrypted value. No JSON or UTF-8 can begin so.
CANNOT_BE_OPENED = "cannot be decrypted: it is altered, or its data key is not in the blob store"


class TopicChanged(Exception):
    """A topic was grown, compacted too soon, or deleted, under a running worker."""


class Place(NamedTuple):
    topic: str
    partition: int


class Record(NamedTuple):
    topic: str
    partition: int | None  # None leaves the choice to the key
    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    offset: int = -1
    timestamp: float = 0.0

    @property
    def place(self) -> Place:
        return Place(self.topic, self.partition or 0)

    def header(self, name: str) -> bytes | None:
        """The last header of that name, as Kafka's own clients read it."""
        for key, value in reversed(self.headers):
            if key == name:
                return value
        return None

    @property
    def size(self) -> int:
        _, _, key, value, headers, _, _ = self
        size = _RECORD_OVERHEAD + len(key or b"") + len(value or b"")
        for name, value in headers:
            size += _HEADER_OVERHEAD + len(name.encode()) + len(value or b"")
        return size


def without_header(record: Record, name: str) -> Record:
    return record._replace(headers=[header for header in record.headers if header[0] != name])
