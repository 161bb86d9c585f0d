"""Mirrors the rows of runs, questions and schedules, with a copy for each partition.

Two rules make the result independent of the order in which partitions are read.

The newest record of a key wins. A gap is filled from its end, so an older record is taken only if
its partition has given neither a row nor a tombstone for the key. Tombstones are kept for that
until the gap closes. Without them, a deleted row would come back.

A run or question that moves never vanishes. One transaction writes the row to one partition and a
tombstone to another, and the tombstone may be read first. So a tombstone only flags the copy as
deleted, and `runs.py` still shows it if there is no later one. It is dropped in three steps:
`seal` notes the flagged copies; the feed reads every changelog up to the end that it then has,
and so has read whatever those tombstones' transactions wrote; and `drop_sealed` drops them.
"""

from collections.abc import Container, Iterable
from sqlite3 import Connection
from typing import NamedTuple
from urllib.parse import unquote

from callmesh.protocol.erasure import data_key_of, remains_of
from callmesh.protocol.names import Topics
from callmesh.protocol.records import Place, Record
from callmesh.protocol.rows import CallRow, JobRow, QuestionRow, RunRow, decode_row
from callmesh_gateway.index import runs
from callmesh_gateway.index.database import skipping_the_unreadable

_OUTLASTING_TOMBSTONES = ("run/", "job/", "question/")
_KINDS = (b"run/", b"job/", b"call/", b"question/", b"schedule/")
_FLAGGED, _SEALED = 1, 2  # values of `rows.deleted`, which is 0 for a live copy
_THE_COPY = "service = ? AND lane = ? AND part = ? AND key = ?"
_OWNER = "service, key, run_id, capability"
_ERASED_AT_ONCE = 20  # each can be a megabyte


class Changelog(NamedTuple):
    service: str
    lane: str


class _CopyId(NamedTuple):
    service: str
    lane: str
    part: int
    key: str


def changelog_of(topics: Topics, topic: str) -> Changelog | None:
    parts = topics.split(topic)
    return Changelog(*parts) if parts and parts[1] in ("state", "history") else None


class Changes:
    """One batch of records, reduced to each copy's last value and whether it was then deleted."""

    def __init__(self, topics: Topics) -> None:
        self.values: dict[_CopyId, bytes] = {}
        self.deleted: dict[_CopyId, Place] = {}
        self._topics = topics

    def add(self, record: Record) -> None:
        key = record.key or b""
        if _is_wanted(key) and (changelog := changelog_of(self._topics, record.topic)):
            copy = _CopyId(*changelog, record.partition or 0, key.decode())
            if record.value is None:
                self.deleted[copy] = record.place
            else:
                self.values[copy] = record.value
                self.deleted.pop(copy, None)


def apply_newer(db: Connection, changes: Changes, with_gaps: Container[Place]) -> None:
    touched: list[runs.Owner] = []
    for copy, value in changes.values.items():
        if copy not in changes.deleted or copy.key.startswith(_OUTLASTING_TOMBSTONES):
            touched += _store(db, copy, value)
    for copy, place in changes.deleted.items():
        touched += _delete(db, copy)
        if place in with_gaps:
            db.execute("INSERT OR IGNORE INTO tombstones VALUES (?, ?, ?, ?)", copy)
    runs.summarise(db, touched)


def apply_older(db: Connection, changes: Changes) -> None:
    db.executemany("INSERT OR IGNORE INTO tombstones VALUES (?, ?, ?, ?)", changes.deleted)
    newer = (
        f"SELECT 1 FROM rows WHERE {_THE_COPY} UNION ALL SELECT 1 FROM tombstones WHERE {_THE_COPY}"
    )
    touched: list[runs.Owner] = []
    for copy, value in changes.values.items():
        if not db.execute(newer, (*copy, *copy)).fetchone():
            touched += _store(db, copy, value)
    runs.summarise(db, touched)


def seal(db: Connection) -> bool:
    """Whether there is any copy to drop."""
    return db.execute(f"UPDATE rows SET deleted = {_SEALED} WHERE deleted > 0").rowcount > 0


