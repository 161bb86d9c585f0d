"""JSON that is framed with the id of a JSON Schema."""

import json
from decimal import Decimal
from typing import Any

from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from jsonschema import Draft7Validator, exceptions, validators
from pydantic_core import from_json, to_json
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
        known: Registry[Any] = Registry().with_resources(
            (each.name, Resource.from_contents(json.loads(each.text), DRAFT7))
            for each in resolved.references
        )
        validator = validators.validator_for(self.schema, default=Draft7Validator)
        self._validator = validator(self.schema, registry=known)

    def check(self, data: Any) -> None:
        if (error := exceptions.best_match(self._validator.iter_errors(data))) is None:
            return
        if error.validator in _RULES_THAT_NAME_ONLY_KEYS:
            raise Misfit(f"is not valid: {error.message}", *error.absolute_path)
        rule = f"{error.validator}: {json.dumps(error.validator_value):.200}"
        raise Misfit(f"breaks the rule {rule}", *error.absolute_path)


class JsonReader:
    def __init__(self, resolved: ResolvedSchema) -> None:
        self._checker = _Checker(resolved)
        self._defaults = Hint.of(self._checker.schema)
        # The workflow's type gets the text itself, in which numbers still have all their digits.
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
