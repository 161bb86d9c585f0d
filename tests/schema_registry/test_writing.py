"""Results and published values, as Confluent's deserializers read them."""

import json
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from confluent_kafka.schema_registry import RuleSet
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, computed_field, create_model
from pydantic_core import to_json
from typing_extensions import TypedDict

from callmesh import SetupError, Topic
from callmesh.protocol.messages import Failure, Result
from callmesh.protocol.records import Record
from callmesh.protocol.values import BadValue
from schema_registry.peer import (
    FORMATS,
    Input,
    Peer,
    avro_record,
    open_formats,
    proto_classes,
    service_with,
)
from schema_registry.test_reading import AVRO_DEFAULTS

NOON = datetime(2026, 3, 1, 12, 0, 0, 123456, UTC)
BINARY = b"\xff\xfe\x00\xfb"


class Colour(Enum):
    RED = "red"


class Part(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    data: bytes = b""
    parts: list["Part"] = []


class Everything(BaseModel):
    text: str = Field(alias="theText")
    big: int
    ratio: float
    flag: bool = True
    price: Decimal
    at: datetime
    day: date
    took: timedelta
    id: UUID
    colour: Colour
    mode: Literal["a", "b"] = "a"
    utf8: bytes
    part: Part
    by_name: dict[str, Part]
    grid: list[list[int | None]]
    zero: int | None
    nothing: int | None
    either: int | str
    anything: Any
    pair: tuple[int, str]

    @computed_field
    def shout(self) -> str:
        return self.text.upper()


EVERYTHING = Everything(
    theText="é",
    big=-(2**63),
    ratio=0.1,
    flag=False,
    price=Decimal("1.10"),
    at=NOON,
    day=NOON.date(),
    took=timedelta(seconds=1.5),
    id=UUID(int=7),
    colour=Colour.RED,
    utf8=b"hi",
    part=Part(data=BINARY, parts=[Part()]),
    by_name={"a": Part()},
    grid=[[1, None], []],
    zero=0,
    nothing=None,
    either="7",
    anything={"a": [1, None, {}]},
    pair=(1, "a"),
)


def result(output=None, **fields):
    fields = {"run_id": "r", "status": "completed", "output": output} | fields
    return json.loads(Result(**fields).encode())


def writer(peer, kind, gives=str, *, role="output", schema=None):
    topic = Topic(peer.topic, format=kind, schema=schema)
    topics = {"output": topic} if role == "output" else {"publishes": [topic]}
    encode = open_formats(peer.url, service_with(gives=gives, **topics)).encoders[peer.topic]
    return lambda data: encode(Record(peer.topic, None, b"key", to_json(data)))


def get(value, *path):
    """From a dictionary or a Protobuf message."""
    for step in path:
        value = value[step] if hasattr(value, "items") else getattr(value, step)
    return value


@pytest.mark.parametrize("kind", FORMATS)
def test_a_result_of_any_type_is_read_by_confluent_and_by_another_workflow(peer, kind):
    output = EVERYTHING.model_dump(mode="json", by_alias=True, round_trip=True)
    record = writer(peer, kind, Everything)(result(output, usage={"tokens": 12, "usd": 0.5}))
    theirs = peer.read(kind, record.value)
    assert (get(theirs, "status"), get(theirs, "usage", "tokens")) == ("completed", 12)
    assert (get(theirs, "output", "theText"), get(theirs, "output", "big")) == ("é", -(2**63))
    if kind != "json-schema":
        assert get(theirs, "output", "part", "data") == BINARY
        at = get(theirs, "output", "at")
        assert (at if kind == "avro" else at.ToDatetime(UTC)) == NOON
    assert Input(peer, kind, create_model("Ours", output=Everything)).value(record).output == (
        EVERYTHING
    )


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("gives", [Everything, str, list[str], None, Any])
def test_a_failure_has_the_same_schema(peer, kind, gives):
    failure = Failure(kind="terminal", message="no", may_have_happened=False)
    sent = result(status="failed", error=failure, revision=2)
    record = writer(peer, kind, gives)(sent)
    assert get(peer.read(kind, record.value), "error", "message") == "no"
    if (kind, gives) == ("protobuf", list[str]):
        sent["output"] = []
    assert Input(peer, kind, dict).value(record) == sent


@pytest.mark.parametrize("kind", FORMATS)
def test_a_users_classes_may_be_named_like_the_envelopes(scripted, kind):
    gives = create_model("Result", why=create_model("Failure", code=int))
    peer = Peer(scripted.url)
    record = writer(peer, kind, gives)(result({"why": {"code": 3}}))
    assert get(peer.read(kind, record.value), "output", "why", "code") == 3


@pytest.mark.parametrize("kind", FORMATS)
def test_a_restart_registers_nothing_and_a_new_field_one_version(peer, kind):
    old = create_model("Reply", text=str, last=int)
    new = create_model("Reply", text=str, added=(list[str], []), last=int)
    values = [writer(peer, kind, each)(result({"text": "a", "last": 7})) for each in (old, new) * 2]
    assert peer.versions() == [1, 2]
    assert values[0] == values[2] != values[1] == values[3]


def test_protobuf_fields_keep_their_numbers_and_none_is_used_again(peer):
    first = writer(peer, "protobuf", create_model("Reply", gone=str, kept=str))
    old_class = peer.class_for(first(result()).value)
    writer(peer, "protobuf", create_model("Reply", kept=str))
    third = writer(peer, "protobuf", create_model("Reply", added=str, kept=str))
    value = third(result({"added": "new", "kept": "old"})).value
    output = peer.read("protobuf", value, old_class).output
    assert (output.gone, output.kept) == ("", "old")


@pytest.mark.parametrize("holder", ["itself", "list", "dict"])
def test_protobuf_fields_keep_their_numbers_when_their_class_is_renamed(scripted, holder):
    peer = Peer(scripted.url)

    def written(name, *fields):
        inner, data = create_model(name, **dict.fromkeys(fields, str)), {f: f for f in fields}
        kind, held = {
            "itself": (inner, data),
            "list": (list[inner], [data]),
            "dict": (dict[str, inner], {"key": data}),
        }[holder]
        schema = create_model(f"{name}Holder", held=kind)
        return writer(peer, "protobuf", role="publishes", schema=schema)({"held": held}).value

    old_class = peer.class_for(written("Reply", "kept", "gone"))
    written("Reply", "kept")
    for fields in ["kept"], ["added", "kept"]:
        value = written("Answer", *fields)
        held = peer.read("protobuf", value, old_class).held
        item = held if holder == "itself" else held[0 if holder == "list" else "key"]
        assert (item.kept, item.gone) == ("kept", "")
        assert written("Answer", *fields) == value
    assert peer.versions() == [1, 2, 3, 4]


@pytest.mark.full
@pytest.mark.parametrize("kind", ["avro", "json-schema"])
def test_the_registry_takes_a_field_with_a_default_and_refuses_one_without(apicurio, kind):
    peer = Peer(apicurio)
    writer(peer, kind, create_model("Reply", text=str))
    peer.client.set_compatibility(f"{peer.topic}-value", "BACKWARD")
    added = {
        "n": (int, 1),
        "tags": (list[str], Field(default_factory=list)),
        "at": (datetime, NOON),
    }
    writer(peer, kind, create_model("Reply", text=str, **added))
    with pytest.raises(SetupError, match=r"cannot be a version of .*409.*give new fields defaults"):
        writer(peer, kind, create_model("Reply", text=str, needed=int))
    assert peer.versions() == [1, 2]


@pytest.mark.full
def test_apicurio_can_check_protobuf_only_as_text_and_the_start_says_so(apicurio):
    derived, own = Peer(apicurio), Peer(apicurio)
    writer(derived, "protobuf", create_model("Reply", text=str))
    own.register('syntax = "proto3"; message Alert { int32 a = 1; }', "PROTOBUF")
    for peer in derived, own:
        peer.client.set_compatibility(f"{peer.topic}-value", "BACKWARD")
    with pytest.raises(SetupError, match=r'HTTP 500.*register a schema and use schema="latest"'):
        writer(derived, "protobuf", create_model("Reply", text=str, n=(int, 1)))
    own.register('syntax = "proto3"; message Alert { int32 a = 1; int32 b = 2; }', "PROTOBUF")
    assert writer(own, "protobuf", role="publishes")({"b": 7}).value[5:] == b"\0\x10\x07"


class Cat(BaseModel):
    kind: Literal["cat"]
    name: Annotated[str, Field(pattern=r"^\p{L}+$")]


class Dog(BaseModel):
    kind: Literal["dog"]


class Size(IntEnum):
    SMALL = 1


class Short(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    data: bytes = Field(max_length=4)


class Open(BaseModel, extra="allow"):
    pass


class Sparse(TypedDict, total=False):
    count: int


@pytest.mark.parametrize("kind", FORMATS)
def test_unusual_types_come_back_unchanged(scripted, kind):
    for gives, value in [
        (Annotated[Cat | Dog, Field(discriminator="kind")], Cat(kind="cat", name="é")),
        (Open, Open(more=2)),
        (create_model("Empty"), {}),
        (Sparse, {}),
        (dict[int, str], {1: "a"}),
        (bool, False),
        (dict[Size, str], {Size.SMALL: "a"}),
        (Short, Short(data=BINARY)),
        (Annotated[float, Field(multiple_of=0.01)], 19.99),
    ]:
        peer, adapter = Peer(scripted.url), TypeAdapter(gives)
        valid = adapter.validate_python(value)
        record = writer(peer, kind, gives)(result(adapter.dump_python(valid, mode="json")))
        back = Input(peer, kind, create_model("Ours", output=gives)).value(record).output
        assert back == valid


@pytest.mark.parametrize(("schema", "value"), [(str, "a"), (bytes, b"a"), (int | None, None)])
def test_an_avro_record_need_not_be_of_a_record_type(scripted, schema, value):
    peer = Peer(scripted.url)
    record = writer(peer, "avro", role="publishes", schema=schema)(value)
    assert Input(peer, "avro", schema).value(record) == value


PROTO2 = """
syntax = "proto2";
import "confluent/type/decimal.proto";
import "google/protobuf/field_mask.proto";
message Old {
  required string id = 1; optional int32 tries = 2 [default = 3];
  optional confluent.type.Decimal price = 3; optional google.protobuf.FieldMask changed = 4;
}
"""


def test_proto2_and_confluents_decimal(scripted):
    peer = Peer(scripted.url)
    peer.register(PROTO2, "PROTOBUF")
    write = writer(peer, "protobuf", role="publishes")
    record = write(sent := {"id": "a", "price": "-1.29", "changed": ["a.b"]})
    assert b"\x0a\x02\xff\x7f\x10\x03\x18\x02" in record.value  # -129, of 3 digits, at scale 2
    assert Input(peer, "protobuf", dict).value(record) == sent | {"tries": 3}
    with pytest.raises(BadValue, match=r"id is required$"):
        write({})


NOTICE = avro_record(
    "Notice",
    level={"type": "enum", "name": "Level", "symbols": ["LOW", "HIGH"]},
    count=("int", 1),
    price=(["null", {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2}], None),
    at=(["null", {"type": "long", "logicalType": "timestamp-millis"}], None),
    to=(["null", avro_record("Mail", address="string"), avro_record("Sms", number="long")], None),
)
NOTICE_PROTO = """
syntax = "proto3";
import "google/protobuf/duration.proto";
import "google/protobuf/wrappers.proto";
import "google/type/date.proto";
import "google/type/decimal.proto";
import "google/type/timeofday.proto";
message Notice {
  enum Level { LOW = 0; HIGH = 1; }
  Level level = 1; int32 count = 2; map<int32, bool> seen = 3;
  oneof to { string address = 4; uint64 number = 5; }
  google.protobuf.Duration took = 6; google.protobuf.BoolValue sure = 7;
  google.type.Date day = 8; google.type.TimeOfDay clock = 9; google.type.Decimal price = 10;
}
"""


def test_a_published_value_takes_the_latest_avro_schema(peer):
    peer.register(avro_record("Notice", old="string"))
    peer.register(NOTICE)
    write = writer(peer, "avro", role="publishes")
    record = write(
        {"level": "HIGH", "price": "1.5", "at": "2026-03-01T12:00:00", "to": {"number": 5}}
    )
    assert peer.read("avro", record.value) == {
        "level": "HIGH",
        "count": 1,
        "price": Decimal("1.50"),
        "to": {"number": 5},
        "at": NOON.replace(microsecond=0),
    }
    for wrong, why in [
        ({"level": "MEDIUM"}, "level is not a symbol of Level"),
        ({"count": 2**31}, "count is out of the range of a 32-bit integer"),
        ({"count": True}, "count must be an integer, not a boolean"),
        ({"price": "1.234"}, "price has more than 2 digits after the point"),
        ({"price": "100"}, "price has more than 2 digits before the point"),
        ({"at": "soon"}, "at must be a date and time"),
        ({"to": {"fax": 1}}, "to fits none of null, Mail, Sms"),
        ({"colour": "red"}, "colour is not in the schema"),
    ]:
        with pytest.raises(BadValue, match=rf"does not fit avro schema \d+: {why}$"):
            write({"level": "LOW"} | wrong)


PLACED = avro_record("Placed", id="string")
CANCELLED = avro_record("Cancelled", id="string", why=["null", "string"])


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (["float", "double"], 0.1234567890123),
        ([PLACED, CANCELLED], {"id": "a", "why": None}),
        ({"type": "string", "logicalType": "date"}, "2026-03-01"),
    ],
)
def test_avro_writes_a_value_unchanged_where_the_schema_allows(scripted, kind, value):
    peer = Peer(scripted.url)
    peer.register(avro_record("Event", x=kind))
    record = writer(peer, "avro", role="publishes")({"x": value})
    assert peer.read("avro", record.value) == {"x": value}


