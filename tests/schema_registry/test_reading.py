"""Records from Confluent's serializers, as a workflow's type gets them."""

import base64
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Any, Literal
from uuid import UUID

import pytest
from confluent_kafka.schema_registry import (
    RuleSet,
    SchemaReference,
    header_schema_id_serializer,
)
from pydantic import Base64Bytes, BaseModel, ConfigDict, create_model
from pydantic.alias_generators import to_camel

from callmesh.protocol.audit import with_tag
from callmesh.protocol.cloudevents import payload_of
from callmesh.protocol.records import Record
from callmesh.protocol.values import BadValue
from schema_registry.peer import FORMATS, Input, Peer, avro_record, proto_classes

NOON = datetime(2026, 3, 1, 12, 0, 0, 123000, UTC)
ID = UUID("12345678-1234-5678-1234-567812345678")
BINARY = b"\xff\xfe\x00\xfb"
ORDER = avro_record("Order", id="string")
ORDER_PROTO = 'syntax = "proto3"; package shop; message Order { string id = 1; %s }'
ORDER_JSON = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}


class Order(BaseModel):
    id: str
    priority: str = "normal"


class Binary(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    data: bytes


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


def order(peer, kind, text="a", **conf):
    if kind == "protobuf":
        return peer.protobuf(proto_classes(ORDER_PROTO % "")["shop.Order"](id=text), **conf)
    write, schema = (peer.avro, ORDER) if kind == "avro" else (peer.json, ORDER_JSON)
    return write(schema, {"id": text}, **conf)


def evolved_order(peer, kind, priority=None):
    if kind == "protobuf":
        message = proto_classes(ORDER_PROTO % "optional string priority = 2;")["shop.Order"]
        return peer.protobuf(message(id="a", priority=priority))
    value = {"priority": priority or "normal", "id": "a"}
    if kind == "avro":
        return peer.avro(avro_record("Order", priority=("string", "normal"), id="string"), value)
    added = {"priority": {"type": "string", "default": "normal"}}
    return peer.json(ORDER_JSON | {"properties": ORDER_JSON["properties"] | added}, value)


def test_avros_types_arrive_as_pythons(peer):
    class Colour(Enum):
        RED = "RED"

    class Card(BaseModel):
        last4: str

    class Everything(BaseModel):
        model_config = ConfigDict(strict=True)
        big: int
        ratio: float
        price: Decimal
        at: datetime
        local: datetime
        day: date
        clock: time
        id: UUID
        raw_id: UUID
        colour: Colour
        payment: Card | str | None
        counts: dict[str, list[int | None]]
        text: bytes
        photo: Binary
        signed: Base64Bytes
        other: Any

    schema = avro_record(
        "Everything",
        big="long",
        ratio=["null", "float"],
        price=logical("bytes", "decimal", precision=30, scale=2),
        at=["null", logical("long", "timestamp-millis")],
        local=logical("long", "local-timestamp-micros"),
        day=logical("int", "date"),
        clock=logical("int", "time-millis"),
        id=logical("string", "uuid"),
        raw_id={"type": "fixed", "name": "Id", "size": 16},
        colour={"type": "enum", "name": "Colour", "symbols": ["BLUE", "RED"]},
        payment=["null", "string", avro_record("Card", last4="string")],
        counts={"type": "map", "values": {"type": "array", "items": ["null", "int"]}},
        text="bytes",
        photo=avro_record("Photo", data="bytes"),
        signed="bytes",
        other=["Colour", "bytes"],
    )
    same = {
        "big": 2**63 - 1,
        "ratio": 0.1,
        "price": Decimal("12345678901234567890123.45"),
        "at": NOON,
        "local": NOON.replace(tzinfo=None),
        "day": NOON.date(),
        "clock": NOON.time(),
        "id": ID,
        "payment": {"last4": "4242"},
        "counts": {"a": [1, None]},
        "text": "é".encode(),
        "photo": {"data": BINARY},
    }
    sent = same | {"raw_id": ID.bytes, "colour": "RED", "signed": BINARY, "other": BINARY}
    got = Input(peer, "avro", Everything).value(peer.avro(schema, sent))
    assert got.model_dump(include=set(same)) == same
    assert (got.raw_id, got.colour, got.signed) == (ID, Colour.RED, BINARY)
    assert got.other == base64.b64encode(BINARY).decode()


PRICE = logical("bytes", "decimal", precision=4, scale=2)


def framed(peer, schema, body, kind="AVRO", references=()):
    """For what another language's serializer writes, and Python's would refuse."""
    return Record(peer.topic, 0, None, peer.register(schema, kind, references).to_bytes(5) + body)


def test_an_avro_decimal_with_more_digits_than_its_schema_says_is_not_rounded(scripted):
    peer = Peer(scripted.url)
    record = framed(peer, avro_record("Order", price=PRICE), b"\x06" + (123456).to_bytes(3))
    assert Input(peer, "avro", dict[str, Decimal]).value(record) == {"price": Decimal("1234.56")}


@pytest.mark.parametrize(
    ("kind", "stored", "plain", "declared"),
    [
        (logical("long", "timestamp-millis"), 2**63 - 1, int, datetime),
        (logical("int", "date"), 35 * 86400, int, date),  # as seconds, it would be a date
        (logical("string", "uuid"), "", str, UUID),
    ],
)
def test_a_value_that_its_logical_type_cannot_hold_fails_only_where_that_type_is_declared(
    scripted, kind, stored, plain, declared
):
    peer = Peer(scripted.url)
    body = peer.avro(avro_record("Order", id="string", x=kind["type"]), {"id": "a", "x": stored})
    record = framed(peer, avro_record("Order", id="string", x=kind), body.value[5:])
    assert Input(peer, "avro", Order).value(record) == Order(id="a")
    assert Input(peer, "avro", create_model("Plain", x=plain)).value(record).x == stored
    with pytest.raises((BadValue, ValueError), match=r"x is a date or time|x\s+.*valid UUID"):
        Input(peer, "avro", create_model("Declared", x=declared)).value(record)


def test_a_field_that_is_taken_by_its_name_and_not_its_alias_keeps_its_bytes(scripted):
    class File(BaseModel, alias_generator=to_camel, populate_by_name=True):
        raw_body: bytes
        page_count: int = 1

    peer = Peer(scripted.url)
    schema = avro_record("File", raw_body="bytes", page_count=["null", "int"])
    record = peer.avro(schema, {"raw_body": b"hi", "page_count": None})
    assert Input(peer, "avro", File).value(record) == File(raw_body=b"hi")


def test_avro_follows_references_at_any_depth_and_its_own_name(peer):
    place = avro_record("geo.Place", city="string")
    person = avro_record("crm.Person", home="geo.Place")
    peer.register(place, subject=f"{peer.topic}-place")
    to_place = SchemaReference("geo.Place", f"{peer.topic}-place", 1)
    peer.register(person, references=[to_place], subject=f"{peer.topic}-person")
    to_person = SchemaReference("crm.Person", f"{peer.topic}-person", 1)
    chain = avro_record("Link", who="crm.Person", to="geo.Place", next=["null", "Link"])
    last = {"who": {"home": {"city": "Oslo"}}, "to": {"city": "Rome"}, "next": None}
    record = peer.avro(chain, last | {"next": last}, [to_person, to_place])
    assert Input(peer, "avro", dict).value(record) == last | {"next": last}


MONEY = 'syntax = "proto3"; package money; message Money { sint64 cents = 1; }'
EVENTS = """
syntax = "proto3";
package shop;
import "money.proto";
import "google/protobuf/any.proto";
import "google/protobuf/duration.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "google/type/date.proto";
message Unrelated { int32 x = 1; }
message Outer {
  message First {}
  message Paid {
    enum Level { LOW = 0; HIGH = 1; }
    uint64 big = 1; float ratio = 2; int32 zero = 3; Level name = 4; Level number = 5;
    money.Money price = 6; google.protobuf.Timestamp at = 7; google.protobuf.Duration took = 8;
    google.protobuf.Struct extra = 9; google.protobuf.Int64Value count = 10;
    google.type.Date day = 11; map<int32, money.Money> parts = 12; repeated string tags = 13;
    oneof way { string card = 14; string bank = 15; }
    optional int32 absent = 16; bytes text = 17; google.protobuf.Any detail = 18;
  }
}
"""


@pytest.mark.parametrize("registered_as", ["descriptor", "text"])
def test_protobufs_types_arrive_as_pythons(peer, registered_as):
    class Level(IntEnum):
        LOW = 0
        HIGH = 1

    class Paid(BaseModel):
        model_config = ConfigDict(strict=True)
        big: int
        ratio: float
        zero: int = 7
        name: Literal["LOW", "HIGH"]
        number: Level
        price: dict[str, int]
        at: datetime
        took: timedelta
        extra: dict[str, Any]
        count: int | None
        day: date
        parts: dict[int, dict[str, int]]
        tags: list[str]
        card: str | None
        bank: str | None
        absent: int = 5
        text: bytes
        detail: dict[str, Any]

    classes = proto_classes(EVENTS, money=MONEY)
    same = {
        "big": 2**64 - 1,
        "ratio": 0.1,
        "name": "HIGH",
        "number": 1,
        "price": {"cents": -5},
        "at": NOON,
        "took": timedelta(seconds=-1.5),
        "extra": {"a": [1, 2.5, None, {"b": True}]},
        "parts": {3: {"cents": 1}},
        "card": "4242",
        "text": b"hi",
    }
    day = {"year": 2026, "month": 3, "day": 1}
    message = classes["shop.Outer"].Paid(**same, count={"value": 0}, day=day)
    message.detail.Pack(classes["money.Money"](cents=9))
    if registered_as == "descriptor":
        record = peer.protobuf(message)
    else:  # as Java's serializer does
        peer.register(MONEY, "PROTOBUF", subject=f"{peer.topic}-money")
        reference = SchemaReference("money.proto", f"{peer.topic}-money", 1)
        frame = peer.register(EVENTS, "PROTOBUF", [reference]).to_bytes(5) + b"\x04\x02\x02"
        record = Record(peer.topic, 0, None, frame + message.SerializeToString())
    assert Input(peer, "protobuf", Paid).value(record).model_dump() == same | {
        "zero": 0,
        "count": 0,
        "day": NOON.date(),
        "tags": [],
        "bank": None,
        "absent": 5,
        "detail": {"@type": "type.googleapis.com/money.Money", "cents": 9},
    }


def test_a_descriptor_is_preferred_to_text_that_protoc_refuses(scripted):
    peer = Peer(scripted.url)
    body = order(peer, "protobuf").value[5:]
    scripted.descriptors["message {"] = peer.client.get_schema(1).schema_str
    good, bad = (
        Record(peer.topic, 0, None, peer.register(text, "PROTOBUF").to_bytes(5) + body)
        for text in ("message {", "enum {")
    )
    reader = Input(peer, "protobuf", Order)
    assert reader.value(good).id == "a"
    with pytest.raises(BadValue, match=r"protoc refuses it: .*Expected enum name"):
        reader.value(bad)


def test_json_schema_follows_references_and_never_quotes_a_bad_value(peer):
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    peer.register(draft | ORDER_JSON, "JSON", subject=f"{peer.topic}-order")
    references = [SchemaReference("order.json", f"{peer.topic}-order", 1)]
    schema = {"type": "object", "properties": {"order": {"$ref": "order.json"}}}
    reader = Input(peer, "json-schema", dict[str, Order])
    record = peer.json(schema, {"order": {"id": "a"}}, references)
    assert reader.value(record) == {"order": Order(id="a")}
    with pytest.raises(BadValue, match=r'order\.id breaks the rule type: "string"$'):
        reader.value(peer.json(schema, {"order": {"id": 4242}}, references, validate=False))


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"pattern": r"^\p{L}+$"}, "é", "1"),
        ({"pattern": "^(?!b)"}, "a", "b"),
    ],
)
def test_json_schemas_rules_mean_what_they_do_in_java(scripted, rule, good, bad):
    peer = Peer(scripted.url)
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    peer.register(draft | rule, "JSON", subject="rule")
    schema = draft | {"$id": "urn:order", "properties": {"own": rule, "x": {"$ref": "rule.json"}}}
    references = [SchemaReference("rule.json", "rule", 1)]

    def read(data):
        record = framed(peer, schema, json.dumps(data).encode(), "JSON", references)
        return Input(peer, "json-schema", dict).value(record)

    for name in "own", "x":
        assert read({name: good}) == {name: good}
        with pytest.raises(BadValue, match=f"{name} breaks the rule {min(rule)}"):
            read({name: bad})


