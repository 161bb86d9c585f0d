"""Schedules and calls that are put off, from the command line."""

import json
import time

import pytest

from callmesh.protocol.registry import Registration
from on_kafka.rig import Rig, until

PASSWORD = "hunter2-hunter2"


def start(rig, *services):
    workers = [rig.spawn("worker", f"on_kafka.lasting:{name}") for name in services]
    for worker in workers:
        rig.wait_for_log(worker, "serving partitions")
    return workers


@pytest.fixture(scope="module")
def mesh(brokers, tmp_path_factory):
    with Rig(brokers, tmp_path_factory.mktemp("schedules")) as rig:
        start(rig, "clock", "other")
        until(lambda: len(listed(rig, "yearly")) == 2, "the declared schedules")
        yield rig


def listed(rig, name):
    return [row for row in rig.json("schedules", "list") if row["name"] == name]


def add(rig, name, capability, value, *flags, code=0):
    return rig.cli(
        "schedules", "add", name, capability, json.dumps(value), *flags, code=code
    ).stderr


def test_a_schedule_ticks_until_it_is_paused_or_removed(mesh):
    assert "Added schedule beat" in add(
        mesh, "beat", "note", "beat", "--every=0.2", "--priority=low"
    )
    first = until(lambda: mesh.effects("beat")[1:] and mesh.effects("beat"))[0]["call"]
    run = mesh.json("runs", "show", first)
    assert (run["schedule"], run["priority"]) == ("beat", "low")
    assert "schedule    beat" in mesh.cli("runs", "show", first).stdout

    mesh.cli("schedules", "pause", "beat")
    shown = mesh.json("schedules", "show", "beat")
    assert (shown["status"], shown["next_at"], shown["pending"]) == ("paused", None, [])
    now = mesh.cli("schedules", "run", "beat").stdout.strip()
    assert mesh.json("runs", "result", now)["output"] == "beat"

    count = len(mesh.effects("beat"))
    mesh.cli("schedules", "resume", "beat")
    until(lambda: len(mesh.effects("beat")) > count)
    assert "Removed" in mesh.cli("schedules", "remove", "beat").stderr
    assert listed(mesh, "beat") == []
    assert "no schedule beat" in mesh.cli("schedules", "remove", "beat", code=2).stderr


def test_a_name_is_unique_in_the_namespace(mesh):
    add(mesh, "moving", "note", "a", "--every=3600")
    assert "Replaced" in add(
        mesh, "moving", "far", "b", "--cron=0 9 * * *", "--timezone=Asia/Tokyo"
    )
    (row,) = listed(mesh, "moving")
    assert (row["service"], row["timetable"]) == ("other", "0 9 * * * (Asia/Tokyo)")

    assert "is not valid" in add(mesh, "moving", "note", 7, "--every=3600", code=1)
    assert listed(mesh, "moving") == [row]


def test_one_that_is_declared_in_code_can_be_paused_and_not_replaced(mesh):
    assert "--service" in mesh.cli("schedules", "pause", "yearly", code=2).stderr
    mesh.cli("schedules", "pause", "yearly", "--service=other")
    assert [row["status"] for row in listed(mesh, "yearly")] == ["active", "paused"]
    refusal = mesh.cli("schedules", "remove", "yearly", "--service=other", code=1).stderr
    assert "declared in other's code" in refusal
    assert "declared" in add(mesh, "yearly", "note", "x", "--every=5", code=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("x", "notes", "a", "--every=5"), "did you mean note?"),
        (("x", "note", "a"), "either --every"),
        (("x", "note", "a", "--every=nan"), "every"),
        (("x", "note", "a", "--cron=61 * * * *"), "is not valid: bad minute"),
        (("x", "note", "a", "--cron=* * * * *", "--timezone=Paris"), "no time zone 'Paris'"),
        (("a b", "note", "a", "--every=5"), "not a valid schedule name"),
    ],
)
def test_a_mistake_is_named(mesh, arguments, words):
    assert words in add(mesh, *arguments, code=2)


def test_secrets_are_hidden_and_text_stays_text(mesh):
    add(mesh, "secretive", "sign_in", {"user": "\x1b[2J", "password": PASSWORD}, "--every=3600")
    for command in ("list", "-o", "jsonl"), ("show", "secretive"):
        shown = mesh.cli("schedules", *command).stdout
        assert "[secret]" in shown
        assert PASSWORD not in shown
        assert "\x1b" not in shown


def test_a_call_that_is_put_off_says_when_and_is_no_backlog(mesh):
    began = time.time()
    result = mesh.cli("call", "note", '"soon"', "--delay=0.5", "--id=soon")
    assert (result.stdout, result.stderr[:18]) == ('"soon"\n', "Run soon begins in")
    assert mesh.effects("soon")[0]["at"] >= began + 0.5

    flags = "--at=2050-01-01T09:00+01:00", "--priority=urgent", "--detach"
    for capability, value in ("note", '"later"'), ("tally", '{"name": "later"}'):
        run_id = mesh.cli("call", capability, value, *flags).stdout.strip()
        mesh.wait_for_status(run_id, "waiting")
        shown = mesh.cli("runs", "show", run_id).stdout
        assert "not before  2050-01-01T08:00:00Z" in shown
        assert "priority    urgent" in shown
    assert "to begin at 2050" in mesh.cli("runs", "query", run_id, code=4).stderr
    assert mesh.json("backlog") == []
    assert "none is stuck" in mesh.cli("doctor").stdout
    assert "ISO 8601" in mesh.cli("call", "note", '""', "--at=noon", code=2).stderr
    assert "not both" in mesh.cli("call", "note", '""', "--delay=1", flags[0], code=2).stderr


