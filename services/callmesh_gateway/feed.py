"""The gateway's one consumer: keeps the index current, and hands new events to the viewers."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from callmesh.core.state.directory import SILENT_SECONDS, Directory
from callmesh.kafka.cluster import Cluster, TopicInfo
from callmesh.kafka.inspector import Inspector
from callmesh.kafka.reader import BEGINNING, Reader
from callmesh.operator_client import last_heard
from callmesh.protocol.records import Place, Record
from callmesh.protocol.registry import Heartbeat
from callmesh_gateway.index.database import Database
from callmesh_gateway.index.events import Frame
from callmesh_gateway.index.writer import Writer

log = logging.getLogger("callmesh.gateway")

_PRUNE_SECONDS = 60.0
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
        writer = Writer(self._database.db, self._topics)
        while not self._closing.is_set():
            try:
                self._follow(writer)
            except Exception as error:
                log.warning("the index is not being updated: %s", error)
                self._closing.wait(_RETRY_SECONDS)

    def _sources(self) -> dict[str, TopicInfo]:
        topics = self._topics
        states = [topics.of(name, "state") for name in Inspector(self._cluster).services()]
        return self._cluster.describe(
            [topics.events, topics.dlq, topics.handled, topics.audit, *states]
        )

    def _as_read(self, entry: Record) -> Record:
        """Of the past there is only its writer's word, which the next heartbeat corrects."""
        now = time.time()
        is_past = entry.offset < self._registry_end
        return entry._replace(timestamp=min(entry.timestamp, now) if is_past else now)

    def _follow(self, writer: Writer) -> None:
        """Returns when the topics to read have changed."""
        sources, registry = self._sources(), self._topics.registry
        starts = writer.resume(sources, time.time())
        heard = {topic for topic in sources if self._topics.split(topic)}
        check_at = 0.0
        if self._registry_position == BEGINNING:
            (self._registry_end,) = self._cluster.ends([Place(registry, 0)]).values()
        everything = starts | {Place(registry, 0): self._registry_position}
        with closing(Reader(self._cluster, everything)) as reader:
            while not self._closing.is_set():
                records = reader.poll()
                entries = [self._as_read(record) for record in records if record.topic == registry]
                frames = writer.apply(records) if records else []
                if entries or frames:
                    self._on_news(frames, entries)
                if entries:
                    self._registry_position = entries[-1].offset + 1
                # A service makes its topics before it registers, so a new name means new topics.
                named = {self._topics.of(_service_in(entry), "state") for entry in entries}
                is_new, heard = bool(named - heard), heard | named
                if reader.caught_up and len(records) < _FEW_RECORDS:
                    self.current_at = time.time()
                if is_new or (reader.caught_up and time.monotonic() > check_at):
                    if self._sources() != sources:
                        return
                    if reader.caught_up:
                        writer.prune(self._cluster.beginnings(starts), time.time())
                        check_at = time.monotonic() + _PRUNE_SECONDS


def _service_in(entry: Record) -> str:
    key = (entry.key or b"").decode(errors="replace")
    return "" if key.startswith("pause/") else key.rpartition("/")[2]
