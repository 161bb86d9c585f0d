"""Avro records, to and from the values that `to_json` and `from_json` deal in."""

import io
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from confluent_kafka.schema_registry import prefix_schema_id_deserializer
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from fastavro import parse_schema
from pydantic_core import to_json

from callmesh.kafka.schemas import from_json, offline
from callmesh.kafka.schemas.avro_logical import logical_value, with_our_readers
from callmesh.kafka.schemas.hints import Hint
from callmesh.kafka.schemas.misfit import Misfit, at
from callmesh.kafka.schemas.to_json import Fields, identity_of, json_of, shortest_float32
from callmesh.protocol.framing import Decoded
from callmesh.protocol.schemas import ResolvedSchema

# A string that holds JSON, for what Avro has no type for. Other readers see the string.
JSON_TEXT = "callmesh-json"

Node = dict[str, Any]

_NO_DEFAULT = object()
# How a schema spells a default of each type. Any other is text.
_SPELLINGS: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "int": (int,),
    "long": (int,),
    "float": (int, float, str),
    "double": (int, float, str),
    "array": (list,),
    "map": (dict,),
    "record": (dict,),
    "error": (dict,),
}


class _Types:
    """A schema's named types."""

    def __init__(self, resolved: ResolvedSchema) -> None:
        self._named: dict[str, Any] = {}
        for reference in resolved.references:
            parse_schema(json.loads(reference.text), self._named)
        self.root = parse_schema(json.loads(resolved.text), self._named)

    def node(self, schema: Any) -> Node:
        """In the long form, whichever form the schema has."""
        if isinstance(schema, str):
            node: Node = self._named.get(schema) or {"type": schema}
            return node
        return {"type": "union", "branches": schema} if isinstance(schema, list) else schema

    def branches(self, union: Node) -> dict[str, Node]:
        nodes = map(self.node, union["branches"])
        return {node.get("name") or node["type"]: node for node in nodes}

    def default(self, spelled: Any, schema: Any) -> Any:
        """As fastavro reads and writes it. Left to itself, it takes the schema's JSON as it is."""
        node = self.node(schema)
        if node["type"] == "union":
            for name, branch in self.branches(node).items():
                with suppress(Misfit):
                    return name, self.default(spelled, branch)
        elif type(spelled) in _SPELLINGS.get(node["type"], (str,)):
            with suppress(KeyError, ValueError):
                return self._default_of_kind(spelled, node)
        raise Misfit("has a default that is not of its type")

    def _default_of_kind(self, spelled: Any, node: Node) -> Any:
        match node["type"]:
            case "record" | "error":
                fields = node["fields"]
                given = {f["name"]: f["default"] for f in fields if "default" in f} | spelled
                return {f["name"]: self.default(given[f["name"]], f["type"]) for f in fields}
            case "array":
                return [self.default(item, node["items"]) for item in spelled]
            case "map":
                return {key: self.default(item, node["values"]) for key, item in spelled.items()}
            case "float" | "double":
                return float(spelled)
            case "bytes" | "fixed":
                return logical_value(spelled.encode("latin-1"), node)
        return logical_value(spelled, node)


class AvroReader:
    def __init__(self, resolved: ResolvedSchema) -> None:
        resolved = with_our_readers(resolved)
        self._types = _Types(resolved)
        self._defaults: dict[int, Any] = {}  # by the id of the field's node
        self._stream = io.BytesIO()
        self._deserializer = AvroDeserializer(
            offline.OfflineClient(resolved).as_client,
            return_record_name=True,
            conf=offline.READING | {"schema.id.deserializer": self._open},
        )

    def read(self, body: bytes, hint: Hint) -> Decoded:
        datum = self._deserializer(offline.ANY_ID + body, offline.CONTEXT)
        # Avro has no tags, so bytes of another schema often decode, to nonsense.
        if self._stream.read(1):
            raise Misfit("ends before the record does")
        value = self._value(datum, self._types.root)
        return Decoded(json_of(value, hint), identity_of(value))

    def _open(self, *arguments: Any) -> io.BytesIO:
        self._stream = prefix_schema_id_deserializer(*arguments)
        return self._stream

    def _value(self, datum: Any, schema: Any) -> Any:
        node = self._types.node(schema)
        match node["type"]:
            case "union":
                return self._branch(datum, self._types.branches(node))
            case "record" | "error":
                return self._fields(datum, node)
            case "array":
                return [self._value(item, node["items"]) for item in datum]
            case "map":
                return {key: self._value(item, node["values"]) for key, item in datum.items()}
            case "float":
                return shortest_float32(datum)
            case "string" if node.get("logicalType") == JSON_TEXT:
                return json.loads(datum)
        return datum

    def _branch(self, datum: Any, branches: dict[str, Node]) -> Any:
        if isinstance(datum, tuple):
            return self._value(datum[1], branches[datum[0]])
        likely = {list: "array", dict: "map", str: "string", float: "float"}.get(type(datum))
        if likely not in branches or (likely == "float" and "double" in branches):
            return datum
        return self._value(datum, branches[likely])

    def _fields(self, datum: dict[str, Any], node: Node) -> Fields:
        fields = Fields(node["name"])
        for field in node["fields"]:
            name = field["name"]
            value = fields[name] = self._value(datum[name], field["type"])
            if "default" in field and value == self._default_of(field):
                fields.at_default.add(name)
        return fields

    def _default_of(self, field: Node) -> Any:
        if id(field) not in self._defaults:
            self._defaults[id(field)] = _NO_DEFAULT  # first, as the default may hold this field
            with suppress(Misfit, ValueError):
                datum = self._types.default(field["default"], field["type"])
                self._defaults[id(field)] = self._value(datum, field["type"])
        return self._defaults[id(field)]


