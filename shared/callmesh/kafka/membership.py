"""The worker's place in its consumer group. Everything here runs on the polling thread."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from callmesh.kafka.clients import Clients
from callmesh.kafka.reader import poll, raise_if_lasting
from callmesh.protocol.records import Place

log = logging.getLogger("callmesh.worker")

_POLL_SECONDS = 0.1
_LOOK_SECONDS = 0.5
# With no member id, while Kafka answers. It doubles each time, in case a broker is only slow.
_FIRST_PATIENCE_SECONDS = 2.0
# With one. A peer can hold up a rebalance for as long as its last commit.
_MAX_PATIENCE_SECONDS = 60.0


_Callback = Callable[[Consumer, list[TopicPartition]], None]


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
        self._behind: set[Place] = set()
        self._paused: frozenset[Place] = frozenset()
        self._group = clients.prefix
        self._clients, self._topics = clients, sorted(topics)
        self._patience = _FIRST_PATIENCE_SECONDS
        self._join()

    def poll(
        self, ready: tuple[Assignment, Mapping[Place, int]] | None, paused: frozenset[Place]
    ) -> Polled:
        if ready is not None and ready[0] is self._assignment:
            self._fetch(ready[1], paused)
        if self._assignment is None:
            self._see_to_joining()
        rebalances, polled = self._rebalances, Polled()
        until = time.monotonic() + _POLL_SECONDS
        while not (polled.messages or polled.at_end) and (left := until - time.monotonic()) > 0:
            messages = poll(self._consumer, left)
            if rebalances != self._rebalances or not messages:
                break  # any belong to an assignment that has ended
            self._sort(messages, polled)
        return polled

    def _sort(self, messages: list[Message], polled: Polled) -> None:
        for message in messages:
            error = message.error()
            if error is None:
                polled.messages.append(message)
            elif error.code() != KafkaError._PARTITION_EOF:
                raise_if_lasting(message, error, self._group)
            # Only the first counts, and one follows nearly every record.
            elif (place := Place(message.topic() or "", message.partition() or 0)) in self._behind:
                self._behind.remove(place)
                polled.at_end.append(place)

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

    def _join(self) -> None:
        consumer = self._consumer = self._clients.member()
        self._stuck_since: float | None = None
        self._has_id = False
        self._looked_at = time.monotonic()

        def while_ours(callback: _Callback) -> _Callback:
            return lambda *given: callback(*given) if consumer is self._consumer else None

        consumer.subscribe(
            self._topics,
            on_assign=while_ours(self._assigned),
            on_revoke=while_ours(self._revoked),
            on_lost=while_ours(self._lost),
        )

    def _see_to_joining(self) -> None:
        """Replaces a consumer that has stopped trying.

        A broker that wakes from a stall can list no brokers. librdkafka then drops the request for
        metadata that its join waits for, and waits for ever.
        """
        now = time.monotonic()
        if now < self._looked_at + _LOOK_SECONDS:
            return
        self._looked_at = now
        had_id, self._has_id = self._has_id, bool(self._consumer.memberid())
        if self._stuck_since is None or had_id != self._has_id or not self._is_answered():
            self._stuck_since = now
            return
        patience = _MAX_PATIENCE_SECONDS if self._has_id else self._patience
        if now - self._stuck_since >= patience:
            log.warning("Kafka answers, and no assignment comes: joining with a new consumer")
            self._patience = min(2 * self._patience, _MAX_PATIENCE_SECONDS)
            stuck = self._consumer
            self._join()
            threading.Thread(target=stuck.close, name="close", daemon=True).start()

    def _is_answered(self) -> bool:
        with suppress(KafkaException):
            return bool(self._consumer.list_topics(self._topics[0], _LOOK_SECONDS).brokers)
        return False

    def _fetch(self, offsets: Mapping[Place, int], paused: frozenset[Place]) -> None:
        if not self._fetching:
            self._consumer.assign([TopicPartition(*place, at) for place, at in offsets.items()])
            self._fetching, self._behind = True, set(offsets)
        if paused != self._paused:
            self._consumer.resume([TopicPartition(*place) for place in self._paused - paused])
            self._consumer.pause([TopicPartition(*place) for place in paused - self._paused])
            self._paused = paused

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        places = [Place(partition.topic, partition.partition) for partition in partitions]
        self._take(Assignment(places, consumer.consumer_group_metadata()))

    def _take(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._stuck_since, self._patience = None, _FIRST_PATIENCE_SECONDS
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
        self._looked_at = time.monotonic()
