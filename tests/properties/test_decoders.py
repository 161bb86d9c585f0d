"""No record can stop a worker, and whatever a worker accepts, it can store and read back."""

import json
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from callmesh.protocol.headers import CORRELATION_ID, REPLY_PARTITION, REPLY_TOPIC, TRACEPARENT
from callmesh.protocol.messages import decode_message
from callmesh.protocol.records import Record
from callmesh.protocol.rows import UnreadableRow, decode_row
from callmesh.protocol.values import BadValue, clip
from callmesh.testing.host import MemoryHost
from callmesh.testing.log import MemoryLog
from formats import scenario

SAMPLE = scenario.load(Path(scenario.__file__).with_name("v1") / "log.jsonl")
LANES = ("requests", "replies", "control")

edges = st.sampled_from([2**63, -1, 10**400, 1e308, "", "x" * 5000, "\ud800", "\x00"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | edges,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
headers = st.lists(
    st.tuples(
        st.sampled_from([CORRELATION_ID, REPLY_PARTITION, REPLY_TOPIC, TRACEPARENT]),
        st.none() | st.binary(max_size=6) | st.just(b"callmesh.replies"),
    ),
    max_size=3,
)


@st.composite
def damaged(draw, *endings):
    """A real record, with one field at any depth replaced or removed."""
    record = draw(st.sampled_from([r for r in SAMPLE if r.topic.endswith(endings) and r.value]))
    whole = part = json.loads(record.value)
    name = draw(st.sampled_from(sorted(part)))
    while isinstance(part[name], dict) and part[name] and draw(st.booleans()):
        part = part[name]
        name = draw(st.sampled_from(sorted(part)))
    if draw(st.integers(0, 4)):
        part[name] = draw(values)
    else:
        del part[name]
    return record._replace(value=json.dumps(whole).encode())


def worker_on(log, service):
    host = MemoryHost(service, log, "worker")
    host.assign(range(log.partitions))
    return host


@settings(max_examples=500)
@given(st.binary() | damaged(*LANES).map(lambda record: record.value))
def test_a_message_is_refused_or_survives_being_sent_on(data):
    try:
        message = decode_message(data)
    except BadValue:
        return
    once = message.encode()
    assert decode_message(once).encode() == once


@settings(max_examples=500)
@given(st.binary() | damaged("state").map(lambda record: record.value))
def test_a_row_is_read_or_named_as_unreadable(data):
    try:
        row = decode_row("some/key", data)
    except UnreadableRow as error:
        refusal = str(error)
    else:
        assert type(decode_row("some/key", row.encode())) is type(row)
        return
    assert "some/key" in refusal


@settings(max_examples=300)
@given(st.lists(st.tuples(damaged(*LANES), headers), min_size=1, max_size=4))
def test_a_worker_takes_any_message_and_can_restore_what_it_stored(arrivals):
    for service in scenario.services(healthy=True):
        log = MemoryLog("callmesh", 2)
        log.append(record for record in SAMPLE if record.topic.endswith(("state", "registry")))
        host = worker_on(log, service)
        for record, extra in arrivals:
            topic = log.topics.of(service.name, record.topic.rpartition(".")[2])
            place = {"topic": topic, "partition": record.partition % log.partitions}
            host.core.on_record(record._replace(**place, headers=extra), log.now, is_new_work=False)
        host.core.dispatch(log.now)
        host.take_effects()
        host.cut_and_commit()
        restored = worker_on(log, service)
        for number in range(log.partitions):
            assert restored.rows(number) | {"owner": b""} == host.rows(number) | {"owner": b""}


@settings(max_examples=300)
@given(st.none() | st.binary() | values.map(lambda value: json.dumps(value).encode()))
def test_any_input_record_becomes_one_request_or_one_letter_with_its_bytes(data):
    log = MemoryLog("callmesh", 2)
    host = worker_on(log, scenario.services(healthy=True)[1])
    host.core.on_record(
        Record("callmesh.tickets", 0, b"key", data, offset=0), log.now, is_new_work=True
    )
    (record,) = host.core.take_effects().records
    if record.topic == "callmesh.dlq":
        assert (record.key, record.value) == (b"key", data)
    else:
        assert decode_message(record.value).input == json.loads(data)


@given(st.text(st.characters()), st.integers(4, 50))
def test_clipped_text_is_valid_and_within_its_bound(text, limit):
    assert len(clip(text, limit).encode()) <= limit