def test_a_json_schemas_reference_may_be_relative_to_its_id(scripted):
    peer = Peer(scripted.url)
    peer.register(ORDER_JSON, "JSON", subject="order")
    schema = {"$id": f"{scripted.url}/event.json", "properties": {"order": {"$ref": "order.json"}}}
    references = [SchemaReference("order.json", "order", 1)]
    record = framed(peer, schema, b'{"order": {"id": "a"}}', "JSON", references)
    assert Input(peer, "json-schema", dict).value(record) == {"order": {"id": "a"}}


def test_a_url_in_a_json_schema_is_not_fetched(scripted):
    peer = Peer(scripted.url)
    record = peer.json({"$ref": f"{scripted.url}/elsewhere"}, {}, validate=False)
    with pytest.raises(BadValue, match="Unresolvable"):
        Input(peer, "json-schema", dict).value(record)
    assert "GET /elsewhere" not in scripted.requests


@pytest.mark.parametrize("kind", FORMATS)
def test_the_same_data_is_a_repeat_under_an_evolved_schema(peer, kind):
    reader = Input(peer, kind, Order)
    old, new = order(peer, kind), evolved_order(peer, kind)
    assert old.value[:5] != new.value[:5]
    assert reader.value(old) == reader.value(new) == Order(id="a")
    assert reader.identity(old) == reader.identity(new)
    others = order(peer, kind, "b"), evolved_order(peer, kind, "high")
    assert len({reader.identity(record) for record in (old, *others)}) == 3


