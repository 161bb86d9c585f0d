"""Confluent's wire format: the id of a record's schema, before its value or in a header."""

from typing import Any, NamedTuple, Self
from uuid import UUID

from callmesh.protocol.records import Record, without_header
from callmesh.protocol.values import BadValue

SCHEMA_ID_HEADER = "__value_schema_id"
_NUMBERED, _NUMBERED_BYTES = 0, 5
_GUID, _GUID_BYTES = 1, 17

SchemaId = int | UUID


class Frame(NamedTuple):
    schema_id: SchemaId
    body: bytes  # for Protobuf, it begins with the message's indexes


def frame_of(record: Record) -> Frame | None:
    """None for a record that names no schema."""
    if record.value is None:
        return None
    if (header := record.header(SCHEMA_ID_HEADER)) is None:
        return frame_in(record.value)
    frame = frame_in(header)
    return frame and frame._replace(body=frame.body + record.value)


def frame_in(data: bytes) -> Frame | None:
    # An id is a positive 32-bit integer. A registry may answer any other with a server error.
    if len(data) >= _NUMBERED_BYTES and data[0] == _NUMBERED and data[1] < 0x80:
        return Frame(int.from_bytes(data[1:_NUMBERED_BYTES]), data[_NUMBERED_BYTES:])
    if len(data) >= _GUID_BYTES and data[0] == _GUID:
        return Frame(UUID(bytes=data[1:_GUID_BYTES]), data[_GUID_BYTES:])
    return None


def with_value(record: Record, value: bytes) -> Record:
    """Without the header that named the old value's schema."""
    return without_header(record, SCHEMA_ID_HEADER)._replace(value=value)


class Decoded(NamedTuple):
    json: bytes
    identity: bytes  # equal for the same data, whichever version of a schema it was written with


class DecodedRecord(Record):
    """Keeps its bytes as they were read, for a dead letter, beside what was made of them."""

    decoded: Decoded | BadValue

    @classmethod
    def of(cls, record: Record, decoded: Decoded | BadValue) -> Self:
        new = cls(*record)
        new.decoded = decoded
        return new

    def _replace(self, **changes: Any) -> Self:
        """A named tuple's own would drop `decoded`."""
        return self.of(Record(*self)._replace(**changes), self.decoded)
