"""Turns users' values into JSON data from which they can be had again.

The sender parses its own JSON as the receiver will, and compares. That finds every kind of change,
whichever feature of pydantic or gap in JSON causes it. A value that no form of JSON brings back
is refused, since nobody would notice the change later.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, TypeAdapter

from callmesh.protocol.differences import Comparer, Difference
from callmesh.protocol.plain import are_identical, walk, within
from callmesh.protocol.secrets import masked
from callmesh.protocol.shapes import Shape, shape_of
from callmesh.protocol.values import (
    BadValue,
    Json,
    encode_value,
    parse_value,
    validate_value,
    write_value,
)

T = TypeVar("T")

_SECRETS = SecretStr, SecretBytes, Secret
_STARS = "*" * 10
_UNDECLARED_SECRET = Difference(
    (), "holds a secret, which can be hidden only where its type is declared"
)


class WouldChange(BadValue):
    """`data` is the JSON as pydantic writes it, which is what a journal may rest on."""

    def __init__(self, what: str, how: object, data: Any) -> None:
        super().__init__(f"{what} cannot be sent unchanged: {how}")
        self.how = str(how)
        self.data = data


class ValueType(Generic[T]):
    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation

    @cached_property
    def adapter(self) -> TypeAdapter[T]:
        return TypeAdapter(self._annotation)

    @cached_property
    def shape(self) -> Shape:
        self.adapter.rebuild()  # it may have been deferred, or have waited for a forward reference
        return shape_of(self.adapter.core_schema, self._annotation)

    def warn_of_hazards(self, what: str, *, stacklevel: int) -> None:
        shape = self._shape_so_far()
        for hazard in shape.losses | shape.ambiguities:
            text = f"{what} may not survive JSON: {hazard}. A value that would change is refused."
            warnings.warn(text, stacklevel=stacklevel)

    def warn_of_secrets(self, what: str, *, stacklevel: int) -> None:
        if self._shape_so_far().secret_fields:
            warnings.warn(f"{what} will hold a secret in clear", stacklevel=stacklevel)

    def _shape_so_far(self) -> Shape:
        try:
            # Of a copy, because the names in a forward reference may be defined later.
            return ValueType[T](self._annotation).shape
        except Exception:  # a type that cannot be used says so at its first use
            return Shape()

    def validate(self, value: object, what: str) -> T:
        return validate_value(self.adapter, value, what)

    def decode(self, data: Any, what: str) -> T:
        return self.read(Json.of(data), what)

    def read(self, value: Json, what: str) -> T:
        # From the text, so that strict types accept their JSON forms.
        return parse_value(self.adapter, value.text, what)

    def write(self, value: T, what: str, given: object = None) -> Json:
        """For a receiver with this type. `given` is what `value` was validated from."""
        written = write_value(self.adapter, value, what)
        if self._annotation is str and type(value) is str:
            return written
        if refusal := self._refusal_of(value, given):
            raise WouldChange(what, refusal, written.data)
        changes = []
        for form in self._forms(value, written, what):
            try:
                arrived = parse_value(self.adapter, form.text, what)
            except BadValue:
                continue
            if _have_identical_fields(value, arrived) or not (
                change := self._difference(value, arrived)
            ):
                return form
            changes.append(change)
            if change.is_final:
                break
        if changes:
            raise WouldChange(what, changes[0], written.data)
        # A receiver with this type will refuse it, and say why. One without may want just this.
        return Json.of(self.export(value, what, written.data))

    def export(self, value: T, what: str, written: Any = None) -> Any:
        """For a reader whose type is not known. It must only survive being JSON."""
        written = encode_value(self.adapter, value, what) if written is None else written
        data, fields = _exported(self._as_python(value), written, what), self.shape.secret_fields
        if data is not written and masked(data, fields) != masked(written, fields):
            raise WouldChange(what, _UNDECLARED_SECRET, written)
        return data

    def write_for_anyone(self, value: T, what: str) -> Json:
        return Json.of(self.export(value, what))

    def write_parsed(self, value: T, original: Any, what: str) -> Json:
        """For a value that was parsed from the JSON data `original`.

        Its own JSON comes first, since that pins what a `default_factory` made. But a validator
        that changes what it is given must be given the original again.
        """
        with suppress(BadValue):
            written = self.write(value, what)
            self.read(written, what)
            return written
        forms = []
        for form in _overlaid(encode_value(self.adapter, value, what), original), original:
            with suppress(BadValue):
                forms.append((self._difference(value, self.decode(form, what)) is not None, form))
        # If both differ, the type makes something new in each parse, which nobody sent.
        _, form = min(forms, key=lambda each: each[0], default=(True, original))
        return Json.of(export(form, what))

    @cached_property
    def _comparer(self) -> Comparer:
        return Comparer(self.shape.places, _json_form)

    def _refusal_of(self, value: T, given: object) -> str | None:
        """What the comparison would not see."""
        shape = self.shape
        is_at_risk = shape.secret_fields or shape.losses or shape.ambiguities
        if shape.has_iterators and is_at_risk:
            for _ in within(value, Iterator, into_models=True):
                return "the items of an iterator cannot be checked, so declare a list"
        if given is value or are_identical(given, value):
            return None
        # Validation has kept only one of `1` and `"1"`.
        for item in walk(given):
            if isinstance(item, dict) and len(set(map(str, item))) < len(item):
                return "two keys of a dictionary are the same in JSON"
        return None

    def _difference(self, sent: Any, arrived: Any) -> Difference | None:
        is_several_values = self._annotation is Any and type(sent) is tuple  # `return a, b`
        try:
            return self._comparer.difference(list(sent) if is_several_values else sent, arrived)
        except RecursionError:  # an object with no equality, whose state leads back to itself
            return None

    def _forms(self, value: T, written: Json, what: str) -> Iterator[Json]:
        if self.shape.secret_fields:
            yield Json.of(_revealed(self._as_python(value), written.data, what))
        yield written
        if not self.shape.has_iterators:
            # Pydantic does not validate a default, so one that is left out comes back as it is.
            sparse = write_value(self.adapter, value, what, exclude_defaults=True).data
            yield Json.of(_revealed(self._as_python(value, exclude_defaults=True), sparse, what))

    def _as_python(self, value: T, *, exclude_defaults: bool = False) -> Any:
        """The same tree as its JSON, with secrets, keys and numbers still as they are."""
        try:
            return self.adapter.dump_python(
                value,
                by_alias=True,
                round_trip=True,
                exclude_defaults=exclude_defaults,
                warnings=False,
            )
        except Exception:  # such as a set of models, whose dictionaries cannot be hashed
            return None


class PlainJson(ValueType[Any]):
    """For a capability that is known by its name or its schema, whose far end has its own type."""

    def write(self, value: Any, what: str, given: object = None) -> Json:
        original = value if given is None else given
        written = write_value(self.adapter, value, what)
        if not are_identical(original, written.data) and isinstance(
            loss := _json_form(original), Difference
        ):
            raise WouldChange(what, loss, written.data)
        return written


def type_for(annotation: Any) -> ValueType[Any]:
    # By its text too, because unions are equal whatever their order, and the order matters.
    return _type_for(annotation, repr(annotation))


@lru_cache(maxsize=256)
def _type_for(annotation: Any, _: str) -> ValueType[Any]:
    return ValueType(annotation)


ANY = ValueType[Any](Any)


def export(value: Any, what: str) -> Any:
    """For a value of no declared type, whose sender knows if it holds a secret."""
    return _exported(ANY._as_python(value), encode_value(ANY.adapter, value, what), what)


def encode_untyped(value: Any, what: str) -> Any:
    """For a receiver whose type the sender does not have. A model in it must fit its own class."""
    for model in within(value, BaseModel):
        try:
            type_for(type(model)).write(model, what, given=model)
        except WouldChange as error:
            raise WouldChange(what, error.how, encode_value(ANY.adapter, value, what)) from None
    return export(value, what)


def holds_a_secret(value: Any) -> bool:
    return any(True for _ in within(ANY._as_python(value), _SECRETS))


def _have_identical_fields(sent: Any, arrived: Any) -> bool:
    """A quick look, which settles it for a model whose fields are all of built-in types."""
    return (
        type(sent) is type(arrived)
        and isinstance(sent, BaseModel)
        and not (sent.__pydantic_extra__ or sent.__pydantic_private__)
        and not (arrived.__pydantic_extra__ or arrived.__pydantic_private__)
        and are_identical(sent.__dict__, arrived.__dict__)
    )


def _json_form(value: Any) -> Any:
    try:
        if isinstance(value, BaseModel) and not (own := type_for(type(value))).shape.secret_fields:
            own.write(value, "it", given=value)
            return encode_value(own.adapter, value, "it")
        return _UNDECLARED_SECRET if holds_a_secret(value) else encode_untyped(value, "it")
    except WouldChange as error:
        return Difference((), f"would change: {error.how}")


def _exported(objects: Any, written: Any, what: str) -> Any:
    if loss := _loss_in(objects, written):
        raise WouldChange(what, loss, written)
    return _revealed(objects, written, what)


def _pairs(objects: Any, data: Any) -> list[tuple[Any, Any]] | None:
    """Each key or index of the JSON data, with the object that was written there."""
    if isinstance(objects, Mapping) and isinstance(data, dict) and len(objects) == len(data):
        return list(zip(data, objects.values(), strict=True))
    is_sequence = isinstance(data, list) and hasattr(objects, "__len__")
    return list(enumerate(objects)) if is_sequence and len(objects) == len(data) else None


def _loss_in(objects: Any, data: Any) -> Difference | None:
    if are_identical(objects, data):
        return None
    if isinstance(objects, float) and not math.isfinite(objects) and data is None:
        return Difference((), "is not a finite number, and would arrive as None")
    if isinstance(objects, dict) and isinstance(data, dict) and len(data) < len(objects):
        # Unless the type's own serializer for JSON has left some out.
        keys = encode_value(ANY.adapter, dict.fromkeys(objects), "its keys")
        if len(keys) < len(objects):
            return Difference((), "has two keys that are the same in JSON")
    for key, part in _pairs(objects, data) or ():
        if loss := _loss_in(part, data[key]):
            return Difference((key, *loss.path), loss.what)
    return None


def _revealed(objects: Any, data: Any, what: str) -> Any:
    """The JSON data, with each secret's value where pydantic wrote its stars."""
    if not any(True for _ in within(objects, _SECRETS)):
        return data
    try:
        return encode_value(ANY.adapter, _with_secrets(objects, data), "a secret in it")
    except BadValue as error:
        raise WouldChange(what, error, data) from None


def _with_secrets(objects: Any, data: Any) -> Any:
    if isinstance(objects, _SECRETS):
        # Anything else was written by the user's own serializer.
        return objects.get_secret_value() if data in (_STARS, str(objects)) else data
    if (pairs := _pairs(objects, data)) is None:
        return data
    parts = {key: _with_secrets(part, data[key]) for key, part in pairs}
    return parts if isinstance(data, dict) else list(parts.values())


def _overlaid(written: Any, original: Any) -> Any:
    """The original, with what only the parsed value has."""
    if isinstance(written, dict) and isinstance(original, dict):
        return written | {key: _overlaid(written.get(key), item) for key, item in original.items()}
    if isinstance(written, list) and isinstance(original, list) and len(written) == len(original):
        return list(map(_overlaid, written, original))
    return original
