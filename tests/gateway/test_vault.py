"""A gateway with a key ring and a blob store, against a real broker."""

import asyncio
import json
import logging
import os
import uuid
from contextlib import ExitStack, closing, contextmanager

import httpx
import httpx2
import pytest
from a2a import helpers, types
from a2a.client import ClientConfig, create_client
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from starlette.responses import Response

from callmesh.kafka.clients import Clients
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.inspector import Inspector
from callmesh.kafka.reader import from_beginning, read_all
from callmesh.local.processes import free_port
from callmesh.protocol.blobs import REFERENCE, blobs_named_in
from callmesh.settings import Settings
from callmesh.storage.ring import Ring
from callmesh_gateway import guard, sweeper
from callmesh_gateway.access import Access
from callmesh_gateway.gateway import INDEX_KEY_PURPOSE
from callmesh_gateway.outcomes import REASON_NOT_KEPT
from gateway.rig import AS_OPERATOR, READER, Gateway
from gateway.vault import decrypted, files_of
from on_kafka.rig import Rig, until

BIG = "é\n" + "x" * 1_200_000
AS_READER = {"Authorization": f"Bearer {READER}"}


class Vault:
    """A namespace that is first used in clear, with the marker `walrus`, and then encrypted."""

    def __init__(self, rig):
        self.rig, self.index, self.store = rig, rig.folder / "index", rig.folder / "blobs"
        flags = f"--index={self.index}", "--offer=*"
        worker = rig.spawn("worker", "gateway.vault:service")
        self.api = self.ringless = Gateway(rig, flags[0])
        until(lambda: len(self.api.get("/capabilities")) == 5, "the worker")
        self.leave_traces("walrus")
        self.files_in_clear = b"".join(files_of(self.index))
        self.too_big = [self.post_input("echo", "x" * size) for size in (950_000, 1_100_000)]
        worker.stop(grace=1)

        rig.cli("keys", "new", ring := str(rig.folder / "ring"))
        self.key = Ring(ring).derive(INDEX_KEY_PURPOSE)
        rig.env |= {"CALLMESH_KEYS": ring, "CALLMESH_BLOBS": self.store.as_uri()}
        self.start_worker()
        until(lambda: self.ringless.process.poll() is not None, "the old gateway to stop")
        self.api = Gateway(rig, *flags, "--log-level=debug")
        about = {"brokers": rig.brokers, "namespace": rig.namespace}
        self.settings = Settings(**about, keys=ring, blobs=self.store.as_uri())

    def start_worker(self):
        self.worker = self.rig.spawn("worker", "gateway.vault:service")
        self.rig.wait_for_log(self.worker, "serving partitions")

    def post_input(self, capability, value, **params):
        url = f"/capabilities/{capability}/runs"
        return self.api.http.post(url, json={"input": value}, params=params)

    def start(self, capability, value, **params):
        return self.post_input(capability, value, **params).raise_for_status().json()

    def case(self, customer, verb, text=""):
        return self.start("case", {"customer": customer, "verb": verb, "text": text})["run_id"]

    def question_of(self, run_id):
        found = until(lambda: self.api.get(f"/runs/{run_id}/related")["questions"])
        return self.api.get(f"/inbox/{found[0]['id']}")

    def leave_traces(self, marker):
        """In inputs, outputs, events, a question, errors, refusals and a letter."""
        api, verbs = self.api, ("say", "fail", "raise", "ask")
        runs = {verb: self.case(f"{marker}'s owner", verb, marker) for verb in verbs}
        assert api.result(runs["say"])["output"]["reply"] == marker
        for verb in "fail", "raise":
            assert marker in api.result(runs[verb])["error"]["message"]
        api.post(f"/runs/{runs['raise']}/retry")
        answer = f"/inbox/{self.question_of(runs['ask'])['id']}/answer"
        api.post(answer, {"value": "7", "comment": marker}, status=422)
        until(lambda: marker in json.dumps(api.get("/dead-letters")), "the letter")
        until(lambda: len(api.get("/runs", words=marker)["runs"]) == len(runs), "the words")
        return runs

    def erase(self, customer, run_id):
        self.rig.cli("erase", customer, "--by=dpo", "--reason=asked by letter")
        until(lambda: self.api.get(f"/runs/{run_id}")["erased"], "the erasure")

    def readable(self, *topics):
        """All that the ring and the store can still get from those topics."""
        cluster = Cluster(Clients(self.settings))  # a new one, which remembers no key
        records = read_all(cluster, from_beginning(cluster, *map(self.rig.topic, topics)))
        return b"".join((r.value or b"") + repr(r.headers).encode() for r in records)

    def blob(self, name):
        return self.store / self.rig.namespace / "blobs" / name

    def download(self, big, **options):
        return self.api.http.get(f"/{big['download']}", **options)

    @contextmanager
    def store_down(self):
        away = self.store.rename(self.store.with_name("away"))
        try:
            yield
        finally:
            away.rename(self.store)


