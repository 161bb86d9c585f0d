"""What a developer is told of a bug, of a stand-in, and of code that no longer fits its runs."""

import asyncio
import itertools
import json

import pytest
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, create_model, model_validator
from typing_extensions import TypedDict

from callmesh import CallFailed, Capability, Reserve, Retry, Service, TerminalError, Topic
from callmesh.core.workflow.replay import check_open_runs
from callmesh.testing import Mesh, Stalled
from kit.parts import calling, echo, flow, never, other, raising, serving


async def test_always_crash_names_a_workflow_that_is_not_deterministic():
    counter = itertools.count()

    async def drifting(ctx, _):
        return await ctx.call(echo, str(next(counter)))

    async with Mesh(serving(drifting), always_crash=True) as mesh:
        mesh.replace(echo, lambda ctx, text: text)
        with pytest.raises(Stalled, match="is parked: replay differs at entry 0"):
            await mesh.call(flow, "")


async def test_always_crash_does_not_blame_a_run_for_a_restart():
    async def nap(ctx, _):
        await asyncio.sleep(10)
        return "rested"

    async with Mesh(service := serving(nap), always_crash=True) as mesh:
        run = await mesh.start(flow, "")
        await mesh.advance(1)
        await mesh.restart(service)
        assert await run.result() == "rested"


async def test_a_stand_in_keeps_its_agents_approval_and_reserve():
    tools = Service("tools")
    tools.agent(echo, approval="finance", reserve=Reserve(tokens=30))(never)

    async def budgeted(ctx, text):
        with ctx.budget(tokens=100):
            return await ctx.call(echo, text)

    async with Mesh(tools, serving(budgeted)) as mesh:
        mesh.replace(echo, lambda ctx, _: str(ctx.allowance.tokens))
        run = await mesh.start(flow, "", id="top")
        (question,) = await mesh.questions("finance")
        assert (question.root, question.capability) == ("top", "echo")
        await mesh.answer(question, True)
        assert await run.result() == "30"


def divide(ctx, text):
    return 1 / 0


async def test_a_dead_letter_has_the_traceback_and_a_result_does_not():
    async def buggy(ctx, text):
        return await ctx.call(echo, text) if text else divide(ctx, text)

    async with Mesh(serving(buggy, output=Topic("out"))) as mesh:
        mesh.replace(echo, divide)
        mesh.replace(other, raising(TerminalError("expected")))
        for capability, text in (
            (flow, "a run's call"),
            (flow, ""),
            (echo, "a client's"),
            (other, ""),
        ):
            with pytest.raises(CallFailed):
                await mesh.call(capability, text)
        *bugs, expected = mesh.dead_letters
        assert ["in divide\n    return 1 / 0" in letter.traceback for letter in bugs] == [True] * 3
        assert expected.traceback is None
        assert "in divide" not in repr(
            [mesh.read("out"), mesh.events, mesh.read("callmesh.replies")]
        )


async def test_a_long_traceback_keeps_its_last_frame():
    def deep(ctx, text, depth=200):
        if depth:
            return (deep if depth % 2 else lambda *args: deep(*args))(ctx, text, depth - 1)
        raise ValueError("x" * 100_000)

    async with Mesh(calling(retry=Retry(attempts=1))) as mesh:
        mesh.replace(echo, deep)
        await mesh.call(flow, "")
        trace = mesh.dead_letters[0].traceback
        assert len(trace.encode()) <= 8000
        assert 'raise ValueError("x" * 100_000)' in trace


class Before(BaseModel):
    total: int = 0


class Migrated(BaseModel):
    amount: int = 0
    note: str = ""

    @model_validator(mode="before")
    @classmethod
    def from_total(cls, data):
        return {"amount": data["total"]}


class Empty(TypedDict):
    pass


def changed(**fields):
    return create_model("Order", **fields)


CHANGES = {
    "renamed": (changed(amount=(int, 0)), "has total, which its type does not read"),
    "renamed and required": (changed(amount=(int, ...)), "amount: Field required"),
    "renamed with an alias": (
        changed(amount=(int, Field(0, validation_alias=AliasChoices("amount", "total")))),
        None,
    ),
    "renamed on the wire": (changed(total=(int, Field(0, alias="sum"))), "has total, which"),
    "renamed among extras": (
        changed(amount=(int, 0), __config__=ConfigDict(extra="allow")),
        "has total, which",
    ),
    "migrated by a validator": (Migrated, None),
    "removed from a dictionary": (Empty, None),
    "added": (changed(total=(int, 0), note=(str, "")), None),
    "removed": (changed(), None),
}


def reading(kind, where):
    """Reads an order in one of four ways, and then waits, doing nothing that depends on it."""

    async def workflow(ctx, _):
        try:
            if where == "output":
                await ctx.call(Capability("order", str, list[kind]), "")
            elif where == "signal":
                await ctx.receive("order", list[kind])
        except CallFailed:
            pass
        await asyncio.sleep(100)

    takes = list[kind] if where in ("input", "queued") else object
    approval = "ops" if where == "queued" else None
    return serving(workflow, Capability("flow", takes, None), approval=approval)


def as_first_written(rows):
    """The first release noted neither its rules nor what it left unread."""
    parsed = {key: json.loads(value) for key, value in rows.items()}
    for row in parsed.values():
        for name in "rules", "unread":
            row.get("reaction", {}).pop(name, None)
    return {key: json.dumps(row).encode() for key, row in parsed.items()}


@pytest.mark.parametrize("stored", [dict, as_first_written])
@pytest.mark.parametrize("where", ["input", "queued", "output", "signal"])
@pytest.mark.parametrize("change", CHANGES)
async def test_replay_check_finds_a_stored_value_that_new_code_would_misread(change, where, stored):
    kind, wanted = CHANGES[change]
    async with Mesh(reading(Before, where)) as mesh:
        mesh.replace(Capability("order", str, list[Before]), lambda ctx, _: [Before(total=5)])
        run = await mesh.start("flow", [{"total": 5}])
        await run.signal("order", [{"total": 5}])
        await mesh.advance(1)
        tables = [stored(rows) for name, _, rows in mesh._tables() if name == "supervisor"]
    (problem,) = [why for rows in tables for _, why in check_open_runs(reading(kind, where), rows)]
    assert wanted in problem if wanted else problem is None


async def test_a_renamed_field_parks_its_run_and_one_that_was_never_read_does_not():
    async with Mesh(reading(Before, "input")) as mesh:
        runs = [await mesh.start("flow", [{"total": 5, "undeclared": 1}]) for _ in range(2)]
        await mesh.advance(1)
        await mesh.restart(reading(CHANGES["renamed"][0], "input"))
        await mesh.advance(100)
        assert [run.status for run in runs] == ["parked"] * 2
        await mesh.restart(reading(CHANGES["added"][0], "input"))
        assert [await run.result() for run in runs] == [None, None]
