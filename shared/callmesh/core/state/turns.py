"""Weighted fair queueing: whose waiting work goes next.

Work is grouped into shares, by tenant and priority. Each share that has work is due at some point
on a virtual clock. The one that is due first goes next, and is then due again one stride later. A
higher priority has a shorter stride. A share that joins is due one stride from now, so it neither
waits behind a backlog nor has credit for the time that it was idle, and no share can starve.

A share that cannot go on, as at its tenant's limit, is set aside until `Holds.release`. Whatever
can end such a hold must call that, or the share waits for ever.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from callmesh.protocol.messages import Request
from callmesh.protocol.priority import WEIGHTS, Priority, check_priority

T = TypeVar("T", bound=Hashable)

_STRIDES = {priority: max(WEIGHTS.values()) // weight for priority, weight in WEIGHTS.items()}
_SLACK = 64


class Share(NamedTuple):
    tenant: str | None = None
    priority: Priority = "normal"

    @property
    def is_raised(self) -> bool:
        return WEIGHTS[self.priority] > WEIGHTS["normal"]

    @property
    def text(self) -> str:
        return self.priority + ("" if self.tenant is None else f"/{quote(self.tenant, safe='')}")

    @property
    def text_if_own(self) -> str | None:
        return None if self == COMMON else self.text

    @classmethod
    def parse(cls, text: str) -> "Share":
        priority, has_tenant, tenant = text.partition("/")
        return cls(unquote(tenant) if has_tenant else None, check_priority(priority))


COMMON = Share()

IsHeld = Callable[[Share], bool]


def share_of(request: Request) -> Share:
    if request.tenant is None and request.priority is None:
        return COMMON
    return Share(request.tenant, request.priority or "normal")


class Holds:
    """The shares that one worker has set aside, by capability and tenant."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, str | None], dict[tuple[Turns, Share], None]] = {}

    def add(self, turns: "Turns", share: Share) -> None:
        self._held.setdefault((turns.capability, share.tenant), {})[turns, share] = None

    def discard(self, turns: "Turns", share: Share) -> None:
        if held := self._held.get(name := (turns.capability, share.tenant)):
            held.pop((turns, share), None)
            if not held:
                del self._held[name]

    def release(self, capability: str, tenant: str | None) -> None:
        """Each is looked at again, and may be set aside again."""
        if self._held:
            for turns, share in self._held.pop((capability, tenant), ()):
                turns.put_back(share)

    def release_all(self) -> None:
        for name in [*self._held]:
            self.release(*name)


class Turns:
    def __init__(self, capability: str, holds: Holds) -> None:
        self.capability = capability
        self._holds = holds
        self._now = 0
        self._numbers = itertools.count()
        self._places: dict[Share, tuple[int, int, Share]] = {}
        self._held: dict[Share, int] = {}  # and when each was due
        self._heap: list[tuple[int, int, Share]] = []

    def add(self, share: Share) -> None:
        if share not in self._places and share not in self._held:
            self._push(share, self._now + _STRIDES[share.priority])

    def remove(self, share: Share) -> None:
        if self._places.pop(share, None) is None:
            del self._held[share]
            self._holds.discard(self, share)

    def first(self, is_held: IsHeld | None = None) -> Share | None:
        heap = self._heap
        while heap:
            share = heap[0][2]
            if self._places.get(share) is heap[0]:
                if is_held is None or not is_held(share):
                    return share
                self._held[share] = self._places.pop(share)[0]
                self._holds.add(self, share)
            heapq.heappop(heap)
        return None

    def note_served(self, share: Share) -> None:
        """For one that `first` has given. Another may have been put back ahead of it since."""
        if place := self._places.get(share):
            self._now = max(self._now, place[0])
            self._push(share, self._now + _STRIDES[share.priority])

    def put_back(self, share: Share) -> None:
        """No sooner than it was due, or a share that is often held would always go first."""
        self._push(share, max(self._now, self._held.pop(share)))

    def _push(self, share: Share, due: int) -> None:
        place = self._places[share] = due, next(self._numbers), share
        heapq.heappush(self._heap, place)
        if len(self._heap) > 2 * len(self._places) + _SLACK:
            self._heap[:] = sorted(self._places.values())


class FairQueue(Generic[T]):
    """Each share's items keep their order."""

    def __init__(self, capability: str, holds: Holds) -> None:
        self._turns = Turns(capability, holds)
        self._queues: dict[Share, OrderedDict[T, None]] = {}
        self._shares: dict[T, Share] = {}

    def __len__(self) -> int:
        return len(self._shares)

    def __contains__(self, item: T) -> bool:
        return item in self._shares

    def count(self, share: Share) -> int:
        return len(self._queues.get(share, ()))

    @property
    def shares(self) -> Iterable[Share]:
        return self._queues

    def add(self, item: T, share: Share) -> None:
        if share not in self._queues:
            self._queues[share] = OrderedDict()
            self._turns.add(share)
        self._queues[share][item], self._shares[item] = None, share

    def discard(self, item: T) -> None:
        if (share := self._shares.pop(item, None)) is not None:
            del self._queues[share][item]
            if not self._queues[share]:
                del self._queues[share]
                self._turns.remove(share)

    def first(self, is_held: IsHeld | None = None) -> T | None:
        share = self._turns.first(is_held)
        return None if share is None else next(iter(self._queues[share]))

    def first_of(self, share: Share) -> T | None:
        return next(iter(self._queues.get(share, ())), None)

    def note_served(self, item: T) -> None:
        """For the one that `first` has just given. It stays until it is discarded."""
        self._turns.note_served(self._shares[item])
