"""Checks a topic before its first use, so that a missing one cannot fail a transaction twice."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from callmesh.errors import SetupError
from callmesh.kafka.cluster import Cluster, TopicInfo
from callmesh.kafka.looks import looks
from callmesh.protocol.records import Record, TopicChanged

_MAX_REMEMBERED = 10_000


class Destinations:
    """`own` are the topics that the worker makes, or demands, whenever it starts."""

    def __init__(
        self, cluster: Cluster, own: Mapping[str, TopicInfo], inputs: Iterable[str]
    ) -> None:
        self._inputs = set(inputs)
        self._cluster = cluster
        self._own = {name: info.partitions for name, info in own.items()}
        self._others: dict[str, int] = {}

    def is_known(self, record: Record) -> bool:
        partitions = self._own.get(record.topic) or self._others.get(record.topic, 0)
        return (record.partition or 0) < partitions

    def obstacles(self, records: list[Record]) -> list[str | None]:
        """For each record, why it has nowhere to go, if so. Blocks while it asks the cluster."""
        doubtful = [not self.is_known(record) for record in records]
        if not any(doubtful):
            return [None] * len(records)
        found = self._look_up(
            {r.topic for r, doubt in zip(records, doubtful, strict=True) if doubt}
        )
        return [
            obstacle_to(record, found[record.topic]) if doubt else None
            for record, doubt in zip(records, doubtful, strict=True)
        ]

    def refresh(self) -> None:
        """Notices other services' topics that were deleted, before one fails a transaction."""
        topics = self._cluster.settings.topics
        known = [
            name for name, count in self._others.copy().items() if count and topics.split(name)
        ]
        with suppress(SetupError):  # a commit will name the right that was taken away
            found = self._cluster.describe(known)
            self._others.update({n: found[n].partitions if n in found else 0 for n in known})

    def check_own(self) -> None:
        """A commit may have failed for want of one of these, which a fresh start would make."""
        wanted = self._own.keys() - self._inputs
        for _ in looks():
            if not (gone := wanted - self._cluster.describe(wanted).keys()):
                return
        raise TopicChanged(f"{min(gone)} was deleted, with whatever it held")

    def forbidden(self, topics: Iterable[str]) -> str | None:
        rights = self._cluster.rights(topics).items()
        return min((topic for topic, may in rights if may and "WRITE" not in may), default=None)

    def _look_up(self, topics: set[str]) -> dict[str, int | SetupError]:
        if len(self._others) > _MAX_REMEMBERED:
            self._others = {}
        found: dict[str, int | SetupError] = {}
        for _ in looks():
            found |= {topic: partitions_of(self._cluster, topic) for topic in topics}
            if not (topics := {t for t in topics if found[t] == 0 and t not in self._others}):
                break
        self._others.update({t: n if isinstance(n, int) else 0 for t, n in found.items()})
        return found


def partitions_of(cluster: Cluster, topic: str) -> int | SetupError:
    """Zero if the topic does not exist, and the refusal if this login may not ask."""
    try:
        info = cluster.describe([topic]).get(topic)
    except SetupError as refusal:
        return refusal
    return info.partitions if info else 0


def obstacle_to(record: Record, partitions: int | SetupError) -> str | None:
    if isinstance(partitions, SetupError):
        return str(partitions)
    if not partitions:
        return f"topic {record.topic} does not exist"
    if (record.partition or 0) >= partitions:
        return f"topic {record.topic} has no partition {record.partition}"
    return None
