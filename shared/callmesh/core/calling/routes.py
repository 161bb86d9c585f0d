"""Where an open call's request goes, and what is in its way."""

from typing import Protocol

from callmesh.core.state.carriers import Loose
from callmesh.core.state.directory import Directory
from callmesh.core.state.observations import Notice
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.traces import traceparent_of_call
from callmesh.core.state.world import World
from callmesh.definitions import AgentDefinition
from callmesh.protocol.headers import CORRELATION_ID, REPLY_PARTITION, REPLY_TOPIC, TRACEPARENT
from callmesh.protocol.messages import Failure, Request
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import CallRow, Delayed, LocalJob

# The callee did not take the request as it was sent. It is sent again, which uses no attempt.
MISROUTED = "misrouted"


class LocalAgents(Protocol):
    """Runs the calls that stay in the worker: see `agents/local.py`."""

    def agent_for(self, call: CallRow, server: Registration) -> AgentDefinition | None: ...
    def start(self, call: CallRow, *, early: bool) -> None: ...
    def restore(self, call: CallRow, local: LocalJob) -> None: ...
    def cancel(self, call: CallRow, reason: str) -> None: ...
    def drop_steps(self, call: CallRow, capability: str) -> None: ...


def misrouted(*, may_have_happened: bool) -> Failure:
    return Failure(
        kind=MISROUTED,
        message="it must be sent again, through Kafka and after its caller's commit",
        retryable=True,
        retry_after=0,
        may_have_happened=may_have_happened,
    )


def request_record(state: PartitionState, call: CallRow) -> Record:
    """Without a route it has no topic, and is good only for a dead letter."""
    topics, key = state.world.topics, call.request.call_id.encode()
    headers = [
        (REPLY_TOPIC, topics.of(state.world.service.name, "replies").encode()),
        (CORRELATION_ID, key),
        (REPLY_PARTITION, state.partition.to_bytes(4, "big")),
        (TRACEPARENT, traceparent_of_call(call).encode()),
    ]
    if call.route is None:
        return Record("", None, key, call.request.encode(), headers)
    topic = topics.of(call.route.service, call.route.lane)
    # A workflow's requests must keep their order, as a key's runs begin in it.
    kind = Record if call.route.workflow else Loose
    return kind(topic, call.route.partition, key, call.request.encode(), headers)


def is_travelling(call: CallRow) -> bool:
    """Whether a carrier may have its reply."""
    return call.state == "sent" and not call.local and not (call.route and call.route.workflow)


def report_unserved(world: World, request: Request, *, event: bool) -> None:
    """Such a call waits, since services start in any order. But the name may be a mistake."""
    name = request.capability
    if world.directory.note_unserved(name):
        text = f"calls are waiting, or using fallbacks: {world.directory.hint(name)}"
        world.effects.warnings.append(Notice(text, request))
    if event:
        world.event("progress", request, text=f"waiting: {world.directory.hint(name)}")


def delay_of(call: CallRow, directory: Directory) -> Delayed | None:
    """Why the callee counts as down, if it does. A queue or a quick retry is no delay."""
    name, until = call.request.capability, None
    if call.state == "unrouted" and directory.open_for_calls(name) is None:
        reason = f"{name} is paused" if name in directory.paused else f"nobody serves {name}"
    elif call.state == "unavailable":
        reason, until = call.tries.failures[-1].message, call.tries.retry_at
    elif call.state == "held":
        reason = f"{name} waits for a redrive: {call.tries.failures[-1].message}"
    elif call.state == "sent" and call.route and call.route.service in directory.silent:
        reason = f"no worker of {call.route.service} is running"
    else:
        return None
    return Delayed(call_id=call.request.call_id, reason=reason, until=until)
