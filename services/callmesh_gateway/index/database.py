"""The index's tables, and connections to them."""

import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from callmesh.errors import SetupError
from callmesh.protocol.rows import UnreadableRow
from callmesh_gateway.index import encrypted_file

log = logging.getLogger("callmesh.gateway")

# An index of any other version is thrown away and rebuilt, so the tables can change freely.
_VERSION = 5
_APPLICATION = 0x636D6978
_BUSY_SECONDS = 30.0

_TABLES = """
CREATE TABLE positions (
    topic TEXT, part INTEGER, topic_id TEXT, next INTEGER, synced_at REAL, gap_start INTEGER,
    gap_end INTEGER, gap_size INTEGER, gap_time REAL, PRIMARY KEY (topic, part)
);
CREATE TABLE events (
    root TEXT, position INTEGER, part INTEGER, call_id TEXT, parent TEXT, capability TEXT,
    kind TEXT, at REAL, execution TEXT, attempt REAL, has_failed INTEGER, marks TEXT, body TEXT,
    data_key TEXT
);
CREATE UNIQUE INDEX events_of_tree ON events (root, position);
CREATE INDEX events_by_age ON events (part, position);
CREATE INDEX events_of_pauses ON events (root, position)
    WHERE kind IN ('paused', 'resumed') AND parent IS NULL;
CREATE TABLE whole_values (
    root TEXT, call_id TEXT, kind TEXT, capability TEXT, at REAL, part INTEGER, position INTEGER,
    data_key TEXT, PRIMARY KEY (part, position)
) WITHOUT ROWID;
CREATE INDEX whole_values_of_call ON whole_values (root, call_id);
CREATE TABLE links (
    starter_id TEXT, starter_capability TEXT, run_id TEXT, run_capability TEXT, part INTEGER,
    position INTEGER, data_key TEXT, PRIMARY KEY (part, position)
) WITHOUT ROWID;
CREATE UNIQUE INDEX links_from ON links (starter_id, starter_capability, run_id, run_capability);
CREATE INDEX links_to ON links (run_id);
CREATE TABLE texts (
    number INTEGER PRIMARY KEY, id TEXT, capability TEXT, title TEXT, customer TEXT, input TEXT,
    labels TEXT, part INTEGER, position INTEGER, data_key TEXT, labels_key TEXT,
    UNIQUE (id, capability)
);
CREATE INDEX texts_by_age ON texts (part, position);
CREATE VIRTUAL TABLE words USING fts5 (
    input, labels, content = texts, content_rowid = number,
    tokenize = 'unicode61 remove_diacritics 2'
);
CREATE TRIGGER text_added AFTER INSERT ON texts BEGIN
    INSERT INTO words (rowid, input, labels) VALUES (new.number, new.input, new.labels);
END;
CREATE TRIGGER text_deleted AFTER DELETE ON texts BEGIN
    INSERT INTO words (words, rowid, input, labels)
    VALUES ('delete', old.number, old.input, old.labels);
END;
CREATE TRIGGER text_changed AFTER UPDATE OF input, labels ON texts BEGIN
    INSERT INTO words (words, rowid, input, labels)
    VALUES ('delete', old.number, old.input, old.labels);
    INSERT INTO words (rowid, input, labels) VALUES (new.number, new.input, new.labels);
END;
CREATE TABLE unmarked_trees (root TEXT PRIMARY KEY, part INTEGER) WITHOUT ROWID;
CREATE INDEX unmarked_trees_of_part ON unmarked_trees (part);
CREATE TABLE executions (
    root TEXT, call_id TEXT, id TEXT, attempt REAL, began REAL, superseded INTEGER, part INTEGER,
    position INTEGER, PRIMARY KEY (root, call_id, id)
) WITHOUT ROWID;
CREATE TABLE rows (
    service TEXT, lane TEXT, part INTEGER, key TEXT, capability TEXT, run_id TEXT,
    deleted INTEGER, body BLOB, data_key TEXT, PRIMARY KEY (service, key, lane, part)
);
CREATE INDEX rows_deleted ON rows (deleted) WHERE deleted > 0;
CREATE INDEX rows_of_run ON rows (run_id, capability);
CREATE TABLE tombstones (
    service TEXT, lane TEXT, part INTEGER, key TEXT, PRIMARY KEY (service, lane, part, key)
) WITHOUT ROWID;
CREATE TABLE runs (
    id TEXT, capability TEXT, service TEXT, part INTEGER, root TEXT, parent TEXT, key TEXT,
    status TEXT, detail TEXT, started_at REAL, ended_at REAL, tokens REAL, usd REAL,
    tried_at REAL, cancelling INTEGER, decision TEXT, held_for TEXT, held_since REAL,
    hold_kind TEXT, priority TEXT, tenant TEXT, not_before REAL, schedule TEXT, continued INTEGER,
    PRIMARY KEY (id, capability)
);
CREATE INDEX runs_by_start ON runs (started_at);
CREATE INDEX runs_by_status ON runs (status, started_at);
CREATE INDEX runs_by_end ON runs (ended_at, parent, status, tried_at, tokens, usd, id);
CREATE INDEX runs_held_up ON runs (held_for, hold_kind, held_since) WHERE held_for IS NOT NULL;
CREATE INDEX runs_by_key ON runs (key);
CREATE TABLE questions (
    id TEXT PRIMARY KEY, service TEXT, queue TEXT, state TEXT, asked_at REAL, closed_at REAL,
    root_id TEXT
);
CREATE INDEX questions_of_tree ON questions (root_id);
CREATE INDEX questions_by_state ON questions (state, asked_at);
CREATE TABLE edges (caller TEXT, callee TEXT, seen_at REAL, PRIMARY KEY (caller, callee));
CREATE TABLE letters (
    id TEXT PRIMARY KEY, position INTEGER, at REAL, capability TEXT, state TEXT, cause TEXT,
    message TEXT, body TEXT, data_key TEXT
);
CREATE INDEX letters_by_cause ON letters (capability, state, cause);
CREATE TABLE handled (id TEXT PRIMARY KEY, position INTEGER, action TEXT, at REAL, reason TEXT);
CREATE TABLE audit (
    position INTEGER PRIMARY KEY, action TEXT, capability TEXT, subject TEXT, at REAL, id TEXT,
    key TEXT, is_open INTEGER, body TEXT
);
CREATE INDEX audit_of_subject ON audit (subject);
CREATE INDEX audit_by_id ON audit (id);
CREATE INDEX audit_by_key ON audit (key);
CREATE INDEX audit_by_state ON audit (is_open);
CREATE INDEX audit_by_action ON audit (action);
CREATE TABLE outcomes (id TEXT, position INTEGER PRIMARY KEY, refused INTEGER, reason TEXT);
CREATE UNIQUE INDEX outcomes_by_id ON outcomes (id);
CREATE TABLE receipts (
    action TEXT, message TEXT, refusal TEXT, letter TEXT, part INTEGER, position INTEGER,
    data_key TEXT, PRIMARY KEY (action, message)
);
CREATE INDEX receipts_of_message ON receipts (message);
CREATE INDEX receipts_by_age ON receipts (part, position);
CREATE TABLE erased (
    data_key TEXT PRIMARY KEY, position INTEGER, is_scrubbed INTEGER
) WITHOUT ROWID;
CREATE INDEX erased_by_age ON erased (position);
CREATE INDEX erased_lately ON erased (is_scrubbed) WHERE NOT is_scrubbed;
"""

# Only an encrypted mesh has data keys, so no other pays for these.
_ONLY_IF_ENCRYPTED = """
CREATE INDEX events_of_key ON events (data_key) WHERE data_key IS NOT NULL;
CREATE INDEX whole_values_of_key ON whole_values (data_key) WHERE data_key IS NOT NULL;
CREATE INDEX links_of_key ON links (data_key) WHERE data_key IS NOT NULL;
CREATE INDEX texts_of_key ON texts (data_key) WHERE data_key IS NOT NULL;
CREATE INDEX labels_of_key ON texts (labels_key) WHERE labels_key IS NOT NULL;
CREATE INDEX rows_of_key ON rows (data_key) WHERE data_key IS NOT NULL;
CREATE INDEX letters_of_key ON letters (data_key) WHERE data_key IS NOT NULL;
CREATE INDEX receipts_of_key ON receipts (data_key) WHERE data_key IS NOT NULL;
"""


@contextmanager
def skipping_the_unreadable(what: object) -> Iterator[None]:
    """A record of a later release's, or someone else's, must not stop the index."""
    try:
        yield
    except (ValueError, OverflowError, UnreadableRow) as error:
        log.warning("skipped %.200r, which cannot be read (%s)", what, type(error).__name__)


class Database:
    """Each thread gets its own connection. Only the feed writes. With a `key`, it is encrypted."""

    def __init__(self, path: Path, key: bytes | None = None) -> None:
        self._path = path
        self._key = key
        self._local = threading.local()
        driver_error = encrypted_file.driver_error() if key else sqlite3.Error
        try:
            self._prepare()
        except (driver_error, sqlite3.Error, OSError) as error:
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
        if self._key:
            db = encrypted_file.connect(self._path, self._key, _BUSY_SECONDS)
        else:
            db = sqlite3.connect(self._path, timeout=_BUSY_SECONDS)
            db.row_factory = sqlite3.Row
        db.execute("PRAGMA synchronous = NORMAL")
        return db

    def _prepare(self) -> None:
        if self._path.exists() and not self._is_usable():
            file = self._path.resolve()
            # The file goes last, as only it shows that the other two are ours.
            for ending in "-wal", "-shm", "":
                file.with_name(file.name + ending).unlink(missing_ok=True)
        self._path.touch(0o600)  # it holds customers' text
        with closing(self._connect()) as db:
            if not _has_this_version(db):
                marks = f"PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {_VERSION};"
                tables = _TABLES + (_ONLY_IF_ENCRYPTED if self._key else "")
                db.executescript(f"PRAGMA journal_mode = WAL; BEGIN; {tables} {marks} COMMIT;")

    def _is_usable(self) -> bool:
        """False for an index of another version or key. It raises for what is not an index."""
        with self._path.open("rb") as file:
            salt = file.read(encrypted_file.SALT_BYTES)
        if not salt:
            return True
        if encrypted_file.is_an_index(salt):
            if not self._key or salt != encrypted_file.salt_for(self._key):
                return False
            with closing(self._connect()) as db:
                return _has_this_version(db)
        with closing(sqlite3.connect(self._path, timeout=_BUSY_SECONDS)) as db:
            has_tables = db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
            if has_tables and db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
                raise SetupError(f"{self._path} is some other database: name another for the index")
            return not self._key and _has_this_version(db)


def _has_this_version(db: sqlite3.Connection) -> bool:
    return bool(db.execute("PRAGMA user_version").fetchone()[0] == _VERSION)
