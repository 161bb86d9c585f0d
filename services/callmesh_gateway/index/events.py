"""Indexes events, and works out which output has been superseded.

An event's marks depend only on the events before it in its tree, so every gateway gives the same
frames. Older events are indexed after newer ones, and can change the marks of those. So indexing
one lists its tree in `unmarked_trees`, and `mark_tree` then goes through the tree in the log's
order. A viewer must not be given a tree that is listed, or it could keep a failed attempt's text.
"""

from sqlite3 import Connection
from typing import NamedTuple

from pydantic_core import to_json

from callmesh.protocol.erasure import data_key_of
from callmesh.protocol.events import Event
from callmesh.protocol.messages import Failure
from callmesh.protocol.records import Record

_ATTEMPT_IS_OVER = ("retrying", "held")
_SUPERSEDED = '{"superseded":true}'


class Frame(NamedTuple):
    """An event as viewers get it. `position` is its offset, which orders its whole tree."""

    root: str
    position: int
    call_id: str
    parent: str | None
    capability: str
    kind: str
    at: float
    body: str


class _Facts(NamedTuple):
    """What marks and edges are worked out from."""

    root: str
    position: int
    call_id: str
    parent: str | None
    capability: str
    kind: str
    at: float
    part: int
    execution: str | None
    attempt: float
    has_failed: bool


_FACTS = ", ".join(_Facts._fields)
_ABOUT = ", ".join(Frame._fields[:-1])


def add_event(db: Connection, event: Event, record: Record) -> Frame:
    """For an event that follows all that are indexed."""
    facts, body = _read(event, record)
    marks = _marks(db, facts)
    _insert(db, facts, marks, body, record)
    _add_edge(db, facts)
    return Frame(*facts[:7], _with_marks(body, marks))


def add_older_event(db: Connection, event: Event, record: Record) -> str | None:
    """Returns the root if this event begins a tree, which is then worth marking."""
    facts, body = _read(event, record)
    _insert(db, facts, "", body, record)
    db.execute("INSERT OR IGNORE INTO unmarked_trees VALUES (?, ?)", (facts.root, facts.part))
    return facts.root if facts.kind == "called" and facts.parent is None else None


def is_marked(db: Connection, root: str) -> bool:
    return not db.execute("SELECT 1 FROM unmarked_trees WHERE root = ?", (root,)).fetchone()


def mark_tree(db: Connection, root: str) -> int:
    """Works out the tree's marks and edges afresh. Returns how many events it has."""
    db.execute("DELETE FROM executions WHERE root = ?", (root,))
    query, count = f"SELECT {_FACTS}, marks FROM events WHERE root = ? ORDER BY position", 0
    for *columns, old_marks in db.execute(query, (root,)):
        facts, count = _Facts(*columns), count + 1
        if (marks := _marks(db, facts)) != old_marks:
            db.execute(
                "UPDATE events SET marks = ? WHERE root = ? AND position = ?",
                (marks, root, facts.position),
            )
        _add_edge(db, facts)
    db.execute("DELETE FROM unmarked_trees WHERE root = ?", (root,))
    return count


def erase(db: Connection, data_key: str) -> None:
    calls = "SELECT root, capability || '/' || call_id FROM events WHERE data_key = ?"
    db.execute(f"DELETE FROM executions WHERE (root, call_id) IN ({calls})", (data_key,))
    db.execute("DELETE FROM events WHERE data_key = ?", (data_key,))


def has_erasable(db: Connection, root: str) -> bool:
    query = "SELECT 1 FROM events WHERE root = ? AND data_key IS NOT NULL"
    return db.execute(query, (root,)).fetchone() is not None


def _read(event: Event, record: Record) -> tuple[_Facts, str]:
    shown = event.model_dump(mode="json", exclude_none=True, exclude={"v", "type"})
    facts = _Facts(
        *(event.root, record.offset, event.call_id, event.parent, event.capability, event.kind),
        *(event.at, record.partition or 0, event.execution, float(event.attempt)),
        has_failed=event.kind == "ended" and event.failure is not None,
    )
    return facts, to_json(shown, inf_nan_mode="null").decode()


