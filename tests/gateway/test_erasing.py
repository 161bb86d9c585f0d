"""An encrypted index, with records that are handed straight to it."""

import logging
import os
import random
import re
import sqlite3
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import sqlcipher3
from pydantic_core import to_json

from callmesh import SetupError
from callmesh.protocol.audit import Audit
from callmesh.protocol.erasure import data_key_headers
from callmesh.protocol.events import draft_event
from callmesh.protocol.letters import DeadLetter
from callmesh.protocol.messages import Failure, Outcome, Request
from callmesh.protocol.records import Place, Record
from callmesh.protocol.rows import QuestionRow, RunRow
from callmesh_gateway.index import scrubbing, texts
from callmesh_gateway.index.database import Database
from callmesh_gateway.index.runs import view_of
from callmesh_gateway.index.search import RunFilter, newest_runs
from callmesh_gateway.index.writer import Writer
from callmesh_gateway.logs import concealed
from gateway.logs import HISTORY, STATE, TOPICS, Logs
from gateway.vault import decrypted, files_of

KEY, OTHER_KEY = b"k" * 32, b"o" * 32


class Index:
    def __init__(self, path):
        self.path, self.db, self.noted, self._offset = path, Database(path, KEY).db, [], 0
        self.writer = Writer(self.db, TOPICS, SimpleNamespace(note_erased=self.noted.append))

    def numbered(self, records):
        first, self._offset = self._offset, self._offset + len(records)
        return [each._replace(partition=0, offset=n) for n, each in enumerate(records, first)]

    def apply(self, *records):
        return self.writer.apply(self.numbered(records))

    def found(self, words):
        return [run["id"] for run in newest_runs(self.db, RunFilter(words=words), 5)]

    def recoverable(self):
        return decrypted(self.path, KEY)


@pytest.fixture
def index(tmp_path):
    index = Index(tmp_path / "index")
    with closing(index.db):
        yield index


def data_key(number):
    return f"{number:024x}"


def records_of(number, text):
    """Each kind of record that the index keeps text from."""
    key, run_id = data_key(number), f"r{number}"
    request = Request(data_key=key, capability="c", call_id=run_id, input={"subject": text})
    failure = Failure(kind="error", message=text)

    def event(kind, **details):
        draft = draft_event(request, kind, "desk", 1.0, **details)
        return Record(TOPICS.events, 0, run_id.encode(), to_json(draft))

    run = RunRow(request=request, accepted_at=time.time(), order=1)
    ended = replace(run, outcome=Outcome(output={"decision": text}), ended_at=2.0)
    asked = {"queue": "q", "text": text, "answer_schema": {}, "asked_at": 1.0}
    question = QuestionRow(data_key=key, id=f"q{number}", asker=request, **asked)
    letter = DeadLetter(id=f"l{number}", at=1, service="desk", failure=failure)
    result = Record("results", 0, None, text.encode(), data_key_headers(key))
    return [
        event("called", input=to_json(request.input).decode()),
        event("input", data=request.input),
        event("token", text=text, execution="e"),
        event("progress", data={"started": {"capability": "c", "run_id": text}}),
        event("receipt", text=text),
        Record(STATE, 0, f"run/c/{run_id}".encode(), run.encode()),
        Record(HISTORY, 0, f"run/c/{run_id}".encode(), ended.encode()),
        Record(STATE, 0, f"question/q{number}".encode(), question.encode()),
        letter.record(TOPICS.dlq, result, 10**6),
    ]


def erasure(*numbers):
    keys = [data_key(number) for number in numbers]
    audit = Audit(at=1, by="dpo", action="erase", id="a", receipts=0, data_keys=keys)
    return Record(TOPICS.audit, 0, None, audit.encode())


def test_an_erasure_takes_one_subjects_text_and_leaves_the_run(index):
    index.apply(*records_of(1, "zebra"), *records_of(2, "otter"))
    assert (index.found("zebra"), b"zebra" in index.recoverable()) == (["r1"], True)
    assert b"zebra" not in b"".join(files_of(index.path))

    index.apply(erasure(1))
    scrubbing.scrub(index.db)

    assert b"zebra" not in index.recoverable()
    assert (index.found("zebra"), index.found("otter")) == ([], ["r2"])
    view = view_of(index.db, "r1", "c")
    assert (view.status, view.row.request.erased, index.noted) == ("cancelled", True, [data_key(1)])
    for table in "questions", "letters", "receipts", "links", "whole_values", "executions":
        assert index.db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] == 1, table


@pytest.mark.parametrize("when", ["same poll", "later poll", "backfill", "restart"])
def test_what_was_decrypted_before_an_erasure_does_not_get_in_after_it(index, when):
    late = records_of(1, "zebra")
    frames = index.apply(*late, erasure(1)) if when == "same poll" else index.apply(erasure(1))
    if when == "backfill":
        for record in index.numbered(late):
            index.writer.fill(record.place, 0, [record])
    elif when != "same poll":
        frames = (Index(index.path) if when == "restart" else index).apply(*late)
    assert frames == []
    assert b"zebra" not in index.recoverable()
    assert view_of(index.db, "r1", "c").row.request.erased


