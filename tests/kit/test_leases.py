"""A handler goes on when its worker lets go of its partition, or loses it."""

import pytest

from callmesh import Retry
from callmesh.protocol.messages import Failure, Outcome
from kit.fleet import Fleet, tools

LEASE_SECONDS = 5
ERROR = Outcome(failure=Failure(kind="error", message="it broke", retryable=True))


def with_a_call_running(options=None, layout=None, **asked):
    fleet = Fleet(tools(**options or {}), **layout or {})
    first = fleet.start().take_over()
    fleet.ask("long", **asked)
    fleet.run()
    assert list(first.running) == ["long"]
    return fleet, first


def moves(fleet, first):
    first.let_go()
    return fleet.start().take_over()


def moves_twice(fleet, first):
    moves(fleet, first).let_go()
    return fleet.start().take_over()


def is_lost(fleet, first):
    second = fleet.start().take_over()
    fleet.run(0)
    first.recover()
    return second


def is_lost_and_moves_before_any_word(fleet, first):
    fleet.start().take_over().let_go()
    first.recover()
    return fleet.start().take_over()


def comes_back(fleet, first):
    first.let_go()
    return first.take_over()


def is_lost_and_comes_back(fleet, first):
    first.recover()
    return first.take_over()


def moves_and_comes_back(fleet, first):
    second = moves(fleet, first)
    fleet.run(2)
    second.let_go()
    return first.take_over()


every_change = pytest.mark.parametrize(
    "change",
    [
        *(moves, moves_twice, moves_and_comes_back, comes_back),
        *(is_lost, is_lost_and_comes_back, is_lost_and_moves_before_any_word),
    ],
)


@every_change
@pytest.mark.parametrize("tokens", [None, 100])
def test_a_call_begins_once_and_its_outcome_counts(change, tokens):
    fleet, first = with_a_call_running(tokens=tokens)
    change(fleet, first)
    fleet.run(3 * LEASE_SECONDS)
    first.finish("long", Outcome(output="done", usage={"tokens": 7}))
    fleet.run(2)
    (ended,) = fleet.events("ended")
    assert (ended.output, ended.usage, fleet.starts) == ('"done"', {"tokens": 7}, {"long": 1})
    control = fleet.log.partition(fleet.log.topics.of("tools", "control"), 0)
    sent = len(control)
    fleet.run(40)
    assert len(control) == sent


@every_change
def test_a_cancellation_follows_it(change):
    fleet, first = with_a_call_running()
    change(fleet, first)
    fleet.run(2)
    fleet.cancel("long")
    fleet.run(0.2)
    assert (first.stopped, fleet.endings) == (["long"], {"long": "cancelled"})


@every_change
def test_its_attempt_times_out_on_time_and_is_tried_again(change):
    fleet, first = with_a_call_running({"attempt_timeout": 10})
    began = fleet.began_at["long"]
    owner = change(fleet, first)
    assert fleet.run(20, until=lambda: first.stopped)
    assert fleet.log.now - began == pytest.approx(10, abs=0.1)
    assert fleet.run(5, until=lambda: "long" in owner.running)
    assert [event.failure.kind for event in fleet.events("retrying")] == ["attempt_timeout"]


def test_a_failure_counts_once_however_often_it_is_handed_back():
    fleet, first = with_a_call_running(retry=Retry(attempts=2, backoff=0))
    second = moves(fleet, first)
    first.host.follow_registry = lambda: False  # so it never hears that it may stop
    first.finish("long", ERROR)
    fleet.run(10)
    second.finish("long")
    fleet.run()
    assert (fleet.endings, fleet.starts) == ({"long": None}, {"long": 2})


def test_a_late_outcome_of_one_attempt_does_not_end_the_lease_on_the_next():
    fleet, first = with_a_call_running(retry=Retry(attempts=2, backoff=0))
    second = moves(fleet, first)
    first.host.follow_registry = lambda: False
    first.finish("long", ERROR)
    assert fleet.run(2, until=lambda: second.running)
    third = moves(fleet, second)
    second.die()
    assert fleet.run(2 * LEASE_SECONDS, until=lambda: third.running)


@pytest.mark.parametrize("stop", ["recover", "let_go"])
def test_a_poll_that_returns_after_serving_has_stopped_is_read_again(stop):
    fleet, first = with_a_call_running()
    fleet.ask("late")
    getattr(first, stop)()
    assert first.host.poll_all()
    first.take_over()
    fleet.run(2 * LEASE_SECONDS)
    assert fleet.starts == {"long": 1, "late": 1}