@pytest.fixture(scope="module")
def vault(brokers, tmp_path_factory):
    with Rig(brokers, tmp_path_factory.mktemp("vault")) as rig:
        yield Vault(rig)


# Encryption and erasure.


def test_an_index_from_before_encryption_is_rebuilt_encrypted(vault):
    assert b"walrus" in vault.files_in_clear
    until(lambda: len(vault.api.get("/runs", words="walrus")["runs"]) == 4)
    assert b"walrus" not in b"".join(files_of(vault.index))


def test_a_gateway_without_the_right_ring_stops_and_says_why(vault):
    assert vault.ringless.process.poll() == 2
    assert "is encrypted: set CALLMESH_KEYS" in vault.ringless.process.log_tail()

    vault.rig.cli("keys", "new", other := str(vault.rig.folder / "other"))
    flags = f"--port={free_port()}", f"--index={vault.index}"
    process = vault.rig.spawn("gateway", *flags, env={"CALLMESH_KEYS": other})
    until(lambda: process.poll() is not None)
    assert "is encrypted with another ring" in process.log_tail()
    assert b"walrus" in decrypted(vault.index, vault.key)


def test_nothing_of_a_subjects_is_in_clear_or_outlasts_its_erasure(vault):
    api, runs = vault.api, vault.leave_traces("zebra")
    other = vault.case("someone else", "say", "otter")
    api.post(f"/runs/{runs['ask']}/signals", {"name": "unused", "value": "zebra"})
    api.http.post("/../mcp", json={"jsonrpc": "2.0", "method": "zebra", "params": 1})
    api.http.post("/../a2a", json={"jsonrpc": "zebra", "id": 1, "method": ["zebra"]})

    def retry():
        return api.get("/audit", subject=runs["raise"], action="retry")[0]

    until(lambda: vault.readable("audit").count(REASON_NOT_KEPT.encode()) == 2, "both refusals")
    assert (retry()["state"], "zebra" in retry()["reason"]) == ("refused", True)
    assert b"zebra" in decrypted(vault.index, vault.key)
    assert b"zebra" not in b"".join(files_of(vault.index))

    letters = api.get("/dead-letters", capability="speak")
    rewrites = api.process.log_tail(1000).count("rewrote the index")
    vault.erase("zebra's owner", runs["say"])
    vault.rig.wait_for_log(api.process, "rewrote the index", rewrites + 1)

    until(lambda: api.get(f"/runs/{runs['ask']}")["status"] == "cancelled")
    for run_id in runs.values():
        run = api.get(f"/runs/{run_id}")
        assert (run["status"], run["erased"], run["input"]) == ("cancelled", True, None)
        assert "erased" in api.post(f"/runs/{run_id}/retry", status=409)["detail"]
    assert b"zebra" not in vault.readable("audit", "events", "dlq", "vault.control")
    assert b"zebra" not in decrypted(vault.index, vault.key)
    assert api.get("/dead-letters", capability="speak") == letters[1:]
    assert "not kept" in retry()["reason"]
    assert [run["run_id"] for run in api.get("/runs", words="otter")["runs"]] == [other]
    erasure = api.get("/audit", action="erase")[0]
    assert (erasure["by"], erasure["detail"]) == ("dpo", "asked by letter")
    assert "data_keys" not in erasure
    log = api.process.log_tail(10_000)
    assert ("said something" in log, "zebra" in log) == (True, False)


def test_what_is_sent_to_a_run_that_no_worker_has_read_is_erased_with_it(vault):
    vault.worker.stop(grace=1)
    try:
        run_id = vault.case("early", "receive")
        for value in "heron", BIG:
            vault.api.post(f"/runs/{run_id}/signals", {"name": "go", "value": value})
        signals = vault.readable("vault.control")
    finally:
        vault.start_worker()
    assert vault.api.result(run_id)["output"] == {"reply": "heron"}
    blob = vault.blob(blobs_named_in(signals)[-1])
    assert (b"heron" in signals, blob.exists()) == (True, True)
    vault.erase("early", run_id)
    assert b"heron" not in vault.readable("vault.control", "vault.state")
    assert not blob.exists()