def test_an_erasure_in_a_backfill_is_finished_after_a_restart(index, monkeypatch):
    monkeypatch.setattr(scrubbing, "_MAX_WAIT_SECONDS_PER_MB", 0)
    index.apply(*records_of(1, "zebra"))
    index.writer.fill(Place(TOPICS.audit, 0), 0, index.numbered([erasure(1)]))
    index.writer.prune({Place(TOPICS.audit, 0): 1000}, 0)
    assert b"zebra" in index.recoverable()
    scrubbing.Scrubber(Index(index.path).db).step()
    assert b"zebra" not in index.recoverable()
    assert not scrubbing.is_needed(index.db)


def test_an_index_that_may_miss_an_erasure_is_emptied(index):
    index.writer.resume(Logs(STATE, HISTORY, TOPICS.events, TOPICS.dlq, TOPICS.audit).sources(), 0)
    index.apply(*records_of(1, "zebra"))
    index.writer.forget([TOPICS.audit])
    scrubbing.scrub(index.db)
    assert b"zebra" not in index.recoverable()


def test_a_rewrite_takes_the_copies_that_secure_deletion_leaves(index, monkeypatch):
    chance, count = random.Random(1), 900
    for first in range(0, count, 100):
        numbers = range(first, first + 100)
        words = {n: f"mark{n}of{n % 3}end " + "z " * chance.randrange(200) for n in numbers}
        records = [record for n in numbers for record in records_of(n, words[n])]
        index.apply(*chance.sample(records, len(records)))
    monkeypatch.setattr(texts, "_PRUNED_AT_ONCE", 7)
    index.writer.prune({Place(TOPICS.events, 0): 2000}, 0)
    assert not index.db.execute("SELECT 1 FROM texts WHERE part = 0 AND position < 2000").fetchone()

    index.apply(erasure(*range(0, count, 3)))
    index.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert b"of0end z" in index.recoverable()  # whole rows, and not only words
    scrubbing.scrub(index.db)
    assert set(re.findall(rb"of(\d)end", index.recoverable())) == {b"1", b"2"}
    assert index.found("mark1of1end") == ["r1"]


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="it reads deleted files by /proc")
def test_the_temporary_files_of_a_rewrite_are_encrypted(index):
    index.apply(*(record for n in range(30) for record in records_of(n, "zebra " * 2000)))
    index.db.execute("PRAGMA cache_size = 10")  # so that it has to spill
    seen = []

    def look():
        for link in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                if "etilqs" in os.fspath(link.readlink()):
                    seen.append((len(content := link.read_bytes()), b"zebra" in content))

    index.db.set_progress_handler(look, 50)
    scrubbing.scrub(index.db)
    assert max(size for size, _ in seen) > 500_000
    assert not any(is_clear for _, is_clear in seen)


@pytest.mark.parametrize("now", [None, KEY, OTHER_KEY], ids=["none", "key", "other"])
@pytest.mark.parametrize("before", [None, KEY], ids=["none", "key"])
def test_an_index_is_kept_only_under_the_same_key(tmp_path, before, now):
    with closing(Database(tmp_path / "index", before).db) as db:
        Writer(db, TOPICS).apply(records_of(1, "zebra"))
    with closing(Database(tmp_path / "index", now).db) as db:
        assert db.execute("SELECT count(*) FROM runs").fetchone()[0] == (before == now)
    assert (b"zebra" in b"".join(files_of(tmp_path / "index"))) == (before is now is None)


@pytest.mark.parametrize("key", [None, KEY], ids=["no ring", "ring"])
@pytest.mark.parametrize("driver", [sqlite3, sqlcipher3], ids=["plain", "encrypted"])
def test_someone_elses_database_is_never_deleted(tmp_path, driver, key):
    with closing(driver.connect(str(tmp_path / "other"))) as other:
        other.execute(f"PRAGMA key = \"x'{OTHER_KEY.hex()}'\"")
        other.execute("CREATE TABLE precious (x)")
    before = files_of(tmp_path / "other")
    with pytest.raises(SetupError, match="name another"):
        Database(tmp_path / "other", key)
    assert files_of(tmp_path / "other") == before


@pytest.mark.parametrize(
    ("logger", "error", "said"),
    [
        ("asyncio", ValueError("zebra"), "asyncio said something at file.py:7"),
        ("callmesh.gateway", ValueError("zebra"), "failed: ValueError"),
        ("callmesh.gateway", SetupError("no such topic"), "failed: no such topic"),
    ],
)
def test_a_log_line_quotes_only_errors_about_the_setup(logger, error, said):
    record = logging.LogRecord(logger, logging.ERROR, "file.py", 7, "failed: %s", (error,), None)
    assert (message := concealed(record).getMessage()).startswith(said)
    assert "zebra" not in message
