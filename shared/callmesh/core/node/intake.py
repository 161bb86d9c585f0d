"""Turns a record of an input topic into a request, on its way to the partition that owns its run.

It keeps no state, so the input topic can have any partition count and any partitioner.

A run's id is its record's identity. A stored run may instead be named by a digest of its parsed
input, which is all that the first release compared. So a request sets out under that id, to the
partition that would have such a run, and takes its own id there: see `homing.py`. With
encryption it goes on in the same way from its plain id to its keyed one.
"""

import codecs
import json
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from callmesh.capability import Capability
from callmesh.core.node.subjects import file_under_subject, needs_filing
from callmesh.core.serving.shares import fill_in_share
from callmesh.core.state.world import World
from callmesh.definitions import WorkflowDefinition
from callmesh.protocol.any_size import write_any_size
from callmesh.protocol.audit import tag_of, with_tag
from callmesh.protocol.big import Big
from callmesh.protocol.cloudevents import Payload, payload_of
from callmesh.protocol.headers import trace_headers
from callmesh.protocol.messages import Failure, Request, Source
from callmesh.protocol.names import digest, partition_of
from callmesh.protocol.records import Record
from callmesh.protocol.secrets import field_names, secrets_in
from callmesh.protocol.values import BadValue, Json, canonical, canonical_json, parse_value

_NUMBER = "\x00number"
_MAX_DIGITS = 400


class ParsedId:
    """An `id=` under which records are the same if they parse to the same value."""

    def __init__(self, capability: Capability[Any, Any]) -> None:
        self._capability = capability

    def __call__(self, value: Any) -> str:
        return digest(self._capability.name, canonical(self._capability._input.adapter, value))


@dataclass(slots=True)
class Taken:
    """What one workflow makes of a record. Nothing has been sent yet."""

    workflow: WorkflowDefinition
    outcome: Request | Failure
    traceparent: str | None
    unsaved: Big | None = None  # the input, if the request is to have its reference


def take_in(
    world: World, workflow: WorkflowDefinition, record: Record, overtook: int | None
) -> Taken:
    source = Source(
        topic=record.topic,
        topic_id=world.layout.input_topic_ids[record.topic],
        partition=record.partition or 0,
        offset=record.offset,
        overtook=overtook,
    )
    payload = Payload(None, None)
    try:
        payload = payload_of(record)
        request, unsaved = _request(world, workflow, payload, source)
    except BadValue as error:
        failure = Failure(kind=error.kind, message=str(error), may_have_happened=False)
        secrets = _secrets_of(payload.data, _secret_fields(workflow))
        return Taken(workflow, failure.without(secrets), None)
    return Taken(workflow, request, payload.traceparent, unsaved)


def send_on(world: World, taken: Taken, record: Record) -> None:
    name, request = taken.workflow.capability.name, taken.outcome
    if (tag := tag_of(record)) and tag.capability != name:
        record, tag = with_tag(record, None), None  # it was redriven for another of its readers
    if isinstance(request, Failure):
        world.reject_record(record, request, name, _secret_fields(taken.workflow))
        return
    world.acknowledge(tag)
    world.effects.records.append(
        Record(
            world.topics.of(world.service.name, "requests"),
            partition_of(request.home, world.layout.partitions),
            record_key_of(world, request),
            request.encode(),
            trace_headers(taken.traceparent),
        )
    )


def record_key_of(world: World, request: Request) -> bytes:
    """A record's key is never encrypted, and a plain digest there would give short values away."""
    is_plain = request.source is not None and not request.source.keyed
    return (world.layout.keyed("run", request.call_id) if is_plain else request.call_id).encode()


def is_named_by_digest(workflow: WorkflowDefinition) -> bool:
    """Whether its runs' ids follow from their records' text, and not from the user's `id`."""
    is_by_place = workflow.input is not None and workflow.input.repeats == "run"
    return not is_by_place and (workflow.id is None or isinstance(workflow.id, ParsedId))


