"""`make chaos-storage`: big values and encryption through faults and sweeps, and then an audit."""

import random
import re
import time
from contextlib import nullcontext
from unittest.mock import patch

import click

from callmesh.kafka.clients import Clients
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.inspector import Inspector
from callmesh.kafka.sweeping import Swept, sweep
from callmesh.local.cluster import LocalCluster
from callmesh.protocol.blobs import BlobLost, BlobRef
from callmesh.protocol.records import Record
from callmesh.settings import Settings
from callmesh.storage.ring import RingFile
from callmesh.storage.storage import Storage
from chaos import compaction, topics
from chaos.checker import Entry
from chaos.faults import Faults
from chaos.fleet import SERVICES
from chaos.rig import Rig, require, say, scratch
from chaos.soak import Plan, for_each_service, go_through
from on_kafka.s3 import S3

PLAN = Plan(
    tickets=3000,
    rate=10,
    faults=for_each_service(crash=3, stall=1, scale=2, roll=1, kill_broker=1, wipe=1)
    | {("compact", None): 1, ("sweep", None): 8, ("stop_store", None): 2},
    last_fault="crash",
)
# Beside running workers. No fault here holds up a commit for as long.
_OLD_ENOUGH_SECONDS = 60

_REFERENCE = re.compile(
    rb'"callmesh:blob":"([^"]+)","bytes":(\d+),"digest":"([^"]+)","key":"([^"]+)"'
)


class StorageFaults(Faults):
    def __init__(self, settings: Settings, s3: S3 | None, *others) -> None:
        super().__init__(*others)
        self._settings, self._s3 = settings, s3

    def sweep(self, _: None) -> str:
        return _said(_sweep(self._settings, _OLD_ENOUGH_SECONDS))

    def stop_store(self, _: None) -> str:
        """An agent is killed while the store is down."""
        if self._s3 is None:
            return "a folder has no server"
        self._s3.server.stop(30)
        victim, _disk = self._kill_and_replace("agents")
        time.sleep(self._chance.uniform(1, 8))
        self._s3.start()
        return f"and {victim}"


def _sweep(settings: Settings, older_than: float) -> Swept:
    return sweep(Inspector(Cluster(Clients(settings))), older_than)


def _said(swept: Swept) -> str:
    return f"{swept.blobs:,} blobs and {swept.keys:,} keys deleted, {swept.blobs_kept:,} blobs kept"


def _opened(storage: Storage, topic: str, entries: list[Entry]) -> list[Entry]:
    sealed = [Record(topic, e.partition, e.key, e.value, list(e.headers.items())) for e in entries]
    return [
        entry._replace(value=record.value, headers=dict(record.headers))
        for entry, record in zip(entries, storage.cipher.open_all(sealed), strict=True)
    ]


def _named(rig: Rig, storage: Storage) -> set[BlobRef]:
    """By the latest rows. The workers have read every message, and no result or letter is big."""
    rows = {}
    for service in SERVICES:
        for topic in (f"{rig.namespace}.{service}.{name}" for name in ("state", "history")):
            for entry in _opened(storage, topic, list(topics.read(rig.address, topic))):
                rows[topic, entry.partition, entry.key] = entry.value or b""
    return {
        BlobRef(name.decode(), int(size), digest.decode(), key.decode())
        for row in rows.values()
        for name, size, digest, key in _REFERENCE.findall(row)
    }


def _is_whole(storage: Storage, ref: BlobRef) -> bool:
    try:
        storage.blobs.read(ref)
    except BlobLost:
        return False
    return True


def _audit(rig: Rig, settings: Settings) -> None:
    storage = Storage(settings)
    named = _named(rig, storage)

    def orphans() -> set[str]:
        stored = {found.path.removeprefix("blobs/") for found in storage.bucket.list("blobs")}
        return stored - {ref.name for ref in named}

    before = len(orphans())
    say(f"The last sweep: {_said(_sweep(settings, 0))}")
    missing = sum(not _is_whole(storage, ref) for ref in named)
    say(f"{len(named):,} named blobs, {missing} missing or altered")
    say(f"{before:,} orphans before the sweep, {len(orphans())} after it")
    require(named and before, "the run left nothing to tell apart")
    require(not missing and not orphans(), "the store must hold just the named blobs")


@click.command()
@click.option("--seed", default=1, show_default=True)
@click.option("--store", type=click.Choice(["folder", "s3"]), default="s3", show_default=True)
def main(seed: int, store: str) -> None:
    """Check that no ticket is lost, doubled or wrong, no named blob missing, and no orphan left."""
    with (
        scratch() as folder,
        LocalCluster(folder, 3, compaction.BROKER_PROPERTIES) as cluster,
        S3(folder / "s3") if store == "s3" else nullcontext() as s3,
    ):
        RingFile.new().write(ring := folder / "ring.json")
        env = s3.env if s3 else {"CALLMESH_BLOBS": (folder / "blobs").as_uri()}
        env |= {"CALLMESH_KEYS": str(ring), "CHAOS_DOCUMENTS": "1"}
        settings = Settings(
            brokers=cluster.address, namespace="chaos", keys=ring, blobs=env["CALLMESH_BLOBS"]
        )
        with patch.dict("os.environ", env), Rig(cluster.address, folder, "chaos", env) as rig:
            rig.open_letters = lambda letters: _opened(Storage(settings), "chaos.dlq", letters)
            chance = random.Random(seed)
            go_through(PLAN, seed, chance, rig, StorageFaults(settings, s3, rig, cluster, chance))
            _audit(rig, settings)


if __name__ == "__main__":
    main()
