"""Topics that are deleted and made again, under a worker or while it is down."""

import os
import signal
from contextlib import closing
from dataclasses import replace

import pytest
from confluent_kafka import Consumer, TopicPartition

from callmesh import Capability, Service, SetupError, Topic
from callmesh.core.node.node import Transaction
from callmesh.kafka.clients import Clients
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.connection import Connection
from callmesh.kafka.sender import Receipt
from callmesh.kafka.topic_ids import TopicIds
from callmesh.protocol.records import Place, Record, TopicChanged
from callmesh.protocol.registry import InputOrigin
from callmesh.settings import Settings
from callmesh.storage.storage import Storage
from on_kafka.rig import until
from on_kafka.test_stragglers import Interrupted


def submit(rig, prefix, count, **options):
    rig.produce("tickets", *({"id": f"{prefix}-{n}", "steps": []} for n in range(count)), **options)


def remake(rig, partitions, name="tickets"):
    rig.delete(name)
    rig.create(name, partitions)


class Starting:
    """What a worker that starts now would hold."""

    def __init__(self, rig):
        settings = Settings(brokers=rig.brokers, namespace=rig.namespace)
        self.rig, self.cluster = rig, Cluster(Clients(settings, "reader"))
        self.topic = rig.topic("tickets")
        self.info = self.cluster.describe([self.topic])[self.topic]
        self.ids = TopicIds(self.cluster, {self.topic: self.info}, [self.topic], "state")
        self.origin = InputOrigin(topic_id=self.info.id, partitions=self.info.partitions)

    def commit(self, offset, *label):
        config = {"bootstrap.servers": self.rig.brokers, "group.id": self.cluster.clients.prefix}
        with closing(Consumer(config)) as consumer:
            offsets = [TopicPartition(self.topic, 0, offset, *label)]
            consumer.commit(offsets=offsets, asynchronous=False)

    def offsets(self, origin=None, partitions=1):
        places = [Place(self.topic, number) for number in range(partitions)]
        origins = {self.topic: origin} if origin else {}
        return list(self.ids.starting_offsets(places, origins).values())


def test_an_offset_counts_only_for_the_topic_that_it_was_read_from(rig):
    rig.create("tickets", 1)
    old = Starting(rig)
    remake(rig, 1)
    submit(rig, "new", 5)
    with pytest.raises(TopicChanged, match="tickets was deleted and made again"):
        old.offsets()

    new = Starting(rig)
    old.commit(3, old.ids.label(old.topic))  # it was on its way when the topic was made again
    assert new.offsets() == new.offsets(new.origin) == [0]
    new.commit(3, new.ids.label(new.topic))
    assert new.offsets() == [3]
    new.commit(2)  # as the first release did, and as Kafka's tools do
    assert new.offsets() == [2]
    new.commit(6)
    assert new.offsets() == [0]


def test_only_the_partitions_that_were_there_at_first_have_history_to_skip(rig):
    rig.create("tickets", 2)
    for partition in range(2):
        submit(rig, "history", 3, partition=partition)
    first = Starting(rig)
    assert first.offsets(first.origin, 2) == [3, 3]
    before_it_grew = first.origin.model_copy(update={"partitions": 1})
    assert first.offsets(before_it_grew, 2) == [3, 0]

    rig.delete("tickets")
    assert first.offsets(first.origin, 2) == []
    rig.create("tickets", 1)
    submit(rig, "new", 3)
    assert Starting(rig).offsets(first.origin) == [0]


def lag(cluster, monkeypatch, *answers):
    """The next answers to `describe` are these, as from a broker that is behind."""
    stale, describe = list(answers), cluster.describe
    monkeypatch.setattr(cluster, "describe", lambda n: stale.pop(0) if stale else describe(n))


def test_an_assigned_partition_is_read_though_a_broker_is_slow_to_list_it(rig, monkeypatch):
    rig.create("tickets", 2)
    worker = Starting(rig)
    lag(worker.cluster, monkeypatch, {}, {worker.topic: replace(worker.info, partitions=1)})
    assert worker.offsets(partitions=2) == [0, 0]

    with pytest.raises(TopicChanged, match=r"partition 2 of \S+tickets was assigned"):
        worker.offsets(partitions=3)


class Intake:
    """A worker's committer, and the places that it commits."""

    def __init__(self, rig):
        service = Service("intake")
        service.workflow(Capability("take", str, str), input=Topic("{namespace}.tickets"))(take)
        settings = Settings(brokers=rig.brokers, namespace=rig.namespace, partitions=1)
        self.rig, self.connection = rig, Connection(service, settings, Storage(settings), None)
        self.committer = self.connection.first_committer
        self.input = Place(rig.topic("tickets"), 0)
        self.fence = Place(self.connection.topic("replies"), 0)
        with closing(self.connection.clients.member()) as consumer:
            self._generation = consumer.consumer_group_metadata()

    def commit(self, value, *places):
        record = Record(self.connection.topic("requests"), 0, None, value)
        self.committer.commit(
            Transaction(records=[record], offsets=dict.fromkeys(places, 1)),
            Receipt(),
            self._generation,
        )

    def visible(self):
        """With a last commit, because an open transaction would hide what follows it."""
        self.commit(b"end", self.fence)
        until(lambda: b"end" in [r.value() for r in self.rig.read("intake.requests")])
        return [record.value() for record in self.rig.read("intake.requests")][:-1]


