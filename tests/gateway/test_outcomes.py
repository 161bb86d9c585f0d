"""Idempotency keys, outcomes and the backlog, against a real broker."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from callmesh.kafka import unread
from callmesh.kafka.clients import Clients
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.inspector import Inspector
from callmesh.kafka.redriving import carry_out
from callmesh.protocol.audit import Audit
from callmesh.settings import Settings
from on_kafka.rig import until


def inspector_of(rig):
    return Inspector(Cluster(Clients(Settings(brokers=rig.brokers, namespace=rig.namespace))))


def states(gateway, **wanted):
    return [(each["action"], each["state"]) for each in gateway.get("/audit", **wanted)]


def test_a_key_sends_a_command_once_even_after_someone_has_undone_it(gateway, desk):
    gateway.start("keyed", "receive")
    once = {"headers": {"Idempotency-Key": "pause it"}}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: gateway.post("/runs/keyed/pause", **once), range(3)))
    gateway.post("/runs/keyed/resume")
    gateway.post("/runs/keyed/pause", **once)
    gateway.post("/runs/keyed/signals", {"name": "go", "value": "went"})
    assert gateway.result("keyed")["output"] == {"reply": "went"}
    gateway.post("/runs/keyed/pause", **once)  # no 409: it was taken when it was first sent
    every = [(action, "done") for action in ("signal", "resume", "pause", "start")]
    until(lambda: states(gateway, subject="keyed") == every)

    def outcomes():
        records = (json.loads(record.value()) for record in desk.read("audit"))
        return {r["id"] for r in records if (r["action"], r.get("subject")) == ("outcome", "keyed")}

    until(lambda: len(outcomes()) == len(every), "the outcomes to be kept")


def test_an_answer_that_is_sent_again_gets_its_first_response(gateway):
    gateway.start("twice", "ask")
    (question,) = until(lambda: gateway.get("/runs/twice/related")["questions"])
    for key, value, status in [("bad", "x", 422), ("good", 1, 204)] * 2 + [("late", 1, 409)]:
        headers = {"Idempotency-Key": key}
        gateway.post(
            f"/inbox/{question['id']}/answer", {"value": value}, status=status, headers=headers
        )
    assert states(gateway, subject=question["id"]) == [("answer", "done"), ("answer", "refused")]


def test_an_action_that_was_recorded_and_never_sent_is_unknown(gateway, desk):
    gateway.start("unsent", "receive")
    about = {"by": "on-call", "action": "cancel", "capability": "answer", "subject": "unsent"}
    began = until(lambda: gateway.get("/runs/unsent")["started_at"])
    lost = Audit(**about, at=began - 60, id="lost", receipts=1)
    desk.produce("audit", lost.encode(), Audit(**about, at=began - 50).encode())
    until(lambda: states(gateway, subject="unsent", action="cancel") == [("cancel", "unknown")] * 2)
    gateway.post("/runs/unsent/cancel")
    assert gateway.result("unsent")["status"] == "cancelled"
    gateway.post("/runs/unsent/retry", {})
    until(lambda: states(gateway, subject="unsent", action="retry") == [("retry", "done")])
    gateway.post("/runs/unsent/cancel")


def test_a_key_that_paused_a_run_can_pause_a_capability(gateway):
    gateway.start("shared-key", "receive")
    for path in "/runs/shared-key/pause", "/capabilities/answer/pause":
        gateway.post(path, headers={"Idempotency-Key": "the same"})
    status = gateway.get("/capabilities/answer")["status"]
    gateway.post("/capabilities/answer/resume")
    gateway.post("/runs/shared-key/cancel")
    assert status == "paused"


def test_operators_who_redrive_at_the_same_moment_send_each_record_once(gateway, desk):
    desk.produce("tickets", *({"id": f"race-{number}"} for number in range(5)))
    mesh = inspector_of(desk)

    def ours():
        found = [each for each in mesh.letters() if b"race-" in each.original.value]
        return [each for each in found if not each.handled]

    letters = until(lambda: len(found := ours()) == 5 and found)
    plans = [mesh.plan(letters, "redrive", None, str(operator)) for operator in range(4)]
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda own: carry_out(mesh.cluster, own), plans))
    assert sorted(sum(bool(plan.records) for plan in each) for each in outcomes) == [0, 0, 0, 5]
    assert sum(b"race-" in record.value() for record in desk.read("tickets")) == 10
    again = until(lambda: len(found := ours()) == 5 and found)
    desk.cli("dlq", "discard", *(each.about.id for each in again))


@pytest.mark.parametrize(("bound", "is_exact"), [(10_000, True), (1, False)])
def test_a_backlog_beyond_the_bound_is_said_to_be_inexact(bound, is_exact, rig, monkeypatch):
    monkeypatch.setattr(unread, "MAX_RECORDS", bound)
    rig.create("tickets", 1)
    offer = {"type": "capability", "capability": "c", "service": "desk", "kind": "workflow"}
    offer |= {
        "partitions": 1,
        "at": 1,
        "input_topic": rig.topic("tickets"),
        "secrets": {"input": ["pin"]},
    }
    rig.create("registry", 1, cleanup_policy="compact")
    rig.produce("registry", offer, key="capability/c/desk")
    rig.produce("tickets", *[{"pin": "made-up"}] * 3000)
    mesh = inspector_of(rig)
    found = unread.read_unread(mesh.cluster, mesh.directory().serving())
    assert (len(found.requests) + sum(found.beyond.values()), not found.beyond) == (3000, is_exact)
    assert found.requests[0].input == '{"pin":"[secret]"}'
    assert ("too many to count" in rig.cli("backlog").stderr) != is_exact
