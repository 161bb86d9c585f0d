"""Finds what a type left out when it parsed some JSON."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import BaseModel

from callmesh.protocol.plain import are_identical

_CONTAINERS = dict, list


class Unread(NamedTuple):
    """A key of some JSON that the value parsed from it does not hold."""

    path: str
    # A field of the same object fell back to its default, as it does after being renamed.
    beside_a_default: bool


def unread_keys(data: Any, value: Any, *, optional_keys: bool) -> list[Unread]:
    """`optional_keys` says whether a dictionary may lack a key that its type declares."""
    found: list[Unread] = []
    # A quick look settles it for a model whose fields are all of built-in types.
    if _has_plain_keys(type(value)) and are_identical(data, value.__dict__):  # type: ignore[arg-type]
        return found
    todo = [("", data, value)]
    while todo:
        path, data, value = todo.pop()
        if type(value) is type(data) and are_identical(data, value):
            continue
        if getattr(type(value), "__pydantic_root_model__", False):
            todo.append((path, data, value.root))
        elif type(data) is list and isinstance(value, list | tuple | deque):
            pairs = zip(data, value, strict=False)
            todo += [(path, *pair) for pair in pairs if type(pair[0]) in _CONTAINERS]
        elif type(data) is dict:
            held = _held_by(value, data)
            todo += [
                (f"{path}{key}.", item, held[key])
                for key, item in data.items()
                if type(item) in _CONTAINERS and key in held
            ]
            if unread := [key for key in data if key not in held]:
                has_default = _took_a_default(value, data, optional_keys)
                found += [Unread(path + key, has_default) for key in unread]
    return found


def _held_by(value: Any, data: dict[str, Any]) -> Mapping[str, Any]:
    """What became of each key that was read. Only a container's value matters."""
    if (fields := _fields_by_key(type(value))) is not None:  # type: ignore[arg-type]
        return {
            key: getattr(value, fields[key], None) if type(item) in _CONTAINERS else None
            for key, item in data.items()
            if key in fields
        }
    if not isinstance(value, Mapping):
        return dict.fromkeys(data)
    keys_were_converted = len(value) == len(data) and value.keys() != data.keys()
    return dict(zip(data, value.values(), strict=True)) if keys_were_converted else value


def _took_a_default(value: Any, data: dict[str, Any], optional_keys: bool) -> bool:
    if (fields := _fields_by_key(type(value))) is None:  # type: ignore[arg-type]
        return optional_keys
    given = {fields[key] for key in data if key in fields}
    return given != set(fields.values()) and not _reshapes(type(value))


def _reshapes(cls: type) -> bool:
    """Whether the class has code of its own that sees the keys first."""
    decorators = getattr(cls, "__pydantic_decorators__", None)
    validators = decorators.model_validators.values() if decorators else ()
    return any(each.info.mode != "after" for each in validators)


@lru_cache(maxsize=1024)
def _has_plain_keys(cls: type) -> bool:
    is_model = issubclass(cls, BaseModel) and not cls.__pydantic_root_model__
    return is_model and all(key == name for key, name in (_fields_by_key(cls) or {}).items())


@lru_cache(maxsize=1024)
def _fields_by_key(cls: type) -> dict[str, str] | None:
    if (fields := getattr(cls, "__pydantic_fields__", None)) is None:
        is_dataclass = dataclasses.is_dataclass(cls)
        return {f.name: f.name for f in dataclasses.fields(cls)} if is_dataclass else None
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    by_name = config.get("validate_by_name") or config.get("populate_by_name")
    found: dict[str, str] = {}
    for name, info in fields.items():
        aliases = _aliases_of(info.validation_alias)
        found |= dict.fromkeys([*aliases, name] if by_name or not aliases else aliases, name)
    return found


def _aliases_of(alias: Any) -> list[str]:
    choices = getattr(alias, "choices", [alias] if alias else [])
    return [choice if isinstance(choice, str) else choice.path[0] for choice in choices]