def run_id_of(workflow: WorkflowDefinition, encoded: bytes, *, has_store: bool = False) -> str:
    """Of the run that a plain record starts, unkeyed. Raises `BadValue` if it would start none."""
    value, _, _ = _read(workflow, encoded, has_store)
    return _ids(workflow, value, encoded, None).own


class _Ids(NamedTuple):
    own: str
    in_first_release: str


def _request(
    world: World, workflow: WorkflowDefinition, payload: Payload, source: Source
) -> tuple[Request, Big | None]:
    name, encoded = workflow.capability.name, (payload.data or b"").removeprefix(codecs.BOM_UTF8)
    value, written, key = _read(workflow, encoded, world.layout.has_store)
    if workflow.input and workflow.input.repeats == "run":
        by_place = digest(name, source.topic_id, source.partition, source.offset)
        ids = _Ids(by_place, by_place)
    else:
        ids = _ids(workflow, value, encoded, payload.event_id)
    source = source.model_copy(update={"run_id": ids.own})
    request = Request(capability=name, call_id=ids.in_first_release, key=key, source=source)
    if not world.layout.has_plain_ids:  # so there is no older id to look for
        own = world.layout.keyed("run", ids.own) if is_named_by_digest(workflow) else ids.own
        request.call_id, source.run_id, source.keyed = own, own, True
    fill_in_share(world, workflow, request, value)
    if needs_filing(world, workflow, request):
        file_under_subject(world, workflow, request, value)
    if isinstance(written, Big):
        return request, written
    request.input_json = written
    return request, None


def _read(
    workflow: WorkflowDefinition, encoded: bytes, has_store: bool
) -> tuple[Any, Json | Big, str | None]:
    """The record's value, the JSON that gives its run the same value, and its key."""
    takes, what = workflow.capability._input, f"the input of {workflow.capability.name}"
    if not encoded:
        raise BadValue(f"{what} is missing: the record has no value")
    value = parse_value(takes.adapter, encoded, what)
    write = partial(takes.write_parsed, value, json.loads(encoded), what)
    written = write_any_size(takes, value, what, write, has_store=has_store)
    return value, written, workflow.key_of(value)


def _secret_fields(workflow: WorkflowDefinition) -> list[str]:
    return field_names(workflow.capability._input.shape.secret_fields)


def _ids(
    workflow: WorkflowDefinition, value: Any, encoded: bytes, event_id: tuple[bytes, bytes] | None
) -> _Ids:
    capability = workflow.capability
    if event_id is not None:  # two events with the same data are two events
        by_event = digest(capability.name, *event_id)
        chosen = None if isinstance(workflow.id, ParsedId) else workflow.id_of(value)
        return _Ids(chosen or by_event, by_event)
    own = workflow.id_of(value) or digest(capability.name, _identity(encoded))
    id_of = ParsedId(capability)
    if (parsed := id_of(value)) == own:
        return _Ids(own, own)
    # If each parse gives another value, as with a `default_factory`, no stored run can match.
    again = parse_value(capability._input.adapter, encoded, f"the input of {capability.name}")
    return _Ids(own, parsed if id_of(again) == parsed else own)


def _identity(encoded: bytes) -> str:
    """The same whatever the spacing, the order of keys, the escapes and the spelling of numbers."""
    return canonical_json(json.loads(encoded, parse_float=_number))


def _number(text: str) -> object:
    """Equal only for equal numbers. A float would lose digits, and they all count."""
    try:
        exact = Decimal(text)
    except ArithmeticError:
        return {_NUMBER: text}
    if exact.adjusted() < _MAX_DIGITS and exact == exact.to_integral_value():
        return int(exact)
    if exact == Decimal(repr(float(text))):
        return float(text)
    _, digits, _ = exact.as_tuple()
    return {_NUMBER: [exact < 0, "".join(map(str, digits)).rstrip("0"), exact.adjusted()]}


def _secrets_of(encoded: bytes | None, fields: list[str]) -> set[str]:
    try:
        return secrets_in(json.loads(encoded or b""), fields)
    except (ValueError, RecursionError):
        return set()
