"""Erases a subject: deletes its data keys, and tells every worker. Every call blocks.

The subject's list of keys is deleted last. So an erasure that is cut short is finished by the next.
"""

import time
import uuid
from contextlib import closing
from dataclasses import dataclass

from callmesh.errors import SetupError
from callmesh.kafka import provision
from callmesh.kafka.encryption import check_as_client, check_store
from callmesh.kafka.floors import state_starts
from callmesh.kafka.inspector import Inspector
from callmesh.kafka.reader import Reader, from_beginning
from callmesh.kafka.sender import send_once
from callmesh.protocol.audit import ERASE, Audit
from callmesh.protocol.erasure import spelled_alike
from callmesh.protocol.limits import MAX_KEYS_PER_ERASURE
from callmesh.protocol.messages import Erase
from callmesh.protocol.records import Place, Record
from callmesh.protocol.rows import RunRow, decode_row
from callmesh.storage.cipher import sealing_data_key

# A run can start another just as it is erased, which then has a key that the last round missed.
_MAX_ROUNDS = 5


@dataclass
class Found:
    """What a subject has."""

    data_keys: list[str]
    open_runs: list[RunRow]
    blobs: int


class Eraser:
    def __init__(self, mesh: Inspector, subject: str) -> None:
        storage, directory = mesh.cluster.clients.storage, mesh.directory()
        if not (storage.ring and storage.bucket and storage.data_keys):
            lacking = "CALLMESH_BLOBS" if storage.ring else "CALLMESH_KEYS"
            raise SetupError(f"erasing needs both the key ring and the blob store: set {lacking}")
        check_as_client(directory, storage)
        if not (directory.encryption and directory.encryption.has_data_keys):
            raise SetupError(
                f"nothing in namespace {storage.namespace} can be erased: that takes a workflow "
                "with subject=, whose workers have CALLMESH_KEYS and CALLMESH_BLOBS"
            )
        check_store(directory, storage)
        self._mesh, self._bucket, self._keys = mesh, storage.bucket, storage.data_keys
        self._services = {*mesh.services(), *(r.service for r in directory.registrations.values())}
        self.digest = storage.ring.digest("subject", spelled_alike(subject))

    def find(self) -> Found:
        keys = self._keys.filed_under(self.digest)
        blobs = sum(1 for key in keys for _ in self._bucket.list(f"blobs/{key}"))
        return Found(keys, self._open_runs(set(keys)) if keys else [], blobs)

    def erase(self, by: str, reason: str | None) -> None:
        cluster, topics = self._mesh.cluster, self._mesh.topics
        provision.ensure(cluster, provision.plans_of(cluster.settings, topics.audit))
        # A service with no state is in another language, and would not know the message.
        states = cluster.describe(topics.of(service, "state") for service in self._services)
        ours = [name.removesuffix("state") + "control" for name in states]
        places, keys = list(from_beginning(cluster, *ours)), self._keys.filed_under(self.digest)
        for _ in range(_MAX_ROUNDS):
            for at in range(0, len(keys) or 1, MAX_KEYS_PER_ERASURE):
                self._erase(keys[at : at + MAX_KEYS_PER_ERASURE], places, by, reason)
            if not (keys := self._keys.filed_under(self.digest)):
                return

    def _erase(self, keys: list[str], places: list[Place], by: str, reason: str | None) -> None:
        clients, topics = self._mesh.cluster.clients, self._mesh.topics
        audit = Audit(
            at=time.time(),
            by=by,
            action=ERASE,
            subject=self.digest,
            detail=reason,
            id=uuid.uuid4().hex[:24],
            receipts=0,
            data_keys=keys,
        )
        send_once(clients, [Record(topics.audit, 0, None, audit.encode())])
        self._keys.erase(keys)
        message = Erase(data_keys=keys).encode()
        send_once(clients, [Record(*place, b"erase", message) for place in places if keys])
        self._keys.unfile(self.digest, keys)

    def _open_runs(self, keys: set[str]) -> list[RunRow]:
        """It decrypts only the subject's own rows."""
        cluster, services = self._mesh.cluster, self._mesh.services()
        starts = {p: at for name in services for p, at in state_starts(cluster, name).items()}
        theirs: dict[tuple[Place, bytes | None], Record] = {}
        with closing(Reader(cluster, starts, lasting=False, sealed=True)) as reader:
            for record in reader.catch_up():
                theirs.pop((record.place, record.key), None)
                if (record.key or b"").startswith(b"run/") and sealing_data_key(
                    record.value
                ) in keys:
                    theirs[record.place, record.key] = record
        opened = cluster.clients.storage.cipher.open_all(list(theirs.values()))
        rows = (decode_row((each.key or b"").decode(), each.value or b"") for each in opened)
        return [row for row in rows if isinstance(row, RunRow) and row.outcome is None]