@pytest.mark.parametrize(("kind", "spelled", "default"), AVRO_DEFAULTS)
def test_a_field_that_is_left_out_is_written_as_its_avro_default(scripted, kind, spelled, default):
    peer = Peer(scripted.url)
    peer.register(avro_record("Event", x=(kind, spelled)))
    assert peer.read("avro", writer(peer, "avro", role="publishes")({}).value) == {"x": default}


def test_a_published_value_takes_the_latest_protobuf_schema(peer):
    notice = proto_classes(NOTICE_PROTO)["Notice"]
    peer.protobuf(notice())
    write = writer(peer, "protobuf", role="publishes")
    sent = {"level": "HIGH", "count": 0, "seen": {"3": True}, "address": None, "number": 2**64 - 1}
    sent |= {"took": "-PT1.5S", "sure": False, "day": "2026-03-01", "clock": "12:30:00"}
    record = write(sent := sent | {"price": "1.50"})
    theirs = notice.FromString(record.value[6:])  # their deserializer lacks google.type.Decimal
    assert (theirs.level, theirs.number, theirs.took.nanos) == (1, 2**64 - 1, -500_000_000)
    assert Input(peer, "protobuf", dict).value(record) == sent
    for wrong, why in [
        ({"level": "MEDIUM"}, r"level is not a value of Notice\.Level"),
        ({"number": -1}, "number is out of the range of an unsigned 64-bit integer"),
        ({"address": "a", "number": 1}, "number is in a oneof with address, which is set too"),
        ({"seen": {"x": True}}, r"seen\.x must be an integer"),
        ({"colour": "red"}, "colour is not in the schema"),
        ([], "the value must be an object, not a list"),
    ]:
        with pytest.raises(BadValue, match=f"{why}$"):
            write(wrong)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_published_value_may_have_a_type_of_its_own(peer, kind):
    write = writer(peer, kind, role="publishes", schema=create_model("Alert", count=int))
    assert get(peer.read(kind, write({"count": 3}).value), "count") == 3
    with pytest.raises(BadValue, match="count") as refusal:
        write({"count": "hunter2"})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_reference_to_a_big_value_fits_no_schema(scripted, kind):
    with pytest.raises(BadValue, match="output is a reference to a value that is too big"):
        writer(Peer(scripted.url), kind, Any)(result({"callmesh:blob": "x"}))


