"""Removes from the index what Kafka no longer has: deleted rows, and records past their retention.

The order in `has_changed` is what makes it safe to drop a deleted row (see `index/rows.py`). The
rows are sealed first, then the topics are listed, and then their ends are taken. Otherwise a row
could have moved to a record beyond those ends, or to a partition that the feed does not read.
"""

import time
from collections.abc import Callable, Iterable

from callmesh.kafka.cluster import Cluster, TopicInfo
from callmesh.kafka.reader import Reader
from callmesh.protocol.records import Place
from callmesh_gateway.index.rows import changelog_of
from callmesh_gateway.index.writer import Writer

_PRUNE_SECONDS = 60.0
_DROPPED_AT_ONCE = 500  # as many as one poll can delete, so that this keeps up

Sources = dict[str, TopicInfo]


class Upkeep:
    """For as long as the feed reads the same partitions."""

    def __init__(self, cluster: Cluster, writer: Writer, places: Iterable[Place]) -> None:
        self._cluster = cluster
        self._writer = writer
        self._places = list(places)
        self._changelogs = [p for p in self._places if changelog_of(writer.topics, p.topic)]
        self._ends: dict[Place, int] | None = None  # to reach before the sealed rows are dropped
        self._prune_at = 0.0

    def has_changed(self, sources: Sources, find_sources: Callable[[], Sources]) -> bool:
        """Whether the topics differ from `sources`. If not, it begins to drop the deleted rows."""
        has_sealed = self._ends is None and self._writer.seal_deletions()
        if find_sources() != sources:
            return True
        if has_sealed:
            self._ends = self._cluster.ends(self._changelogs)
        return False

    def step(self, reader: Reader) -> None:
        """Call it when all that the reader has returned is indexed."""
        is_safe = self._ends is not None and reader.has_reached(self._ends)
        if is_safe and self._writer.drop_sealed(_DROPPED_AT_ONCE):
            self._ends = None
        if reader.caught_up and time.monotonic() > self._prune_at:
            self._writer.prune(self._cluster.beginnings(self._places), time.time())
            self._prune_at = time.monotonic() + _PRUNE_SECONDS
