"""The index, when partitions are read in any order, and older records after newer ones."""

import random
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from callmesh import Event
from callmesh.protocol.records import Place, Record
from callmesh_gateway import backfill, older_records
from callmesh_gateway.index import gaps
from callmesh_gateway.index.database import Database
from callmesh_gateway.index.events import frames_after, is_marked
from callmesh_gateway.index.runs import question_of, view_of
from callmesh_gateway.older_records import far_behind, newest_within
from gateway.logs import HISTORY, STATE, TOPICS, Follower, Logs, question_row, run_row

EVENTS = Place(TOPICS.events, 0)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(backfill, "_SLICE_RECORDS", 3)
    monkeypatch.setattr(backfill, "_FIRST_WINDOW_OFFSETS", 4)
    monkeypatch.setattr(older_records, "MAX_WINDOW_RECORDS", 7)


@pytest.fixture
def follow(tmp_path_factory):
    def follower(logs, recent=lambda: 0):
        db = stack.enter_context(closing(Database(tmp_path_factory.mktemp("i") / "index").db))
        db.execute("PRAGMA synchronous = OFF")
        return Follower(logs, db, recent)

    with ExitStack() as stack:
        yield follower


class Service:
    """Writes what a service does, which is upgraded and resized on the way."""

    def __init__(self, chance):
        self.logs, self.chance = Logs(STATE), chance
        self.ended_in, self.partitions = STATE, 1
        self.rows = {}  # by key: the place, the status and the revision
        self.expired, self.count = set(), 0

    def act(self):
        chance, self.count = self.chance, self.count + 1
        if chance.random() < 0.02:
            self.ended_in = HISTORY
        if chance.random() < 0.015:
            self.partitions += 1
        for topic in STATE, self.ended_in:
            for partition in range(self.partitions):
                self.logs.records.setdefault(Place(topic, partition), [])
        if not self.rows or chance.random() < 0.2:
            run, question = f"run/c/{self.count}", f"question/{self.count}"
            key, status = chance.choice([(run, "waiting"), (run, "failed"), (question, "open")])
            self._put(key, 0, status, 0)
        else:
            self._change(chance.choice(list(self.rows)[-6:]))

    def _change(self, key):
        place, status, revision = self.rows[key]
        action = self.chance.choice(["go on", "go on", "go on", "rewrite", "move"])
        if action != "go on":
            anywhere = self.chance.randrange(self.partitions)
            self._put(key, anywhere if action == "move" else place.partition, status, revision)
        elif status in ("waiting", "open"):
            ending = "answered" if status == "open" else self.chance.choice(["completed", "failed"])
            self._put(key, place.partition, ending, revision)
        elif status == "failed" and self.chance.random() < 0.8:
            self._put(key, place.partition, "waiting", revision + 1)
        else:
            self.logs.write(*self.rows.pop(key)[0], key, None)
            self.expired.add(key)

    def _put(self, key, partition, status, revision):
        place = Place(STATE if status in ("waiting", "open") else self.ended_in, partition)
        name = key.rpartition("/")[2]
        row = run_row(name, status, revision) if key[0] == "r" else question_row(name, status)
        self.logs.write(*place, key, row)
        if key in self.rows and self.rows[key][0] != place:
            self.logs.write(*self.rows[key][0], key, None)
        self.rows[key] = place, status, revision


def take_a_step(index, chance):
    index.is_broken = chance.random() < 0.05
    steps = {
        lambda: index.read(chance.choice(list(index.positions)), chance.randint(1, 4)): 10,
        index.backfill.step: 6,
        index.check: 3,
        index.tidy: 3,
        index.restart: 0.7,
    }
    chance.choices(list(steps), list(steps.values()))[0]()


def stages(index):
    """How far on each shown run and question is."""
    views = [view_of(index.db, run_id, "c") for (run_id,) in index.table("runs", "id")]
    runs = {f"run/c/{v.id}": (v.row.revision, v.status != "waiting") for v in views}
    questions = index.table("questions", "id, state")
    return runs | {f"question/{name}": (0, state != "open") for name, state in questions}


