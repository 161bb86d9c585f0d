"""Sends the events of an early request's handler to its caller: see `runtime/agent_events.py`."""

from collections.abc import Callable, Iterator, Set
from dataclasses import replace

from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.calling.calls import Calls
from callmesh.core.state.world import World
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.limits import MAX_EVENT_TEXT_BYTES, MAX_RELAYED_EVENTS
from callmesh.protocol.messages import AgentEvent, Progress, Request
from callmesh.protocol.records import Record
from callmesh.protocol.rows import JobRow
from callmesh.protocol.secrets import hide
from callmesh.protocol.values import clip


class Relay:
    def __init__(
        self, world: World, scheduler: Scheduler, calls_of_partition: Callable[[int], Calls]
    ) -> None:
        self._world = world
        self._scheduler = scheduler
        self._calls_of_partition = calls_of_partition

    def route(self, row: JobRow, events: list[AgentEvent], *, are_last: bool) -> None:
        if row.is_committed:  # so they need not race its outcome, if its partition has moved
            self._world.publish(row.request, events)
            return
        job = self._scheduler.job_of(events[0].execution, row)
        if job and job.is_local and not self._world.is_batch_full:
            self._calls_of_partition(job.partition).on_events(row.request, events)
        elif job and are_last and not job.is_local and _fit_in_a_reply(events):
            job.events = events
        else:
            self._send(row.request, row.reply_to, events)

    def _send(
        self, request: Request, addresses: list[ReplyAddress], events: list[AgentEvent]
    ) -> None:
        world, key = self._world, request.call_id.encode()
        for piece in _pieces(_without(events, world.layout.secrets)):
            value = Progress.of(request, piece).encode()
            world.effects.announcements += [
                Record(address.topic, address.partition, key, value, address.reply_headers())
                for address in addresses
                if world.topics.split(address.topic)
            ]


def _fit_in_a_reply(events: list[AgentEvent]) -> bool:
    """Only if the handler has said nothing, and its start has not been sent already."""
    return len(events) == 1 and events[0].kind == "started"


def _without(events: list[AgentEvent], secrets: Set[str]) -> Iterator[AgentEvent]:
    for event in events:
        text = event.text and clip(hide(event.text, secrets), MAX_EVENT_TEXT_BYTES)
        yield replace(event, text=text)


def _pieces(events: Iterator[AgentEvent]) -> Iterator[list[AgentEvent]]:
    """Each fits in a record."""
    piece: list[AgentEvent] = []
    size = 0
    for event in events:
        piece.append(event)
        size += len(event.text or "")
        if len(piece) == MAX_RELAYED_EVENTS or size >= 4 * MAX_EVENT_TEXT_BYTES:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece
