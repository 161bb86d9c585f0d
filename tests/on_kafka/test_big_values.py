"""Values too big for Kafka, through real workers, on a folder and on a real S3 server."""

import asyncio
import json

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from callmesh import CallFailed
from callmesh.protocol.blobs import REFERENCE
from callmesh.storage.storage import Storage
from on_kafka.documents import Document, body_of, in_order, mirror, process, shout
from on_kafka.private_rig import Private
from on_kafka.rig import Rig, until
from on_kafka.s3 import S3

SERVICES = "office", "first", "second"
BIGGER = ConfigEntry("max.message.bytes", "4000000", incremental_operation=AlterConfigOpType.SET)
BODY = body_of(7_000_000) + "é🙂"


def blobs_in(private):
    return sorted(found.path for found in Storage(private.settings).bucket.list("blobs"))


def blobs_showing_the_body(private):
    """In either case or direction. A short word would turn up in ciphertext by chance."""
    bucket, piece = Storage(private.settings).bucket, BODY[:32].encode()
    contents = (bucket.get(blob).lower() for blob in blobs_in(private))
    return sum(piece in each or piece[::-1] in each for each in contents)


@pytest.fixture(scope="module")
def office(brokers, tmp_path_factory):
    with Rig(brokers, tmp_path_factory.mktemp("office")) as rig:
        private = Private(rig, encrypted=False)
        private.start(*SERVICES, module="documents")
        yield private


@pytest.fixture
def s3(rig, monkeypatch):
    with S3(rig.folder / "s3") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        rig.env |= server.env
        yield server


async def test_a_value_that_is_passed_on_unchanged_is_stored_once(office):
    before, document = blobs_in(office), Document(name="unchanged", body=BODY)
    async with office.client() as client:
        assert await client.call(in_order, document, id="once") == document
    (new,) = set(blobs_in(office)) - set(before)
    assert json.loads((office.blobs / office.rig.namespace / new).read_bytes())["body"] == BODY

    (result,) = (each for each in office.results() if each["run_id"] == "once")
    printed = office.rig.cli("blobs", "get", "-", stdin=json.dumps(result)).stdout
    assert (
        json.loads(printed) == office.rig.json("runs", "result", "once")["output"] == dict(document)
    )


def test_a_record_that_is_bigger_than_our_own_topics_take_starts_a_run(office):
    rig, body = office.rig, body_of(2_000_000)
    topic = ConfigResource("topic", rig.topic("cases"), incremental_configs=[BIGGER])
    rig.admin.incremental_alter_configs([topic])[topic].result()
    until(
        lambda: rig.admin.describe_configs([topic])[topic].result()[BIGGER.name].value == "4000000"
    )
    rig.produce(
        "cases", *({"name": "from a topic", "body": each} for each in (body, "small")), key="k"
    )

    def results():
        return [each.value() for each in rig.read("results") if each.key() == b"from a topic"]

    until(lambda: len(results()) == 2)
    big, small = results()
    assert json.loads(rig.cli("blobs", "get", "-", stdin=big).stdout)["body"] == body.upper()[::-1]
    assert json.loads(small)["output"]["body"] == "LLAMS"


@pytest.mark.parametrize("harm", ["is missing", "has been altered"])
async def test_a_blob_that_is_missing_or_altered_fails_its_call_and_says_so(office, harm):
    before = blobs_in(office)
    office.rig.cli("agents", "pause", "shout")
    async with office.client() as client:
        await asyncio.to_thread(until, lambda: "shout" in client._directory.paused)
        handle = await client.start(in_order, Document(name=harm, body=BODY))
        (new,) = set(blobs_in(office)) - set(before)
        office.rig.wait_for_status(harm, "running")
        file = office.blobs / office.rig.namespace / new
        file.unlink() if "missing" in harm else file.write_bytes(
            file.read_bytes().replace(b"so", b"no")
        )
        office.rig.cli("agents", "resume", "shout")
        with pytest.raises(CallFailed, match=f"shout failed .blob.: blob .* {harm}") as failed:
            await handle.result()
    assert failed.value.kind == "blob"


