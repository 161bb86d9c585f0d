"""Remote agents through the bridge, a worker in no framework, and a budget through a crash."""

import asyncio
import json
import sys

import pytest
from starlette.responses import JSONResponse

from adapters.peers import a2a_app, mcp_server
from adapters.providers import openai
from adapters.servers import Script, sites, until
from callmesh import CallFailed
from callmesh.local.processes import Child
from callmesh_triage.external.app import create_app
from on_kafka.rig import TESTS


@pytest.fixture
async def site():
    async with sites() as make:
        yield make


async def start(rig, *targets, **env):
    workers = [rig.spawn("worker", target, env=env) for target in targets]
    for worker in workers:
        await asyncio.to_thread(rig.wait_for_log, worker, "serving partitions")
    return workers


async def test_one_line_calls_kafka_rest_mcp_a2a_and_langchain(rig, site):
    async def cli(*arguments, code=0):
        return (await asyncio.to_thread(rig.cli, "agents", *arguments, code=code)).stderr

    async def echo(request):
        return JSONResponse([json.loads(request.data), request.headers["x-api-key"]])

    rest, mcp, a2a, langchain, forbidden = (site() for _ in range(5))
    await rest.start(Script(echo))
    await mcp.start(mcp_server([]).streamable_http_app(), "on")
    await a2a.start(a2a_app(a2a.url, []))
    await langchain.start(create_app())
    await forbidden.start(untouched := Script({}))
    assert "no bridge is running" in await cli("add", "rest", rest.url, code=2)
    await start(
        rig,
        *("callmesh.adapters.bridge:service", "on_kafka.peer_services:caller"),
        "on_kafka.services:agents",
        CALLMESH_BRIDGE_ALLOW=",".join(each.host for each in (rest, mcp, a2a, langchain)),
        CALLMESH_BRIDGE_AUTH=f"{rest.host}=REST_KEY@X-Api-Key",
        REST_KEY="s3cr3t-rest-key",
    )
    await cli("add", "rest", rest.url)
    assert "shop.add" in await cli("add", "shop", f"{mcp.url}/mcp", "--protocol=mcp")
    await cli("add", "travel", a2a.url, "--protocol=a2a")
    await cli("add", "fees", f"{langchain.url}/consult")
    assert "not an allowed host" in await cli("add", "other", forbidden.url, code=1)
    assert "looks like a secret" in await cli("add", "other", f"{rest.url}?api_key=s3cr3t", code=2)
    assert "agents already serves act" in await cli("add", "act", rest.url, code=2)

    ticket = {
        "text": "I took out £350",
        "category": "cash_withdrawal_charge",
        "today": "2026-03-04",
    }
    inputs = {"act": "hi", "rest": 1, "shop.add": {"a": 1, "b": 2}, "travel.route": "Rome"}
    async with rig.client() as client:
        outputs = await client.call("call_each", inputs | {"fees": ticket})
    assert outputs.pop("fees")["facts"] == [
        "If you withdraw £350 in all in one month, our fee is £2."
    ]
    assert list(outputs.values()) == ["HI", [1, "[secret]"], {"result": 3}, "to Rome"]

    await cli("remove", "shop")
    assert "no remote agent" in await cli("remove", "act", code=2)
    listed = await asyncio.to_thread(rig.json, "agents", "list")
    assert [row["capability"] for row in listed if row["remote"]] == [
        *("fees", "rest", "travel.route", "travel")
    ]
    topics = (
        "registry",
        "events",
        "bridge.requests",
        "bridge.state",
        "bridge.history",
        "caller.replies",
        "dlq",
    )
    stored = [r.value() or b"" for name in topics for r in await asyncio.to_thread(rig.read, name)]
    assert (b"s3cr3t" in b"".join(stored), untouched.seen) == (False, [])


async def test_a_tree_three_deep_with_twenty_model_calls_keeps_its_budget_through_kills(rig, site):
    budget, spent, gate = 40_000, [], asyncio.Event()

    async def greedy(request):
        """Bills all that it may, as soon as it is asked."""
        asked = json.loads(request.data)
        spent.append(usage := (len(asked["messages"][0]["content"]) + 60, asked["max_tokens"]))
        await gate.wait()
        return openai("More.", usage=usage)

    server = await site().start(Script(greedy))
    targets = "on_kafka.peer_services:caller", "on_kafka.peer_services:model"
    env = {"CALLMESH_MODEL": server.url, "TEST_TOKENS": str(budget)}
    workers = await start(rig, *targets, **env)
    async with rig.client() as client:
        run = await client.start("tree", 1)
        await until(lambda: len(spent) >= 20)
        assert len(spent) == 20
        for worker in workers:
            worker.kill()
        gate.set()
        await start(rig, *targets, **env)
        answers = await run.result()
    assert answers == len(spent) - 20 > 50
    assert sum(map(sum, spent)) <= budget


async def test_a_bare_kafka_script_serves_a_capability(rig):
    await start(rig, "on_kafka.peer_services:caller")
    command = [sys.executable, "-I", TESTS / "foreign" / "agent.py", rig.brokers, rig.namespace]
    rig.children.append(Child(command, name="foreign", log=rig.folder / "foreign.log"))
    async with rig.client() as client:
        assert await client.call("call_each", {"reverse": "stressed"}) == {"reverse": "desserts"}
        assert await client.call("reverse", "live") == "evil"
        with pytest.raises(CallFailed, match=r"reverse failed \(invalid\): it takes text"):
            await client.call("call_each", {"reverse": 5})
