"""Measures the gateway, on a real broker. From the top of the checkout:

python -m benchmarks.gateway_load tokens    how soon a token reaches one of 200 viewers
python -m benchmarks.gateway_load runs      the list and the search, with 100,000 runs indexed
python -m benchmarks.gateway_load start     a start with no index, and 1,000,000 runs in Kafka
"""

import asyncio
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from callmesh import AgentContext, Capability, Service, WorkflowContext
from callmesh.kafka.clients import Clients
from callmesh.kafka.negotiation import TopicPlan
from callmesh.kafka.provision import ensure
from callmesh.kafka.sender import send_once
from callmesh.launch import Launcher
from callmesh.local.processes import Child, free_port
from callmesh.protocol.events import Event
from callmesh.protocol.messages import Outcome, Request
from callmesh.protocol.names import digest, partition_of
from callmesh.protocol.records import Record
from callmesh.protocol.rows import RunRow, row_key
from callmesh.settings import Settings

STREAMS, VIEWERS_OF_EACH, TOKENS, TOKENS_A_SECOND = 20, 10, 200, 10
RUNS, REQUESTS = 100_000, 30
OLD_RUNS, OLD_TREES, WATCH_SECONDS = 1_000_000, 250_000, 30

outer, inner, speak = (Capability(name, str, str) for name in ("outer", "inner", "speak"))
supervisor, speaker = Service("supervisor"), Service("speaker")


@supervisor.workflow(outer)
async def call_inner(ctx: WorkflowContext, text: str) -> str:
    await ctx.receive("go")
    return await ctx.call(inner, text)


@supervisor.workflow(inner)
async def call_speaker(ctx: WorkflowContext, text: str) -> str:
    return await ctx.call(speak, text)


@speaker.agent(speak)
async def say_the_time(ctx: AgentContext, text: str) -> str:
    for _ in range(TOKENS):
        await asyncio.sleep(1 / TOKENS_A_SECOND)
        ctx.token(repr(time.time()))
    return text


@contextmanager
def mesh() -> Iterator[Launcher]:
    with tempfile.TemporaryDirectory() as logs, Launcher(Settings(), print, Path(logs)) as launcher:
        launcher.start_broker(None)
        names = "supervisor", "speaker"
        launcher.start_workers({name: f"benchmarks.gateway_load:{name}" for name in names}, {})
        yield launcher


def report(what: str, seconds: list[float]) -> None:
    median, p95 = statistics.median(seconds), statistics.quantiles(seconds, n=20)[-1]
    print(f"{what}: median {median * 1000:.0f} ms, 95% in {p95 * 1000:.0f} ms ({len(seconds):,})")


async def measure_tokens(url: str) -> None:
    delays: list[float] = []
    connected = asyncio.Barrier(STREAMS * VIEWERS_OF_EACH + 1)

    async def watch(run_id: str) -> None:
        async with http.stream("GET", f"/runs/{run_id}/events") as response:
            await connected.wait()
            async for line in response.aiter_lines():
                if '"kind":"token"' in line:
                    delays.append(time.time() - float(json.loads(line[6:])["text"]))

    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, limits=limits, timeout=120) as http:
        start = {"url": "/capabilities/outer/runs", "json": {"input": "hello"}}
        ids = [(await http.post(**start)).json()["run_id"] for _ in range(STREAMS)]
        watching = asyncio.gather(*map(watch, ids * VIEWERS_OF_EACH))
        await connected.wait()
        for run_id in ids:
            await http.post(f"/runs/{run_id}/signals", json={"name": "go"})
        await watching
    if len(delays) != STREAMS * VIEWERS_OF_EACH * TOKENS:
        sys.exit(f"only {len(delays):,} tokens arrived")
    report(f"A token two calls deep, {STREAMS * VIEWERS_OF_EACH} viewers", delays)


def ended_runs(settings: Settings) -> Iterator[Record]:
    """Rows and first events as a worker writes them. Running so many would measure the workers."""
    now, chance = time.time(), random.Random(1)
    for number in range(RUNS):
        request = Request(capability="outer", call_id=digest(number), key=f"T-{number}")
        began = now - 3600 * (1 - number / RUNS)
        times = {"accepted_at": began, "ended_at": began + 0.2, "expires_at": now + 86_400}
        outcome = Outcome(output={"decision": "answered", "reply": "x" * 500})
        row = RunRow(request=request, order=number, outcome=outcome, **times)
        words = " ".join(f"word{chance.randrange(5000)}" for _ in range(50))
        ticket = json.dumps({"requester": f"c{number}@example.com", "body": words})
        yield Event.about(request, "called", "supervisor", began, input=ticket).record(
            settings.topics, 1
        )
        key = row_key("run", "outer", request.call_id).encode()
        yield Record(settings.topics.of("supervisor", "state"), 0, key, row.encode())


