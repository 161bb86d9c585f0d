"""Local and early calls, when their caller's worker loses a step or a partition."""

import pytest

from callmesh import Retry, Service
from callmesh.protocol.messages import Outcome
from kit.fleet import Fleet, tools, work
from kit.parts import flow
from kit.test_leases import LEASE_SECONDS, every_change


def desk(**agent):
    """Its run's call has another input whenever its first step is taken again."""
    service = Service("desk")

    @service.workflow(flow)
    async def ask_the_time(ctx, text):
        return await ctx.call(work, f"{ctx.now():%S.%f}", retry=Retry(attempts=1))

    if agent:
        service.agent(work, **agent)(lambda ctx, text: text)
    return service


class Pair:
    """A caller and a callee. With `is_local`, they are one worker."""

    def __init__(self, *, is_local, read_only):
        self.callers = self.callees = Fleet(desk(read_only=read_only) if is_local else desk())
        if not is_local:
            self.callees = Fleet(tools(read_only=read_only))
            self.callees.log = self.callers.log
        self.callee = self.callees.start().take_over()
        self.caller = self.callee if is_local else self.callers.start().take_over()
        self.run()

    def run(self):
        for _ in range(5):
            self.callers.run(0.1)
            self.callees.run(0.1)

    def start_with_no_commit(self):
        self.caller.commits_hang = True
        self.callers.ask("run", flow)
        self.run()

    @property
    def outputs(self):
        return [e.output for e in self.callers.events("ended") if e.capability == "flow"]


here_or_there = pytest.mark.parametrize("is_local", [True, False])


@here_or_there
@pytest.mark.parametrize("read_only", [True, False])
def test_only_a_read_only_agent_begins_before_its_callers_commit(is_local, read_only):
    pair = Pair(is_local=is_local, read_only=read_only)
    pair.start_with_no_commit()
    assert len(pair.callee.running) == read_only
    pair.caller.commits_hang = False
    pair.run()
    assert list(pair.callees.starts.values()) == [1]


@here_or_there
def test_no_result_is_given_before_the_commit(is_local):
    pair = Pair(is_local=is_local, read_only=True)
    pair.start_with_no_commit()
    (text,) = pair.callee.running
    pair.callee.finish(text)
    pair.run()
    assert pair.outputs == []
    pair.caller.commits_hang = False
    pair.run()
    assert pair.outputs == [f'"{text} done"']


@here_or_there
def test_a_run_that_was_rolled_back_takes_only_the_answer_to_its_new_input(is_local):
    pair = Pair(is_local=is_local, read_only=True)
    pair.start_with_no_commit()
    (first,) = pair.callee.running
    pair.caller.recover()
    pair.caller.take_over()
    pair.run()
    (second,) = pair.callees.starts.keys() - {first}
    if first in pair.callee.running:
        pair.callee.say(first, "for nothing")
        pair.callee.finish(first)
    pair.run()
    assert pair.outputs == []
    pair.callee.finish(second)
    pair.run()
    assert pair.outputs == [f'"{second} done"']
    assert [e.input for e in pair.callers.events("called") if e.parent] == [f'"{second}"']
    assert pair.callers.events("token") == []


def test_a_callee_that_is_no_longer_read_only_refuses_and_is_called_again_after_the_commit():
    pair = Pair(is_local=False, read_only=True)
    pair.callee.let_go()
    pair.callee.die()
    pair.start_with_no_commit()
    pair.callees.service = tools()
    callee = pair.callees.start().take_over()
    pair.run()
    assert not callee.running
    pair.caller.commits_hang = False
    pair.run()
    (text,) = callee.running
    callee.finish(text)
    pair.run()
    assert pair.outputs == [f'"{text} done"']


def with_a_local_call_moved(change, *, read_only):
    """Returns the pair, and the input of the handler that its first worker still runs."""
    pair = Pair(is_local=True, read_only=read_only)
    pair.callers.ask("run", flow)
    pair.callers.run()
    (text,) = pair.caller.running
    change(pair.callers, pair.caller)
    return pair, text


@every_change
@pytest.mark.parametrize("read_only", [True, False])
def test_a_local_call_begins_once_when_its_partition_moves(change, read_only):
    pair, text = with_a_local_call_moved(change, read_only=read_only)
    fleet, first = pair.callers, pair.caller
    fleet.run(3 * LEASE_SECONDS)
    first.finish(text, Outcome(output="done"))
    fleet.run(2)
    assert (pair.outputs, fleet.starts) == (['"done"'], {text: 1})


@every_change
def test_the_last_words_of_an_early_local_call_are_shown_when_its_partition_moves(change):
    pair, text = with_a_local_call_moved(change, read_only=True)
    fleet, first = pair.callers, pair.caller
    fleet.run(2)
    first.say(text, "last words")
    first.finish(text)
    fleet.run(2)
    assert [event.text for event in fleet.events("token")] == ["last words"]


@pytest.mark.parametrize("read_only", [True, False])
def test_a_local_call_that_kills_its_workers_is_dead_lettered(read_only):
    pair = Pair(is_local=True, read_only=read_only)
    fleet, worker = pair.callers, pair.caller
    fleet.ask("run", flow)
    for _ in range(8):
        if not fleet.run(60, until=lambda worker=worker: worker.running):
            break
        worker.die()
        worker = fleet.start().take_over()
    (letter,) = fleet.log.read(fleet.log.topics.dlq)
    assert b'"capability":"work"' in letter.value
    assert [e.failure.kind for e in fleet.events("ended") if e.parent] == ["crashed"]
