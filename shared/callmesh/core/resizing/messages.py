"""Puts the messages that wait for a stopped service on their new partitions, in order.

Left in the topics, they would be passed on behind newer ones, and a key's runs would begin out of
order. So they become deferred rows, which a worker takes before any record of their topic. Those
that were already on their way to a key's partition come before those that have yet to be passed on.
"""

from collections.abc import Iterator

from callmesh.core.node.deferral import deferred_key, deferred_row
from callmesh.core.resizing.homes import Homes
from callmesh.core.resizing.rows import Change
from callmesh.core.state.partition_state import decode_as
from callmesh.protocol.headers import reply_address
from callmesh.protocol.messages import (
    Answer,
    AnySteering,
    Deferrable,
    Lease,
    Query,
    QueryRun,
    Request,
    Signal,
    StepsTaken,
    Tick,
    decode_message,
)
from callmesh.protocol.records import Record
from callmesh.protocol.registry import entry_partition
from callmesh.protocol.rows import DeferredRow, SourceRow, row_key
from callmesh.protocol.values import BadValue, check_value

_ON_ITS_WAY, _OTHER = range(2)


def deferred_moves(homes: Homes) -> Iterator[list[Change]]:
    """For those that a worker had deferred. They are older than any that is unread."""
    done = deferred_key(homes.after, 0, "").removesuffix("0/")
    for number, partition in homes.table.partitions.items():
        for key, value in partition.items("state", "deferred/"):
            if not key.startswith(done):
                row, place = decode_as(key, value, DeferredRow), key.removeprefix("deferred/")
                moved = _defer(homes, row, number, f"0/{place}")
                yield [Change("state", number, key, None), *moved]


def take_unread(homes: Homes, record: Record) -> list[Change] | None:
    """None if it must be written to its partition again, for a worker to refuse or pass on."""
    try:
        message = decode_message(record.value)
        if isinstance(message, Query | Lease | StepsTaken | Tick):
            return []
        if not isinstance(message, Request | AnySteering):
            return None
        if isinstance(message, Request | Signal):
            check_value(message.input if isinstance(message, Request) else message.value, "it")
        row = deferred_row(message, record, reply_address(record))
    except BadValue:
        return None
    return _defer(homes, row, record.partition or 0, f"1/{row.lane}/{record.offset:019}")


def _defer(homes: Homes, row: DeferredRow, origin: int, place: str) -> list[Change]:
    partitions, rank = _route(homes, row.message, origin)
    key = deferred_key(homes.after, rank, f"{origin:03}/{place}")
    return [Change("state", number, key, row.encode()) for number in partitions]


def _route(homes: Homes, message: Deferrable, origin: int) -> tuple[list[int], int]:
    if isinstance(message, Answer):
        return [origin], _OTHER  # which passes it on, if its question has moved
    if not isinstance(message, Request):
        return _route_steering(homes, message, origin)
    if message.key is None and message.capability in homes.keyed:
        return [entry_partition(message.capability, homes.first)], _OTHER
    if (source := message.source) and not source.counted:
        key = row_key("source", message.capability, source.topic_id, source.partition)
        mark = homes.table.open(origin).state.get(key)
        if mark is not None and source.offset <= decode_as(key, mark, SourceRow).offset:
            return [], _OTHER  # intake was reading old records again
        # Offsets rise only along one path, and several now lead to one partition.
        source.topic_id = f"{source.topic_id[:200]}/{origin}-of-{homes.before}"
    return [homes.new(message.home)], _ON_ITS_WAY


def _route_steering(homes: Homes, message: AnySteering, origin: int) -> tuple[list[int], int]:
    """Also marks the message with how far it has come."""
    name = homes.name_for_message(message.capability, message.call_id, origin)
    partitions = _targets(homes, message, name, origin)
    rank = _ON_ITS_WAY if message.relayed else _OTHER
    if isinstance(message, Signal | QueryRun) and len(partitions) > 1:
        message.copied = True
    # Once with its run, it must stay ahead of later ones in a second resize too.
    message.relayed |= name is not None
    message.relayed_among = homes.after if message.relayed else None
    return partitions, rank


def _targets(homes: Homes, message: AnySteering, name: str | None, origin: int) -> list[int]:
    if name is not None:
        is_spare_copy = message.relayed and origin != homes.old(name)
        return [] if is_spare_copy else [homes.new(name)]
    # With its key unknown, every partition was sent a copy. The new ones get the first one's.
    is_template = message.relayed and origin == 0
    return [origin, *(range(homes.before, homes.after) if is_template else ())]
