"""An Avro schema for an outline."""

import json
from typing import Any

from callmesh.kafka.schemas.avro import JSON_TEXT
from callmesh.kafka.schemas.outline import ListOf, MapOf, Member, Nullable, Outline, Struct

_LOGICAL = {
    "timestamp": {"type": "long", "logicalType": "timestamp-micros"},
    "date": {"type": "int", "logicalType": "date"},
    "uuid": {"type": "string", "logicalType": "uuid"},
    "json": {"type": "string", "logicalType": JSON_TEXT},
}
# The scalars whose defaults are spelled the same in Avro as in JSON.
_DEFAULTS: dict[Outline, tuple[type, ...]] = {
    "boolean": (bool,),
    "long": (int,),
    "double": (int, float),
    "string": (str,),
}


def avro_schema(outline: Outline, namespace: str) -> str:
    return json.dumps(_Deriver(namespace).type_of(outline))


class _Deriver:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._defined: set[Struct] = set()

    def type_of(self, outline: Outline) -> Any:
        match outline:
            case Nullable(of):
                return ["null", self.type_of(of)]
            case ListOf(of):
                return {"type": "array", "items": self.type_of(of)}
            case MapOf(of):
                return {"type": "map", "values": self.type_of(of)}
            case Struct(name) if outline in self._defined:
                return f"{self._namespace}.{name}"
            case Struct(name, members):
                self._defined.add(outline)
                record = {"type": "record", "name": name, "namespace": self._namespace}
                return record | {"fields": list(map(self._field, members))}
        return _LOGICAL.get(outline, outline)

    def _field(self, member: Member) -> dict[str, Any]:
        """One that is not required always gets a default, or adding it would be incompatible."""
        name, outline, is_required, default = member
        plain = outline.of if isinstance(outline, Nullable) else outline
        kind = self.type_of(plain)
        if type(default) in _DEFAULTS.get(plain, ()):
            # A union's default is of its first branch.
            kind = kind if plain is outline else [kind, "null"]
            return {"name": name, "type": kind, "default": default}
        if is_required and plain is outline:
            return {"name": name, "type": kind}
        if isinstance(outline, ListOf | MapOf):
            return {"name": name, "type": kind, "default": [] if isinstance(plain, ListOf) else {}}
        return {"name": name, "type": ["null", kind], "default": None}