def test_a_run_is_queried_and_answers_signals_as_it_continues(mesh):
    mesh.cli("call", "keyed_tally", '{"name": "till"}', "--id=sums", "--detach")
    assert mesh.cli("runs", "query", "sums", "seen").stdout == "[]\n"
    sums = [mesh.cli("runs", "signal", "till", "add", n, "--wait").stdout for n in "123"]
    assert sums == ["1\n", "3\n", "6\n"]
    assert json.loads(mesh.cli("runs", "query", "till").stdout) == {
        "seen": [1, 2, 3],
        "name": "till",
    }
    assert "it has" in mesh.cli("runs", "query", "till", "nope", code=1).stderr

    def drawn():
        return mesh.cli("runs", "show", "till").stdout

    lines = until(lambda: "added 3" in (text := drawn()) and text).splitlines()
    assert "continued   as new, 1 time" in lines
    tips = [line[4:].partition("  ")[0] for line in lines[-4:]]
    assert tips == ["note", "note", "continued as new", "note"]
    assert "negative" in mesh.cli("runs", "signal", "till", "add", "-1", "--wait=60", code=1).stderr
    assert "no answer" in mesh.cli("runs", "signal", "till", "other", "--wait=0.2", code=4).stderr


def test_only_the_latest_events_of_a_run_that_lasts_are_read(mesh, monkeypatch):
    mesh.cli("call", "spin", "12", "--id=spinning", "--detach")

    def tree():
        return mesh.json("runs", "show", "spinning").get("tree") or {}

    whole = until(lambda: (found := tree()).get("continued") == 12 and found)
    assert (len(whole["calls"]), whole["calls_left_out"]) == (50, 70)
    monkeypatch.setattr("callmesh.kafka.inspector.RECENT_EVENTS", 60)
    assert 0 < len(tree()["calls"]) < 40


def test_the_backlog_is_shown_by_tenant(mesh):
    for number, tenant in enumerate(["big", "big", "big", "\x1b[2J"]):
        mesh.cli("call", "in_turn", json.dumps(tenant), f"--id=turn-{number}", "--detach")

    def loads():
        rows = mesh.json("backlog", "--tenants")
        return [(row["tenant"], row["running"], row["waiting"]) for row in rows]

    until(lambda: loads() == [("big", 1, 2), ("\x1b[2J", 1, 0)], "the tenants' loads", 60)
    assert "\\x1b[2J" in mesh.cli("backlog", "--tenants").stdout
    assert mesh.json("runs", "show", "turn-2")["tenant"] == "big"
    mesh.open_gate("turns")
    until(lambda: not loads())


@pytest.mark.full
def test_schedules_and_delays_outlast_a_kill_and_commands_wait_for_a_worker(rig):
    (worker,) = start(rig, "clock")
    add(rig, "beat", "note", "beat", "--every=0.5")
    add(rig, "doomed", "note", "doomed", "--every=3600")
    until(lambda: rig.effects("beat"))
    rig.cli("call", "note", '"delayed"', "--delay=4", "--id=delayed", "--detach")
    rig.wait_for_status("delayed", "waiting")
    worker.kill()

    assert "No worker of clock is up" in add(rig, "brief", "note", "brief", "--every=0.1")
    add(rig, "fresh", "sign_in", {"user": "u", "password": PASSWORD}, "--every=3600")
    assert "is not valid" in add(rig, "wrong", "note", 7, "--every=1", code=2)
    for name in "brief", "doomed":
        assert "waits in Kafka" in rig.cli("schedules", "remove", name).stderr
    now = rig.cli("schedules", "run", "fresh").stdout.strip()
    rig.cli("call", "tally", '{"name": "unread"}', "--delay=3600", "--detach")
    assert "tally" not in rig.cli("backlog").stdout
    rows = rig.json("schedules", "list")
    assert {row["name"]: row["pending"] for row in rows} == {
        "beat": [],
        "fresh": ["add", "run"],
        "yearly": [],
    }
    assert PASSWORD not in json.dumps(rows)

    count = len(rig.effects("beat"))
    start(rig, "clock")
    until(lambda: len(rig.effects("beat")) > count + 2)
    assert rig.json("runs", "result", "delayed")["output"] == "delayed"
    assert rig.json("runs", "result", now)["output"] == "u"
    assert [row["name"] for row in rig.json("schedules", "list")] == ["beat", "fresh", "yearly"]
    assert (len(rig.effects("delayed")), rig.effects("brief"), rig.json("dlq", "list")) == (
        1,
        [],
        [],
    )


def test_a_service_in_format_1_is_refused(rig):
    old = Registration(capability="note", service="old", kind="agent", partitions=2, at=0)
    rig.cli("topics", "provision")
    rig.produce("registry", old.encode(), key=old.key)
    assert "format 2" in add(rig, "beat", "note", "x", "--every=5", code=2)
    assert "format 2" in rig.cli("call", "note", '"x"', "--delay=5", code=2).stderr
