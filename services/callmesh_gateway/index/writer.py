"""Applies Kafka's records to the index, and removes what Kafka no longer has."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from sqlite3 import Connection

from pydantic_core import to_json

from callmesh.kafka.cluster import TopicInfo
from callmesh.protocol.audit import ERASE, Audit
from callmesh.protocol.erasure import data_key_of
from callmesh.protocol.events import Event
from callmesh.protocol.letters import Handled
from callmesh.protocol.names import Topics
from callmesh.protocol.records import Place, Record
from callmesh.storage.data_keys import DataKeys
from callmesh.views.letters import open_letters
from callmesh_gateway.index import actions, erasures, events, gaps, rows, side_events, texts
from callmesh_gateway.index.database import skipping_the_unreadable
from callmesh_gateway.index.events import Frame

# Half of the time for which each changelog keeps a tombstone. An index that was away for longer
# could miss one.
_MAX_ABSENCE_SECONDS = {"state": 300.0, "history": 1800.0}
EDGE_SECONDS = 86_400.0

# For partitions that are new to the index: the offsets to leave as a gap. Reading begins after it.
GapChooser = Callable[[list[Place]], Mapping[Place, range]]


class Writer:
    """Each method is one transaction, which includes the positions that it moves."""

    def __init__(self, db: Connection, topics: Topics, data_keys: DataKeys | None = None) -> None:
        self.db = db
        self.topics = topics
        self._data_keys = data_keys
        self._logs = {
            topics.dlq: ["letters"],
            topics.handled: ["handled"],
            topics.audit: ["audit", "outcomes"],
        }

    def positions(self) -> dict[Place, int]:
        found = self.db.execute("SELECT topic, part, next FROM positions")
        return {Place(topic, part): offset for topic, part, offset in found}

    def resume(
        self, found: Mapping[str, TopicInfo], now: float, choose_gaps: GapChooser = lambda _: {}
    ) -> dict[Place, int]:
        """Where to go on reading. What came from a topic that is gone or was remade is dropped."""
        query = "SELECT topic, topic_id, min(synced_at) FROM positions GROUP BY topic"
        outdated = []
        for topic, topic_id, synced_at in self.db.execute(query).fetchall():
            changelog = rows.changelog_of(self.topics, topic)
            is_stale = changelog and now - synced_at > _MAX_ABSENCE_SECONDS[changelog.lane]
            if is_stale or topic not in found or found[topic].id != topic_id:
                outdated.append(topic)
        self.forget(outdated)
        known = self.positions()
        new = [place for info in found.values() for place in info.places if place not in known]
        chosen = choose_gaps(new)
        with self.db as db:
            for place in new:
                gap = chosen.get(place, range(0))
                db.execute(
                    "INSERT INTO positions VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)",
                    (*place, found[place.topic].id, gap.stop, now, gap.start, gap.stop, len(gap)),
                )
        return self.positions()

    def apply(self, records: Iterable[Record]) -> list[Frame]:
        """For records that follow all that are indexed from their partitions."""
        frames: list[Frame] = []
        changes = rows.Changes(self.topics)
        reached: dict[Place, int] = {}
        if self._data_keys:  # an erasure must come before the rows and frames that it covers
            records = sorted(records, key=lambda record: record.topic != self.topics.audit)
        with self.db as db:
            for record in records:
                reached[record.place] = record.offset + 1
                with skipping_the_unreadable((*record.place, record.offset)):
                    if record.topic == self.topics.events:
                        if event := self._for_viewers(record):
                            frames.append(events.add_event(db, event, record))
                    elif record.topic in self._logs:
                        self._add_to_log(record)
                    else:
                        changes.add(erasures.as_it_remains(db, record))
            if changes.values or changes.deleted:
                rows.apply_newer(db, changes, {gap.place for gap in gaps.every(db)})
            db.executemany(
                "UPDATE positions SET next = ? WHERE topic = ? AND part = ?",
                [(offset, *place) for place, offset in reached.items()],
            )
        return frames

    def fill(self, place: Place, start: int, records: Sequence[Record]) -> None:
        """`records` are all that the partition has from `start` to the end of its gap, in order."""
        changes = rows.Changes(self.topics)
        roots: set[str | None] = set()
        with self.db as db:
            for record in records:
                with skipping_the_unreadable((*place, record.offset)):
                    if place.topic == self.topics.events:
                        if event := self._for_viewers(record):
                            roots.add(events.add_older_event(db, event, record))
                    elif place.topic in self._logs:
                        self._add_to_log(record)
                    else:
                        changes.add(erasures.as_it_remains(db, record))
            rows.apply_older(db, changes)
            for root in filter(None, roots):
                events.mark_tree(db, root)
            is_closed = gaps.shrink(db, place, start, records[0].timestamp if records else None)
            if is_closed and (changelog := rows.changelog_of(self.topics, place.topic)):
                rows.forget_tombstones(db, changelog, place.partition)

    def mark(self, roots: Iterable[str], max_events: int) -> None:
        """Marks those of the trees that need it, and stops at the first to pass the bound."""
        with self.db as db:
            for root in roots:
                if max_events > 0 and not events.is_marked(db, root):
                    max_events -= events.mark_tree(db, root)

    def seal_deletions(self) -> bool:
        with self.db as db:
            return rows.seal(db)

    def drop_sealed(self, limit: int) -> bool:
        """See `rows.py` for when this is safe. Whether none is left."""
        if any(rows.changelog_of(self.topics, gap.place.topic) for gap in gaps.every(self.db)):
            return False  # the record that a row moved to may be in the gap
        with self.db as db:
            return rows.drop_sealed(db, limit)

    def prune(self, beginnings: Mapping[Place, int], now: float) -> None:
        """Call it only when caught up: it also notes that the index is current."""
        with self.db as db:
            for (topic, part), first in beginnings.items():
                if topic == self.topics.events:
                    texts.prune(db, part, first)
                    for table in "events", "executions", *side_events.TABLES:
                        db.execute(
                            f"DELETE FROM {table} WHERE part = ? AND position < ?", (part, first)
                        )
                for table in self._logs.get(topic, ()):
                    db.execute(f"DELETE FROM {table} WHERE position < ?", (first,))
                if topic == self.topics.audit:
                    db.execute("DELETE FROM erased WHERE position < ? AND is_scrubbed", (first,))
            db.execute("DELETE FROM edges WHERE seen_at < ?", (now - EDGE_SECONDS,))
            db.execute("UPDATE positions SET synced_at = ?", (now,))

    def forget(self, topics: Collection[str]) -> None:
        """Drops what came from the topics, so that they are read afresh."""
        if self.topics.audit in topics and self._data_keys and erasures.holds_erasable(self.db):
            # An erasure may be among the audit records that are now read late, or never.
            topics = {place.topic for place in self.positions()}
        with self.db as db:
            db.executemany("DELETE FROM positions WHERE topic = ?", [(name,) for name in topics])
            tables = [table for topic in topics for table in self._logs.get(topic, ())]
            if self.topics.events in topics:
                tables += "events", "executions", "unmarked_trees", *side_events.TABLES
                for (part,) in db.execute("SELECT DISTINCT part FROM texts").fetchall():
                    texts.prune(db, part, 2**62)
            changelogs = list(filter(None, (rows.changelog_of(self.topics, t) for t in topics)))
            if any(rows.changelog_of(self.topics, place.topic) for place in self.positions()):
                for changelog in changelogs:
                    rows.forget(db, changelog)
            elif changelogs:  # emptying a table is far quicker than deleting its rows one by one
                tables += "rows", "tombstones", "runs", "questions"
                db.execute("DELETE FROM texts WHERE part IS NULL")
            for table in tables:
                db.execute(f"DELETE FROM {table}")

    def _for_viewers(self, record: Record) -> Event | None:
        if erasures.is_erased(self.db, data_key_of(record.value)):
            return None
        event = Event.model_validate_json(record.value or b"")
        return None if side_events.add(self.db, event, record) else event

    def _add_to_log(self, record: Record) -> None:
        db = self.db
        if record.topic == self.topics.audit:
            self._add_audit(record)
        elif record.topic == self.topics.handled:
            note = Handled.model_validate_json(record.value or b"")
            handled = note.letter_id, record.offset, note.action, note.at, note.reason
            db.execute("INSERT OR IGNORE INTO handled VALUES (?, ?, ?, ?, ?)", handled)
        elif not erasures.is_erased(db, data_key := erasures.data_key_of_letter(record)):
            (letter,) = open_letters(self.topics, [record])
            db.execute(
                "INSERT OR IGNORE INTO letters VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    *(letter.about.id, record.offset, letter.about.at, letter.about.capability),
                    *(letter.state, letter.cause, letter.about.failure.message),
                    *(to_json(letter.as_json()).decode(), data_key),
                ),
            )

    def _add_audit(self, record: Record) -> None:
        audit = Audit.model_validate_json(record.value or b"")
        actions.add_audit(self.db, audit, record.offset)
        if audit.action == ERASE and audit.data_keys and self._data_keys:
            for data_key in audit.data_keys:
                self._data_keys.note_erased(data_key)
            erasures.erase(self.db, audit.data_keys, record.offset)
