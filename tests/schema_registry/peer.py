"""Someone else's program, which uses only confluent-kafka; and our end, without a broker."""

import base64
import json
import tempfile
import uuid
from functools import cache
from pathlib import Path

import grpc_tools.protoc
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import descriptor_pool, message_factory, struct_pb2, timestamp_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.type import date_pb2
from pydantic import TypeAdapter

from callmesh import Capability, Service, Topic
from callmesh.kafka.schemas.formats import Formats
from callmesh.protocol.cloudevents import payload_of
from callmesh.protocol.records import Record
from callmesh.settings import Settings

FORMATS = "avro", "protobuf", "json-schema"
# The default strategy waits for a producer to tell it the cluster's id.
BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}


def avro_record(name, /, **fields):
    """A tuple is a type and a default."""
    described = [
        {"name": key, "type": kind[0], "default": kind[1]}
        if isinstance(kind, tuple)
        else {"name": key, "type": kind}
        for key, kind in fields.items()
    ]
    return {"type": "record", "name": name, "fields": described}


@cache
def proto_classes(main, **imported):
    """What protoc would generate for `main.proto` and the files that it imports, by full name."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"main": main, **imported}.items():
            Path(folder, f"{name}.proto").write_text(text)
        includes = folder, Path(grpc_tools.__file__).with_name("_proto")
        includes += (Path(date_pb2.__file__).parents[2],)
        flags = [*(f"-I{each}" for each in includes), "--include_imports", f"-o{folder}/out"]
        assert grpc_tools.protoc.main(["protoc", *flags, "main.proto"]) == 0
        files = FileDescriptorSet.FromString(Path(folder, "out").read_bytes()).file
    return message_factory.GetMessages(files)


class Peer:
    def __init__(self, url, topic=None):
        self.url, self.topic = url, topic or f"topic-{uuid.uuid4().hex[:8]}"
        self.client = SchemaRegistryClient({"url": url})

    def register(self, schema, kind="AVRO", references=(), subject=None, **more):
        text = schema if isinstance(schema, str) else json.dumps(schema)
        subject = subject or f"{self.topic}-value"
        return self.client.register_schema(subject, Schema(text, kind, list(references), **more))

    def avro(self, schema, value, references=(), **conf):
        schema = Schema(json.dumps(schema), "AVRO", list(references))
        return self._record(AvroSerializer(self.client, schema, conf=BY_TOPIC | conf), value)

    def json(self, schema, value, references=(), **conf):
        draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
        schema = Schema(json.dumps(draft | schema), "JSON", list(references))
        return self._record(JSONSerializer(schema, self.client, conf=BY_TOPIC | conf), value)

    def protobuf(self, message, **conf):
        return self._record(
            ProtobufSerializer(type(message), self.client, BY_TOPIC | conf), message
        )

    def _record(self, serializer, value):
        context = SerializationContext(self.topic, "value", [])
        return Record(self.topic, 0, None, serializer(value, context), context.headers)

    def read(self, kind, value, message_class=None):
        if kind == "avro":
            deserializer = AvroDeserializer(self.client, conf=BY_TOPIC)
        elif kind == "protobuf":
            message_class = message_class or self.class_for(value)
            deserializer = ProtobufDeserializer(message_class, BY_TOPIC, self.client)
        else:
            deserializer = JSONDeserializer(None, None, self.client, BY_TOPIC)
        return deserializer(value, SerializationContext(self.topic, "value"))

    def class_for(self, value):
        """The first message of the registered schema, as if it had been generated."""
        pool = descriptor_pool.DescriptorPool()
        for module in struct_pb2, timestamp_pb2:
            pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        schema = self.client.get_schema(int.from_bytes(value[1:5]), fmt="serialized")
        file = pool.AddSerializedFile(base64.b64decode(schema.schema_str))
        return message_factory.GetMessageClass(next(iter(file.message_types_by_name.values())))

    def versions(self):
        return self.client.get_versions(f"{self.topic}-value")


def service_with(takes=str, gives=str, **topics):
    service = Service("ours")

    @service.workflow(Capability("work", takes, gives), **topics)
    async def work(ctx, value):
        raise NotImplementedError

    return service


def open_formats(url, service, registered=(), **properties):
    return Formats(service, Settings(schema_registry={"url": url, **properties}), registered)


class Input:
    """What a workflow gets from the peer's topic."""

    def __init__(self, peer, kind, takes, **properties):
        service = service_with(takes, input=Topic(peer.topic, format=kind))
        self.decode = open_formats(peer.url, service, **properties).decoders[peer.topic]
        self._type = TypeAdapter(takes)

    def value(self, record):
        return self._type.validate_json(payload_of(self.decode(record)).data)

    def identity(self, record):
        return payload_of(self.decode(record)).event_id
