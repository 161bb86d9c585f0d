"""Which of a partition's jobs another worker is running, and for how long to believe that.

A lease is timed in ticks. The owner writes a tick to its own control partition, where the renewals
come, and writes the next a second after it has read that one back. So no two clocks are compared,
and time passes only while the owner is reading all that the other worker sends. By the clock, a
stalled broker, or an open transaction that hides later records, would end every lease.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from callmesh.core.agents.away import RENEWAL_SECONDS
from callmesh.core.agents.job import job_key
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.limits import MAX_CALLS_PER_LEASE
from callmesh.protocol.messages import LeasedCall, Tick, Turn
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Recall, StepsKept

T = TypeVar("T")


class _Lease(NamedTuple):
    turn: Turn
    last_tick: int
    is_claimed: bool  # a worker is known to have been running it


class Leases:
    """`on_lapsed` is given the key of a job, which may never have come to this partition."""

    def __init__(self, state: PartitionState, on_lapsed: Callable[[str], None]) -> None:
        self.ticks = 0
        self._state = state
        self._world = state.world
        self._on_lapsed = on_lapsed
        self._leases: dict[str, _Lease] = {}
        self._is_ticking = False
        self._awaited: str | None = None
        self._numbers = itertools.count()
        # By the batch that must commit first.
        self._recalls: dict[int, dict[Hashable, LeasedCall]] = {}
        self._answers: dict[int, dict[str, int | None]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._leases)

    def __bool__(self) -> bool:
        return bool(self._leases)

    def covers(self, key: str, turn: Turn) -> bool:
        return key in self._leases and self._leases[key].turn == turn

    def is_claimed(self, key: str) -> bool:
        return self._leases[key].is_claimed

    def grant(self, key: str, turn: Turn, ticks: int | None = None, *, is_claimed: bool) -> None:
        if not self._world.has_leases or (key in self._leases and self._leases[key].turn > turn):
            return
        last_tick = self.ticks + (ticks or self._world.layout.lease_ticks)
        self._leases[key] = _Lease(turn, last_tick, is_claimed)
        if not self._is_ticking:
            self._is_ticking = True
            self._send_tick()

    def end(self, key: str, turn: Turn) -> bool:
        """Whether that attempt had a lease. A job may be waiting for another attempt's to lapse."""
        return self.covers(key, turn) and bool(self._leases.pop(key))

    def on_tick(self, tick: Tick) -> None:
        if tick.id != self._awaited:
            return
        self._awaited, self.ticks = None, self.ticks + 1
        for key in [key for key, lease in self._leases.items() if lease.last_tick <= self.ticks]:
            del self._leases[key]
            self._world.pace((self._state.partition, "lapse", key), partial(self._on_lapsed, key))
        self._state.set_timer("tick", None, self._world.now + RENEWAL_SECONDS, self._tick_again)

    def recall(self, call: LeasedCall) -> None:
        """Once the attempt's end is committed: until then, only its worker has the outcome."""
        batch = self._world.batch
        if batch not in self._recalls:
            self._world.after_commit(partial(self._send_recalls, batch))
        self._recalls.setdefault(batch, {})[job_key(call), call.turn] = call

    def answer_steps(self, execution: str, count: int | None) -> None:
        """Once they are committed."""
        batch = self._world.batch
        if batch not in self._answers:
            self._world.after_commit(partial(self._send_answers, batch))
        self._answers.setdefault(batch, {})[execution] = count

    def drop(self) -> None:
        self._recalls.clear()
        self._answers.clear()

    def _tick_again(self) -> None:
        self._is_ticking = bool(self._leases)
        if self._is_ticking:
            self._send_tick()

    def _send_tick(self) -> None:
        world = self._world
        # A worker can own a partition twice in one life, and find an old tick of its own unread.
        self._awaited = f"{world.life}/{world.batch}/{next(self._numbers)}"
        topic, value = world.topics.of(world.service.name, "control"), Tick(id=self._awaited)
        world.effects.records.append(Record(topic, self._state.partition, b"tick", value.encode()))

    def _send_recalls(self, batch: int) -> None:
        for calls in _in_pieces(self._recalls.pop(batch, {}).values()):
            self._announce(Recall(service=self._world.service.name, calls=calls))

    def _send_answers(self, batch: int) -> None:
        for counts in _in_pieces(self._answers.pop(batch, {}).items()):
            self._announce(StepsKept(service=self._world.service.name, counts=dict(counts)))

    def _announce(self, entry: Recall | StepsKept) -> None:
        record = Record(self._world.topics.registry, 0, entry.key.encode(), entry.encode())
        self._world.effects.announcements.append(record)


def _in_pieces(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while piece := list(itertools.islice(rest, MAX_CALLS_PER_LEASE)):
        yield piece
