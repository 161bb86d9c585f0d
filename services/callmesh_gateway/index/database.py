"""The index's tables, and connections to them."""

import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from callmesh.errors import SetupError
from callmesh.protocol.rows import UnreadableRow

log = logging.getLogger("callmesh.gateway")

# An index of any other version is thrown away and rebuilt, so the tables can change freely.
_VERSION = 2
_APPLICATION = 0x636D6978

_TABLES = """
CREATE TABLE positions (
    topic TEXT, part INTEGER, topic_id TEXT, next INTEGER, synced_at REAL, gap_start INTEGER,
    gap_end INTEGER, gap_size INTEGER, gap_time REAL, PRIMARY KEY (topic, part)
);
CREATE TABLE events (
    root TEXT, position INTEGER, part INTEGER, call_id TEXT, parent TEXT, capability TEXT,
    kind TEXT, at REAL, execution TEXT, attempt REAL, has_failed INTEGER, marks TEXT, body TEXT
);
CREATE UNIQUE INDEX events_of_tree ON events (root, position);
CREATE INDEX events_by_age ON events (part, position);
CREATE TABLE unmarked_trees (root TEXT PRIMARY KEY, part INTEGER) WITHOUT ROWID;
CREATE INDEX unmarked_trees_of_part ON unmarked_trees (part);
CREATE TABLE executions (
    root TEXT, call_id TEXT, id TEXT, attempt REAL, began REAL, superseded INTEGER, part INTEGER,
    position INTEGER, PRIMARY KEY (root, call_id, id)
) WITHOUT ROWID;
CREATE TABLE rows (
    service TEXT, lane TEXT, part INTEGER, key TEXT, capability TEXT, run_id TEXT,
    deleted INTEGER, body BLOB, PRIMARY KEY (service, key, lane, part)
);
CREATE INDEX rows_deleted ON rows (deleted) WHERE deleted > 0;
CREATE INDEX rows_of_run ON rows (run_id, capability);
CREATE TABLE tombstones (
    service TEXT, lane TEXT, part INTEGER, key TEXT, PRIMARY KEY (service, lane, part, key)
) WITHOUT ROWID;
CREATE TABLE runs (
    id TEXT, capability TEXT, service TEXT, part INTEGER, root TEXT, parent TEXT, key TEXT,
    status TEXT, detail TEXT, started_at REAL, ended_at REAL, tokens REAL, usd REAL,
    PRIMARY KEY (id, capability)
);
CREATE INDEX runs_by_start ON runs (started_at);
CREATE INDEX runs_by_status ON runs (status, started_at);
CREATE INDEX runs_by_end ON runs (ended_at, parent, status, started_at, tokens, usd);
CREATE INDEX runs_by_key ON runs (key);
CREATE TABLE questions (
    id TEXT PRIMARY KEY, service TEXT, queue TEXT, state TEXT, asked_at REAL
);
CREATE INDEX questions_by_state ON questions (state, asked_at);
CREATE TABLE edges (caller TEXT, callee TEXT, seen_at REAL, PRIMARY KEY (caller, callee));
CREATE TABLE letters (
    id TEXT PRIMARY KEY, position INTEGER, at REAL, capability TEXT, state TEXT, cause TEXT,
    message TEXT, body TEXT
);
CREATE TABLE handled (id TEXT PRIMARY KEY, position INTEGER, action TEXT);
CREATE TABLE audit (
    position INTEGER PRIMARY KEY, action TEXT, capability TEXT, subject TEXT, at REAL, body TEXT
);
CREATE INDEX audit_of_subject ON audit (subject);
"""


@contextmanager
def skipping_the_unreadable(what: object) -> Iterator[None]:
    """A record of a later release's, or someone else's, must not stop the index."""
    try:
        yield
    except (ValueError, OverflowError, UnreadableRow) as error:
        log.warning("skipped %.200r, which cannot be read (%s)", what, type(error).__name__)


class Database:
    """Each thread gets its own connection. Only the feed writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._local = threading.local()
        try:
            self._prepare()
        except (sqlite3.Error, OSError) as error:
            raise SetupError(
                f"cannot use the index {path} ({error}): delete it, or name another"
            ) from None

    @property
    def db(self) -> sqlite3.Connection:
        if not hasattr(self._local, "db"):
            self._local.db = self._connect()
        connection: sqlite3.Connection = self._local.db
        return connection

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, timeout=30)
        db.row_factory = sqlite3.Row
        db.execute("PRAGMA synchronous = NORMAL")
        return db

    def _prepare(self) -> None:
        self._path.touch(0o600)  # it holds customers' text
        with closing(self._connect()) as db:
            tables = [
                name
                for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            ]
            if tables and db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
                raise SetupError(f"{self._path} is some other database: name another for the index")
            if db.execute("PRAGMA user_version").fetchone()[0] != _VERSION:
                drops = "".join(f'DROP TABLE "{name}";' for name in tables)
                marks = f"PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {_VERSION};"
                db.executescript(
                    f"PRAGMA journal_mode = WAL; BEGIN; {drops} {_TABLES} {marks} COMMIT;"
                )
