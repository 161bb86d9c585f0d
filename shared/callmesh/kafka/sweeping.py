"""Deletes from the blob store what nothing in Kafka names any more. Every call blocks.

A blob is named by a live row, an unread message, a reply to a client, a dead letter or a result. A
data key is named by any record that Kafka still has, since a reader may come across it.

Names move while the topics are read: from a message to a row, or from one row to another. So the
groups' offsets are taken first, and whatever is written after the reading has begun counts, even if
it is deleted again. A name that is only on its way to Kafka is of an object too young to be swept.
"""

import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

from callmesh.errors import SetupError
from callmesh.kafka.encryption import check_ring, mesh_id, users_of
from callmesh.kafka.inspector import Inspector
from callmesh.kafka.reader import Reader, from_beginning
from callmesh.kafka.topic_ids import is_of_another_topic
from callmesh.protocol.blobs import blobs_named_in
from callmesh.protocol.names import LANES
from callmesh.protocol.records import Place, Record
from callmesh.storage.bucket import Bucket, Listed
from callmesh.storage.cipher import may_name_blobs, sealing_data_key

# Far longer than from the writing of a blob to the commit that names it, even in an outage.
OLD_ENOUGH_SECONDS = 86_400.0

_MAX_ROUNDS = 10
_SHORT_ROUND_SECONDS = 5.0  # in which compaction cannot have taken a record that it missed
_DELETED_AT_ONCE = 16


@dataclass
class Swept:
    blobs: int = 0
    bytes: int = 0
    keys: int = 0
    blobs_kept: int = 0


@dataclass
class _Names:
    """Only of the objects in question, which it takes out as it finds them named."""

    unnamed_blobs: set[str]
    unnamed_keys: set[str]
    of_rows: dict[tuple[Place, bytes | None], list[str]] = field(default_factory=dict)


def sweep(
    mesh: Inspector, older_than: float = OLD_ENOUGH_SECONDS, *, dry_run: bool = False
) -> Swept:
    if (bucket := mesh.cluster.clients.storage.bucket) is None:
        raise SetupError("there is no blob store to sweep: set CALLMESH_BLOBS")
    topics, before = _topics_to_read(mesh, bucket), time.time() - older_than
    blobs = {found.path.removeprefix("blobs/"): found for found in bucket.list("blobs")}
    old_blobs = {name for name, found in blobs.items() if found.written_at < before}
    names = _Names(old_blobs, {_last_part(k) for k in bucket.list("keys") if k.written_at < before})
    if names.unnamed_blobs or names.unnamed_keys:
        _read(mesh, topics, names)
    kept = blobs.keys() - names.unnamed_blobs
    keys = names.unnamed_keys - {name.partition("/")[0] for name in kept}
    if not dry_run:
        # A subject's list goes last, so that an erasure finds every key that is still there.
        _delete(bucket, [blobs[name].path for name in names.unnamed_blobs])
        _delete(bucket, [f"keys/{key}" for key in keys])
        _delete(bucket, _filed_for_nothing(bucket, before))
        bucket.delete_unfinished(before)
    size = sum(blobs[name].size for name in names.unnamed_blobs)
    return Swept(len(names.unnamed_blobs), size, len(keys), len(kept))


def _topics_to_read(mesh: Inspector, bucket: Bucket) -> list[str]:
    """By name, and not as listed, so that one which this login may not read stops the sweep."""
    topics, directory = mesh.topics, mesh.directory()
    check_ring(directory, mesh.cluster.clients.storage)
    if (registry := mesh.cluster.describe([topics.registry]).get(topics.registry)) is None:
        raise SetupError(f"there is no namespace {topics.namespace} here: check -b and -n")
    users = users_of(bucket)
    noted = users.pop(mesh_id(registry.id), set())
    if users:
        raise SetupError(
            f"another cluster's namespace {topics.namespace} has used {bucket.url}, and its blobs "
            f"would be swept too: if it is gone, delete {topics.namespace}/meshes/{min(users)}"
        )
    offers = directory.registrations.values()
    services = {*mesh.services(), *(offer.service for offer in offers)}
    services |= {owner[0] for owner in map(topics.split, noted) if owner}
    names = {topics.of(service, lane) for service in services for lane in (*LANES, "history")}
    names |= {topics.events, topics.client_replies, topics.dlq, *noted}
    return sorted(names | {offer.output_topic for offer in offers if offer.output_topic})


def _read(mesh: Inspector, topics: list[str], names: _Names) -> None:
    cluster, starts = mesh.cluster, from_beginning(mesh.cluster, *topics)
    counts_from, events = _unread_from(mesh, starts), mesh.topics.events
    rows_end_at = cluster.ends(p for p in starts if p.topic.endswith((".state", ".history")))
    wanted = {p: at for p, at in starts.items() if names.unnamed_keys or p.topic != events}
    with closing(Reader(cluster, wanted, lasting=False, sealed=True)) as reader:
        for number in range(_MAX_ROUNDS):
            began = time.monotonic()
            for record in reader.catch_up():
                names.unnamed_keys.discard(sealing_data_key(record.value) or "")
                if record.topic != events:
                    _note_blobs(mesh, record, names, counts_from, rows_end_at)
            if number and time.monotonic() - began < _SHORT_ROUND_SECONDS:
                break
    names.unnamed_blobs -= {name for named in names.of_rows.values() for name in named}
    if from_beginning(cluster, *topics).keys() != starts.keys():
        raise SetupError("a topic was made or resized during the sweep: run it again")


def _note_blobs(
    mesh: Inspector,
    record: Record,
    names: _Names,
    counts_from: dict[Place, int],
    rows_end_at: dict[Place, int],
) -> None:
    if record.offset < counts_from.get(record.place, 0):
        return
    named = []
    if record.value and may_name_blobs(record.value):
        opened = mesh.cluster.clients.storage.cipher.open(record, strict=True)
        named = blobs_named_in(opened.value or b"")
    if record.offset >= rows_end_at.get(record.place, 0):
        names.unnamed_blobs.difference_update(named)
    elif named:
        names.of_rows[record.place, record.key] = named
    else:
        names.of_rows.pop((record.place, record.key), None)


def _unread_from(mesh: Inspector, places: Collection[Place]) -> dict[Place, int]:
    by_service: dict[str, list[Place]] = {}
    for place in places:
        if (owner := mesh.topics.split(place.topic)) and owner[1] not in ("state", "history"):
            by_service.setdefault(owner[0], []).append(place)
    found = mesh.cluster.describe({place.topic for place in places})
    return {
        place: offset
        for service, own in by_service.items()
        for place, (offset, label) in mesh.cluster.last_commits(
            f"{mesh.topics.namespace}.{service}", own
        ).items()
        if not is_of_another_topic(label, found[place.topic].id)
    }


def _filed_for_nothing(bucket: Bucket, before: float) -> list[str]:
    old = [found for found in bucket.list("subjects") if found.written_at < before]
    keys = set(map(_last_part, bucket.list("keys")))
    return [found.path for found in old if _last_part(found) not in keys]


def _last_part(found: Listed) -> str:
    return found.path.rpartition("/")[2]


def _delete(bucket: Bucket, paths: list[str]) -> None:
    with ThreadPoolExecutor(_DELETED_AT_ONCE) as threads:
        list(threads.map(bucket.delete, paths))