@pytest.mark.parametrize("seed", range(20))
def test_rows_never_vanish_or_go_back_and_end_up_as_kafka_has_them(follow, seed):
    chance = random.Random(seed)
    service = Service(chance)
    for _ in range(chance.randrange(60)):
        service.act()
    index, before = follow(service.logs, lambda: chance.randrange(5)), {}
    for _ in range(250):
        if chance.random() < 0.3:
            service.act()
        take_a_step(index, chance)
        now = stages(index)
        for key in before.keys() - service.expired:
            assert now.get(key, (-1,)) >= before[key], key
        before = now
    index.finish()

    in_order = follow(service.logs, lambda: 1000)
    in_order.finish()
    for table in "runs", "questions", "rows":
        assert index.table(table) == in_order.table(table)
    views = {f"run/c/{name}": view_of(index.db, name, "c") for (name,) in index.table("runs", "id")}
    shown = {key: (view.partition, view.status) for key, view in views.items()}
    for name, state in index.table("questions", "id, state"):
        shown[f"question/{name}"] = question_of(index.db, name).partition, state
    assert shown == {key: (at.partition, status) for key, (at, status, _) in service.rows.items()}
    assert (len(index.table("rows")), index.table("tombstones")) == (len(service.rows), [])


def write_event(logs, chance, at):
    root = f"tree{at // 25 + chance.randrange(2)}"
    call, parent = chance.choice([(root, None), ("middle", root), ("leaf", "middle")])
    kind = chance.choice(["called", "started", "token", "token", "token", "retrying", "ended"])
    attempt = chance.randint(1, 3)
    event = Event(
        kind=kind,
        at=at + chance.randrange(-9, 9),
        root=root,
        parent=parent,
        call_id=call,
        capability=call,
        service="desk",
        attempt=attempt,
        execution=f"{attempt}{chance.choice('ab')}" if kind in ("started", "token") else None,
        failure={"kind": "error", "message": ""} if kind == "ended" and attempt > 1 else None,
    )
    logs.write(*EVENTS, root, event.encode())


@pytest.mark.parametrize("seed", range(12))
def test_marks_and_edges_end_up_as_if_the_events_were_read_in_order(follow, seed):
    chance, logs = random.Random(seed), Logs(TOPICS.events)
    for at in range(100):
        write_event(logs, chance, at)
    index = follow(logs, lambda: chance.randrange(10))
    for at in range(100, 150):
        write_event(logs, chance, at)
        take_a_step(index, chance)
        index.wishes.trees.append(f"tree{chance.randrange(7)}")
    index.finish()

    in_order = follow(logs, lambda: 1000)
    frames = in_order.writer.apply(logs.records[EVENTS])
    assert any("supersedes" in frame.body for frame in frames)
    for root in {frame.root for frame in frames}:
        assert frames_after(index.db, root, -1, 1000) == [f for f in frames if f.root == root]
    for table in "edges", "executions", "unmarked_trees":
        assert index.table(table) == in_order.table(table)


def test_open_work_comes_first_then_the_newest_and_a_viewer_gets_a_turn(follow):
    logs = Logs()
    for topic, times in (STATE, range(8)), (HISTORY, range(100, 130)), (TOPICS.audit, range(30)):
        for at in times:
            logs.write(topic, 0, f"forward/{at}", None, at)
    index = follow(logs)
    assert gaps.progress(index.db) == (0, 68)
    while len(index.windows) < 5:
        index.backfill.step()
    index.wishes.partitions.append(Place(TOPICS.audit, 0))
    while gaps.progress(index.db):
        index.backfill.step()
    lanes = [place.topic.rpartition(".")[2] for place in index.windows]
    assert lanes[:2] == ["state", "state"]
    assert sorted(lanes[2:4]) == ["audit", "history"]  # each is read once, to learn its age
    assert lanes[4:7] == ["history", "audit", "history"]
    assert lanes[-1] == "audit"


