"""Protobuf schemas as descriptors, whether a registry gives them in base64 or as `.proto` text."""

import base64
import importlib
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from callmesh.protocol.schemas import ReferencedSchema, ResolvedSchema
from callmesh.protocol.values import BadValue

# Confluent's serializers do not register these, so a schema imports them with no reference.
_BUILT_IN = {
    "google.protobuf": "any source_context type api descriptor duration empty field_mask struct "
    "timestamp wrappers",
    "google.type": "calendar_period color date datetime dayofweek decimal expr fraction interval "
    "latlng money month phone_number postal_address quaternion timeofday",
    "confluent_kafka.schema_registry.confluent": "meta type.decimal type.variant types.decimal",
}
_ROOT_NAME = "callmesh-root.proto"
_COMPILE_SECONDS = 60.0
# `python -m grpc_tools.protoc` would add its own copies of the built-in files.
_PROTOC = "import sys, grpc_tools.protoc as protoc; sys.exit(protoc.main(sys.argv))"


def is_text(schema: str) -> bool:
    """No `.proto` file can do without one of these, and base64 has neither."""
    return ";" in schema or "{" in schema


def as_base64(file: FileDescriptorProto) -> str:
    return base64.b64encode(file.SerializeToString(deterministic=True)).decode()


def from_base64(text: str, name: str = _ROOT_NAME) -> FileDescriptorProto:
    try:
        file = FileDescriptorProto.FromString(base64.b64decode(text))
    except (ValueError, DecodeError):
        raise BadValue("it is neither a .proto file nor a descriptor") from None
    file.name = name
    return file


def compiled(resolved: ResolvedSchema) -> ResolvedSchema:
    """With every file in base64. Blocks while protoc runs."""
    files, references = dict(_built_in()), []
    for reference in resolved.references:
        if (name := reference.name) not in files:
            files[name] = _descriptor(reference.text, name, files.values())
            references.append(ReferencedSchema(name=name, text=as_base64(files[name])))
    root = _descriptor(resolved.text, _ROOT_NAME, files.values())
    return ResolvedSchema(format="protobuf", text=as_base64(root), references=references)


def load(resolved: ResolvedSchema) -> FileDescriptor:
    """Into a pool of its own, because the versions of a schema all use the same names."""
    pool = DescriptorPool()
    for file in _built_in().values():
        pool.Add(file)
    for reference in resolved.references:
        pool.Add(from_base64(reference.text, reference.name))
    pool.Add(from_base64(resolved.text))
    return pool.FindFileByName(_ROOT_NAME)


@cache
def _built_in() -> dict[str, FileDescriptorProto]:
    """Each after those that it imports."""
    files: dict[str, FileDescriptorProto] = {}

    def add(file: FileDescriptor) -> None:
        for imported in file.dependencies:
            add(imported)
        files.setdefault(file.name, FileDescriptorProto.FromString(file.serialized_pb))

    for package, names in _BUILT_IN.items():
        for name in names.split():
            add(importlib.import_module(f"{package}.{name}_pb2").DESCRIPTOR)
    return files


def _descriptor(
    schema: str, name: str, importable: Iterable[FileDescriptorProto]
) -> FileDescriptorProto:
    if not is_text(schema):
        return from_base64(schema, name)
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        # Not under `name`, which comes from the registry and could lead out of the folder.
        (folder / "text").mkdir()
        (folder / "text" / _ROOT_NAME).write_text(schema, encoding="utf-8")
        (folder / "in").write_bytes(FileDescriptorSet(file=importable).SerializeToString())
        # In a process of its own, since protoc reports errors only on the standard error.
        command = [sys.executable, "-c", _PROTOC, "-Itext", "--descriptor_set_in=in", "-oout"]
        done = subprocess.run(
            [*command, _ROOT_NAME], cwd=folder, capture_output=True, timeout=_COMPILE_SECONDS
        )
        if done.returncode:
            errors = done.stderr.decode(errors="replace").replace(f"{_ROOT_NAME}:", "")
            raise BadValue(f"protoc refuses it: {' '.join(errors.split())}")
        (file,) = FileDescriptorSet.FromString((folder / "out").read_bytes()).file
    file.name = name
    return file
