"""Finding a run by its words, and timing it without its people."""

import itertools
import json

import pytest

from callmesh import Event
from callmesh.protocol.messages import Outcome, Request
from callmesh.protocol.records import Place, Record
from callmesh.protocol.rows import QuestionRow, RunRow
from callmesh.protocol.values import Json, preview
from callmesh_gateway.index import texts
from callmesh_gateway.index.database import Database
from callmesh_gateway.index.search import RunFilter, newest_runs
from callmesh_gateway.index.timing import PeoplesTime
from callmesh_gateway.index.writer import Writer
from gateway.logs import STATE, TOPICS

TICKET = {
    "subject": "Lost card",
    "requester": "a.b@example.com",
    "body": "x " * 2000 + 'Café "z" 42',
}


@pytest.fixture
def writer(tmp_path):
    db = Database(tmp_path / "index").db
    yield Writer(db, TOPICS)
    db.close()


def event(offset, kind, at=1.0, **details):
    about = {"root": "r", "call_id": "r", "capability": "c", "service": "desk"}
    return Event(kind=kind, at=at, **about, **details).record(TOPICS, 1)._replace(offset=offset)


def run(value=None, **fields):
    request = Request(capability="c", call_id="r", input=value)
    return Record(
        STATE, 0, b"run/c/r", RunRow(request=request, accepted_at=1, order=1, **fields).encode()
    )


RECORDS = [
    event(0, "called", input=preview(Json.of(TICKET))),
    event(1, "input", data=TICKET),
    run(outcome=Outcome(output={"decision": "escalated", "reply": "unsent"}), ended_at=100),
]


def finds(writer, words):
    return [each["id"] for each in newest_runs(writer.db, RunFilter(words=words), 5)] == ["r"]


@pytest.mark.parametrize("records", itertools.permutations(RECORDS))
def test_the_order_of_reading_makes_no_difference(records, writer):
    for record in records:
        writer.apply([record])
    assert finds(writer, "cafe LOST escal a.b@example.com 42")
    assert not any(finds(writer, words) for words in ("cafe other", "unsent", "subject", "ost"))
    assert texts.headline(writer.db, "r", "c") == ("Lost card", "a.b@example.com")
    writer.db.execute("INSERT INTO words (words, rank) VALUES ('integrity-check', 1)")


@pytest.mark.parametrize(
    ("words", "is_found"),
    [('"z"', True), ('caf* "', True), ("lost - card", True), ("lost OR other", False), ("*", False),
     ("labels:x", False), ("NEAR(lost card)", False), ("lost\0card", True)],
)  # fmt: skip
def test_what_is_typed_is_never_an_operator(words, is_found, writer):
    writer.apply(RECORDS)
    assert finds(writer, words) == is_found


def test_words_last_as_long_as_the_run_and_no_longer(writer):
    writer.apply(RECORDS)
    writer.prune({Place(TOPICS.events, 0): 10}, 0)
    assert finds(writer, "cafe")
    writer.apply([Record(STATE, 0, b"run/c/r", None)])
    writer.seal_deletions()
    writer.drop_sealed(10)
    assert (
        writer.db.execute("SELECT count(*) FROM words WHERE words MATCH 'cafe'").fetchone()[0] == 0
    )


def test_an_old_run_is_found_by_its_row_until_a_redacted_event_is_read(writer):
    writer.apply([run({"body": "card 4111"})])
    assert finds(writer, "4111")
    writer.apply([event(0, "called", input=json.dumps({"body": "card [masked]"}))])
    writer.apply([run({"body": "card 4111"})])
    assert (finds(writer, "4111"), finds(writer, "masked")) == (False, True)


def test_waits_for_people_that_overlap_are_left_out_once(writer):
    def question(name, asked_at, closed_at):
        asker = Request(capability="child", call_id="c", root="r", parent="r")
        about = {"queue": "q", "text": "?", "answer_schema": {}, "state": "expired"}
        row = QuestionRow(id=name, asker=asker, asked_at=asked_at, closed_at=closed_at, **about)
        return Record(STATE, 0, f"question/{name}".encode(), row.encode())

    pauses = [event(2, "paused", at=35), event(3, "resumed", at=60)]
    writer.apply([*RECORDS, question("a", 10, 30), question("b", 20, 40), *pauses])
    people = PeoplesTime(writer.db, 0)
    assert [people.without("r", began, 100) for began in (0, 50)] == [50, 40]
    assert people.without("another", 0, 100) == 100
