"""Reads committed records from given partitions, outside any group."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Message, TopicPartition

from callmesh.errors import BrokerUnreachable, SetupError, StoreDown
from callmesh.kafka.clients import record_of
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.refusals import denied, is_denial
from callmesh.protocol.erasure import leaves_nothing
from callmesh.protocol.records import Place, Record
from callmesh.storage import outage

BEGINNING = OFFSET_BEGINNING
_POLL_RECORDS = 500
_CHUNK_RECORDS, _CHUNK_BYTES = 1500, 2_000_000
_STALL_SECONDS = 90.0


def poll(consumer: Consumer, seconds: float) -> list[Message]:
    """Waits for one message, then takes what else is there. `consume` would wait for them all."""
    first = consumer.poll(seconds)
    return [] if first is None else [first, *consumer.consume(_POLL_RECORDS - 1, 0)]


def raise_if_lasting(message: Message, error: KafkaError, group: str) -> None:
    if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
        raise denied(f"use group {group}")
    if is_denial(error):
        raise denied(
            f"Read topic {message.topic()}" if message.topic() else f"read ({error.str()})"
        )
    if error.code() == KafkaError.INVALID_SESSION_TIMEOUT:
        raise SetupError(
            "Kafka refuses our session timeout: "
            "set session.timeout.ms to the broker's group.min.session.timeout.ms"
        )
    if error.fatal():
        raise BrokerUnreachable(f"the Kafka consumer failed: {error.str()}")


class Reader:
    """`caught_up` turns true once it has read all that existed when it was made.

    A `lasting` reader is one that goes on after that. It decrypts, unless asked for records
    `sealed`, and waits for a blob store that has their keys. Those that are not `wanted` are left
    out, which spares it their keys. So are messages that have been erased.
    """

    def __init__(
        self,
        cluster: Cluster,
        starts: Mapping[Place, int],
        *,
        lasting: bool = True,
        sealed: bool = False,
        strict: bool = False,
        wanted: Callable[[Record], bool] | None = None,
    ):
        self.wanted = wanted
        self.written_at = 0.0  # of the oldest record in the last poll that had any, wanted or not
        self._cipher = None if sealed else cluster.clients.storage.cipher
        self._strict = strict
        self._unopened: list[Message] = []
        self._brokers, self._group = cluster.settings.brokers, cluster.clients.prefix
        # Left to librdkafka, finding a beginning takes half a second.
        starts = {**starts, **cluster.beginnings(p for p in starts if starts[p] == BEGINNING)}
        self._cluster, self.reached = cluster, dict(starts)
        self._aim_at_ends()
        self._lock = threading.Lock()  # closing must wait for a poll in another thread
        self._consumer = cluster.clients.reader(lasting=lasting)
        self._consumer.assign([TopicPartition(*place, start) for place, start in starts.items()])

    @property
    def caught_up(self) -> bool:
        return not self._behind

    def has_reached(self, offsets: Mapping[Place, int]) -> bool:
        """Whether it has returned every committed record before those offsets."""
        return all(self.reached[place] >= offset for place, offset in offsets.items())

    def catch_up(self) -> Iterator[Record]:
        """Reads all that exists now."""
        self._aim_at_ends()
        while not self.caught_up:
            yield from self.poll()

    def poll(self, seconds: float = 0.1) -> list[Record]:
        with self._lock:
            messages, self._unopened = self._unopened or poll(self._consumer, seconds), []
        try:
            records = self._opened([record_of(each) for each in messages if each.error() is None])
        except StoreDown as down:
            outage.report(down)
            time.sleep(outage.RETRY_SECONDS)
            self._unopened, self._progress_at = messages, time.monotonic()
            return []
        for message in messages:
            error, reached = message.error(), message.offset() or 0
            if error is None:
                reached += 1
            elif error.code() != KafkaError._PARTITION_EOF:
                raise_if_lasting(message, error, self._group)
                continue
            # By the end-of-partition report too: a log can end in a marker, or in a gap.
            self._note_progress(Place(message.topic() or "", message.partition() or 0), reached)
        if self._behind and time.monotonic() - self._progress_at > _STALL_SECONDS:
            topic = next(iter(self._behind)).topic
            raise BrokerUnreachable(f"Kafka at {self._brokers} stopped answering for {topic}")
        return records

    def poll_many(self) -> list[Record]:
        """What is there at once, up to a few polls."""
        records = more = self.poll()
        size = sum(len(record.value or b"") for record in records)
        while more and len(records) < _CHUNK_RECORDS and size < _CHUNK_BYTES:
            more = self.poll(0)
            records, size = records + more, size + sum(len(r.value or b"") for r in more)
        return records

    def close(self) -> None:
        with self._lock:
            self._consumer.close()

    def _opened(self, records: list[Record]) -> list[Record]:
        self.written_at = min((record.timestamp for record in records), default=self.written_at)
        records = list(filter(self.wanted, records)) if self.wanted else records
        if self._cipher is None:
            return records
        return [
            record
            for record in self._cipher.open_all(records, strict=self._strict)
            if not leaves_nothing(record) or record.topic.endswith((".state", ".history"))
        ]

    def _aim_at_ends(self) -> None:
        ends = self._cluster.ends(self.reached).items()
        self._behind = {place: end for place, end in ends if end > self.reached[place]}
        self._progress_at = time.monotonic()

    def _note_progress(self, place: Place, offset: int) -> None:
        self.reached[place] = offset
        if place in self._behind:
            self._progress_at = time.monotonic()
            if offset >= self._behind[place]:
                del self._behind[place]


def read_all(
    cluster: Cluster, starts: Mapping[Place, int], wanted: Callable[[Record], bool] | None = None
) -> Iterator[Record]:
    if starts:
        with closing(Reader(cluster, starts, lasting=False, wanted=wanted)) as reader:
            while not reader.caught_up:
                yield from reader.poll()


def from_beginning(cluster: Cluster, *topics: str) -> dict[Place, int]:
    """Every partition of those of the topics that exist."""
    return {p: BEGINNING for info in cluster.describe(topics).values() for p in info.places}


class Follower:
    """Hands a reader's records to a callback, from a thread, until closed."""

    def __init__(
        self,
        reader: Reader,
        on_records: Callable[[list[Record]], object],
        on_error: Callable[[Exception], object],
    ) -> None:
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._follow, args=(reader, on_records, on_error), name="follower", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _follow(
        self,
        reader: Reader,
        on_records: Callable[[list[Record]], object],
        on_error: Callable[[Exception], object],
    ) -> None:
        with closing(reader):
            try:
                while not self._closing.is_set():
                    if records := reader.poll():
                        on_records(records)
            except Exception as error:
                on_error(error)
