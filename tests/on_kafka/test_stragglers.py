"""A request of one transaction that reaches the broker during the next.

Each race also runs without the defence, to show that it is real.
"""

from contextlib import closing

import pytest

from callmesh import Service
from callmesh.core.node.node import Transaction
from callmesh.kafka.connection import Connection
from callmesh.kafka.sender import Receipt
from callmesh.kafka.stragglers import Stragglers
from callmesh.protocol.records import Place, Record
from callmesh.settings import Settings
from callmesh.storage.storage import Storage
from on_kafka.proxy import END_TXN, TXN_OFFSET_COMMIT, Proxy
from on_kafka.rig import until


class Died(Exception):
    pass


class Interrupted:
    """A producer that does something just before one of its methods."""

    def __init__(self, producer, method, action):
        self._producer, self._method, self._action = producer, method, action

    def __getattr__(self, name):
        if name == self._method:
            self._producer.flush(30)
            self._action()
        return getattr(self._producer, name)


class Writer:
    def __init__(self, rig, proxy):
        settings = Settings(brokers=proxy.address, namespace=rig.namespace, partitions=1)
        self.proxy = proxy
        self.connection = Connection(Service("writer"), settings, Storage(settings), None)
        self.committer = self.connection.first_committer
        self.place = Place(self.connection.topic("replies"), 0)
        with closing(self.connection.clients.member()) as consumer:
            self._generation = consumer.consumer_group_metadata()

    def commit(self, number):
        record = Record(self.connection.topic("requests"), 0, None, b"%d" % number)
        self.committer.commit(
            Transaction(records=[record], offsets={self.place: number}), Receipt(), self._generation
        )

    def before(self, method, action):
        self.committer._producer = Interrupted(self.committer._producer, method, action)


@pytest.fixture
def writer(rig):
    with closing(Proxy(rig.brokers)) as proxy:
        writer = Writer(rig, proxy)
        yield writer
        writer.connection.registry.close()
        writer.connection.flush()


@pytest.fixture(params=[True, False], ids=["defended", "undefended"])
def defended(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(Stragglers, "are_ruled_out", lambda _: True)
    return request.param


def test_a_late_end_txn_commits_no_part_of_the_next_transaction(rig, writer, defended):
    def deliver_and_die():
        writer.proxy.deliver_held()
        raise Died

    writer.proxy.hold = END_TXN
    writer.commit(1)
    writer.before("send_offsets_to_transaction", deliver_and_die)
    with pytest.raises(Died):
        writer.commit(2)

    writer.connection.sender.send_and_wait([Record(rig.topic("writer.requests"), 0, None, b"end")])
    rig.wait_for("writer.requests", 2 if defended else 3)
    visible = [record.value() for record in rig.read("writer.requests")]
    assert visible == ([b"1", b"end"] if defended else [b"1", b"2", b"end"])


def test_a_late_offset_commit_does_not_take_the_offsets_back(writer, defended):
    writer.proxy.hold = TXN_OFFSET_COMMIT
    writer.commit(1)
    writer.before("commit_transaction", writer.proxy.deliver_held)
    writer.commit(2)

    cluster = writer.connection.cluster
    committed = cluster.committed(cluster.clients.prefix, [writer.place])
    assert committed == {writer.place: 2 if defended else 1}


def test_a_producer_whose_requests_are_all_answered_is_kept(writer):
    producer = writer.committer._producer
    for number in range(30):
        writer.commit(number)
    assert writer.committer._producer is producer


def test_a_producer_that_lost_every_connection_while_idle_commits_again(writer):
    writer.commit(1)
    writer.proxy.go_down()
    until(lambda: writer.proxy.turned_away >= 40)
    writer.proxy.is_down = False
    writer.commit(2)

    cluster = writer.connection.cluster
    assert cluster.committed(cluster.clients.prefix, [writer.place]) == {writer.place: 2}
