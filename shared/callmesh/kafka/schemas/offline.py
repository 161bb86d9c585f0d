"""Lets confluent-kafka's serializers work on a schema that has been fetched already.

Left with the real client, they would call the registry in the middle of a commit, keep every schema
for good, and raise the same errors for an outage as for a bad record.
"""

from typing import Any, cast

from confluent_kafka.schema_registry import (
    RegisteredSchema,
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    topic_subject_name_strategy,
)
from confluent_kafka.serialization import MessageField, SerializationContext

from callmesh.protocol.schemas import Format, ResolvedSchema

SCHEMA_TYPES: dict[Format, str] = {"avro": "AVRO", "protobuf": "PROTOBUF", "json-schema": "JSON"}

# The default strategy would ask the registry which subject a topic has.
READING = {"subject.name.strategy": topic_subject_name_strategy}
WRITING = READING | {"auto.register.schemas": False}
# The stand-in knows one schema, so neither the topic nor the id that it is asked for matters.
CONTEXT = SerializationContext("any", MessageField.VALUE)
# The long form of an id, since the Avro deserializer refuses a record of fewer than six bytes.
ANY_ID = b"\x01" + bytes(16)


class OfflineClient:
    """Answers what the serializers ask of a `SchemaRegistryClient`."""

    def __init__(self, resolved: ResolvedSchema, schema_id: int = 0) -> None:
        kind = SCHEMA_TYPES[resolved.format]
        self._id = schema_id
        self._referenced = {each.name: Schema(each.text, kind) for each in resolved.references}
        references = [SchemaReference(name, name, 1) for name in self._referenced]
        self.schema = Schema(resolved.text, kind, references)

    @property
    def as_client(self) -> SchemaRegistryClient:
        return cast(SchemaRegistryClient, self)

    def config(self) -> dict[str, Any]:
        return {}

    def get_schema_by_guid(self, *_: Any, **__: Any) -> Schema:
        return self.schema

    def get_version(self, subject: str, *_: Any, **__: Any) -> RegisteredSchema:
        return self.lookup_schema(subject, self._referenced[subject])

    def lookup_schema(self, subject: str, schema: Schema, **_: Any) -> RegisteredSchema:
        return RegisteredSchema(
            subject=subject, version=1, schema_id=self._id, guid=None, schema=schema
        )
