"""Protobuf records, as the values that `to_json` deals in."""

import io
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from callmesh.kafka.schemas import offline, proto_files
from callmesh.kafka.schemas.hints import Hint
from callmesh.kafka.schemas.misfit import Misfit
from callmesh.kafka.schemas.to_json import Fields, Symbol, identity_of, json_of, shortest_float32
from callmesh.protocol.framing import Decoded
from callmesh.protocol.schemas import ResolvedSchema

_EPOCH = datetime.fromtimestamp(0, UTC)
_MAX_EXACT_INTEGER = 2**53


class ProtobufReader:
    def __init__(self, resolved: ResolvedSchema) -> None:
        self._file = proto_files.load(resolved)
        # At most one for each message of the schema, by its indexes.
        self._deserializers: dict[tuple[int, ...], ProtobufDeserializer] = {}

    def read(self, body: bytes, hint: Hint) -> Decoded:
        data, schema_id = offline.ANY_ID + body, SchemaId("PROTOBUF")
        schema_id.from_bytes(io.BytesIO(data))
        indexes = tuple(schema_id.message_indexes or ())
        if indexes not in self._deserializers:
            message_class = GetMessageClass(self._message_at(indexes))
            self._deserializers[indexes] = ProtobufDeserializer(message_class, offline.READING)
        value = _message(self._deserializers[indexes](data))
        return Decoded(json_of(value, hint), identity_of(value))

    def _message_at(self, indexes: tuple[int, ...]) -> Descriptor:
        file = FileDescriptorProto.FromString(self._file.serialized_pb)
        name, messages = file.package, file.message_type
        for index in indexes:
            if not 0 <= index < len(messages):
                raise Misfit(f"names message {list(indexes[:10])}, which the schema does not have")
            name, messages = f"{name}.{messages[index].name}", messages[index].nested_type
        return self._file.pool.FindMessageTypeByName(name.removeprefix("."))


def is_map(field: FieldDescriptor) -> bool:
    return field.message_type is not None and bool(field.message_type.GetOptions().map_entry)


def is_wrapper(message: Descriptor) -> bool:
    return bool(message.file.name == "google/protobuf/wrappers.proto")


def _message(message: Message) -> Any:
    descriptor = message.DESCRIPTOR
    if convert := _WELL_KNOWN.get(descriptor.full_name):
        return convert(message)
    if is_wrapper(descriptor):
        return _single(message.value, descriptor.fields_by_name["value"])
    fields, given = Fields(descriptor.name), {field.name for field, _ in message.ListFields()}
    for field in descriptor.fields:
        if field.name not in given:
            fields.at_default.add(field.name)
        is_absent = field.name not in given and field.has_presence and not field.has_default_value
        fields[field.name] = None if is_absent else _field(getattr(message, field.name), field)
    return fields


def _field(value: Any, field: FieldDescriptor) -> Any:
    if is_map(field):
        item = field.message_type.fields_by_name["value"]
        return {_key(key): _single(value[key], item) for key in value}
    return [_single(each, field) for each in value] if field.is_repeated else _single(value, field)


def _key(key: object) -> str:
    return str(key).lower() if isinstance(key, bool) else str(key)


def _single(value: Any, field: FieldDescriptor) -> Any:
    if field.message_type is not None:
        return _message(value)
    if field.enum_type is not None:
        known = field.enum_type.values_by_number.get(value)
        return Symbol(known.name, value) if known else value
    return shortest_float32(value) if field.type == field.TYPE_FLOAT else value


def _span(message: Message) -> timedelta:
    return timedelta(seconds=message.seconds, microseconds=int(message.nanos / 1000))


def _json_value(message: Message) -> Any:
    kind = message.WhichOneof("kind")
    if kind in (None, "null_value"):
        return None
    value = getattr(message, kind)
    # It has only doubles, and JSON does not tell 1.0 from 1.
    if kind == "number_value" and value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER:
        return int(value)
    return _message(value) if isinstance(value, Message) else value


def _any(message: Message) -> Any:
    try:
        packed = message.DESCRIPTOR.file.pool.FindMessageTypeByName(
            message.type_url.rpartition("/")[2]
        )
    except KeyError:
        return {"@type": message.type_url, "value": message.value}
    value = _message(GetMessageClass(packed).FromString(message.value))
    if not isinstance(value, Fields):
        return {"@type": message.type_url, "value": value}
    value["@type"] = message.type_url
    return value


def _decimal(message: Message) -> Decimal:
    return Decimal(f"{int.from_bytes(message.value, signed=True)}E{-message.scale}")


def _date(message: Message) -> Any:
    parts = {"year": message.year, "month": message.month, "day": message.day}
    return date(**parts) if all(parts.values()) else parts  # zero means that it is left open


_WELL_KNOWN: dict[str, Callable[[Message], Any]] = {
    "google.protobuf.Timestamp": lambda message: _EPOCH + _span(message),
    "google.protobuf.Duration": _span,
    "google.protobuf.Struct": lambda m: {key: _json_value(m.fields[key]) for key in m.fields},
    "google.protobuf.ListValue": lambda message: list(map(_json_value, message.values)),
    "google.protobuf.Value": _json_value,
    "google.protobuf.FieldMask": lambda message: list(message.paths),
    "google.protobuf.Any": _any,
    "google.type.Date": _date,
    "google.type.TimeOfDay": lambda m: time(m.hours, m.minutes, m.seconds, m.nanos // 1000),
    "google.type.Decimal": lambda message: Decimal(message.value or 0),
    "confluent.type.Decimal": _decimal,
}
