"""Ways in which other systems have lost or doubled work. More are in `kit/`, and `test_crashes`."""

import json
import random

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import (
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
)

from callmesh import CallFailed, Service
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.connection import Connection
from callmesh.settings import Settings
from callmesh.storage.storage import Storage
from on_kafka.rig import until
from on_kafka.services import act, agents


def letter_of(record):
    return json.loads(dict(record.headers())["callmesh_deadLetter"])


def grow(rig, name, partitions):
    topic = rig.topic(name)
    rig.admin.create_partitions([NewPartitions(topic, partitions)])[topic].result()
    until(lambda: rig.partitions(name) == partitions)


def test_a_worker_knows_of_a_service_that_registered_while_it_was_starting(rig):
    settings = Settings(brokers=rig.brokers, namespace=rig.namespace, partitions=1)
    starting, other = (
        Connection(each, settings, Storage(settings), None) for each in (Service("late"), agents)
    )
    other.register()
    starting.register()
    assert starting.directory.is_served(act.name)
    for connection in starting, other:
        connection.registry.close()
        connection.flush()


def test_a_new_service_has_its_history_though_a_broker_has_not_heard_of_it(rig, monkeypatch):
    describe = Cluster.describe

    def lagging(cluster, names):
        return describe(cluster, [name for name in names if not name.endswith(".history")])

    monkeypatch.setattr(Cluster, "describe", lagging)
    settings = Settings(brokers=rig.brokers, namespace=rig.namespace, partitions=1)
    connection = Connection(agents, settings, Storage(settings), None)
    connection.registry.close()
    connection.flush()
    assert connection.has_history


def test_the_first_ticket_of_new_groups_needs_no_retry(rig):
    rig.cli("topics", "provision", "on_kafka.services:supervisor")
    rig.submit("T-1", "instant")
    rig.start("supervisor", "agents")
    assert rig.results(1)["T-1"]["output"] == ["INSTANT"]
    assert len(rig.read("agents.requests")) == 1


def test_bad_records_keep_their_bytes_and_odd_ones_are_handled(rig):
    rig.create("tickets", 6, max_message_bytes="9000000")
    rig.start("supervisor", "agents")
    headers = [("origin", b"\xff"), ("origin", None), ("kafka_replyTopic", b"nowhere")]
    bad = [b'{"id": "B", "steps": 5}', b'{"id": "C", "ste', None, b"\x00" * 2_000_000]
    good = [{"id": "A", "steps": ["a"], "unknown": {}}, {"id": "🙂/\u202e", "steps": ["é"]}]
    too_big_to_keep = b"\x01" * 5_000_000
    records = good[0], *bad, too_big_to_keep, good[1]
    rig.produce("tickets", *records, partition=5, key=b"\xfe", headers=headers)

    assert {name: r["output"] for name, r in rig.results(2).items()} == {
        "A": ["A"],
        "🙂/\u202e": ["É"],
    }
    *letters, cut = rig.read("dlq")
    assert [(r.key(), r.value(), r.headers()[:-1]) for r in letters] == [
        (b"\xfe", value, headers) for value in bad
    ]
    assert "steps: Input should be a valid array" in letter_of(letters[0])["failure"]["message"]
    assert [(letter_of(r)["partition"], letter_of(r)["offset"]) for r in letters] == [
        (5, offset) for offset in (1, 2, 3, 4)
    ]
    assert letter_of(cut)["truncated"]
    assert too_big_to_keep.startswith(cut.value())


def test_a_dead_letter_is_there_once_its_input_offset_is_committed(rig):
    rig.create("tickets", 6)
    rig.start("supervisor")
    rig.produce("tickets", b"not json", partition=5)
    group = ConsumerGroupTopicPartitions(
        rig.topic("supervisor"), [TopicPartition(rig.topic("tickets"), 5)]
    )

    def committed():
        (answer,) = rig.admin.list_consumer_group_offsets([group], require_stable=False).values()
        return answer.result().topic_partitions[0].offset == 1

    until(committed)
    assert (len(rig.json("dlq", "list")), rig.partitions("dlq")) == (1, 1)


