"""JSON data as Protobuf records."""

from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from callmesh.kafka.schemas import from_json, offline, proto_files
from callmesh.kafka.schemas.hints import Hint
from callmesh.kafka.schemas.misfit import Misfit, at
from callmesh.kafka.schemas.proto_reading import is_map, is_wrapper
from callmesh.protocol.schemas import ResolvedSchema

_EPOCH = datetime.fromtimestamp(0, UTC)


class ProtobufWriter:
    """Writes the schema's first message."""

    def __init__(self, resolved: ResolvedSchema, schema_id: int) -> None:
        first = proto_files.from_base64(resolved.text).message_type[0].name
        self._class = GetMessageClass(proto_files.load(resolved).message_types_by_name[first])
        client = offline.OfflineClient(resolved, schema_id).as_client
        self._serializer = ProtobufSerializer(self._class, client, offline.WRITING)

    def write(self, data: Any, hint: Hint) -> bytes | None:
        message = self._class()
        _fill(message, data, hint)
        if missing := message.FindInitializationErrors():
            raise Misfit("is required", missing[0])
        value: bytes | None = self._serializer(message, offline.CONTEXT)
        return value


def _fill(message: Message, data: Any, hint: Hint) -> None:
    descriptor = message.DESCRIPTOR
    message.SetInParent()  # or one with only defaults would read as absent
    if fill := _WELL_KNOWN.get(descriptor.full_name):
        fill(message, data)
    elif is_wrapper(descriptor):
        message.value = _scalar(data, descriptor.fields_by_name["value"], hint)
    else:
        for name, item in from_json.exactly(dict, data).items():
            if item is not None:
                at(name, _set, message, name, item, hint.field(name))


def _set(message: Message, name: str, data: Any, hint: Hint) -> None:
    if (field := message.DESCRIPTOR.fields_by_name.get(name)) is None:
        raise Misfit("is not in the schema")
    if field.containing_oneof and (rival := message.WhichOneof(field.containing_oneof.name)):
        raise Misfit(f"is in a oneof with {rival}, which is set too")
    target = getattr(message, name)
    if is_map(field):
        for key, item in from_json.exactly(dict, data).items():
            at(key, _put, target, key, item, field, hint.field(key))
    elif field.is_repeated:
        for index, item in enumerate(from_json.exactly(list, data)):
            at(index, _append, target, item, field, hint.items)
    elif field.message_type is not None:
        _fill(target, data, hint)
    else:
        setattr(message, name, _scalar(data, field, hint))


def _append(target: Any, data: Any, field: FieldDescriptor, hint: Hint) -> None:
    if field.message_type is not None:
        _fill(target.add(), data, hint)
    else:
        target.append(_scalar(data, field, hint))


def _put(target: Any, text: str, data: Any, field: FieldDescriptor, hint: Hint) -> None:
    entry = field.message_type.fields_by_name
    key: Any = text
    if entry["key"].type != field.TYPE_STRING:
        kind = bool if entry["key"].type == field.TYPE_BOOL else int
        key = _scalar(from_json.parsed(kind, text), entry["key"], hint)
    if entry["value"].message_type is not None:
        _fill(target[key], data, hint)
    else:
        target[key] = _scalar(data, entry["value"], hint)


_PLAIN: dict[int, Callable[[Any], Any]] = {
    FieldDescriptor.CPPTYPE_BOOL: lambda data: from_json.exactly(bool, data),
    FieldDescriptor.CPPTYPE_INT32: lambda data: from_json.integer(data, 32),
    FieldDescriptor.CPPTYPE_INT64: lambda data: from_json.integer(data, 64),
    FieldDescriptor.CPPTYPE_UINT32: lambda data: from_json.integer(data, 32, signed=False),
    FieldDescriptor.CPPTYPE_UINT64: lambda data: from_json.integer(data, 64, signed=False),
    FieldDescriptor.CPPTYPE_FLOAT: lambda data: from_json.floating(data, 32),
    FieldDescriptor.CPPTYPE_DOUBLE: lambda data: from_json.floating(data, 64),
    FieldDescriptor.CPPTYPE_STRING: lambda data: from_json.exactly(str, data),
}


def _scalar(data: Any, field: FieldDescriptor, hint: Hint) -> Any:
    if field.type == field.TYPE_BYTES:
        return from_json.binary(data, hint)
    if (enum := field.enum_type) is None:
        return _PLAIN[field.cpp_type](data)
    if type(data) is int and data in enum.values_by_number:
        return data
    if type(data) is str and data in enum.values_by_name:
        return enum.values_by_name[data].number
    raise Misfit(f"is not a value of {enum.full_name}")


def _timestamp(message: Message, data: Any) -> None:
    message.seconds, rest = divmod(from_json.instant(data) - _EPOCH, timedelta(seconds=1))
    message.nanos = rest.microseconds * 1000


def _json_value(message: Message, data: Any) -> None:
    match data:
        case None:
            message.null_value = 0
        case bool():
            message.bool_value = data
        case str():
            message.string_value = data
        case list():
            _json_list(message.list_value, data)
        case dict():
            _json_object(message.struct_value, data)
        case _:
            message.number_value = from_json.floating(data, 64)


def _json_list(message: Message, data: Any) -> None:
    message.SetInParent()
    for index, item in enumerate(from_json.exactly(list, data)):
        at(index, _json_value, message.values.add(), item)


def _json_object(message: Message, data: Any) -> None:
    message.SetInParent()
    for key, item in from_json.exactly(dict, data).items():
        at(key, _json_value, message.fields[key], item)


def _field_mask(message: Message, data: Any) -> None:
    message.paths.extend(from_json.exactly(str, path) for path in from_json.exactly(list, data))


def _date(message: Message, data: Any) -> None:
    day = from_json.parsed(date, data)
    message.year, message.month, message.day = day.year, day.month, day.day


def _time(message: Message, data: Any) -> None:
    clock = from_json.parsed(time, data)
    message.hours, message.minutes, message.seconds = clock.hour, clock.minute, clock.second
    message.nanos = clock.microsecond * 1000


def _decimal(message: Message, data: Any) -> None:
    sign, digits, exponent = from_json.decimal(data).as_tuple()
    unscaled = (-1) ** sign * int("".join(map(str, digits)))
    message.value = unscaled.to_bytes(unscaled.bit_length() // 8 + 1, signed=True)
    message.precision, message.scale = len(digits), -int(exponent)


_WELL_KNOWN: dict[str, Callable[[Message, Any], None]] = {
    "google.protobuf.Timestamp": _timestamp,
    "google.protobuf.Duration": lambda m, data: m.FromTimedelta(from_json.parsed(timedelta, data)),
    "google.protobuf.Struct": _json_object,
    "google.protobuf.ListValue": _json_list,
    "google.protobuf.Value": _json_value,
    "google.protobuf.FieldMask": _field_mask,
    "google.type.Date": _date,
    "google.type.TimeOfDay": _time,
    "google.type.Decimal": lambda m, data: setattr(m, "value", str(from_json.decimal(data))),
    "confluent.type.Decimal": _decimal,
}
