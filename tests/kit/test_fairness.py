"""Tenants and priorities take turns, wherever their work waits."""

import asyncio
import json
import random
from collections import Counter
from itertools import pairwise

import pytest

from callmesh import CallFailed, Capability, Retry, Service, Topic
from callmesh.core.node.node import Node
from callmesh.core.state.position import Position
from callmesh.core.state.turns import Holds, Share, Turns
from callmesh.protocol.records import Record
from callmesh.testing import Mesh
from kit.parts import echo, flow, serving, slow

work = Capability("work", str, str)
IN = Topic("in")

# Each makes the backlog wait somewhere else: in Kafka, or on disk for one reason or another.
every_layout = pytest.mark.parametrize(
    "layout",
    [{}, {"max_read_ahead": 20}, {"max_ahead_characters": 0}],
    ids=["in kafka", "crowded", "ragged"],
)


def tenant_of(text):
    return text.partition("-")[0]


class Desk:
    """`work` takes a second, and has one place. It is an agent, or a workflow."""

    def __init__(self, kind, layout=None, *, places=1, **options):
        self.began, self.running, self.most = [], Counter(), Counter()
        self.service = Service("desk", max_active_runs=places)
        self.mesh, self._kind = Mesh(), kind
        self.mesh._options |= {"agent_queue": 4, **(layout or {})}
        if kind == "agent":
            self.service.agent(work, concurrency=places, **options)(self._act)
        else:
            self.service.workflow(work, input=IN, **options)(self._call)

    async def __aenter__(self):
        await self.mesh.__aenter__()
        self.mesh.replace(echo, self._act)
        self.restart()
        return self

    async def __aexit__(self, *_):
        await self.mesh.__aexit__()

    def restart(self):
        self.mesh._crash("desk")
        self.mesh._launch(self.service, self.mesh._fake_loop)

    async def send(self, *texts, **options):
        for text in texts:
            if self._kind == "records":
                self.mesh.produce(IN, text, key=b"one partition")
            else:
                await self.mesh.start(work, text, id=text, **options)

    @property
    def order(self):
        return [text for text, _ in self.began]

    @property
    def tenants(self):
        return "".join(map(tenant_of, self.order))

    async def _call(self, ctx, text):
        return await ctx.call(echo, text)

    async def _act(self, ctx, text):
        tenant = tenant_of(text)
        self.began.append((text, self.mesh.now().timestamp()))
        self.running[tenant] += 1
        self.most[tenant] = max(self.most[tenant], self.running[tenant])
        try:
            return await asyncio.sleep(1, text)
        finally:
            self.running[tenant] -= 1


def many(tenant, count):
    return [f"{tenant}-{number}" for number in range(count)]


every_kind = pytest.mark.parametrize("kind", ["agent", "workflow", "records"])


@every_kind
@every_layout
async def test_a_call_passes_another_tenants_backlog(kind, layout):
    async with Desk(kind, layout, fair_by=tenant_of) as desk:
        await desk.send(*many("a", 700))
        await desk.mesh.advance(2.5)
        await desk.send("b-0")
        await desk.mesh.advance(1000)

        assert desk.order.index("b-0") <= 5
        assert sorted(desk.order) == sorted([*many("a", 700), "b-0"])


@every_kind
async def test_without_fair_by_it_waits_its_turn(kind):
    async with Desk(kind) as desk:
        await desk.send(*many("a", 50))
        await desk.mesh.advance(2.5)
        await desk.send("b-0")
        await desk.mesh.advance(1000)

        assert desk.order.index("b-0") > 20


@every_kind
@every_layout
async def test_tenants_with_backlogs_get_equal_turns(kind, layout):
    async with Desk(kind, layout, fair_by=tenant_of) as desk:
        await desk.send(*many("a", 200), *many("b", 100), *many("c", 60))
        await desk.mesh.advance(1000)

        assert all(38 <= desk.tenants[20:140].count(tenant) <= 42 for tenant in "abc")


async def test_a_backlog_that_takes_turns_stays_in_kafka():
    async with Desk("workflow", fair_by=tenant_of) as desk:
        await desk.send(*many("a", 300), *many("b", 300))
        await desk.mesh.advance(100)

        assert len(desk.mesh._work()) == 1


