"""A turn's steps and its key's conversation, under an operator's retry and a slow takeover."""

import pytest

from callmesh import CallFailed, Retry, Service
from callmesh.adapters.pydantic_ai import serve
from callmesh.protocol.messages import RetryRun
from callmesh.testing import Mesh
from callmesh.testing.host import MemoryHost
from own_agents.builders import pydantic_agent
from own_agents.model_server import script, use
from own_agents.parts import KEYED, Said, chat, rows, run_to

COUNT = Said(chat="a", text=script("count", "turn {users}"))
LOOK = Said(chat="a", text=script("look", use("look_up", order="A"), "turn {users}"))


@pytest.fixture
def service(model):
    serve(
        service := Service("desk"),
        chat,
        pydantic_agent(model.url),
        retry=Retry(attempts=1),
        **KEYED,
    )
    return service


async def fail_once(mesh, model):
    model.failing["look model 2"] = 1
    with pytest.raises(CallFailed, match="the model broke"):
        await mesh.call(chat, LOOK, id="failed")


async def retry(mesh):
    for partition in range(2):
        message = RetryRun(capability="chat", call_id="failed", revision=0, relayed=True)
        mesh._control("desk", partition, message)
    await mesh.advance()
    return await mesh.call(chat, LOOK, id="failed")


async def test_an_operators_retry_goes_on_from_the_steps(service, model):
    async with Mesh(service) as mesh:
        await fail_once(mesh, model)
        await mesh.restart(service)
        assert await retry(mesh) == "turn 1"
        assert await mesh.call(chat, COUNT) == "turn 2"
        assert rows(mesh, "step/") == []
    assert (model.seen["look model 1"], model.seen["look_up A"]) == (1, 1)


async def test_a_retry_after_later_turns_is_refused_and_spoils_nothing(service, model):
    async with Mesh(service) as mesh:
        await fail_once(mesh, model)
        assert await mesh.call(chat, COUNT) == "turn 1"
        with pytest.raises(CallFailed, match="the conversation has gone on"):
            await retry(mesh)
        assert await mesh.call(chat, COUNT) == "turn 2"


async def test_an_open_turn_waits_for_a_new_owner_to_read_its_conversation(
    service, model, monkeypatch
):
    def without_history(host, partitions):
        host.begin_reading(partitions)
        for part in [part for part in host.unread if part[0] == "state"]:
            host.read(part)
        host.claim()

    model.hold("look_up A")
    async with Mesh(service) as mesh:
        await mesh.call(chat, COUNT)
        call = await mesh.start(chat, LOOK)
        await run_to(mesh, model, "look_up A")
        monkeypatch.setattr(MemoryHost, "assign", without_history)
        await mesh.restart(service)
        await mesh.advance(5)
        assert model.seen["look_up A"] == 1
        host = mesh._workers["desk"].host
        for part in list(host.unread):
            host.read(part)
        assert await call.result() == "turn 2"
