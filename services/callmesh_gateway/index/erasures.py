"""Keeps out of the index whatever is under an erased data key.

Each row that can hold a user's text notes the data key of the record that it came from. The
transaction that indexes an erasure's audit record deletes those rows, and lists the keys. A record
that was decrypted before then may still be on its way here, so each is checked against that list.

What is deleted can linger in the file until `scrubbing.py` has rewritten it.
"""

from collections.abc import Iterable
from sqlite3 import Connection

from callmesh.protocol.erasure import data_key_in, data_key_of, remains_of
from callmesh.protocol.records import Record
from callmesh_gateway.index import events, rows, side_events, texts


def data_key_of_letter(record: Record) -> str | None:
    return data_key_of(record.value) or data_key_in(record)


def is_erased(db: Connection, data_key: str | None) -> bool:
    query = "SELECT 1 FROM erased WHERE data_key = ?"
    return data_key is not None and db.execute(query, (data_key,)).fetchone() is not None


def as_it_remains(db: Connection, row: Record) -> Record:
    """A changelog's record, as a reader would give it now. Without remains, it is a tombstone."""
    if row.value and is_erased(db, data_key_of(row.value)):
        return row._replace(value=remains_of(row.value))
    return row


def erase(db: Connection, data_keys: Iterable[str], position: int) -> None:
    """`position` is that of the audit record, with which the keys leave the list."""
    for data_key in data_keys:
        db.execute("REPLACE INTO erased VALUES (?, ?, 0)", (data_key, position))
        for table in "letters", *side_events.TABLES:
            db.execute(f"DELETE FROM {table} WHERE data_key = ?", (data_key,))
        events.erase(db, data_key)
        texts.erase(db, data_key)
        rows.erase(db, data_key)


def holds_erasable(db: Connection) -> bool:
    tables = "events", "rows", "texts", "letters"
    queries = (f"SELECT 1 FROM {table} WHERE data_key IS NOT NULL" for table in tables)
    return any(db.execute(query).fetchone() for query in queries)
