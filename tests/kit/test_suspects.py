"""A request that was open in two deaths runs alone, and is not blamed for what runs next."""

import pytest

from callmesh import Capability, Service
from callmesh.core.outside import new_request, request_record
from callmesh.protocol.events import Event
from callmesh.protocol.messages import Outcome
from callmesh.testing.host import MemoryHost
from callmesh.testing.log import MemoryLog

work = Capability("work", str, str)
ATTEMPT_SECONDS = 5


def ask(host, text):
    log = host.log
    request = new_request(work, text, text, None, None, log.now)
    log.append([request_record(log.topics, host.directory.find(work.name), request, None)])


def begun_by(host):
    """Serves until a handler begins, and commits nothing after that."""
    for _ in range(10):
        host.poll_all()
        host.node.take_turn(host.now, 100)
        if begun := host.take_effects().begin:
            return {begin.requests[0].input: begin.execution for begin in begun}
        host.cut_and_commit()
    return {}


def take_over(service, log, name):
    host = MemoryHost(service, log, name)
    host.register()
    host.assign([0])
    host.take_effects()
    host.cut_and_commit()
    host.node.serve(host.now)
    return host


@pytest.mark.parametrize("ending", ["returns", "times out"])
def test_a_suspect_is_cleared_for_good_before_other_work_begins(ending):
    log, service = MemoryLog("test", 1), Service("tools")

    @service.agent(work, attempt_timeout=ATTEMPT_SECONDS)
    async def handle(ctx, text):
        return text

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
    assert begun_by(fourth) == {}
    if ending == "returns":
        fourth.node.on_finished(execution, [Outcome(output="done")])
    else:
        log.now += ATTEMPT_SECONDS
    assert list(begun_by(fourth)) == ["deadly"]

    begun_by(take_over(service, log, "fifth"))
    events = (Event.model_validate_json(record.value) for record in log.read(log.topics.events))
    failures = {e.failure and e.failure.kind for e in events if e.kind in ("ended", "retrying")}
    assert failures == ({None} if ending == "returns" else {"attempt_timeout"})


def test_a_request_that_came_after_a_takeover_is_not_blamed_for_the_death_before_it():
    log, service = MemoryLog("test", 1), Service("tools")

    @service.agent(work)
    async def handle(ctx, text):
        return text

    take_over(service, log, "dies with no work")
    successor = take_over(service, log, "successor")
    successor.poll_all()
    ask(successor, "late")
    starts = [list(begun_by(successor))]
    starts += [list(begun_by(take_over(service, log, name))) for name in "abc"]
    assert starts == [["late"], ["late"], ["late"], []]
