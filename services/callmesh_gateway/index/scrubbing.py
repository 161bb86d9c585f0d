"""Rewrites the index's file after an erasure, so that not even its key gives anything back.

Secure deletion is not enough for that. When SQLite moves rows between pages it leaves stale copies
in their unused space. FTS5's `secure-delete` leaves the starts of words in its b-tree, and makes
indexing several times slower, so the full-text index is rebuilt instead.

The feed indexes nothing during a rewrite. So a rewrite waits for a random time that grows with the
file. One then serves many erasures, and a namespace's gateways seldom fall behind together.
"""

import logging
import random
import time
from sqlite3 import Connection

log = logging.getLogger("callmesh.gateway")

_MAX_WAIT_SECONDS_PER_MB = 2.0
_RETRY_SECONDS = 60.0


class Scrubber:
    """It keeps nothing that matters: the index lists the erasures that wait for a rewrite."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._due_at: float | None = None

    def step(self) -> None:
        db = self._db
        try:
            if self._due_at is None and is_needed(db):
                wait = random.uniform(0, _MAX_WAIT_SECONDS_PER_MB * _megabytes(db))
                self._due_at = time.monotonic() + wait
                _empty_the_wal(db)  # the deleted rows, at least, go at once
            if self._due_at is not None and time.monotonic() >= self._due_at:
                scrub(db)
                self._due_at = None
        except Exception as error:  # a full disk, say, need not stop the indexing
            log.warning("erased text may still be in the index's file: %s", error)
            self._due_at = time.monotonic() + _RETRY_SECONDS


def is_needed(db: Connection) -> bool:
    return db.execute("SELECT 1 FROM erased WHERE NOT is_scrubbed").fetchone() is not None


def scrub(db: Connection) -> None:
    began = time.monotonic()
    # The copies could fill the memory. They are of whole pages, which SQLCipher does encrypt.
    db.execute("PRAGMA temp_store = FILE")
    try:
        with db:
            db.execute("INSERT INTO words (words) VALUES ('rebuild')")
        db.execute("VACUUM")
    finally:
        db.execute("PRAGMA temp_store = MEMORY")
    _empty_the_wal(db)
    with db:
        db.execute("UPDATE erased SET is_scrubbed = 1 WHERE NOT is_scrubbed")
    log.info("rewrote the index after an erasure, in %.1f s", time.monotonic() - began)


def _empty_the_wal(db: Connection) -> None:
    is_busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_busy:
        raise TimeoutError("a reader still has its old pages open")


def _megabytes(db: Connection) -> float:
    pages, size = (int(db.execute(f"PRAGMA page_{n}").fetchone()[0]) for n in ("count", "size"))
    return pages * size / 1e6
