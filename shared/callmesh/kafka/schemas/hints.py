"""What a type's JSON Schema says about each place in a value.

JSON alone does not say whether text stands for bytes, or whether a type wants an enum's name or its
number. A hint is only advice on such choices: the type itself still validates the value.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

JsonSchema = dict[str, Any]

_ANYTHING: JsonSchema = {}
_COMBINATIONS = "anyOf", "oneOf", "allOf"
_MAX_DEPTH = 32  # of references and unions that lead straight to others, which may be a circle


class Option(NamedTuple):
    """One branch of a union, with no reference left at its top."""

    node: JsonSchema
    root: JsonSchema
    name: str | None  # of the definition that it is

    @property
    def types(self) -> list[str]:
        """Empty if it does not say."""
        given = self.node.get("type", [])
        return [given] if isinstance(given, str) else list(given)


class Hint:
    """Equal places share one hint, so a recursive type has no more hints than it has parts."""

    def __init__(self, options: list[Option], known: dict[tuple[int, ...], "Hint"]) -> None:
        self.options = options
        self._known = known

    @classmethod
    def of(cls, *schemas: JsonSchema) -> "Hint":
        """Of a value that fits any of them. With none, it may be anything."""
        return cls([], {})._below((schema, schema) for schema in schemas or [_ANYTHING])

    @cached_property
    def types(self) -> frozenset[str]:
        return frozenset(name for option in self.options for name in option.types)

    @cached_property
    def formats(self) -> frozenset[str]:
        return frozenset(filter(None, (option.node.get("format") for option in self.options)))

    @cached_property
    def takes_null(self) -> bool:
        return "null" in self.types or any(not option.types for option in self.options)

    @cached_property
    def properties(self) -> dict[str, JsonSchema]:
        """As they are written, with their defaults."""
        return {
            name: node if isinstance(node, dict) else _ANYTHING
            for option in self.options
            for name, node in option.node.get("properties", {}).items()
        }

    def field(self, name: str) -> "Hint":
        return self._fields.get(name) or self.values

    def field_or_alias(self, name: str) -> "Hint":
        """A model may take `raw_body` too, where its JSON Schema has only the alias `rawBody`."""
        return self._fields.get(name) or self._fields_loosely.get(_loosely(name)) or self.values

    @cached_property
    def values(self) -> "Hint":
        """Of an object's keys that are not among its properties."""
        return self._below(
            (node, option.root)
            for option in self._options_of("object")
            for node in option.node.get("patternProperties", {}).values()
            or [option.node.get("additionalProperties", True)]
        )

    @cached_property
    def items(self) -> "Hint":
        return self._below(
            (node, option.root)
            for option in self._options_of("array")
            for node in option.node.get("prefixItems") or [option.node.get("items", True)]
        )

    @cached_property
    def _fields(self) -> dict[str, "Hint"]:
        return {
            name: self._below(
                (option.node["properties"][name], option.root)
                for option in self.options
                if name in option.node.get("properties", {})
            )
            for name in self.properties
        }

    @cached_property
    def _fields_loosely(self) -> dict[str, "Hint"]:
        return {_loosely(name): hint for name, hint in self._fields.items()}

    def _options_of(self, kind: str) -> list[Option]:
        fitting = [option for option in self.options if kind in (option.types or [kind])]
        return fitting or [Option(_ANYTHING, _ANYTHING, None)]

    def _below(self, nodes: Iterable[tuple[Any, JsonSchema]]) -> "Hint":
        options = [option for node, root in nodes for option in _options_in(node, root)]
        key = tuple(id(option.node) for option in options)
        return self._known.setdefault(key, Hint(options, self._known))


def _loosely(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


def _options_in(
    node: Any, root: JsonSchema, name: str | None = None, depth: int = 0
) -> Iterator[Option]:
    if node is False:
        return
    if not isinstance(node, dict) or depth > _MAX_DEPTH:
        yield Option(_ANYTHING, root, None)
    elif isinstance(reference := node.get("$ref"), str):
        name = reference.rpartition("/")[2]
        yield from _options_in(_look_up(reference, root), root, name, depth + 1)
    else:
        branches = [branch for word in _COMBINATIONS for branch in node.get(word, ())]
        if not branches or "properties" in node:
            yield Option(node, root, name)
        for branch in branches:
            yield from _options_in(branch, root, None, depth + 1)


def _look_up(reference: str, root: JsonSchema) -> Any:
    """None unless it is in the same document."""
    document, *steps = reference.split("/")
    node: Any = root if document == "#" else None
    for step in steps:
        node = node.get(step) if isinstance(node, dict) else None
    return node
