"""Progress of a call tree, for viewers. Nothing in the mesh depends on an event."""

from collections.abc import Iterable, Set
from typing import Any, Literal

from pydantic import Field
from pydantic_core import to_json

from callmesh.protocol.audit import RECEIPT
from callmesh.protocol.base import Time, Usage, Versioned
from callmesh.protocol.messages import Failure, Request
from callmesh.protocol.names import Topics, partition_of
from callmesh.protocol.records import Record
from callmesh.protocol.secrets import hide, hide_within

# Kinds that are no part of a call's progress, and that those who follow a call are not given.
SIDE_KINDS = "input", "output", RECEIPT


class Event(Versioned):
    """One thing that happened to a call.

    `kind` is `called`, `started`, `progress`, `token`, `thinking`, `step`, `retrying`, `held`,
    `parked`, `asked`, `answered`, `paused`, `resumed`, `continued`, `ended`, `input`, `output` or
    `receipt`. Skip kinds that you do not know: later releases add more.
    """

    type: Literal["event"] = "event"
    kind: str
    at: Time
    root: str
    parent: str | None = None
    call_id: str
    capability: str
    service: str = Field(description="Who wrote this event")
    attempt: int = 1
    execution: str | None = Field(
        default=None, description="One run of a handler; a crash starts another"
    )
    sequence: int = Field(default=0, description="Order within the execution")
    key: str | None = Field(default=None, description="Of a keyed run")
    text: str | None = None
    data: Any = Field(default=None, description="What came with progress, or a whole value")
    input: str | None = Field(default=None, description="JSON text, cut to a bound")
    output: str | None = Field(default=None, description="JSON text, cut to a bound")
    failure: Failure | None = None
    usage: Usage | None = None

    @classmethod
    def about(cls, request: Request, kind: str, service: str, at: float, **details: Any) -> "Event":
        return cls(**draft_event(request, kind, service, at, **details))

    def hide(self, secrets: Set[str]) -> None:
        _hide(vars(self), secrets)

    def record(self, topics: Topics, partitions: int) -> Record:
        partition = partition_of(self.root, partitions)
        return Record(topics.events, partition, self.root.encode(), self.encode())


# An event's fields. A worker writes many and reads none, so it does without the model.
Draft = dict[str, Any]


def draft_event(request: Request, kind: str, service: str, at: float, **details: Any) -> Draft:
    event = {
        "v": 1,
        "type": "event",
        "kind": kind,
        "at": at,
        "root": request.root or request.call_id,
        "call_id": request.call_id,
        "capability": request.capability,
        "service": service,
        "attempt": request.attempt,
        "sequence": 0,
    }
    if request.data_key is not None:  # second, as in a message
        event = {"v": 1, "data_key": request.data_key} | event
    if request.parent is not None:
        event["parent"] = request.parent
    if request.key is not None:
        event["key"] = request.key
    for name, detail in details.items():
        if detail is not None:
            event[name] = detail
    return event


def event_records(
    events: Iterable[Draft], topics: Topics, partitions: int, secrets: Set[str]
) -> list[Record]:
    topic, records = topics.events, []
    for event in events:
        if secrets:
            _hide(event, secrets)
        root = event["root"]
        value = to_json(event, exclude_none=True)
        records.append(Record(topic, partition_of(root, partitions), root.encode(), value))
    return records


def _hide(event: Draft, secrets: Set[str]) -> None:
    for name in event.keys() & {"text", "input", "output"}:
        event[name] = event[name] and hide(event[name], secrets)
    if "data" in event:
        event["data"] = hide_within(event["data"], secrets)