def _insert(db: Connection, facts: _Facts, marks: str, body: str, record: Record) -> None:
    db.execute(
        f"REPLACE INTO events ({_FACTS}, marks, body, data_key) "
        f"VALUES ({'?, ' * len(facts)}?, ?, ?)",
        (*facts, marks, body, data_key_of(record.value)),
    )


def _add_edge(db: Connection, event: _Facts) -> None:
    if event.kind == "called" and event.parent:
        db.execute(
            "INSERT INTO edges SELECT capability, ?, ? FROM events "
            "WHERE root = ? AND call_id = ? AND position <= ? ORDER BY position LIMIT 1 "
            "ON CONFLICT DO UPDATE SET seen_at = max(seen_at, excluded.seen_at)",
            (event.capability, event.at, event.root, event.parent, event.position),
        )


def _with_marks(body: str, marks: str) -> str:
    """Joins two JSON objects. They are stored apart, so that marking need not parse an event."""
    return f"{body[:-1]},{marks[1:]}" if marks else body


def _marks(db: Connection, event: _Facts) -> str:
    """`supersedes` lists executions to take back, and `superseded` is on their late events."""
    has_failed = event.has_failed
    if not (event.execution or has_failed or event.kind in _ATTEMPT_IS_OVER):
        return ""
    call, start = (event.root, f"{event.capability}/{event.call_id}"), (event.attempt, event.at)
    query = "SELECT id, attempt, began, superseded FROM executions WHERE root = ? AND call_id = ?"
    known = {name: ((n, began), gone) for name, n, began, gone in db.execute(query, call)}
    if event.execution in known:
        return _SUPERSEDED if known[event.execution][1] else ""
    # A failure stands among the executions, for any that began before it and is heard of after.
    is_late = any(later > start and later[1] > event.at for later, _ in known.values())
    if event.execution or has_failed:
        place = event.part, event.position
        row = *call, event.execution or "", event.attempt, event.at, is_late or has_failed
        db.execute("REPLACE INTO executions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*row, *place))
    if event.execution and is_late:
        return _SUPERSEDED
    earlier = [name for name, ((n, _), gone) in known.items() if not gone and n <= event.attempt]
    db.executemany(
        "UPDATE executions SET superseded = 1 WHERE root = ? AND call_id = ? AND id = ?",
        [(*call, name) for name in earlier],
    )
    return to_json({"supersedes": sorted(earlier)}).decode() if earlier else ""


def frames_after(db: Connection, root: str, position: int, limit: int) -> list[Frame]:
    query = (
        f"SELECT {_ABOUT}, body, marks FROM events WHERE root = ? AND position > ? "
        "ORDER BY position LIMIT ?"
    )
    rows = db.execute(query, (root, position, limit))
    return [Frame._make([*about, _with_marks(body, marks)]) for *about, body, marks in rows]


def position_before_latest(db: Connection, root: str, count: int) -> int:
    """After which the tree has that many events, or -1 if it has no more than that."""
    query = "SELECT position FROM events WHERE root = ? ORDER BY position DESC LIMIT 1 OFFSET ?"
    return next((position for (position,) in db.execute(query, (root, count))), -1)


def first_event_at(
    db: Connection, root: str, call_id: str, earliest: float, latest: float
) -> float | None:
    """When the call was made or refused, if an event between those times says so."""
    query = (
        "SELECT at FROM events WHERE root = ? AND call_id = ? AND kind IN ('called', 'ended') "
        "AND at BETWEEN ? AND ? ORDER BY position LIMIT 1"
    )
    return next((at for (at,) in db.execute(query, (root, call_id, earliest, latest))), None)


def refusal_of(db: Connection, run_id: str, capability: str, since: float) -> Failure | None:
    """A request that a worker refuses has no row, and only this one event."""
    query = "SELECT kind, body FROM events WHERE root = ? AND capability = ? AND at > ? LIMIT 1"
    first = db.execute(query, (run_id, capability, since)).fetchone()
    return Event.model_validate_json(first[1]).failure if first and first[0] == "ended" else None
