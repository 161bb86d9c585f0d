"""Avro, Protobuf and JSON Schema topics, through a Schema Registry."""