class AvroWriter:
    def __init__(self, resolved: ResolvedSchema, schema_id: int) -> None:
        self._types = _Types(resolved)
        if resolved.text.lstrip().startswith('"'):  # the serializer fails on a bare name
            resolved = resolved.model_copy(update={"text": f'{{"type": {resolved.text}}}'})
        client = offline.OfflineClient(resolved, schema_id)
        self._serializer = AvroSerializer(client.as_client, client.schema, conf=offline.WRITING)

    def write(self, data: Any, hint: Hint) -> bytes | None:
        value: bytes | None = self._serializer(
            self._datum(data, self._types.root, hint), offline.CONTEXT
        )
        return value

    def _datum(self, data: Any, schema: Any, hint: Hint) -> Any:
        node = self._types.node(schema)
        match node["type"]:
            case "union":
                return self._branch(data, self._types.branches(node), hint)
            case "record" | "error":
                return self._record(from_json.exactly(dict, data), node, hint)
            case "array":
                items = enumerate(from_json.exactly(list, data))
                return [at(n, self._datum, item, node["items"], hint.items) for n, item in items]
            case "map":
                return {
                    key: at(key, self._datum, item, node["values"], hint.field(key))
                    for key, item in from_json.exactly(dict, data).items()
                }
        return _scalar(data, node, hint)

    def _branch(self, data: Any, branches: dict[str, Node], hint: Hint) -> tuple[str, Any]:
        """The best that fits, by name, as fastavro would otherwise choose again by itself."""
        if data is None and "null" in branches:
            return "null", None
        misfits = []
        for name, node in sorted(branches.items(), key=lambda each: _loss(data, each[1], branches)):
            try:
                if name != "null":
                    return name, self._datum(data, node, hint)
            except Misfit as misfit:
                misfits.append(misfit)
        raise misfits[0] if len(misfits) == 1 else Misfit(f"fits none of {', '.join(branches)}")

    def _record(self, data: dict[str, Any], node: Node, hint: Hint) -> dict[str, Any]:
        fields = {field["name"]: field for field in node["fields"]}
        for name, item in data.items():
            if name not in fields and item is not None:
                raise Misfit("is not in the schema", name)
        return {
            name: at(name, self._datum, data.get(name), field["type"], hint.field(name))
            if name in data or "default" not in field
            else at(name, self._types.default, field["default"], field["type"])
            for name, field in fields.items()
        }


def _loss(data: Any, branch: Node, branches: dict[str, Node]) -> int:
    """Above zero if the branch may take the data, but would round it or leave out its nulls."""
    if isinstance(data, dict) and "fields" in branch:
        return len(data.keys() - {field["name"] for field in branch["fields"]})
    return branch["type"] == "float" and "double" in branches


_PLAIN: dict[str, Callable[[Any], Any]] = {
    "null": lambda data: from_json.exactly(type(None), data),
    "boolean": lambda data: from_json.exactly(bool, data),
    "int": lambda data: from_json.integer(data, 32),
    "long": lambda data: from_json.integer(data, 64),
    "float": lambda data: from_json.floating(data, 32),
    "double": lambda data: from_json.floating(data, 64),
    "string": lambda data: from_json.exactly(str, data),
}
# From text. A number is taken as the count of days or ticks that Avro stores.
_TIMES: dict[str, Callable[[Any], Any]] = {
    "date": lambda text: from_json.parsed(date, text),
    "time-millis": lambda text: from_json.parsed(time, text),
    "time-micros": lambda text: from_json.parsed(time, text),
    "timestamp-millis": from_json.instant,
    "timestamp-micros": from_json.instant,
    "local-timestamp-millis": lambda text: from_json.parsed(datetime, text),
    "local-timestamp-micros": lambda text: from_json.parsed(datetime, text),
}


def _scalar(data: Any, node: Node, hint: Hint) -> Any:
    kind, logical = node["type"], node.get("logicalType")
    if logical == JSON_TEXT:
        return to_json(data).decode()
    # Avro ignores a logical type that is on the wrong type.
    if logical == "decimal" and kind in ("bytes", "fixed"):
        return _decimal(data, node["precision"], node.get("scale", 0))
    if logical == "uuid":
        uuid = from_json.parsed(UUID, data)
        return uuid.bytes if kind == "fixed" else str(uuid)
    if logical in _TIMES and kind in ("int", "long") and isinstance(data, str):
        return _TIMES[logical](data)
    if kind == "enum":
        if data not in node["symbols"]:
            raise Misfit(f"is not a symbol of {node['name']}")
        return data
    if kind in ("bytes", "fixed"):
        value = from_json.binary(data, hint)
        if len(value) != node.get("size", len(value)):
            raise Misfit(f"must be {node['size']} bytes, not {len(value)}")
        return value
    return _PLAIN[kind](data)


def _decimal(data: Any, precision: int, scale: int) -> Decimal:
    value = from_json.decimal(data)
    if value and value.adjusted() >= precision - scale:
        raise Misfit(f"has more than {precision - scale} digits before the point")
    rounded = Decimal(f"{value:.{scale}f}")
    if rounded != value:
        raise Misfit(f"has more than {scale} digits after the point")
    return rounded
