"""The JSON Schema of what a workflow reads or writes. Every derived schema starts from it."""

import re
from typing import Any

from pydantic import TypeAdapter

from callmesh.errors import SetupError
from callmesh.kafka.schemas.declared import Use
from callmesh.kafka.schemas.hints import JsonSchema
from callmesh.protocol.json_schema import schema_of
from callmesh.protocol.messages import Result
from callmesh.protocol.slotted import adapter_of
from callmesh.protocol.values import explain

_BYTES = "binary", "base64", "base64url"
_DEFINITIONS = "$defs", "definitions"
_NAMED_SCHEMAS = "properties", "patternProperties", *_DEFINITIONS
_SCHEMAS = "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"


def input_schema(use: Use) -> JsonSchema:
    capability = use.workflow.capability
    if capability._schemas:
        return capability._schemas[0]
    return schema_of(capability._input.adapter, "validation")


def written_schema(use: Use) -> JsonSchema:
    """Of whole records, so a result's has its envelope. Empty where there is no type."""
    capability, declared = use.workflow.capability, use.topic.schema
    if declared is not None and not use.takes_latest:
        try:
            value = _as_written(TypeAdapter(declared).json_schema(mode="serialization"))
        except Exception as error:
            why = explain(error).splitlines()[0]
            raise SetupError(f"schema= of {use.name} is no type for pydantic: {why}") from None
    elif use.role == "publishes":
        value = {}
    elif capability._schemas:
        value = capability._schemas[1]
    else:
        value = _as_written(schema_of(capability._output.adapter, "serialization"))
    return _result_with(value) if use.role == "output" else value


def _result_with(output: JsonSchema) -> JsonSchema:
    result: JsonSchema = _as_written(adapter_of(Result).json_schema(mode="serialization"))
    # In place, so that it cannot clash with a user's class of the same name.
    failure = result.pop("$defs")["Failure"]
    bare = {word: value for word, value in output.items() if word not in _DEFINITIONS}
    for name, schema in ("error", failure), ("output", bare):
        result["properties"][name] = {"anyOf": [schema, {"type": "null"}], "default": None}
    return result | {word: output[word] for word in _DEFINITIONS if word in output}


def _as_written(node: Any) -> Any:
    """Corrects pydantic's schema for how callmesh writes values, and for a registry's checks."""
    if isinstance(node, list):
        return list(map(_as_written, node))
    if not isinstance(node, dict):
        return node
    # A docstring is no reason for a new version.
    new = {word: value for word, value in node.items() if word != "description"}
    try:
        re.compile(new.get("pattern", ""))
    except re.error:  # pydantic's own engine knows more, and has checked the value already
        del new["pattern"]
    if new.get("format") in _BYTES:  # its limits count the bytes, and not their text
        new = {word: new[word] for word in new if word not in ("minLength", "maxLength")}
    if "$ref" in new.get("propertyNames", ()):  # an enum, whose numbers are text as keys
        del new["propertyNames"]
    for word in new.keys() & _NAMED_SCHEMAS:
        new[word] = {name: _as_written(schema) for name, schema in new[word].items()}
    for word in new.keys() & _SCHEMAS:
        new[word] = _as_written(new[word])
    if properties := new.get("properties"):
        # To Confluent's registry, only a closed object can gain a property compatibly.
        new.setdefault("additionalProperties", False)
        # Computed fields are not written.
        required = new.pop("required", ())
        if names := [name for name in required if not properties.get(name, {}).get("readOnly")]:
            new["required"] = names
    return new