async def test_an_a2a_task_goes_with_its_runs_erasure(vault):
    given = helpers.new_data_part({"customer": "agent", "verb": "say", "text": "ibis"})
    run_id, task_id, _ = await through_a2a(vault, "case", given)

    def task():
        ask = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": task_id}}
        return vault.api.http.post("/../a2a", json=ask, headers={"A2A-Version": "1.0"}).text

    assert "ibis" in task()
    vault.erase("agent", run_id)
    assert "not found" in until(lambda: "ibis" not in (now := task()) and now)


# Big values.


def test_without_a_store_the_error_names_the_setting(vault):
    assert [each.status_code for each in vault.too_big] == [422, 413]
    assert all("CALLMESH_BLOBS" in each.json()["detail"] for each in vault.too_big)


def test_only_the_routes_that_take_values_take_big_bodies(vault):
    too_big = vault.post_input("echo", "x" * 16_000_000)
    assert (too_big.status_code, "16,000,000" in too_big.text) == (413, True)
    assert vault.api.http.post("/inbox/any/answer", json={"value": BIG}).status_code == 413


def test_a_big_input_and_output_can_be_downloaded_without_their_secrets(vault):
    document, hidden = {"text": BIG, "pin": "4711"}, {"text": BIG, "pin": "[secret]"}
    run_id = vault.start("sign", document)["run_id"]
    question, big_input = vault.question_of(run_id), vault.api.get(f"/runs/{run_id}")["big_input"]
    assert big_input["bytes"] == question["big_context"]["bytes"] > 1_200_000
    for big in big_input, question["big_context"]:
        assert vault.download(big, headers=AS_READER).json() == hidden

    vault.api.post(f"/inbox/{question['id']}/answer", {"value": True})
    run = vault.api.get(f"/runs/{run_id}", wait=60)
    assert (run["text"], REFERENCE in run["result"]["output"]) == (None, True)
    assert vault.download(run["big_output"], headers=AS_READER).json() == hidden
    revealing = {"download": f"{run['big_output']['download']}&reveal=true"}
    assert vault.download(revealing).json() == document
    assert vault.download(revealing, headers=AS_READER).status_code == 403
    assert vault.download(revealing, headers={"Authorization": ""}).status_code == 401


def test_a_big_signal_reaches_its_run(vault):
    run_id = vault.case("big", "receive")
    vault.api.post(f"/runs/{run_id}/signals", {"name": "go", "value": BIG})
    big = vault.api.get(f"/runs/{run_id}", wait=60)["big_output"]
    assert vault.download(big).json() == {"reply": BIG}


async def through_mcp(vault, name, value):
    async with (
        httpx2.AsyncClient(headers=AS_OPERATOR, timeout=60) as http,
        Client(streamable_http_client(f"{vault.api.url}/mcp", http_client=http)) as client,
    ):
        return await client.call_tool(name, {"input": value})


async def through_a2a(vault, skill, part):
    """The ids of the run and its task, and the output's part."""
    run_id = uuid.uuid4().hex
    about = {"message_id": run_id, "role": types.Role.ROLE_USER, "metadata": {"skillId": skill}}
    request = types.SendMessageRequest(message=types.Message(parts=[part], **about))
    async with httpx.AsyncClient(headers=AS_OPERATOR, timeout=60) as http:
        client = await create_client(vault.api.url, ClientConfig(httpx_client=http))
        updates = [each.artifact_update async for each in client.send_message(request)]
    (update,) = (each for each in updates if each.task_id)
    return run_id, update.task_id, update.artifact.parts[0]


def through_agui(vault, name, value):
    """The last event."""
    body = {"threadId": "t", "runId": uuid.uuid4().hex, "messages": [], "tools": [], "context": []}
    body |= {"state": {}, "forwardedProps": {"input": value}}
    stream = vault.api.http.post(f"/capabilities/{name}/agui", json=body).raise_for_status().text
    return json.loads(stream.rpartition("data: ")[2])