@every_kind
@every_layout
async def test_each_record_is_taken_once_through_kills(kind, layout):
    chance = random.Random(7)
    texts = [f"{chance.choice('aaaaaabbc')}-{number}" for number in range(150)]
    # With so short a window, only the offsets can keep a record from running again.
    async with Desk(kind, layout | {"duplicate_window": 1}, fair_by=tenant_of) as desk:
        await desk.send(*texts)
        for _ in range(20):
            await desk.mesh.advance(5.25)
            desk.mesh._workers["desk"].host.core.release(desk.mesh._log.now)
            desk.mesh._workers["desk"].host.cut_and_commit()
            desk.restart()
        await desk.mesh.advance(1000)

        ended = [e for e in desk.mesh.events if e.kind == "ended" and e.capability == "work"]
        assert sorted(event.output.strip('"') for event in ended) == sorted(texts)


async def test_records_that_were_taken_out_of_order_start_nothing_when_offsets_expire():
    async with Desk("records", {"duplicate_window": 1}, fair_by=tenant_of) as desk:
        await desk.send(*many("a", 40), *many("b", 10), *many("a2", 3))
        await desk.mesh.advance(1000)
        log = desk.mesh._log
        log.committed = {place: at for place, at in log.committed.items() if place[1] != "in"}
        desk.restart()
        await desk.mesh.advance(1000)

        assert len(desk.order) == len(set(desk.order)) == 53


@pytest.mark.parametrize("kind", ["workflow", "records"])
@every_layout
async def test_the_runs_of_one_key_keep_their_order_whatever_their_share(kind, layout):
    chance = random.Random(3)
    texts = [f"{chance.choice('aaab')}-{number}-{chance.choice('xyz')}" for number in range(120)]
    options = {"key": lambda text: text[-1], "priority": lambda text: "urgent" * ("7" in text)}
    async with Desk(kind, layout, fair_by=tenant_of, **options) as desk:
        await desk.send(*texts)
        await desk.mesh.advance(1000)

    for key in "xyz":
        assert [t for t in desk.order if t[-1] == key] == [t for t in texts if t[-1] == key]


async def test_a_run_that_is_put_off_does_not_overtake_an_earlier_one_on_its_key():
    async with Desk("workflow", fair_by=tenant_of, key=lambda text: "k") as desk:
        desk.mesh._crash("desk")
        await desk.send("a-first")
        await desk.send("a-second", delay=1)
        desk.mesh._log.now += 2
        desk.restart()
        await desk.mesh.advance(10)

        assert desk.order == ["a-first", "a-second"]


async def test_a_big_input_has_its_tenant_and_keeps_its_place_on_its_key(monkeypatch):
    monkeypatch.setenv("CALLMESH_BLOBS", "memory")
    big = "b-" + "x" * 1_000_000
    async with Desk("workflow", fair_by=tenant_of, key=lambda text: "k") as desk:
        for number, text in enumerate([*many("a", 5), big, "c-0"]):
            await desk.mesh.start(work, text, id=f"run-{number}")
        await desk.mesh.advance(5.5)
        assert [view.row.request.tenant for view in desk.mesh._work()] == ["b"]
        await desk.mesh.advance(100)

        assert desk.tenants == "aaaaabc"


@every_kind
async def test_tenants_at_their_limit_keep_to_their_turns(kind):
    async with Desk(kind, places=4, fair_by=tenant_of, tenant_concurrency=2) as desk:
        await desk.send(*many("a", 100), *many("c", 100), priority="high")
        await desk.mesh.advance(2.5)
        await desk.send("b-0")
        await desk.mesh.advance(100)

        assert desk.order.index("b-0") < 30


@pytest.mark.parametrize("kind", ["agent", "workflow"])
async def test_a_tenant_keeps_to_its_concurrency_and_holds_up_nobody(kind):
    async with Desk(kind, places=10, fair_by=tenant_of, tenant_concurrency=2) as desk:
        await desk.send(*many("a", 600), *many("b", 4))
        await desk.mesh.advance(1.5)
        assert Counter(desk.tenants) == {"a": 4, "b": 4}
        await desk.mesh.advance(298)

        assert (desk.most, len(desk.order)) == ({"a": 2, "b": 2}, 604)


