"""What tools change in the object that a run gives them: its `deps`, or its `context`.

A finished tool is not run again, so its changes to that object are kept with its step, and made
again when the step is replayed. Only fields that survive JSON are followed, and only those that
change are stored, so a client or a key in the object never reaches Kafka.
"""

import dataclasses
import typing
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, PydanticUserError

from callmesh.protocol.value_types import ValueType, type_for
from callmesh.protocol.values import BadValue, Json
from callmesh.steps import changed_code

# By field: its value, and how many changes had been noted by then.
Changes = dict[str, tuple[Any, int]]


class ToolState:
    def __init__(self, holder: object) -> None:
        self._holder = holder
        self._types = _types_of(holder)
        self._seen = self._read()
        self._versions: dict[str, int] = {}

    def take_changes(self) -> Changes:
        now = self._read()
        changed = [name for name, value in now.items() if value != self._seen.get(name)]
        self._seen = now
        self._versions |= {name: self._versions.get(name, 0) + 1 for name in changed}
        return {name: (now[name].data, self._versions[name]) for name in changed}

    def restore(self, step: str, changes: Changes, *, in_place_of: Changes | None = None) -> None:
        """Parallel tools may be replayed in another order, so the newest value wins.

        `in_place_of` are the changes of code that has just run again, and may have chosen afresh.
        """
        for name, (data, version) in changes.items():
            is_remade = name in (in_place_of or ()) and Json.of(data) != self._seen.get(name)
            if version <= self._versions.get(name, 0) and not is_remade:
                continue
            try:
                value = self._type_of(name).decode(data, name)
            except BadValue as error:
                raise changed_code(step, f"set a field that has changed: {error}") from None
            self._versions[name], self._seen[name] = version, Json.of(data)
            if isinstance(self._holder, dict):
                self._holder[name] = value
            else:
                object.__setattr__(self._holder, name, value)  # a frozen one can hold a list

    def _type_of(self, name: str) -> ValueType[Any]:
        return type_for(self._types.get(name, Any))

    def _read(self) -> dict[str, Json]:
        holder, written = self._holder, {}
        fields = (
            holder if isinstance(holder, dict) else {n: getattr(holder, n) for n in self._types}
        )
        for name, value in list(fields.items()):
            with suppress(BadValue, PydanticUserError, TypeError):
                written[name] = self._type_of(name).write(value, name)
        return {name: value for name, value in written.items() if isinstance(name, str)}


def _types_of(holder: object) -> dict[str, Any]:
    if isinstance(holder, BaseModel):
        return {name: each.annotation for name, each in type(holder).model_fields.items()}
    if not dataclasses.is_dataclass(holder):
        return {}
    try:
        hints = typing.get_type_hints(type(holder))
    except NameError:
        hints = {}
    names = (each.name for each in dataclasses.fields(holder) if hasattr(holder, each.name))
    return {name: hints.get(name, Any) for name in names}
