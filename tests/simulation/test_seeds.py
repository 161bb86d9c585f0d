"""Some seeds of the simulator, and proof that it notices a broken safeguard."""

import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest

from callmesh import Retry
from callmesh.core.serving.request_log import RequestLog
from callmesh.core.workflow.instance import Instance
from simulation import services
from simulation.auditor import Auditor
from simulation.group import Group
from simulation.simulator import SeedFailed, Simulation
from simulation.worker import Worker


def forget_that_a_call_was_kept(monkeypatch):
    monkeypatch.setattr(Instance, "_keep", lambda self, kept: self._kept[kept.digest].append(kept))


def give_no_last_chance(monkeypatch):
    monkeypatch.setattr("simulation.agents.Retry", lambda: Retry(attempts=99))


def run_groups_in_their_callers_task(monkeypatch):
    monkeypatch.setitem(
        services._STEPS, "group", lambda ctx, *plans: services._run_group(ctx, plans)
    )


def excuse_no_failed_clean_up(monkeypatch):
    check = Auditor._check_ending

    def check_without_excuse(self, *ending):
        self._half_cleaned.clear()
        check(self, *ending)

    monkeypatch.setattr(Auditor, "_check_ending", check_without_excuse)


def excuse_no_signal_to_a_retry(monkeypatch):
    check = Auditor._never_began

    def check_without_excuse(self, *letter):
        self._started_since_called |= self._started
        return check(self, *letter)

    monkeypatch.setattr(Auditor, "_never_began", check_without_excuse)


# A change to the core can send a seed down another path. So each rare case comes with a way to
# undo its handling, and the words with which the seed must then fail.
RARE_CASES = {
    # Retries a run twice, past a call that the first retry kept.
    80: (forget_that_a_call_was_kept, "is made again, and it is succeeded"),
    # Signals a retried run that is cancelled while it waits for its key.
    23264: (excuse_no_signal_to_a_retry, "did not begin, or begin again"),
    # Loses the first attempt of a flaky call under a budget.
    33123: (give_no_last_chance, "it broke"),
    # Times out in a `finally`, after a task group has failed.
    38003: (run_groups_in_their_callers_task, "the workflow cancelled itself"),
    # Retries a cancelled run whose clean-up was over its budget, and one whose clean-up was denied.
    91695: (excuse_no_failed_clean_up, "failed (cancelled)"),
    99995: (excuse_no_failed_clean_up, "failed (cancelled)"),
}
SEEDS = sorted({*range(500), *RARE_CASES})


def test_every_promise_holds_and_every_fault_is_met():
    seen = sum((Simulation(seed).run().seen for seed in SEEDS), Counter())
    faults = "crash", "lose_commit", "doubt_commit", "rebalance", "compact", "fenced commits"
    faults += ("full batches",)
    others = "copies", "poisonings", "redrive", "retry", "cancel", "answers", "paused runs"
    assert all(seen[what] >= 10 for what in (*faults, *others)), seen


@pytest.mark.parametrize("seed", RARE_CASES)
def test_a_chosen_seed_still_meets_its_case(seed, monkeypatch):
    undo, words = RARE_CASES[seed]
    if undo is run_groups_in_their_callers_task and sys.version_info >= (3, 13):
        pytest.skip("a failed task group no longer leaves its task marked as cancelled")
    undo(monkeypatch)
    with pytest.raises(SeedFailed) as caught:
        Simulation(seed).run()
    assert words in caught.value.why


@pytest.mark.parametrize("loses_reply", [False, True])
def test_a_request_that_a_takeover_fails_is_answered_though_the_worker_then_dies(
    loses_reply, monkeypatch
):
    """Chance almost never kills a worker at that moment, so this does it every time."""
    carry_out, killed = Worker._carry_out, []

    def kill(worker):
        killed.append(worker)
        worker.die("killed just after its takeover")

    def carry_out_and_doom(worker, effects):
        sent = [*effects.records, *effects.eager_replies]
        replies = [r for r in sent if r.topic.endswith("replies") and b'"failure"' in r.value]
        if worker.state == "claiming" and replies:
            worker.after_commit = partial(kill, worker)
            if loses_reply:  # as if it had been left for the next transaction
                for waiting in worker.node._next.records, worker.host.outbox:
                    waiting[:] = [record for record in waiting if record not in replies]
        carry_out(worker, effects)

    monkeypatch.setattr(Worker, "_carry_out", carry_out_and_doom)
    with pytest.raises(SeedFailed) if loses_reply else nullcontext():
        for seed in range(150):
            Simulation(seed).run()
    assert killed


def test_a_seed_always_does_the_same():
    first, second = (Simulation(7).run().clock.transcript() for _ in range(2))
    assert first == second


def break_the_fence(monkeypatch):
    monkeypatch.setattr(Group, "accepts", lambda *_: True)


def break_the_transaction(monkeypatch):
    cut = Worker._cut

    def send_records_ahead_of_their_rows(self):
        self.host.log.append(self.node._next.records)
        self.node._next.records = []
        cut(self)

    monkeypatch.setattr(Worker, "_cut", send_records_ahead_of_their_rows)


def break_the_duplicate_check(monkeypatch):
    repeat = RequestLog.repeat

    def forget(self, key, row, arrival):
        return row.outcome is not None or repeat(self, key, row, arrival)

    monkeypatch.setattr(RequestLog, "repeat", forget)


@pytest.mark.parametrize(
    "sabotage", [break_the_fence, break_the_transaction, break_the_duplicate_check]
)
def test_a_broken_safeguard_is_caught(sabotage, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(SeedFailed) as caught:
        list(map(Simulation.run, map(Simulation, SEEDS)))
    assert "Traceback" not in caught.value.why  # caught by a promise, and not by luck
    assert " commits\n" in str(caught.value)
    assert "To run it again: make simulate FIRST=" in str(caught.value)
