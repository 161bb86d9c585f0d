"""Settles which schema each topic is written with, before the worker serves.

It is then fixed for the life of the process, so writing needs no registry. Workers also keep it in
their registrations, for redrives, and for a worker that starts while the Schema Registry is down.
"""

import json
import logging
import time
from collections.abc import Iterable

from callmesh.errors import SetupError
from callmesh.kafka.schemas.declared import Use
from callmesh.kafka.schemas.derive_avro import avro_schema
from callmesh.kafka.schemas.derive_protobuf import protobuf_schema
from callmesh.kafka.schemas.encoder import Encoder
from callmesh.kafka.schemas.hints import JsonSchema
from callmesh.kafka.schemas.outage import Outage, RegistryDown
from callmesh.kafka.schemas.outline import identifier, outline_of
from callmesh.kafka.schemas.registry import NotFound, SchemaRegistry, subject_of
from callmesh.kafka.schemas.value_schemas import written_schema
from callmesh.protocol.messages import Failure, Result
from callmesh.protocol.names import digest
from callmesh.protocol.records import Record
from callmesh.protocol.schemas import ResolvedSchema, WriterSchema
from callmesh.protocol.values import BadValue, canonical_json

log = logging.getLogger("callmesh.worker")

# The one draft that every registry can check for compatibility.
_DRAFT = "http://json-schema.org/draft-07/schema#"


def settle(
    registry: SchemaRegistry, uses: list[Use], remembered: Iterable[WriterSchema], is_down: bool
) -> WriterSchema:
    """`uses` are all that write one topic. Waits for the registry, unless it can do without."""
    choice, topic = _Choice(registry, uses), uses[0].name
    earlier = next((each for each in remembered if each.origin == choice.origin), None)
    outage = Outage(f"waiting for the schema of {topic}", f"{topic} can be written")
    while not (is_down and earlier):
        try:
            schema = choice.ask()
        except RegistryDown as down:
            is_down = True
            if earlier is None:
                time.sleep(outage.note(down))
        else:
            outage.end()
            return schema
    log.warning("the Schema Registry is down: writing %s with schema %d again", topic, earlier.id)
    return choice.with_schema(earlier.id, earlier.resolved)


class _Choice:
    def __init__(self, registry: SchemaRegistry, uses: list[Use]) -> None:
        self._registry = registry
        self._use = use = uses[0]
        self._subject = subject_of(use.name)
        self._has_results = any(each.role == "output" for each in uses)
        written = {canonical_json(schema): schema for schema in map(written_schema, uses)}
        self._value_schemas = list(written.values())
        self._takes_latest = all(each.takes_latest for each in uses)
        if not self._takes_latest and (len(written) > 1 or any(e.takes_latest for e in uses)):
            names = sorted({each.workflow.capability.name for each in uses})
            raise SetupError(
                f"{use.name} is written with different types, by {' and '.join(names)}: "
                'give its Topic a schema= that covers them all, or schema="latest"'
            )
        declaration = "latest" if self._takes_latest else min(written)
        self.origin = digest(registry.address, use.name, use.format, declaration)

    def with_schema(self, schema_id: int, resolved: ResolvedSchema) -> WriterSchema:
        return WriterSchema(
            id=schema_id, resolved=resolved, value_schemas=self._value_schemas, origin=self.origin
        )

    def ask(self) -> WriterSchema:
        return self._latest() if self._takes_latest else self._derived()

    def _latest(self) -> WriterSchema:
        try:
            schema = self.with_schema(*self._registry.latest(self._subject))
            if (found := schema.resolved.format) != self._use.format:
                raise BadValue(f'it is {found}, and the topic has format="{self._use.format}"')
            encode = Encoder(schema)
            if self._has_results:  # now, and not as a dead letter for each run
                encode(Record(self._use.name, None, None, _a_failed_result()))
        except NotFound:
            raise SetupError(
                f"the Schema Registry has no subject {self._subject}: register a schema there, "
                f"or give the Topic {self._use.name} a type as its schema="
            ) from None
        except BadValue as error:
            what = "a result" if self._has_results else "a value"
            raise SetupError(
                f"{what} cannot be written with the latest schema of {self._subject}: {error}"
            ) from None
        return schema

    def _derived(self) -> WriterSchema:
        try:
            resolved = ResolvedSchema(
                format=self._use.format, text=self._text_for(self._value_schemas[0])
            )
            Encoder(self.with_schema(0, resolved))  # so that nothing unusable is registered
        except BadValue as error:
            raise SetupError(f"no schema can be derived for {self._use.name}: {error}") from None
        try:
            return self.with_schema(self._registry.register(self._subject, resolved), resolved)
        except BadValue as error:
            raise SetupError(
                f"the schema derived for {self._use.name} cannot be a version of {self._subject} "
                f'({error}): give new fields defaults, or register a schema and use schema="latest"'
            ) from None

    def _text_for(self, schema: JsonSchema) -> str:
        if self._use.format == "json-schema":
            return json.dumps({"$schema": _DRAFT} | schema)
        # Without the mesh's namespace, so that consumers' classes fit every environment.
        bare = self._use.topic.name.replace("{namespace}", "").strip("._-")
        package, outline = f"callmesh.{identifier(bare)}", outline_of(schema)
        if self._use.format == "avro":
            return avro_schema(outline, package)
        earlier = self._registry.versions(self._subject)
        return protobuf_schema(outline, package, (e for e in earlier if e.format == "protobuf"))


def _a_failed_result() -> bytes:
    failure = Failure(kind="error", message="an example", retry_after=1.0)
    return Result(run_id="0", status="failed", error=failure, usage={"usd": 0.5}).encode()
