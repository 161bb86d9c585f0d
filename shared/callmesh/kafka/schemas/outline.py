"""Reduces a JSON Schema to the few kinds of type that both Avro and Protobuf have."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from callmesh.kafka.schemas.hints import Hint, JsonSchema, Option
from callmesh.protocol.values import BadValue

# "json" stands for whatever has no counterpart, such as `Any`, a mixed tuple or most unions.
Scalar = Literal[
    "boolean", "long", "double", "string", "bytes", "timestamp", "date", "uuid", "json"
]

_SCALARS: dict[str, Scalar] = {"boolean": "boolean", "integer": "long", "number": "double"}
_STRINGS: dict[str, Scalar] = {
    "binary": "bytes",
    "base64": "bytes",
    "base64url": "bytes",
    "date-time": "timestamp",
    "date": "date",
    "uuid": "uuid",
}
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)


@dataclass(frozen=True)
class Nullable:
    of: "Outline"


@dataclass(frozen=True)
class ListOf:
    of: "Outline"


@dataclass(frozen=True)
class MapOf:
    of: "Outline"


class Member(NamedTuple):
    name: str
    outline: "Outline"
    is_required: bool
    default: Any


@dataclass(eq=False)
class Struct:
    name: str
    members: list[Member] = field(default_factory=list)


Outline = Scalar | Nullable | ListOf | MapOf | Struct


def outline_of(schema: JsonSchema) -> Outline:
    try:
        return _Outliner().outline(Hint.of(schema), "Value")
    except RecursionError:
        raise BadValue("a list or dict in it holds itself, which only a model can") from None


def identifier(text: str) -> str:
    name = re.sub(r"\W", "_", text, flags=re.ASCII)
    return name if _IDENTIFIER.fullmatch(name) else f"_{name}"


class _Outliner:
    def __init__(self) -> None:
        self._structs: dict[int, Struct] = {}  # by the id of its node

    def outline(self, hint: Hint, name: str) -> Outline:
        """`name` is for an object that has none of its own."""
        plain = self._not_null(hint, name)
        return Nullable(plain) if hint.takes_null else plain

    def _not_null(self, hint: Hint, name: str) -> Outline:
        options = [option for option in hint.options if option.types != ["null"]]
        types = hint.types - {"null"}
        if not all(option.types for option in options):
            return "json"
        if types == {"integer", "number"}:
            return "double"
        if types == {"string"}:
            kinds = {_STRINGS.get(option.node.get("format", ""), "string") for option in options}
            return kinds.pop() if len(kinds) == 1 else "string"
        if len(options) == 1 and types == {"array"}:
            return ListOf(self.outline(hint.items, name))
        if len(options) == 1 and types == {"object"}:
            return self._object(hint, options[0], name)
        return _SCALARS.get(min(types), "json") if len(types) == 1 else "json"

    def _object(self, hint: Hint, option: Option, name: str) -> Outline:
        node = option.node
        if "properties" not in node:
            return MapOf(self.outline(hint.values, name))
        if node.get("additionalProperties"):
            return "json"
        if id(node) not in self._structs:
            struct = Struct(self._unused(option.name or node.get("title") or name))
            self._structs[id(node)] = struct  # first, as a member may lead back to it
            for key, schema in hint.properties.items():
                if not _IDENTIFIER.fullmatch(key):
                    raise BadValue(f"{key!r} of {struct.name} cannot be the name of a field")
                outline = self.outline(hint.field(key), struct.name + key.title())
                is_required = key in node.get("required", ())
                struct.members.append(Member(key, outline, is_required, schema.get("default")))
        return self._structs[id(node)]

    def _unused(self, wanted: str) -> str:
        name, taken = identifier(wanted), {struct.name for struct in self._structs.values()}
        while name in taken:
            name += "_"
        return name