def test_a_near_limit_record_that_fails_again_and_again_does_not_grow(rig):
    rig.start("supervisor")
    value = json.dumps({"id": "T-1", "steps": [0] * 1000, "note": "x" * 897_000}).encode()
    rig.produce("tickets", value, key=b"k", headers=[("mine", b"1")])
    for count in range(1, 21):
        rig.cli("dlq", "redrive", letter_of(rig.wait_for("dlq", count)[-1])["id"])
    letters = rig.wait_for("dlq", 21)
    assert {(r.key(), r.value(), len(r.headers())) for r in letters} == {(b"k", value, 2)}
    assert max(len(r.headers()[1][1]) for r in letters) < 3000


def test_a_near_limit_call_with_a_long_error_is_held_and_redriven_again_and_again(rig):
    rig.start("supervisor", "agents")
    rig.submit("T-1", "hold api " + "x" * 890_000)
    for count in range(1, 8):
        last = letter_of(rig.wait_for("dlq", count)[-1])
        rig.open_gate("api") if count == 7 else None
        rig.cli("dlq", "redrive", last["id"])
    assert rig.results(1)["T-1"]["status"] == "completed"
    assert [len(failure["message"].encode()) for failure in last["call"]["failures"]] == [2000] * 5


def test_an_oversize_output_fails_once_and_the_others_proceed(rig):
    rig.start("supervisor", "agents")
    for number in range(5):
        rig.submit(f"T-{number}", "huge" if number == 2 else "nap")
    results = rig.results(5)
    assert "2,000,002 bytes; the limit is 900,000" in results.pop("T-2")["error"]["message"]
    assert {result["status"] for result in results.values()} == {"completed"}
    assert (len(rig.effects("huge")), len(rig.read("dlq"))) == (1, 1)


async def test_an_oversize_submission_fails_at_once(rig):
    async with rig.client() as client:
        with pytest.raises(CallFailed, match="2,000,002 bytes; the limit is 900,000"):
            await client.call("act", "x" * 2_000_000)


def test_the_input_can_grow_and_a_services_own_topics_need_a_resize(rig):
    rig.create("tickets", 3)
    supervisor, _ = rig.start("supervisor", "agents")
    for number in range(3):
        rig.submit(f"T-{number}", "wait gate", partition=number)
    until(lambda: len(rig.effects()) == 3)
    supervisor.stop()
    grow(rig, "tickets", 5)
    rig.open_gate("gate")
    with type(rig)(rig.brokers, rig.folder) as fresh:  # a producer that knows the new partitions
        fresh.namespace = rig.namespace
        for number in range(8):  # the first three again, on other partitions
            fresh.submit(f"T-{number}", "wait gate", partition=4 - number % 5)
    supervisor = rig.start("supervisor")
    rig.results(8)
    assert len(rig.effects()) == 8

    supervisor.stop()
    grow(rig, "supervisor.replies", 4)
    refused = rig.worker("supervisor")
    assert refused.wait(60) == 2
    assert "requests has 2 partitions and" in refused.log_tail()
    assert "replies has 4" in refused.log_tail()
    for lane in "requests", "control", "state", "history":
        grow(rig, f"supervisor.{lane}", 4)
    refused = rig.worker("supervisor")
    assert refused.wait(60) == 2
    assert "have 4 partitions, and its state was written for 2" in refused.log_tail()
    rig.cli("topics", "resize", "supervisor", "4")
    rig.start("supervisor")
    for number in range(9):
        rig.submit(f"T-{number}", "wait gate", partition=0)
    rig.results(9)
    assert len(rig.effects()) == 9


def test_a_call_that_outlasts_the_poll_interval_survives_a_new_worker(rig):
    env = {"CALLMESH_KAFKA_MAX_POLL_INTERVAL_MS": "3000"}
    rig.start("supervisor")
    first = rig.start("agents", env=env)
    rig.produce("tickets", *({"id": f"T-{n}", "steps": [f"wait gate {n}"]} for n in range(20)))
    rig.submit("timer", "sleep 4")
    rig.results(1)
    rig.start("agents", env=env)
    # Past the time in which a lease that was not renewed would lapse.
    until(lambda: sum(b'"tick"' in r.value() for r in rig.read("agents.control")) > 6)
    rig.open_gate("gate")

    assert {result["status"] for result in rig.results(21).values()} == {"completed"}
    assert [effect["pid"] for effect in rig.effects()] == [first.pid] * 20
    assert len(rig.read("supervisor.replies")) == 20
    assert first.log_tail(100).count("serving partitions") == 2


