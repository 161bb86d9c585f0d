"""Shows each run and question once, from the copies of its rows, and keeps a summary of it.

While a row moves between partitions, the index can hold several copies of it (see `rows.py`). The
one that counts is the furthest on in its life, which the row itself says. Going by the order of
reading instead would show an ended run as running again.
"""

from collections.abc import Iterable, Iterator
from sqlite3 import Connection
from typing import NamedTuple
from urllib.parse import unquote

from callmesh.protocol.rows import JobRow, QuestionRow, RunRow, decode_row, row_key
from callmesh.views.questions import QuestionView, all_questions
from callmesh.views.runs import RunView, all_work
from callmesh_gateway.headlines import labels_of
from callmesh_gateway.index import texts
from callmesh_gateway.index.database import skipping_the_unreadable


class Owner(NamedTuple):
    """A row's key, and the run that the row is about. For a schedule, the last two are null."""

    service: str
    key: str
    run_id: str
    capability: str


class _Copy(NamedTuple):
    service: str
    key: str
    part: int
    deleted: int
    body: bytes


_COPIES = f"SELECT {', '.join(_Copy._fields)} FROM rows"


def view_of(db: Connection, run_id: str, capability: str) -> RunView | None:
    found = db.execute(f"{_COPIES} WHERE run_id = ? AND capability = ?", (run_id, capability))
    views = _views(_latest(found))
    return max(views, key=lambda view: view.row.accepted_at, default=None)


def has_run(db: Connection, run_id: str | None, capability: str) -> bool:
    query = "SELECT 1 FROM runs WHERE id = ? AND capability = ?"
    return db.execute(query, (run_id, capability)).fetchone() is not None


def question_of(db: Connection, question_id: str) -> QuestionView | None:
    found = db.execute("SELECT service FROM questions WHERE id = ?", (question_id,)).fetchone()
    return _question(db, found[0], row_key("question", question_id)) if found else None


def summarise(db: Connection, touched: list[Owner]) -> None:
    for service, key in {owner[:2]: None for owner in touched if owner.key.startswith("question/")}:
        with skipping_the_unreadable(key):
            _summarise_question(db, service, key)
    for run in {(owner.run_id, owner.capability): None for owner in touched if owner.capability}:
        with skipping_the_unreadable(run):
            _summarise_run(db, run)


def _latest(found: Iterable[Iterable[object]]) -> list[_Copy]:
    """One copy of each row."""
    latest: dict[tuple[str, str], _Copy] = {}
    for copy in map(_Copy._make, found):
        other = latest.get(name := (copy.service, copy.key))
        latest[name] = max(copy, other, key=_rank) if other else copy
    return list(latest.values())


def _rank(copy: _Copy) -> tuple[tuple[float, ...], bool, int]:
    stage: tuple[float, ...] = ()
    match row := decode_row(copy.key, copy.body) if copy.body else None:
        case RunRow() | JobRow():
            revision = row.revision if isinstance(row, RunRow) else 0
            stage = row.accepted_at, revision, *row.request.turn, row.outcome is not None
        case QuestionRow():
            stage = row.asked_at, row.state != "open"
    return stage, not copy.deleted, copy.part


def _views(copies: list[_Copy]) -> Iterator[RunView]:
    """A run's calls and questions count in any partition, since they may not have moved yet."""
    work = [copy for copy in copies if copy.key.startswith(("run/", "job/"))]
    for own in work:
        rest = {c.key: c.body for c in copies if c.service == own.service and c not in work}
        yield from all_work(own.service, own.part, rest | {own.key: own.body})


def _question(db: Connection, service: str, key: str) -> QuestionView | None:
    for copy in _latest(db.execute(f"{_COPIES} WHERE service = ? AND key = ?", (service, key))):
        return next(all_questions(service, copy.part, {key: copy.body}), None)
    return None


def _summarise_question(db: Connection, service: str, key: str) -> None:
    if view := _question(db, service, key):
        row = view.row
        summary = row.id, service, row.queue, row.state, row.asked_at, row.closed_at
        db.execute(
            "REPLACE INTO questions VALUES (?, ?, ?, ?, ?, ?, ?)", (*summary, row.asker.root_id)
        )
    else:
        question_id = unquote(key.partition("/")[2])
        db.execute("DELETE FROM questions WHERE id = ? AND service = ?", (question_id, service))


def _summarise_run(db: Connection, run: tuple[str, str]) -> None:
    view = view_of(db, *run)
    if view is None:
        db.execute("DELETE FROM runs WHERE id = ? AND capability = ?", run)
        texts.forget_run(db, run)
        return
    row, request = view.row, view.row.request
    usage = row.outcome.usage if row.outcome else {}
    result = view.shown_result
    labels = labels_of(result and result.output)
    summary = (
        *(*run, view.service, view.partition, request.root_id, request.parent, request.key),
        *(view.status, view.detail[:500], row.accepted_at, row.ended_at),
        *(usage.get("tokens", 0), usage.get("usd", 0), row.tried_at, view.is_cancelling),
        labels.get("decision"),
        *(view.hold_up or (None, None, None)),
        *(request.priority, request.tenant, request.not_before),
        *(request.schedule and request.schedule.name, view.continued),
    )
    db.execute(f"REPLACE INTO runs VALUES ({', '.join('?' * len(summary))})", summary)
    texts.add_run(db, view, labels.values())
