"""Samples what Kafka keeps no history of: how much work waits, and for how long."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

from callmesh.kafka.cluster import Cluster
from callmesh.kafka.unread import read_unread
from callmesh.protocol.registry import Registration
from callmesh.views.backlog import Backlog, HoldUp, Unread, UnreadRequest, backlogs_of
from callmesh_gateway.feed import Registry
from callmesh_gateway.index.database import Database
from callmesh_gateway.waiting import on_kafka

log = logging.getLogger("callmesh.gateway")

_SAMPLE_SECONDS = 10
_POINTS_KEPT = 86_400 // _SAMPLE_SECONDS
_FRESH_SECONDS = 1.0  # while someone is looking
_WAIT_SECONDS = 2.0
_RESTS_PER_SAMPLE = 3  # so that a big backlog cannot keep a core busy


class Point(NamedTuple):
    at: float
    unread: int
    queued: int
    oldest_wait: float


@dataclass(frozen=True)
class Sample:
    began_at: float
    ended_at: float
    unread: Unread
    backlogs: dict[str, Backlog]

    @property
    def point(self) -> Point:
        backlogs = self.backlogs.values()
        unread = sum(each.unread for each in backlogs) + sum(self.unread.beyond.values())
        since = min((each.since for each in backlogs if each.since), default=self.ended_at)
        queued = sum(each.queued for each in backlogs)
        return Point(self.ended_at, unread, queued, max(self.ended_at - since, 0))

    def requests_for(self, run_id: str) -> list[UnreadRequest]:
        return self._by_id.get(run_id, [])

    @cached_property
    def _by_id(self) -> dict[str | None, list[UnreadRequest]]:
        by_id: dict[str | None, list[UnreadRequest]] = {}
        for request in self.unread.requests:
            if request.root is None:
                by_id.setdefault(request.run_id, []).append(request)
        return by_id


class Sampler:
    def __init__(self, cluster: Cluster, database: Database, registry: Registry) -> None:
        self.history: deque[Point] = deque(maxlen=_POINTS_KEPT)
        self.latest: Sample | None = None
        self._cluster = cluster
        self._database = database
        self._registry = registry
        self._is_wanted = asyncio.Event()
        self._has_sampled = asyncio.Event()

    async def fresh(self) -> Sample | None:
        """The latest, which is an old one if Kafka does not soon answer."""
        if self.latest is None or time.time() - self.latest.ended_at > _FRESH_SECONDS:
            self._is_wanted.set()
            self._has_sampled.clear()
            await _wait(self._has_sampled, _WAIT_SECONDS)
        return self.latest

    async def sample_forever(self) -> NoReturn:
        while True:
            directory, began = self._registry.directory, time.monotonic()
            given = list(directory.registrations.values()), set(directory.paused)
            try:
                self._note(await on_kafka(self._sample, *given))
                rest = min((time.monotonic() - began) * _RESTS_PER_SAMPLE, _SAMPLE_SECONDS)
            except Exception as error:  # the chart then has a gap
                log.warning("the backlog is not being counted: %s", error)
                rest = _SAMPLE_SECONDS
            self._is_wanted.clear()
            await asyncio.sleep(rest)
            await _wait(self._is_wanted, _SAMPLE_SECONDS)

    def _note(self, sample: Sample) -> None:
        self.latest = sample
        self._has_sampled.set()
        if not self.history or sample.ended_at - self.history[-1].at >= _SAMPLE_SECONDS:
            self.history.append(sample.point)

    def _sample(self, offers: list[Registration], paused: set[str]) -> Sample:
        began_at, unread = time.time(), read_unread(self._cluster, offers)
        groups = self._database.db.execute(
            "SELECT held_for, min(held_since), hold_kind, count(*) FROM runs "
            "WHERE held_for IS NOT NULL AND held_since <= ? GROUP BY held_for, hold_kind",
            (now := time.time(),),
        )
        hold_ups = [(HoldUp(*columns), count) for *columns, count in groups]
        return Sample(began_at, now, unread, backlogs_of(unread, hold_ups, paused, now))


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
