"""Which requests a worker's death is counted against, and that the counts reach a verdict."""

import pytest

from callmesh import Capability, Service
from callmesh.core.outside import new_request, request_record
from callmesh.protocol.events import Event
from callmesh.protocol.messages import Outcome
from callmesh.testing.host import MemoryHost
from callmesh.testing.log import MemoryLog
from kit.parts import flow

work = Capability("work", str, str)
ATTEMPT_SECONDS = 0.9
TURN_SECONDS = 0.05


def ask(host, text, capability=work, delay=None):
    log = host.log
    request = new_request(capability, text, text, None, None, log.now, delay=delay)
    log.append([request_record(log.topics, host.directory.find(capability.name), request, None)])


def begun_by(host, seconds=6):
    """Serves until a handler begins, and commits nothing after that."""
    for _ in range(int(seconds / TURN_SECONDS)):
        host.log.now += TURN_SECONDS
        host.poll_all()
        host.node.take_turn(host.now, 100)
        if begun := host.take_effects().begin:
            return {begin.requests[0].input: begin.execution for begin in begun}
        host.cut_and_commit()
    return {}


def take_over(service, log, name, **layout):
    host = MemoryHost(service, log, name, **layout)
    host.register()
    host.assign([0])
    host.take_effects()
    host.cut_and_commit()
    host.node.serve(host.now)
    return host


def tools(**options):
    service = Service("tools")

    @service.agent(work, **options)
    async def handle(ctx, text):
        return text

    return service


def endings(log):
    events = (Event.model_validate_json(record.value) for record in log.read(log.topics.events))
    return {e.call_id: e.failure and e.failure.kind for e in events if e.kind == "ended"}


def with_a_workflow(service):
    """Also returns the inputs of the runs that have begun."""
    began = []

    @service.workflow(flow)
    async def run(ctx, text):
        began.append(text)
        return text

    return service, began


def finish(host, begun):
    for execution in begun.values():
        host.node.on_finished(execution, [Outcome(output="done")])
    host.node.take_turn(host.now, 100)
    host.take_effects()
    host.cut_and_commit()


@pytest.mark.parametrize("ending", ["returns", "times out"])
def test_a_suspect_is_cleared_for_good_before_other_work_begins(ending):
    log, service = MemoryLog("test", 1), tools(attempt_timeout=ATTEMPT_SECONDS)
    first = take_over(service, log, "first")
    ask(first, "innocent")
    assert list(begun_by(first)) == ["innocent"]
    first.cut_and_commit()
    assert list(begun_by(take_over(service, log, "second"))) == ["innocent"]

    # Straight after a death every start waits for a commit, so hand over in good order first.
    third = take_over(service, log, "third")
    third.core.release(third.now)
    third.cut_and_commit()

    fourth = take_over(service, log, "fourth")
    execution = begun_by(fourth)["innocent"]
    ask(fourth, "deadly")
    assert begun_by(fourth, 0.5) == {}
    if ending == "returns":
        fourth.node.on_finished(execution, [Outcome(output="done")])
    else:
        log.now += ATTEMPT_SECONDS
    assert list(begun_by(fourth)) == ["deadly"]

    begun_by(take_over(service, log, "fifth"))
    events = (Event.model_validate_json(record.value) for record in log.read(log.topics.events))
    failures = {e.failure and e.failure.kind for e in events if e.kind in ("ended", "retrying")}
    assert failures == ({None} if ending == "returns" else {"attempt_timeout"})


def after_a_takeover(service, log):
    host = take_over(service, log, "successor")
    host.poll_all()
    ask(host, "late")
    return host


def while_the_history_is_read(service, log):
    host = MemoryHost(service, log, "successor")
    host.begin_reading([0])
    host.read(("state", 0))
    host.claim()
    host.cut_and_commit()
    host.node.serve(host.now)
    host.poll_all()
    ask(host, "late")
    assert begun_by(host) == {}
    host.read(("history", 0))
    return host


def during_a_later_rebalance(service, log):
    host = take_over(service, log, "successor")
    host.poll_all()
    host.node.stop_serving()
    host.core.release(host.now)
    host.cut_and_commit()
    ask(host, "late")
    host.assign([0])
    host.cut_and_commit()
    host.node.serve(host.now)
    return host


