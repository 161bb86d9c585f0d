"""What tools change in the object that a run gives them: its `deps`, or its `context`.

A finished tool is not run again, so each change to that object is stored, as a patch to the fields
that have changed so far. A tool's step has the number of its version, and its replay puts that
back. Only fields that survive JSON are followed, and only those that change are stored, so a client
or a key in the object never reaches Kafka.
"""

import dataclasses
import typing
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, PydanticUserError
from pydantic_core import from_json, to_json

from callmesh.adapters._frameworks.patches import Patch, apply, patch_between
from callmesh.protocol.value_types import ValueType, type_for
from callmesh.protocol.values import BadValue, Json
from callmesh.steps import Steps, changed_code

_PATCH = "changes"  # the name of each of these steps


class ToolState:
    def __init__(self, steps: Steps, holder: object) -> None:
        self._steps = steps
        self._holder = holder
        self._types = _types_of(holder)
        self._seen = self._read()
        self._changed: dict[str, Any] = {}
        self._patches: list[Patch] = [row.value for row in steps.log.rows if row.name == _PATCH]
        self._document = bytearray()
        self._version = 0  # how many patches the document has had

    def save(self) -> int:
        """After a tool has run. Returns the version to keep in its step."""
        now = self._read()
        news = {name: value.data for name, value in now.items() if value != self._seen.get(name)}
        if news:
            self._seen, self._changed = now, self._changed | news
            self._advance_to(len(self._patches))
            patch = patch_between(bytes(self._document), to_json(self._changed))
            self._steps.append(_PATCH, Json.of(patch), "what a tool has changed")
            self._patches.append(patch)
            self._advance_to(len(self._patches))
        return self._version

    def restore(self, step: str, version: int) -> None:
        """Parallel tools may be replayed in another order, so it never goes back."""
        if version <= self._version:
            return
        self._advance_to(version)
        before, self._changed = self._changed, from_json(self._document)
        for name, data in self._changed.items():
            if name not in before or before[name] != data:
                self._set(step, name, data)

    def _advance_to(self, version: int) -> None:
        for patch in self._patches[self._version : version]:
            apply(patch, self._document)
        self._version = version

    def _set(self, step: str, name: str, data: Any) -> None:
        try:
            value = self._type_of(name).decode(data, name)
        except BadValue as error:
            raise changed_code(step, f"set a field that has changed: {error}") from None
        self._seen[name] = Json.of(data)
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