@pytest.mark.parametrize("successor", ["itself", "another"])
@pytest.mark.parametrize("lands", [True, False])
def test_a_retry_is_made_once_when_the_commit_of_its_failure_is_in_doubt(successor, lands):
    fleet, first = with_a_call_running(retry=Retry(attempts=2, backoff=0))
    first.commits_hang = True
    first.finish("long", ERROR)
    fleet.run(2)
    if lands:
        first.host.commit(first.node.cut(fleet.log.now))
    first.recover()
    owner = (first if successor == "itself" else fleet.start()).take_over()
    fleet.run(2 * LEASE_SECONDS)
    owner.finish("long")
    fleet.run()
    assert (fleet.endings, fleet.starts) == ({"long": None}, {"long": 2})


def test_a_call_that_has_seen_a_death_is_not_repeated_for_an_eviction():
    fleet, first = with_a_call_running()
    first.die()
    second = fleet.start().take_over()
    fleet.run(2 * LEASE_SECONDS)
    second.is_stalled = True
    fleet.start().take_over()
    fleet.run(2)
    second.is_stalled = False
    second.recover()
    fleet.run(2 * LEASE_SECONDS)
    assert fleet.starts == {"long": 2}


def test_after_a_death_a_backlog_stays_on_disk_and_behind_the_calls_that_were_open():
    fleet, first = with_a_call_running({"concurrency": 1}, {"agent_queue": 4})
    for number in range(100):
        fleet.ask(f"{number}")
    fleet.run()
    first.die()
    second = fleet.start().take_over()
    assert fleet.run(2 * LEASE_SECONDS, until=lambda: second.running)
    assert list(second.running) == ["long"]
    assert len(second.host.core._partitions[0].jobs.open) < 10


def test_a_release_with_many_big_calls_keeps_to_the_bound_of_a_batch():
    fleet = Fleet(tools(), max_batch_bytes=3000)
    first = fleet.start().take_over()
    texts = [f"{number}".ljust(250, "x") for number in range(40)]
    for text in texts:
        fleet.ask(text)
    fleet.run(3)
    state = fleet.log.partition(fleet.log.topics.of("tools", "state"), 0)
    before = len(state)
    moves(fleet, first)
    assert len(state) - before < 10
    fleet.run(2 * LEASE_SECONDS)
    assert fleet.starts == dict.fromkeys(texts, 1)


def test_a_worker_that_wakes_from_a_stall_begins_nothing_until_it_has_passed_the_fence():
    fleet, first = with_a_call_running()
    fleet.ask("next")
    first.host.core.on_stalled(fleet.log.now)
    first.commits_hang = True
    fleet.run()
    assert list(first.running) == ["long"]
    first.commits_hang = False
    fleet.run()
    assert list(first.running) == ["long", "next"]


def test_it_keeps_its_slot():
    fleet, first = with_a_call_running({"concurrency": 1})
    is_lost_and_comes_back(fleet, first)
    fleet.ask("next")
    fleet.run(2 * LEASE_SECONDS)
    assert list(first.running) == ["long"]
    first.finish("long")
    fleet.run()
    assert list(first.running) == ["next"]


def test_a_recovery_does_not_reset_a_rate():
    fleet, first = with_a_call_running({"rate": "6/min"})
    is_lost_and_comes_back(fleet, first)
    fleet.ask("next")
    fleet.run(15)
    assert fleet.began_at["next"] - fleet.began_at["long"] == pytest.approx(10, abs=0.2)


def test_queued_calls_do_not_wait_for_the_lease_of_another():
    fleet, first = with_a_call_running({"concurrency": 1})
    fleet.ask("queued")
    fleet.run()
    second = moves(fleet, first)
    fleet.run(0.1)
    assert list(second.running) == ["queued"]


@pytest.mark.parametrize(("ending", "seconds"), [("die", LEASE_SECONDS + 1), ("exit", 0.2)])
def test_it_runs_again_soon_when_its_worker_ends(ending, seconds):
    fleet, first = with_a_call_running()
    second = moves(fleet, first)
    fleet.run(10)
    getattr(first, ending)()
    assert fleet.run(seconds, until=lambda: second.running)


