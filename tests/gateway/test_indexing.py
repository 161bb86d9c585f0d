"""A gateway on a real broker, whose backfill waits until the test lets it go on."""

import asyncio
import json
import threading
import time
from contextlib import aclosing, asynccontextmanager

import httpx
import pytest
from confluent_kafka.admin import NewPartitions

from callmesh import Event
from callmesh.kafka.clients import Clients
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.operations import send_atomically
from callmesh.kafka.provision import ensure, shared_plans
from callmesh.protocol.audit import Audit
from callmesh.protocol.records import Place, Record
from callmesh.settings import Settings
from callmesh_gateway import backfill, feed, older_records
from callmesh_gateway.access import Access
from callmesh_gateway.app import create_app
from callmesh_gateway.gateway import Gateway
from callmesh_gateway.waiting import until
from gateway.logs import question_row, run_row
from on_kafka.rig import PATIENCE


class Mesh:
    def __init__(self, rig):
        self.rig = rig
        self.settings = Settings(brokers=rig.brokers, namespace=rig.namespace, partitions=1)
        self.cluster = Cluster(Clients(self.settings))
        self.may_fill = threading.Event()
        ensure(self.cluster, shared_plans(self.settings))
        for lane in "state", "requests":
            rig.create(f"desk.{lane}", 1)
        offer = {"capability": "c", "service": "desk", "kind": "agent", "partitions": 1, "at": 1}
        rig.produce("registry", offer | {"type": "capability"}, key="capability/c/desk")

    def commit(self, *records):
        send_atomically(self.cluster.clients, [records])

    def row(self, lane, key, value, partition=0):
        return Record(self.rig.topic(f"desk.{lane}"), partition, key.encode(), value)

    def event(self, run_id, kind, at, **details):
        about = {"root": run_id, "call_id": run_id, "capability": "c", "service": "desk"}
        return Event(kind=kind, at=at, **about, **details).record(self.settings.topics, 1)

    def audit(self, run_id, at):
        audit = Audit(at=at, by="someone", action="start", capability="c", subject=run_id)
        return Record(self.settings.topics.audit, 0, None, audit.encode())

    @asynccontextmanager
    async def gateway(self):
        async with Gateway.open(self.settings, self.rig.folder / "index") as gateway:
            app = create_app(gateway, Access.load("127.0.0.1", None, (), ()))
            transport = httpx.ASGITransport(app)
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
                await wait_until(lambda: gateway.feed.is_current)
                await wait_until(gateway.registry.directory.serving)
                yield gateway, http


@pytest.fixture
def mesh(rig, monkeypatch):
    mesh, step = Mesh(rig), backfill.Backfill.step
    monkeypatch.setattr(backfill.Backfill, "step", lambda b: mesh.may_fill.is_set() and step(b))
    monkeypatch.setattr(older_records, "_RECENT_RECORDS", 0)
    monkeypatch.setattr(feed, "_CHECK_SECONDS", 0.05)
    return mesh


async def wait_until(condition):
    assert await until(condition, PATIENCE)


async def events_of(gateway, run):
    async with aclosing(gateway.events(run)) as batches:
        return [json.loads(frame.body) async for batch in batches for frame in batch]


def column(gateway, query):
    return sorted(value for (value,) in gateway.database.db.execute(query))


