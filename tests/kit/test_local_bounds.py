"""Early local calls need no commit and no record, so nothing else holds them to a bound."""

import asyncio

import pytest

from callmesh import Service
from callmesh.protocol.messages import AgentEvent, Outcome
from kit.fleet import Fleet, work
from kit.parts import flow

STEPS_IN_A_TURN = 32


def desk(workflow, *, read_only=True, **layout):
    service = Service("desk")
    service.workflow(flow)(workflow)
    service.agent(work, read_only=read_only)(lambda ctx, text: text)
    fleet = Fleet(service, **layout)
    worker = fleet.start().take_over()
    fleet.run()
    return fleet, worker.host


def turn(host, output="done"):
    """Every handler that it begins has ended by the next."""
    host.poll_all()
    host.node.take_turn(host.now, STEPS_IN_A_TURN)
    begun = host.take_effects().begin
    for begin in begun:
        host.node.on_finished(begin.execution, [Outcome(output=output)])
    return begun


async def call_on_and_on(ctx, text):
    if text.startswith("sleep"):
        return await asyncio.sleep(1)
    while True:
        await ctx.call(work, text)


def test_endless_quick_calls_starve_no_timer_cancellation_or_new_work():
    fleet, host = desk(call_on_and_on)
    fleet.ask("sleep", flow)
    for number in range(3 * STEPS_IN_A_TURN):
        fleet.ask(str(number), flow)
    for number in range(120):
        turn(host)
        fleet.log.now += 0.02
        if number == 50:
            fleet.ask("new")
            fleet.cancel("0", flow)
        if not host.node.is_mid_wave:
            host.cut_and_commit()
    endings = {name: fleet.endings.get(name, "open") for name in ("sleep", "new", "0", "1")}
    assert endings == {"sleep": None, "new": None, "0": "cancelled", "1": "open"}


@pytest.mark.parametrize(("text", "output"), [("x" * 100_000, ""), ("", "x" * 100_000)], ids="io")
def test_their_values_fill_a_batch(text, output):
    async def workflow(ctx, _):
        while True:
            await ctx.call(work, text)

    fleet, host = desk(workflow, max_batch_bytes=1_000_000)
    fleet.ask("run", flow)
    assert 5 <= sum(len(turn(host, output)) for _ in range(100)) <= 11


def test_their_events_wait_for_room_in_a_batch_and_none_is_lost():
    fleet, host = desk(call_on_and_on, max_batch_bytes=1_000_000)
    fleet.ask("run", flow)
    host.poll_all()
    host.node.take_turn(host.now, STEPS_IN_A_TURN)
    (begin,) = host.take_effects().begin
    said = {"kind": "token", "at": host.now, "execution": begin.execution, "text": "a word"}
    tokens = [AgentEvent(sequence=number, **said) for number in range(20_000)]
    host.node.on_relayed(begin.rows[0], tokens, True, host.now)
    host.node.on_finished(begin.execution, [Outcome(output="done")])
    while not fleet.endings:
        host.node.take_turn(host.now, 1000)
        host.take_effects()
        transaction = host.node.cut(host.now)
        host.node.on_committed(transaction, host.commit(transaction))
        assert sum(record.size for record in transaction.events) < 1_000_000
    assert sorted(event.sequence for event in fleet.events("token")) == list(range(20_000))


@pytest.mark.parametrize("read_only", [True, False])
def test_calls_past_the_agents_queue_go_through_kafka(read_only):
    async def fan_out(ctx, text):
        await asyncio.gather(*(ctx.call(work, text) for _ in range(1000)))

    fleet, _ = desk(fan_out, read_only=read_only)
    fleet.ask("run", flow)
    fleet.run(0.05)
    assert len(fleet.log.stayed) == 256 + 64


@pytest.mark.parametrize(("rounds", "stays"), [(1, False), (3, True)])
def test_a_call_passes_those_on_disk_only_while_its_agents_queue_is_short(rounds, stays):
    async def call_once(ctx, text):
        await ctx.call(work, text)

    fleet, host = desk(call_once)
    for number in range(500):
        fleet.ask(str(number))
    host.poll_all()
    host.node.take_turn(host.now, 1000)
    for _ in range(rounds):  # each takes 64 from the queue of 256, and leaves no step to refill it
        for begin in host.take_effects().begin:
            host.node.on_finished(begin.execution, [Outcome(output="done")])
        host.node.take_turn(host.now, 64)
    fleet.ask("run", flow)
    fleet.run(0.05)
    assert len(fleet.log.stayed) == stays