def test_a_value_that_grows_past_a_record_is_refused(scripted):
    with pytest.raises(BadValue, match="the limit is 1,000,000"):
        writer(Peer(scripted.url), "avro", list[float])(result([0] * 130_000))


def test_writing_asks_the_registry_nothing(scripted):
    writers = [writer(Peer(scripted.url), kind) for kind in FORMATS]
    scripted.requests.clear()
    assert [write(result("a")).value[:5] for write in writers] == [n.to_bytes(5) for n in (1, 2, 3)]
    assert scripted.requests == []


def test_a_schema_that_is_there_needs_no_right_to_write(scripted):
    peer = Peer(scripted.url)
    before = writer(peer, "avro")(result("a"))
    scripted.is_read_only = True
    assert writer(peer, "avro")(result("a")) == writer(peer, "avro", schema="latest")(result("a"))
    assert peer.read("avro", before.value)["output"] == "a"
    with pytest.raises(SetupError, match="denied operation Write"):
        writer(peer, "avro", int)


def test_what_could_never_be_written_stops_the_start(peer):
    with pytest.raises(SetupError, match=f"no subject {peer.topic}-value: register a schema"):
        writer(peer, "avro", role="publishes")
    with pytest.raises(SetupError, match="'a-b' of Reply cannot be the name of a field"):
        writer(peer, "avro", create_model("Reply", a=(int, Field(alias="a-b"))))
    with pytest.raises(SetupError, match="its type must be a model"):
        writer(peer, "protobuf", role="publishes", schema=str)
    with pytest.raises(SetupError, match="is no type for pydantic"):
        writer(peer, "avro", schema=Peer)
    peer.register(NOTICE)
    with pytest.raises(SetupError, match='it is avro, and the topic has format="protobuf"'):
        writer(peer, "protobuf", role="publishes")
    with pytest.raises(SetupError, match=r"a result cannot be written .* v is not in the schema"):
        writer(peer, "avro", schema="latest")


def test_a_topic_has_one_format_and_one_derived_schema(scripted):
    avro = Topic("both", format="avro")
    with pytest.raises(SetupError, match="give it one format"):
        open_formats(scripted.url, service_with(output=avro, publishes=[Topic("both")]))
    with pytest.raises(SetupError, match="both is written with different types"):
        open_formats(scripted.url, service_with(output=avro, publishes=[avro]))


def test_a_rule_for_writing_is_not_passed_over(scripted):
    peer = Peer(scripted.url)
    rule = {"name": "encrypt", "kind": "TRANSFORM", "mode": "WRITEREAD", "type": "ENCRYPT"}
    rules = RuleSet.from_dict({"domainRules": [rule], "migrationRules": [], "encodingRules": []})
    peer.register(NOTICE, rule_set=rules)
    with pytest.raises(SetupError, match="it has the rule encrypt"):
        writer(peer, "avro", role="publishes")
