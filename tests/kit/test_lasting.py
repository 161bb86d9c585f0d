"""Runs that last: queries, signals with answers, and continuing as new."""

import asyncio

import pytest
from pydantic import BaseModel

from callmesh import CallFailed, Capability, Reserve, Service, Topic
from callmesh.core.outside import new_query
from callmesh.patterns import Saga
from callmesh.protocol import limits
from callmesh.protocol.messages import Reply, Signal
from callmesh.testing import Mesh, Stalled
from kit.parts import echo, flow, serving, slow

tally = Capability("tally", list[int], list[int])

in_every_mode = pytest.mark.parametrize(
    "mode", [{}, {"always_replay": True}, {"always_crash": True}], ids=["plain", "replay", "crash"]
)


def counter(every=3, **options):
    """Collects numbers until it gets 0, and continues as new after `every` of them."""

    async def collect(ctx, seen):
        ctx.on_query("seen", lambda: seen)
        for _ in range(every):
            signal = await ctx.receive("add", int, with_reply=True)
            if signal.value < 0:
                signal.refuse("it is negative")
            elif signal.value == 0:
                return seen
            else:
                seen.append(signal.value)
                signal.reply(sum(seen))
        return ctx.continue_as_new(seen)

    return serving(collect, tally, **options)


def rows(mesh, kind):
    return {
        key: value
        for *_, table in mesh._tables()
        for key, value in table.items()
        if key.startswith(kind)
    }


def continuations(mesh):
    return sum(event.kind == "continued" for event in mesh.events)


async def kind_of(awaitable):
    with pytest.raises(CallFailed) as failed:
        await awaitable
    return failed.value.kind, failed.value.message


# Queries.


@in_every_mode
@pytest.mark.parametrize("key", [None, lambda seen: "k"], ids=["unkeyed", "keyed"])
async def test_a_query_sees_the_signals_before_it_and_leaves_the_journal_alone(mode, key):
    async with Mesh(counter(every=10, key=key), **mode) as mesh:
        run = await mesh.start(tally, [7])
        assert await run.query("seen") == [7]
        await run.signal("add", 1)
        await mesh.advance()
        journal = rows(mesh, "entry/")

        assert await run.query("seen", tuple[int, int]) == (7, 1)
        assert await run.query() == {"seen": [7, 1]}
        assert rows(mesh, "entry/") == journal
        assert len(journal) == 2


async def test_a_paused_run_answers_as_of_its_last_step():
    async with Mesh(counter()) as mesh:
        run = await mesh.start(tally, [7])
        await mesh.advance()
        await run.pause()
        await run.signal("add", 1)

        assert await run.query("seen") == [7]


async def test_a_query_that_cannot_be_answered_says_why():
    async with Mesh(counter()) as mesh:
        mesh.replace(echo, slow(60))
        run, job = await mesh.start(tally, []), await mesh.start(echo, "x")
        later = await mesh.start(tally, [], delay=60)

        assert await kind_of(run.query("sum")) == (
            "invalid",
            "the run has no query sum: it has seen",
        )
        assert (await kind_of(run.query("seen", str)))[0] == "invalid"
        assert await kind_of(job.query("seen")) == (
            "invalid",
            "echo is an agent, and takes no queries",
        )
        with pytest.raises(Stalled, match="to begin at 2026-01-01T00:01:00Z"):
            await later.query("seen")
        await run.signal("add", 0)
        assert await kind_of(run.query("seen")) == ("ended", "the run has ended")
        assert not mesh.dead_letters


async def _waits():
    await asyncio.sleep(1)


@pytest.mark.parametrize(
    ("misbehave", "words"),
    [
        (lambda ctx, stop: 1 / 0, "division by zero"),
        (lambda ctx, stop: ctx.start(echo, "x", detach=True), "can only read"),
        (lambda ctx, stop: ctx.continue_as_new("x"), "can only read"),
        (lambda ctx, stop: _waits(), "cannot wait"),
        (lambda ctx, stop: object(), "the query's answer"),
        (lambda ctx, stop: "x" * 1_000_000, "limit"),
        (lambda ctx, stop: bool(ctx.start(echo, "x")), None),
        (lambda ctx, stop: stop.set(), None),
        (lambda ctx, stop: ctx.progress("asked"), None),
    ],
)
async def test_a_query_that_misbehaves_does_its_run_no_harm(misbehave, words):
    async def workflow(ctx, _):
        stop = asyncio.Event()
        watching = asyncio.create_task(stop.wait())
        ctx.on_query("bad", lambda: misbehave(ctx, stop))
        await ctx.receive("go")
        await asyncio.sleep(1)
        return watching.done()

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(echo, lambda ctx, text: text)
        run = await mesh.start(flow, "x")
        if words:
            assert words in (await kind_of(run.query("bad")))[1]
        else:
            await run.query("bad")
        await run.signal("go")

        assert await run.result() is False
        assert not mesh.requests(echo)
        assert not [event for event in mesh.events if event.kind == "progress"]


async def test_a_query_leaves_the_runs_chance_as_it_was():
    async def workflow(ctx, _):
        ctx.on_query("id", lambda: str(ctx.uuid()))
        await ctx.receive("go")
        return str(ctx.uuid())

    async with Mesh(serving(workflow)) as mesh:
        run = await mesh.start(flow, "x")
        peeked = await run.query("id")
        await run.signal("go")

        assert await run.result() == peeked


async def test_a_run_that_is_resumed_while_a_query_loads_its_input_keeps_its_timer(monkeypatch):
    async def workflow(ctx, text):
        ctx.on_query("size", lambda: len(text))
        return await asyncio.sleep(100, "woke")

    monkeypatch.setenv("CALLMESH_BLOBS", "memory")
    async with Mesh(serving(workflow)) as mesh:
        run = await mesh.start(flow, "x" * 2_000_000)
        await mesh.advance(1)
        await run.pause()
        await mesh.advance(1)
        host = mesh._workers["supervisor"].host
        host.node.core.release(host.now)
        host.cut_and_commit()
        await mesh.restart(serving(workflow))
        await mesh.advance(20)
        run._send(new_query("flow", run.id, "size", run._answer_to()))
        await run.resume()

        assert await run.result() == "woke"


# Signals with answers.


@in_every_mode
async def test_a_signal_gets_the_runs_answer_or_its_refusal(mode):
    async with Mesh(counter(), **mode) as mesh:
        run = await mesh.start(tally, [])

        assert [await run.ask("add", n) for n in (1, 2, 3, 4)] == [1, 3, 6, 10]
        assert await kind_of(run.ask("add", -1)) == ("terminal", "it is negative")
        assert (await kind_of(run.ask("add", "many")))[0] == "invalid"
        assert await kind_of(run.ask("add", 0)) == ("ended", "the run ended without answering")
        assert await run.result() == [1, 2, 3, 4]
        assert "ended before signal" in (await kind_of(run.ask("add", 5)))[1]
        assert not rows(mesh, "ask/")


class Total(BaseModel):
    amount: int


async def test_an_answer_can_come_after_calls_and_only_the_first_is_sent():
    async def workflow(ctx, _):
        await ctx.receive("plain")
        signal = await ctx.receive("slow", str, with_reply=True)
        signal.reply(Total(amount=len(await ctx.call(echo, signal.value))))
        signal.reply("again")
        await asyncio.sleep(60)

    async with Mesh(serving(workflow), always_replay=True) as mesh:
        mesh.replace(echo, slow(5))
        run = await mesh.start(flow, "x")

        assert await run.ask("plain") is None
        assert await run.ask("slow", "four", Total) == Total(amount=4)
        await run.result()
        assert len(list(mesh._log.read("callmesh.replies"))) == 3


async def test_a_signal_still_arrives_when_its_sender_gives_up():
    async def workflow(ctx, _):
        await asyncio.sleep(60)
        return await ctx.receive("late", str)

    async with Mesh(serving(workflow)) as mesh:
        run, began = await mesh.start(flow, "x"), mesh.now()
        with pytest.raises(TimeoutError, match="does not answer signal late"):
            await run.ask("late", "hello", timeout=5)

        assert (mesh.now() - began).total_seconds() == 5
        assert await run.result() == "hello"


