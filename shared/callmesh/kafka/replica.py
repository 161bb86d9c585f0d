"""A service's table, read from its topics into a temporary store, for when no worker is up."""

from collections import defaultdict
from contextlib import closing

from callmesh.core.state.checkpoint import LogFacts
from callmesh.core.state.table import Table
from callmesh.disk.slots import Slot
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.floors import state_starts
from callmesh.kafka.reader import Reader, from_beginning
from callmesh.protocol.names import Changelog
from callmesh.protocol.records import Place, Record


class Replica:
    """Its history is empty until `read_history`. It takes disk, and little memory."""

    def __init__(self, cluster: Cluster, service: str) -> None:
        self._cluster = cluster
        self._history_topic: str | None = cluster.settings.topics.of(service, "history")
        self._slot = Slot(cluster.settings.state_dir, "replica", empty=True)
        self.table = Table(cluster.clients.storage.sealed(self._slot.store), has_history=True)
        starts = state_starts(cluster, service)
        for place in starts:
            self._begin("history", place.partition, 0, 0)
        self._read("state", starts)

    def read_history(self) -> None:
        """After the state, so that a run which ends meanwhile is in one or the other."""
        topic, self._history_topic = self._history_topic, None
        if topic in self._cluster.topic_names():
            self._read("history", self._cluster.beginnings(from_beginning(self._cluster, topic)))

    def close(self) -> None:
        self._slot.close()

    def _begin(self, changelog: Changelog, number: int, start: int, end: int) -> None:
        partition = self.table.open(number)
        partition.rows(changelog).checkpoint = None
        partition.begin_reading(changelog, LogFacts("", start, end, 0), 0)
        partition.read(changelog, [], start)

    def _read(self, changelog: Changelog, starts: dict[Place, int]) -> None:
        for place, end in self._cluster.ends(starts).items():
            self._begin(changelog, place.partition, starts[place], end)
        partitions = {place: self.table.partitions[place.partition] for place in starts}
        with closing(Reader(self._cluster, starts, lasting=False, strict=True)) as reader:
            while unread := [p for p in starts if partitions[p].is_reading(changelog)]:
                chunk: defaultdict[Place, list[Record]] = defaultdict(list)
                for record in reader.poll_many():
                    chunk[record.place].append(record)
                for place in unread:
                    partitions[place].read(changelog, chunk[place], reader.reached[place])
                self.table.flush(self.table.cut(0)[1], {})
