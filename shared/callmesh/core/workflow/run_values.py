"""The values that pass between one run's code and its journal.

A replay must refuse exactly what the first pass refused, or it would take another path. So each
delivered entry records the rules that it was delivered under, and is replayed under those.

| Rules | Refused |
|---|---|
| 1 | What does not fit its type, and a step whose inputs pass the limit in characters. |
| 2 | Also a value that would change on its way. The limit counts bytes. |
| 3 | As 2, in a worker that has a blob store. So a value can be big. |
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple, TypeVar

from callmesh.protocol.any_size import read_big, write_any_size
from callmesh.protocol.big import Big
from callmesh.protocol.names import digest
from callmesh.protocol.secrets import add_secrets
from callmesh.protocol.unread import unread_keys
from callmesh.protocol.value_types import ValueType, WouldChange
from callmesh.protocol.values import BadValue, Json

T = TypeVar("T")

FIRST_RULES, RULES, RULES_WITH_BLOBS = 1, 2, 3
_MAX_UNREAD = 64
_TOO_MANY = "*"


class Misreading(NamedTuple):
    """Something in a journalled value that the workflow's type did not take."""

    what: str
    key: str | None  # None if the whole value was refused
    problem: str | None  # None if a field that the code has no use for would explain it

    @property
    def digest(self) -> str:
        return digest(self.what, self.key)[:8]


class RunValues:
    def __init__(self) -> None:
        self.rules = RULES
        self.secrets: set[str] = set()
        self._misreadings: dict[tuple[str, str | None], Misreading] = {}

    def encode(self, encode: Callable[[], Json]) -> Json:
        try:
            return encode()
        except WouldChange as refusal:
            if self.rules == FIRST_RULES:
                return Json.of(refusal.data)
            raise

    def write(
        self, value_type: ValueType[T], value: T, what: str, write: Callable[[], Json]
    ) -> Json | Big:
        has_store = self.rules >= RULES_WITH_BLOBS
        as_refused_then = partial(self.encode, write)
        return write_any_size(value_type, value, what, as_refused_then, has_store=has_store)

    def decode(self, value_type: ValueType[T], given: Json, what: str) -> T:
        data, shape = given.data, value_type.shape
        if shape.secret_fields:
            self.note_secrets(data, shape.secret_fields)
        try:
            is_big = type(data) is Big
            value = read_big(value_type, data, what) if is_big else value_type.read(given, what)
        except BadValue as error:
            self._misreadings[what, None] = Misreading(what, None, str(error))
            raise
        if type(data) not in (dict, list):
            return value
        for key, has_default in unread_keys(data, value, optional_keys=shape.has_optional_keys):
            problem = f"{what} has {key}, which its type does not read: was the field renamed?"
            self._misreadings[what, key] = Misreading(what, key, problem if has_default else None)
        return value

    def note_secrets(self, data: Any, fields: Collection[str]) -> None:
        add_secrets(self.secrets, data.data() if type(data) is Big else data, fields)

    def take_misreadings(self) -> list[Misreading]:
        found, self._misreadings = list(self._misreadings.values()), {}
        return found


def to_record(misreadings: list[Misreading]) -> list[str] | None:
    if len(misreadings) > _MAX_UNREAD:
        return [_TOO_MANY]
    return [each.digest for each in misreadings] or None


def new_problem(misreadings: list[Misreading], recorded: list[str] | None) -> str | None:
    """What the code that first took this step could read, and the deployed code cannot."""
    known = recorded or []
    if _TOO_MANY in known:
        return None
    return next((m.problem for m in misreadings if m.problem and m.digest not in known), None)