async def test_whoever_asks_a_run_that_is_ended_without_its_code_hears_of_it():
    async def workflow(ctx, _):
        await ctx.receive("never")

    async with Mesh(serving(workflow)) as mesh:
        run = await mesh.start(flow, "x", timeout=60)

        assert (await kind_of(run.ask("other")))[0] == "ended"


# Continuing as new.


@in_every_mode
@pytest.mark.parametrize("every", [1, 7])
async def test_no_signal_is_lost_or_reordered_as_a_run_continues(mode, every):
    async with Mesh(counter(every, output=Topic("out")), **mode) as mesh:
        run = await mesh.start(tally, [], id="one")
        await mesh.advance()
        for number in [*range(1, 30), 0]:
            await run.signal("add", number)

        assert await run.result() == [*range(1, 30)]
        assert [result["run_id"] for result in mesh.read("out")] == ["one"]
        assert sum(event.kind == "continued" for event in mesh.events) == 29 // every


async def test_a_slow_run_keeps_a_short_journal_under_a_flood(monkeypatch):
    monkeypatch.setattr("callmesh.core.workflow.journal.MAX_JOURNAL_ENTRIES", 1500)
    count = Capability("count", int, int)

    async def workflow(ctx, expected):
        while not ctx.should_continue_as_new:
            assert await ctx.receive("n", int) == expected
            await asyncio.sleep(1)
            if (expected := expected + 1) == 3000:
                return expected
        return ctx.continue_as_new(expected)

    service = serving(workflow, count)
    async with Mesh(service) as mesh:
        run = await mesh.start(count, 0)
        await mesh.advance()
        for number in range(3000):
            await run.signal("n", number)
        await mesh.advance(1000)
        await mesh.restart(service)

        assert await run.result() == 3000
        assert not rows(mesh, "mail")


@pytest.mark.parametrize("mode", [{}, {"always_replay": True}])
async def test_a_signal_passes_a_crowd_of_another_name(mode):
    async def workflow(ctx, _):
        await ctx.receive("go")
        return [await ctx.receive("item") for _ in range(250)]

    async with Mesh(serving(workflow), **mode) as mesh:
        run = await mesh.start(flow, "x")
        await mesh.advance()
        for number in range(260):
            await run.signal("item", number)
        await run.signal("go")

        assert await run.result() == [*range(250)]


async def test_a_paused_run_gets_its_signals_in_order_across_names():
    async def workflow(ctx, _):
        got = []

        async def listen(name):
            while True:
                got.append(await ctx.receive(name))

        listeners = [asyncio.create_task(listen(name)) for name in "abc"]
        await ctx.receive("stop")
        return got if listeners else None

    async with Mesh(serving(workflow)) as mesh:
        run = await mesh.start(flow, "x")
        await mesh.advance()
        await run.pause()
        for number in range(400):
            await run.signal("aabca"[number % 5], number)
        await run.signal("stop")
        await mesh.advance()
        assert len(rows(mesh, "mail/")) == 301
        await run.resume()

        assert await run.result() == [*range(400)]


