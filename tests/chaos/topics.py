"""Reads and writes topics as any outside program would, with nothing of callmesh."""

import time
from collections.abc import Iterator
from contextlib import closing

import tenacity
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    IsolationLevel,
    KafkaError,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec

from chaos.checker import Entry

READ_SECONDS = 300


def config(address: str) -> dict:
    return {"bootstrap.servers": address, "log_level": 0, "reconnect.backoff.max.ms": 1000}


def producer(address: str) -> Producer:
    ours = {"enable.idempotence": True, "linger.ms": 50, "queue.buffering.max.messages": 10**6}
    return Producer(config(address) | ours)


def consumer(address: str) -> Consumer:
    ours = {
        "group.id": "onlooker",
        "isolation.level": "read_committed",
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "fetch.wait.max.ms": 100,
        "fetch.queue.backoff.ms": 10,
    }
    return Consumer(config(address) | ours)


# A partition's leader may be changing.
@tenacity.retry(stop=tenacity.stop_after_attempt(10), wait=tenacity.wait_fixed(1), reraise=True)
def ends(address: str, topic: str) -> dict[int, int]:
    """High watermarks: an open transaction must make a reader wait, not stop short."""
    admin = AdminClient(config(address))
    partitions = admin.list_topics(topic, timeout=60).topics[topic].partitions
    answers = admin.list_offsets(
        {TopicPartition(topic, number): OffsetSpec.latest() for number in partitions},
        isolation_level=IsolationLevel.READ_UNCOMMITTED,
        request_timeout=60,
    )
    return {place.partition: answer.result().offset for place, answer in answers.items()}


def read(address: str, topic: str, spans: dict[int, range] | None = None) -> Iterator[Entry]:
    """The committed records at these offsets of these partitions; by default, all."""
    spans = spans or {number: range(end) for number, end in ends(address, topic).items()}
    left = {number: span for number, span in spans.items() if span}
    deadline = time.monotonic() + READ_SECONDS
    with closing(consumer(address)) as reader:
        reader.assign(
            [TopicPartition(topic, n, span.start or OFFSET_BEGINNING) for n, span in left.items()]
        )
        while left:
            if time.monotonic() > deadline:
                raise TimeoutError(f"could not read {topic} to its end")
            for message in reader.consume(1000, 0.1):
                number, offset, error = message.partition(), message.offset(), message.error()
                if number not in left or (error and error.code() != KafkaError._PARTITION_EOF):
                    continue
                if not error and offset in left[number]:
                    headers = dict(message.headers() or ())
                    yield Entry(number, offset, message.value(), headers, message.key())
                if offset + (not error) >= left[number].stop:
                    del left[number]
