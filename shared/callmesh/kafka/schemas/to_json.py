"""Turns what a codec has decoded into JSON for a workflow's type, and into a record's identity.

A codec gives lists, dictionaries, `Fields`, `Symbol`s, and Python's own scalars, with bytes, times,
decimals and UUIDs among them.
"""

import base64
import struct
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any, NamedTuple
from uuid import UUID

from pydantic_core import to_json

from callmesh.kafka.schemas.hints import Hint
from callmesh.kafka.schemas.misfit import Misfit, at
from callmesh.protocol.names import digest
from callmesh.protocol.values import canonical_json

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_UUID_BYTES = 16
_TIME_FORMATS = {"date", "date-time", "time"}


class Fields(dict[str, Any]):
    """An Avro record, a Protobuf message, or a JSON object."""

    def __init__(self, type_name: str) -> None:
        self.type_name = type_name.rpartition(".")[2]
        self.at_default: set[str] = set()  # those that hold their schema's default


class Symbol(NamedTuple):
    """Of a Protobuf enum."""

    name: str
    number: int


class OutOfRange(int):
    """The count of days or ticks of a time that Python's types cannot hold."""


def json_of(value: Any, hint: Hint) -> bytes:
    return to_json(_fitted(value, hint))


def identity_of(value: Any) -> bytes:
    """The same once a schema has gained a field with a default, or a wider kind of number.

    Stored ids depend on this: it must never change.
    """
    return digest(canonical_json(_essence(value))).encode()


def shortest_float32(number: float) -> float:
    """0.1, where widening a 32-bit float gives 0.10000000149011612."""
    packed = struct.pack("f", number)
    spellings = (float(f"{number:.{digits}g}") for digits in range(6, 10))
    try:
        return next((each for each in spellings if struct.pack("f", each) == packed), number)
    except OverflowError:  # the largest ones round up
        return number


def _fitted(value: Any, hint: Hint) -> Any:
    if isinstance(value, Fields):
        # Avro and Protobuf have no other way to say "absent", so the type's default may apply.
        return {
            name: at(name, _fitted, item, hint.field_or_alias(name))
            for name, item in value.items()
            if item is not None or hint.field_or_alias(name).takes_null
        }
    if isinstance(value, dict):
        return {key: at(key, _fitted, item, hint.field(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [at(index, _fitted, item, hint.items) for index, item in enumerate(value)]
    if isinstance(value, OutOfRange) and hint.formats & _TIME_FORMATS:
        raise Misfit("is a date or time that is out of Python's range")
    if isinstance(value, Symbol):
        return value.number if "integer" in hint.types else value.name
    return _text_of(value, hint) if isinstance(value, bytes) else value


def _text_of(data: bytes, hint: Hint) -> str:
    if "base64url" in hint.formats:
        return base64.urlsafe_b64encode(data).decode()
    if "base64" in hint.formats or "string" not in hint.types:
        return base64.b64encode(data).decode()
    if len(data) == _UUID_BYTES and any(name.startswith("uuid") for name in hint.formats):
        return str(UUID(bytes=data))
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Misfit(
            'is not UTF-8: set its model\'s ser_json_bytes and val_json_bytes to "base64"'
        ) from None


def _essence(value: Any) -> Any:
    """JSON data. Whatever is not text, a boolean or null is a list that begins with its kind."""
    match value:
        case None | bool() | str():
            return value
        case Fields():
            given = (name for name in value if name not in value.at_default)
            return ["fields", value.type_name, {name: _essence(value[name]) for name in given}]
        case dict():
            return ["map", {key: _essence(item) for key, item in value.items()}]
        case list():
            return ["list", *map(_essence, value)]
        case Symbol():
            return _essence(value.number)
        case int() | float() | Decimal():
            return ["number", str(_EXACT.normalize(Decimal(str(value))))]
        case bytes():
            return ["bytes", value.hex()]
        case _:
            return [type(value).__name__, str(value)]
