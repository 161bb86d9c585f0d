"""A namespace with a key ring and a blob store, and a search for text in all that it keeps."""

import asyncio
import json
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import pytest

from callmesh import AnswerRefused, Client
from callmesh.disk.rocks import RocksStore
from callmesh.kafka.clients import Clients
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.reader import Reader, from_beginning
from callmesh.protocol.blobs import BlobLost, BlobRef
from callmesh.protocol.records import SEALED
from callmesh.settings import Settings
from callmesh.storage.ring import Altered
from callmesh.storage.storage import Storage
from on_kafka.rig import PATIENCE, until

USERS_TOPICS = "cases", "results", "notices"
OPEN_SCENES = "held", "waiting", "hanging", "asking"


class Private:
    def __init__(self, rig, *, encrypted=True, blobs=True):
        self.rig, self.blobs, self.ring = rig, rig.folder / "blobs", rig.folder / "ring.json"
        rig.env["CALLMESH_STATE_DIR"] = str(rig.folder / "state")
        if blobs:
            rig.env["CALLMESH_BLOBS"] = self.blobs.as_uri()
        if encrypted:
            self.turn_encryption_on()

    def turn_encryption_on(self):
        self.rig.cli("keys", "new", str(self.ring))
        self.rig.env["CALLMESH_KEYS"] = str(self.ring)

    @property
    def settings(self):
        keys, blobs = (self.rig.env.get(f"CALLMESH_{name}") for name in ("KEYS", "BLOBS"))
        return Settings(
            brokers=self.rig.brokers, namespace=self.rig.namespace, keys=keys, blobs=blobs
        )

    def spawn(self, service, module="private", **env):
        return self.rig.spawn("worker", f"on_kafka.{module}:{service}", "--grace=0", env=env)

    def start(self, *services, module="private", **env):
        workers = [self.spawn(service, module, **env) for service in services]
        for worker in workers:
            self.rig.wait_for_log(worker, "serving partitions")
        return workers

    def client(self):
        return Client._from(self.settings)

    def runs(self, key):
        return self.rig.json("runs", "list", "--key", key, "--capability", "story")

    def wait_for(self, key, status):
        return until(lambda: [run for run in self.runs(key) if run["status"] == status], status)[0]

    async def play_every_scene(self, who, text):
        """Returns the handles of the runs that stay open."""

        def case(scene, **changes):
            return {"id": f"{who}-{scene}", "who": who, "scene": scene, "text": text} | changes

        self.rig.produce("cases", case("every_path"), case("every_pattern"), case("every_failure"))
        async with self.client() as client, asyncio.timeout(PATIENCE):
            staying = [await client.start("story", case(scene)) for scene in OPEN_SCENES]
            people, cancelled, big = [
                await client.start("story", each)
                for each in (
                    case("with_people"),
                    case("waiting", id=f"{who}-cancelled"),
                    case("big", text=text + "." * 1_000_000),
                )
            ]
            await cancelled.cancel(text)
            await people.signal("go", text + "." * 1_000_000)
            await people.signal("unheard", text)
            for queue, count, answer in ("guards", 1, True), ("default", 2, text):
                while len(questions := await client.questions(queue)) < count:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                for question in questions:
                    if question.approval:
                        with pytest.raises(AnswerRefused, match=text):
                            await client.answer(question, text, by="a")
                    await client.answer(question, answer, by="a", comment=text)
            assert await people.result() == text
            assert await big.result() == text + "." * 2_000_000 + "!"
            await people.signal("late", text)
        for scene, status in {"every_failure": "failed", "held": "held"}.items():
            self.wait_for(f"{who}-{scene}", status)
        for scene in "every_path", "every_pattern":
            self.wait_for(f"{who}-{scene}", "completed")
        until(lambda: "late" in self.rig.cli("dlq", "list").stdout, "the late signal's letter")
        return [handle.id for handle in staying]

    # Searching.

    def records(self):
        """A full copy of our topics, by their names within the namespace."""
        cluster, prefix = Cluster(Clients(self.settings)), f"{self.rig.namespace}."
        ours = [name for name in cluster.topic_names() if name.startswith(prefix)]
        found = defaultdict(list)
        with closing(
            Reader(cluster, from_beginning(cluster, *ours), lasting=False, sealed=True)
        ) as reader:
            for record in reader.catch_up():
                found[record.topic.removeprefix(prefix)].append(record)
        return {name: records for name, records in found.items() if name not in USERS_TOPICS}

    def places_with(self, text):
        """Where it is in clear. The workers must have stopped."""
        marker = text.encode()
        found = {name for name, records in self.records().items() if _in(marker, records)}
        for file in filter(Path.is_file, self.rig.folder.rglob("*")):
            if marker in file.read_bytes():
                folder = file.relative_to(self.rig.folder).parts[0]
                found.add("log" if folder.endswith(".log") else folder)
        if any(marker in key.encode() + value for key, value in self.local_rows()):
            found.add("state")  # its files are compressed
        return found

    def places_decrypting_to(self, text, copy, *, with_disk=True):
        """Where someone with the ring, the blob store and that copy of the topics could read it."""
        storage, marker, found = Storage(self.settings), text.encode(), set()
        for name, records in copy.items():
            opened = storage.cipher.open_all(records)
            assert not any((record.value or b"").startswith(SEALED) for record in opened)
            found |= {name} if _in(marker, opened) else set()
        for file in filter(Path.is_file, self.blobs.rglob("*")):
            if marker in file.read_bytes() or marker in _decrypted_blob(storage, file):
                found.add("blobs")
        for key, value in self.local_rows() if with_disk else ():
            with suppress(Altered):
                found |= (
                    {"state"}
                    if marker in storage.ring.current.decrypt(value, key.encode())
                    else set()
                )
        return found

    def local_rows(self):
        for folder in (self.rig.folder / "state").glob("*/store-*"):
            with closing(RocksStore(folder)) as store:
                yield from [(key, store.get(key)) for key in store.keys("", "\U0010ffff")]

    def latest_rows(self, service):
        rows = {}
        for changelog in "state", "history":
            for message in self.rig.read(f"{service}.{changelog}"):
                rows[changelog, message.partition(), message.key()] = message.value()
        return {key: value for key, value in rows.items() if value is not None}

    def results(self):
        return [json.loads(message.value()) for message in self.rig.read("results")]


def _in(marker, records):
    return any(marker in repr((each.key, each.value, each.headers)).encode() for each in records)


def _decrypted_blob(storage, file):
    if file.parent.parent.name != "blobs":
        return b""
    folder = file.parent.name
    key = storage.ring.current.id if folder == "shared" else folder
    ref = BlobRef(f"{folder}/{file.name}", 0, "", key)
    try:
        return b"".join(storage.blobs._stream(ref))
    except BlobLost:
        return b""
