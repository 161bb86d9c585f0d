"""Decodes one topic's records, each with the schema that it was written with."""

from collections.abc import Callable
from typing import Protocol

from cachetools import LRUCache, TTLCache

from callmesh.kafka.schemas.avro import AvroReader
from callmesh.kafka.schemas.hints import Hint
from callmesh.kafka.schemas.json_schema import JsonReader
from callmesh.kafka.schemas.misfit import reason_for
from callmesh.kafka.schemas.proto_reading import ProtobufReader
from callmesh.kafka.schemas.registry import SchemaRegistry, subject_of
from callmesh.protocol.framing import Decoded, DecodedRecord, Frame, SchemaId, frame_of
from callmesh.protocol.records import Record
from callmesh.protocol.schemas import Format, ResolvedSchema
from callmesh.protocol.values import BadValue

_MAX_SCHEMAS = 256
# Long enough that a flood of bad records is no flood of requests, and too short to foil a redrive.
_REFUSAL_SECONDS = 2.0


class _Reader(Protocol):
    def read(self, body: bytes, hint: Hint) -> Decoded: ...


_READERS: dict[Format, Callable[[ResolvedSchema], _Reader]] = {
    "avro": AvroReader,
    "protobuf": ProtobufReader,
    "json-schema": JsonReader,
}


class Decoder:
    """For one thread at a time.

    `hint` is of the types that will parse the JSON. With no `kind`, any format is read.
    """

    def __init__(
        self, registry: SchemaRegistry, topic: str, kind: Format | None, hint: Hint
    ) -> None:
        self._registry = registry
        self._subject = subject_of(topic)
        self._format = kind
        self._hint = hint
        self._readers: LRUCache[SchemaId, _Reader] = LRUCache(_MAX_SCHEMAS)
        self._refusals: TTLCache[SchemaId, str] = TTLCache(_MAX_SCHEMAS, _REFUSAL_SECONDS)

    def __call__(self, record: Record) -> DecodedRecord:
        """A bad record comes back with its error. Raises `RegistryDown` or `SetupError`."""
        try:
            return DecodedRecord.of(record, self._decode(record))
        except BadValue as error:
            # A new one, because the traceback would keep all that was decoded in memory.
            return DecodedRecord.of(record, type(error)(str(error)))

    def _decode(self, record: Record) -> Decoded:
        if record.value is None:
            raise BadValue("the record has no value")
        if (frame := frame_of(record)) is None:
            raise BadValue(
                f'the record does not begin with the id of a schema, as format="{self._format}" '
                "needs: it was not written by a Schema Registry's serializer"
            )
        reader = self._reader_for(frame)
        try:
            return reader.read(frame.body, self._hint)
        except Exception as error:  # the parsers raise all sorts for bad bytes
            why = reason_for(error)
            raise BadValue(
                f"the record cannot be read with schema {frame.schema_id}: {why}"
            ) from None

    def _reader_for(self, frame: Frame) -> _Reader:
        schema_id = frame.schema_id
        if reader := self._readers.get(schema_id):
            return reader
        if (why := self._refusals.get(schema_id)) is None:
            try:
                reader = self._readers[schema_id] = self._load(schema_id)
                return reader
            except BadValue as error:
                why = self._refusals[schema_id] = str(error)
        raise BadValue(f"the record's schema, {schema_id}, cannot be used: {why}")

    def _load(self, schema_id: SchemaId) -> _Reader:
        resolved = self._registry.by_id(schema_id, self._subject)
        if self._format not in (None, resolved.format):
            raise BadValue(f'it is {resolved.format}, and the topic has format="{self._format}"')
        try:
            return _READERS[resolved.format](resolved)
        except Exception as error:
            raise BadValue(reason_for(error)) from None
