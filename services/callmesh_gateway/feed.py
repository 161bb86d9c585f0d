"""Keeps the index current, and hands new events to the viewers.

Its thread is the index's only writer. Between polls for new records it gives `Backfill` and
`Upkeep` one short step each, and lets `Scrubber` rewrite the file after an erasure.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from callmesh.core.state.directory import SILENT_SECONDS, Directory
from callmesh.errors import SetupError
from callmesh.kafka.cluster import Cluster, TopicInfo
from callmesh.kafka.reader import BEGINNING, Reader, read_all
from callmesh.operator_client import last_heard
from callmesh.protocol.records import Place, Record
from callmesh.protocol.registry import Heartbeat
from callmesh_gateway.backfill import Backfill, Wishes
from callmesh_gateway.index.database import Database
from callmesh_gateway.index.events import Frame
from callmesh_gateway.index.rows import changelog_of
from callmesh_gateway.index.scrubbing import Scrubber
from callmesh_gateway.index.writer import Writer
from callmesh_gateway.older_records import far_behind, leave_for_later, read_in_thread
from callmesh_gateway.upkeep import Upkeep

log = logging.getLogger("callmesh.gateway")

_CHECK_SECONDS = 5.0
_POLL_SECONDS = 0.05
_FILL_AT_LEAST_EVERY_SECONDS = 0.25
_RETRY_SECONDS = 2.0
_BEHIND_SECONDS = 5.0
_FEW_RECORDS = 250  # a reader that is behind gets twice as many at a time


class _WatchedDirectory(Directory):
    """Also times each silence itself, because with every worker down nobody else would."""

    def notice_silence(self) -> bool:
        before, now = self.silent, time.time()
        super().notice_silence()
        heard = last_heard(self).items()
        self.silent |= {name for name, at in heard if now - at > SILENT_SECONDS}
        return self.silent != before


class Registry:
    """Who serves what. Only the event loop's thread touches it.

    A record's timestamp is when the feed read it, so that only this machine's clock matters.
    """

    def __init__(self) -> None:
        self.directory = _WatchedDirectory()
        self._breakers: dict[str, float] = {}

    @property
    def open_breakers(self) -> set[str]:
        """In any worker, lately."""
        since = time.time() - SILENT_SECONDS / 2
        self._breakers = {name: at for name, at in self._breakers.items() if at > since}
        return set(self._breakers)

    @property
    def services_down(self) -> list[str]:
        self.directory.notice_silence()
        return sorted({each.service for each in self.directory.serving()} & self.directory.silent)

    def apply(self, records: list[Record]) -> None:
        for record in records:
            self.directory.apply(record)
            with suppress(ValueError):
                if (record.key or b"").startswith(b"heartbeat/"):
                    beat = Heartbeat.model_validate_json(record.value or b"")
                    self._breakers |= dict.fromkeys(beat.open_breakers, record.timestamp)


class Feed:
    """`on_news` is called from its thread, with new events and the registry's records."""

    def __init__(
        self,
        cluster: Cluster,
        database: Database,
        on_news: Callable[[list[Frame], list[Record]], object],
    ) -> None:
        self.current_at = 0.0  # when it last had nothing more to read
        self.has_begun = False  # until then, the index does not know what it lacks
        self.wishes = Wishes()
        self._cluster = cluster
        self._topics = cluster.settings.topics
        self._database = database
        self._on_news = on_news
        self._registry_position = BEGINNING
        self._registry_end = 0  # when the feed began
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="feed", daemon=True)
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return time.time() - self.current_at < _BEHIND_SECONDS

    def close(self) -> None:
        self._closing.set()
        self._thread.join(5)

    def _run(self) -> None:
        db, data_keys = self._database.db, self._cluster.clients.storage.data_keys
        writer = Writer(db, self._topics, data_keys)
        scrubber = Scrubber(db) if data_keys else None
        while not self._closing.is_set():
            try:
                self._follow(writer, scrubber)
            except Exception as error:
                log.warning("the index is not being updated: %s", error)
                if isinstance(error, SetupError):
                    self._read_registry(writer)
                self._closing.wait(_RETRY_SECONDS)

    def _read_registry(self, writer: Writer) -> None:
        """By itself. It may say that the ring is wrong, in a poll that could not be decrypted."""
        with suppress(Exception):  # the cause has been logged
            starts = {Place(self._topics.registry, 0): self._registry_position}
            self._take(writer, list(read_all(self._cluster, starts)))

    def _sources(self) -> dict[str, TopicInfo]:
        topics = self._topics
        changelogs = [name for name in self._cluster.topic_names() if changelog_of(topics, name)]
        return self._cluster.describe(
            [topics.events, topics.dlq, topics.handled, topics.audit, *changelogs]
        )

    def _as_read(self, entry: Record) -> Record:
        """Of the past there is only its writer's word, which the next heartbeat corrects."""
        now = time.time()
        is_past = entry.offset < self._registry_end
        return entry._replace(timestamp=min(entry.timestamp, now) if is_past else now)

    def _resume(self, writer: Writer, sources: dict[str, TopicInfo]) -> dict[Place, int]:
        if not self.has_begun:
            (self._registry_end,) = self._cluster.ends([Place(self._topics.registry, 0)]).values()
            writer.forget(far_behind(self._cluster, writer.positions(), sources))
        starts = writer.resume(sources, time.time(), partial(leave_for_later, self._cluster))
        self.has_begun = True
        return starts

    def _follow(self, writer: Writer, scrubber: Scrubber | None) -> None:
        """Returns when the topics to read have changed."""
        sources, registry = self._sources(), self._topics.registry
        starts = self._resume(writer, sources)
        backfill = Backfill(writer, self.wishes, partial(read_in_thread, self._cluster))
        upkeep = Upkeep(self._cluster, writer, starts)
        everything = starts | {Place(registry, 0): self._registry_position}
        check_at, fill_by, wait = time.monotonic() + _CHECK_SECONDS, 0.0, 0.0
        with closing(Reader(self._cluster, everything)) as reader:
            while not self._closing.is_set():
                records = reader.poll(wait)
                has_registered = self._take(writer, records)
                is_idle = len(records) < _FEW_RECORDS
                if reader.caught_up and is_idle:
                    self.current_at = time.time()
                # A worker makes or grows its topics before it registers.
                if has_registered or time.monotonic() > check_at:
                    if upkeep.has_changed(sources, self._sources):
                        return
                    check_at = time.monotonic() + _CHECK_SECONDS
                upkeep.step(reader)
                if scrubber:
                    scrubber.step()
                # New records come first, but a mesh that is never quiet must not stop the backfill.
                if reader.caught_up and (is_idle or time.monotonic() > fill_by):
                    wait = 0.0 if backfill.step() else _POLL_SECONDS
                    fill_by = time.monotonic() + _FILL_AT_LEAST_EVERY_SECONDS
                else:
                    wait = _POLL_SECONDS

    def _take(self, writer: Writer, records: list[Record]) -> bool:
        """Indexes the records and tells of them. Whether a worker has just registered."""
        entries = [self._as_read(each) for each in records if each.topic == self._topics.registry]
        frames = writer.apply(records) if records else []
        if entries or frames:
            self._on_news(frames, entries)
        if entries:
            self._registry_position = entries[-1].offset + 1
        keys = (entry.key or b"" for entry in entries if entry.offset >= self._registry_end)
        return any(key.startswith(b"capability/") for key in keys)
