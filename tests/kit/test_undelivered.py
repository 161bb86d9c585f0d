"""A message with nowhere to go becomes a failed call or a dead letter."""

from callmesh import Retry, Topic
from callmesh.core.state.directory import Directory
from callmesh.testing import Mesh
from callmesh.views.letters import open_letters
from callmesh.views.redrive import Planner
from kit.parts import calling, echo, flow, never, other, seconds_since, serving, slow

REQUESTS, CONTROL = "callmesh.stand-in-2.requests", "callmesh.stand-in-2.control"


def redrive_all(mesh, existing):
    """Returns what each redrive did, given the partition counts of the topics that exist."""
    log, directory = mesh._log, Directory()
    list(map(directory.apply, log.read(log.topics.registry)))
    planner = Planner(log.topics, directory, [], existing, log.now)
    letters = open_letters(log.topics, log.read(log.topics.dlq))
    plans = [planner.plan(letter, "redrive", None, None) for letter in letters]
    log.append(record for plan in plans for record in plan.records)
    return [plan.effect for plan in plans]


async def test_a_runs_call_fails_within_its_retries_and_says_that_nothing_happened():
    async with Mesh(calling()) as mesh:
        mesh.replace(echo, slow(0))
        mesh._log.missing_topics = {REQUESTS}
        began = mesh.now()
        assert await mesh.call(flow, "x") == {
            "kind": "unavailable",
            "message": f"the request could not be sent: topic {REQUESTS} does not exist",
            "may_have_happened": False,
        }
        assert seconds_since(mesh, began) < 10
    assert [letter.capability for letter in mesh.dead_letters] == ["echo"]


async def test_a_runs_call_moves_to_its_fallback():
    async with Mesh(calling(fallback=[other])) as mesh:
        mesh.replace(echo, slow(0))
        mesh.replace(other, lambda ctx, text: "second")
        mesh._log.missing_topics = {REQUESTS}
        assert await mesh.call(flow, "x") == "second"
    assert not mesh.dead_letters


async def test_a_runs_call_can_be_held_until_the_topic_is_back():
    async with Mesh(calling(retry=Retry(on_exhausted="hold"))) as mesh:
        mesh.replace(echo, slow(0))
        mesh._log.missing_topics = {REQUESTS}
        run = await mesh.start(flow, "x")
        await mesh.advance(10)
        mesh._log.missing_topics = set()
        mesh.redrive(*mesh.dead_letters)
        assert await run.result() == "x"


async def test_a_detached_call_is_a_letter_that_is_redriven_once_its_topic_exists():
    async def workflow(ctx, text):
        return ctx.start(echo, text, detach=True)

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(echo, slow(0))
        mesh._log.missing_topics = {REQUESTS}
        call_id = await mesh.call(flow, "x")
        (letter,) = mesh.dead_letters
        assert (letter.call.call_id, letter.failure.may_have_happened) == (call_id, False)
        assert redrive_all(mesh, {}) == [f"refused: topic {REQUESTS} does not exist"]
        assert redrive_all(mesh, {REQUESTS: 2}) == ["calls echo again"]
        assert mesh.requests(echo) == ["x"]


async def test_a_cancellation_is_a_letter():
    async with Mesh(calling(timeout=5)) as mesh:
        mesh.replace(echo, never)
        mesh._log.missing_topics = {CONTROL}
        await mesh.call(flow, "x")
    letter = next(letter for letter in mesh.dead_letters if letter.topic == CONTROL)
    assert letter.failure.message == f"the cancel could not be sent: topic {CONTROL} does not exist"


async def test_a_reply_is_redriven_only_to_the_partition_that_waits_for_it():
    replies = "callmesh.replies"
    async with Mesh() as mesh:
        mesh.replace(echo, slow(0))
        mesh._log.missing_topics = {replies}
        call = await mesh.start(echo, "x")
        await mesh.advance()
        (letter,) = mesh.dead_letters
        refusal = f"refused: topic {replies} has no partition {letter.partition}"
        assert redrive_all(mesh, {replies: 1}) == [refusal]
        redrive_all(mesh, {replies: 100})
        assert await call.result() == "x"


async def test_results_and_published_records_are_letters_even_when_they_are_alike():
    notices = Topic("notices")

    async def workflow(ctx, text):
        ctx.publish(notices, text)
        ctx.publish(notices, text)

    async with Mesh(serving(workflow, output=Topic("out"), publishes=[notices])) as mesh:
        mesh._log.missing_topics = {"out", "notices"}
        await mesh.call(flow, "x")
        redrive_all(mesh, {"out": 1, "notices": 1})
    assert mesh.read(notices) == ["x", "x"]
    assert [result["status"] for result in mesh.read("out")] == ["completed"]
