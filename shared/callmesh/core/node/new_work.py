"""Chooses which record of the requests topic, or of an input topic, is taken next.

Plain records go in order, by priority, whenever `backpressure.py` lets their topic be read. The
records of a capability that declares `fair_by` or `priority` wait here instead, and take turns at
whatever room it has. That costs far less than writing them to its lines on disk and reading them
back, so a worker can look past a long backlog at once.

A record goes to disk after all if it must make way: when too many wait here, when the ranges that
have been taken ahead would not fit in a commit, to take its turn among those on disk already, or
because a cancellation, a pause or a signal waits for it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from callmesh.core.node.backpressure import Backpressure
from callmesh.core.node.read_ahead import ReadAhead, Unread
from callmesh.core.node.sorting import Group, Sorter
from callmesh.core.serving.lines import Lines
from callmesh.core.state.position import Position
from callmesh.core.state.turns import COMMON, Share
from callmesh.core.state.world import World
from callmesh.definitions import WorkflowDefinition
from callmesh.protocol.records import Record
from callmesh.protocol.rows import Line, row_key

# Records that are passed on, and have yet to begin: of one share, and of one capability.
_MAX_PASSED_ON_EACH = 512
_MAX_PASSED_ON = 2048
_RAISED = Share(None, "urgent"), Share(None, "high")


class NewWork:
    def __init__(
        self,
        world: World,
        lines: Lines,
        backpressure: Backpressure,
        readers: Mapping[str, Sequence[WorkflowDefinition]],
    ) -> None:
        self._world = world
        self._lines = lines
        self._backpressure = backpressure
        self._sorter = Sorter(world, readers)
        self._requests_topic = world.topics.of(world.service.name, "requests")
        self._names = self._requests_topic, *readers
        # Since the last cut, by capability.
        self._passed_on: Counter[tuple[str, Share]] = Counter()
        self._passed_on_in_all: Counter[str] = Counter()
        world.on_early_message = self._hurry
        self.clear()

    def clear(self) -> None:
        """Their next owner polls them again."""
        self._world.holds.release_all()
        self.topics = {
            name: ReadAhead(self._world, has_groups=self._sorter.has_groups(name))
            for name in self._names
        }
        self._chosen: dict[str, Unread] = {}

    def put(self, record: Record, position: Position) -> None:
        how = self._sorter.sort(record)
        self.topics[record.topic].put(record, how, position)
        if how.call_id is not None and self._has_early_message(record, how.capability, how.call_id):
            self._hurry(how.capability, how.call_id)

    def _has_early_message(self, record: Record, capability: str, call_id: str) -> bool:
        table = self._world.table.partitions.get(record.partition or 0)
        if table is None or "early" not in table.state.tallies:
            return False
        return table.get(row_key("early", capability, call_id)) is not None

    def _hurry(self, capability: str, call_id: str) -> None:
        self.topics[self._requests_topic].hurry(capability, call_id)

    def choose(self, topic: str) -> Unread | None:
        """It gives the same one until that has been taken."""
        queue = self.topics[topic]
        if topic in self._chosen or not queue or self._backpressure.is_stopped(topic):
            return self._chosen.get(topic)
        unread = queue.next_in_order() or queue.next_hurried() or self._by_turn(topic, queue)
        if unread is None:
            return None
        self._chosen[topic] = queue.first_before(unread)
        return self._chosen[topic]

    def on_taken(self, unread: Unread) -> None:
        self.topics[unread.record.topic].remove(self._chosen.pop(unread.record.topic))
        group, share = unread.sorted.group, unread.sorted.share
        if group and group.is_passed_on:
            self._passed_on[group.capability, share] += 1
            self._passed_on_in_all[group.capability] += 1
        elif group:
            self._world.holds.release(group.capability, share.tenant)

    def on_cut(self) -> None:
        for capability, share in self._passed_on:
            self._world.holds.release(capability, share.tenant)
        self._passed_on.clear()
        self._passed_on_in_all.clear()

    def waiting(self) -> Iterator[tuple[str, Share, int]]:
        for topic in self.topics.values():
            for group, queue in topic.groups.items():
                yield from ((group.capability, share, queue.count(share)) for share in queue.shares)

    def _by_turn(self, topic: str, queue: ReadAhead) -> Unread | None:
        if not queue.has_groups:
            return self._next_plain(topic, queue)
        queue.has_made_way = queue.crowded and not queue.has_made_way
        if queue.has_made_way:
            return queue.oldest()
        for _ in range(len(queue.turns)):
            group = queue.turns[0]
            queue.turns.rotate(-1)
            if unread := self._next_of(group, queue) if group else self._next_plain(topic, queue):
                return unread
        return queue.oldest() if queue.crowded else None

    def _next_plain(self, topic: str, queue: ReadAhead) -> Unread | None:
        if (unread := queue.plain.first()) is None:
            return None
        if not self._backpressure.holds(topic):
            queue.plain.note_served(unread)
            return unread
        for share in _RAISED:
            if first := queue.plain.first_of(share):
                name = first.sorted.capability
                if self._is_long_on_disk(name) and not self._is_on_disk(name, share):
                    return first
        return None

    def _next_of(self, group: Group, topic: ReadAhead) -> Unread | None:
        name, queue = group.capability, topic.groups[group]
        if group.is_passed_on:
            is_held = partial(self._has_passed_on_enough, name)
            unread = queue.first(is_held) if queue and self._can_pass_on(name) else None
        else:
            unread = queue.first(partial(self._is_held, name))
            if unread and not (self._can_begin(name) or self._must_go_to_disk(unread)):
                return None
        if unread:
            queue.note_served(unread)
        return unread

    def _can_begin(self, capability: str) -> bool:
        lines = self._lines
        return not (
            lines.is_shut(capability, self._line_of(capability)) or lines.has_next(capability)
        )

    def _must_go_to_disk(self, unread: Unread) -> bool:
        """Or it would wait here for all that is there."""
        name = unread.sorted.capability
        is_raised = unread.sorted.share.is_raised and self._lines.count_shares(name) > 0
        return is_raised or self._is_long_on_disk(name)

    def _is_long_on_disk(self, capability: str) -> bool:
        """If not, each share there has one turn to come, which the others wait for here."""
        if self._lines.has_any(capability, "woken", COMMON):  # sleepers, which nobody counts
            return True
        return self._backpressure.queued[capability] > self._lines.count_shares(capability) > 0

    def _is_held(self, capability: str, share: Share) -> bool:
        line = self._line_of(capability)
        return self._is_on_disk(capability, share) or self._lines.gate.is_held(
            capability, line, share
        )

    def _is_on_disk(self, capability: str, share: Share) -> bool:
        return self._lines.has_any(capability, self._line_of(capability), share)

    def _can_pass_on(self, capability: str) -> bool:
        count = self._passed_on_in_all[capability]
        if not self._world.tenants.has_limits(capability):  # or limited tenants could take it all
            count += len(self.topics[self._requests_topic].queue_of(Group(capability, False)))
        return count < _MAX_PASSED_ON

    def _has_passed_on_enough(self, capability: str, share: Share) -> bool:
        count = self.topics[self._requests_topic].queue_of(Group(capability, False)).count(share)
        count += self._passed_on[capability, share]
        return count >= _MAX_PASSED_ON_EACH or self._is_on_disk(capability, share)

    def _line_of(self, capability: str) -> Line:
        return "new" if capability in self._world.service._workflows else "job"
