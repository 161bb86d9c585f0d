"""Turns pieces of JSON data into what a schema's field holds. Each raises `Misfit` if it cannot."""

import base64
import struct
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, TypeVar
from uuid import UUID

from pydantic import ValidationError

from callmesh.kafka.schemas.hints import Hint
from callmesh.kafka.schemas.misfit import Misfit
from callmesh.protocol.value_types import type_for

T = TypeVar("T")

_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
    date: "a date",
    datetime: "a date and time",
    time: "a time",
    timedelta: "a duration",
    Decimal: "a decimal",
    UUID: "a UUID",
}


def exactly(kind: type[T], data: Any) -> T:
    if type(data) is not kind:
        raise Misfit(f"must be {_NAMES[kind]}, not {_NAMES[type(data)]}")
    return data


def integer(data: Any, bits: int, *, signed: bool = True) -> int:
    number = exactly(int, data)
    least = -(2 ** (bits - 1)) if signed else 0
    if not least <= number < least + 2**bits:
        raise Misfit(
            f"is out of the range of {'a' if signed else 'an unsigned'} {bits}-bit integer"
        )
    return number


def floating(data: Any, bits: int) -> float:
    """A fraction may be rounded to 32 bits, but an integer must keep every digit."""
    layout = "<f" if bits == 32 else "<d"
    try:
        given = float(data) if type(data) is int else exactly(float, data)
        number: float = struct.unpack(layout, struct.pack(layout, given))[0]
    except OverflowError:
        raise Misfit(f"is out of the range of a {bits}-bit float") from None
    if type(data) is int and number != data:
        raise Misfit(f"has more digits than a {bits}-bit float holds")
    return number


def binary(data: Any, hint: Hint) -> bytes:
    text = exactly(str, data)
    if not hint.formats & {"base64", "base64url"}:
        return text.encode()
    try:
        return base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)
    except ValueError:
        raise Misfit("must be base64") from None


def parsed(kind: type[T], data: Any) -> T:
    """From the text that pydantic writes for that type."""
    try:
        value: T = type_for(kind).adapter.validate_strings(exactly(str, data), strict=True)
    except ValidationError:
        raise Misfit(f"must be {_NAMES[kind]}") from None
    return value


def instant(data: Any) -> datetime:
    """One without a time zone is taken as UTC, so that it does not depend on the worker's."""
    moment = parsed(datetime, data)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def decimal(data: Any) -> Decimal:
    return parsed(Decimal, str(data) if type(data) in (int, float) else data)
