"""What a new owner reads, what it does before it has read the history, and what it believes."""

import json

import pytest

from callmesh import Service
from callmesh.core import outside
from callmesh.core.node.queries import reports_for
from callmesh.core.state.checkpoint import Checkpoint, LogFacts
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import Query, RetryRun
from callmesh.testing.host import MemoryHost
from callmesh.testing.log import MemoryLog
from callmesh.testing.store import MemoryStore
from kit.parts import flow

HISTORY = "history", 0


async def workflow(ctx, text):
    if text.startswith("fail"):
        raise ValueError(text)
    ctx.memory["runs"] = ctx.memory.get("runs", 0) + 1
    return [await ctx.receive("go", str) if text.startswith("wait") else text, ctx.memory["runs"]]


class Desk:
    """One partition, and whichever worker owns it now."""

    def __init__(self, **options):
        self.log, self.service, self.options = MemoryLog("test", 1), Service("desk"), options
        self.service.workflow(flow, key=lambda text: text.split()[-1])(workflow)
        self.take_over()
        self.host.register()
        self.work()

    def take_over(self, store=None, *, with_history=True, **options):
        """Returns how many records of each changelog it had to read."""
        self.host = host = MemoryHost(
            self.service, self.log, "w", store=store, **self.options | options
        )
        host.begin_reading([0])
        unread = {
            c: len([r for r in self.changelog(c) if r.offset >= at])
            for (c, _), at in host.unread.items()
        }
        for part in [part for part in host.unread if with_history or part != HISTORY]:
            host.read(part)
        host.claim()
        host.cut_and_commit()
        host.node.serve(host.now)
        return unread

    def changelog(self, name):
        return self.log.partition(f"test.desk.{name}", 0)

    def work(self):
        host = self.host
        while True:
            worked = host.follow_registry() | host.poll_all() | host.node.take_turn(host.now, 100)
            host.take_effects()
            if host.node.commit_within is not None:
                host.cut_and_commit()
            elif not worked:
                return

    def start(self, text, run_id=None):
        request = outside.new_request(flow, text, run_id or text, None, None, self.log.now)
        address = ReplyAddress(topic="test.replies", partition=0)
        server = self.host.directory.find(flow.name)
        self.log.append([outside.request_record(self.log.topics, server, request, address)])
        self.work()

    def steer(self, message):
        self.log.append([outside.control_record(self.log.topics, "desk", 0, message)])
        self.work()

    def signal(self, run_id):
        self.steer(outside.new_signal(flow.name, run_id, "go", "gone"))

    def replies(self):
        return [json.loads(record.value).get("output") for record in self.log.read("test.replies")]

    def ask(self, **query):
        return reports_for(Query(call_id="q", **query), "desk", self.host.table.partitions[0])


def test_what_a_new_owner_reads_before_it_serves_does_not_grow_with_ended_runs():
    desk, read = Desk(sweep_after=50), []
    desk.start("wait old")
    for number in range(400):
        desk.start(f"wait {number}")
        desk.signal(f"wait {number}")
        if number % 40 == 0:
            read.append(desk.take_over()["state"])
    assert max(read) < 80 < len(desk.changelog("state")) / 10
    desk.signal("wait old")
    assert desk.replies()[-1] == ["gone", 1]


def test_a_restart_with_its_disk_reads_only_what_it_lacks():
    desk = Desk()
    desk.start("a")
    backup = MemoryStore(desk.host.store.values)
    desk.start("b")
    assert desk.take_over(desk.host.store) == {"state": 0, "history": 0}
    assert desk.take_over(backup)["history"] == 3  # b's run, its key and its memory
    desk.start("another input", "b")
    assert desk.replies()[-1] == ["b", 1]


def test_open_runs_move_while_what_may_name_an_ended_run_waits_for_the_history():
    desk = Desk()
    for text in "first k", "wait k", "fail f":
        desk.start(text)
    desk.take_over(with_history=False)
    desk.start("first k")
    desk.steer(RetryRun(capability=flow.name, call_id="fail f", revision=0))
    desk.start("third k")
    desk.signal("wait k")
    assert desk.replies()[2:] == [["gone", 2]]
    assert desk.ask(ids=["first k"])[0].reading_history

    desk.take_over(with_history=False)  # what waits is in Kafka, too
    desk.host.read(HISTORY)
    desk.work()
    assert desk.replies()[3:] == [["first k", 1], ["third k", 3]]
    assert [each.row.revision for each in desk.ask(ids=["fail f"])[0].found] == [1]


def test_ended_rows_of_format_1_move_to_the_history_and_still_count():
    desk = Desk(has_history=False)
    for text in "first k", "wait k", "other o":
        desk.start(text)
    assert not desk.changelog("history")
    desk.take_over(desk.host.store, has_history=True)
    desk.work()
    desk.take_over(has_history=True, with_history=False)
    left = {key.split("/")[0] for key, _ in desk.host.table.partitions[0].items("state")}
    assert left == {"owner", "run", "entry", "memory"}
    desk.signal("wait k")
    desk.host.read(HISTORY)
    desk.start("first k")
    desk.start("again o")
    assert desk.replies()[2:] == [["gone", 2], ["first k", 1], ["again o", 2]]


def test_runs_are_listed_newest_first_in_pages_and_without_their_values():
    desk = Desk(max_runs_in_memory=2)
    texts = [f"{('done', 'wait', 'fail')[number % 3]} {number}" for number in range(30)]
    for text in texts:
        desk.log.now += 1
        desk.start(text)

    def listed(**query):
        after, found = "", []
        while after is not None:
            (report,) = desk.ask(after=after, limit=4, **query)
            after, found = report.next, found + report.found
        assert all(each.row.request.input is None for each in found)
        assert not any(each.row.outcome and each.row.outcome.output for each in found)
        return [each.row.request.call_id for each in found]

    assert listed() == texts[::-1]
    assert listed(statuses=["waiting"]) == texts[1::3][::-1]
    assert listed(statuses=["failed", "running"], capability="flow") == texts[2::3][::-1]
    assert (listed(key="7"), listed(capability="flo")) == (["wait 7"], [])


def test_an_answer_that_does_not_fit_a_record_is_sent_in_several():
    desk = Desk()
    for name in "abc":
        desk.start("x" * 800_000 + f" {name}", name)
    reports = desk.ask(ids=list("abc"))
    assert [(len(r.found), r.continued) for r in reports] == [(1, True), (1, True), (1, False)]


@pytest.mark.parametrize(
    ("change", "now", "doubt"),
    [
        ({}, 1200, None),
        ({"end": 101}, 10**6, None),  # only the marker of its own last transaction
        ({"topic_id": "other"}, 1000, "another topic or cluster"),
        ({"end": 99}, 1000, "ahead of Kafka"),
        ({"start": 101}, 1000, "too far behind"),
        ({}, 1300, "dropped deletions"),
        ({}, 999, "dropped deletions"),  # the clock went back, so its age is unknown
    ],
)
def test_a_copy_is_believed_only_if_reading_on_makes_it_right(change, now, doubt):
    log = LogFacts("id", 50, 200, 600)._replace(**change)
    found = Checkpoint(topic_id="id", offset=100, current_at=1000).doubt(log, now)
    assert doubt in found if doubt else found is None