@every_kind
@every_layout
async def test_a_tenant_keeps_to_its_rate_and_holds_up_nobody(kind, layout):
    async with Desk(kind, layout, places=10, fair_by=tenant_of, tenant_rate="6/min") as desk:
        await desk.send(*many("a", 60), *many("b", 3))
        await desk.mesh.advance(25)
        assert Counter(desk.tenants) == {"a": 3, "b": 3}
        await desk.mesh.advance(1000)

        times = [at for text, at in desk.began if text[0] == "a"]
        assert [round(later - earlier) for earlier, later in pairwise(times)] == [10] * 59


async def test_sleepers_that_wake_together_keep_to_their_tenants_concurrency():
    running = Counter()

    async def workflow(ctx, text):
        await asyncio.sleep(100)
        return await ctx.call(echo, text)

    async def count(ctx, text):
        running["now"] += 1
        running["most"] = max(running["most"], running["now"])
        await asyncio.sleep(1)
        running["now"] -= 1
        return text

    service = serving(workflow, fair_by=tenant_of, tenant_concurrency=2)
    async with Mesh(service, always_replay=True) as mesh:
        mesh.replace(echo, count)
        runs = [await mesh.start(flow, text) for text in many("a", 20)]

        assert [await run.result() for run in runs] == many("a", 20)
        assert running["most"] == 2


async def test_a_workflow_that_calls_itself_at_its_tenants_limit_still_ends():
    async def workflow(ctx, text):
        return text if len(text) > 4 else await ctx.call(flow, text + "x")

    async with Mesh(serving(workflow, fair_by=tenant_of, tenant_concurrency=1)) as mesh:
        runs = [await mesh.start(flow, text) for text in many("a", 3)]

        assert [await run.result() for run in runs] == ["a-0xx", "a-1xx", "a-2xx"]


@pytest.mark.parametrize("is_local", [True, False])
async def test_a_runs_calls_take_turns_at_an_agent(is_local):
    async def fan_out(ctx, tenant):
        await asyncio.gather(*(ctx.call(work, text) for text in many(tenant, 100)))

    async with Desk("agent", fair_by=tenant_of) as desk:
        service = desk.service if is_local else Service("supervisor")
        service.max_active_runs = 10
        service.workflow(flow)(fan_out)
        desk.restart() if is_local else await desk.mesh.restart(service)
        await desk.mesh.start(flow, "a")
        await desk.mesh.advance(2.5)
        await desk.mesh.call(flow, "b")

        assert 18 <= desk.tenants[10:50].count("b") <= 22


async def test_more_tenants_than_a_line_has_shares_all_get_served():
    layout = {"max_shares": 3, "max_read_ahead": 2}
    texts = [f"{number % 20}-{number}" for number in range(100)]
    async with Desk("workflow", layout, fair_by=tenant_of, tenant_rate="1/min") as desk:
        await desk.send(*texts)
        await desk.mesh.advance(3)
        desk.restart()
        await desk.mesh.advance(1000)

        assert sorted(desk.order) == sorted(texts)


@pytest.mark.parametrize("kind", ["agent", "workflow"])
async def test_a_function_that_fails_fails_only_its_own_call(kind):
    async with Desk(kind, fair_by=lambda text: int(text) or None) as desk:
        with pytest.raises(CallFailed, match="the fair_by function failed") as failed:
            await desk.mesh.call(work, "one")

        assert failed.value.kind == "invalid"
        assert [await desk.mesh.call(work, text) for text in "01"] == ["0", "1"]


