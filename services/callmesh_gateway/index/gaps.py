"""What the index has yet to read of each partition's past.

A partition has at most one gap, and every record from the gap's end to the feed's position is
indexed. A gap only shrinks from its end, in the transaction that indexes those records. So a record
in a gap is older than all that the index has from that partition, which `rows.py` relies on, and a
restart goes on where the last transaction stopped.
"""

from sqlite3 import Connection
from typing import NamedTuple

from callmesh.protocol.names import partition_of
from callmesh.protocol.records import Place

# Several events date the end of a gap, since one writer's clock may be slow.
_DATING_EVENTS = 20


class Gap(NamedTuple):
    place: Place
    offsets: range
    time: float | None  # of the oldest record that was filled in


class Progress(NamedTuple):
    done: float
    left: int  # offsets, of which some hold no record


def every(db: Connection) -> list[Gap]:
    query = (
        "SELECT topic, part, gap_start, gap_end, gap_time FROM positions WHERE gap_end > gap_start"
    )
    return [
        Gap(Place(topic, part), range(start, end), time)
        for topic, part, start, end, time in db.execute(query)
    ]


def shrink(db: Connection, place: Place, end: int, time: float | None) -> bool:
    """Whether the gap has closed."""
    query = (
        "UPDATE positions SET gap_end = ?, gap_time = coalesce(?, gap_time) "
        "WHERE topic = ? AND part = ? RETURNING gap_end <= gap_start"
    )
    return any(is_closed for (is_closed,) in db.execute(query, (end, time, *place)).fetchall())


def progress(db: Connection) -> Progress | None:
    """None once the index is as if it had read every partition in order."""
    left, size, has_unmarked = db.execute(
        "SELECT total(max(gap_end - gap_start, 0)), total(gap_size), "
        "EXISTS (SELECT 1 FROM unmarked_trees) FROM positions"
    ).fetchone()
    if not (left or has_unmarked):
        return None
    return Progress(min(1 - left / max(size, 1), 0.99), int(left))


def hiding_events(db: Connection, topic: str, root: str, since: float) -> Gap | None:
    """The gap that may hold events of the tree from that time or later."""
    (count,) = db.execute("SELECT count(*) FROM positions WHERE topic = ?", (topic,)).fetchone()
    place = Place(topic, partition_of(root, count or 1))
    if gap := next((each for each in every(db) if each.place == place), None):
        query = (
            "SELECT max(at) FROM (SELECT at FROM events WHERE part = ? ORDER BY position LIMIT ?)"
        )
        (indexed_since,) = db.execute(query, (place.partition, _DATING_EVENTS)).fetchone()
        if indexed_since is None or indexed_since >= since:
            return gap
    return None


def trees_to_mark(db: Connection, topic: str, limit: int) -> list[str]:
    """Unmarked trees whose partitions have no gap, so that no more of them can turn up."""
    query = (
        "SELECT root FROM positions CROSS JOIN unmarked_trees USING (part) "
        "WHERE topic = ? AND gap_end <= gap_start LIMIT ?"
    )
    return [root for (root,) in db.execute(query, (topic, limit))]
