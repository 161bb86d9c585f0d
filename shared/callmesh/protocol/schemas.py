"""Schemas from a Schema Registry, with all that it takes to use them without that registry."""

from typing import Any, Literal

from pydantic import Field

from callmesh.protocol.base import Part

Format = Literal["avro", "protobuf", "json-schema"]


class ReferencedSchema(Part):
    name: str = Field(description="What the schemas that refer to it call it")
    text: str


class ResolvedSchema(Part):
    format: Format
    text: str = Field(description="For Protobuf, a FileDescriptorProto in base64")
    references: list[ReferencedSchema] = Field(
        default_factory=list, description="At any depth. Each comes after those that it refers to."
    )


class WriterSchema(Part):
    """What a service's workers write a topic with."""

    id: int = Field(description="In the Schema Registry")
    resolved: ResolvedSchema
    value_schemas: list[dict[str, Any]] = Field(
        description="JSON Schemas of the types that are written. They say how bytes are spelled."
    )
    origin: str = Field(description="A digest of the registry's address and the declaration")
