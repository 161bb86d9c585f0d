"""Cases of a resize that the simulator's runs do not meet."""

import itertools
import json

import pytest

from callmesh.errors import SetupError
from callmesh.protocol.names import partition_of
from callmesh.protocol.records import Record
from callmesh.protocol.rows import SourceRow
from kit.desk import Desk
from kit.parts import flow
from simulation.resize import Resize


async def two_signals(ctx, text):
    return [text, await ctx.receive("go", str), await ctx.receive("go", str)]


def name_at(partitions):
    """A name that belongs on the given partition, for each count of partitions."""
    names = (f"name{number}" for number in itertools.count())
    return next(n for n in names if all(partition_of(n, c) == p for c, p in partitions.items()))


def resize(desk, after, killed_after=None, **takeover):
    desk.stop()
    for most_writes in killed_after, None:
        Resize(desk.log, desk.service, desk.partitions, after).run(most_writes)
    desk.partitions = after
    desk.take_over(**takeover)


def test_a_run_with_the_empty_key_keeps_its_journal():
    desk = Desk(two_signals, key=lambda _: "", partitions=2)
    run_id = name_at({4: (partition_of("", 4) + 1) % 4})
    desk.start(run_id)
    desk.signal(run_id, "first")
    resize(desk, 4)
    desk.signal(run_id, "second")
    assert desk.replies() == [[run_id, "first", "second"]]


def test_a_topics_first_record_is_not_marked_as_taken_when_only_later_ones_were():
    desk, key = Desk(two_signals), "source/flow/in/0"
    desk.stop()
    desk.log.append([Record("test.desk.state", 0, key.encode(), SourceRow(offset=-1).encode())])
    Resize(desk.log, desk.service, 1, 2).run(None)
    marks = [r for r in desk.log.read("test.desk.state") if r.key == key.encode()]
    assert [json.loads(mark.value)["offset"] for mark in marks] == [-1] * 3


def test_an_early_signal_that_a_resize_copies_reaches_its_run_and_leaves_no_dead_letter():
    desk, run_id = Desk(two_signals, key=str), name_at({3: 2})
    for value in "first", "second":
        desk.signal(run_id, value)
    resize(desk, 3)
    desk.start(run_id)
    desk.log.now += 2 * 86_400
    desk.work()
    assert (desk.replies(), list(desk.log.read("test.dlq"))) == ([[run_id, "first", "second"]], [])


def test_a_signal_that_was_passed_on_stays_ahead_of_one_that_was_not():
    desk, entry = Desk(two_signals, key=str, partitions=4), partition_of(flow.name, 4)
    assert entry < 3
    desk.start(run_id := name_at({4: 3}))
    desk.signal(run_id, "first", entry, work=False)
    desk.turn()
    desk.signal(run_id, "second", entry, work=False)
    resize(desk, 8)
    desk.work()
    assert desk.replies() == [[run_id, "first", "second"]]


def test_a_signal_that_was_passed_on_before_a_resize_and_is_redriven_after_it_finds_its_run():
    desk, entry = Desk(two_signals, key=str, partitions=2), partition_of(flow.name, 2)
    desk.start(run_id := name_at({2: 1 - entry, 3: 2}))
    desk.signal(run_id, "first", entry)
    [passed_on] = desk.log.partition("test.desk.control", 1 - entry)
    resize(desk, 3)
    desk.log.append([passed_on])
    desk.work()
    assert desk.replies() == [[run_id, "first", "first"]]


def test_a_kept_signal_stays_ahead_of_a_new_one_while_the_history_is_read():
    desk = Desk(two_signals)
    for run_id in name_at({2: 0}), "ended":
        desk.start(run_id)
    for value in "ab":
        desk.signal("ended", value)
    desk.signal(run_id := name_at({2: 0}), "first", work=False)
    resize(desk, 2, with_history=False)
    desk.signal(run_id, "second")
    assert desk.replies()[1:] == [[run_id, "first", "second"]]


def test_a_kept_signal_for_a_keyed_run_that_has_yet_to_begin_stays_ahead_too():
    desk, entry = Desk(two_signals, key=str, partitions=2), partition_of(flow.name, 2)
    desk.start("another")  # so that the entry has history to read
    desk.start(run_id := name_at({3: 2}), work=False)
    desk.signal(run_id, "first", entry, work=False)
    resize(desk, 3, with_history=False)
    desk.signal(run_id, "second", entry)
    desk.take_over()
    desk.work()
    assert desk.replies() == [[run_id, "first", "second"]]


def test_signals_keep_their_order_through_two_resizes_in_a_row():
    desk, entry = Desk(two_signals, key=str, partitions=3), partition_of(flow.name, 3)
    desk.start(run_id := name_at({3: entry + 1, 4: entry + 1, 5: 3}))
    for value, partitions in ("first", 4), ("second", 5):
        desk.signal(run_id, value, entry, work=False)
        resize(desk, partitions)
    desk.work()
    assert desk.replies() == [[run_id, "first", "second"]]


@pytest.mark.parametrize("killed_after", range(1, 8))
def test_runs_of_one_id_each_keep_their_own_journal(killed_after):
    desk, keys = (
        Desk(two_signals, key=str, partitions=2),
        [name_at({2: 0, 4: 0}), name_at({2: 1, 4: 3})],
    )
    for key in keys:
        desk.start(key, "same", key=key)
    for key in keys:
        desk.signal("same", key, partition_of(key, 2))
    resize(desk, 4, killed_after)
    for key in keys:
        desk.signal("same", "end", partition_of(key, 4))
    assert desk.replies() == [[key, key, "end"] for key in keys]


@pytest.mark.parametrize("killed_after", range(1, 10))
def test_a_signal_follows_its_own_run_of_a_shared_id_through_two_resizes(killed_after):
    desk = Desk(two_signals, key=str, partitions=2)
    other, own = name_at({2: 0, 4: 0, 8: 4}), name_at({2: 1, 4: 1, 8: 5})
    for key in other, own:
        desk.start(key, "same", key=key)
    desk.signal("same", "first", 1, work=False)
    resize(desk, 4)
    resize(desk, 8, killed_after)
    desk.signal("same", "second", 5)
    assert desk.replies() == [[own, "first", "second"]]


@pytest.mark.parametrize("second", [{2: 1, 3: 1}, {2: 1, 3: 2}])
def test_open_runs_of_one_id_that_would_meet_are_refused(second):
    desk = Desk(two_signals, key=str, partitions=2)
    for key in name_at({2: 0, 3: 1}), name_at(second):
        desk.start(key, "same", key=key)
    with pytest.raises(SetupError, match="two open runs of flow have the id same"):
        resize(desk, 3)


def test_open_runs_go_ahead_of_the_backlog_that_a_resize_has_kept():
    async def old_one_waits(ctx, text):
        return await ctx.receive("go", str) if text == "old" else text

    desk, backlog = Desk(old_one_waits), [f"new {number}" for number in range(300)]
    desk.start("old")
    for text in backlog:
        desk.start(text, work=False)
    resize(desk, 2)
    desk.signal("old", partition=partition_of("old", 2))
    assert desk.replies()[0] == "gone"
    assert sorted(desk.replies()[1:]) == sorted(backlog)
