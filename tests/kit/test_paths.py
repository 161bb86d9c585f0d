"""A call's policies, and its timeline, are the same on each path that the call can take."""

import asyncio
from collections import Counter

import pytest

from callmesh import (
    CallFailed,
    Reserve,
    Retry,
    Service,
    TerminalError,
    Unavailable,
)
from callmesh.protocol.messages import Cancel
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Pause
from callmesh.testing import Mesh
from kit.parts import calling, echo, flow, never, other, raising, seconds_since, serving

PATHS = "across Kafka", "early, across Kafka", "in the worker", "early, in the worker"
every_path = pytest.mark.parametrize("path", PATHS)


def mesh_of(path, supervisor, handler, **options):
    home = supervisor if path.endswith("worker") else Service("tools")
    home.agent(echo, read_only=path.startswith("early"), **options)(handler)
    return Mesh(*dict.fromkeys([supervisor, home]))


def fanning_out(count, **options):
    async def workflow(ctx, text):
        return await asyncio.gather(*(ctx.call(echo, str(n), **options) for n in range(count)))

    return serving(workflow)


async def shout(ctx, text):
    return text.upper()


async def wait_for_a_signal(ctx, text):
    return await ctx.receive("go")


def messages_of(mesh, kind):
    records = (r for r in mesh._log.in_order if r.topic.endswith(("requests", "replies")))
    wanted = b'"capability":"echo"', b'"type":"%b"' % kind.encode()
    return [r for r in records if all(part in r.value for part in wanted)]


@every_path
async def test_a_call_takes_the_path_that_its_agent_allows(path):
    async with mesh_of(path, calling(), shout) as mesh:
        assert await mesh.call(flow, "x") == "X"
    requests, replies = messages_of(mesh, "request"), messages_of(mesh, "reply")
    assert len(requests) == len(replies) == path.endswith("Kafka")
    assert any(b'"early_digest"' in r.value for r in requests) == (path == "early, across Kafka")
    assert mesh.requests(echo) == ["x"]


async def chatty(ctx, text):
    ctx.progress("thinking")
    await asyncio.sleep(0.12)
    ctx.token("a word")
    if ctx.attempt == 1:
        raise OSError("not yet")
    return text


@pytest.mark.parametrize("path", PATHS[1:])
@pytest.mark.parametrize("handler", [shout, chatty, raising(TerminalError("no"))])
async def test_a_timeline_is_the_same(path, handler):
    async def timeline(path):
        async with mesh_of(path, calling(), handler) as mesh:
            await mesh.call(flow, "x", id="run")
        varying = {"at", "execution", "service"}
        return [event.model_dump(exclude=varying) for event in mesh.events]

    assert await timeline(path) == await timeline(PATHS[0])


@every_path
async def test_retries_back_off_and_end_in_one_dead_letter(path):
    seen = []

    async def broken(ctx, text):
        seen.append((ctx.call_id, ctx.attempt))
        raise OSError(f"failure {ctx.attempt}")

    async with mesh_of(path, calling(retry=Retry(attempts=3, backoff=10)), broken) as mesh:
        began = mesh.now()
        assert (await mesh.call(flow, "x"))["message"] == "OSError: failure 3"
        assert 15 <= seconds_since(mesh, began) <= 30
    (letter,) = mesh.dead_letters
    assert seen == [(letter.call.call_id, attempt) for attempt in (1, 2, 3)]
    assert "failure 3" in letter.traceback


@every_path
async def test_waiting_for_an_agent_uses_no_attempt(path):
    answers = iter([Unavailable("away", retry_after=30)] * 3)

    async def away(ctx, text):
        if error := next(answers, None):
            raise error
        return f"attempt {ctx.attempt}"

    async with mesh_of(path, calling(retry=Retry(attempts=1)), away) as mesh:
        assert await mesh.call(flow, "x") == "attempt 1"


@every_path
async def test_a_held_call_is_redriven(path):
    async def mended(ctx, text):
        if not mesh.dead_letters:
            raise TerminalError("not now")
        return text

    async with mesh_of(path, calling(retry=Retry(on_exhausted="hold")), mended) as mesh:
        run = await mesh.start(flow, "x")
        await mesh.advance(60)
        assert run.status == "held"
        mesh.redrive(mesh.dead_letters[0])
        assert await run.result() == "x"


@every_path
async def test_a_fallback_takes_over(path):
    async with mesh_of(path, calling(fallback=[other]), raising(OSError("down"))) as mesh:
        mesh.replace(other, lambda ctx, text: "the other")
        assert await mesh.call(flow, "x") == "the other"


