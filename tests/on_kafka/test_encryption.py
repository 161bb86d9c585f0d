"""With a key ring, no user's text is in clear anywhere, and an erasure leaves none at all."""

import hashlib
import json

import pytest

from callmesh.errors import SetupError
from callmesh.local.processes import stop_all
from callmesh.protocol.records import SEALED
from callmesh.storage.cipher import sealing_data_key
from callmesh.storage.storage import Storage
from on_kafka.private_rig import OPEN_SCENES, Private
from on_kafka.rig import until

MARKER, OTHERS = "marker-5e1f", "another-0c2d"
SERVICES = "front", "back"
LANES = "requests", "replies", "control", "state", "history"
WITH_VALUES = {f"front.{lane}" for lane in LANES} | {"events", "replies", "dlq", "blobs", "state"}
WITH_VALUES |= {"back.requests", "back.control", "back.state", "back.history"}


def refuse_some_records(rig):
    rig.produce(
        "cases", {"id": MARKER}, f"\xff{MARKER}".encode(), key=MARKER, headers={"a": MARKER}
    )
    until(lambda: rig.cli("dlq", "list").stdout.count("not valid") >= 2)


def park_a_run(private, front):
    front.stop()
    (front,) = private.start("front", TEST_SUFFIX=MARKER)
    private.rig.cli("runs", "signal", "ada-waiting", "other", "1")
    private.wait_for("ada-waiting", "parked")
    return front


@pytest.mark.parametrize("encrypted", [True, False], ids=["on", "off"])
async def test_where_a_marker_in_every_kind_of_text_is_found(rig, encrypted):
    private = Private(rig, encrypted=encrypted)
    front, back = private.start(*SERVICES)
    await private.play_every_scene("ada", MARKER)
    refuse_some_records(rig)
    front = park_a_run(private, front)
    letter = rig.json("dlq", "list")[-1]["id"]
    rig.cli("dlq", "discard", letter, "--reason", MARKER, "--yes")
    for command in (
        ("runs", "show", "ada-every_failure"),
        ("dlq", "list"),
        ("topics", "tail", "dlq"),
    ):
        assert MARKER in rig.cli(*command, "-o", "json").stdout
    stop_all([front, back], 30)

    found = private.places_with(MARKER)
    assert found == (set() if encrypted else WITH_VALUES | {"log", "dlq.handled"})


async def test_after_an_erasure_the_ring_the_store_and_the_topics_give_nothing_back(rig):
    private = Private(rig)
    front, back = private.start(*SERVICES)
    staying = await private.play_every_scene("ada", MARKER)
    other = {"id": "bob-1", "who": "bob", "scene": "waiting", "text": OTHERS}
    rig.produce("cases", other)
    private.wait_for("bob-1", "waiting")
    copy = private.records()

    dry = rig.json("erase", "ada", "--dry-run")
    assert sorted(run["run_id"] for run in dry["open_runs"]) == sorted(staying)
    assert (dry["erased"], dry["blobs"] > 0) == (False, True)
    stop_all([front, back], 30)
    assert private.places_decrypting_to(MARKER, copy) == WITH_VALUES

    (front,) = private.start("front")  # and the other service hears of it only later
    rig.cli("erase", "ada", "--by", "officer", "--reason", "asked")
    for scene in OPEN_SCENES:
        assert "erased" in private.wait_for(f"ada-{scene}", "cancelled")["detail"]
    (back,) = private.start("back")
    ended = len(private.results())
    rig.produce(
        "cases", {"id": "ada-every_path", "who": "ada", "scene": "every_path", "text": MARKER}
    )
    rig.cli("runs", "signal", "bob-1", "go", '"done"')
    private.wait_for("bob-1", "completed")
    again = {"id": "ada-again", "who": "ada", "scene": "every_pattern", "text": OTHERS}
    rig.produce("cases", again)
    private.wait_for("ada-again", "completed")
    assert len(private.results()) == ended + 2
    until(lambda: not private.places_decrypting_to(MARKER, private.records(), with_disk=False))
    assert rig.json("inbox", "list") == []
    assert MARKER not in rig.cli("dlq", "list", "-o", "json").stdout
    assert "erased" in rig.cli("runs", "retry", "ada-every_failure", code=2).stderr
    stop_all([front, back], 30)

    assert private.places_decrypting_to(MARKER, copy) == set()
    assert private.places_decrypting_to(MARKER, private.records()) == set()
    assert "front.state" in private.places_decrypting_to(OTHERS, private.records())
    (audit,) = (record["value"] for record in rig.json("topics", "tail", "audit"))
    assert (audit["action"], audit["by"], audit["detail"]) == ("erase", "officer", "asked")
    assert audit["subject"] == Storage(private.settings).ring.digest("subject", "ada")
    assert not [p for p in private.blobs.rglob("subjects/*/*") if p.name in audit["data_keys"]]


