"""Ties each offset to the topic that it was read from, by the topic's id.

A topic that is deleted and made again keeps its name, gets a new id, and counts from offset 0.
The consumer shows only the name. It would read on from its old position and skip the new topic's
first records, and intake, which ignores offsets that it has seen under an id, would drop others.
Three rules prevent that:

1. A worker holds one id for each topic all its life, and starts afresh when Kafka gives another.
2. An input record is used only once the id has been checked, after the record was fetched. An id
   never comes back, so the record is from that topic.
3. A committed offset carries the id as its metadata, and counts only for that id. So it does no
   harm to commit the old topic's offset after the new one was made.

A worker that starts creates what is missing. So a deleted input is waited for: whoever deleted it
may be about to make it with other settings. Nobody else will make the mesh's own topics, so the
loss of one starts the worker afresh. The loss of `state` then stops it: an empty table would look
healthy, with every open run gone.
"""

import logging
import re
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence

from callmesh.errors import SetupError
from callmesh.kafka.cluster import Cluster, TopicInfo
from callmesh.kafka.floors import floors_in, with_floor, without_floor
from callmesh.kafka.looks import looks
from callmesh.protocol.records import Place, TopicChanged
from callmesh.protocol.registry import InputOrigin

log = logging.getLogger("callmesh.worker")

_LABEL = "callmesh.topic-id="
_AHEAD = re.compile(r"callmesh\.ahead=([\d,]+) ")  # see `core/state/position.py`


class TopicIds:
    """The topics that a worker reads. Any thread may call it. Checks and offsets block."""

    def __init__(
        self,
        cluster: Cluster,
        found: Mapping[str, TopicInfo],
        inputs: Collection[str],
        state_topic: str,
    ) -> None:
        self._cluster = cluster
        self._ids = {name: info.id for name, info in found.items()}
        self._inputs = frozenset(inputs)
        self._state_topic = state_topic
        self.floors: dict[int, int] = {}  # by partition, as `starting_offsets` last found them
        self.ahead: dict[Place, str] = {}  # likewise
        self._deleted: frozenset[str] = frozenset()
        # Or an answer from before a deletion could pass for the topic's return.
        self._checking = threading.Lock()

    def id_of(self, topic: str) -> str:
        return self._ids[topic]

    def label(self, topic: str, floor: int = 0, ahead: str = "") -> str:
        """The metadata to commit with an offset of the topic."""
        label = label_for(self._ids[topic], ahead)
        return with_floor(label, floor, self._ids[self._state_topic]) if floor else label

    def check(self, assigned: Sequence[Place] = ()) -> dict[str, TopicInfo]:
        """Returns the topics that exist. Raises for any change but the deletion of an input."""
        with self._checking:
            found = self._describe(assigned)
            state = self._state_topic
            # Its absence may be a broker's lag, so on that the next takeover gives the verdict.
            if state in found and found[state].id != self._ids[state]:
                raise _state_lost(state)
            for topic, topic_id in self._ids.items():
                if topic in found:
                    if found[topic].id != topic_id or topic in self._deleted:
                        raise TopicChanged(f"{topic} was deleted and made again")
                elif topic not in self._inputs:
                    raise TopicChanged(f"{topic} was deleted, with whatever it held")
                elif topic not in self._deleted:
                    self._deleted |= {topic}
                    log.warning("%s was deleted, with any records that had not been handled", topic)
        # Left out, the partition would go unread until the next rebalance. Starting afresh is one.
        if place := _unlisted(assigned, found):
            raise TopicChanged(
                f"partition {place.partition} of {place.topic} was assigned to this worker, "
                "and Kafka does not list it"
            )
        return found

    def deleted_among(self, places: Iterable[Place]) -> frozenset[str]:
        """The deleted inputs, as of now. It costs one brief request if any place is an input's."""
        inputs = self._inputs.intersection(place.topic for place in places)
        if self._cluster.seems_to_lack(inputs - self._deleted):
            self.check()
        return inputs & self._deleted

    def starting_offsets(
        self, places: Sequence[Place], origins: Mapping[str, InputOrigin]
    ) -> dict[Place, int]:
        """Where a new owner reads from. `origins` has the inputs with `start="latest"`."""
        cluster, found = self._cluster, self.check(places)
        # The group's leader may have assigned the partitions of an input that has since gone.
        # If it comes back, `check` starts the worker afresh.
        places = [place for place in places if place.topic in found]
        # First, because it waits for the last owner's open transaction to end one way or the other.
        commits = cluster.commits(cluster.clients.prefix, places)
        self.floors = floors_in(commits, self._ids.get(self._state_topic, ""))
        commits = {place: (at, without_floor(label)) for place, (at, label) in commits.items()}
        self._check_state_was_kept(commits)
        beginnings, ends = cluster.beginnings(places), cluster.ends(places)
        offsets, self.ahead = dict(beginnings), {}
        for place in places:
            if place not in commits:
                origin = origins.get(place.topic)
                if origin and origin.has_history(self._ids[place.topic], place.partition):
                    offsets[place] = ends[place]
                continue
            offset, label = commits[place]
            if not is_of_another_topic(label, self._ids[place.topic]) and offset <= ends[place]:
                offsets[place], self.ahead[place] = offset, ahead_in(label)
                _warn_of_gap(place, offset, beginnings[place])
        return offsets

    def _describe(self, assigned: Sequence[Place]) -> dict[str, TopicInfo]:
        for _ in looks():
            found = self._cluster.describe(self._ids)
            if self._ids.keys() - self._deleted <= found.keys() and not _unlisted(assigned, found):
                break
        return found

    def _check_state_was_kept(self, commits: Mapping[Place, tuple[int, str]]) -> None:
        """An owner commits a row with its first offsets, so an offset proves there were rows."""
        served = {
            Place(self._state_topic, place.partition)
            for place, (_, label) in commits.items()
            if place.topic not in self._inputs and _AHEAD.sub("", label) == self.label(place.topic)
        }
        if not all(self._cluster.ends(served).values()):
            raise _state_lost(self._state_topic)


def label_for(topic_id: str, ahead: str = "") -> str:
    return f"callmesh.ahead={ahead} " * bool(ahead) + _LABEL + topic_id


def ahead_in(label: str) -> str:
    return found[1] if (found := _AHEAD.match(label)) else ""


def is_of_another_topic(label: str, topic_id: str) -> bool:
    """An offset that a tool or an earlier release committed has no label, and is trusted."""
    label = _AHEAD.sub("", label)
    return label.startswith(_LABEL) and label != label_for(topic_id)


def _unlisted(places: Sequence[Place], found: Mapping[str, TopicInfo]) -> Place | None:
    known = (place for place in places if place.topic in found)
    return next((p for p in known if p.partition >= found[p.topic].partitions), None)


def _state_lost(topic: str) -> SetupError:
    return SetupError(
        f"{topic} was deleted, and with it the service's open runs, accepted requests and memory: "
        "to start without them, delete its requests, replies and control topics too"
    )


def _warn_of_gap(place: Place, committed: int, beginning: int) -> None:
    if beginning > committed + 1:  # one offset may be only a transaction's marker
        log.warning(
            "%s[%d] lost offsets %d to %d before they were read: check its retention",
            *(*place, committed, beginning - 1),
        )
