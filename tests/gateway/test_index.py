"""The index and the viewers, with records that are handed straight to them."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing

import pytest

from callmesh import Event, SetupError
from callmesh.kafka.cluster import TopicInfo
from callmesh.protocol.messages import Request
from callmesh.protocol.names import Topics
from callmesh.protocol.records import Place, Record
from callmesh.protocol.rows import RunRow
from callmesh_gateway.index.database import Database
from callmesh_gateway.index.writer import Writer
from callmesh_gateway.viewers import FellBehind, Subtree, Viewers

TOPICS = Topics("ns")
STATE = TOPICS.of("desk", "state")


class Index:
    def __init__(self, path):
        self.database = Database(path)
        self.writer, self.viewers = (
            Writer(self.database.db, TOPICS),
            Viewers(self.database, lambda: self.current_at or time.time()),
        )
        self.offset, self.current_at = 0, None

    def add(self, kind, **details):
        usual = {"at": 1, "root": "r", "call_id": "r", "capability": "c", "service": "s"}
        event = Event(kind=kind, **usual | details)
        self.offset += 1
        frames = self.writer.apply([event.record(TOPICS, 1)._replace(offset=self.offset)])
        self.viewers.publish(frames)
        return json.loads(frames[0].body)

    def count(self, table):
        return self.database.db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.fixture
def index(tmp_path):
    return Index(tmp_path / "index")


def test_a_lost_execution_is_superseded_and_so_are_its_late_words(index):
    index.add("token", execution="lost")
    assert index.add("started", execution="new")["supersedes"] == ["lost"]
    assert index.add("token", execution="lost")["superseded"]
    assert index.add("retrying")["supersedes"] == ["new"]
    assert "superseded" not in index.add("token", execution="third", attempt=2, at=2)
    assert index.add("started", execution="unseen", attempt=1)["superseded"]


async def test_a_slow_viewer_is_dropped_alone_and_can_resume(index):
    async def read_all(after=-1):
        return [
            f.position
            async for batch in index.viewers.follow(Subtree("r", "r", "c", 0), after)
            for f in batch
        ]

    slow, quick = index.viewers.follow(Subtree("r", "r", "c", 0)), asyncio.create_task(read_all())
    first = asyncio.create_task(anext(slow))
    await asyncio.sleep(0)
    for _ in range(200):
        index.add("token", text="x" * 10_000)
        await asyncio.sleep(0)
    index.add("ended")
    seen = [frame.position for frame in await first]
    with pytest.raises(FellBehind):
        await anext(slow)
    assert seen + await read_all(seen[-1]) == await quick == list(range(1, 202))
    assert index.viewers.count == 0


def test_what_kafka_has_dropped_is_pruned(index):
    for number in range(5):
        index.add("token", execution=str(number))
    index.writer.prune({Place(TOPICS.events, 0): 4}, 0)
    assert (index.count("events"), index.count("executions")) == (2, 2)


@pytest.mark.parametrize(
    ("topic_id", "later", "kept"), [("a", 60, 1), ("b", 60, 0), ("a", 7200, 0)]
)
def test_runs_are_read_afresh_if_a_deletion_may_have_been_missed(index, topic_id, later, kept):
    index.writer.resume({STATE: TopicInfo(STATE, "a", 1, 1)}, 0)
    row = RunRow(request=Request(capability="c", call_id="r"), accepted_at=0, order=1)
    index.writer.apply([Record(STATE, 0, b"run/c/r", row.encode(), offset=6)])
    starts = index.writer.resume({STATE: TopicInfo(STATE, topic_id, 1, 1)}, later)
    assert (index.count("runs"), starts) == (kept, {Place(STATE, 0): 7 * kept})


def test_an_old_index_is_rebuilt_and_someone_elses_database_is_left_alone(index, tmp_path):
    index.add("token")
    index.database.db.execute("PRAGMA user_version = 99")
    assert Index(tmp_path / "index").count("events") == 0
    with closing(sqlite3.connect(tmp_path / "other")) as other:
        other.execute("CREATE TABLE precious (x)")
    with pytest.raises(SetupError, match="some other database"):
        Database(tmp_path / "other")


def test_words_that_come_after_their_calls_failure_are_superseded(index):
    index.add("ended", failure={"kind": "error", "message": ""}, at=5)
    assert index.add("token", execution="failed", at=4)["superseded"]
    assert "superseded" not in index.add("token", execution="retried by an operator", at=60)


async def test_a_stream_has_only_its_own_run_and_does_not_end_while_the_index_is_behind(index):
    async def read_all():
        batches = index.viewers.follow(Subtree("r", "r", "c", 100), has_ended=True)
        return [frame.position async for batch in batches for frame in batch]

    index.current_at = 1
    index.add("ended", at=1)
    index.add("ended", at=200, capability="other")
    reading = asyncio.create_task(read_all())
    assert not (await asyncio.wait([reading], timeout=0.6))[0]
    index.add("ended", at=200)
    index.current_at = None
    assert await reading == [3]


def test_a_record_that_cannot_be_read_is_skipped(index):
    odd = Event(
        kind="token",
        at=1,
        root="r",
        call_id="r",
        capability="c",
        service="s",
        execution="e",
        attempt=10**400,
    )
    records = [
        odd.record(TOPICS, 1),
        Record(TOPICS.events, 0, None, b"{"),
        Record(TOPICS.audit, 0, None, None),
    ]
    index.writer.apply(
        [*records, Record(STATE, 0, b"entry/x/0", b"{}"), Record(STATE, 0, b"run/x/y", b"{}")]
    )
    assert (index.add("token")["kind"], index.count("events")) == ("token", 1)