def behind_a_full_agent(service, log):
    @service.agent(Capability("other", str, str))  # or the topic would be paused instead
    async def other(ctx, text):
        return text

    host = take_over(service, log, "successor", agent_queue=1)
    host.poll_all()
    ahead = "first", "second", "third"
    for text in *ahead, "late":
        ask(host, text)
    for text in ahead:
        host.node.on_finished(begun_by(host)[text], [Outcome(output="done")])
    return host


@pytest.mark.parametrize(
    "comes",
    [after_a_takeover, while_the_history_is_read, during_a_later_rebalance, behind_a_full_agent],
)
def test_a_request_is_not_blamed_for_a_death_before_it_was_written(comes):
    log, service = MemoryLog("test", 1), tools(concurrency=1)
    dies = take_over(service, log, "dies with no work open")
    ask(dies, "old")
    finish(dies, begun_by(dies))

    successor = comes(service, log)
    assert list(begun_by(successor)) == ["late"]
    successor.cut_and_commit()
    starts = [list(begun_by(take_over(service, log, name))) for name in "abc"]
    assert starts == [["late"], ["late"], []]


@pytest.mark.parametrize("deadly", [work, flow], ids=["agent", "workflow"])
def test_a_stream_of_deadly_requests_cannot_put_off_the_first_verdict(deadly):
    """A new one comes while each owner's first commit is under way."""
    log, (service, began) = MemoryLog("test", 1), with_a_workflow(tools())

    def survives_a_turn(host):
        began.clear()
        host.poll_all()
        host.node.take_turn(host.now, 100)
        return not (host.take_effects().begin or began)

    def serve_until_killed(host, text):
        for commits in range(200):
            log.now += TURN_SECONDS
            if not survives_a_turn(host):
                return
            transaction = host.node.cut(host.now)
            if commits == 0:
                ask(host, text, deadly)
                if not survives_a_turn(host):
                    return
            host.node.on_committed(transaction, host.commit(transaction))

    ask(take_over(service, log, "first"), "0", deadly)
    for number in map(str, range(1, 20 if deadly is work else 6)):
        serve_until_killed(take_over(service, log, number), number)
        log.now += 6  # until the group misses it
    assert endings(log)["0"] == "crashed"


def test_a_run_is_not_blamed_for_the_agents_that_kill_its_worker():
    log, (service, _) = MemoryLog("test", 1), with_a_workflow(tools())
    first = take_over(service, log, "first")
    ask(first, "innocent", flow)
    for number in range(6):
        ask(first, f"deadly {number}")
        begun_by(take_over(service, log, f"dies {number}"))
    assert endings(log)["innocent"] is None


def test_a_call_is_not_blamed_for_a_run_that_kills_its_worker():
    log, (service, began) = MemoryLog("test", 1), with_a_workflow(tools())
    first = take_over(service, log, "first")
    ask(first, "innocent")
    ask(first, "deadly", flow)
    for name in "abcde":
        host, running = take_over(service, log, name), []
        began.clear()
        for _ in range(200):
            log.now += TURN_SECONDS
            host.poll_all()
            host.node.take_turn(host.now, 100)
            if began:
                break
            for begin in running:
                host.node.on_finished(begin.execution, [Outcome(output="done")])
            running = host.take_effects().begin
            host.cut_and_commit()
    assert endings(log) == {"innocent": None, "deadly": "crashed"}


def test_a_suspect_run_is_not_blamed_when_its_worker_lets_go_before_its_turn():
    log, (service, _) = MemoryLog("test", 1), with_a_workflow(Service("tools"))
    ask(take_over(service, log, "dies"), "innocent", flow)
    for name in "abcde":
        host = take_over(service, log, name)
        host.poll_all()
        host.node.take_turn(host.now, 100)
        host.core.release(host.now)
        host.take_effects()
        host.cut_and_commit()
    begun_by(take_over(service, log, "last"))
    assert endings(log) == {"innocent": None}


def test_a_call_that_was_put_off_is_found_out_if_it_kills_its_workers():
    service, log = tools(), MemoryLog("test", 1)
    host = take_over(service, log, "first")
    ask(host, "deadly", delay=2)
    deaths = 0
    while deaths < 10 and begun_by(host, 60):
        deaths += 1
        host = take_over(service, log, f"after {deaths}")

    assert endings(log) == {"deadly": "crashed"}
