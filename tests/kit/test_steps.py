"""`ctx.step`: what is kept, for how long, and what changed code is told."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import partial

import pytest
from pydantic import BaseModel, SecretStr

from callmesh import CallFailed, Capability, Retry, Service, TerminalError, Unavailable
from callmesh.protocol import limits
from callmesh.testing import Mesh
from callmesh.testing.host import MemoryHost
from callmesh.views.tree import call_tree

work, boss = Capability("work", str, str), Capability("boss", str, str)
spent = Capability("spent", str, dict[str, float])
PATHS = "from a client", "in the run's worker", "across Kafka"


class Quote(BaseModel):
    day: date
    pence: int


def serving(handler, **options):
    service = Service("tools")
    service.agent(work, **options)(handler)
    return service


def on_path(path, handler, options=None, **call):
    """The services, and what to call."""
    tools = serving(handler, **options or {})
    if path == "from a client":
        return [tools], work
    desk = tools if path == "in the run's worker" else Service("desk")

    @desk.workflow(boss)
    async def run(ctx, text):
        return await ctx.call(work, text, **call)

    return [*{tools, desk}], boss


def steps_in(mesh):
    return [key for _, _, rows in mesh._tables() for key in rows if key.startswith("step/")]


class Effects(Counter):
    def do(self, name, failures=0):
        self[name] += 1
        if self[name] <= failures:
            raise ConnectionError(f"{name} broke")
        return f"{name}{self[name]}"


@pytest.fixture
def effects():
    return Effects()


async def across_a_deploy(old, new):
    """The old handler takes its steps, and the new one finds them."""

    async def interrupted(ctx, text):
        await old(ctx)
        raise Unavailable(retry_after=60)

    async def resumed(ctx, text):
        return repr(await new(ctx))

    async with Mesh(serving(interrupted)) as mesh:
        call = await mesh.start(work, "x")
        await mesh.advance(1)
        await mesh.restart(serving(resumed))
        return await call.result()


@pytest.mark.parametrize("always_crash", [False, True])
@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("path", PATHS)
async def test_a_finished_step_is_not_run_again(effects, path, read_only, always_crash):
    async def handler(ctx, text):
        done = [await ctx.step(name, partial(effects.do, name)) for name in "aba"]
        return " ".join([*done, await ctx.step("c", partial(effects.do, "c", failures=2))])

    services, entry = on_path(path, handler, {"read_only": read_only})
    async with Mesh(*services, always_crash=always_crash) as mesh:
        assert await mesh.call(entry, "x") == "a1 b1 a2 c3"
        await mesh.advance()
        assert steps_in(mesh) == []


async def test_the_kit_crashes_after_every_step(effects):
    async def handler(ctx, text):
        effects.do("start")
        for name in "abc":
            await ctx.step(name, partial(effects.do, name))
        return "done"

    async with Mesh(serving(handler), always_crash=True) as mesh:
        await mesh.call(work, "x")
    assert effects == {"start": 4, "a": 1, "b": 1, "c": 1}


async def test_a_step_is_committed_before_it_returns():
    async def handler(ctx, text):
        await ctx.step("a", lambda: "kept")
        records = mesh._log.read(mesh._log.topics.of("tools", "state"))
        return str(sum(record.key.startswith(b"step/") for record in records))

    async with Mesh(serving(handler)) as mesh:
        assert await mesh.call(work, "x") == "1"


@pytest.mark.parametrize("ending", ["terminal", "error", "cancelled", "timeout"])
@pytest.mark.parametrize("path", PATHS)
async def test_steps_go_however_the_call_ends(path, ending):
    async def handler(ctx, text):
        await ctx.step("a", lambda: 1)
        raise {"terminal": TerminalError(), "error": OSError()}.get(ending, Unavailable())

    services, entry = on_path(path, handler)
    async with Mesh(*services) as mesh:
        call = await mesh.start(entry, "x", timeout=60)
        if ending == "cancelled":
            await mesh.advance(1)
            assert steps_in(mesh)
            await call.cancel()
        with pytest.raises(CallFailed) as failure:
            await call.result()
        await mesh.advance(1)
        assert (failure.value.kind, steps_in(mesh)) == (ending, [])


@pytest.mark.parametrize("path", PATHS[1:])
async def test_a_held_call_keeps_its_steps_until_its_redrive(effects, path):
    async def handler(ctx, text):
        return await ctx.step("a", partial(effects.do, "a")) + effects.do("b", failures=1)

    services, entry = on_path(path, handler, retry=Retry(attempts=1, on_exhausted="hold"))
    async with Mesh(*services, always_replay=True) as mesh:
        call = await mesh.start(entry, "x")
        await mesh.advance(7 * 86_400)
        mesh.redrive(*mesh.dead_letters)
        assert await call.result() == "a1b2"


async def test_steps_expire_if_their_caller_never_comes_back():
    async def handler(ctx, text):
        await ctx.step("a", lambda: 1)
        raise OSError

    services, entry = on_path("across Kafka", handler, retry=Retry(attempts=1, on_exhausted="hold"))
    async with Mesh(*services) as mesh:
        await mesh.start(entry, "x")
        await mesh.advance(29 * 86_400)
        assert steps_in(mesh)
        await mesh.advance(2 * 86_400)
        assert steps_in(mesh) == []


async def test_a_fallback_does_not_get_the_first_agents_steps():
    async def first(ctx, text):
        await ctx.step("a", partial(str, "first"))
        raise OSError

    spare = Capability("spare", str, str)
    (service,), entry = on_path("in the run's worker", first, fallback=[spare])
    service.agent(spare)(lambda ctx, text: ctx.step_sync("a", partial(str, "spare")))
    async with Mesh(service) as mesh:
        assert (await mesh.call(entry, "x"), steps_in(mesh)) == ("spare", [])


async def test_a_step_has_the_type_of_its_function_or_the_one_given():
    quote = Quote(day=date(2026, 1, 2), pence=5)

    async def annotated() -> Quote:
        return quote

    def quoted(pence) -> "list[Quote]":
        return [quote] * pence

    async def take(ctx):
        return [
            await ctx.step("a", annotated),
            await ctx.step("b", partial(quoted, 1)),
            await ctx.step("c", lambda: (quote.day, 1), returns=tuple[date, int]),
            await ctx.step("d", lambda: {"plain": [1, None]}),
        ]

    wanted = [quote, [quote], (quote.day, 1), {"plain": [1, None]}]
    assert await across_a_deploy(take, take) == repr(wanted)


@pytest.mark.parametrize(
    ("name", "function", "options", "problem"),
    [
        ("a", lambda: Quote(day=date.min, pence=1), {}, "Annotate its function's result"),
        ("a", lambda: (1, 2), {}, "Annotate its function's result"),
        ("a", lambda: float("nan"), {}, "result of step 'a'"),
        ("a", lambda: "x", {"returns": int}, "result of step 'a'"),
        ("a", lambda: "x" * 900_001, {}, r"\(limit\).*the limit is 900,000"),
        ("a", lambda: 1 / 0, {"returns": asyncio.Lock}, "type of step 'a' cannot be stored"),
        ("a", "no function", {}, "needs a function"),
        ("", lambda: 1, {}, "name must be text"),
    ],
)
async def test_what_cannot_be_kept_is_refused(name, function, options, problem):
    async def handler(ctx, text):
        await ctx.step(name, function, **options)

    async with Mesh(serving(handler)) as mesh:
        with pytest.raises(CallFailed, match=problem):
            await mesh.call(work, "x")
        assert [event.attempt for event in mesh.events if event.kind == "started"] == [1]


@pytest.mark.parametrize(
    ("limit", "value", "problem"),
    [("MAX_STEPS", 3, "has taken 3 steps"), ("MAX_BYTES_OF_STEPS", 5000, "the limit is 5,000")],
)
async def test_a_call_has_only_so_many_steps(monkeypatch, limit, value, problem):
    monkeypatch.setattr(f"callmesh.step_log.{limit}", value)

    async def handler(ctx, text):
        while True:
            await ctx.step("a", lambda: "x" * 1000)

    async with Mesh(serving(handler), always_crash=True) as mesh:
        with pytest.raises(CallFailed, match=problem):
            await mesh.call(work, "x")


async def test_the_biggest_step_fits_in_a_record():
    async def handler(ctx, text):
        def talk():
            for _ in range(100):
                ctx.progress('"' * 1000)
            return "x" * (limits.MAX_VALUE_BYTES - 2)

        return str(len(await ctx.step("\N{GRINNING FACE}" * 256, talk)))

    async with Mesh(serving(handler)) as mesh:
        await mesh.call(work, "x")
        assert max(record.size for record in mesh._log.in_order) < limits.MAX_RECORD_BYTES


async def test_many_big_steps_at_once_take_several_transactions():
    async def handler(ctx, text):
        steps = [ctx.step("a", lambda: "x" * 800_000) for _ in range(30)]
        return str(len(await asyncio.gather(*steps)))

    sizes, commit = [], MemoryHost.commit
    async with Mesh(serving(handler)) as mesh:
        host = mesh._workers["tools"].host
        host.commit = lambda batch: sizes.append(batch.size) or commit(host, batch)
        assert await mesh.call(work, "x") == "30"
    assert 8_000_000 < max(sizes) < 9_000_000


async def test_a_step_that_runs_beside_a_failure_may_finish(effects):
    async def slow():
        await asyncio.sleep(0.02)
        return effects.do("slow")

    async def handler(ctx, text):
        steps = ctx.step("slow", slow), ctx.step("bad", partial(effects.do, "bad", failures=1))
        return " ".join(await asyncio.gather(*steps))

    async with Mesh(serving(handler)) as mesh:
        assert await mesh.call(work, "x") == "slow1 bad2"


async def test_replayed_steps_end_in_their_first_order():
    orders = []

    async def take(ctx):
        async def after(seconds):
            await asyncio.sleep(seconds)
            return seconds

        steps = [ctx.step("wait", partial(after, seconds)) for seconds in (0.04, 0, 0.02)]
        ended = asyncio.as_completed([asyncio.ensure_future(step) for step in steps])
        orders.append([await each for each in ended])

    await across_a_deploy(take, take)
    assert orders[0] == orders[1]


async def test_two_tasks_may_not_share_a_name():
    async def handler(ctx, text):
        async def square(number):
            return await ctx.step("square", lambda: number * number)

        await asyncio.gather(square(2), square(3))

    async with Mesh(serving(handler)) as mesh:
        with pytest.raises(CallFailed, match="two tasks or threads take a step named 'square'"):
            await mesh.call(work, "x")


async def test_a_step_inside_another_has_its_own_names(effects):
    async def handler(ctx, text):
        async def outer():
            return await ctx.step("inner", partial(effects.do, "inner"))

        done = [await ctx.step("outer", outer), await ctx.step("outer", outer), await outer()]
        return " ".join(done)

    async with Mesh(serving(handler), always_crash=True) as mesh:
        assert await mesh.call(work, "x") == "inner1 inner2 inner3"


async def test_each_step_has_an_id_that_lasts(effects):
    ids = []

    async def handler(ctx, text):
        def charge():
            ids.append(ctx.step_id)
            effects.do(f"{text} {len(set(ids))}", failures=1)

        await ctx.step("charge", charge)
        await ctx.step("charge", charge)
        with pytest.raises(TerminalError, match="only inside a step"):
            ctx.step_id  # noqa: B018
        return "done"

    async with Mesh(serving(handler)) as mesh:
        await mesh.call(work, "one")
        await mesh.call(work, "two")
    assert list(Counter(ids).values()) == [2] * 4


@pytest.mark.parametrize("method", ["step", "step_sync"])
async def test_a_plain_handler_takes_steps_from_its_threads(effects, method):
    async def from_the_loop():
        return effects.do("async")

    def handler(ctx, text):
        step = getattr(ctx, method)
        with ThreadPoolExecutor() as pool:
            done = [*pool.map(lambda name: step(name, partial(effects.do, name)), "abc")]
        return " ".join([*done, step("async", from_the_loop), effects.do("end", failures=1)])

    async with Mesh(serving(handler)) as mesh:
        assert await mesh.call(work, "x") == "a1 b1 c1 async1 end2"


async def test_a_cancelled_thread_takes_no_further_step():
    ended = asyncio.Event()
    loop = asyncio.get_running_loop()

    def handler(ctx, text):
        try:
            while True:
                ctx.step_sync("a", lambda: 1)
        finally:
            loop.call_soon_threadsafe(ended.set)

    async with Mesh(serving(handler)) as mesh:
        call = await mesh.start(work, "x")
        await mesh._run(lambda: bool(steps_in(mesh)), None)
        await call.cancel()
        await mesh.advance()
        await ended.wait()
        assert (call.status, steps_in(mesh)) == ("cancelled", [])


async def test_where_there_are_no_steps_the_error_says_why():
    async def blocking(ctx, text):
        return ctx.step_sync("a", str)

    async def in_a_batch(ctx, texts):
        return [await ctx.calls[0].step("a", str)]

    batches = Service("tools")
    batches.batch(work)(in_a_batch)
    for service, options, problem in (
        (serving(blocking), {}, "would block the worker"),
        (batches, {}, "a batch cannot take steps"),
        (serving(blocking), {"has_history": False}, "provision --upgrade"),
    ):
        mesh = Mesh(service)
        mesh._options |= options
        async with mesh:
            with pytest.raises(CallFailed, match=problem):
                await mesh.call(work, "x")


class Wider(Quote):
    note: str = ""


class Narrower(BaseModel):
    day: date


def quote():
    return {"day": "2026-01-02", "pence": 5}


@pytest.mark.parametrize(
    ("before", "after"), [(Quote, Narrower), (Quote, int), (Quote, dict[str, str])]
)
async def test_a_step_whose_type_has_changed_gives_no_wrong_value(before, after):
    with pytest.raises(CallFailed, match=r"code has changed.*'a' now has another type"):
        await across_a_deploy(
            lambda ctx: ctx.step("a", quote, returns=before),
            lambda ctx: ctx.step("a", quote, returns=after),
        )


async def test_stored_text_does_not_become_a_number():
    with pytest.raises(CallFailed, match="would lose a part, or be converted"):
        await across_a_deploy(
            lambda ctx: ctx.step("a", partial(str, 5)),
            lambda ctx: ctx.step("a", partial(str, 5), returns=int),
        )


async def test_a_type_can_gain_a_field_and_steps_can_come_and_go(effects):
    async def old(ctx):
        await ctx.step("dropped", str)
        await ctx.step("a", quote, returns=Quote)

    async def new(ctx):
        await ctx.step("added", partial(effects.do, "added"))
        return await ctx.step("a", quote, returns=Wider)

    assert await across_a_deploy(old, new) == repr(Wider(**quote()))
    assert effects == {"added": 1}


async def test_a_step_put_before_another_of_its_name_does_not_get_that_result():
    async def old(ctx):
        await ctx.step("model", lambda: str.upper("classify"))

    async def new(ctx):
        await ctx.step("model", lambda: str.upper("translate"))

    with pytest.raises(CallFailed, match=r"code has changed.*'model' had another function"):
        await across_a_deploy(old, new)


@pytest.mark.parametrize("bind", [lambda word: partial(str.upper, word), lambda word: lambda: word])
async def test_a_repeated_name_whose_arguments_have_shifted_is_an_error(bind):
    def taking(*words):
        async def take(ctx):
            return [await ctx.step("model", bind(word)) for word in words]

        return take

    for old in ["classify"], ["classify", "draft"]:
        with pytest.raises(CallFailed, match="'model' now come with other arguments"):
            await across_a_deploy(taking(*old), taking("translate", *old))


async def test_a_name_that_is_used_once_may_have_a_fresh_argument():
    async def take(ctx):
        return await ctx.step("call", partial(str, f"token {ctx._request.waits}"))

    assert await across_a_deploy(take, take) == "'token 0'"


async def test_long_names_that_differ_only_at_their_ends_are_two_steps():
    async def take(ctx):
        return [await ctx.step("要約" * 60 + end, partial(str, end)) for end in "ab"]

    assert await across_a_deploy(take, take) == "['a', 'b']"


async def test_a_pools_thread_may_not_repeat_a_name():
    async def handler(ctx, text):
        with ThreadPoolExecutor(1) as pool:
            for _ in range(2):
                await asyncio.get_running_loop().run_in_executor(pool, ctx.step_sync, "fetch", str)

    async with Mesh(serving(handler)) as mesh:
        with pytest.raises(CallFailed, match="two tasks or threads"):
            await mesh.call(work, "x")


async def test_a_step_that_waits_for_one_that_failed_does_not_hide_the_error(effects):
    async def handler(ctx, text):
        failing = ctx.step("producer", partial(effects.do, "producer", failures=1))
        await asyncio.gather(ctx.step("consumer", asyncio.Event().wait), failing)

    async with Mesh(serving(handler, attempt_timeout=1)) as mesh:
        with pytest.raises(CallFailed, match="producer broke"):
            await mesh.call(work, "x", retry=Retry(attempts=1))


@pytest.mark.parametrize("always_crash", [False, True])
@pytest.mark.parametrize("remote", [False, True])
async def test_what_a_step_spent_is_counted_once(effects, remote, always_crash):
    async def handler(ctx, text):
        await ctx.step("a", partial(ctx.spend, tokens=100))
        await ctx.step("b", partial(ctx.spend, tokens=20))
        ctx.spend(tokens=3)
        return effects.do("end", failures=1)

    tools = serving(handler)
    desk = Service("desk") if remote else tools

    @desk.workflow(spent)
    async def run(ctx, text):
        await ctx.call(work, text)
        return ctx.usage

    async with Mesh(*{tools, desk}, always_crash=always_crash) as mesh:
        assert await mesh.call(spent, "x") == {"tokens": 126}


async def test_the_timeline_shows_steps_and_hides_their_secrets(effects):
    class Login(BaseModel):
        token: SecretStr

    async def handler(ctx, text):
        def log_in() -> Login:
            ctx.progress("logging in")
            return Login(token="hunter2-hunter2")

        login = await ctx.step("log in", log_in)
        secret = login.token.get_secret_value()
        if ctx.attempt == 2:
            await ctx.step("echo", lambda: "x" * 1990 + secret)
        return effects.do("end", failures=1) + str(len(secret))

    async with Mesh(serving(handler)) as mesh:
        assert await mesh.call(work, "x") == "end215"
    shown = [e for e in mesh.events if e.kind in ("step", "progress")]
    assert [(e.attempt, e.text) for e in shown] == [
        *[(1, "logging in"), (1, "log in")],
        *[(2, "logging in"), (2, "log in"), (2, "echo")],
    ]
    assert (list(shown[1].data), shown[3].data) == (["seconds"], {"replayed": True})
    assert call_tree(shown[0].call_id, mesh.events).steps == ["log in", "echo"]
    assert not any("hunter" in (event.output or "") for event in shown)


async def test_a_stand_in_takes_steps_too(effects):
    async def stand_in(ctx, text):
        return await ctx.step("a", partial(effects.do, "a")) + effects.do("b", failures=1)

    async with Mesh(always_crash=False) as mesh:
        mesh.replace(work, stand_in)
        assert await mesh.call(work, "x") == "a1b2"