def test_repeated_hard_kills_during_a_thousand_tickets(rig):
    workers = dict(zip(["supervisor", "agents"], rig.start("supervisor", "agents"), strict=True))
    tickets = [{"id": f"T-{n}", "steps": [f"a{n}", f"nest b{n}"]} for n in range(1000)]
    invalid = set(random.Random(1).sample(range(1000), 20))
    records = [{"id": t["id"]} if n in invalid else t for n, t in enumerate(tickets)]
    for part, victim in enumerate(["supervisor", "agents", "supervisor", "agents"]):
        seen = len(rig.effects())
        rig.produce("tickets", *records[part * 250 : (part + 1) * 250])
        until(lambda seen=seen: len(rig.effects()) > seen + 100)
        workers[victim].kill()
        workers[victim] = rig.worker(victim)

    assert {name: result["output"] for name, result in rig.results(980).items()} == {
        f"T-{n}": [f"A{n}", f"B{n}"] for n in range(1000) if n not in invalid
    }
    dead = sorted(json.loads(record.value())["id"] for record in rig.read("dlq"))
    assert dead == sorted(f"T-{n}" for n in invalid)


def test_recovery_from_a_compacted_changelog(rig):
    supervisor, _ = rig.start("supervisor", "agents")

    def configure(config):
        entries = [
            ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
            for name, value in config.items()
        ]
        state = ConfigResource("topic", rig.topic("supervisor.state"), incremental_configs=entries)
        rig.admin.incremental_alter_configs([state])[state].result()

    configure({"segment.ms": "100", "min.cleanable.dirty.ratio": "0", "delete.retention.ms": "100"})
    for number in range(10):
        rig.submit(f"T-{number}", f"first {number}", "wait gate" if number % 2 else "last")
    rig.results(5)
    pokes = iter(range(10**6))

    def compacted():
        rig.submit(f"poke-{next(pokes)}")  # only a write closes a segment
        keys = [record.key() for record in rig.read("supervisor.state")]
        return sum(key.startswith(b"call/") for key in keys) == 5

    until(compacted)
    configure({"delete.retention.ms": "600000"})  # they are gone, and a restore needs its time
    supervisor.kill()
    rig.open_gate("gate")
    rig.start("supervisor")
    results = rig.results(10 + next(pokes))
    assert {result["status"] for result in results.values()} == {"completed"}
    assert len(rig.effects()) == 20


def test_expired_group_offsets_rerun_nothing(rig):
    rig.start("agents")
    supervisor = rig.start("supervisor", flags=["--duplicate-window=0.5"])
    rig.submit("T-1", "once")
    rig.results(1)
    until(lambda: not rig.json("runs", "list"))
    supervisor.stop()
    offsets = [TopicPartition(rig.topic("tickets"), number, 0) for number in range(2)]
    rewind = ConsumerGroupTopicPartitions(rig.topic("supervisor"), offsets)
    rig.admin.alter_consumer_group_offsets([rewind])[rewind.group_id].result()

    rig.start("supervisor")
    rig.wait_for("supervisor.requests", 2)
    rig.submit("T-1", "follow-up")  # behind the repeat, on its partition
    outputs = [json.loads(record.value())["output"] for record in rig.wait_for("results", 2)]
    assert outputs == [["ONCE"], ["FOLLOW-UP"]]


def test_reading_from_the_latest_record_skips_history_but_not_downtime(rig):
    rig.create("tickets", 2)
    rig.submit("old")
    rig.start("supervisor", env={"TEST_START": "latest"}).stop()
    rig.submit("while-down")
    rig.start("supervisor", env={"TEST_START": "latest"})
    assert list(rig.results(1)) == ["while-down"]


def test_a_newer_row_format_stops_the_worker(rig):
    rig.cli("topics", "provision", "on_kafka.services:supervisor")
    rig.produce("supervisor.state", {"v": 3, "type": "run"}, key=b"run/handle/x", partition=0)
    worker = rig.worker("supervisor")
    assert worker.wait(60) == 2
    assert "row run/handle/x has format version 3" in worker.log_tail()


def test_a_restore_that_compaction_could_overtake_is_refused(rig):
    rig.create("agents.state", 2, cleanup_policy="compact", delete_retention_ms="1")
    rig.produce("agents.state", {"type": "owner", "released": True}, key=b"owner")
    worker = rig.worker("agents")
    rig.wait_for_log(worker, "raise its delete.retention.ms")
    assert "serving partitions" not in worker.log_tail(1000)