def test_a_worker_with_no_disk_restores_past_runs_that_were_erased_while_it_was_down(rig):
    private = Private(rig)
    workers = private.start(*SERVICES)
    cases = [
        {"id": "shared", "who": who, "scene": scene, "text": MARKER}
        for who, scene in (("ada", "hanging"), ("ada", "asking"), ("bob", "every_path"))
    ]
    rig.produce("cases", *cases, key="one partition")
    until(lambda: len(private.runs("shared")) == 3 and rig.read("back.state")[3:])
    for worker in workers:
        worker.kill()
    assert len(rig.json("erase", "ada")["open_runs"]) == 2

    private.start(*SERVICES, CALLMESH_STATE_DIR=str(rig.folder / "new disk"))
    private.wait_for("shared", "completed")
    rig.produce("cases", *cases, cases[2] | {"text": "last"}, key="one partition")
    until(lambda: len(private.results()) >= 4)
    statuses = [result["status"] for result in private.results()]
    assert statuses == ["cancelled", "cancelled", "completed", "completed"]
    assert rig.json("dlq", "list") == []
    (audit,) = rig.json("topics", "tail", "audit")

    def keys_of_rows():
        rows = (row for service in SERVICES for row in private.latest_rows(service).values())
        return set(map(sealing_data_key, rows))

    until(
        lambda: keys_of_rows().isdisjoint(audit["value"]["data_keys"]), "their rows to be deleted"
    )


async def test_encryption_is_turned_on_and_rotated_with_runs_open(rig):
    private = Private(rig, encrypted=False, blobs=False)
    tickets = [{"id": f"t{n}", "steps": ["receive go", MARKER]} for n in range(3)]
    (supervisor, agents), ids = private.start("supervisor", "agents", module="services"), []

    def restart():
        stop_all([supervisor, agents], 30)
        return private.start("supervisor", "agents", module="services")

    def submit(count):
        """Each earlier ticket again, and then a new one behind them."""
        rig.produce("tickets", *tickets[:count], key="one partition")
        rig.wait_for_status(f"t{count - 1}", "waiting")
        ids.extend(run["run_id"] for run in rig.json("runs", "list", "--key", f"t{count - 1}"))

    def is_all_under_current_key():
        (key,) = (k["id"] for k in rig.json("keys", "list", str(private.ring)) if k["encrypts"])
        rows = private.latest_rows("supervisor").values()
        return all(row.startswith(SEALED) and key.encode() in row for row in rows)

    submit(1)
    private.turn_encryption_on()
    with pytest.raises(SetupError, match="have no key ring"):
        async with private.client() as client:
            await client.start("act", MARKER)
    supervisor, agents = restart()
    submit(2)
    until(is_all_under_current_key)
    rig.cli("keys", "new", str(private.ring))
    async with private.client() as client:  # a worker that meets the new key reads the file again
        assert await client.call("act", "new key") == "NEW KEY"
    supervisor, agents = restart()
    submit(3)
    until(is_all_under_current_key)

    for ticket in tickets:
        rig.cli("runs", "signal", ticket["id"], "go", '"gone"')
    results = rig.results(3)
    assert [results[each["id"]]["run_id"] for each in tickets] == ids
    assert len(rig.effects(MARKER)) == len(rig.json("runs", "list", "--capability", "handle")) == 3
    visible = b" ".join(r.key or b"" for records in private.records().values() for r in records)
    assert plain_id(tickets[0]).encode() in visible
    assert not any(plain_id(ticket).encode() in visible for ticket in tickets[1:])


def plain_id(ticket):
    text = json.dumps(ticket, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(f"6:handle{len(text)}:{text}".encode()).hexdigest()[:24]


async def test_whoever_lacks_the_ring_or_a_key_of_it_stops_and_says_so(rig):
    private = Private(rig, blobs=False)
    old, other = rig.folder / "old.json", rig.folder / "other.json"
    old.write_bytes(private.ring.read_bytes())
    for ring in private.ring, other:
        rig.cli("keys", "new", str(ring))
    (agents,) = private.start("agents", module="services")
    agents.stop()
    async with private.client() as client:
        handle = await client.start("act", MARKER)
        reasons = {"": "is encrypted: set CALLMESH_KEYS", other: "another ring", old: "lacks"}
        workers = {r: private.spawn("agents", "services", CALLMESH_KEYS=str(r)) for r in reasons}
        for ring, reason in reasons.items():
            assert workers[ring].wait(120) == 2
            assert reason in workers[ring].log_tail(1)
        without = {"CALLMESH_KEYS": ""}
        assert "set CALLMESH_KEYS" in rig.cli("runs", "list", env=without, code=2).stderr
        with pytest.raises(SetupError, match="set CALLMESH_KEYS"):
            await rig.client().__aenter__()
        assert "encrypted bytes" in rig.cli("topics", "tail", env=without).stdout
        assert "set CALLMESH_BLOBS" in rig.cli("erase", "ada", code=2).stderr

        private.start("agents", module="services")
        assert await handle.result() == MARKER.upper()
    assert rig.read("dlq") == []
