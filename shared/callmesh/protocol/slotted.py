"""Messages and rows as plain slotted objects. Pydantic only parses them and writes them.

A call makes a dozen of these, and a pydantic model is several times slower to make and to read. A
`slotted` class checks nothing when it is made, so whoever makes one must keep its fields within
their types, or it could be written and never read again. A `checked` class is for the rest.
"""

import dataclasses
import uuid
from typing import Any, ClassVar, Self, TypeVar, cast, dataclass_transform

import pydantic.dataclasses
from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import SkipJsonSchema

from callmesh.protocol.base import Digest
from callmesh.protocol.values import Json

T = TypeVar("T")

# It stands in for a value while its envelope is written. Nobody outside this process can guess it.
_GAP = uuid.uuid4().hex
_GAP_JSON = f'"{_GAP}"'.encode()

# The type of a field that remembers a value's JSON text, and is no part of the format.
Remembered = SkipJsonSchema[Any]


def field(
    *,
    default: Any = dataclasses.MISSING,
    default_factory: Any = dataclasses.MISSING,
    init: bool = True,
    **for_pydantic: Any,
) -> Any:
    """Without `init`, it is neither read nor written, and a copy does not get it."""
    metadata = for_pydantic if init else {"exclude": True}
    return dataclasses.field(
        default=default,
        default_factory=default_factory,
        init=init,
        repr=init,
        compare=init,
        metadata=metadata,
    )


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
def slotted(cls: type[T]) -> type[T]:
    return dataclasses.dataclass(kw_only=True, slots="__slots__" not in vars(cls))(cls)


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
def checked(cls: type[T]) -> type[T]:
    declare = pydantic.dataclasses.dataclass(
        kw_only=True, slots=True, config=ConfigDict(defer_build=True)
    )
    return cast(type[T], declare(cls))


@slotted
class Stored:
    """A whole message or row. Its base classes have no slots, so that it can have two."""

    __slots__: ClassVar[tuple[str, ...]] = ()

    v: int = field(default=1, ge=1, le=1, description="Format version")

    @classmethod
    def parse(cls, encoded: bytes) -> Self:
        return cast(Self, adapter_of(cls).validate_json(encoded))

    def encode(self) -> bytes:
        return adapter_of(type(self)).serializer.to_json(self, exclude_none=True)

    def _encode_around(self, holder: object, name: str, value: Json | None) -> bytes:
        """Copies in the text of the value at `holder.name`, which is then not encoded again."""
        serializer = adapter_of(type(self)).serializer
        if value is None or value.data is None or value.data is not getattr(holder, name):
            return serializer.to_json(self, exclude_none=True)
        setattr(holder, name, _GAP)
        try:
            return serializer.to_json(self, exclude_none=True).replace(_GAP_JSON, value.text, 1)
        finally:
            setattr(holder, name, value.data)


@slotted
class Erasable(Stored):
    """One that can hold users' text. `erasure.py` relies on the place of its field."""

    __slots__ = ()

    data_key: Digest | None = field(
        default=None, description="The id of the key that it is encrypted with, if not the ring's"
    )


class _Adapters(dict[type, TypeAdapter[Any]]):
    def __missing__(self, cls: type) -> TypeAdapter[Any]:
        adapter = self[cls] = TypeAdapter[Any](cls)
        adapter.rebuild()
        return adapter


adapter_of = _Adapters().__getitem__


def as_json(part: object, **options: Any) -> Any:
    return adapter_of(type(part)).dump_python(part, mode="json", **options)
