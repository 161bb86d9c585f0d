"""Proof that the simulator notices a broken safeguard of each optional feature."""

from dataclasses import replace

import pytest

from callmesh.core.agents.jobs import Jobs
from callmesh.core.node.read_ahead import ReadAhead
from callmesh.core.runs.keys import Keys
from callmesh.core.runs.mailbox import Mailboxes
from callmesh.core.runs.runs import Runs
from callmesh.core.serving.asks import Asks
from callmesh.core.serving.schedules import Schedules
from callmesh.core.state.tenants import Tenants
from callmesh.core.state.turns import Holds
from callmesh.protocol.rows import RunRow, ScheduleRow, Signalled
from callmesh.testing.log import MemoryLog
from simulation.test_seeds import first_failure


def commit_no_ranges(monkeypatch):
    monkeypatch.setattr(MemoryLog, "ahead_of", lambda *_: "")


def mark_sources_as_if_in_order(monkeypatch):
    monkeypatch.setattr(ReadAhead, "overtaken_by", lambda *_: None)


def let_a_key_be_overtaken(monkeypatch):
    monkeypatch.setattr(ReadAhead, "first_before", lambda _, unread: unread)


def limit_no_tenant(monkeypatch):
    monkeypatch.setattr(Tenants, "is_limited", lambda *_, **__: False)


def release_no_share(monkeypatch):
    monkeypatch.setattr(Holds, "release", lambda *_: None)


def leave_a_ticks_row_as_it_was(monkeypatch):
    monkeypatch.setattr(Schedules, "_move_past", lambda *_: None)


def tick_while_paused(monkeypatch):
    due_at = ScheduleRow.due_at.fget
    unpaused = property(lambda row: due_at(replace(row, paused=False)))
    monkeypatch.setattr(ScheduleRow, "due_at", unpaused)


def wait_for_no_call(monkeypatch):
    monkeypatch.setattr(ScheduleRow, "waits_for_last_call", False)


def miss_the_end_of_a_call(monkeypatch):
    carry_out = Schedules.carry_out

    def unless_ended(self, command):
        return None if command.action == "ended" else carry_out(self, command)

    monkeypatch.setattr(Schedules, "carry_out", unless_ended)


def begin_a_job_at_once(monkeypatch):
    enter = Jobs._enter

    def enter_without_delay(self, job):
        job.row.request = replace(job.row.request, not_before=None)
        enter(self, job)

    monkeypatch.setattr(Jobs, "_enter", enter_without_delay)


def queue_a_delayed_run_on_its_key(monkeypatch):
    is_first = Keys.is_first

    def is_behind_none_that_is_put_off(self, run):
        rows = (
            self._state.read(key, RunRow) for key, _ in self._state.table.items("state", "run/")
        )
        far = self._state.world.now + 100
        keys = {row.request.key for row in rows if (row.request.not_before or 0) > far} - {None}
        return is_first(self, run) and run.row.request.key not in keys

    monkeypatch.setattr(Keys, "is_first", is_behind_none_that_is_put_off)


def carry_no_signal_over(monkeypatch):
    monkeypatch.setattr("callmesh.core.runs.stepper.signals_to_carry", lambda *_: [])


def take_mail_backwards(monkeypatch):
    take = Mailboxes.take_ready
    monkeypatch.setattr(Mailboxes, "take_ready", lambda *given: take(*given)[::-1])


def give_up_no_ask(monkeypatch):
    monkeypatch.setattr(Asks, "give_up", lambda *_: None)


def journal_a_query(monkeypatch):
    query = Runs.query

    def query_and_wake(self, message):
        query(self, message)
        if (run := self._residency.by_id.get((message.capability, message.call_id))) and run.begun:
            run.journal.append(Signalled(name="asked", value=None))
            self._stepper.wake(run, None)

    monkeypatch.setattr(Runs, "query", query_and_wake)


@pytest.mark.parametrize(
    ("sabotage", "features", "words"),
    [
        (commit_no_ranges, "fairness", "is taken twice"),
        (mark_sources_as_if_in_order, "fairness", "has these results: []"),
        (let_a_key_be_overtaken, "fairness", "overtakes"),
        (limit_no_tenant, "fairness", "has too many running"),
        (release_no_share, "fairness", "still holds"),
        (leave_a_ticks_row_as_it_was, "schedules", "is called twice"),
        (tick_while_paused, "schedules", "is called while paused"),
        (wait_for_no_call, "schedules", "overlaps"),
        (miss_the_end_of_a_call, "schedules", "has stopped ticking"),
        (begin_a_job_at_once, "delays", "before its time"),
        (queue_a_delayed_run_on_its_key, "delays fairness", "waits for one that is put off"),
        (carry_no_signal_over, "lasting", "the signals"),
        (take_mail_backwards, "lasting", "has got the signals"),
        (give_up_no_ask, "lasting", "are never answered"),
        (journal_a_query, "lasting", "a query changed the journal"),
    ],
)
def test_a_broken_safeguard_is_caught(sabotage, features, words, monkeypatch):
    sabotage(monkeypatch)
    _, failure = first_failure(features=features.split())
    assert words in failure.why
