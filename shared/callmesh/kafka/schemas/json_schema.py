"""JSON that is framed with the id of a JSON Schema."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any
from urllib.parse import urljoin

from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from jsonschema import Draft7Validator, ValidationError, exceptions, validators
from pydantic_core import SchemaValidator, core_schema, from_json, to_json
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT7

from callmesh.kafka.schemas import offline
from callmesh.kafka.schemas.hints import Hint
from callmesh.kafka.schemas.misfit import Misfit
from callmesh.kafka.schemas.to_json import Fields, identity_of
from callmesh.protocol.framing import Decoded
from callmesh.protocol.schemas import ResolvedSchema

# confluent-kafka's validator would fetch any URL in a `$ref`, and its errors quote the value.
_UNCHECKED = {"validate": False}
_RULES_THAT_NAME_ONLY_KEYS = "required", "additionalProperties"


class _Checker:
    def __init__(self, resolved: ResolvedSchema) -> None:
        self.schema = json.loads(resolved.text)
        referenced = {each.name: json.loads(each.text) for each in resolved.references}
        documents = [each for each in (self.schema, *referenced.values()) if isinstance(each, dict)]
        # A reference is registered under the text of its `$ref`, which may be relative to an `$id`.
        bases = [*(each.get("$id", "") for each in documents), ""]
        known: Registry[Any] = Registry().with_resources(
            (urljoin(base, name), Resource.from_contents(document, DRAFT7))
            for base in bases
            for name, document in referenced.items()
        )
        draft = validators.validator_for(self.schema, default=Draft7Validator)
        for document in documents:
            if validators.validator_for(document, default=draft) is draft:
                document.pop("$schema", None)  # or a `$ref` to it would bring back the stock rules
        self._validator = _with_our_rules(draft)(self.schema, registry=known)

    def check(self, data: Any) -> None:
        if (error := exceptions.best_match(self._validator.iter_errors(data))) is None:
            return
        if error.validator in _RULES_THAT_NAME_ONLY_KEYS:
            raise Misfit(f"is not valid: {error.message}", *error.absolute_path)
        rule = f"{error.validator}: {json.dumps(error.validator_value):.200}"
        raise Misfit(f"breaks the rule {rule}", *error.absolute_path)


@cache
def _with_our_rules(draft: Any) -> Any:
    rules = {"multipleOf": _multiple_of, "pattern": _pattern}
    return validators.extend(draft, rules)  # type: ignore[no-untyped-call]


def _multiple_of(validator: Any, step: float, data: Any, _: Any) -> Iterator[ValidationError]:
    """In decimal: as floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(data, "number") and Fraction(str(data)) % Fraction(str(step)):
        yield ValidationError("is no multiple")


def _pattern(validator: Any, pattern: str, data: Any, _: Any) -> Iterator[ValidationError]:
    if not validator.is_type(data, "string"):
        return
    try:
        matches = re.search(pattern, data) is not None
    except re.error:
        matches = _in_pydantics_engine(pattern).isinstance_python(data)
    if not matches:
        yield ValidationError("does not match")


@lru_cache
def _in_pydantics_engine(pattern: str) -> SchemaValidator:
    r"""It knows Java's `\p{L}` and `(?<name>...)`, and Python's does not."""
    return SchemaValidator(core_schema.str_schema(pattern=pattern))


class JsonReader:
    def __init__(self, resolved: ResolvedSchema) -> None:
        self._checker = _Checker(resolved)
        self._defaults = Hint.of(self._checker.schema)
        # The workflow's type gets the text itself, as it would from a plain topic.
        self._deserializer = JSONDeserializer(
            None,
            schema_registry_client=offline.OfflineClient(resolved).as_client,
            conf=offline.READING | _UNCHECKED,
            json_decode=bytes,
        )

    def read(self, body: bytes, hint: Hint) -> Decoded:
        text = self._deserializer(offline.ANY_ID + body, offline.CONTEXT) or b""
        self._checker.check(from_json(text))
        exact = json.loads(text, parse_float=Decimal)
        return Decoded(text, identity_of(_with_defaults_marked(exact, self._defaults)))


class JsonWriter:
    def __init__(self, resolved: ResolvedSchema, schema_id: int) -> None:
        self._checker = _Checker(resolved)
        client = offline.OfflineClient(resolved, schema_id)
        self._serializer = JSONSerializer(
            client.schema, client.as_client, conf=offline.WRITING | _UNCHECKED, json_encode=bytes
        )

    def write(self, data: Any, hint: Hint) -> bytes | None:
        self._checker.check(data)
        # As text, or the serializer would turn a null into a tombstone.
        value: bytes | None = self._serializer(to_json(data), offline.CONTEXT)
        return value


def _with_defaults_marked(data: Any, schema: Hint) -> Any:
    if isinstance(data, list):
        return [_with_defaults_marked(item, schema.items) for item in data]
    if not isinstance(data, dict):
        return data
    fields = Fields("")
    for name, item in data.items():
        fields[name] = _with_defaults_marked(item, schema.field(name))
        declared = schema.properties.get(name, {})
        if "default" in declared and identity_of(declared["default"]) == identity_of(item):
            fields.at_default.add(name)
    return fields
