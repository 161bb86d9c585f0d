"""Agents of the three frameworks on real Kafka, whose worker is killed, replaced and resized."""

import asyncio

import pytest

from on_kafka.rig import until
from own_agents.model_server import ModelServer, script, use

FRAMEWORKS = "langgraph", "pydantic_ai", "openai_agents"


@pytest.fixture
def model(rig):
    with ModelServer() as server:
        rig.env["TEST_MODEL_URL"] = server.url
        yield server


def start_worker(rig):
    worker = rig.spawn("worker", "on_kafka.own_agents_service:service")
    rig.wait_for_log(worker, "serving partitions")
    return worker


def points_of(name):
    """Three model calls, and two tool calls."""
    models = [f"{name} model {number}" for number in (1, 2, 3)]
    return [models[0], f"look_up {name}1", models[1], f"look_up {name}2", models[2]]


async def start_each(client, *replies):
    def said(name):
        text = script(name, *replies).replace("NAME", name)
        return {"chat": "one", "text": text}

    return [await client.start(name, said(name)) for name in FRAMEWORKS]


async def results_of(calls):
    return [await call.result() for call in calls]


async def reached(model, points):
    await asyncio.to_thread(until, lambda: all(model.seen[point] for point in points), points)


TWO_TOOLS = use("look_up", order="NAME1"), use("look_up", order="NAME2"), "{results}"
ANSWERS = [f"{name}1 is late; {name}2 is late" for name in FRAMEWORKS]


async def test_a_kill_at_each_point_in_turn_repeats_only_the_step_that_was_running(rig, model):
    points = [points_of(name) for name in (*FRAMEWORKS, "plain")]
    every = [point for each in points for point in each]
    model.hold(*every)
    worker = start_worker(rig)
    async with rig.client() as client:
        calls = [*await start_each(client, *TWO_TOOLS), await client.start("plain", points[-1])]
        for at_once in zip(*points, strict=True):
            await reached(model, at_once)
            worker.kill()
            worker = await asyncio.to_thread(start_worker, rig)
        assert await results_of(calls) == [*ANSWERS, "done"]
    # Each was running at one kill, and had finished at all the later ones.
    assert model.seen == dict.fromkeys(every, 2)
    await asyncio.to_thread(until, lambda: not _steps_in(rig))


def _steps_in(rig):
    rows = {record.key(): record.value() for record in rig.read("own.state")}
    return [key for key, value in rows.items() if value and key.startswith(b"step/")]


async def test_a_deploy_repeats_nothing_and_a_resize_keeps_questions_and_conversations(rig, model):
    model.hold(*(first := [f"look_up {name}1" for name in FRAMEWORKS]))
    old = start_worker(rig)
    async with rig.client() as client:
        calls = await start_each(client, *TWO_TOOLS)
        await reached(model, first)
        new = await asyncio.to_thread(start_worker, rig)
        old.terminate()
        await asyncio.to_thread(rig.wait_for_log, new, "serving partitions [0, 1]")
        model.release_all()  # so the old worker takes its next steps with no partition
        assert await results_of(calls) == ANSWERS
        await asyncio.to_thread(old.wait)
        assert set(model.seen.values()) == {1}

        refund = use("look_up", order="NAME3"), use("refund", order="NAME"), "{users}: {results}"
        calls = await start_each(client, *refund)
        asked = await asyncio.to_thread(
            until, lambda: len(q := rig.json("inbox", "list")) == 3 and q
        )
        await asyncio.to_thread(new.stop)
        await asyncio.to_thread(rig.cli, "topics", "resize", "own", "7")
        await asyncio.to_thread(start_worker, rig)
        for question in asked:
            await asyncio.to_thread(rig.cli, "inbox", "answer", question["id"], "true")
        wanted = [f"2: {name} is refunded; {name}3 is late" for name in FRAMEWORKS]
        assert await results_of(calls) == wanted
    assert {count for point, count in model.seen.items() if "model" not in point} == {1}
