"""What a step's function says of itself, by which old steps are matched to new code."""

import inspect
import typing
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache, partial
from types import CellType, CodeType, SimpleNamespace
from typing import Any

from callmesh.protocol.json_schema import schema_of
from callmesh.protocol.names import digest
from callmesh.protocol.value_types import ValueType
from callmesh.protocol.values import BadValue, Json, canonical_json


def identity_of(function: Callable[[], Any]) -> str:
    """Its name. A lambda has none, so it is known by the names and the texts that it uses."""
    inner = _unwrapped(function)
    name = getattr(inner, "__name__", type(inner).__name__)
    return _of_lambda(inner.__code__) if name == "<lambda>" else digest(name)


def arguments_of(function: Any) -> str:
    """A digest of the text and whole numbers that a partial or a lambda is bound to.

    Other values are left out, as they are often clocks, clients or lists that grow.
    """
    bound: list[Any] = []
    while isinstance(function, partial):
        bound += [*function.args, *function.keywords.values()]
        function = function.func
    if getattr(function, "__name__", None) == "<lambda>":
        bound += [*(function.__defaults__ or ()), *map(_value_in, function.__closure__ or ())]
    return digest(*(ascii(each) for each in bound if isinstance(each, str | int)))


def result_type_of(function: Callable[[], Any]) -> Any:
    """Its return annotation, or `Any` if it has none that can be read."""
    inner = _unwrapped(function)
    try:
        annotation = inner.__annotations__["return"] if inspect.isroutine(inner) else Any
        # Alone, as its parameters may have types that are imported only for a type checker.
        alone = SimpleNamespace(__annotations__={"return": annotation})
        names = getattr(inspect.unwrap(inner), "__globals__", {})
        annotation = typing.get_type_hints(alone, names, include_extras=True)["return"]
    except (AttributeError, KeyError, NameError):
        return Any
    origin: object = typing.get_origin(annotation)
    return typing.get_args(annotation)[-1] if origin in (Awaitable, Coroutine) else annotation


@lru_cache(maxsize=256)
def shape_of(value_type: ValueType[Any]) -> str:
    """Raises if pydantic cannot store the type."""
    return digest(canonical_json(schema_of(value_type.adapter, "serialization")))


def read_changed(value_type: ValueType[Any], stored: Json, what: str) -> Any:
    """Reads a value that another type wrote. Raises if any part would be dropped or converted."""
    value = value_type.read(stored, what)
    if not _holds(value_type.write(value, what).data, stored.data):
        raise BadValue(f"{what} would lose a part, or be converted")
    return value


def _holds(new: Any, old: Any) -> bool:
    if isinstance(new, dict) and isinstance(old, dict):
        return all(key in new and _holds(new[key], part) for key, part in old.items())
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_holds, new, old))
    return isinstance(new, bool) == isinstance(old, bool) and bool(new == old)


def _value_in(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


def _unwrapped(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


@lru_cache(maxsize=1024)
def _of_lambda(code: CodeType) -> str:
    """Without its bytecode, which differs between versions of Python."""
    texts = (each for each in code.co_consts if isinstance(each, str))
    return digest(*sorted({*code.co_names, *code.co_freevars, *texts}))
