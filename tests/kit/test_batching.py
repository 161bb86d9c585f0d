"""What a worker pays for by the batch: partitions written, commits, and its store."""

import asyncio

import pytest

from callmesh import Service
from callmesh.core import outside
from callmesh.core.node.pacing import LAZY_SECONDS, Pacing
from callmesh.core.state.carriers import Carriers, Loose, carried_for
from callmesh.core.state.table import STORE_LAG_SECONDS
from callmesh.protocol.headers import FOR_PARTITION, ReplyAddress
from callmesh.protocol.messages import Outcome, Reply, Request
from callmesh.protocol.names import Topics
from callmesh.protocol.records import Record
from callmesh.testing.host import MemoryHost
from callmesh.testing.log import MemoryLog
from kit.desk import Desk
from kit.parts import echo, flow, serving

TOPICS = Topics("test")
REQUESTS = TOPICS.of("tools", "requests")


def bundled(*records, age=0.0):
    carriers = Carriers()
    carriers.note("tools", [1, 3, 5], at=100.0)
    carriers.note("tools", [0, 2], at=100.0)
    sent = carriers.bundle(list(records), TOPICS, 100.0 + age)
    return [(record.partition, carried_for(record, 6)) for record in sent]


def loose(*partitions):
    return [Loose(REQUESTS, partition, b"key", b"value") for partition in partitions]


def test_several_records_for_one_worker_go_to_its_lowest_partition():
    assert bundled(*loose(5, 1, 3, 2, 4)) == [(1, 5), (1, None), (1, 3), (2, None), (4, None)]


def test_no_record_is_carried_if_its_order_matters_or_the_heartbeat_is_old():
    ordered = [Record(*record) for record in loose(3, 5)]
    assert bundled(*ordered) == bundled(*loose(3, 5), age=5) == [(3, None), (5, None)]


@pytest.mark.parametrize("text", [b"", b"-1", b"6", b"x", b"9" * 5000, "٣".encode(), None])
def test_a_header_that_names_no_partition_is_ignored(text):
    assert carried_for(Record(REQUESTS, 0, None, None, [(FOR_PARTITION, text)]), 6) is None


def started(service, log, name, partitions):
    host = MemoryHost(service, log, name)
    host.register()
    host.assign(partitions)
    host.cut_and_commit()
    host.node.serve(host.now)
    return host


def turn(host):
    """Returns the inputs of the handlers that it began."""
    host.follow_registry()
    host.poll_all()
    host.node.take_turn(host.now, 1000)
    begun = [begin.requests[0].input for begin in host.take_effects().begin]
    host.cut_and_commit()
    return begun


@pytest.mark.parametrize("owners", [[[0, 1]], [[0], [1]]])
def test_a_carried_request_reaches_its_partition_whoever_owns_the_carrier(owners):
    async def fan_out(ctx, text):
        await asyncio.gather(*(ctx.call(echo, str(number)) for number in range(8)))

    log, tools = MemoryLog("test", 2), Service("tools")
    tools.agent(echo)(lambda ctx, text: text)
    callees = [started(tools, log, f"tools-{each[0]}", each) for each in owners]
    caller = started(serving(fan_out), log, "caller", [0, 1])
    caller.directory.carriers.note("tools", [0, 1], log.now)
    request = outside.new_request(flow, "x", "run", None, None, log.now)
    log.append([outside.request_record(log.topics, caller.directory.find("flow"), request, None)])
    turn(caller)
    assert [len(log.partition(REQUESTS, number)) for number in (0, 1)] == [8, 0]
    assert sorted(text for host in callees for text in turn(host)) == list("01234567")
    for host in callees:
        for number in host.table.partitions:
            jobs = [key for key in host.rows(number) if key.startswith("job/")]
            server = host.directory.find("echo")
            assert jobs
            assert {server.partition_for(key.rpartition("/")[2]) for key in jobs} == {number}


@pytest.mark.parametrize(("passed_on_after", "output"), [(3, "in time"), (6, None)])
def test_a_new_owner_waits_a_while_for_a_reply_that_was_carried(passed_on_after, output):
    async def call_once(ctx, text):
        return await ctx.call(echo, text, timeout=10)

    log, tools, desk = MemoryLog("test", 2), Service("tools"), serving(call_once)
    tools.agent(echo)(lambda ctx, text: text)
    started(tools, log, "tools", [0, 1])
    first = started(desk, log, "first", [0, 1])
    server = first.directory.find("flow")
    run_id = next(name for name in "abcd" if server.partition_for(name) == 1)
    request = outside.new_request(flow, "x", run_id, None, None, log.now)
    address = ReplyAddress(topic=log.topics.client_replies, partition=0)
    log.append([outside.request_record(log.topics, server, request, address)])
    turn(first)
    (sent,) = log.read(REQUESTS)
    reply = Reply.to(Request.parse(sent.value), Outcome(output="in time")).encode()
    log.append([Record(TOPICS.of(desk.name, "replies"), 0, None, reply, [(FOR_PARTITION, b"1")])])

    log.now += 60
    second = started(desk, log, "second", [1])
    for _ in range(passed_on_after):
        log.now += 1
        turn(second)
    turn(started(desk, log, "third", [0]))
    for _ in range(3):  # after a crash, a step's start is committed first
        turn(second)
    (result,) = log.read(log.topics.client_replies)
    assert Reply.parse(result.value).output == output


@pytest.mark.parametrize(
    ("partitions", "seconds", "pause", "lazy"),
    [(8, 0.03, 0, LAZY_SECONDS), (48, 0.03, 0.03, 0.72), (1000, 0.15, 0.05, 0.9), (9, 5, 0, 0.2)],
)
def test_only_a_wide_commit_delays_the_next(partitions, seconds, pause, lazy):
    pacing, ended_at = Pacing(), 100.0 + seconds
    pacing.on_cut(partitions, now=100.0)
    pacing.on_committed(ended_at)
    assert (pacing.pause_left(ended_at), pacing.lazy_seconds) == pytest.approx((pause, lazy))
    assert pacing.pause_left(0.0) <= 0.2  # the clock was turned back


async def wait_for_go(ctx, text):
    return await ctx.receive("go", str)


def test_a_run_that_ends_before_the_commit_leaves_no_row_of_open_work():
    async def at_once(ctx, text):
        return text

    desk = Desk(at_once)
    before = len(desk.changelog("state"))
    desk.start("quick")
    assert (desk.replies(), len(desk.changelog("state"))) == (["quick"], before)


def test_a_store_that_is_behind_is_brought_up_to_date_by_reading_or_in_time():
    desk = Desk(wait_for_go)
    desk.start("first")
    assert desk.take_over(desk.host.store)["state"] > 0
    desk.start("second")
    desk.log.now += STORE_LAG_SECONDS
    desk.work()
    assert desk.take_over(desk.host.store)["state"] == 0
    desk.signal("first", "one")
    desk.signal("second", "two")
    assert desk.replies() == ["one", "two"]
