"""Services whose stored records are kept as samples. Their behaviour must never change.

To sample a new format version, from `tests/`: python -m formats.scenario formats/v3/log.jsonl
"""

import asyncio
import json
import sys
from pathlib import Path

from callmesh import Capability, Reserve, Retry, Service, TerminalError, Topic, Unavailable
from callmesh.protocol.audit import Audit
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.letters import Handled
from callmesh.protocol.messages import (
    CallClosed,
    Cancel,
    Erase,
    Handback,
    Lease,
    LeasedCall,
    Locate,
    Outcome,
    Query,
    RetryRun,
    StepsTaken,
    Tick,
)
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Condition, Encryption, Heartbeat, Pause, Recall, StepsKept
from callmesh.protocol.rows import DeferredRow, ErasureRow, ForwardRow
from callmesh.protocol.steps import ConversationRow, StepRow
from callmesh.testing import Mesh

step = Capability("step", str, str)
story = Capability("story", list[str], list[str])
guarded = Capability("guarded", str, str)
# In the supervisor or beside it, and read-only or not.
PATHS = {name: Capability(name, str, str) for name in ("local", "local-early", "early")}
TICKETS, RESULTS = Topic("{namespace}.tickets"), Topic("{namespace}.results")


_STEP = StepRow(
    name="search/0a",
    place=0,
    execution="worker-1",
    call_id="away",
    turn=(0, 1, 0),
    usage={"tokens": 5},
    given="1b",
    arguments="3d",
    shape="2c",
    pardons=1,
    said=[("token", "hello")],
    conversation="adds",
    value={"found": 1},
)


def services(*, healthy):
    agents, supervisor = Service("agents"), Service("supervisor")

    @agents.agent(step, attempt_timeout=None, reserve=Reserve(tokens=5))
    async def act(ctx, text):
        ctx.spend(tokens=3, usd=0.5)
        if text == "hang" and not healthy:
            await asyncio.Event().wait()
        troubles = {"fail": TerminalError("no"), "flaky": OSError("again"), "down": Unavailable()}
        if text in troubles and not healthy:
            raise troubles[text]
        return text.upper()

    agents.agent(guarded, approval="guards")(act)
    for name, capability in PATHS.items():
        home = supervisor if "local" in name else agents
        home.agent(capability, attempt_timeout=None, read_only="early" in name)(act)

    @supervisor.workflow(story, input=TICKETS, output=RESULTS, key=lambda words: words[0])
    async def tell(ctx, words):
        told = ctx.memory.setdefault("told", [])
        for word in words[1:]:
            told.append(await say(ctx, word))
        return told

    return agents, supervisor


async def say(ctx, word):
    if word == "signal":
        return await ctx.receive("go", str)
    if word in ("nap", "sleep"):
        return await asyncio.sleep(1 if word == "nap" else 3600, word)
    if word == "chance":
        return await ctx.call(step, f"{ctx.uuid()} {ctx.now():%H:%M:%S}")
    if word == "hold":
        return await ctx.call(step, "fail", retry=Retry(on_exhausted="hold"))
    if word == "cleanup":
        try:
            await asyncio.sleep(3600)
        finally:
            await ctx.call(step, "hang")
    if word in RARER:
        return await RARER[word](ctx)
    retry = Retry(backoff=600, max_backoff=600)
    return await ctx.call(step, word, retry=retry, fallback=["none"], on_delay=lambda _: None)


async def spend(ctx):
    with ctx.budget(tokens=100, calls=10):
        return await ctx.call(step, "a") + await ctx.call(step, "hang")


async def ask_twice(ctx):
    return await ctx.ask("First?", str, context={"n": 1}) + await ctx.ask("Second?", str)


async def detach(ctx):
    ctx.start("later", "detached", detach=True, id="detached")
    return "started"


async def get_approval(ctx):
    return await ctx.call(guarded, "approved")


async def be_probed(ctx):
    return "".join(await ctx.call(story, ["parent", "nap"], timeout=None))


async def call_a_child(ctx):
    return "".join(await ctx.call(story, ["child", "sleep"]))


async def fail_then_clean_up(ctx):
    try:
        return await ctx.call(step, "fail")
    finally:
        await ctx.call(step, "cleaned")


async def take_every_path(ctx):
    calls = (ctx.call(each, text) for each in PATHS.values() for text in ("a", "hang"))
    return "".join(await asyncio.gather(*calls))


RARER = {
    "paths": take_every_path,
    "kept": fail_then_clean_up,
    "budget": spend,
    "ask": ask_twice,
    "detach": detach,
    "approval": get_approval,
    "parent": call_a_child,
    "probe": be_probed,
}