# A type, a default as a schema spells it, and that default's value.
AVRO_DEFAULTS = [
    (PRICE, "\u00ff", Decimal("-0.01")),
    ([PRICE, "null"], "\u0000", Decimal(0)),
    (logical("long", "timestamp-millis"), 0, datetime.fromtimestamp(0, UTC)),
    (logical("string", "uuid"), str(ID), ID),
    ({"type": "array", "items": "bytes"}, ["\u00ff"], [b"\xff"]),
    (avro_record("Size", a="int", b=("int", 2)), {"a": 1}, {"a": 1, "b": 2}),
]


@pytest.mark.parametrize(("kind", "spelled", "default"), AVRO_DEFAULTS)
def test_an_avro_default_of_any_type_does_not_count_for_repeats(scripted, kind, spelled, default):
    peer = Peer(scripted.url)
    new = peer.avro(avro_record("Order", id="string", x=(kind, spelled)), {"id": "a", "x": default})
    no_default = peer.avro(avro_record("Order", id="string", x=kind), {"id": "a", "x": default})
    identity = Input(peer, "avro", Order).identity
    assert identity(order(peer, "avro")) == identity(new) != identity(no_default)


def test_equal_fields_of_different_types_are_no_repeat(peer):
    events = ("Placed", "Cancelled")
    records = [peer.avro(avro_record(name, id="string"), {"id": "a"}) for name in events]
    assert len(set(map(Input(peer, "avro", Order).identity, records))) == 2