def drop_sealed(db: Connection, limit: int) -> bool:
    """Whether none is left."""
    some = f"SELECT rowid FROM rows WHERE deleted > 0 AND deleted = {_SEALED} LIMIT ?"
    dropped = _owners(
        db.execute(f"DELETE FROM rows WHERE rowid IN ({some}) RETURNING {_OWNER}", (limit,))
    )
    runs.summarise(db, dropped)
    return len(dropped) < limit


def forget_tombstones(db: Connection, changelog: Changelog, part: int) -> None:
    db.execute(
        "DELETE FROM tombstones WHERE service = ? AND lane = ? AND part = ?", (*changelog, part)
    )


def forget(db: Connection, changelog: Changelog) -> None:
    db.execute("DELETE FROM tombstones WHERE service = ? AND lane = ?", changelog)
    some = (
        "SELECT rowid FROM rows WHERE service = ? AND lane = ? AND key >= ? ORDER BY key LIMIT 1000"
    )
    query, key = f"DELETE FROM rows WHERE rowid IN ({some}) RETURNING {_OWNER}", ""
    while dropped := _owners(db.execute(query, (*changelog, key))):
        runs.summarise(db, dropped)
        key = max(owner.key for owner in dropped)


def erase(db: Connection, data_key: str) -> None:
    """A run's copy stays without its text, so that the run shows until its worker has ended it."""
    query = f"SELECT rowid, body, {_OWNER} FROM rows WHERE data_key = ? LIMIT {_ERASED_AT_ONCE}"
    touched: set[runs.Owner] = set()
    while copies := db.execute(query, (data_key,)).fetchall():
        for rowid, body, *owner in copies:
            touched.add(runs.Owner._make(owner))
            if remains := remains_of(body):
                keep = "UPDATE rows SET body = ?, data_key = NULL WHERE rowid = ?"
                db.execute(keep, (remains, rowid))
            else:
                db.execute("DELETE FROM rows WHERE rowid = ?", (rowid,))
    runs.summarise(db, list(touched))


def _is_wanted(key: bytes) -> bool:
    """Of a journal, only that it has begun."""
    return key.startswith(_KINDS) or (key.startswith(b"entry/") and key.endswith(b"/0"))


def _owners(found: Iterable[Iterable[str]]) -> list[runs.Owner]:
    return [runs.Owner._make(columns) for columns in found]


def _delete(db: Connection, copy: _CopyId) -> list[runs.Owner]:
    if not copy.key.startswith(_OUTLASTING_TOMBSTONES):
        return _owners(db.execute(f"DELETE FROM rows WHERE {_THE_COPY} RETURNING {_OWNER}", copy))
    # The row has moved again, so a sealed copy elsewhere must wait for this move too.
    query = (
        f"UPDATE rows SET deleted = {_FLAGGED} WHERE service = ? "
        f"AND (lane = ? AND part = ? OR deleted) AND key = ? RETURNING {_OWNER}"
    )
    return _owners(db.execute(query, copy))


def _store(db: Connection, copy: _CopyId, value: bytes) -> list[runs.Owner]:
    if copy.key.startswith("schedule/"):
        db.execute("REPLACE INTO rows VALUES (?, ?, ?, ?, NULL, NULL, 0, ?, NULL)", (*copy, value))
        return []
    with skipping_the_unreadable(copy):
        if run := _run_of(copy.key, value):
            body = b"" if copy.key.startswith("entry/") else value
            db.execute(
                "REPLACE INTO rows VALUES (?, ?, ?, ?, ?, ?, 0, ?, ?)",
                (*copy, run[1], run[0], body, data_key_of(value)),
            )
            return [runs.Owner(copy.service, copy.key, *run)]
    return []


def _run_of(key: str, value: bytes) -> tuple[str, str] | None:
    """The id and capability of the run that the row is about, if the gateway shows that run."""
    if key.startswith("entry/"):
        _, capability, run_id, _ = map(unquote, key.split("/"))
        return run_id, capability
    match row := decode_row(key, value):
        case CallRow():
            return row.request.parent or "", row.workflow
        case QuestionRow():
            return row.asker.call_id, row.asker.capability
        case RunRow() | JobRow() if isinstance(row, RunRow) or row.request.parent is None:
            return row.request.call_id, row.request.capability
    return None