async def leave_work_in_every_state(mesh):
    for words in (
        ["done", "a"],
        ["done", "hang"],
        ["done", "queued"],
        ["journal", "chance", "nap", "signal", "signal"],
        *([word, word] for word in ("sleep", "hold", "fail", "flaky", "down", *RARER)),
    ):
        await mesh.start(story, words, id="-".join(words))
    mesh.produce(TICKETS, ["ticket", "é🙂", "sleep"])
    mesh.produce(TICKETS, b"\xff not json", key=b"key")
    await mesh.start(step, "flaky", id="outside", retry=Retry(backoff=600, max_backoff=600))
    cleaning = await mesh.start(story, ["cleanup", "cleanup"], id="cleanup")
    paused = await mesh.start(story, ["paused", "nap"], id="paused")
    await paused.pause()
    await mesh.advance(2)
    await mesh.answer((await mesh.questions("default"))[0], "one", comment="sure")
    await cleaning.cancel()
    journal = await mesh.start(story, ["journal"], id="journal-chance-nap-signal-signal")
    await journal.signal("go", "first")
    mesh._control("supervisor", 0, Cancel(capability="story", call_id="yet-to-come"))
    mesh._control("supervisor", 0, RetryRun(capability="story", call_id="gone", revision=0))
    for partition in range(2):
        retry = RetryRun(capability="story", call_id="kept-kept", revision=0, relayed=True)
        mesh._control("supervisor", partition, retry)
    mesh.redrive(next(d for d in mesh.dead_letters if d.call and d.call.held))
    await mesh.advance(0.5)
    topics, now = mesh._log.topics, mesh._log.now
    entries = (
        Heartbeat(service="agents", at=now, open_breakers=["x"], owns=[0, 1]),
        Pause(capability="other", at=now),
    )
    mesh._log.append(Record(topics.registry, 0, e.key.encode(), e.encode()) for e in entries)
    handled = Handled(letter_id="old", action="discard", at=now, reason="spam")
    mesh._log.append([Record(topics.handled, None, b"old", handled.encode())])
    audit = Audit(
        at=now, by="on-call", action="cancel", capability="story", subject="x", detail="y"
    )
    mesh._log.append([Record(topics.audit, None, None, audit.encode())])


async def _add_format_2(mesh):
    """A query and its report, and what a resize and a takeover can leave."""
    topics, address = mesh._log.topics, ReplyAddress(topic="callmesh.replies", partition=999)
    for query in Query(call_id="list", census=True), Query(call_id="find", ids=["done-a"]):
        record = Record("callmesh.supervisor.control", 0, b"query", query.encode())
        mesh._log.append([record._replace(headers=address.request_headers())])
    mesh._control("supervisor", 0, CallClosed(capability="step", call_id="moved"))
    located = Locate(capability="story", call_id="located", up_to="deferred/0002/9/1", home="key")
    mesh._control("supervisor", 0, located)
    mesh._control("supervisor", 0, Cancel(capability="story", call_id="x", data_key="1" * 24))
    erase = Erase(data_keys=["0" * 24]).encode()
    mesh._log.append([Record(topics.of("supervisor", "control"), 0, b"erase", erase)])
    await mesh.advance()
    _add_leases(mesh)
    cancel = Cancel(capability="story", call_id="deferred")
    rows = {
        "forward/question": ForwardRow(partition=1, expires_at=mesh._log.now + 3600),
        "step/run/story/gone/0": _STEP,
        f"erasure/{'1' * 24}": ErasureRow(),
        "conversation/story/gone/0": ConversationRow(text='["hello"]\n'),
        "deferred/0002/9/1": DeferredRow(
            message=cancel, lane="control", partition=0, offset=1, written_at=1
        ),
    }
    state = topics.of("supervisor", "state")
    mesh._log.append(Record(state, 0, key.encode(), row.encode()) for key, row in rows.items())


def _add_leases(mesh):
    topics, call = mesh._log.topics, LeasedCall(capability="step", call_id="away", turn=(0, 1, 0))
    control = topics.of("agents", "control")
    for message in (
        Lease(life="worker.0", calls=[call]),
        Handback(life="worker.0", call=call, outcome=Outcome(output="AWAY")),
        StepsTaken(call=call, steps=[_STEP]),
        Tick(id="worker.1/2/3"),
    ):
        mesh._log.append([Record(control, 0, b"worker.0", message.encode())])
    about = {"recovering": "evicted", "suspects": 1, "outlived": ["worker.0"]}
    for entry in (
        Encryption(ring="2" * 24, has_plain_ids=True, has_data_keys=True),
        Recall(service="agents", calls=[call]),
        StepsKept(service="agents", counts={"worker-1": 1, "worker-2": None}),
        Condition(service="agents", worker="worker", at=mesh._log.now, **about),
    ):
        mesh._log.append([Record(topics.registry, 0, entry.key.encode(), entry.encode())])


def _text(data):
    return None if data is None else data.decode("latin-1")


def _bytes(text):
    return None if text is None else text.encode("latin-1")


def load(path):
    """The records of a sample, in which each character stands for one byte."""
    return [
        Record(topic, partition, _bytes(key), _bytes(value), [(n, _bytes(v)) for n, v in headers])
        for topic, partition, key, value, headers in map(json.loads, path.read_text().splitlines())
    ]


def save(records, path):
    checkout = f"{Path(__file__).resolve().parents[2]}/"  # which tracebacks would give away
    with path.open("x") as file:
        for r in records:
            headers = [[name, _text(value)] for name, value in r.headers]
            line = json.dumps([r.topic, r.partition, _text(r.key), _text(r.value), headers])
            print(line.replace(checkout, ""), file=file)


async def _sample():
    agents, supervisor = services(healthy=False)
    async with Mesh(always_replay=True) as mesh:  # so that runs that wait are dormant
        for service in supervisor, agents:
            mesh._launch(service, mesh._fake_loop)  # where a handler can hang and hold nothing up
        await leave_work_in_every_state(mesh)
        await _add_format_2(mesh)
        return mesh._log.in_order


if __name__ == "__main__":
    save(asyncio.run(_sample()), Path(sys.argv[1]))