async def test_signals_that_a_run_had_no_room_for_become_dead_letters(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MAILBOX_SIGNALS", 150)

    async def workflow(ctx, _):
        await asyncio.sleep(60)

    async with Mesh(serving(workflow)) as mesh:
        run = await mesh.start(flow, "x")
        await mesh.advance()
        for number in range(252):
            await run.signal("unwanted", number)
        await run.result()
        await mesh.advance()

        assert [letter.failure.kind for letter in mesh.dead_letters] == ["limit"] * 2 + [
            "undeliverable"
        ] * 150
        assert len({letter.id for letter in mesh.dead_letters}) == 152
        assert not rows(mesh, "mail")


async def test_each_start_has_its_own_ids_and_budgets_and_the_usage_adds_up():
    async def workflow(ctx, text):
        with ctx.budget(tokens=6):
            await ctx.call(echo, str(ctx.uuid()))
        return ctx.usage if len(text) == 3 else ctx.continue_as_new(text + "x")

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(echo, lambda ctx, text: ctx.spend(tokens=5) or text, reserve=Reserve(tokens=5))

        assert await mesh.call(flow, "x") == {"tokens": 15}
        assert len(set(mesh.requests(echo))) == 3


async def test_a_keyed_run_keeps_its_key_and_its_memory():
    async def workflow(ctx, text):
        ctx.memory.setdefault("told", []).append(text)
        await asyncio.sleep(1)
        return ctx.continue_as_new("again") if text == "first" else ctx.memory["told"]

    async with Mesh(serving(workflow, key=lambda text: "k")) as mesh:
        await mesh.start(flow, "first")

        assert await mesh.call(flow, "second") == ["first", "again", "second"]


async def test_a_run_continues_on_the_newest_version():
    async def old(ctx, text):
        ctx.continue_as_new(await ctx.receive("go"))

    async def new(ctx, text):
        return f"new {text}"

    both = Service("supervisor")
    both.workflow(flow)(old)
    both.workflow(flow, version=2)(new)
    async with Mesh(serving(old)) as mesh:
        run = await mesh.start(flow, "x")
        await mesh.advance()
        await mesh.restart(both)
        await run.signal("go", "y")

        assert await run.result() == "new y"


async def test_a_run_can_continue_from_a_task_group_and_its_tasks_clean_up():
    async def workflow(ctx, text):
        async def clean_up():
            try:
                await asyncio.sleep(3600)
            finally:
                await ctx.call(echo, "cleaned")

        async def go_on():
            await asyncio.sleep(1)
            ctx.continue_as_new("second")

        if text == "first":
            async with asyncio.TaskGroup() as group:
                group.create_task(clean_up())
                group.create_task(go_on())
        return text

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(echo, slow(5))

        assert await mesh.call(flow, "first") == "second"
        assert mesh.requests(echo) == ["cleaned"]


@pytest.mark.parametrize("kind", ["cancelled", "timeout"])
async def test_continuing_does_not_escape_a_cancellation_or_a_deadline(kind):
    async def workflow(ctx, text):
        try:
            await asyncio.sleep(3600)
        finally:
            ctx.continue_as_new(text)

    async with Mesh(serving(workflow)) as mesh:
        run = await mesh.start(flow, "first", timeout=60)
        await mesh.advance(1)
        if kind == "cancelled":
            await run.cancel()

        assert (await kind_of(run.result()))[0] == kind
        assert not continuations(mesh)


@in_every_mode
async def test_a_task_that_nobody_awaits_can_continue_the_run(mode):
    async def workflow(ctx, text):
        async def daily():
            await asyncio.sleep(86_400)
            ctx.continue_as_new("second")

        if text == "first":
            task = asyncio.create_task(daily())
            await ctx.receive("stop")
            task.cancel()
        return text

    async with Mesh(serving(workflow), **mode) as mesh:
        assert await mesh.call(flow, "first") == "second"


@pytest.mark.parametrize("is_in_group", [False, True])
async def test_continuing_undoes_no_saga(is_in_group):
    async def workflow(ctx, text):
        async def go_on():
            ctx.continue_as_new("second")

        if text == "first":
            async with Saga(ctx) as saga, asyncio.TaskGroup() as group:
                await saga.call(echo, "charge", undo=echo, undo_with=lambda _: "refund")
                await (group.create_task(go_on()) if is_in_group else go_on())
        return text

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(echo, slow(1))
        assert await mesh.call(flow, "first") == "second"
        assert mesh.requests(echo) == ["charge"]


async def count_until_end(ctx, seen):
    while not ctx.should_continue_as_new:
        if await ctx.receive("text", str) == "end":
            return seen
        seen[0] += 1
    return ctx.continue_as_new(seen)


async def test_a_backlog_of_big_signals_is_worked_off():
    async with Mesh(serving(count_until_end, tally)) as mesh:
        run = await mesh.start(tally, [0])
        await mesh.advance()
        await run.pause()
        for text in [*["x" * 850_000] * 45, "end"]:
            await run.signal("text", text)
        await mesh.advance()
        await run.resume()

        assert await run.result() == [45]
        assert continuations(mesh) == 2


async def test_signals_that_no_code_receives_end_as_dead_letters(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CARRIED_SIGNALS", 1100)
    async with Mesh(serving(count_until_end, tally)) as mesh:
        run = await mesh.start(tally, [0])
        await mesh.advance()
        for number in range(1103):
            await run.signal(f"late-{number}", number)
        for _ in range(10):
            await run.ask("text", "a")

        assert continuations(mesh) == 1
        names = [letter.failure.message.split()[1] for letter in mesh.dead_letters]
        assert names == ["late-0", "late-1", "late-2"]


async def test_a_full_mailbox_lets_other_names_in(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MAILBOX_SIGNALS", 100)
    async with Mesh(serving(count_until_end, tally)) as mesh:
        run = await mesh.start(tally, [0])
        await mesh.advance()
        for number in range(201):
            await run.signal("misspelt", number)
        await run.signal("text", "end")

        assert await run.result() == [0]
        assert [letter.failure.kind for letter in mesh.dead_letters].count("limit") == 1


@pytest.mark.parametrize("where", ["before it began", "in its mailbox"])
async def test_an_ask_that_has_not_reached_the_journal_hears_when_the_run_ends(where):
    async def workflow(ctx, _):
        await asyncio.sleep(60)

    async with Mesh(serving(workflow)) as mesh:
        delay, before = (600, 0) if where == "before it began" else (None, 100)
        run = await mesh.start(flow, "x", delay=delay, timeout=30)
        await mesh.advance()
        for number in range(before):
            await run.signal("go", number)
        answer_to = run._answer_to()
        await run._signal("go", None, answer_to)
        await run.cancel()
        replies = mesh._log.partition(mesh._log.topics.client_replies, answer_to.partition)

        for seconds in 0, 3 * 86_400:
            await mesh.advance(seconds)
            assert [Reply.parse(reply.value).failure.kind for reply in replies] == ["ended"]


@in_every_mode
@pytest.mark.parametrize("delay", [None, 3 * 86_400], ids=["unread", "put off"])
async def test_a_flood_that_comes_before_the_run_begins_is_kept_in_order(mode, delay):
    async with Mesh(counter(every=100), **mode) as mesh:
        run = await mesh.start(tally, [], delay=delay)
        for number in [*range(1, 121), 0]:
            await run.signal("add", number)

        assert (await run.result(), mesh.dead_letters) == ([*range(1, 121)], [])


async def test_a_flood_for_a_run_that_never_comes_becomes_dead_letters():
    async with Mesh(counter()) as mesh:
        for number in range(120):
            signal = Signal(capability="tally", call_id="absent", name="add", value=number)
            mesh._control("supervisor", 0, signal)
        await mesh.advance(86_000)
        assert not mesh.dead_letters

        await mesh.advance(1000)
        assert (len(mesh.dead_letters), rows(mesh, ("mail", "early"))) == (120, {})


async def test_an_old_keyed_run_gets_its_signals_without_dead_letters():
    async with Mesh(serving(count_until_end, tally, key=lambda _: "k")) as mesh:
        run = await mesh.start(tally, [0])
        await mesh.advance(30 * 86_400)
        for text in [*"a" * 150, "end"]:
            await run.signal("text", text)

        assert (await run.result(), mesh.dead_letters) == ([150], [])


async def test_an_input_that_does_not_fit_is_refused_where_it_is_given():
    async def workflow(ctx, text):
        ctx.continue_as_new(7)

    async with Mesh(serving(workflow)) as mesh:
        kind, message = await kind_of(mesh.call(flow, "x"))

    assert (kind, "the input of flow" in message) == ("invalid", True)


@pytest.mark.parametrize("mode", [{}, {"always_replay": True}])
async def test_big_inputs_and_signals_are_carried_over_and_can_be_queried(monkeypatch, mode):
    monkeypatch.setenv("CALLMESH_BLOBS", "memory")

    async def workflow(ctx, text):
        ctx.on_query("size", lambda: len(text))
        if text == "first":
            await ctx.receive("go")
            ctx.continue_as_new("x" * 2_000_000)
        big = await ctx.receive("big", str)
        await ctx.receive("end")
        return len(text) + len(big)

    async with Mesh(serving(workflow), **mode) as mesh:
        run = await mesh.start(flow, "first")
        await run.signal("big", "y" * 1_000_000)
        await run.signal("go")
        assert await run.query("size") == 2_000_000
        await run.signal("end")

        assert await run.result() == 3_000_000
