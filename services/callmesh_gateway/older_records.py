"""Chooses which of Kafka's records to leave for later, and reads them when their turn comes."""

import threading
from collections import Counter, deque
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future
from contextlib import closing
from itertools import takewhile
from typing import NamedTuple

from callmesh.kafka.cluster import Cluster, TopicInfo
from callmesh.kafka.floors import state_starts
from callmesh.kafka.reader import read_all
from callmesh.protocol.records import Place, Record
from callmesh_gateway.index.rows import changelog_of

MAX_WINDOW_RECORDS = 10_000
_MAX_WINDOW_BYTES = 16_000_000
# The feed begins this far from the ends, shared among the partitions, so a small mesh has no gap.
_RECENT_RECORDS = 4000
_MIN_RECENT_OF_PARTITION = 25
_MAX_RECORDS_BEHIND = 50_000


class Window(NamedTuple):
    """Every record of a partition from `start` to the end that was asked for, oldest first."""

    start: int
    records: list[Record]


def leave_for_later(cluster: Cluster, places: list[Place]) -> dict[Place, range]:
    """Dead letters are read in order, since a letter would seem open until its handling is read."""
    topics = cluster.settings.topics
    places = [place for place in places if place.topic not in (topics.dlq, topics.handled)]
    starts, ends = cluster.beginnings(places), cluster.ends(places)
    in_use = sum(ends[place] > starts[place] for place in places)
    recent = max(_RECENT_RECORDS // max(in_use, 1), _MIN_RECENT_OF_PARTITION)
    # Finding a service's floors takes a consumer, so it is not done for a short log.
    long = {changelog_of(topics, p.topic) for p in places if ends[p] - starts[p] > recent}
    for changelog in long:
        if changelog and changelog.lane == "state":
            starts |= state_starts(cluster, changelog.service)
    return {
        place: range(starts[place], max(starts[place], ends[place] - recent)) for place in places
    }


def far_behind(
    cluster: Cluster, positions: Mapping[Place, int], found: Mapping[str, TopicInfo]
) -> list[str]:
    """The logs of a kept index that would take longer to catch up with than to begin afresh.

    Changelogs need no such rule, since they are read afresh after any long absence.
    """
    logs = cluster.settings.topics.events, cluster.settings.topics.audit
    places = [p for name in logs if name in found for p in found[name].places if p in positions]
    behind: Counter[str] = Counter()
    for place, end in cluster.ends(places).items():
        behind[place.topic] += end - positions[place]
    return [topic for topic, count in behind.items() if count > _MAX_RECORDS_BEHIND]


def read_in_thread(cluster: Cluster, place: Place, offsets: range) -> Future[Window]:
    window: Future[Window] = Future()

    def read() -> None:
        try:
            with closing(_records(cluster, place, offsets.start)) as records:
                window.set_result(newest_within(offsets, records))
        except Exception as error:
            if not window.done():
                window.set_exception(error)

    # A daemon, so that a broker that does not answer cannot hold up the gateway's exit.
    threading.Thread(target=read, name="backfill", daemon=True).start()
    return window


def newest_within(offsets: range, records: Iterable[Record]) -> Window:
    """As many of the last records before `offsets.stop` as a window may hold, and at least one."""
    kept: deque[Record] = deque()
    start, size = offsets.start, 0
    for record in takewhile(lambda each: each.offset < offsets.stop, records):
        kept.append(record)
        size += record.size
        while len(kept) > MAX_WINDOW_RECORDS or (size > _MAX_WINDOW_BYTES and len(kept) > 1):
            dropped = kept.popleft()
            start, size = dropped.offset + 1, size - dropped.size
    return Window(start, list(kept))


def _records(cluster: Cluster, place: Place, start: int) -> Generator[Record, None, None]:
    yield from read_all(cluster, {place: start})
