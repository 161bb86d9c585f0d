"""Where the core has a quicker way, it gives what the plain way gives."""

import json
from dataclasses import fields, replace

import pytest

from callmesh.protocol.events import Event, draft_event, event_records
from callmesh.protocol.messages import Failure, Request
from callmesh.protocol.names import Topics, call_id_for, digest
from callmesh.protocol.values import Json


@pytest.mark.parametrize(("number", "revision"), [(0, 0), (9, 1), (10, 12), (123456, 0)])
def test_a_call_id(number, revision):
    seed = digest("a run")
    assert call_id_for(seed, number, revision) == digest(seed, number, revision)


def test_a_request_without_its_input_keeps_every_other_field():
    named = [each.name for each in fields(Request) if each.init and each.name not in ("v", "type")]
    request = Request(**{name: object() for name in named})
    assert request.without_input() == replace(request, input=None)


@pytest.mark.parametrize("value", ["", 'a "b" \\ é🙂', {"input": [1.5, None]}, [], 0, False, None])
def test_a_value_that_is_copied_into_its_message(value):
    plain, copied = (Request(capability="c", call_id="i", input=value) for _ in range(2))
    copied.input_json = Json.of(value)
    assert copied.encode() == plain.encode()


def test_an_event_that_is_written_without_its_model():
    request = Request(capability="c", call_id="i", root="r", parent="p", key="k", attempt=2)
    details = {"failure": Failure(kind="error", message="it broke"), "usage": {"usd": 1.0}}
    details |= {"text": "a password", "data": ["password"], "output": None}
    event = Event.about(request, "ended", "s", 1.5, **details)
    event.hide({"password"})
    draft = draft_event(request, "ended", "s", 1.5, **details)
    (record,) = event_records([draft], Topics("test"), 3, {"password"})
    plain = event.record(Topics("test"), 3)
    assert (record[:3], json.loads(record.value)) == (plain[:3], json.loads(plain.value))
    assert b"password" not in record.value
