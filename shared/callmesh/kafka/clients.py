"""The one factory of Kafka clients, so that users' properties reach every one."""

import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer
from confluent_kafka.admin import AdminClient

from callmesh.errors import SetupError
from callmesh.kafka.oauth import Tokens
from callmesh.kafka.refusals import refusal_of
from callmesh.protocol.limits import MAX_LETTER_BYTES
from callmesh.protocol.records import Headers, Record
from callmesh.settings import Settings
from callmesh.storage.storage import Storage

C = TypeVar("C")

BAD_PROPERTY = "a Kafka property is wrong"
_METADATA_SECONDS = 5.0
_ANY_PARTITION = -1
_SILENCE_MS = 6000  # the least session timeout that a broker allows by default

# librdkafka's own lines would bury our one clear one. `-X log_level=7` brings them back.
# A fatal error passes any level, so its line goes to a queue that nobody reads.
_QUIET = {"log_level": 0, "log.queue": True}
_COMMON = {
    "socket.nagle.disable": True,
    "reconnect.backoff.max.ms": 1000,
    # By default a broker makes any topic that a producer names, and would not compact it.
    "allow.auto.create.topics": False,
}
_PRODUCER = {
    "enable.idempotence": True,
    "partitioner": "murmur2_random",  # as Java's clients do
    "message.max.bytes": MAX_LETTER_BYTES + 4096,
    "queue.buffering.max.kbytes": 128 * 1024,
    # At the default, back-to-back transactions take 100 ms each.
    "retry.backoff.ms": 1,
    "retry.backoff.max.ms": 100,
}
_CONSUMER = {
    "enable.auto.commit": False,
    "auto.offset.reset": "earliest",
    "isolation.level": "read_committed",
    "enable.partition.eof": True,
    "fetch.wait.max.ms": 500,  # a record ends the wait, so this only spares an idle broker
    "fetch.queue.backoff.ms": 10,
    "fetch.error.backoff.ms": 100,
    # A backlog stays in Kafka.
    "queued.min.messages": 5000,
    "queued.max.messages.kbytes": 4 * 1024,
    "fetch.max.bytes": 4 * 1024 * 1024,
    "max.partition.fetch.bytes": 256 * 1024,
}


