"""Operators' actions, the workers' receipts for them, and the outcomes that have been recorded.

Receipts are events, and go after three days. So a gateway copies each outcome to the audit topic,
and an action is open in this index until that copy has been read.
"""

from sqlite3 import Connection
from typing import NamedTuple

from callmesh.protocol.audit import OUTCOME, Audit
from callmesh.protocol.erasure import data_key_of
from callmesh.protocol.events import Event
from callmesh.protocol.records import Record

NEWEST = 2**62  # beyond every position
_SELECTIVE_INDEXES = ("key", "audit_by_key"), ("subject", "audit_of_subject")


class Verdict(NamedTuple):
    refused: bool
    reason: str | None = None
    is_erasable: bool = False  # the reason is under a data key, and may quote its subject


class Entry(NamedTuple):
    position: int
    audit: Audit


def add_audit(db: Connection, audit: Audit, position: int) -> None:
    if audit.action == OUTCOME:
        outcome = audit.id, position, bool(audit.refused), audit.detail
        db.execute("INSERT OR IGNORE INTO outcomes VALUES (?, ?, ?, ?)", outcome)
        db.execute("UPDATE audit SET is_open = 0 WHERE id = ?", (audit.id,))
        return
    is_open = audit.id is not None and recorded_verdict(db, audit.id) is None
    about = audit.action, audit.capability, audit.subject, audit.at, audit.id, audit.key
    body = audit.model_dump_json(exclude={"v", "type", "data_keys"})
    db.execute(
        "REPLACE INTO audit VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (position, *about, is_open, body),
    )


def add_receipt(db: Connection, event: Event, record: Record) -> None:
    """The first for each message counts, if several partitions have had a copy of it."""
    data = event.data if isinstance(event.data, dict) else {}
    letter = data.get("letter")
    db.execute(
        "INSERT INTO receipts VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
        "(refusal, letter, position, data_key) = "
        "(excluded.refusal, excluded.letter, excluded.position, excluded.data_key) "
        "WHERE excluded.position < position",
        (
            *(event.call_id, str(data.get("part", "")), event.text, letter and str(letter)),
            *(record.partition or 0, record.offset, data_key_of(record.value)),
        ),
    )


def recorded_verdict(db: Connection, action_id: str) -> Verdict | None:
    found = db.execute("SELECT refused, reason FROM outcomes WHERE id = ?", (action_id,)).fetchone()
    return Verdict(bool(found[0]), found[1]) if found else None


def verdict_of_receipts(db: Connection, audit: Audit) -> Verdict | None:
    """None until every receipt has come."""
    count, refusals, reason, data_keys = db.execute(
        "SELECT count(*), count(refusal), min(refusal), count(data_key) FROM receipts "
        "WHERE action = ?",
        (audit.id,),
    ).fetchone()
    if audit.receipts is None or count < audit.receipts:
        return None
    if refusals and count > 1:
        reason = f"{refusals:,} of {count:,} were refused, such as: {reason}"
    return Verdict(bool(refusals), reason, is_erasable=bool(refusals and data_keys))


def letter_after(db: Connection, letter_id: str) -> str | None:
    """The letter that a redrive of this one has led to."""
    query = "SELECT min(letter) FROM receipts WHERE message = ?"
    successor: str | None = db.execute(query, (letter_id,)).fetchone()[0]
    return successor


def newest(db: Connection, limit: int, before: int, **equal: str | int | None) -> list[Entry]:
    """`equal` names columns, and the values that they must have. None allows any."""
    wanted = {column: value for column, value in equal.items() if value is not None}
    conditions = "".join(f" AND {column} = ?" for column in wanted)
    # Without statistics, SQLite might go by the action, which millions share.
    index = next(
        (f"INDEXED BY {name}" for column, name in _SELECTIVE_INDEXES if column in wanted), ""
    )
    query = (
        f"SELECT position, body FROM audit {index} WHERE position < ?{conditions} "
        "ORDER BY position DESC LIMIT ?"
    )
    rows = db.execute(query, (before, *wanted.values(), limit))
    return [Entry(position, Audit.model_validate_json(body)) for position, body in rows]
