"""A big value's stream is its JSON, however it is cut, and handlers see what JSON would give."""

import json
import tracemalloc
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from callmesh.protocol import big
from callmesh.protocol.any_size import encode_any_size, read_any_size
from callmesh.protocol.big import Big
from callmesh.protocol.value_types import ValueType
from callmesh.protocol.values import BadValue, Json

LONG = 'a "line"\n\x00é🙂\\' * 70_000

awkward = st.text(alphabet='a"\\\n\x00u0é🙂', max_size=40)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | awkward,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(awkward, inner, max_size=4),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(values, st.integers(1, 30))
def test_any_value_comes_back_from_its_stream_wherever_that_is_cut(value, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(big, "_LONG_CHARACTERS", 5)
        patch.setattr(big, "_SLICE_CHARACTERS", 8)
        written = Big.of(value)
        stream = b"".join(written.pieces())
        read = Big.read(stream[at : at + size] for at in range(0, len(stream), size))
        assert json.loads(stream) == read.data() == value
        assert (read.digest(), read.size) == (written.digest(), written.size)


def test_a_digest_never_changes():
    assert Big.of({"a": ["b" * 1000, 1]}).digest()[:16] == "9b6ecc776723e393"


class Colour(Enum):
    RED = "red"


class Plain(BaseModel):
    body: str = Field(alias="Body")
    at: datetime = datetime(2026, 1, 1, tzinfo=UTC)
    colour: Colour = Colour.RED
    pages: list[str] = []


class Binary(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    body: bytes


class Exacting(BaseModel):
    model_config = ConfigDict(strict=True)
    body: str
    at: datetime
    pair: tuple[int, Decimal]


class Guarded(BaseModel):
    body: str
    password: SecretStr


@dataclass
class Either:
    body: str
    when: datetime | str


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, LONG),
        (Any, {"pages": [LONG, {"n": 1.5}]}),
        (list[int], list(range(200_000))),
        (Plain, Plain(Body=LONG, pages=["p" * 2000] * 600)),
        (Binary, Binary(body=bytes(range(256)) * 4000)),
        (Exacting, Exacting(body=LONG, at=datetime(2026, 1, 1), pair=(1, Decimal("1.10")))),
        (Guarded, Guarded(body=LONG, password=SecretStr("hunter2"))),
        (Either, Either(LONG, datetime(2026, 1, 1))),
        (Any, {"callmesh:blob": "only data"}),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
@pytest.mark.filterwarnings("ignore")
def test_a_value_arrives_as_it_was_sent(annotation, value):
    value_type = ValueType(annotation)
    written = encode_any_size(value_type, value, "it", has_store=True)
    assert isinstance(written, Big)
    assert read_any_size(value_type, Big.read(written.pieces()), "it") == value


class Lossy(BaseModel):
    body: str
    lost: Annotated[int, Field(exclude=True)] = 0


@pytest.mark.parametrize(
    ("annotation", "value", "why"),
    [
        (Lossy, Lossy(body=LONG, lost=1), "cannot be sent unchanged"),
        (Any, [LONG, float("nan")], "cannot be sent unchanged"),
        (str, LONG + "\ud800", "not valid|cannot be written"),
        (Any, [LONG, json.loads("[" * 101 + "]" * 101)], "nested"),
        (list[str], ["x" * 2**20] * 257, "the limit is 268,435,456"),
    ],
    ids=["excluded", "nan", "surrogate", "nesting", "size"],
)
def test_what_a_small_value_is_refused_for_refuses_a_big_one(annotation, value, why):
    with pytest.raises(BadValue, match=why):
        encode_any_size(ValueType(annotation), value, "it", has_store=True)


def test_a_value_at_the_limit_stays_in_its_record_and_one_past_it_does_not():
    kinds = [
        type(encode_any_size(ValueType(str), text, "it", has_store=True))
        for text in ("x" * 899_998, "x" * 899_999, "\n" * 450_000)
    ]
    assert kinds == [Json, Big, Big]


def test_a_documents_text_is_never_copied_whole():
    value_type, document = ValueType(Plain), Plain(Body="a line\n" * 5_000_000)
    tracemalloc.start()
    try:
        written = encode_any_size(value_type, document, "it", has_store=True)
        size = sum(map(len, written.pieces()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert read_any_size(value_type, written, "it").body is document.body
    assert peak < size / 4
