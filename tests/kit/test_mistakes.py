"""A mistyped capability, and two services that offer the same one, are named."""

import pytest

from callmesh import Capability, Service
from callmesh.core.node.announce import registrations, rivalries
from callmesh.testing import Mesh
from kit.parts import calling, echo, flow, other, serving, slow

summarize = Capability("summarize", str, str)
HINT = "no service offers sumarize (did you mean summarize?)"


def notes(mesh):
    return [event.text for event in mesh.events if "no service offers" in (event.text or "")]


def offering(name):
    service = Service(name)
    service.agent(echo)(slow(0))
    return service


async def test_a_mistyped_call_is_named_at_once_and_once_and_still_waits(caplog):
    service = calling("sumarize")
    async with Mesh(service) as mesh:
        mesh.replace(summarize, slow(0))
        runs = [await mesh.start(flow, text) for text in "ab"]
        await mesh.advance()
        assert notes(mesh) == [f"waiting: {HINT}"] * 2
        mesh.replace(other, slow(0))
        await mesh.advance(60)
        assert caplog.text.count(HINT) == 1

        await mesh.restart(service)
        await mesh.advance(60)
        assert (caplog.text.count(HINT), len(notes(mesh))) == (2, 2)
        mesh.replace(Capability("sumarize", str, str), slow(0))
        assert [await run.result() for run in runs] == ["a", "b"]


async def test_a_mistyped_detached_call_is_named_in_its_callers_tree_and_in_its_letter(caplog):
    async def workflow(ctx, text):
        return ctx.start("sumarize", text, detach=True)

    async with Mesh(serving(workflow)) as mesh:
        mesh.replace(summarize, slow(0))
        call_id = await mesh.call(flow, "x", id="caller")
        assert notes(mesh) == [f"{call_id} is waiting: {HINT}"]
        assert {event.root for event in mesh.events} == {"caller"}
        assert caplog.text.count(HINT) == 1
        await mesh.advance(2 * 86_400)
    assert mesh.dead_letters[0].failure.message.endswith("(did you mean summarize?)")


@pytest.mark.parametrize(
    ("name", "ending"), [("Summarize", " (did you mean summarize?)"), ("translate", "")]
)
async def test_a_timeout_suggests_only_a_name_that_is_near(name, ending):
    async with Mesh(calling(name, timeout=9)) as mesh:
        mesh.replace(summarize, slow(0))
        failure = await mesh.call(flow, "x")
    assert failure["message"] == f"{name} has no service, and 9 s have passed{ending}"


async def test_a_mistake_that_a_fallback_hides_is_logged(caplog):
    async with Mesh(calling("sumarize", fallback=[summarize])) as mesh:
        mesh.replace(summarize, slow(0))
        assert await mesh.call(flow, "x") == "x"
    assert (caplog.text.count(HINT), notes(mesh)) == (1, [])


async def test_a_second_service_with_the_same_capability_is_named_with_the_first(caplog):
    async with Mesh(offering("first"), offering("second")):
        (message,) = caplog.messages
    assert message.startswith("service second takes over echo from service first")


async def test_stand_ins_and_restarts_are_no_rivals(caplog):
    service = offering("first")
    async with Mesh(service) as mesh:
        mesh.replace(echo, slow(0))
        mesh.replace(echo, slow(1))
        await mesh.restart(service)
    assert not caplog.messages


def test_a_rival_is_named_at_later_starts_until_it_has_been_retired():
    old, new = (registrations(offering(name), "ns", 1, 0) for name in ("old", "new"))
    (warning,) = rivalries(new, old + new, silent=())
    assert warning.startswith("service new offers echo, and so does service old")
    assert not list(rivalries(new, old + new, silent={"old"}))
