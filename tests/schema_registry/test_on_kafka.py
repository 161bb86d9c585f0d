"""Workers on real Kafka, between Confluent's serializers and its deserializers."""

import json

import pytest
from confluent_kafka.schema_registry import header_schema_id_serializer

from callmesh.kafka.clients import Clients
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.inspector import Inspector
from callmesh.kafka.unread import read_unread
from callmesh.settings import Settings
from on_kafka.rig import until
from schema_registry.peer import FORMATS, Peer, avro_record
from schema_registry.test_reading import evolved_order, order
from schema_registry.test_writing import get


def start(rig, url, **env):
    rig.env["CALLMESH_SCHEMA_REGISTRY_URL"] = url
    worker = rig.spawn("worker", "schema_registry.services:shop", env=env)
    rig.wait_for_log(worker, "serving partitions")
    return worker


def producer(rig, url, kind):
    return Peer(url, rig.topic(f"{kind}.orders"))


def send(rig, *records):
    for record in records:
        name = record.topic.removeprefix(f"{rig.namespace}.")
        rig.produce(name, record.value, headers=record.headers, partition=0)


def received(rig, url, kind, name, count):
    peer = Peer(url, rig.topic(f"{kind}.{name}"))
    return [peer.read(kind, record.value()) for record in rig.wait_for(f"{kind}.{name}", count)]


def letters(rig, count):
    rig.wait_for("dlq", count)
    return [rig.json("dlq", "show", letter["id"]) for letter in rig.json("dlq", "list")]


@pytest.mark.full
def test_their_records_start_runs_and_they_read_our_results(rig, apicurio):
    start(rig, apicurio)
    for kind in FORMATS:
        theirs = producer(rig, apicurio, kind)
        first, repeat = order(theirs, kind, "a"), evolved_order(theirs, kind)
        unknown = first._replace(value=b"\0\x7f\xff\xff\xff\xfe")
        send(rig, first, repeat, unknown, order(theirs, kind, "fail"), order(theirs, kind, "b"))
    for kind in FORMATS:
        a, failed, b = received(rig, apicurio, kind, "receipts", 3)
        assert (get(a, "status"), get(a, "output", "id")) == ("completed", "a")
        assert (get(failed, "status"), get(failed, "error", "message")) == (
            "failed",
            "out of stock",
        )
        assert list(get(b, "output", "earlier")) == ["a"]
        assert [get(each, "id") for each in received(rig, apicurio, kind, "notices", 2)] == [
            "a",
            "b",
        ]
    assert [letter.value() for letter in rig.wait_for("dlq", 3)] == [unknown.value] * 3


def test_an_outage_pauses_one_input_in_order_and_a_restart_outlasts_it(rig, scripted):
    worker = start(rig, scripted.url)
    avro, protobuf = (producer(rig, scripted.url, kind) for kind in ("avro", "protobuf"))
    send(rig, order(avro, "avro", "known"), order(protobuf, "protobuf", "known"))
    rig.wait_for("avro.receipts", 1)
    rig.wait_for("protobuf.receipts", 1)
    held = evolved_order(avro, "avro"), order(avro, "avro", "behind")
    passing = order(protobuf, "protobuf", "passing")

    scripted.fault = 503
    send(rig, *held)
    rig.wait_for_log(worker, f"{avro.topic} is paused: the Schema Registry at {scripted.url}")
    send(rig, passing)
    rig.wait_for("protobuf.receipts", 2)
    mesh = Inspector(Cluster(Clients(Settings(brokers=rig.brokers, namespace=rig.namespace))))
    unread = read_unread(mesh.cluster, mesh.directory().registrations.values()).requests
    assert [json.loads(each.input) for each in unread] == [
        f"(a record of schema {int.from_bytes(record.value[:5])})" for record in held
    ]

    worker.stop()
    worker = start(rig, scripted.url)
    rig.wait_for_log(worker, f"{avro.topic} is paused")
    rig.cli("call", "take-protobuf", '{"id": "called"}')
    rig.wait_for("protobuf.receipts", 3)
    assert len(rig.read("avro.receipts")) == 1

    scripted.fault = None
    rig.wait_for_log(worker, f"{avro.topic} is read again")
    last = received(rig, scripted.url, "avro", "receipts", 3)[-1]
    assert last["output"] == {"id": "behind", "earlier": ["known", "a"]}
    assert received(rig, scripted.url, "protobuf", "receipts", 3)[-1].output.id == "called"
    assert rig.read("dlq") == []