async def test_new_runs_are_served_and_old_ones_wait_until_they_are_indexed(mesh):
    mesh.rig.create("desk.history", 1)
    then = time.time() - 1000
    mesh.commit(
        mesh.row("history", "run/c/old", run_row("old", "completed", at=then)),
        mesh.row("history", "question/q", question_row("q", "expired")),
        *(mesh.audit("old", then) for _ in range(40)),
        mesh.event("old", "called", then),
        mesh.event("old", "ended", then),
        mesh.event("long", "called", then),
        mesh.event("long", "token", then, execution="lost"),
        *(mesh.row("history", f"run/c/{n}", run_row(str(n), "failed")) for n in range(40)),
        *(mesh.event(str(n), "called", then) for n in range(40)),
        mesh.row("state", "run/c/long", run_row("long", at=then)),
    )
    async with mesh.gateway() as (gateway, http):
        assert (await http.get("/readyz")).status_code == 200
        for path in "/api/counts", "/api/runs":
            assert (await http.get(path)).json()["indexing"]["done"] == 0
        for path in "/api/runs/old", "/api/runs/never", "/api/inbox/q":
            refusal = await http.get(path)
            assert (refusal.status_code, "still being indexed" in refusal.text) == (503, True)

        for key in "new", "old":
            options = {"json": {}, "headers": {"Idempotency-Key": key}}
            assert (await http.post("/api/capabilities/c/runs", **options)).status_code == 202
        signal = {"json": {"name": "go"}, "headers": {"Idempotency-Key": "perhaps used"}}
        refusal = await http.post("/api/runs/long/signals", **signal)
        assert (refusal.status_code, "earlier use of that key" in refusal.text) == (503, True)
        now = time.time()
        mesh.commit(
            mesh.row("history", "run/c/new", run_row("new", "completed", at=now)),
            mesh.event("new", "called", now),
            mesh.event("new", "ended", now),
            mesh.event("long", "token", now, execution="next"),
            mesh.event("long", "ended", now),
        )
        assert (await http.get("/api/runs/new?wait=60")).json()["status"] == "completed"
        runs = (gateway.run(run_id) for run_id in ("long", "old", "new"))
        long, repeated, new = (asyncio.create_task(events_of(gateway, run)) for run in runs)
        assert [event["kind"] for event in await new] == ["called", "ended"]
        assert (long.done(), repeated.done()) == (False, False)

        mesh.may_fill.set()
        assert [event.get("supersedes") for event in await long] == [None, None, ["lost"], None]
        assert [event["kind"] for event in await repeated] == ["called", "ended"]
        await wait_until(lambda: gateway.progress() is None)
        assert (await http.get("/api/counts")).json()["indexing"] is None
        paths = "/api/runs/old", "/api/runs/never", "/api/inbox/q", "/api/inbox/never"
        assert [(await http.get(path)).status_code for path in paths] == [200, 404, 200, 404]


async def test_a_kept_index_goes_on_filling_from_the_floor_and_follows_rows_that_move(
    mesh, monkeypatch
):
    state = Place(mesh.rig.topic("desk.state"), 0)
    monkeypatch.setattr(older_records, "state_starts", lambda *_: {state: 1})
    mesh.commit(
        mesh.row("state", "run/c/below", run_row("below")),
        mesh.row("state", "run/c/ends", run_row("ends")),
        mesh.row("state", "run/c/expires", run_row("expires", "completed")),
        mesh.row("state", "question/moves", question_row("moves")),
        *(mesh.row("state", f"deferred/{n}", b"{}") for n in range(40)),
    )
    async with mesh.gateway() as (gateway, _):
        assert gateway.progress()
    mesh.may_fill.set()
    async with mesh.gateway() as (gateway, _):
        await wait_until(lambda: gateway.progress() is None)
        assert column(gateway, "SELECT id FROM runs") == ["ends", "expires"]

        mesh.rig.admin.create_partitions([NewPartitions(state.topic, 2)])[state.topic].result()
        mesh.rig.create("desk.history", 2)
        mesh.commit(
            *(mesh.row("state", key, None) for key in ("run/c/ends", "run/c/expires")),
            mesh.row("history", "run/c/ends", run_row("ends", "completed"), 1),
            mesh.row("state", "question/moves", None),
            mesh.row("state", "question/moves", question_row("moves"), 1),
        )
        places = "SELECT lane || part FROM rows"
        await wait_until(lambda: column(gateway, places) == ["history1", "state1"])
        assert column(gateway, "SELECT id || ' ' || status FROM runs") == ["ends completed"]
        assert column(gateway, "SELECT id FROM questions") == ["moves"]
