"""Sees that all who use a namespace have the same ring and the same blob store. Every call blocks.

One with another ring would write records that stop every worker that reads them, and one with no
ring would write users' text in clear. So the first worker that has a ring says so in the registry,
and everyone compares before they write.
"""

import time
from collections.abc import Iterable

from callmesh.core.state.directory import Directory
from callmesh.errors import SetupError, StoreDown
from callmesh.protocol.names import digest
from callmesh.protocol.registry import Encryption
from callmesh.storage import outage
from callmesh.storage.bucket import Bucket
from callmesh.storage.cipher import needs_store
from callmesh.storage.ring import needs_ring
from callmesh.storage.storage import Storage


def check_ring(directory: Directory, storage: Storage) -> None:
    namespace, agreed = storage.namespace, directory.encryption
    if agreed and storage.ring is None:
        raise needs_ring(f"namespace {namespace}")
    if storage.ring and agreed and storage.ring.id != agreed.ring:
        raise SetupError(
            f"namespace {namespace} is encrypted with another ring than {storage.ring.path}: "
            "set CALLMESH_KEYS to its own"
        )
    if agreed and agreed.has_data_keys and storage.bucket is None:
        raise needs_store(namespace)


def check_as_client(directory: Directory, storage: Storage) -> None:
    check_ring(directory, storage)
    if storage.ring and directory.registrations and directory.encryption is None:
        raise SetupError(
            f"the workers of namespace {storage.namespace} have no key ring, and could not read "
            "what this sends: give them CALLMESH_KEYS first, or unset it here"
        )


def check_store(directory: Directory, storage: Storage) -> None:
    """In another store, no data key would be found. Can raise `StoreDown`."""
    agreed, bucket = directory.encryption, storage.bucket
    if agreed and agreed.has_data_keys and bucket and not users_of(bucket):
        raise SetupError(
            f"{bucket.url} is not the blob store of namespace {storage.namespace}: "
            "set CALLMESH_BLOBS to the one that has its keys"
        )


def join_store(
    directory: Directory, storage: Storage, mesh: str, topics: Iterable[str], *, needs_keys: bool
) -> None:
    """Notes there which topics may name blobs. It waits for a store that keys are kept in."""
    needs_keys |= bool(directory.encryption and directory.encryption.has_data_keys)
    while bucket := storage.bucket:
        try:
            bucket.prepare()
            check_store(directory, storage)
            for topic in topics:
                bucket.put(f"meshes/{mesh}/{topic}", b"")
            return
        except StoreDown as error:
            outage.report(error)
            if not needs_keys:
                return
            time.sleep(outage.RETRY_SECONDS)


def mesh_id(registry_topic_id: str) -> str:
    """Tells apart two clusters' namespaces of one name."""
    return digest(registry_topic_id)


def users_of(bucket: Bucket) -> dict[str, set[str]]:
    """By mesh: the topics that its workers have noted."""
    users: dict[str, set[str]] = {}
    for found in bucket.list("meshes"):
        mesh, _, topic = found.path.removeprefix("meshes/").partition("/")
        users.setdefault(mesh, set()).add(topic)
    return users


def announcement(
    directory: Directory, storage: Storage, *, has_subjects: bool
) -> Encryption | None:
    """What a worker must write to the registry, if that is not there yet."""
    if storage.ring is None:
        return None
    agreed = directory.encryption
    needed = Encryption(
        ring=storage.ring.id,
        has_plain_ids=agreed.has_plain_ids if agreed else bool(directory.registrations),
        has_data_keys=bool((agreed and agreed.has_data_keys) or (has_subjects and storage.bucket)),
    )
    return None if needed == agreed else needed