@pytest.mark.full
def test_a_backlog_behind_an_outage_stays_in_kafka_and_none_of_it_is_lost(rig, scripted):
    worker = start(rig, scripted.url)
    frame = order(producer(rig, scripted.url, "avro"), "avro").value[:5]
    ids = [f"{number:04}" for number in range(4500)]  # enough to crowd the queue twice over
    scripted.fault = "hang up"
    rig.produce("avro.orders", *(frame + b"\x08" + each.encode() for each in ids), partition=0)
    rig.wait_for_log(worker, "is paused")
    rig.produce("plain.orders", {"id": "plain"})
    rig.wait_for("plain.receipts", 1)
    scripted.fault = None
    assert [each["id"] for each in received(rig, scripted.url, "avro", "notices", len(ids))] == ids


@pytest.mark.full
def test_a_first_start_waits_for_the_schemas_that_it_writes(rig, scripted):
    scripted.fault, rig.env["CALLMESH_SCHEMA_REGISTRY_URL"] = 429, scripted.url
    worker = rig.spawn("worker", "schema_registry.services:shop")
    rig.wait_for_log(worker, "waiting for the schema of")
    scripted.fault = None
    rig.wait_for_log(worker, "serving partitions")
    rig.cli("call", "take-avro", '{"id": "a"}')
    assert received(rig, scripted.url, "avro", "receipts", 1)[0]["output"]["id"] == "a"


def test_a_login_that_is_revoked_stops_the_worker_and_leaves_the_record(rig, scripted):
    worker = start(rig, scripted.url.replace("//", "//worker:hunter2hunter2@"))
    record = order(producer(rig, scripted.url, "avro"), "avro")
    scripted.login = "Basic another"
    send(rig, record)
    assert until(worker.poll) == 2
    assert "refused this login" in worker.log_tail()
    assert "hunter2" not in worker.log_tail(1000)
    assert rig.read("dlq") == []
    assert [(row["capability"], row["unread"]) for row in rig.json("backlog")] == [("take-avro", 1)]


@pytest.mark.full
def test_a_rejected_record_is_shown_decoded_and_its_correction_is_encoded(rig, scripted, tmp_path):
    start(rig, scripted.url)
    theirs = producer(rig, scripted.url, "avro")
    schema = avro_record(
        "Order", id="string", count=["long", "string"], pin=(["null", "string"], None)
    )
    in_header = {"schema.id.serializer": header_schema_id_serializer}
    record = theirs.avro(schema, {"id": "a", "count": "many", "pin": "1234"}, **in_header)
    send(rig, record)
    (letter,) = letters(rig, 1)
    assert letter["decoded"] == {"id": "a", "count": "many", "pin": "[secret]"}
    shown = rig.cli("dlq", "show", letter["id"]).output
    assert '"many"' in shown
    assert '"1234"' not in shown
    no_registry = {"CALLMESH_SCHEMA_REGISTRY_URL": ""}
    assert "set CALLMESH" in rig.json("dlq", "show", letter["id"], env=no_registry)["not_decoded"]

    rig.cli("dlq", "redrive", letter["id"], env=no_registry)
    (again,) = (each for each in letters(rig, 2) if each["state"] == "rejected")
    assert (again["decoded"], again["schema_id"]) == (letter["decoded"], letter["schema_id"])

    (file := tmp_path / "corrected").write_text('{"id": "a", "count": 2}')
    rig.cli("dlq", "redrive", again["id"], "--file", str(file), env=no_registry, code=1)
    rig.cli("dlq", "redrive", again["id"], "--file", str(file))
    assert received(rig, scripted.url, "avro", "receipts", 1)[0]["status"] == "completed"
    corrected = rig.read("avro.orders")[-1]
    assert theirs.read("avro", corrected.value()) == {"id": "a", "count": 2, "pin": None}


@pytest.mark.full
def test_a_value_that_does_not_fit_is_redriven_once_the_schema_is_mended(rig, apicurio):
    worker = start(rig, apicurio)
    for kind in FORMATS:
        rig.cli("call", f"take-{kind}", '{"id": "rush"}')
    for letter in letters(rig, 3):
        assert json.loads(letter["value"]) == {"id": "rush", "rush": True}
        assert "rush" in letter["failure"]["message"]
    assert "refused 3" in rig.cli("dlq", "redrive", "--all", "--yes", code=1).output
    worker.stop()
    start(rig, apicurio, MENDED="yes")
    rig.cli("dlq", "redrive", "--all", "--yes", env={"CALLMESH_SCHEMA_REGISTRY_URL": ""})
    for kind in FORMATS:
        assert [get(each, "rush") for each in received(rig, apicurio, kind, "notices", 1)] == [True]
        assert get(received(rig, apicurio, kind, "receipts", 1)[0], "status") == "completed"
