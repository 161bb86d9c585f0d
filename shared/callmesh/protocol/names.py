"""Names of things, the topics that follow from them, and the partition that owns an id."""

import hashlib
import re
import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

Lane = Literal["requests", "replies", "control", "state", "history"]
# The changelogs of a service's table: of its open work, and of what has ended.
Changelog = Literal["state", "history"]
# Every service has these. One that has not been upgraded to format 2 has no `history`.
LANES: tuple[Lane, ...] = ("requests", "replies", "control", "state")

CAPABILITY_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}"
# No dots, so that a topic's name splits in only one way.
SERVICE_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,99}"
TOPIC_PATTERN = r"[A-Za-z0-9_.-]{1,249}"

_RULES = {
    "capability": (CAPABILITY_PATTERN, "128 letters, digits, '_', '-', '.' or ':'"),
    "schedule": (CAPABILITY_PATTERN, "128 letters, digits, '_', '-', '.' or ':'"),
    "service": (SERVICE_PATTERN, "100 letters, digits, '_' or '-'"),
    "queue": (r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}", "64 letters, digits, '_', '-' or '.'"),
    "namespace": (r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", "100 letters, digits, '_', '-' or '.'"),
    "topic": (TOPIC_PATTERN, "249 letters, digits, '_', '-' or '.'"),
}


def check_name(what: str, name: str) -> str:
    pattern, allowed = _RULES[what]
    if not (isinstance(name, str) and re.fullmatch(pattern, name)):
        raise ValueError(f"{name!r} is not a valid {what} name: use 1 to {allowed}")
    return name


def partition_of(text: str, partitions: int) -> int:
    """CRC-32, because every language has it."""
    return zlib.crc32(text.encode()) % partitions


def digest(*parts: object) -> str:
    """96 bits that name `parts`. Stored ids depend on this: it must never change."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else str(part).encode()
        hasher.update(b"%d:%b" % (len(data), data))
    return hasher.hexdigest()[:24]


def call_id_for(seed: str, number: int, revision: int) -> str:
    """`digest(seed, number, revision)` for a seed that is itself a digest, but quicker."""
    nth, again = str(number), str(revision)
    framed = f"24:{seed}{len(nth)}:{nth}{len(again)}:{again}"
    return hashlib.sha256(framed.encode()).hexdigest()[:24]


@dataclass(frozen=True, slots=True)
class Topics:
    """The topics of one namespace."""

    namespace: str

    @property
    def registry(self) -> str:
        return f"{self.namespace}.registry"

    @property
    def events(self) -> str:
        return f"{self.namespace}.events"

    @property
    def dlq(self) -> str:
        return f"{self.namespace}.dlq"

    @property
    def handled(self) -> str:
        """Which dead letters were redriven or discarded; Kafka cannot delete one record."""
        return f"{self.namespace}.dlq.handled"

    @property
    def audit(self) -> str:
        return f"{self.namespace}.audit"

    @property
    def client_replies(self) -> str:
        return f"{self.namespace}.replies"

    def of(self, service: str, lane: Lane) -> str:
        return f"{self.namespace}.{service}.{lane}"

    def split(self, topic: str) -> tuple[str, str] | None:
        """The service and lane, if this is one of a service's own topics."""
        rest = topic.removeprefix(f"{self.namespace}.")
        service, _, lane = rest.partition(".")
        return (service, lane) if rest != topic and lane in (*LANES, "history") else None

    def is_reply_topic(self, topic: str) -> bool:
        return _is_reply_topic(self.namespace, topic)

    def is_encryptable(self, topic: str) -> bool:
        """Whether it is one of the namespace's own topics, other than the registry."""
        return _is_encryptable(self.namespace, topic)


@lru_cache(maxsize=1024)
def _is_reply_topic(namespace: str, topic: str) -> bool:
    topics = Topics(namespace)
    parts = topics.split(topic)
    return parts[1] == "replies" if parts else topic == topics.client_replies


@lru_cache(maxsize=1024)
def _is_encryptable(namespace: str, topic: str) -> bool:
    topics = Topics(namespace)
    shared = topics.events, topics.client_replies, topics.dlq, topics.handled, topics.audit
    return topic in shared or topics.split(topic) is not None
