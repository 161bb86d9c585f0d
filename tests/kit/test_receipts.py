"""A worker says what became of an operator's message, and shows big values whole."""

import asyncio
import json

import pytest
from pydantic import BaseModel, SecretStr

from callmesh import Capability, Service, TerminalError, Topic
from callmesh.core import outside
from callmesh.protocol.audit import ActionTag, with_tag
from callmesh.protocol.messages import Cancel, PauseRun, Release, RetryRun
from callmesh.protocol.records import Record
from callmesh.testing import Mesh
from kit.desk import Desk
from kit.parts import echo, other, serving

RUN = {"capability": "flow", "call_id": "run"}
PAUSE, RESUME = (PauseRun(**RUN, paused=paused) for paused in (True, False))


async def wait_and_clean_up(ctx, text):
    if text == "fail":
        raise TerminalError("no")
    try:
        return await ctx.receive("go", str)
    except asyncio.CancelledError:
        await asyncio.sleep(60)
        raise


def events_in(log, *kinds):
    events = (json.loads(record.value) for record in log.read(log.topics.events))
    return [event for event in events if event["kind"] in kinds]


def receipts(log):
    return {event["call_id"]: event.get("text") for event in events_in(log, "receipt")}


def ask(desk, *messages, partition=0):
    """All in one batch, each under its number."""
    for number, message in enumerate(messages):
        record = outside.control_record(desk.log.topics, "desk", partition, message)
        desk.log.append([with_tag(record, ActionTag(id=str(number)))])
    desk.work()
    return list(receipts(desk.log).values())


@pytest.mark.parametrize(
    ("messages", "refusals"),
    [
        ([PAUSE, PAUSE, RESUME], [None, "the run was already paused", None]),
        ([RESUME], ["the run was not paused"]),
        ([Cancel(**RUN)] * 2, [None, "the run was already being cancelled"]),
        ([Cancel(**RUN, force=True), PAUSE], [None, "the run had already ended, as cancelled"]),
        (
            [Cancel(**RUN, force=True), *[RetryRun(**RUN, revision=0)] * 2],
            [None, None, "the run has already been retried"],
        ),
        (
            [Release(**RUN, letter_id="gone", action="redrive")],
            ["its run no longer waits for this call"],
        ),
    ],
)
def test_each_command_is_taken_or_refused_as_things_stood_when_it_was_read(messages, refusals):
    desk = Desk(wait_and_clean_up)
    desk.start("wait", "run")
    assert ask(desk, *messages) == refusals


@pytest.mark.parametrize(
    ("messages", "refusals"),
    [
        ([PAUSE, PAUSE], {"0": None, "1": "the run was already paused"}),
        ([PAUSE, Cancel(**RUN)], {"0": "the run was cancelled before it began", "1": None}),
    ],
)
def test_a_command_that_overtakes_its_run_has_its_receipt_when_that_comes(messages, refusals):
    desk = Desk(wait_and_clean_up, key=lambda text: text, partitions=3)
    assert None not in ask(desk, *messages)
    desk.start("wait", "run")
    assert receipts(desk.log) == refusals


def test_a_retry_that_ends_at_once_is_refused():
    desk = Desk(wait_and_clean_up)
    desk.start("fail", "run")
    assert ask(desk, RetryRun(**RUN, revision=0)) == ["the run ended again at once: no"]


def test_a_run_is_being_cancelled_until_it_ends_whoever_owns_it():
    desk = Desk(wait_and_clean_up)
    desk.start("wait", "run")
    desk.steer(Cancel(**RUN))
    desk.stop()
    desk.take_over()
    (found,) = desk.ask(ids=["run"])[0].found
    assert (found.row.cancelling, found.detail.startswith("being cancelled")) == (True, True)
    desk.log.now += 61
    desk.work()
    (found,) = desk.ask(ids=["run"])[0].found
    assert (found.row.cancelling, found.status, receipts(desk.log)) == (None, "cancelled", {})


@pytest.mark.parametrize("with_history", [True, False])
@pytest.mark.parametrize("key", ["a", "b", "d", "e"])
def test_a_command_that_is_passed_on_or_deferred_has_one_receipt(key, with_history):
    desk = Desk(wait_and_clean_up, key=lambda text: text, partitions=3)
    desk.start(key, "run")
    desk.stop()
    desk.take_over(with_history=with_history)
    entry = desk.host.directory.find("flow").partition_for("run")
    assert ask(desk, PAUSE, PAUSE, partition=entry) == [None, "the run was already paused"]
    assert len(events_in(desk.log, "receipt")) == 2


async def test_a_redriven_record_is_judged_by_the_workflow_that_rejected_it():
    async def accept(ctx, value):
        return None

    service = serving(accept, input=Topic("in"))
    service.workflow(Capability("count", int, None), input=Topic("in"))(accept)
    async with Mesh(service) as mesh:
        for value in b'"text"', b"7":
            tag = ActionTag(id=value.decode(), part="old", capability="count")
            mesh._log.append([with_tag(Record("in", 0, None, value), tag)])
        await mesh.advance()
    refused, taken = events_in(mesh._log, "receipt")
    (letter,) = (each for each in mesh.dead_letters if each.capability == "count")
    assert refused["data"] == {"part": "old", "letter": letter.id}
    assert (refused["text"], "text" in taken) == (letter.failure.message, False)


class Note(BaseModel):
    text: str
    pin: SecretStr


async def test_a_big_value_is_shown_whole_and_redacted_but_not_to_those_who_follow_the_run():
    note, service = Capability("note", Note, str), Service("desk")
    service.agent(echo)(lambda ctx, text: text)
    service.agent(other)(lambda ctx, text: text)

    @service.workflow(note, redact=str.upper)
    async def take_note(ctx, given):
        await ctx.call(other, "small")
        return await ctx.call(echo, given.text)

    async with Mesh(service) as mesh:
        await mesh.call(note, Note(text=(text := "x" * 3000), pin="made-up-pin"))
    wholes = [
        (e["capability"], e["kind"], e["data"]) for e in events_in(mesh._log, "input", "output")
    ]
    assert wholes == [
        ("note", "input", {"text": text.upper(), "pin": "[SECRET]"}),
        ("echo", "input", text),
        ("echo", "output", text),
        ("note", "output", text),
    ]
    assert {event.kind for event in mesh.events} == {"called", "started", "ended"}
