"""Finds runs in the index."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from sqlite3 import Connection, Row
from typing import NamedTuple

from callmesh_gateway.index.texts import query_for

_LAST_CHARACTER = "\U0010ffff"
_MAX_SORTED = 2000  # sorting this many takes a few milliseconds
_BY_PREFIX = "id BETWEEN ? AND ? OR key BETWEEN ? AND ?"
_BY_WORDS = (
    "runs.rowid IN (SELECT found.rowid FROM words CROSS JOIN texts ON number = words.rowid "
    "CROSS JOIN runs AS found USING (id, capability) WHERE words MATCH ?)"
)

_Clause = tuple[str, Sequence[object]]


class Cursor(NamedTuple):
    """A run's place in the list. Runs of two capabilities can share an id and a start."""

    started_at: float
    run_id: str
    capability: str

    def __str__(self) -> str:
        return f"{self.started_at!r},{self.capability},{self.run_id}"

    @classmethod
    def of(cls, run: Row) -> "Cursor":
        return cls(run["started_at"], run["id"], run["capability"])

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        started_at, capability, run_id = text.split(",", 2)
        if not math.isfinite(float(started_at)):
            raise ValueError(f"{started_at} is not a time")
        return cls(float(started_at), run_id, capability)


@dataclass(frozen=True, slots=True)
class RunFilter:
    prefix: str | None = None
    statuses: Collection[str] = ()
    capability: str | None = None
    children: bool = False
    before: Cursor | None = None
    words: str | None = None  # of its input or its labels, or the start of its id or key


def newest_runs(db: Connection, wanted: RunFilter, limit: int) -> list[Row]:
    indexed = _indexed_conditions(wanted)
    (source, source_values), used = _source(db, wanted, indexed)
    conditions = [each for each in indexed if each is not used] + _other_conditions(wanted)
    query = (
        f"SELECT * FROM {source} WHERE {' AND '.join(sql for sql, _ in conditions)}"
        " ORDER BY started_at DESC, id DESC, capability DESC LIMIT ?"
    )
    values = [value for _, each in conditions for value in each]
    return db.execute(query, [*source_values, *values, limit]).fetchall()


def _indexed_conditions(wanted: RunFilter) -> list[_Clause]:
    conditions: list[_Clause] = []
    if wanted.prefix:
        conditions.append((f"({_BY_PREFIX})", _bounds(wanted.prefix)))
    if words := (wanted.words or "").strip():
        match = query_for(words)
        either = f"{_BY_PREFIX} OR {_BY_WORDS}" if match else _BY_PREFIX
        conditions.append((f"({either})", [*_bounds(words), *filter(None, [match])]))
    if wanted.statuses:
        marks = ", ".join("?" * len(wanted.statuses))
        conditions.append((f"status IN ({marks})", list(wanted.statuses)))
    return conditions


def _bounds(prefix: str) -> list[str]:
    return [prefix, prefix + _LAST_CHARACTER] * 2


def _other_conditions(wanted: RunFilter) -> list[_Clause]:
    conditions: list[_Clause] = [("1" if wanted.children else "parent IS NULL", [])]
    if wanted.capability:
        conditions.append(("capability = ?", [wanted.capability]))
    if wanted.before:
        conditions.append(("(started_at, id, capability) < (?, ?, ?)", wanted.before))
    return conditions


def _source(
    db: Connection, wanted: RunFilter, indexed: list[_Clause]
) -> tuple[_Clause, _Clause | None]:
    """Sorts a few matches, and reads many in order. SQLite cannot tell which it will meet.

    Also gives the condition that the source has applied, if any.
    """
    for clause in indexed:
        sql, values = clause
        one_too_many = f"SELECT 1 FROM runs WHERE {sql} LIMIT 1 OFFSET {_MAX_SORTED}"
        if not db.execute(one_too_many, values).fetchone():
            # A limit keeps SQLite from merging this with the query around it.
            return (f"(SELECT rowid, * FROM runs WHERE {sql} LIMIT -1) AS runs", values), clause
    index = "runs_by_status" if len(wanted.statuses) == 1 else "runs_by_start"
    return (f"runs INDEXED BY {index}", []), None