@pytest.mark.parametrize("name", ["../../secret", "shared/../../../secret", "{secret}", ""])
async def test_a_reference_cannot_lead_out_of_the_store(office, name):
    secret = office.rig.folder / "secret"
    secret.write_text('{"name": "secret", "body": "secret"}')
    reference = {REFERENCE: name.format(secret=secret), "bytes": 100, "digest": ""}
    for service, capability in ("first", "shout"), ("office", "in_order"):
        request = {"type": "request", "capability": capability, "input": reference}
        office.rig.produce(f"{service}.requests", request | {"call_id": f"{capability} {name}"})

    def causes():
        letters = office.rig.json("dlq", "list")
        return [each["failure"]["message"] for each in letters if each["key"].endswith(f" {name}")]

    until(lambda: len(causes()) == 2)
    assert all("no valid reference" in cause for cause in causes())


async def test_a_sweep_takes_what_nothing_names_once_it_is_old_enough(office):
    storage, rig = Storage(office.settings), office.rig
    async with office.client() as client:
        output = await client.call(process, Document(name="swept", body=BODY), id="swept")
    storage.bucket.put(f"blobs/shared/{'0' * 32}", b'"its writer died before its commit"')
    unfinished = office.blobs / rig.namespace / "blobs" / "shared" / f"{'1' * 32}#1"
    unfinished.write_text("its writer died while it wrote")
    before = blobs_in(office)

    assert rig.json("blobs", "sweep")["blobs"] == 0
    due = until(
        lambda: (n := rig.json("blobs", "sweep", "--older-than=0", "--dry-run")["blobs"]) >= 3 and n
    )
    assert blobs_in(office) == before
    assert rig.json("blobs", "sweep", "--older-than=0")["blobs"] >= due
    assert f"blobs/shared/{'0' * 32}" not in blobs_in(office)
    assert not unfinished.exists()
    assert rig.json("runs", "result", "swept")["output"] == dict(output)

    storage.bucket.put(f"meshes/another/{rig.topic('results')}", b"")
    assert "another cluster" in rig.cli("blobs", "sweep", code=2).stderr


async def test_without_the_setting_the_error_names_it(office):
    async with office.rig.client() as client:
        with pytest.raises(CallFailed, match="unless CALLMESH_BLOBS is set"):
            await client.call(process, Document(name="big", body=BODY))
        with pytest.raises(CallFailed, match="set CALLMESH_BLOBS"):
            await client.call(shout, Document(name="grows", body="ﬃ" * 250_000 + "ΐ" * 70_000))


async def through_a_kill_and_an_outage(private, take_down, bring_back):
    rig, small = private.rig, Document(name="small", body="ab")
    workers = private.start(*SERVICES, module="documents")
    async with private.client() as client:
        handle = await client.start(process, Document(name="gated", body=BODY))
        await asyncio.to_thread(until, (rig.folder / "gated began").exists)
        for worker in workers[0], workers[2]:
            worker.kill()
        take_down()
        rig.open_gate("gated")
        restarted = [private.spawn(name, "documents") for name in ("office", "second")]
        for worker in restarted:
            rig.wait_for_log(worker, "waiting: the blob store")
        if (
            private.settings.keys is None
        ):  # with subjects, a worker needs the store as it does Kafka
            assert (await client.call(process, small)).body == "BA"
            assert (await client.call(mirror, small)).body == "ba"
        bring_back()
        assert (await handle.result()).body == BODY.upper()[::-1]
    assert rig.json("dlq", "list") == []


async def test_a_big_value_goes_through_a_kill_and_waits_for_a_folder_that_is_away(rig):
    private, away = Private(rig, encrypted=False), rig.folder / "away"

    def take_down():
        private.blobs.rename(away)
        private.blobs.touch()  # so that no worker can make it again

    await through_a_kill_and_an_outage(
        private, take_down, lambda: private.blobs.unlink() or away.rename(private.blobs)
    )
    assert blobs_showing_the_body(private) >= 3


@pytest.mark.full
async def test_the_same_encrypted_on_s3_and_then_erased(rig, s3):
    private = Private(rig, blobs=False)
    await through_a_kill_and_an_outage(private, lambda: s3.server.stop(), s3.start)
    assert len(blobs_in(private)) >= 3
    assert blobs_showing_the_body(private) == 0
    assert rig.json("blobs", "sweep", "--older-than=0")["blobs_kept"] >= 1
    assert rig.json("erase", "gated")["blobs"] >= 1
    assert blobs_in(private) == []
