"""A capability of the mesh as a tool, in terms that each framework has."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from callmesh.adapters._frameworks.turn import Paused, Turn, id_of, wait_id
from callmesh.adapters._frameworks.waits import Answer, Wait
from callmesh.capability import Capability, Offer
from callmesh.errors import TerminalError
from callmesh.patterns._steps import as_object
from callmesh.protocol.json_schema import schema_of
from callmesh.protocol.secrets import WHOLE_VALUE

Named = Capability[Any, Any] | str
_MAX_NAME = 64  # what providers allow


class MeshTool:
    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self.name = re.sub(r"[^A-Za-z0-9_-]", "_", offer.name)[:_MAX_NAME]
        self.description = offer.description or offer.name
        wrapped = as_object(offer.input_schema, "input")
        self.parameters = wrapped or offer.input_schema
        self._secret_fields = sorted({*_secrets_in(offer.output_schema, WHOLE_VALUE)})
        self._is_wrapped = wrapped is not None

    @classmethod
    def of(cls, capability: Capability[Any, Any]) -> "MeshTool":
        if not isinstance(capability, Capability):
            raise TypeError(f"a tool needs a Capability, for its schema, not {capability!r}")
        schemas = capability._schemas or (
            schema_of(capability._input.adapter, "validation"),
            schema_of(capability._output.adapter, "serialization"),
        )
        name, about = capability.name, capability.description
        return cls(
            Offer(
                name=name,
                description=about,
                kind="agent",
                input_schema=schemas[0],
                output_schema=schemas[1],
            )
        )

    def call(self, where: object, arguments: Any, number: int = 1) -> Wait | Answer:
        """An `Answer` tells the model that its arguments are not valid."""
        try:
            if not isinstance(arguments, dict) or (self._is_wrapped and "input" not in arguments):
                raise ValueError("give an object with the tool's parameters")
            self._offer.check(value := arguments["input"] if self._is_wrapped else arguments)
        except ValueError as error:
            return Answer(error=f"the arguments are not valid: {error}")
        name = self._offer.name
        return Wait(
            id=wait_id(where, (name, value, number)),
            kind="call",
            text=name,
            data=value,
            secret_fields=self._secret_fields,
        )

    def answer(self, turn: Turn, where: object, arguments: Any) -> Answer | None:
        call = self.call(where, arguments)
        return turn.answer_to(call) if isinstance(call, Wait) else call


class MeshTools:
    """Those that `serve` was given: capabilities, and names or patterns to look up."""

    def __init__(self, wanted: Sequence[Named]) -> None:
        listed = [wanted] if isinstance(wanted, str | Capability) else wanted
        self._names = [each for each in listed if isinstance(each, str)]
        self._known = [MeshTool.of(each) for each in listed if not isinstance(each, str)]

    def find(self, turn: Turn) -> list[MeshTool]:
        if not self._names:
            return self._known
        names: Any = self._names
        answer = turn.answer_to(Wait(id=id_of("catalog", names), kind="catalog", data=names))
        if answer is None:
            raise Paused
        if answer.error is not None:
            raise TerminalError(answer.error)
        offers: Any = answer.value
        found = [MeshTool(Offer(**offer)) for offer in offers]
        return list({tool.name: tool for tool in found + self._known}.values())


def _secrets_in(schema: Any, field: str) -> Iterator[str]:
    """The fields that pydantic has marked as secret. A tool found by name has only its schema."""
    if isinstance(schema, list):
        for each in schema:
            yield from _secrets_in(each, field)
    elif isinstance(schema, dict):
        if schema.get("format") == "password":
            yield field
        for key, part in schema.items():
            named = part if key == "properties" and isinstance(part, dict) else {field: part}
            for name, each in named.items():
                yield from _secrets_in(each, name)