def test_a_window_that_could_not_be_read_is_read_again(follow, monkeypatch):
    monkeypatch.setattr(backfill, "_RETRY_SECONDS", 0)
    logs = Logs()
    logs.write(HISTORY, 0, "run/c/old", run_row("old", "completed"))
    index = follow(logs)
    index.is_broken = True
    index.backfill.step()
    index.is_broken = False
    for _ in range(3):
        index.backfill.step()
    assert (index.table("runs", "id"), gaps.progress(index.db)) == ([("old",)], None)


def test_a_tree_is_held_back_until_its_start_is_indexed_and_it_is_marked(follow):
    logs = Logs()
    for at in range(90):
        about = {"root": "r", "call_id": "r", "capability": "c", "service": "s"}
        logs.write(*EVENTS, "r", Event(kind="token", at=at, **about).encode())
    index = follow(logs, lambda: 5)
    index.read(EVENTS)
    while gaps.hiding_events(index.db, TOPICS.events, "r", 60):
        index.backfill.step()
    assert 0 < frames_after(index.db, "r", -1, 1)[0].at < 60
    assert not is_marked(index.db, "r")
    index.writer.mark(["r"], 1)
    assert is_marked(index.db, "r")


def test_a_window_of_large_records_keeps_only_the_newest():
    value = bytes(6_000_000)
    records = (Record(STATE, 0, b"k", value, offset=offset) for offset in range(0, 100, 10))
    start, kept = newest_within(range(55), records)
    assert (start, [record.offset for record in kept]) == (31, [40, 50])


def test_a_kept_index_that_is_far_behind_on_events_begins_them_afresh():
    logs = Logs(TOPICS.events, TOPICS.audit, HISTORY)
    cluster = SimpleNamespace(
        settings=SimpleNamespace(topics=TOPICS), ends=lambda places: dict.fromkeys(places, 10**6)
    )
    positions = {EVENTS: 0, Place(TOPICS.audit, 0): 10**6 - 5, Place(HISTORY, 0): 0}
    assert far_behind(cluster, positions, logs.sources()) == [TOPICS.events]


def test_history_is_kept_when_only_state_may_have_missed_a_deletion(follow):
    logs = Logs()
    logs.write(STATE, 0, "run/c/open", run_row("open"))
    logs.write(STATE, 0, "question/q", question_row("q"))
    logs.write(STATE, 0, "run/c/retried", run_row("retried", revision=1))
    logs.write(HISTORY, 0, "run/c/retried", run_row("retried", "failed"))
    index = follow(logs)
    index.finish()
    assert index.writer.resume(logs.sources(), 600) == {Place(STATE, 0): 0, Place(HISTORY, 0): 1}
    assert index.table("runs", "id, status") == [("retried", "failed")]
    assert index.table("questions") == []
    index.writer.resume(logs.sources(), 3600)
    assert index.table("runs") == index.table("rows") == []


def test_a_deleted_row_is_kept_while_the_record_that_it_moved_to_may_be_in_a_gap(follow):
    logs = Logs(STATE)
    index = follow(logs)
    logs.write(STATE, 0, "run/c/r", run_row("r"))
    logs.write(STATE, 0, "run/c/r", None)
    logs.write(HISTORY, 0, "run/c/r", run_row("r", "completed"))
    index.read(Place(STATE, 0))
    index.check()  # finds the new topic, and leaves its record for later
    index.check()
    index.tidy()
    assert index.table("runs", "id") == [("r",)]
    index.finish()
    assert index.table("runs", "status") == [("completed",)]


def test_a_row_that_moves_twice_is_kept_though_compaction_took_the_record_between(follow):
    logs = Logs(STATE, HISTORY)
    index = follow(logs)
    logs.write(HISTORY, 0, "run/c/r", run_row("r", "failed"))
    logs.write(HISTORY, 0, "run/c/r", None)  # it is retried, and compaction takes its open row
    index.read(Place(HISTORY, 0))
    index.check()
    logs.write(STATE, 0, "run/c/r", None)
    logs.write(HISTORY, 0, "run/c/r", run_row("r", "completed", revision=1))
    index.read(Place(STATE, 0))
    index.tidy()
    assert index.table("runs", "id") == [("r",)]
    index.finish()
    assert index.table("runs", "status") == [("completed",)]
