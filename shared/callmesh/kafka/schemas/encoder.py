"""Encodes one topic's records. It does no I/O, so a commit never waits for a Schema Registry."""

from collections.abc import Callable
from typing import Any, Protocol

from pydantic_core import from_json

from callmesh.kafka.schemas.avro import AvroWriter
from callmesh.kafka.schemas.hints import Hint
from callmesh.kafka.schemas.json_schema import JsonWriter
from callmesh.kafka.schemas.misfit import Misfit, reason_for
from callmesh.kafka.schemas.proto_writing import ProtobufWriter
from callmesh.protocol.blobs import is_reference
from callmesh.protocol.framing import with_value
from callmesh.protocol.limits import MAX_RECORD_BYTES
from callmesh.protocol.records import Record
from callmesh.protocol.schemas import Format, ResolvedSchema, WriterSchema
from callmesh.protocol.values import BadValue


class _Writer(Protocol):
    def write(self, data: Any, hint: Hint) -> bytes | None: ...


_WRITERS: dict[Format, Callable[[ResolvedSchema, int], _Writer]] = {
    "avro": AvroWriter,
    "protobuf": ProtobufWriter,
    "json-schema": JsonWriter,
}


class Encoder:
    """Raises only `BadValue`: any other error would fail the commit, and then each retry of it."""

    def __init__(self, schema: WriterSchema) -> None:
        self._name = f"{schema.resolved.format} schema {schema.id}"
        self._hint = Hint.of(*schema.value_schemas)
        try:
            self._writer = _WRITERS[schema.resolved.format](schema.resolved, schema.id)
        except Exception as error:
            raise BadValue(f"{self._name} cannot be used: {reason_for(error)}") from None

    def __call__(self, record: Record) -> Record:
        """The record's value is JSON."""
        try:
            encoded = with_value(record, self._write(from_json(record.value or b"")))
        except Exception as error:
            raise BadValue(f"it does not fit {self._name}: {reason_for(error)}") from None
        if encoded.size > MAX_RECORD_BYTES:
            raise BadValue(
                f"in {self._name} it is {encoded.size:,} bytes; the limit is {MAX_RECORD_BYTES:,}"
            )
        return encoded

    def _write(self, data: Any) -> bytes:
        # A loose schema would take the reference itself, and its readers could not follow it.
        if isinstance(data, dict) and is_reference(data.get("output")):
            raise Misfit("is a reference to a value that is too big for Kafka", "output")
        if (value := self._writer.write(data, self._hint)) is None:
            raise Misfit("is null, which would be a tombstone")
        return value
