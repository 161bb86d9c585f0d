"""Reads what a new owner needs: the group's offsets, then the changelog. Blocks."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

from callmesh.core.state.table import apply_change
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.connection import Connection
from callmesh.kafka.reader import BEGINNING, Reader
from callmesh.kafka.tuning import DAY_MS, number_in
from callmesh.protocol.records import Place, TopicChanged


@dataclass(frozen=True, slots=True)
class Restored:
    offsets: dict[Place, int]
    # Absent for a partition to which nobody has written since we did.
    rows: dict[int, dict[str, bytes]]


def restore(
    connection: Connection,
    places: Sequence[Place],
    partitions: Collection[int],
    remembered_up_to: Mapping[int, int],
    abandoned: threading.Event,
) -> Restored:
    cluster, state_topic = connection.cluster, connection.topic("state")
    # First, because it waits for the last owner's open transaction to end one way or the other.
    offsets = connection.topic_ids.starting_offsets(places, connection.origins)

    # Every owner writes before it serves, so silence means that our memory is still the truth.
    since = _read(cluster, state_topic, remembered_up_to, abandoned)
    stale = {number: BEGINNING for number in partitions if since.get(number, True)}
    return Restored(offsets, _read(cluster, state_topic, stale, abandoned))


def _read(
    cluster: Cluster, topic: str, starts: Mapping[int, int], abandoned: threading.Event
) -> dict[int, dict[str, bytes]]:
    rows: dict[int, dict[str, bytes]] = {number: {} for number in starts}
    if starts:
        began = time.monotonic()
        places = {Place(topic, number): start for number, start in starts.items()}
        with closing(Reader(cluster, places, lasting=False)) as reader:
            while not reader.caught_up and not abandoned.is_set():
                for record in reader.poll():
                    apply_change(rows[record.partition or 0], record.key, record.value)
        _check_no_deletion_was_missed(cluster, topic, time.monotonic() - began)
    return rows


def _check_no_deletion_was_missed(cluster: Cluster, topic: str, seconds: float) -> None:
    """A reader that is slower than compaction can see a row, and not that it was deleted."""
    kept_ms = number_in(cluster.configs([topic])[topic], "delete.retention.ms")
    if kept_ms is None:  # a service that hides the setting has not let us shorten it
        kept_ms = DAY_MS  # Kafka's default
    if seconds * 1000 >= kept_ms:
        raise TopicChanged(
            f"reading {topic} took {seconds:.1f} s, and deletions stay for {kept_ms / 1000:g} s: "
            "raise its delete.retention.ms"
        )
