"""Tenants pass a backlog that stays in Kafka, and what they took is not taken again."""

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions

from on_kafka.rig import PATIENCE, until

BACKLOG, OTHERS = 300, 6


def start(rig):
    worker = rig.spawn("worker", "on_kafka.tenants:desk")
    rig.wait_for_log(worker, "serving partitions")
    return worker


def commits(rig):
    group, topic = f"{rig.namespace}.desk", rig.topic("desk.requests")
    found = rig.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])
    return [p for p in found[group].result().topic_partitions if p.topic == topic]


def is_ahead(commit):
    return "callmesh.ahead" in (commit.metadata or "")


def send_others(rig, name):
    for number in range(OTHERS):
        rig.submit(f"{name}{number}-0", f"once {name}{number}", partition=number % 2)


@pytest.mark.parametrize("resizes", [False, pytest.param(True, marks=pytest.mark.full)])
def test_others_pass_a_backlog_once_each_through_a_kill(rig, resizes):
    rig.create("tickets", 2)
    tickets = [{"id": f"big-{n}", "steps": ["wait gate"]} for n in range(BACKLOG)]
    for partition in range(2):
        rig.produce("tickets", *tickets[partition::2], partition=partition)
    send_others(rig, "early")
    rig.start("agents")
    worker = start(rig)

    assert all(name.startswith("early") for name in rig.results(OTHERS))
    until(lambda: any(map(is_ahead, commits(rig))))
    assert sum(commit.offset for commit in commits(rig)) < BACKLOG / 2

    if resizes:
        worker.terminate()
        assert worker.wait(PATIENCE) == 0
        rig.cli("topics", "resize", "desk", "3")
    else:
        worker.kill()
    send_others(rig, "late")
    start(rig)
    assert not any(name.startswith("big") for name in rig.results(2 * OTHERS))

    rig.open_gate("gate")
    assert {r["status"] for r in rig.results(BACKLOG + 2 * OTHERS).values()} == {"completed"}
    assert len(rig.effects()) == BACKLOG + 2 * OTHERS
    until(lambda: not any(map(is_ahead, commits(rig))))
    assert rig.read("dlq") == []