def measure_runs(settings: Settings, url: str) -> None:
    began, chance = time.monotonic(), random.Random(1)
    send_once(Clients(settings), ended_runs(settings))
    with httpx.Client(base_url=url, timeout=120) as http:
        while not http.get("/runs", params={"words": f"c{RUNS - 1}@example.com"}).json()["runs"]:
            time.sleep(0.5)
        print(f"{RUNS:,} runs were written and indexed in {time.monotonic() - began:.0f} s")
        for what, path in (
            ("The list", "/runs?"),
            ("One ticket", "/runs?search=T-{}"),
            ("A search that matches all", "/runs?search=T-"),
            ("One customer", "/runs?words=c{}@example.com"),
            ("A decision that all have", "/runs?words=answered"),
            ("By a status that all have", "/runs?status=completed"),
            ("By a capability that none has", "/runs?capability=inner"),
            ("The overview", "/overview?"),
        ):
            responses = (http.get(path.format(chance.randrange(RUNS))) for _ in range(REQUESTS))
            report(what, [each.raise_for_status().elapsed.total_seconds() for each in responses])


def old_records(settings: Settings, partitions: int) -> Iterator[Record]:
    """A day's ended runs, and two events of each of the latest. Made from templates, for speed."""
    topics, now, blank_id, blank_time = settings.topics, time.time(), "x" * 24, 1234.5
    request = Request(capability="outer", call_id=blank_id)
    times = {"accepted_at": blank_time, "ended_at": blank_time, "expires_at": now + 86_400}
    row = RunRow(request=request, order=1, outcome=Outcome(output="y" * 500), **times).encode()
    events = [Event.about(request, k, "archive", blank_time).encode() for k in ("called", "ended")]
    for number in range(OLD_RUNS):
        run_id, at = digest(number), now - 86_400 * (1 - number / OLD_RUNS)
        values = [row, *(events if number >= OLD_RUNS - OLD_TREES else [])]
        row_value, *event_values = (
            value.replace(b"1234.5", b"%f" % at).replace(blank_id.encode(), run_id.encode())
            for value in values
        )
        key, partition = row_key("run", "outer", run_id), partition_of(run_id, partitions)
        yield Record(topics.of("archive", "history"), partition, key.encode(), row_value)
        for value in event_values:
            yield Record(topics.events, partition, run_id.encode(), value)


def measure_start(launcher: Launcher) -> None:
    settings, port = launcher.settings, free_port()
    names = (settings.topics.of("archive", lane) for lane in ("state", "history"))
    compacted = {"cleanup.policy": "compact"}
    ensure(launcher.connect(), [TopicPlan(name, settings.partitions, compacted) for name in names])
    send_once(Clients(settings), old_records(settings, settings.partitions))
    command = [sys.executable, "-m", "callmesh", "gateway", f"--port={port}", "--quiet"]
    began = time.monotonic()
    gateway = Child(command, name="gateway", env={**os.environ, **settings.as_environment()})
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=120) as http:
            while not is_ready(port):
                if gateway.poll() is not None:
                    sys.exit("the gateway ended")
                time.sleep(0.05)
            print(f"Ready after {time.monotonic() - began:.1f} s")
            show_new_run(http)
            print(f"A new run was listed, with its events, after {time.monotonic() - began:.1f} s")
            watch_indexing(http, gateway.pid, began)
    finally:
        gateway.kill()


def is_ready(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/readyz").is_success
    return False


def show_new_run(http: httpx.Client) -> None:
    run_id = http.post("/capabilities/outer/runs", json={"input": "hello"}).json()["run_id"]
    while not http.get("/runs", params={"search": run_id}).json()["runs"]:
        time.sleep(0.02)
    with http.stream("GET", f"/runs/{run_id}/events") as response:
        next(line for line in response.iter_lines() if '"kind":"called"' in line)


def watch_indexing(http: httpx.Client, pid: int, began: float) -> None:
    seconds: dict[str, list[float]] = {"The list": [], "The counts": [], "A new run": []}
    while time.monotonic() - began < WATCH_SECONDS:
        seconds["The list"].append(http.get("/runs").elapsed.total_seconds())
        seconds["The counts"].append(http.get("/counts").elapsed.total_seconds())
        asked = time.monotonic()
        show_new_run(http)
        seconds["A new run"].append(time.monotonic() - asked)
        time.sleep(0.3)
    for what, each in seconds.items():
        report(f"{what}, while indexing", each)
    print(f"After {time.monotonic() - began:.0f} s: {http.get('/counts').json()['indexing']}")
    status = Path(f"/proc/{pid}/status").read_text()  # Linux only
    print(f"Peak memory: {int(status.partition('VmHWM:')[2].split()[0]) / 1024:.0f} MiB")


if __name__ == "__main__":
    if sys.argv[1:] not in (["tokens"], ["runs"], ["start"]):
        sys.exit(__doc__)
    with mesh() as launcher:
        if sys.argv[1] == "start":
            measure_start(launcher)
        elif sys.argv[1] == "runs":
            measure_runs(launcher.settings, f"{launcher.start_console(free_port())}/api")
        else:
            asyncio.run(measure_tokens(f"{launcher.start_console(free_port())}/api"))