async def test_a_worker_says_what_each_tenant_has_waiting():
    async with Desk(
        "workflow", {"max_read_ahead": 20}, places=9, fair_by=tenant_of, tenant_concurrency=2
    ) as desk:
        await desk.send(*many("a", 50), "b-0")
        await desk.mesh.advance(0.5)
        loads = desk.mesh._workers["desk"].host.core._standing().tenants

    assert [(t.tenant, t.running, t.waiting, t.is_limited) for t in loads] == [
        ("a", 2, 48, True),
        ("b", 1, 0, False),
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tenant_rate": "1/s"}, "give fair_by too"),
        ({"fair_by": "customer"}, "must be a function"),
        ({"fair_by": str, "tenant_concurrency": 0}, "tenant_concurrency must be"),
        ({"fair_by": str, "tenant_rate": "fast"}, "rate must look like"),
        ({"priority": "high"}, "must be a function"),
    ],
)
def test_a_bad_declaration_is_refused(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Service("desk").workflow(work, **options)


# Priorities.


@pytest.mark.parametrize("kind", ["agent", "workflow"])
@pytest.mark.parametrize("has_neighbour", [False, True], ids=["in kafka", "on disk"])
async def test_a_priority_gets_more_turns_and_starves_nobody(kind, has_neighbour):
    desk = Desk(kind)
    if has_neighbour:  # so the requests topic is read on
        desk.service.agent(Capability("other", str, str))(slow(1))
    async with desk:
        await desk.send(*many("l", 100), priority="low")
        await desk.send(*many("n", 100))
        await desk.send(*many("u", 400), priority="urgent")
        await desk.mesh.advance(1000)

    turns = Counter(desk.tenants[60 : 60 + 3 * 69])
    assert dict(turns) == pytest.approx({"u": 192, "n": 12, "l": 3}, abs=1)
    assert len(desk.order) == 600


@pytest.mark.parametrize("kind", ["agent", "workflow"])
async def test_an_urgent_call_goes_next(kind):
    async with Desk(kind) as desk:
        await desk.send(*many("n", 500))
        await desk.mesh.advance(2.5)
        await desk.send("u-0", priority="urgent")
        await desk.mesh.advance(10)

        assert desk.order.index("u-0") <= 4


async def test_an_urgent_call_to_a_keyed_workflow_passes_other_keys():
    async with Desk("workflow", key=lambda text: text) as desk:
        await desk.send(*many("n", 300))
        await desk.mesh.advance(2.5)
        await desk.send("u-0", priority="urgent")
        await desk.mesh.advance(400)

        assert (desk.order.index("u-0"), len(desk.order)) == (3, 301)


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("key", [None, lambda text: text], ids=["unkeyed", "keyed"])
async def test_a_call_that_waits_in_kafka_can_be_cancelled_and_paused(key, is_restarted):
    async with Desk("workflow", {"duplicate_window": 5}, fair_by=tenant_of, key=key) as desk:
        await desk.send(*many("a", 30))
        cancelled, paused = [await desk.mesh.start(work, text) for text in ("a-x", "a-y")]
        await desk.mesh.advance(1)
        await cancelled.cancel()
        await paused.pause()
        if is_restarted:
            desk.restart()
        await desk.mesh.advance(3)
        assert (cancelled.status, paused.status) == ("cancelled", "paused")

        await desk.mesh.advance(100)
        assert set(desk.order) == set(many("a", 30))


async def test_sleepers_that_wake_from_disk_let_another_tenant_in():
    async def workflow(ctx, text):
        await asyncio.sleep(10 * (tenant_of(text) == "a"))
        return await ctx.call(echo, text)

    service, mesh = Service("desk", max_active_runs=1), Mesh(always_replay=True)
    service.workflow(work, fair_by=tenant_of)(workflow)
    async with mesh:
        mesh.replace(echo, slow(1))
        await mesh.restart(service)
        for text in many("a", 100):
            await mesh.start(work, text)
        await mesh.advance(15.5)
        await mesh.call(work, "b-0")

        assert mesh.requests(echo).index("b-0") < 12


async def test_a_neighbour_without_fair_by_does_not_always_go_first():
    began = []

    async def note(ctx, text):
        began.append(text)
        return text

    service = Service("desk")
    service.workflow(work, fair_by=tenant_of)(note)
    service.workflow(flow)(note)
    async with Mesh(service) as mesh:
        for text in many("plain", 300):
            await mesh.start(flow, text)
        await mesh.call(work, "fair-0")

        assert began.index("fair-0") < 3


async def test_a_key_on_two_partitions_keeps_the_ranges_within_their_bound(monkeypatch):
    lengths, cut = [], Node.cut

    def measure(node, now):
        transaction = cut(node, now)
        lengths.extend(map(len, transaction.ahead.values()))
        return transaction

    monkeypatch.setattr(Node, "cut", measure)

    async def put(partition, texts):
        log.append(Record("in", partition, None, json.dumps(text).encode()) for text in texts)
        await desk.mesh.advance(0.01)

    options = {"tenant_rate": "1/min", "key": lambda text: "a" if text[0] == "a" else text}
    async with Desk("records", places=10, fair_by=tenant_of, **options) as desk:
        log = desk.mesh._log
        await put(1, [f"{tenant}-{n}" for n in range(4000) for tenant in "ac"])
        await put(0, ["a-last", *(text for n in range(2000) for text in (f"d-{n}", f"b{n}-0"))])

        assert 0 < max(lengths) < 4000


async def test_a_worker_warns_when_two_workflows_read_the_topic_that_should_take_turns(caplog):
    desk = Desk("records", fair_by=tenant_of)
    desk.service.workflow(flow, input=IN)(desk._call)
    async with desk:
        await desk.mesh.advance()

    assert "several workflows read in" in caplog.text


async def test_a_workflow_gives_its_records_their_priority():
    async with Desk("records", priority=lambda text: "urgent" if text[0] == "u" else None) as desk:
        await desk.send(*many("n", 3000), "u-0")
        await desk.mesh.advance(10)

        assert desk.order.index("u-0") <= 2


async def test_calls_inherit_their_runs_priority():
    child = Capability("child", str, str)

    async def parent(ctx, text):
        ctx.start(echo, "detached", detach=True)
        await ctx.call(echo, "own", priority="low")
        return await ctx.call(child, "child")

    async def below(ctx, text):
        return await ctx.call(echo, "grandchild")

    services = serving(parent), serving(below, child, "crew", priority=lambda text: "low")
    async with Mesh(*services) as mesh:
        mesh.replace(echo, slow(1))
        await mesh.call(flow, "x", priority="high")
        with pytest.raises(ValueError, match="priority must be"):
            await mesh.call(flow, "x", priority=1)
        requests = (
            r.value for r in mesh._log.in_order if r.topic.endswith((".requests", ".control"))
        )

        assert {m["input"]: m["priority"] for m in map(json.loads, requests)} == {
            "x": "high",
            "detached": "high",
            "own": "low",
            "child": "high",
            "grandchild": "high",
        }


def test_a_share_that_is_released_while_another_is_being_served_keeps_its_turn():
    holds, held, other = Holds(), Share("held"), Share("other")
    turns = Turns("work", holds)
    turns.add(held)
    turns.add(other)
    assert turns.first(lambda share: share == held) == other
    holds.release("work", "held")  # as when a look for room finds its line on disk empty
    turns.note_served(other)

    assert turns.first() == held


@pytest.mark.parametrize("seed", range(20))
def test_a_position_has_just_what_was_taken_and_survives_its_text(seed):
    chance = random.Random(seed)
    offsets = sorted(chance.sample(range(100, 400), 150))
    starts = dict(zip(offsets, [100, *(offset + 1 for offset in offsets)], strict=False))
    position, waiting = Position(100), [*offsets]
    while waiting:
        taken = waiting.pop(chance.randrange(len(waiting)))
        if waiting and waiting[0] < taken:
            position.take_ahead(starts[taken], taken + 1)
        else:
            position.move_to(starts[waiting[0]] if waiting else offsets[-1] + 1)
        position = Position(position.offset, position.ahead)

        assert [offset for offset in offsets if not position.has_taken(offset)] == waiting
        assert len(position.ahead) <= position.most_characters
    assert (position.offset, position.ahead) == (offsets[-1] + 1, "")


async def test_a_redriven_call_whose_steps_are_in_its_worker_still_has_its_tenant():
    service, places = Service("desk"), []

    @service.agent(work, fair_by=tenant_of, tenant_concurrency=1)
    async def act(ctx, text):
        await ctx.step("first", lambda: asyncio.sleep(0))
        places.append(dict(mesh._workers["desk"].host.core._world.tenants.running))
        return text if len(places) > 1 else 1 / 0

    @service.workflow(flow)
    async def run(ctx, text):
        return await ctx.call(work, text, retry=Retry(attempts=1, on_exhausted="hold"))

    async with Mesh(service) as mesh:
        await mesh.start(flow, "a-0")
        await mesh.advance(1)
        mesh.redrive(*mesh.dead_letters)
        await mesh.advance(1)

    assert places == [{("work", "a"): 1}] * 2