def test_identities_never_change(scripted):
    peer = Peer(scripted.url)
    schema = avro_record(
        "A", n="long", x="double", b="bytes", at=logical("long", "timestamp-millis")
    )
    record = peer.avro(schema, {"n": 100, "x": 0.5, "b": BINARY, "at": NOON})
    assert Input(peer, "avro", dict).identity(record) == (b"", b"17e7237c87303cb0667fceeb")


@pytest.mark.parametrize("kind", FORMATS)
def test_the_schemas_guid_may_be_in_a_header(scripted, kind):
    peer = Peer(scripted.url)
    record = order(peer, kind, "", **{"schema.id.serializer": header_schema_id_serializer})
    reader = Input(peer, kind, Order)
    assert record.header("__value_schema_id")[0] == 1
    assert reader.value(record) == Order(id="")
    assert reader.identity(record) == reader.identity(order(peer, kind, ""))


def test_a_cloudevent_is_named_by_its_id_and_keeps_its_data_when_its_headers_change(scripted):
    peer = Peer(scripted.url)
    headers = [("ce_specversion", b"1.0"), ("ce_source", b"shop"), ("ce_id", b"17")]
    record = order(peer, "avro")._replace(headers=headers)
    decoded = with_tag(Input(peer, "avro", Order).decode(record), None)
    assert payload_of(decoded) == (b'{"id":"a"}', None, (b"shop", b"17"))
    assert decoded.value == record.value


