"""Writes and reads a user's value that may be too big for a record.

A value of long texts takes a short way, as Python data whose texts are shared and never copied.
That way is taken only where it gives what JSON would. Any other value goes as all values do.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any, TypeVar

from callmesh.protocol.big import Big
from callmesh.protocol.blobs import REFERENCE, is_reference
from callmesh.protocol.limits import MAX_BIG_VALUE_BYTES, MAX_VALUE_BYTES
from callmesh.protocol.plain import walk
from callmesh.protocol.value_types import ValueType
from callmesh.protocol.values import (
    SIZE_LIMIT,
    BadValue,
    Json,
    OverLimit,
    TooBig,
    check_json,
    check_size,
    parse_value,
    validate_value,
)

T = TypeVar("T")

_PARTS_LOOKED_AT = 1000
# Pydantic reads these kinds of schema alike from Python data and from JSON, unless they are strict.
_READ_ALIKE = frozenset(
    {
        *("any", "none", "bool", "int", "float", "str", "bytes", "literal", "enum", "uuid"),
        *("date", "time", "datetime", "timedelta", "nullable", "default", "list", "dict"),
        *("model", "model-fields", "model-field", "typed-dict", "typed-dict-field"),
        *("dataclass", "dataclass-args", "dataclass-field", "tagged-union"),
        *("definitions", "definition-ref", "function-after", "no-info"),
    }
)


def encode_any_size(
    value_type: ValueType[T], given: object, what: str, *, has_store: bool
) -> Json | Big:
    value = value_type.validate(given, what)
    write = partial(value_type.write, value, what, given)
    return write_any_size(value_type, value, what, write, has_store=has_store)


def write_any_size(
    value_type: ValueType[T], value: T, what: str, write: Callable[[], Json], *, has_store: bool
) -> Json | Big:
    """`write` is how the value would be written if it were small."""
    if not has_store:
        try:
            written = write()
        except TooBig as error:
            raise OverLimit(f"{error}, unless CALLMESH_BLOBS is set") from None
        if is_reference(written.data):
            raise BadValue(f"{what} can have the key {REFERENCE} only if CALLMESH_BLOBS is set")
        return written
    token = SIZE_LIMIT.set(MAX_BIG_VALUE_BYTES)
    try:
        if big := _by_the_short_way(value_type, value, what):
            check_size(big.size, what)
            return big
        written = write()
    finally:
        SIZE_LIMIT.reset(token)
    # What only looks like a reference is stored too, and so comes back as it was.
    is_big = len(written.text) > MAX_VALUE_BYTES or is_reference(written.data)
    return Big.of(written.data) if is_big else written


def read_any_size(value_type: ValueType[T], value: Json | Big, what: str) -> T:
    if isinstance(value, Big):
        return read_big(value_type, value, what)
    return value_type.read(value, what)


def read_big(value_type: ValueType[T], value: Big, what: str) -> T:
    if value.texts and _is_read_alike(value_type):
        return validate_value(value_type.adapter, value.data(), what)
    return parse_value(value_type.adapter, value.json(), what)


def _by_the_short_way(value_type: ValueType[T], value: T, what: str) -> Big | None:
    parts = islice(walk(value, into_models=True), _PARTS_LOOKED_AT)
    length = sum(len(part) for part in parts if isinstance(part, str | bytes))
    if length <= MAX_VALUE_BYTES or not _is_read_alike(value_type):
        return None
    with suppress(Exception):  # the long way then says what is wrong
        data = value_type.adapter.serializer.to_python(
            value, mode="json", by_alias=True, round_trip=True, warnings=False
        )
        big = Big.of(data)
        check_json(Json(data, big.outline), what)
        if big.size > MAX_VALUE_BYTES and read_big(value_type, big, what) == value:
            return big
    return None


@lru_cache(maxsize=256)
def _is_read_alike(value_type: ValueType[Any]) -> bool:
    return not value_type.shape.secret_fields and all(
        not node.get("strict")
        and (not isinstance(kind := node.get("type"), str) or kind in _READ_ALIKE)
        for node in _nodes_of(value_type.adapter.core_schema)
    )


def _nodes_of(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        schema = [part for name, part in schema.items() if not _is_beside_validation(schema, name)]
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _nodes_of(part)


def _is_beside_validation(node: dict[str, Any], name: str) -> bool:
    is_schema = isinstance(node.get("type"), str)  # and not a model's fields, by name
    return is_schema and name in ("metadata", "serialization", "default", "computed_fields")
