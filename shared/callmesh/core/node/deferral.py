"""Messages that wait for a partition's history to be read.

Without the history, an id that is not open may be new or may have ended, and guessing would run a
ticket twice or lose a retry. Such a message becomes a row, so that its offset can be committed and
the messages behind it can go on. Once the history is read, these rows are taken in order, ahead of
any further record.
"""

from collections.abc import Callable

from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.headers import ReplyAddress, trace_headers, traceparent_of
from callmesh.protocol.messages import Deferrable
from callmesh.protocol.names import Lane
from callmesh.protocol.records import Record
from callmesh.protocol.rows import DeferredRow

# After all that a resize to this many partitions has left: see `resizing/messages.py`.
_WORKERS_RANK = 9


def deferred_key(partitions: int, rank: int, place: str) -> str:
    return f"deferred/{partitions:04}/{rank}/{place}"


def deferred_row(message: Deferrable, record: Record, address: ReplyAddress | None) -> DeferredRow:
    lane: Lane = "requests" if record.topic.endswith(".requests") else "control"
    return DeferredRow(
        message=message,
        lane=lane,
        reply_to=address,
        traceparent=traceparent_of(record),
        partition=record.partition or 0,
        offset=record.offset,
        written_at=record.timestamp,
    )


class Deferral:
    """`handle` is given each message's record again."""

    def __init__(self, state: PartitionState, handle: Callable[[Record], None]) -> None:
        self._state = state
        self._world = state.world
        self._handle = handle

    def keep(self, row: DeferredRow, order: int) -> None:
        key = deferred_key(self._world.layout.partitions, _WORKERS_RANK, f"{order:019}")
        self._state.put(key, row)

    def resume(self) -> None:
        if self._state.table.state.count("deferred"):
            self._state.set_timer("deferred", None, AT_ONCE, self._take_one)

    def _take_one(self) -> None:
        table, world = self._state.table, self._world
        if table.is_reading("history") or (first := table.state.first("deferred")) is None:
            return
        row = self._state.read(first.key, DeferredRow)
        self._state.delete(first.key)
        headers = [*(row.reply_to.request_headers() if row.reply_to else ())]
        headers += trace_headers(row.traceparent)
        topic, message = world.topics.of(world.service.name, row.lane), row.message
        key, value = message.call_id.encode(), message.encode()
        world.cause = "deferred"
        self._handle(Record(topic, row.partition, key, value, headers, row.offset, row.written_at))
        self.resume()