@pytest.mark.parametrize("kind", FORMATS)
def test_a_record_that_cannot_be_decoded_keeps_its_bytes_and_says_why(peer, kind):
    reader, good = Input(peer, kind, Order), order(peer, kind, "some text")
    other = order(Peer(peer.url), "json-schema" if kind == "avro" else "avro")
    cases = [
        (None, "has no value"),
        (b"", "does not begin with the id of a schema"),
        (b'{"id": "a"}', f'does not begin with the id of a schema, as format="{kind}"'),
        (b"\0\xff\xff\xff\xff\0", "does not begin with the id of a schema"),
        (b"\0\x7f\xff\xff\xff\0", "schema, 2147483647, cannot be used: the registry says"),
        (b"\1" + ID.bytes, f"schema, {ID}, cannot be used: the registry says"),
        (other.value, f'and the topic has format="{kind}"'),
        (good.value[:-3], "cannot be read with schema"),
        (good.value + b"\x07", "cannot be read with schema"),
    ]
    if kind == "protobuf":
        cases.append((good.value[:5] + b"\x02\x08", r"names message \[4\]"))
    for value, why in cases:
        decoded = reader.decode(good._replace(value=value))
        assert decoded.value == value
        with pytest.raises(BadValue, match=why):
            payload_of(decoded)
    assert reader.value(good).id == "some text"


def test_bytes_that_the_type_cannot_take_name_the_cure(scripted):
    peer = Peer(scripted.url)
    record = peer.avro(avro_record("File", data="bytes"), {"data": BINARY})
    with pytest.raises(BadValue, match=r"data is not UTF-8: set .* val_json_bytes"):
        Input(peer, "avro", dict[str, bytes]).value(record)


def test_each_schema_is_asked_for_once_even_one_that_is_unknown(scripted):
    peer = Peer(scripted.url)
    reader, good = Input(peer, "avro", Order), order(peer, "avro")
    records = good, good._replace(value=b"\0\0\0\0\x09\0")
    list(map(reader.decode, records))
    scripted.requests.clear()
    list(map(reader.decode, records * 10))
    assert scripted.requests == []


@pytest.mark.parametrize(("mode", "is_read"), [("WRITEREAD", False), ("WRITE", True)])
def test_a_rule_for_reading_is_not_passed_over(scripted, mode, is_read):
    peer = Peer(scripted.url)
    rule = {"name": "encryptId", "kind": "TRANSFORM", "mode": mode, "type": "ENCRYPT"}
    rules = RuleSet.from_dict({"domainRules": [rule], "migrationRules": [], "encodingRules": []})
    value = peer.register(json.dumps(ORDER), rule_set=rules).to_bytes(5) + b"\x02a"
    decoded = Input(peer, "avro", Order).decode(Record(peer.topic, 0, None, value)).decoded
    assert isinstance(decoded, BadValue) != is_read
    assert is_read or "the rule encryptId" in str(decoded)
