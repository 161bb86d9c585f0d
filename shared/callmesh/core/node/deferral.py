"""Messages that wait for a partition's history to be read.

Without the history, an id that is not open may be new or may have ended, and guessing would run a
ticket twice or lose a retry. Such a message becomes a row, so that its offset can be committed and
the messages behind it can go on. Once the history is read, these rows count as the front of the
topic that they came from: control goes at once, and requests take their turns as new work.
"""

from collections.abc import Callable
from functools import partial

from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.world import World
from callmesh.protocol.audit import tag_headers, tag_of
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
        data_key=message.data_key,
        message=message,
        lane=lane,
        reply_to=address,
        traceparent=traceparent_of(record),
        action=tag_of(record),
        partition=record.partition or 0,
        offset=record.offset,
        written_at=record.timestamp,
    )


def record_in(world: World, row: DeferredRow) -> Record:
    headers = [*(row.reply_to.request_headers() if row.reply_to else ())]
    headers += [*trace_headers(row.traceparent), *tag_headers(row.action)]
    topic, message = world.topics.of(world.service.name, row.lane), row.message
    key, value = message.call_id.encode(), message.encode()
    return Record(topic, row.partition, key, value, headers, row.offset, row.written_at)


class Deferral:
    """`handle` is given each message's record again, once `must_wait` is false of it."""

    def __init__(
        self,
        state: PartitionState,
        handle: Callable[[Record], None],
        must_wait: Callable[[Deferrable], bool],
    ) -> None:
        self._state = state
        self._world = state.world
        self._handle = handle
        self._must_wait = must_wait
        self._world.deferring.add(state.partition)

    def keep(self, row: DeferredRow, order: int) -> str:
        """Returns the row's key."""
        key = deferred_key(self._world.layout.partitions, _WORKERS_RANK, f"{order:019}")
        self._state.put(key, row)
        self._world.deferring.add(self._state.partition)
        return key

    @property
    def has_ready_request(self) -> bool:
        table = self._state.table
        if "deferred/requests" not in table.state.tallies:
            self._world.deferring.discard(self._state.partition)
            return False
        return not table.is_reading("history")

    def take_request(self) -> None:
        if first := self._state.table.state.first("deferred/requests"):
            self._take(first.key)

    def resume(self, after: str = "") -> None:
        """Call it before the history is read, too.

        A resize leaves control for runs that are open, which a later record must not overtake.
        """
        if self._state.table.state.count("deferred/control"):
            self._state.set_timer("deferred", None, AT_ONCE, partial(self._take_control, after))

    def _take_control(self, after: str) -> None:
        rows, index = self._state.table.state, "deferred/control"
        is_skipping = self._state.table.is_reading("history")
        if entry := next(rows.scan(index, after), None) if is_skipping else rows.first(index):
            self._take(entry.key)
            self.resume(str(entry))

    def _take(self, row_key: str) -> None:
        row, world = self._state.read(row_key, DeferredRow), self._world
        if self._must_wait(row.message):
            return
        self._state.delete(row_key)
        world.cause = "deferred"
        self._handle(record_in(world, row))
