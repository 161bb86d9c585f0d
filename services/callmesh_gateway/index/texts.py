"""The words by which a run is found, and its headline.

They come from its events, since a row loses its input when the run completes, and only events are
redacted. A text lasts as long as its event, or its run if that is longer.
"""

import re
import time
from collections.abc import Collection, Iterator
from sqlite3 import Connection
from typing import Any

from callmesh.protocol.blobs import is_reference
from callmesh.protocol.erasure import data_key_of
from callmesh.protocol.events import Event
from callmesh.protocol.records import Record
from callmesh.views.runs import RunView
from callmesh_gateway.headlines import Headline, headline_of, value_in

MAX_TERMS = 20
MAX_CHARACTERS = 100_000  # of one input
_PRUNED_AT_ONCE = 500
# The events of an older run may be gone, so its row is used if they have not been read.
_EVENTS_ARE_SURE_SECONDS = 3600.0
# These scripts have no spaces, so each character is indexed as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_WORD = re.compile(r"[^\W_]")


def add_input(db: Connection, event: Event, record: Record) -> None:
    """For the `called` or `input` event of a tree's first call. The latest counts."""
    value = event.data if event.kind == "input" else value_in(event.input or "")
    source = record.partition or 0, record.offset, data_key_of(record.value)
    db.execute(
        "INSERT INTO texts (id, capability, title, customer, input, part, position, data_key) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
        "SET (title, customer, input, part, position, data_key) = (excluded.title, "
        "excluded.customer, excluded.input, excluded.part, excluded.position, excluded.data_key) "
        "WHERE part IS NULL OR position < excluded.position",
        (event.call_id, event.capability, *_columns(value), *source),
    )


def add_run(db: Connection, view: RunView, labels: Collection[str]) -> None:
    request = view.row.request
    if request.parent is not None:
        return
    if request.input is not None and time.time() - view.row.accepted_at > _EVENTS_ARE_SURE_SECONDS:
        db.execute(
            "INSERT INTO texts (id, capability, title, customer, input, data_key) "
            "VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            (view.id, view.capability, *_columns(request.shown_input), request.data_key),
        )
    if labels:
        db.execute(
            "INSERT INTO texts (id, capability, labels, labels_key) VALUES (?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET labels = excluded.labels, labels_key = excluded.labels_key "
            "WHERE (labels, labels_key) IS NOT (excluded.labels, excluded.labels_key)",
            (view.id, view.capability, _spaced(" ".join(labels)), request.data_key),
        )


def headline(db: Connection, run_id: str, capability: str) -> Headline:
    query = "SELECT title, customer FROM texts WHERE id = ? AND capability = ?"
    return Headline._make(db.execute(query, (run_id, capability)).fetchone() or (None, None))


def forget_run(db: Connection, run: tuple[str, str]) -> None:
    db.execute("DELETE FROM texts WHERE id = ? AND capability = ? AND part IS NULL", run)


def prune(db: Connection, part: int, first: int) -> None:
    """Of the events that Kafka has dropped."""
    # A few at a time, as an encrypted index keeps each statement's journal in memory.
    some = f"SELECT number FROM texts WHERE part = ? AND position < ? LIMIT {_PRUNED_AT_ONCE}"
    has_run = "EXISTS (SELECT 1 FROM runs WHERE (id, capability) = (texts.id, texts.capability))"
    keep = f"UPDATE texts SET part = NULL WHERE number IN ({some}) AND {has_run}"
    drop = f"DELETE FROM texts WHERE number IN ({some}) AND NOT {has_run}"
    while sum(db.execute(query, (part, first)).rowcount for query in (keep, drop)):
        pass


def erase(db: Connection, data_key: str) -> None:
    """The labels can be under another key than the input, if the run's id was used before."""
    db.execute("DELETE FROM texts WHERE data_key = ?", (data_key,))
    db.execute(
        "UPDATE texts SET labels = NULL, labels_key = NULL WHERE labels_key = ?", (data_key,)
    )


def query_for(words: str) -> str | None:
    """For FTS5: each term must begin some word. In quotes, nothing in it is an operator."""
    terms = [term for term in words.replace("\0", " ").split() if _WORD.search(term)][:MAX_TERMS]
    return " ".join(map(_phrase, terms)) or None


def _phrase(term: str) -> str:
    """One letter begins too many words to look up, so it must be a whole word."""
    quoted = _spaced(term).replace('"', '""')
    return f'"{quoted}"' if len(term) == 1 else f'"{quoted}"*'


def _columns(value: Any) -> tuple[str | None, str | None, str]:
    if is_reference(value):  # its words are in the blob store
        return None, None, ""
    return *headline_of(value), _spaced("\n".join(_texts_in(value))[:MAX_CHARACTERS])


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(part)
    elif not isinstance(value, bool | None):
        yield str(value)


def _spaced(text: str) -> str:
    return text if text.isascii() else _UNSPACED.sub(r" \g<0> ", text)