@every_path
async def test_a_workflow_that_is_the_fallback_can_be_cancelled_by_its_id(path):
    supervisor = calling(fallback=[other], retry=Retry(attempts=1), timeout=None)
    supervisor.workflow(other)(wait_for_a_signal)
    async with mesh_of(path, supervisor, raising(OSError("down"))) as mesh:
        run = await mesh.start(flow, "x")
        await mesh.advance(60)
        (child,) = (view for view in mesh._work() if view.capability == "other")
        mesh._control("supervisor", child.partition, Cancel(capability="other", call_id=child.id))
        assert (await run.result())["kind"] == "cancelled"


@every_path
@pytest.mark.parametrize(
    ("call", "agent", "kind"),
    [
        ({"timeout": 0.2}, {}, "timeout"),
        ({"retry": Retry(attempts=1)}, {"attempt_timeout": 0.2}, "attempt_timeout"),
    ],
)
async def test_a_timeout_stops_the_handler(path, call, agent, kind):
    async with mesh_of(path, calling(**call), never, **agent) as mesh:
        failure = await mesh.call(flow, "x")
        await mesh.advance(1)  # which returns only once no handler is running
    assert (failure["kind"], failure["may_have_happened"]) == (kind, True)


@every_path
async def test_no_more_run_at_once_than_the_agent_has_slots(path):
    running = Counter()

    async def count(ctx, text):
        running["now"] += 1
        running["most"] = max(running["most"], running["now"])
        await asyncio.sleep(0)
        running["now"] -= 1
        return text

    async with mesh_of(path, fanning_out(600), count, concurrency=3) as mesh:
        assert await mesh.call(flow, "x") == list(map(str, range(600)))
    assert running["most"] == 3


@every_path
async def test_a_rate_holds(path):
    async with mesh_of(path, fanning_out(11), shout, rate="6/min") as mesh:
        began = mesh.now()
        await mesh.call(flow, "x")
        assert 99 <= seconds_since(mesh, began) <= 101


@every_path
async def test_a_paused_agent_begins_nothing(path):
    async with mesh_of(path, calling(), shout) as mesh:
        pause = Pause(capability="echo", at=mesh._log.now)
        record = Record(mesh._log.topics.registry, 0, pause.key.encode(), pause.encode())
        mesh._log.append([record])
        await mesh.start(flow, "x", id="run")
        await mesh.advance(600)
        assert [e.capability for e in mesh.events if e.kind == "started"] == ["flow"]
        mesh._log.append([record._replace(value=None)])
        assert await mesh.call(flow, "x", id="run") == "X"


@every_path
async def test_a_budget_counts_every_call_and_none_under_it_is_early(path):
    async def workflow(ctx, text):
        with ctx.budget(calls=2):
            try:
                return [await ctx.call(echo, text) for _ in range(3)]
            except CallFailed as failure:
                return failure.kind

    async with mesh_of(path, serving(workflow), shout) as mesh:
        assert await mesh.call(flow, "x") == "budget"
    assert mesh.requests(echo) == ["x", "x"]
    assert not any(b'"early_digest"' in record.value for record in messages_of(mesh, "request"))


async def test_an_agent_of_the_runs_own_service_still_needs_its_approval():
    async with mesh_of("in the worker", calling(), shout, approval="leads") as mesh:
        run = await mesh.start(flow, "x")
        (question,) = await mesh.questions("leads")
        assert [e.capability for e in mesh.events if e.kind == "started"] == ["flow"]
        await mesh.answer(question, True)
        assert await run.result() == "X"


@every_path
async def test_a_worker_can_crash_after_every_step(path):
    mesh = mesh_of(path, fanning_out(3), shout)
    async with Mesh(*mesh._services.values(), always_crash=True) as mesh:
        assert await mesh.call(flow, "x") == ["0", "1", "2"]


@pytest.mark.parametrize("path", PATHS[2:])
async def test_a_local_call_follows_its_agent_to_another_service(path):
    async with mesh_of(path, calling(retry=Retry(attempts=1)), never) as mesh:
        run = await mesh.start(flow, "x")
        await mesh._run(lambda: bool(mesh.requests(echo)), None)
        mesh.replace(echo, lambda ctx, text: f"moved, attempt {ctx.attempt}")
        await mesh.restart(calling(retry=Retry(attempts=1)))
        assert await run.result() == "moved, attempt 1"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"read_only": True, "approval": "leads"}, ValueError, "needs approval cannot be read_"),
        ({"read_only": True, "reserve": Reserve(tokens=1)}, ValueError, "spends from a budget"),
        ({"read_only": "no"}, TypeError, "must be True or False, not 'no'"),
    ],
)
def test_an_agent_that_cannot_be_read_only_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        Service("tools").agent(echo, **options)