async def test_each_protocol_takes_and_gives_the_value_itself(vault):
    assert (await through_mcp(vault, "echo", BIG)).content[0].text == BIG
    assert (await through_a2a(vault, "echo", helpers.new_text_part(BIG)))[2].text == BIG
    assert through_agui(vault, "echo", BIG)["result"] == BIG


def test_an_output_too_big_for_a_message_names_the_download(vault):
    last = through_agui(vault, "repeat", 16_000_001)
    assert (last["type"], "values/output/download" in last["message"]) == ("RUN_ERROR", True)


async def test_json_that_looks_like_a_reference_stays_data(vault):
    real = vault.start("echo", BIG, wait=60)["result"]["output"]
    assert vault.download(vault.start("echo", real, wait=60)["big_output"]).json() == real
    assert (await through_mcp(vault, "echo", real)).structured_content == real
    assert through_agui(vault, "echo", real)["result"] == real

    run_id = vault.case("mimic", "mimic")
    vault.api.post(f"/runs/{run_id}/signals", {"name": "go", "value": real})
    question = vault.question_of(run_id)
    assert (question["context"], question["big_context"]) == (real, None)
    assert vault.api.http.get(f"/inbox/{question['id']}/context/download").status_code == 404

    vault.rig.produce("vault.requests", b"no message")
    (letter,) = until(lambda: vault.api.get("/dead-letters", state="rejected"))
    forged = json.dumps({"type": "request", "capability": "echo", "call_id": "x", "input": real})
    choice = {"ids": [letter["id"]], "corrected": forged.replace(":blob", r"\u003ablob")}
    refusal = vault.api.post("/dead-letters/redrive", choice, status=409)
    assert "cannot name a blob" in refusal["detail"]


def test_a_store_that_is_down_gives_503_and_a_lost_blob_410(vault):
    api, run = vault.api, vault.start("echo", BIG, wait=60)
    waiting = vault.case("patient", "receive")
    until(lambda: api.get(f"/runs/{waiting}")["status"] == "waiting")
    latest = api.get("/audit", limit=1)[0]["position"]
    with vault.store_down():
        for response in (
            vault.download(run["big_output"]),
            vault.post_input("echo", BIG),
            vault.post_input("case", {"customer": "new", "verb": "say", "text": ""}),
            api.http.post(f"/runs/{waiting}/signals", json={"name": "go", "value": BIG}),
        ):
            assert (response.status_code, "is down" in response.text) == (503, True)
    assert api.get("/audit", limit=1)[0]["position"] == latest

    vault.blob(run["result"]["output"][REFERENCE]).unlink()
    lost = vault.download(run["big_output"])
    assert (lost.status_code, "is missing" in lost.text) == (410, True)


async def test_big_bodies_are_refused_while_others_fill_the_allowance(monkeypatch):
    monkeypatch.setattr(guard, "_MAX_BIG_BODY_BYTES_AT_ONCE", guard.MAX_BODY_BYTES)
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def app(scope, receive, send):
        has_begun.set()
        if scope["json"] == BIG:
            await may_end.wait()
        await Response()(scope, receive, send)

    guarded = guard.Guard(app, Access.load("127.0.0.1", None, (), ()), has_store=True)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(guarded)) as http:

        async def status_of(body):
            return (await http.post("http://localhost/mcp", json=body)).status_code

        first = asyncio.create_task(status_of(BIG))
        await has_begun.wait()
        assert (await status_of(BIG), await status_of("small")) == (429, 200)
        may_end.set()
        assert (await first, await status_of(BIG)) == (200, 200)


def test_the_sweeper_warns_of_a_failure_and_deletes_at_its_next_turn(vault, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "callmesh.gateway")
    monkeypatch.setattr(sweeper, "_FIRST_SECONDS", (0, 0))
    monkeypatch.setattr(sweeper, "_EVERY_SECONDS", 0.2)
    orphan = vault.blob(f"shared/{0:032}")
    orphan.parent.mkdir(parents=True, exist_ok=True)
    orphan.write_text("12345")
    os.utime(orphan, (0, 0))
    with ExitStack() as stack:
        with vault.store_down():
            mesh = Inspector(Cluster(Clients(vault.settings)))
            stack.enter_context(closing(sweeper.Sweeper(mesh)))
            until(lambda: "was not swept" in caplog.text)
        until(lambda: "deleted 1 blobs (5 bytes)" in caplog.text)
    assert not orphan.exists()
