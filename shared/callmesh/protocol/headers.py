"""Where a reply goes. The names and encodings are Spring Kafka's, so that it can call us."""

import re

from callmesh.protocol.limits import MAX_CORRELATION_BYTES
from callmesh.protocol.names import TOPIC_PATTERN
from callmesh.protocol.records import Headers, Record
from callmesh.protocol.slotted import slotted
from callmesh.protocol.values import BadValue

CORRELATION_ID = "kafka_correlationId"
REPLY_TOPIC = "kafka_replyTopic"
REPLY_PARTITION = "kafka_replyPartition"
TRACEPARENT = "traceparent"
FOR_PARTITION = "callmesh_forPartition"  # see `core/state/carriers.py`

_TOPIC = re.compile(TOPIC_PATTERN.encode())
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


@slotted
class ReplyAddress:
    topic: str
    partition: int | None = None
    correlation: str | None = None  # hex of the opaque bytes

    def request_headers(self) -> Headers:
        headers = [(REPLY_TOPIC, self.topic.encode()), *self.reply_headers()]
        if self.partition is not None:
            headers.append((REPLY_PARTITION, self.partition.to_bytes(4, "big")))
        return headers

    def reply_headers(self) -> Headers:
        if self.correlation is None:
            return []
        return [(CORRELATION_ID, bytes.fromhex(self.correlation))]


def reply_address(record: Record) -> ReplyAddress | None:
    """None when the sender wants no reply."""
    headers = dict(record.headers)
    if (topic := headers.get(REPLY_TOPIC)) is None:
        return None
    partition, correlation = headers.get(REPLY_PARTITION), headers.get(CORRELATION_ID)
    if not _TOPIC.fullmatch(topic):
        raise BadValue(f"the {REPLY_TOPIC} header is not a topic name")
    if partition is not None and len(partition) != 4:
        raise BadValue(f"the {REPLY_PARTITION} header is not a four-byte big-endian number")
    if correlation is not None and len(correlation) > MAX_CORRELATION_BYTES:
        raise BadValue(
            f"the {CORRELATION_ID} header is {len(correlation):,} bytes; "
            f"the limit is {MAX_CORRELATION_BYTES}"
        )
    return ReplyAddress(
        topic=topic.decode(),
        partition=None if partition is None else int.from_bytes(partition, "big"),
        correlation=None if correlation is None else correlation.hex(),
    )


def traceparent_of(record: Record) -> str | None:
    return traceparent_in(record.header(TRACEPARENT))


def traceparent_in(value: bytes | None) -> str | None:
    return value.decode() if value and _TRACEPARENT.fullmatch(value) else None


def trace_headers(traceparent: str | None) -> Headers:
    return [(TRACEPARENT, traceparent.encode())] if traceparent else []