async def take(ctx, text):
    return text


@pytest.fixture
def intake(rig):
    intake = Intake(rig)
    yield intake
    intake.connection.registry.close()
    intake.connection.flush()


def test_a_commit_leaves_out_a_deleted_inputs_offset_and_never_goes_unfenced(rig, intake):
    producer = intake.committer._producer
    intake.commit(b"before", intake.input, intake.fence)
    rig.delete("tickets")
    intake.commit(b"after", intake.input, intake.fence)
    assert intake.committer._producer is producer  # it took one transaction
    intake.commit(b"unfenced", intake.input)
    assert intake.visible() == [b"before", b"after"]


@pytest.mark.full
def test_a_commit_that_a_deletion_overtakes_is_made_again_and_counts_once(rig, intake):
    producer = Interrupted(
        intake.committer._producer, "send_offsets_to_transaction", lambda: rig.delete("tickets")
    )
    intake.committer._producer = producer
    intake.commit(b"overtaken", intake.input, intake.fence)
    assert intake.committer._producer is not producer
    assert intake.visible() == [b"overtaken"]


@pytest.mark.full
def test_a_worker_waits_for_an_input_that_is_deleted_while_records_flow(rig):
    worker = rig.start("supervisor")
    submit(rig, "old", 20_000)
    until(lambda: worker_has_committed(rig))
    rig.delete("tickets")
    rig.wait_for_log(worker, "tickets was deleted, with any records")
    assert "SPARE" in rig.cli("call", "spare", '"still served"').stdout
    assert "afresh" not in worker.log_tail(1000)
    assert not rig.partitions("tickets")


def worker_has_committed(rig):
    cluster = Cluster(Clients(Settings(brokers=rig.brokers, namespace=rig.namespace)))
    places = [Place(rig.topic("tickets"), number) for number in range(2)]
    return any(cluster.committed(rig.topic("supervisor"), places).values())


@pytest.mark.parametrize(
    "name",
    [
        "agents.requests",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("agents.replies", "agents.control", "registry")
        ),
    ],
)
def test_a_worker_makes_its_own_deleted_topic_again_and_serves(rig, name):
    worker = rig.start("agents")
    topic = rig.topic(name)
    rig.admin.delete_topics([topic])[topic].result()
    rig.wait_for_log(worker, "starting afresh")
    rig.wait_for_log(worker, "serving partitions", times=2)
    assert "HELLO" in rig.cli("call", "act", '"hello"').stdout


@pytest.mark.full
def test_no_worker_serves_without_the_state_until_the_service_is_reset(rig):
    reason = "agents.state was deleted, and with it the service's open runs"
    worker = rig.start("agents")
    rig.delete("agents.state")
    assert worker.wait(120) == 2
    assert reason in worker.log_tail()
    successor = rig.worker("agents")
    assert successor.wait(120) == 2
    assert reason in successor.log_tail()

    for lane in "requests", "replies", "control":
        rig.delete(f"agents.{lane}")
    rig.start("agents")
    assert "HELLO" in rig.cli("call", "act", '"hello"').stdout


def test_a_state_topic_that_was_made_again_stops_the_worker(rig, intake):
    remake(rig, 1, "intake.state")
    with pytest.raises(SetupError, match="state was deleted, and with it"):
        intake.connection.topic_ids.check()


def test_a_worker_that_missed_the_change_runs_the_new_topic_once_and_in_order(rig):
    rig.create("tickets", 1)
    worker = rig.start("supervisor", env={"TEST_START": "latest"})
    submit(rig, "old", 3)
    rig.results(3)
    os.kill(worker.pid, signal.SIGSTOP)
    remake(rig, 1)
    submit(rig, "new", 8)
    os.kill(worker.pid, signal.SIGCONT)

    rig.results(11)
    assert len(rig.read("supervisor.requests")) == 11  # none was also taken under the old id


@pytest.mark.full
@pytest.mark.parametrize("start", ["earliest", "latest"])
def test_every_record_of_a_new_topic_runs_whatever_its_size(rig, start):
    rig.create("tickets", 1)
    worker = rig.start("supervisor", env={"TEST_START": start})
    submit(rig, "first", 4)
    rig.results(total := 4)
    for name, partitions, count in ("same", 1, 4), ("fewer", 1, 2), ("wider", 3, 9), ("more", 1, 9):
        remake(rig, partitions)
        submit(rig, name, count)
        rig.results(total := total + count)

    worker.stop()
    remake(rig, 2)
    submit(rig, "while-down", 12)
    rig.start("supervisor", env={"TEST_START": start})
    rig.results(total + 12)
    assert len(rig.read("supervisor.requests")) == total + 12


@pytest.mark.full
def test_a_deleted_input_is_waited_for_and_a_services_own_topic_is_read_again(rig):
    worker = rig.start("supervisor")
    rig.delete("tickets")
    rig.wait_for_log(worker, "tickets was deleted, with any records")
    assert "SPARE" in rig.cli("call", "spare", '"still served"').stdout
    assert not rig.partitions("tickets")
    rig.create("tickets", 5)
    submit(rig, "new", 5)
    rig.results(5)

    remake(rig, 2, "supervisor.requests")
    request = {"type": "request", "capability": "handle", "call_id": "b"}
    rig.produce("supervisor.requests", request | {"input": {"id": "direct", "steps": []}})
    until(lambda: "direct" in [r.key().decode() for r in rig.read("results")])
