"""What a new owner reads, what it does before it has read the history, and what it believes."""

import asyncio

import pytest
from pydantic import BaseModel, SecretStr

from callmesh import Capability
from callmesh.core.state.checkpoint import Checkpoint, LogFacts
from callmesh.core.state.table import STORE_LAG_SECONDS
from callmesh.protocol.messages import Cancel, PauseRun, RetryRun, Steering, decode_message
from callmesh.protocol.names import partition_of
from callmesh.testing.store import MemoryStore
from kit.desk import Desk
from kit.parts import echo, flow

HISTORY = "history", 0


async def workflow(ctx, text):
    if text.startswith("fail"):
        raise ValueError(text)
    ctx.memory["runs"] = ctx.memory.get("runs", 0) + 1
    return [await ctx.receive("go", str) if text.startswith("wait") else text, ctx.memory["runs"]]


def keyed_desk(**options):
    return Desk(workflow, key=lambda text: text.split()[-1], **options)


def test_what_a_new_owner_reads_before_it_serves_does_not_grow_with_ended_runs():
    desk, read = keyed_desk(sweep_after=50), []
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
    desk = keyed_desk()

    def start_and_idle(text):
        desk.start(text)
        desk.log.now += STORE_LAG_SECONDS
        desk.work()

    start_and_idle("a")
    backup = MemoryStore(desk.host.store.values)
    start_and_idle("b")
    assert desk.take_over(desk.host.store) == {"state": 0, "history": 0}
    assert desk.take_over(backup)["history"] == 3  # b's run, its key and its memory
    desk.start("another input", "b")
    assert desk.replies()[-1] == ["b", 1]


def test_open_runs_move_while_what_may_name_an_ended_run_waits_for_the_history():
    desk = keyed_desk()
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


def test_an_open_keyed_run_hears_by_way_of_its_entry_before_the_history_is_read():
    async def two_signals(ctx, text):
        return [await ctx.receive("go", str), await ctx.receive("go", str)]

    desk, entry = Desk(two_signals, key=str, partitions=3), partition_of(flow.name, 3)
    keys = {partition_of(f"k{number}", 3): f"k{number}" for number in range(20)}
    here, elsewhere = keys[entry], keys[(entry + 1) % 3]
    for key in here, elsewhere:
        desk.start(key, f"both at {key}")
        desk.start(key, f"behind at {key}")
    desk.take_over(with_history=False)
    for key in here, elsewhere:
        for run_id, value in ("both", "a"), ("both", "b"), ("behind", "c"):
            desk.signal(f"{run_id} at {key}", value, entry)
    assert desk.replies() == [["a", "b"]] * 2

    desk.take_over()  # which handles what was deferred, and must send nothing a second time
    for key in here, elsewhere:
        desk.signal(f"behind at {key}", "d", entry)
    desk.log.now += 2 * 86_400
    desk.work()
    assert (desk.replies()[2:], list(desk.log.read("test.dlq"))) == ([["c", "d"]] * 2, [])


def taken_over_with_runs_away_from_the_entry(*names):
    """The runs share a key, and the new owner has not read the history."""
    desk, entry = keyed_desk(partitions=3), partition_of(flow.name, 3)
    key = next(key for key in map(str, range(20)) if partition_of(key, 3) != entry)
    for name in names:
        desk.start(f"{name} {key}")
    desk.take_over(with_history=False)
    return desk, entry, key


def test_what_is_sent_on_before_the_history_is_read_reaches_no_other_partition():
    desk, entry, key = taken_over_with_runs_away_from_the_entry("ended", "wait")
    for run_id in f"ended {key}", f"wait {key}":
        desk.signal(run_id, partition=entry)
    desk.take_over()
    desk.work()
    assert desk.replies()[1:] == [["gone", 2]]
    assert not any(each.state.count("early") for each in desk.host.table.partitions.values())
    (letter,) = desk.log.read("test.dlq")
    assert f"ended {key}".encode() in letter.value


def test_messages_for_the_runs_of_one_key_are_sent_on_in_their_order():
    desk, entry, key = taken_over_with_runs_away_from_the_entry("wait", "queued")
    messages = [
        PauseRun(capability=flow.name, call_id=f"wait {key}", paused=False),
        Cancel(capability=flow.name, call_id=f"queued {key}"),
        Cancel(capability=flow.name, call_id=f"wait {key}"),
    ]
    for message in messages:
        desk.steer(message, entry, work=False)
    desk.work()
    control = desk.log.partition("test.desk.control", partition_of(key, 3))
    sent_on = [m for r in control if isinstance(m := decode_message(r.value), Steering)]
    assert [(m.type, m.call_id) for m in sent_on] == [(m.type, m.call_id) for m in messages]


def test_ended_rows_of_format_1_move_to_the_history_and_still_count():
    desk = keyed_desk(has_history=False)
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
    desk = keyed_desk(max_runs_in_memory=2)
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
    desk = keyed_desk()
    for name in "abc":
        desk.start("x" * 800_000 + f" {name}", name)
    reports = desk.ask(ids=list("abc"))
    assert [(len(r.found), r.continued) for r in reports] == [(1, True), (1, True), (1, False)]


def test_a_page_ends_early_when_its_runs_have_many_calls():
    async def fan_out(ctx, text):
        return await asyncio.gather(*(ctx.call(echo, str(n), timeout=None) for n in range(600)))

    desk = Desk(fan_out)
    for name in "abc":
        desk.start(name)
    (first,) = desk.ask()
    (second,) = desk.ask(after=first.next)
    assert (len(first.found), len(second.found), second.next) == (2, 1, None)


def test_a_report_hides_the_secrets_in_an_output():
    class Login(BaseModel):
        user: str
        password: SecretStr

    async def issue(ctx, text):
        return Login(user=text, password="correct horse")

    desk = Desk(issue, capability=Capability(flow.name, str, Login))
    desk.start("ada")
    (found,) = desk.ask(ids=["ada"])[0].found
    assert (found.row.outcome.output, found.masked) == (
        {"user": "ada", "password": "[secret]"},
        True,
    )


@pytest.mark.parametrize("signals", [900, 990])
def test_a_retried_run_has_its_whole_journal_before_the_history_is_read(signals):
    """Just under and just over the size that moves, with each entry written twice."""
    mended = []

    async def count(ctx, text):
        received = 0
        while (value := await ctx.receive("go", str)) != "gone":
            received += 1
            assert value != "boom" or mended
        return received

    desk = Desk(count)
    desk.start("a")
    desk.steer(PauseRun(capability=flow.name, call_id="a", paused=True))
    for value in *["x" * 900] * signals, "boom":
        desk.signal("a", value, work=False)
    desk.steer(PauseRun(capability=flow.name, call_id="a", paused=False))
    mended.append(True)
    desk.steer(RetryRun(capability=flow.name, call_id="a", revision=0))
    desk.take_over(with_history=False)
    desk.signal("a")
    assert desk.ask(ids=["a"])[0].reading_history
    desk.host.read(HISTORY)
    assert desk.ask(ids=["a"])[0].found[0].row.outcome.output == signals + 1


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
