"""`callmesh topics resize`, with work open on both sides of the service that it is given."""

import asyncio
import json

import pytest

from callmesh import CallFailed
from callmesh.kafka import resize
from on_kafka.rig import PATIENCE, until

MANY = 8
LANES = "requests", "replies", "control", "state", "history"


def stop(worker):
    worker.terminate()
    assert worker.wait(PATIENCE) == 0


def partitions(rig, service):
    return {rig.partitions(f"{service}.{lane}") for lane in LANES}


async def test_a_callers_runs_keep_their_calls_questions_order_and_repeats(rig, monkeypatch):
    _, supervisor = rig.start("agents", "supervisor")
    for number in range(MANY):
        rig.submit(f"ended-{number}", f"once {number}")
        rig.submit(f"calling-{number}", f"nest wait gate {number}")
        rig.submit(f"asking-{number}", f"ask who {number}")
    rig.results(MANY)
    until(lambda: len(rig.effects()) == 2 * MANY)
    until(lambda: len(rig.json("inbox", "list")) == MANY)
    assert (
        "has 1 of its workers up" in rig.cli("topics", "resize", "supervisor", "5", code=2).stderr
    )
    plan = rig.json("topics", "resize", "supervisor", "5", "--dry-run")
    assert (plan["before"], plan["workers"], partitions(rig, "supervisor")) == (2, 1, {2})

    async with rig.client() as client:
        questions = await client.questions()
        queue = [{"id": "queue", "steps": [f"in turn {number}"]} for number in range(6)]
        queue[0]["steps"].insert(0, "receive go")
        runs = [await client.start("handle", ticket) for ticket in queue[:2]]
        rig.wait_for_status("queue", "waiting")
        stop(supervisor)
        runs += [await client.start("handle", ticket) for ticket in queue[2:4]]
        rig.open_gate("gate")  # the replies go to the old partitions

        with monkeypatch.context() as patch:
            patch.setattr("callmesh.kafka.operations._MAX_GROUPS", 1)
            moves = resize.Resizer._row_moves

            def killed_half_way(resizer, homes):
                yield from list(moves(resizer, homes))[: plan["rows"] // 2]
                raise SystemExit(9)

            patch.setattr(resize.Resizer, "_row_moves", killed_half_way)
            rig.cli("topics", "resize", "supervisor", "5", code=9)
        refused = rig.worker("supervisor")
        assert refused.wait(PATIENCE) == 2
        assert "run `callmesh topics resize supervisor 5` again" in refused.log_tail(1)
        group = f"{rig.namespace}.supervisor"
        until(lambda: not rig.admin.describe_consumer_groups([group])[group].result().members)
        assert rig.json("topics", "resize", "supervisor", "5")["messages"] == 2
        assert partitions(rig, "supervisor") == {5}
        assert "already has 5" in rig.cli("topics", "resize", "supervisor", "5").stderr

        runs += [await client.start("handle", ticket) for ticket in queue[4:]]
        for number in range(MANY):
            rig.submit(f"ended-{number}", f"once {number}")
        await asyncio.to_thread(rig.start, "supervisor")
        await runs[0].signal("go", "now")
        for question in questions:
            await client.answer(question, "me", by="tester")
        await runs[-1].result(timeout=PATIENCE)

    results = [json.loads(record.value()) for record in rig.wait_for("results", 3 * MANY + 6)]
    assert [result["status"] for result in results] == ["completed"] * (3 * MANY + 6)
    texts = [effect["text"] for effect in rig.effects()]
    assert len(texts) == len(set(texts))
    assert [text for text in texts if text.startswith("in turn")] == [t["steps"][-1] for t in queue]
    assert rig.read("dlq") == []


async def test_a_callee_gets_the_cancellations_and_the_new_calls_of_a_caller_that_stays_up(rig):
    rig.env["CALLMESH_GRACE"] = "0"
    agents, supervisor = rig.start("agents", "supervisor")
    async with rig.client() as client:
        runs = [await client.start("nested", f"wait gate {number}") for number in range(2 * MANY)]
        until(lambda: len(rig.effects()) == 2 * MANY)
        stop(agents)
        await asyncio.to_thread(rig.cli, "topics", "resize", "agents", "5")
        await asyncio.to_thread(rig.start, "agents")
        for run in runs[:MANY]:
            await run.cancel()
            with pytest.raises(CallFailed, match="cancelled"):
                await run.result(timeout=PATIENCE)

        def ended_jobs():
            return [json.loads(record.value()) for record in rig.read("agents.history")]

        until(lambda: len(ended_jobs()) == MANY)
        assert {job["outcome"]["failure"]["kind"] for job in ended_jobs()} == {"cancelled"}
        rig.open_gate("gate")
        runs += [await client.start("nested", f"new {number}") for number in range(30)]
        runs += [await client.start("act", f"direct {number}") for number in range(30)]
        for run in runs[MANY:]:
            await run.result(timeout=PATIENCE)
    assert "afresh" not in supervisor.log_tail(1000)
    assert rig.read("dlq") == []


def test_a_resize_that_cannot_be_done_says_why(rig):
    rig.cli("topics", "provision", "on_kafka.services:agents")
    for arguments, why in (
        (("agents", "1"), "Kafka cannot remove any"),
        (("agent", "4"), "there is no service agent"),
        (("on_kafka.services:agents", "4"), "not MODULE:SERVICE"),
    ):
        assert why in rig.cli("topics", "resize", *arguments, code=2).stderr
