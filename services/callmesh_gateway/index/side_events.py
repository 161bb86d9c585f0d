"""What events tell besides a call's progress: receipts, whole values, and who started whom."""

from sqlite3 import Connection

from callmesh.protocol.audit import RECEIPT
from callmesh.protocol.erasure import data_key_of
from callmesh.protocol.events import SIDE_KINDS, Event
from callmesh.protocol.records import Record
from callmesh_gateway.index import actions, texts

TABLES = "receipts", "whole_values", "links"


def add(db: Connection, event: Event, record: Record) -> bool:
    """Whether that is all there is to the event, so that viewers need not get it."""
    source = record.partition or 0, record.offset, data_key_of(record.value)
    if event.kind == RECEIPT:
        actions.add_receipt(db, event, record)
    if event.kind in ("called", "input") and event.parent is None:
        texts.add_input(db, event, record)
    if event.kind in ("input", "output"):  # the value itself stays in Kafka
        about = event.root, event.call_id, event.kind, event.capability, event.at
        db.execute("REPLACE INTO whole_values VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*about, *source))
    match event.data:
        case {"started": {"capability": str(name), "run_id": str(run)}} if event.kind == "progress":
            link = event.call_id, event.capability, run, name
            db.execute("REPLACE INTO links VALUES (?, ?, ?, ?, ?, ?, ?)", (*link, *source))
    return event.kind in SIDE_KINDS


def place_of_value(
    db: Connection, root: str, call_id: str, kind: str, since: float, capability: str | None
) -> tuple[int, int] | None:
    """The partition and offset of the latest event with a call's whole input or output."""
    query = (
        "SELECT part, position FROM whole_values WHERE (root, call_id, kind) = (?, ?, ?) "
        "AND at >= ? AND capability = coalesce(?, capability) ORDER BY position DESC LIMIT 1"
    )
    found = db.execute(query, (root, call_id, kind, since, capability)).fetchone()
    return (found[0], found[1]) if found else None
