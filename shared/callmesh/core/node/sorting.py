"""Sorts a record of new work as it is polled: where it waits, and in whose share.

This only decides the order. The record is read afresh when it is taken, so one that cannot be
sorted waits with the plain ones, and is refused then.
"""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from callmesh.core.serving.shares import fill_in_share, lacks_share
from callmesh.core.state.observations import Notice
from callmesh.core.state.turns import COMMON, Share, share_of
from callmesh.core.state.world import World
from callmesh.definitions import Definition, WorkflowDefinition
from callmesh.protocol.blobs import is_reference
from callmesh.protocol.cloudevents import payload_of
from callmesh.protocol.messages import Request, decode_message
from callmesh.protocol.records import Record
from callmesh.protocol.values import BadValue, parse_value


class Group(NamedTuple):
    """The records of a capability that declares `fair_by` or `priority`."""

    capability: str
    is_passed_on: bool  # as a request to the partition of its run, where it waits again


class Sorted(NamedTuple):
    group: Group | None = None  # None for the plain ones
    share: Share = COMMON
    capability: str = ""  # if it is known
    key: str | None = None  # it must not overtake an earlier record with this key
    goes_in_order: bool = (
        False  # its key is unknown, so it and all before it are taken as they came
    )
    call_id: str | None = None


PLAIN = Sorted()


class Sorter:
    def __init__(self, world: World, readers: Mapping[str, Sequence[WorkflowDefinition]]) -> None:
        definitions = world.service._definitions()
        self._world = world
        self._is_on = world.table.has_history  # a worker of 0.1.0 would take records again
        self._takes_turns = {each.capability.name for each in definitions if each.takes_turns}
        self._inputs = {
            topic: each[0] if len(each) == 1 and each[0].takes_turns else None
            for topic, each in readers.items()
        }
        for topic, each in readers.items():
            if self._inputs[topic] is None and any(workflow.takes_turns for workflow in each):
                text = (
                    f"several workflows read {topic}, so its backlog is read in order, whatever "
                    "their fair_by and priority: give each a service of its own"
                )
                world.effects.warnings.append(Notice(text))

    def has_groups(self, topic: str) -> bool:
        return self._is_on and bool(self._inputs.get(topic, self._takes_turns))

    def sort(self, record: Record) -> Sorted:
        try:
            if record.topic not in self._inputs:
                may_matter = self._takes_turns or b'"priority"' in (record.value or b"")
                return self._sort_request(record) if may_matter and self._is_on else PLAIN
            workflow = self._inputs[record.topic]
            return self._sort_input(workflow, record) if workflow and self._is_on else PLAIN
        except BadValue:
            return PLAIN

    def _sort_input(self, workflow: WorkflowDefinition, record: Record) -> Sorted:
        encoded = (payload_of(record).data or b"").removeprefix(codecs.BOM_UTF8)
        value = parse_value(workflow.capability._input.adapter, encoded, "the input")
        request = Request(capability=workflow.capability.name, call_id="")
        return self._by_value(workflow, request, value, is_passed_on=True)

    def _sort_request(self, record: Record) -> Sorted:
        request = decode_message(record.value)
        if not isinstance(request, Request) or request.erased:
            return PLAIN
        name = request.capability
        definition = self._world.service._definition(name)
        is_keyed = isinstance(definition, WorkflowDefinition) and definition.key is not None
        # One that is put off needs no room yet, but must not overtake an earlier one on its key.
        if request.not_before and not is_keyed:
            return PLAIN
        if definition is None or name not in self._takes_turns:
            share = Share(None, share_of(request).priority)
            # Nobody has looked for its key's earlier requests, so it can pass others only on disk.
            return Sorted(goes_in_order=share.is_raised) if is_keyed else Sorted(None, share, name)
        lacks_key = is_keyed and request.key is None
        if is_reference(request.input) or not (lacks_key or lacks_share(definition, request)):
            group, share = Group(name, lacks_key), share_of(request)
            return Sorted(group, share, name, request.key, lacks_key, request.call_id)
        value = definition.capability._decode_input(request.input_json)
        return self._by_value(definition, request, value, is_passed_on=lacks_key)

    def _by_value(
        self, definition: Definition, request: Request, value: Any, *, is_passed_on: bool
    ) -> Sorted:
        name, key = request.capability, request.key
        fill_in_share(self._world, definition, request, value)
        if is_passed_on and isinstance(definition, WorkflowDefinition):
            key = definition.key_of(value)
        return Sorted(
            Group(name, is_passed_on), share_of(request), name, key, call_id=request.call_id or None
        )
