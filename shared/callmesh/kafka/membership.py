"""The worker's place in its consumer group. Everything here runs on the polling thread."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from callmesh.kafka.clients import Clients
from callmesh.kafka.reader import poll, raise_if_lasting
from callmesh.protocol.records import Place

_POLL_SECONDS = 0.1


class Evicted(Exception):
    def __init__(self) -> None:
        super().__init__("evicted from the consumer group")


@dataclass(frozen=True, slots=True, eq=False)
class Assignment:
    places: list[Place]
    # Taken when the partitions came, never at commit: a stale worker must look stale.
    generation: Any


@dataclass(slots=True)
class Polled:
    messages: list[Message] = field(default_factory=list)
    at_end: list[Place] = field(default_factory=list)


class Membership:
    """It stays in the group while the table is restored, and fetches only once told where."""

    def __init__(
        self,
        clients: Clients,
        topics: Collection[str],
        on_assigned: Callable[[Assignment], None],
        on_revoked: Callable[[], None],
        on_lost: Callable[[], None],
    ) -> None:
        self._on_assigned = on_assigned
        self._on_revoked = on_revoked
        self._on_lost = on_lost
        self._assignment: Assignment | None = None
        self._rebalances = 0
        self._fetching = False
        self._paused: frozenset[Place] = frozenset()
        self._group = clients.prefix
        self._consumer = clients.member()
        self._consumer.subscribe(
            sorted(topics),
            on_assign=self._assigned,
            on_revoke=self._revoked,
            on_lost=self._lost,
        )

    def poll(
        self, ready: tuple[Assignment, Mapping[Place, int]] | None, paused: frozenset[Place]
    ) -> Polled:
        if ready is not None and ready[0] is self._assignment:
            self._fetch(ready[1], paused)
        rebalances, polled = self._rebalances, Polled()
        messages = poll(self._consumer, _POLL_SECONDS)
        if rebalances != self._rebalances:
            return polled  # they belong to an assignment that has ended
        for message in messages:
            error = message.error()
            if error is None:
                polled.messages.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                polled.at_end.append(Place(message.topic() or "", message.partition() or 0))
            else:
                raise_if_lasting(message, error, self._group)
        return polled

    def take_again(self, assignment: Assignment) -> None:
        """As a rebalance that changes nothing would, unless a real one has come first.

        The generation stays, so the broker still refuses this worker if it has been evicted.
        """
        if assignment is self._assignment:
            self._revoked(self._consumer, [])
            self._take(Assignment(assignment.places, assignment.generation))

    def close(self) -> None:
        """Leaves the group, revoking first."""
        self._consumer.close()

    def _fetch(self, offsets: Mapping[Place, int], paused: frozenset[Place]) -> None:
        if not self._fetching:
            self._consumer.assign([TopicPartition(*place, at) for place, at in offsets.items()])
            self._fetching = True
        if paused != self._paused:
            self._consumer.resume([TopicPartition(*place) for place in self._paused - paused])
            self._consumer.pause([TopicPartition(*place) for place in paused - self._paused])
            self._paused = paused

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        places = [Place(partition.topic, partition.partition) for partition in partitions]
        self._take(Assignment(places, consumer.consumer_group_metadata()))

    def _take(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._rebalances += 1
        self._consumer.assign([])
        self._on_assigned(assignment)

    def _lost(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._on_lost()
        self._revoked(consumer, partitions)

    def _revoked(self, consumer: Consumer, _: list[TopicPartition]) -> None:
        self._rebalances += 1
        self._on_revoked()
        # librdkafka would remember a pause into the next assignment.
        consumer.resume([TopicPartition(*place) for place in self._paused])
        self._assignment, self._fetching, self._paused = None, False, frozenset()
