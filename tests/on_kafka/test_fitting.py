"""Clusters that answer unlike Apache Kafka, and what `doctor` and `dev` make of a mesh."""

import json
import socket
from concurrent.futures import Future
from contextlib import ExitStack, suppress

import httpx
import pytest
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from callmesh import BrokerUnreachable, CallFailed, Client, Service, SetupError
from callmesh.kafka import cluster, provision, restore
from callmesh.kafka.clients import Clients
from callmesh.local.processes import free_port
from callmesh.settings import Settings
from on_kafka import services
from on_kafka.reticent import answering
from on_kafka.rig import until

AGENTS = "on_kafka.services:agents"

rival = Service("rival")
rival.agent(services.act)(services.do)


def connect(rig):
    return cluster.Cluster(Clients(Settings(brokers=rig.brokers, namespace=rig.namespace)))


def details(rig, check, *targets, code=0):
    findings = rig.json("doctor", *targets, code=code)
    return [f"{f['status']}: {f['detail']}" for f in findings if f["check"] == check]


def test_a_worker_serves_where_deletions_are_kept_for_ever(rig):
    env = {"TEST_CONFIG": json.dumps({"delete.retention.ms": "-1"})}
    rig.wait_for_log(rig.spawn("worker", "on_kafka.reticent:agents", env=env), "serving partitions")
    assert rig.cli("call", "act", '"hello"').stdout == '"HELLO"\n'


def test_a_session_timeout_that_the_broker_refuses_stops_the_worker_with_the_reason(rig):
    worker = rig.spawn(
        "worker", AGENTS, "-X", "session.timeout.ms=3000000", "-X", "max.poll.interval.ms=3000000"
    )
    assert until(worker.poll) == 2
    assert "group.min.session.timeout.ms" in worker.log_tail()


async def test_a_client_names_a_mistyped_capability_at_once(shared, caplog):
    async with Client(brokers=shared.brokers, namespace=shared.namespace) as client:
        with pytest.raises(CallFailed, match=r"\(did you mean act\?\)"):
            await client.call("Act", "", timeout=0.1)
    assert caplog.messages == ["waiting: no service offers Act (did you mean act?)"]


def test_settings_that_are_absent_or_unlimited_stop_nothing(rig, monkeypatch):
    names = "delete.retention.ms", "max.message.bytes", "min.insync.replicas"
    kafka = connect(rig)
    plans = provision.shared_plans(kafka.settings) + provision.service_plans(kafka, services.agents)
    found = provision.ensure(kafka, plans)
    for config, letter_bytes in (
        (dict.fromkeys(names[:2], "-1"), 4_000_000),
        (dict.fromkeys(names, "disabled"), 1_000_000),
        (dict.fromkeys((*names, "cleanup.policy")), 1_000_000),
        ("UNSUPPORTED_VERSION", 1_000_000),
        ("INVALID_REQUEST", 1_000_000),
        ({}, 1_000_000),
    ):
        monkeypatch.setattr(AdminClient, "describe_configs", answering(config))
        assert provision.check(kafka, services.agents, found) == letter_bytes
        (state,) = kafka.configs([rig.topic("agents.state")]).values()
        assert restore.deletions_kept_seconds(state) > 3600
    assert {row["cleanup"] for row in rig.json("topics", "list")} == {None}
    assert {row["state"] for row in rig.json("topics", "provision", AGENTS)} == {"exists"}
    report = rig.cli("doctor").stdout
    assert f"does not report the cleanup.policy of {rig.topic('registry')}" in report
    assert "for 16 s, if transaction.abort.timed.out" in report


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("INVALID_REQUEST", SetupError, r"refused to use topic t \(INVALID_REQUEST\): because"),
        ("UNKNOWN", BrokerUnreachable, r"keeps answering UNKNOWN \(because\)"),
    ],
)
def test_a_broker_s_answer_is_not_taken_for_silence(rig, monkeypatch, code, kind, message):
    answer = Future()
    answer.set_exception(KafkaException(KafkaError(getattr(KafkaError, code), "because")))
    monkeypatch.setattr(AdminClient, "describe_topics", lambda *_, **__: {"t": answer})
    monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 0.1)
    with pytest.raises(kind, match=message):
        connect(rig).describe(["t"])


def test_doctor_names_broker_settings_that_slow_or_stop_a_takeover(rig, monkeypatch):
    config = {
        "transaction.abort.timed.out.transaction.cleanup.interval.ms": "60000",
        "group.min.session.timeout.ms": "10000",
    }
    monkeypatch.setattr(AdminClient, "describe_configs", answering(config))
    session, scan = details(rig, "takeover", code=1)  # for its missing topics
    assert session.startswith("warning: group.min.session.timeout.ms is 10000, so a worker cannot")
    assert scan.startswith("warning: a dead worker's open transaction")
    assert "for 66 s" in scan


def test_doctor_passes_a_mesh_that_only_workers_made_and_names_a_capability_offered_twice(rig):
    rig.start("agents")
    assert not rig.partitions("audit")
    assert not rig.partitions("dlq.handled")
    findings = rig.json("doctor", AGENTS)
    assert [f["check"] for f in findings if f["status"] != "ok"] == ["topics"]  # one replica
    assert any("for 7 s, as transaction.abort.timed.out" in f["detail"] for f in findings)

    twice = (
        "warning: act is offered by services agents and rival, and calls go to the last to start"
    )
    target = "on_kafka.test_fitting:rival"
    assert f"{twice}, now agents" in details(rig, "capabilities", target, code=1)
    rig.wait_for_log(rig.spawn("worker", target), "serving partitions")
    assert details(rig, "capabilities") == [f"{twice}, now rival"]


def two_free_ports():
    for _ in range(100):
        with suppress(OSError, OverflowError), ExitStack() as held:
            first = free_port()
            for port in first, first + 1:
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    pytest.fail("no two ports in a row are free")


def test_dev_s_workers_serve_metrics_from_the_chosen_port_up(rig):
    port, targets = two_free_ports(), (AGENTS, "on_kafka.services:supervisor")
    dev = rig.spawn("dev", *targets, "--console-port=0", env={"CALLMESH_METRICS_PORT": str(port)})
    rig.wait_for_log(dev, "Ready")
    for at, service in (port, "agents"), (port + 1, "supervisor"):
        assert f"{service} INFO metrics at http://127.0.0.1:{at}/metrics" in dev.log_tail(99)
        assert httpx.get(f"http://127.0.0.1:{at}/healthz", trust_env=False).is_success
    assert "a port for each" in rig.cli("dev", *targets, "--metrics-port=65535", code=2).stderr