def test_a_reservation_is_not_spent_twice_when_its_worker_dies():
    fleet, first = with_a_call_running(tokens=100)
    moves(fleet, first)
    first.die()
    fleet.run(2 * LEASE_SECONDS)
    assert (fleet.endings, fleet.starts) == ({"long": "lost"}, {"long": 1})


def test_a_reservation_that_was_never_begun_is_not_lost_in_a_move():
    fleet = Fleet(tools())
    first = fleet.start().take_over()
    fleet.ask("paid", tokens=100)
    first.turn()
    second = moves(fleet, first)
    fleet.run()
    assert (first.running, list(second.running)) == ({}, ["paid"])


def test_a_lease_does_not_lapse_while_the_owner_reads_nothing():
    fleet, first = with_a_call_running()
    second = moves(fleet, first)
    fleet.run(2)
    second.host.poll_all = lambda: False
    fleet.run(10 * LEASE_SECONDS)
    del second.host.poll_all
    fleet.run(2 * LEASE_SECONDS)
    assert fleet.starts == {"long": 1}


@pytest.mark.parametrize("successor", ["itself", "another"])
def test_an_outcome_outlives_a_commit_that_fails(successor):
    fleet, first = with_a_call_running()
    first.commits_hang = True
    first.finish("long")
    fleet.run()
    first.recover()
    owner = (first if successor == "itself" else fleet.start()).take_over()
    fleet.run(2 * LEASE_SECONDS)
    assert fleet.starts == {"long": 1}
    assert b"long done" in owner.host.rows(0)["job/work/long"]


@pytest.mark.parametrize("successor", ["itself", "another"])
def test_a_call_that_no_commit_knew_of_begins_once(successor):
    fleet = Fleet(tools())
    first = fleet.start().take_over()
    first.commits_hang = True
    fleet.ask("long")
    fleet.run()
    first.recover()
    (first if successor == "itself" else fleet.start()).take_over()
    fleet.run(2 * LEASE_SECONDS)
    first.finish("long")
    fleet.run()
    assert (fleet.endings, fleet.starts) == ({"long": None}, {"long": 1})


@pytest.mark.parametrize("stall_seconds", [0, 2.5])
def test_a_call_that_no_commit_knew_of_is_waited_for_after_a_second_move(stall_seconds):
    fleet = Fleet(tools())
    first = fleet.start().take_over()
    first.commits_hang = True
    fleet.ask("long")
    fleet.run()
    first.is_stalled = True
    second = fleet.start().take_over()
    fleet.log.now += stall_seconds
    moves(fleet, second)
    fleet.run(0.3)
    first.is_stalled = False
    first.recover()
    fleet.run(2 * LEASE_SECONDS)
    assert fleet.starts == {"long": 1}


def test_a_lease_is_passed_on_by_an_owner_that_had_not_read_its_request():
    fleet = Fleet(tools())
    first = fleet.start().take_over()
    first.commits_hang = True
    fleet.ask("long")
    fleet.run()
    first.recover()
    second = fleet.start().take_over()
    second.host.core.draining = True
    fleet.run(2.5)
    moves(fleet, second)
    fleet.run(2 * LEASE_SECONDS)
    assert fleet.starts == {"long": 1}


def test_when_a_lease_lapses_too_soon_the_first_outcome_wins_and_the_other_handler_stops():
    fleet, first = with_a_call_running()
    second = moves(fleet, first)
    first.is_stalled = True
    assert fleet.run(2 * LEASE_SECONDS, until=lambda: second.running)
    first.is_stalled = False
    first.finish("long")
    fleet.run()
    assert (fleet.endings, second.stopped) == ({"long": None}, ["long"])


def test_in_format_1_a_handler_ends_with_its_partition_and_nothing_new_is_sent():
    fleet, first = with_a_call_running(layout={"has_history": False})
    is_lost_and_comes_back(fleet, first)
    fleet.run(2)
    assert fleet.starts == {"long": 1}

    second = moves(fleet, first)
    first.host.assign([])
    first.node.serve(fleet.log.now)
    fleet.run()
    assert (first.stopped, list(second.running)) == (["long"], ["long"])
    assert not list(fleet.log.read(fleet.log.topics.of("tools", "control")))


def test_the_registry_says_that_a_worker_is_recovering():
    fleet, first = with_a_call_running()
    first.recover()
    fleet.run(60)
    assert fleet.notes == ["recovering: evicted"]
    first.take_over()
    fleet.run(1.5)
    assert fleet.notes == []
