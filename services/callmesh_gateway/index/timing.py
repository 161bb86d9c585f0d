"""How long runs took the mesh, without the time for which they waited for people."""

from collections import defaultdict
from sqlite3 import Connection

Span = tuple[float, float]


class PeoplesTime:
    """When each tree had a question open, or was paused, for the runs that ended since then."""

    def __init__(self, db: Connection, since: float) -> None:
        self._spans: defaultdict[str, list[Span]] = defaultdict(list)
        has_ended = "EXISTS (SELECT 1 FROM runs WHERE runs.id = root_id AND ended_at >= ?)"
        questions = (
            f"SELECT root_id, asked_at, closed_at FROM questions WHERE closed_at AND {has_ended}"
        )
        for root, asked_at, closed_at in db.execute(questions, (since,)):
            self._spans[root].append((asked_at, closed_at))
        pauses = (
            "SELECT root, kind, at FROM events INDEXED BY events_of_pauses "
            "WHERE kind IN ('paused', 'resumed') AND parent IS NULL ORDER BY root, position"
        )
        paused_at: dict[str, float] = {}
        for root, kind, at in db.execute(pauses):
            if kind == "paused":
                paused_at[root] = at
            elif root in paused_at:
                self._spans[root].append((paused_at.pop(root), at))

    def without(self, root: str, began_at: float, ended_at: float) -> float:
        """The run's duration. Spans that overlap count once."""
        seconds, counted_to = ended_at - began_at, began_at
        for start, end in sorted(self._spans.get(root, ())):
            start, end = max(start, counted_to), min(end, ended_at)
            if end > start:
                seconds, counted_to = seconds - (end - start), end
        return max(seconds, 0.0)
