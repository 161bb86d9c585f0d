"""Users' values and text, on their way to and from JSON."""

import json
import re
import traceback
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from callmesh.protocol.limits import (
    MAX_ID_LENGTH,
    MAX_NESTING,
    MAX_PREVIEW_BYTES,
    MAX_TRACEBACK_BYTES,
    MAX_VALUE_BYTES,
)

T = TypeVar("T")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_QUOTED_INPUT = re.compile(r", input_value=.{0,200}?(?=, input_type=\w+\])")
_N, _I = b"NI"
_MAX_PROBLEMS_NAMED = 5
_MAX_TRACEBACK_LINE_BYTES = 500
_SORTED_JSON = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False)

SIZE_LIMIT = ContextVar("size limit", default=MAX_VALUE_BYTES)  # see `any_size.py`


class BadValue(ValueError):
    """A value that cannot be sent or read. `kind` is the failure kind to report."""

    kind = "invalid"


class OverLimit(BadValue):
    kind = "limit"


class TooBig(OverLimit):
    pass


@dataclass(slots=True)
class Json:
    """A user's value on its way. The text is made once, and copied into rows and messages."""

    data: Any
    text: bytes

    @classmethod
    def of(cls, data: Any) -> "Json":
        return cls(data, to_json(data))


def encode_value(adapter: TypeAdapter[T], value: T, what: str) -> Any:
    return write_value(adapter, value, what).data


def write_value(
    adapter: TypeAdapter[T], value: T, what: str, *, exclude_defaults: bool = False
) -> Json:
    """The value as pydantic writes it, which may not give the same value back."""
    try:
        encoded = adapter.serializer.to_json(
            value, by_alias=True, round_trip=True, exclude_defaults=exclude_defaults, warnings=False
        )
    except Exception as error:  # users' serializers can raise anything
        raise BadValue(f"{what} cannot be written as JSON: {explain(error)}") from error
    check_size(len(encoded), what)
    try:
        data = from_json(encoded)
    except ValueError as error:
        raise OverLimit(
            f"{what} cannot be read back ({error}); the nesting limit is {MAX_NESTING}"
        ) from error
    if type(data) is str:
        return Json(data, encoded)
    _check_nesting(data, encoded, what)
    # A model can be set to write NaN, which the message around it would store as null.
    if _has_nan(encoded):
        return Json.of(from_json(to_json(data, inf_nan_mode="null")))
    return Json(data, encoded)


def validate_value(adapter: TypeAdapter[T], value: object, what: str) -> T:
    try:
        valid: T = adapter.validator.validate_python(value)
    except Exception as error:  # users' validators can raise anything
        raise BadValue(f"{what} is not valid: {explain(error)}") from error
    return valid


def parse_value(adapter: TypeAdapter[T], encoded: bytes, what: str) -> T:
    try:
        value: T = adapter.validator.validate_json(encoded)
    except Exception as error:
        if encoded.decode(errors="replace").encode() != encoded:
            raise BadValue(f"{what} is not valid: Invalid JSON: the text is not UTF-8") from error
        raise BadValue(f"{what} is not valid: {explain(error)}") from error
    return value


def essence_of(adapter: TypeAdapter[T], value: T) -> Any:
    """JSON data that is equal for equal values, and stays so when their type gains a default."""
    return adapter.serializer.to_python(
        value, mode="json", by_alias=True, round_trip=True, exclude_defaults=True, warnings=False
    )


def canonical(adapter: TypeAdapter[T], value: T) -> str:
    return canonical_json(essence_of(adapter, value))


def canonical_json(data: Any) -> str:
    return _SORTED_JSON.encode(data)


def check_value(data: Any, what: str) -> None:
    check_json(Json.of(data), what)


def check_json(value: Json, what: str) -> None:
    """Refuses a value from another sender that cannot be stored as it is."""
    check_size(len(value.text), what)
    if type(value.data) is str:
        return
    _check_nesting(value.data, value.text, what)
    if _has_nan(value.text):
        raise BadValue(f"{what} holds NaN or an infinity, which JSON does not have")


def _has_nan(encoded: bytes) -> bool:
    try:
        # One byte is far quicker to look for than a word.
        if (_N in encoded and b"NaN" in encoded) or (_I in encoded and b"Infinity" in encoded):
            from_json(encoded, allow_inf_nan=False)
    except ValueError:
        return True
    return False


def check_id(what: str, text: str) -> str:
    if not isinstance(text, str) or not 1 <= len(text) <= MAX_ID_LENGTH:
        raise ValueError(
            f"{what} must be text of 1 to {MAX_ID_LENGTH} characters, not {text!r:.80}"
        )
    if text.encode(errors="replace").decode() != text:
        raise ValueError(f"{what} must be valid Unicode, not {text!r:.80}")
    return text


def check_size(size: int, what: str) -> None:
    if size > MAX_VALUE_BYTES and size > (limit := SIZE_LIMIT.get()):
        raise TooBig(f"{what} is {size:,} bytes; the limit is {limit:,}")


def _check_nesting(data: Any, encoded: bytes, what: str) -> None:
    if encoded.count(b"[") + encoded.count(b"{") <= MAX_NESTING:
        return
    depth, level = 0, [data]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    if depth > MAX_NESTING:
        raise OverLimit(f"{what} is nested {depth} deep; the limit is {MAX_NESTING}")


def clip(text: str, max_bytes: int) -> str:
    """Valid Unicode of a bounded size, which JSON escapes cannot more than double."""
    data = _CONTROL_CHARACTERS.sub("?", text[: max_bytes + 1]).encode(errors="replace")
    if len(data) <= max_bytes:
        return data.decode()
    return data[: max_bytes - 3].decode(errors="ignore") + "…"


def preview(value: Json) -> str:
    """The start of a value's JSON, for events."""
    encoded = value.text
    if len(encoded) <= MAX_PREVIEW_BYTES:
        return encoded.decode()
    return encoded[:MAX_PREVIEW_BYTES].decode(errors="ignore") + "…"


def explain(error: BaseException) -> str:
    """One line on an exception. For a validation error, it names the fields and not the data."""
    if isinstance(error, ValidationError):
        problems = error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS_NAMED]
        return "; ".join(
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")
            for problem in problems
        )
    return f"{type(error).__name__}: {text_of(error)}".removesuffix(": ")


def traceback_of(error: BaseException) -> str:
    """Without the inputs that pydantic quotes, as any of them may be a secret."""
    return _QUOTED_INPUT.sub("", "".join(traceback.format_exception(error))).rstrip()


def clip_traceback(text: str) -> str:
    """Keeps both ends: the last frames, and the start of an error that has a long text."""
    whole = clip(text, 100 * MAX_TRACEBACK_BYTES)
    lines = [clip(line, _MAX_TRACEBACK_LINE_BYTES) for line in whole.splitlines()]
    data, half = "\n".join(lines).encode(), MAX_TRACEBACK_BYTES // 2 - 4
    if len(data) > MAX_TRACEBACK_BYTES:
        data = data[:half] + "\n…\n".encode() + data[-half:]
    return data.decode(errors="ignore")


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its text cannot be shown)"
