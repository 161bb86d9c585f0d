"""One topic's records of new work that are polled but not yet taken. They are still in Kafka.

They can be taken in any order, since `position.py` has which have been. But the runs of one key
begin in the order of their records, so `first_before` must be asked before any is taken.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass

from callmesh.core.node.record_queue import HIGH_BYTES, HIGH_RECORDS
from callmesh.core.node.sorting import Group, Sorted
from callmesh.core.state.position import Position
from callmesh.core.state.turns import COMMON, FairQueue
from callmesh.core.state.world import World
from callmesh.protocol.records import Place, Record, TopicChanged

_BYTES_PER_RECORD = 1000  # the bound is in bytes too: this many for each record allowed


@dataclass(slots=True, eq=False)
class Unread:
    record: Record
    sorted: Sorted
    start: int  # just past the record before it


class _Partition:
    def __init__(self, position: Position) -> None:
        self.position = position
        self.polled_to = position.offset
        self.waiting: OrderedDict[Unread, None] = OrderedDict()
        self.in_order_to = 0


class ReadAhead:
    """It reports itself crowded from its bound down to half of that, so that pausing is rare."""

    def __init__(self, world: World, *, has_groups: bool) -> None:
        self.has_groups = has_groups
        self.crowded = False
        self.has_made_way = False  # on its last turn
        self.turns: deque[Group | None] = deque([None])  # None is for the plain ones
        self.plain: FairQueue[Unread] = FairQueue("", world.holds)
        self.groups: dict[Group, FairQueue[Unread]] = {}
        self._world = world
        self._partitions: dict[Place, _Partition] = {}
        self._keys: dict[tuple[Group | None, str], deque[Unread]] = {}
        self._in_order: dict[_Partition, None] = {}  # those that may have to go in order for now
        self._by_id: dict[tuple[str, str], Unread] = {}
        self._hurried: dict[Unread, None] = {}
        self._count = self._bytes = 0
        self._most = HIGH_RECORDS, HIGH_BYTES
        if has_groups:
            self._look_further()

    def __len__(self) -> int:
        return self._count

    def put(self, record: Record, how: Sorted, position: Position) -> None:
        if (partition := self._partitions.get(place := record.place)) is None:
            partition = self._partitions[place] = _Partition(position)
        if record.offset < partition.polled_to:
            raise TopicChanged(f"{record.topic} went back to offset {record.offset}")
        unread, partition.polled_to = Unread(record, how, partition.polled_to), record.offset + 1
        if position.has_taken(record.offset):
            return
        partition.waiting[unread] = None
        self.queue_of(how.group).add(unread, how.share)
        if how.key is not None:
            self._keys.setdefault((how.group, how.key), deque()).append(unread)
        if how.call_id is not None:
            self._by_id.setdefault((how.capability, how.call_id), unread)
        if how.goes_in_order:
            partition.in_order_to, self._in_order[partition] = record.offset + 1, None
        if (how.share != COMMON or how.goes_in_order) and not self.has_groups:
            self._look_further()
        self._count, self._bytes = self._count + 1, self._bytes + len(record.value or b"")
        self.crowded |= self._count >= self._most[0] or self._bytes >= self._most[1]

    def queue_of(self, group: Group | None) -> FairQueue[Unread]:
        if group is None:
            return self.plain
        if group not in self.groups:
            self.groups[group] = FairQueue(group.capability, self._world.holds)
            self.turns.append(group)
        return self.groups[group]

    def hurry(self, capability: str, call_id: str) -> None:
        if unread := self._by_id.get((capability, call_id)):
            self._hurried[unread] = None

    def next_hurried(self) -> Unread | None:
        return next(iter(self._hurried), None)

    def first_before(self, unread: Unread) -> Unread:
        """It, or else a record that must go before it. Each step leads to one polled earlier."""
        while (key := unread.sorted.key) is not None:
            if (first := self._keys[unread.sorted.group, key][0]) is unread:
                break
            partition = self._partitions[first.record.place]
            unread = next(iter(partition.waiting)) if self._is_ragged(partition) else first
        return unread

    def next_in_order(self) -> Unread | None:
        """Of a partition where none may be taken ahead just now."""
        for partition in [*self._in_order] if self._in_order else ():
            first = next(iter(partition.waiting), None)
            if first and (first.start < partition.in_order_to or self._is_ragged(partition)):
                return first
            del self._in_order[partition]
        return None

    def oldest(self) -> Unread:
        """Of the partition that has the most."""
        longest = max(self._partitions.values(), key=lambda each: len(each.waiting))
        return next(iter(longest.waiting))

    def overtaken_by(self, unread: Unread) -> int | None:
        """The first offset that still waits before it."""
        first = next(iter(self._partitions[unread.record.place].waiting))
        return None if first is unread else first.start

    def remove(self, unread: Unread) -> None:
        """It has been taken."""
        record, how = unread.record, unread.sorted
        partition = self._partitions[record.place]
        del partition.waiting[unread]
        self.queue_of(how.group).discard(unread)
        if how.call_id is not None:
            self._by_id.pop((how.capability, how.call_id), None)
            self._hurried.pop(unread, None)
        if how.key is not None:
            self._keys[how.group, how.key].popleft()
            if not self._keys[how.group, how.key]:
                del self._keys[how.group, how.key]
        first = next(iter(partition.waiting), None)
        if first is None or first.start > unread.start:
            partition.position.move_to(first.start if first else partition.polled_to)
        else:
            partition.position.take_ahead(unread.start, record.offset + 1)
            if self._is_ragged(partition):
                self._in_order[partition] = None
        self._count, self._bytes = self._count - 1, self._bytes - len(record.value or b"")
        if self._count <= self._most[0] // 2 and self._bytes <= self._most[1] // 2:
            self.crowded = False

    def _is_ragged(self, partition: _Partition) -> bool:
        return partition.position.most_characters > self._world.layout.max_ahead_characters

    def _look_further(self) -> None:
        most = self._world.layout.max_read_ahead
        self._most = most, max(most * _BYTES_PER_RECORD, HIGH_BYTES)
