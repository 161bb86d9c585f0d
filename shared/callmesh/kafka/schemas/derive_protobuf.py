"""A Protobuf schema for an outline.

A field keeps the number that it had in the subject's earlier versions, and a new field takes one
that none of them used. If fields were numbered in order, one that was added in the middle of a
model would make consumers read each later field as its neighbour. For the same reason, a class
with a new name takes over the numbers of the message that was in its place.
"""

from collections import defaultdict
from collections.abc import Iterable

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
)

from callmesh.kafka.schemas import proto_files
from callmesh.kafka.schemas.outline import ListOf, MapOf, Nullable, Outline, Struct
from callmesh.protocol.schemas import ResolvedSchema
from callmesh.protocol.values import BadValue

_SCALARS: dict[Outline, int] = {
    "boolean": FieldDescriptorProto.TYPE_BOOL,
    "long": FieldDescriptorProto.TYPE_INT64,
    "double": FieldDescriptorProto.TYPE_DOUBLE,
    "bytes": FieldDescriptorProto.TYPE_BYTES,
    "string": FieldDescriptorProto.TYPE_STRING,
    "date": FieldDescriptorProto.TYPE_STRING,
    "uuid": FieldDescriptorProto.TYPE_STRING,
}
_TIMESTAMP = "google/protobuf/timestamp.proto", ".google.protobuf.Timestamp"
_JSON_VALUE = "google/protobuf/struct.proto", ".google.protobuf.Value"
_OPTIONAL, _REPEATED = FieldDescriptorProto.LABEL_OPTIONAL, FieldDescriptorProto.LABEL_REPEATED


def protobuf_schema(outline: Outline, package: str, earlier: Iterable[ResolvedSchema]) -> str:
    """In base64, which is how confluent-kafka's serializer registers a schema."""
    if not isinstance(outline, Struct):
        raise BadValue("a Protobuf record is a message, so its type must be a model")
    deriver = _Deriver(package, earlier)
    deriver.define(outline, deriver.root)
    return proto_files.as_base64(deriver.file)


class _Deriver:
    def __init__(self, package: str, earlier: Iterable[ResolvedSchema]) -> None:
        name = f"{package.replace('.', '/')}.proto"
        self.file = FileDescriptorProto(name=name, package=package, syntax="proto3")
        self._defined: set[Struct] = set()
        # By message.
        self._numbers: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._highest: defaultdict[str, int] = defaultdict(int)
        self._held: defaultdict[str, dict[str, str]] = defaultdict(dict)  # each field's message
        self.root = ""  # of the latest version
        for version in earlier:
            messages = proto_files.from_base64(version.text).message_type
            if messages:
                self._learn(messages[0], self.root, {each.name: each for each in messages})
                self.root = messages[0].name
            for message in messages:
                for field in message.field:
                    self._note(message.name, field.name, field.number)
                    self._held[message.name][field.name] = _message_in(field, message)

    def _learn(
        self, message: DescriptorProto, former: str, unseen: dict[str, DescriptorProto]
    ) -> None:
        """Keeps the numbers that a message gave up under a former name from being used again."""
        del unseen[message.name]
        self._highest[message.name] = self._highest[message.name] or self._highest[former]
        for field in message.field:
            if (inner := unseen.get(_message_in(field, message))) is not None:
                self._learn(inner, self._held[former].get(field.name, ""), unseen)

    def define(self, struct: Struct, former: str) -> None:
        """`former` is the message that was in this place, if any."""
        if struct in self._defined:
            return
        self._defined.add(struct)
        if not self._numbers[struct.name]:
            self._numbers[struct.name] = dict(self._numbers[former])
            self._held[struct.name] = dict(self._held[former])
            self._highest[struct.name] = max(self._highest[struct.name], self._highest[former])
        message = self.file.message_type.add(name=struct.name)
        for member in struct.members:
            number = self._numbers[struct.name].get(member.name) or self._highest[struct.name] + 1
            self._note(struct.name, member.name, number)
            field = message.field.add(name=member.name, number=number, label=_OPTIONAL)
            self._describe(message, field, member.outline, is_required=member.is_required)
            if inner := _struct_in(member.outline):
                self.define(inner, self._held[struct.name].get(member.name, ""))

    def _note(self, message: str, field: str, number: int) -> None:
        self._numbers[message][field] = number
        self._highest[message] = max(self._highest[message], number)

    def _describe(
        self,
        message: DescriptorProto,
        field: FieldDescriptorProto,
        outline: Outline,
        *,
        is_required: bool,
    ) -> None:
        plain = outline.of if isinstance(outline, Nullable) else outline
        if isinstance(plain, ListOf):
            field.label = _REPEATED
            self._set_type(field, plain.of)
        elif isinstance(plain, MapOf):
            words = (word[:1].upper() + word[1:] for word in field.name.split("_"))
            entry = message.nested_type.add(name=f"{''.join(words)}Entry")
            entry.options.map_entry = True
            self._set_type(entry.field.add(name="key", number=1, label=_OPTIONAL), "string")
            self._set_type(entry.field.add(name="value", number=2, label=_OPTIONAL), plain.of)
            field.label, field.type = _REPEATED, field.TYPE_MESSAGE
            field.type_name = f".{self.file.package}.{message.name}.{entry.name}"
        else:
            self._set_type(field, plain)
            # Without `optional`, a field that is absent reads as zero.
            if plain in _SCALARS and not (is_required and plain is outline):
                field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{field.name}")

    def _set_type(self, field: FieldDescriptorProto, outline: Outline) -> None:
        field.type = _SCALARS.get(outline, field.TYPE_MESSAGE)
        if isinstance(outline, Struct):
            field.type_name = f".{self.file.package}.{outline.name}"
        elif outline not in _SCALARS:
            # The items of a list or map cannot be null, or be lists or maps themselves.
            imported, field.type_name = _TIMESTAMP if outline == "timestamp" else _JSON_VALUE
            if imported not in self.file.dependency:
                self.file.dependency.append(imported)


def _struct_in(outline: Outline) -> Struct | None:
    """The one that a field of this outline holds as a message."""
    plain = outline.of if isinstance(outline, Nullable) else outline
    item = plain.of if isinstance(plain, ListOf | MapOf) else plain
    return item if isinstance(item, Struct) else None


def _message_in(field: FieldDescriptorProto, parent: DescriptorProto) -> str:
    """The short name of its type, or of its values' if it is a map. Empty for a scalar."""
    name: str = field.type_name.rpartition(".")[2]
    for nested in parent.nested_type:
        if nested.name == name and nested.options.map_entry:
            return _message_in(nested.field[-1], nested)
    return name