class Clients:
    """`owner` is a service's name, or "client". Group and transactional ids start with it."""

    def __init__(
        self, settings: Settings, owner: str = "client", storage: Storage | None = None
    ) -> None:
        self.settings = settings
        self.storage = storage or Storage(settings)
        self.prefix = f"{settings.namespace}.{owner}"
        self._tokens = Tokens(settings, settings.oauth) if settings.oauth else None

    @property
    def transaction_seconds(self) -> float:
        """How long a transaction may stay open."""
        return int(self.settings.properties.get("transaction.timeout.ms", _SILENCE_MS)) / 1000

    @property
    def session_seconds(self) -> float:
        """How long a member may stay silent."""
        return int(self.settings.properties.get("session.timeout.ms", _SILENCE_MS)) / 1000

    def admin(self, on_error: Callable[[KafkaError], None]) -> AdminClient:
        return self._build(AdminClient, {"error_cb": on_error})

    def producer(self, linger_ms: int, *, idempotent: bool = True) -> Producer:
        """An idempotent one takes half a second to send its first record."""
        ours = {"linger.ms": linger_ms, "message.timeout.ms": 30_000}
        ours["enable.idempotence"] = idempotent
        return self._build(Producer, _PRODUCER | ours)

    def new_transactional_id(self) -> str:
        return f"{self.prefix}.{uuid.uuid4().hex}"

    def transactional_producer(self, **forced: Any) -> Producer:
        return self._build(
            Producer,
            _PRODUCER
            | {
                "transactional.id": self.new_transactional_id(),
                # A dead worker's open transaction holds up its successor, so it should time out
                # as soon as the worker's place in the group does.
                "transaction.timeout.ms": _SILENCE_MS,
                "linger.ms": 5,  # a commit cuts this short
                # After losing all its connections, librdkafka would replace its brokers, yet go on
                # waiting for the old one as the group's coordinator, and the next commit would
                # hang. If the brokers have really moved, the next producer finds them.
                "metadata.recovery.strategy": "none",
            },
            **forced,
        )

    def member(self) -> Consumer:
        """A member of the service's group."""
        return self._build(
            Consumer,
            _CONSUMER
            | {
                "group.id": self.prefix,
                # The generation of a classic group is our fence, and `range` keeps partition N
                # of each of the service's topics together.
                "group.protocol": "classic",
                "partition.assignment.strategy": "range",
                "session.timeout.ms": _SILENCE_MS,
                "heartbeat.interval.ms": 500,
            },
        )

    def reader(self, *, lasting: bool) -> Consumer:
        """Reads what it is assigned. It needs a group's name, but never joins or commits."""
        # The end of a partition is reported only after a whole wait.
        brief = {} if lasting else {"fetch.wait.max.ms": 20}
        return self._build(Consumer, _CONSUMER | brief | {"group.id": self.prefix})

    def onlooker(self, group: str, *, stable: bool) -> Consumer:
        """Reads a group's offsets without joining it. A `stable` one asks again for as long as an
        open transaction could change them."""
        ours = {"group.id": group, "retry.backoff.max.ms": 100}
        isolation = {} if stable else {"isolation.level": "read_uncommitted"}
        return self._build(Consumer, _CONSUMER | ours | isolation)

    def _build(
        self, client: Callable[[dict[str, Any]], C], config: dict[str, Any], **forced: Any
    ) -> C:
        ours = {"bootstrap.servers": self.settings.brokers, "client.id": self.prefix}
        quiet = {} if self.settings.properties.keys() & {"log_level", "debug"} else _QUIET
        login = self._tokens.properties() if self._tokens else {}
        try:
            defaults = {**_COMMON, **quiet, **login, **ours, **config}
            return client({**defaults, **self.settings.properties, **forced})
        except KafkaException as error:
            raise SetupError(f"{BAD_PROPERTY}: {error.args[0].str()}") from None
        except (ValueError, TypeError) as error:
            raise SetupError(f"{BAD_PROPERTY}: {error}") from None


def begin_transactions(clients: Clients, seconds: float, **forced: Any) -> Producer:
    """`forced` are properties that outrank the user's."""
    producer = clients.transactional_producer(**forced)
    try:
        producer.init_transactions(seconds)
    except KafkaException as error:
        action = f"Write transactional ids that start with {clients.prefix}."
        raise refusal_of(error.args[0], action) or error from None
    return producer


def record_of(message: Message) -> Record:
    return Record(
        message.topic() or "",
        message.partition(),
        message.key(),
        message.value(),
        _headers_of(message),
        message.offset() or 0,
        max(message.timestamp()[1], 0) / 1000,
    )


def _headers_of(message: Message) -> Headers:
    try:
        headers: Any = message.headers()
    except (UnicodeDecodeError, SystemError):
        return ()  # a header's name is not UTF-8, so the library can give us none of them
    return headers or ()


def produce(
    producer: Producer,
    record: Record,
    on_delivery: Callable[[KafkaError | None, Message], None] | None = None,
) -> None:
    topic, partition, key, value, headers, _, _ = record
    given: Any = topic, value, key, _ANY_PARTITION if partition is None else partition, on_delivery
    options: Any = {"headers": list(headers)} if headers else {}
    try:
        producer.produce(*given, **options)
    except KafkaException as error:
        if error.args[0].code() != KafkaError._UNKNOWN_PARTITION:
            raise
        # The topic may have been resized, which the producer would notice only in five minutes.
        producer.list_topics(record.topic, _METADATA_SECONDS)
        producer.produce(*given, **options)
