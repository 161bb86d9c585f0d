"""A consumer that has stopped asking to join its group is replaced."""

from callmesh.kafka.clients import Clients
from callmesh.kafka.membership import Membership
from callmesh.settings import Settings
from on_kafka.rig import until


class _NeverJoins:
    """librdkafka does this after some stalls of a broker, too seldom for a test."""

    def __init__(self, consumer):
        self._consumer = consumer

    def __getattr__(self, name):
        return getattr(self._consumer, name)

    def subscribe(self, *_, **__):
        pass


def test_a_consumer_that_never_joins_is_replaced(rig, monkeypatch):
    rig.create("work", 2)
    clients, assignments = Clients(Settings.load(brokers=rig.brokers), rig.namespace), []
    stuck, member = [_NeverJoins(clients.member())], clients.member
    monkeypatch.setattr(clients, "member", lambda: stuck.pop() if stuck else member())
    membership = Membership(clients, [rig.topic("work")], assignments.append, list, list)
    until(lambda: membership.poll(None, frozenset()) and assignments)
    assert len(assignments[0].places) == 2
    membership.close()
