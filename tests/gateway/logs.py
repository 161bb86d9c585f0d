"""Kafka's partitions in memory, and an index that reads them one chosen step at a time."""

from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

from callmesh.errors import BrokerUnreachable
from callmesh.kafka.cluster import TopicInfo
from callmesh.kafka.reader import Reader
from callmesh.protocol.messages import Failure, Outcome, Request
from callmesh.protocol.names import Topics
from callmesh.protocol.records import Place, Record
from callmesh.protocol.rows import QuestionRow, RunRow
from callmesh_gateway.backfill import Backfill, Wishes
from callmesh_gateway.index import gaps
from callmesh_gateway.index.writer import Writer
from callmesh_gateway.older_records import newest_within
from callmesh_gateway.upkeep import Upkeep

TOPICS = Topics("ns")
STATE, HISTORY = TOPICS.of("desk", "state"), TOPICS.of("desk", "history")


def run_row(run_id, status="waiting", revision=0, at=1.0):
    failure = Failure(kind="error", message="no") if status == "failed" else None
    ending = {} if status == "waiting" else {"outcome": Outcome(failure=failure), "ended_at": at}
    request = Request(capability="c", call_id=run_id)
    return RunRow(request=request, accepted_at=at, order=1, revision=revision, **ending).encode()


def question_row(question_id, state="open", at=1.0):
    asker = Request(capability="c", call_id="asker")
    about = {"queue": "q", "text": "?", "answer_schema": {}, "asked_at": at}
    return QuestionRow(id=question_id, asker=asker, state=state, **about).encode()


class Logs:
    def __init__(self, *topics):
        self.records = {Place(topic, 0): [] for topic in topics}

    def write(self, topic, partition, key, value, at=0.0):
        log = self.records.setdefault(Place(topic, partition), [])
        log.append(Record(topic, partition, key.encode(), value, (), len(log), at))

    def sources(self):
        counts = {topic: partition + 1 for topic, partition in sorted(self.records)}
        return {topic: TopicInfo(topic, "id", count, 1) for topic, count in counts.items()}

    def ends(self, places):
        return {place: len(self.records.get(place, ())) for place in places}


class Follower:
    """What the feed does. `recent` says how many records of a new partition it reads at once."""

    def __init__(self, logs, db, recent):
        self.logs, self.db, self.recent = logs, db, recent
        self.writer, self.wishes = Writer(db, TOPICS), Wishes()
        self.windows, self.is_broken = [], False
        self.restart()

    def restart(self):
        def choose_gaps(places):
            ends = self.logs.ends(places).items()
            return {place: range(max(end - self.recent(), 0)) for place, end in ends}

        self.sources = self.logs.sources()
        self.positions = self.writer.resume(self.sources, 0, choose_gaps)
        self.backfill = Backfill(self.writer, self.wishes, self._read_window)
        self.upkeep = Upkeep(self.logs, self.writer, self.positions)

    def read(self, place, count=1000):
        records = self.logs.records.get(place, [])[self.positions[place] :][:count]
        self.writer.apply(records)
        self.positions[place] += len(records)

    def check(self):
        if self.upkeep.has_changed(self.sources, self.logs.sources):
            self.restart()

    def tidy(self):
        reader = SimpleNamespace(reached=self.positions, caught_up=False)
        reader.has_reached = partial(Reader.has_reached, reader)
        self.upkeep.step(reader)

    def finish(self):
        self.check()
        self.is_broken = False
        self.restart()
        for place in self.positions:
            self.read(place)
        for _ in range(10_000):
            if not gaps.progress(self.db):
                break
            self.backfill.step()
        assert gaps.progress(self.db) is None
        self.check()
        self.tidy()

    def table(self, name, columns="*"):
        return sorted(map(tuple, self.db.execute(f"SELECT {columns} FROM {name}")))

    def _read_window(self, place, offsets):
        self.windows.append(place)
        window = Future()
        if self.is_broken:
            window.set_exception(BrokerUnreachable("no answer"))
        else:
            window.set_result(newest_within(offsets, self.logs.records[place][offsets.start :]))
        return window
