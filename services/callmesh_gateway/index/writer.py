"""Applies Kafka's records to the index, and removes what Kafka no longer has."""

from collections.abc import Iterable, Mapping
from sqlite3 import Connection

from pydantic_core import to_json

from callmesh.kafka.cluster import TopicInfo
from callmesh.protocol.audit import Audit
from callmesh.protocol.letters import Handled
from callmesh.protocol.names import Topics
from callmesh.protocol.records import Place, Record
from callmesh.views.letters import open_letters
from callmesh_gateway.index import runs
from callmesh_gateway.index.database import skipping_the_unreadable
from callmesh_gateway.index.events import Frame, add_event

# A state topic forgets a deletion after ten minutes, so an index that was away could miss one.
_MAX_ABSENCE_SECONDS = 300.0
_EDGE_SECONDS = 86_400.0


class Writer:
    def __init__(self, db: Connection, topics: Topics) -> None:
        self._db = db
        self._topics = topics
        self._logs = {topics.dlq: "letters", topics.handled: "handled", topics.audit: "audit"}

    def resume(self, found: Mapping[str, TopicInfo], now: float) -> dict[Place, int]:
        """Where to go on reading. What came from a topic that is gone or was remade is dropped."""
        with self._db as db:
            for topic, topic_id, synced_at in db.execute(
                "SELECT topic, topic_id, min(synced_at) FROM positions GROUP BY topic"
            ).fetchall():
                is_stale = self._topics.split(topic) and now - synced_at > _MAX_ABSENCE_SECONDS
                if is_stale or topic not in found or found[topic].id != topic_id:
                    self._forget(topic)
            db.executemany(
                "INSERT OR IGNORE INTO positions VALUES (?, ?, ?, 0, ?)",
                [(*place, info.id, now) for info in found.values() for place in info.places],
            )
            return {
                Place(t, p): n for t, p, n in db.execute("SELECT topic, part, next FROM positions")
            }

    def apply(self, records: Iterable[Record]) -> list[Frame]:
        frames: list[Frame] = []
        rows: dict[runs.RowId, bytes | None] = {}
        reached: dict[tuple[str, int], int] = {}
        with self._db as db:
            for record in records:
                part, key = record.partition or 0, record.key or b""
                reached[record.topic, part] = record.offset + 1
                with skipping_the_unreadable((record.topic, part, record.offset)):
                    if record.topic == self._topics.events:
                        frames.append(add_event(db, record))
                    elif record.topic in self._logs:
                        self._add_to_log(record)
                    elif (owner := self._topics.split(record.topic)) and runs.is_wanted(key):
                        rows[owner[0], part, key.decode()] = record.value
            runs.apply_rows(db, rows)
            db.executemany(
                "UPDATE positions SET next = ? WHERE topic = ? AND part = ?",
                [(offset, *place) for place, offset in reached.items()],
            )
        return frames

    def prune(self, beginnings: Mapping[Place, int], now: float) -> None:
        """Call it only when caught up: it also notes that the index is current."""
        with self._db as db:
            for (topic, part), first in beginnings.items():
                if topic == self._topics.events:
                    for table in "events", "executions":
                        db.execute(
                            f"DELETE FROM {table} WHERE part = ? AND position < ?", (part, first)
                        )
                elif topic in self._logs:
                    db.execute(f"DELETE FROM {self._logs[topic]} WHERE position < ?", (first,))
            db.execute("DELETE FROM edges WHERE seen_at < ?", (now - _EDGE_SECONDS,))
            db.execute("UPDATE positions SET synced_at = ?", (now,))

    def _add_to_log(self, record: Record) -> None:
        db, value = self._db, record.value or b""
        if record.topic == self._topics.audit:
            audit = Audit.model_validate_json(value)
            about = audit.action, audit.capability, audit.subject, audit.at
            body = audit.model_dump_json(exclude={"v", "type"})
            db.execute(
                "REPLACE INTO audit VALUES (?, ?, ?, ?, ?, ?)", (record.offset, *about, body)
            )
        elif record.topic == self._topics.handled:
            note = Handled.model_validate_json(value)
            handled = note.letter_id, record.offset, note.action
            db.execute("INSERT OR IGNORE INTO handled VALUES (?, ?, ?)", handled)
        else:
            (letter,) = open_letters(self._topics, [record])
            db.execute(
                "INSERT OR IGNORE INTO letters VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (
                    *(letter.about.id, record.offset, letter.about.at, letter.about.capability),
                    *(letter.state, letter.cause, letter.about.failure.message),
                    to_json(letter.as_json()).decode(),
                ),
            )

    def _forget(self, topic: str) -> None:
        if owner := self._topics.split(topic):
            runs.forget_service(self._db, owner[0])
        else:
            for table in [self._logs[topic]] if topic in self._logs else ["events", "executions"]:
                self._db.execute(f"DELETE FROM {table}")
        self._db.execute("DELETE FROM positions WHERE topic = ?", (topic,))
