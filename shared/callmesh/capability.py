"""A named, typed thing that can be called."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any, Generic, Literal, TypeVar, overload

from pydantic import AfterValidator
from pydantic_core import PydanticCustomError, to_jsonable_python

from callmesh.protocol.any_size import encode_any_size, read_any_size
from callmesh.protocol.big import Big
from callmesh.protocol.json_schema import check_against, problem_with
from callmesh.protocol.names import check_name
from callmesh.protocol.secrets import SecretFields, field_names
from callmesh.protocol.value_types import PlainJson, ValueType
from callmesh.protocol.values import Json

In = TypeVar("In")
Out = TypeVar("Out")


class Capability(Generic[In, Out]):
    """The contract between callers and whatever serves them: a name and two pydantic types."""

    @overload
    def __init__(
        self, name: str, input_type: type[In], output_type: type[Out], *, description: str = ""
    ) -> None: ...

    # Unions, Literal, Annotated and None are not `type[...]` to a type checker.
    @overload
    def __init__(
        self, name: str, input_type: Any, output_type: Any, *, description: str = ""
    ) -> None: ...

    def __init__(
        self, name: str, input_type: Any, output_type: Any, *, description: str = ""
    ) -> None:
        self.name = check_name("capability", name)
        self.description = description
        self.input_type = input_type
        self.output_type = output_type
        self._schemas: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._input = ValueType[In](input_type)
        self._output = ValueType[Out](output_type)
        self._the_input, self._the_output = f"the input of {name}", f"the output of {name}"
        self._input.warn_of_hazards(self._the_input, stacklevel=3)
        self._output.warn_of_hazards(self._the_output, stacklevel=3)

    @staticmethod
    def from_schema(
        name: str,
        input_schema: dict[str, Any],
        output_schema: dict[str, Any] | None = None,
        *,
        description: str = "",
    ) -> "Capability[Any, Any]":
        """Takes and gives plain JSON data. Inputs are checked against the JSON Schema."""
        checked = Annotated[Any, AfterValidator(partial(_fit, input_schema))]
        capability = _of_plain_json(name, checked, description)
        capability._schemas = input_schema, output_schema or {}
        return capability

    @cached_property
    def _secrets(self) -> SecretFields | None:
        takes, gives = (
            field_names(each.shape.secret_fields) for each in (self._input, self._output)
        )
        return SecretFields(input=takes, output=gives) if takes or gives else None

    def _encode_input(self, value: object, *, has_store: bool) -> Json | Big:
        return encode_any_size(self._input, value, self._the_input, has_store=has_store)

    def _decode_input(self, value: Json | Big) -> In:
        return read_any_size(self._input, value, self._the_input)

    def _encode_output(self, value: object, *, has_store: bool) -> Json | Big:
        return encode_any_size(self._output, value, self._the_output, has_store=has_store)

    def _decode_output(self, value: Json | Big) -> Out:
        return read_any_size(self._output, value, self._the_output)

    def __repr__(self) -> str:
        return f"Capability({self.name!r})"


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A capability as the registry describes it. `ctx.catalog` returns these."""

    name: str
    description: str
    kind: Literal["agent", "workflow"]
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]

    def check(self, value: Any) -> None:
        """Raises `ValueError` if the JSON data does not fit the input's schema."""
        check_against(self.input_schema, value, f"the input of {self.name}")


def _fit(schema: dict[str, Any], value: Any) -> Any:
    data = to_jsonable_python(value)
    if problem := problem_with(schema, data):
        raise PydanticCustomError("json_schema", "{problem}", {"problem": problem})
    return data


def as_capability(capability: Capability[Any, Any] | str) -> Capability[Any, Any]:
    """A bare name takes and gives plain JSON data; its handler still checks the input."""
    if isinstance(capability, Capability):
        return capability
    if isinstance(capability, str):
        return _untyped(capability)
    raise TypeError(f"expected a Capability or its name, not {capability!r}")


@lru_cache(maxsize=1024)
def _untyped(name: str) -> Capability[Any, Any]:
    return _of_plain_json(name, Any, "")


def _of_plain_json(name: str, input_type: Any, description: str) -> Capability[Any, Any]:
    capability: Capability[Any, Any] = Capability(name, input_type, Any, description=description)
    capability._input, capability._output = PlainJson(input_type), PlainJson(Any)
    return capability
