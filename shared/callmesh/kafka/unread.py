"""Reads what the workers have not.

The distance from a group's offset to a partition's end is no count of requests. Transactions'
markers, aborted records and control messages take offsets too. So the records are read.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

from callmesh.core.state.position import Position
from callmesh.kafka.cluster import Cluster, TopicInfo
from callmesh.kafka.reader import Reader
from callmesh.kafka.topic_ids import ahead_in, is_of_another_topic
from callmesh.protocol.records import Place
from callmesh.protocol.registry import Registration
from callmesh.views.backlog import Unread

MAX_RECORDS = 10_000
_MAX_BYTES = 32_000_000


class _Lag(NamedTuple):
    service: str
    offsets: range
    position: Position
    readers: list[Registration]  # of an input topic


def read_unread(cluster: Cluster, registrations: Iterable[Registration]) -> Unread:
    offers = list(registrations)
    unread, lags = Unread(), _lags(cluster, offers)
    if not lags:
        return unread
    secrets = {offer.capability: offer.secrets for offer in offers}
    starts = {place: min(lag.offsets.start for lag in each) for place, each in lags.items()}
    count = size = 0
    with closing(Reader(cluster, starts, lasting=False, strict=True)) as reader:
        while not reader.caught_up and count < MAX_RECORDS and size < _MAX_BYTES:
            for record in reader.poll():
                count, size = count + 1, size + record.size
                for lag in lags[record.place]:
                    if record.offset in lag.offsets and not lag.position.has_taken(record.offset):
                        unread.add(record, lag.service, lag.readers, secrets)
    beyond: Counter[str] = Counter()
    for place, each in lags.items():
        for service, offsets, *_ in each:
            beyond[service] += offsets.stop - max(offsets.start, reader.reached[place])
    unread.beyond = dict(+beyond) if not reader.caught_up else {}
    return unread


def _lags(cluster: Cluster, offers: list[Registration]) -> dict[Place, list[_Lag]]:
    topics = cluster.settings.topics
    sources: dict[str, dict[str, list[Registration]]] = {}  # by service and topic
    for offer in offers:
        own = topics.of(offer.service, "requests"), topics.of(offer.service, "control")
        of_service = sources.setdefault(offer.service, {name: [] for name in own})
        if offer.input_topic:
            of_service.setdefault(offer.input_topic, []).append(offer)
    found = cluster.describe(name for names in sources.values() for name in names)
    places = [place for info in found.values() for place in info.places]
    # The ends first: a request that a worker passes on meanwhile is then not counted twice.
    ends, beginnings = cluster.ends(places), cluster.beginnings(places)
    lags: dict[Place, list[_Lag]] = {}
    for service, readers in sources.items():
        used = [p for p in places if p.topic in readers and ends[p] > beginnings[p]]
        commits = cluster.last_commits(f"{topics.namespace}.{service}", used) if used else {}
        for place in used:
            info, workflows = found[place.topic], readers[place.topic]
            offset, label = commits.get(place, (None, ""))
            if offset is None:
                offset = ends[place] if _is_skipped(place, info, workflows) else 0
            elif is_of_another_topic(label, info.id):
                offset, label = 0, ""
            if offsets := range(max(offset, beginnings[place]), ends[place]):
                position = Position(offset, ahead_in(label))
                lags.setdefault(place, []).append(_Lag(service, offsets, position, workflows))
    return lags


def _is_skipped(place: Place, info: TopicInfo, readers: list[Registration]) -> bool:
    """Whether its first owner will begin at its end."""
    origins = filter(None, (reader.input_origin for reader in readers))
    return any(origin.has_history(info.id, place.partition) for origin in origins)
