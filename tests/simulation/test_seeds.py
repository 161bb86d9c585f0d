"""Some seeds of the simulator, and proof that it notices a broken safeguard."""

import sys
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest

from callmesh import Retry
from callmesh.core.agents.away import Away
from callmesh.core.agents.leases import Leases
from callmesh.core.node.node import Node
from callmesh.core.node.partition import Partition
from callmesh.core.serving.request_log import RequestLog
from callmesh.core.state.checkpoint import Checkpoint
from callmesh.core.workflow.instance import Instance
from simulation import services
from simulation.auditor import Auditor
from simulation.features import NAMES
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


def call(name, habit, capability="plain"):
    return ["call", capability, f"{name}:{habit}", {}]


def fails_past_a_call(name):
    return ["finally", call(f"{name}.a", "refuses"), call(f"{name}.b", "fine", "guarded")]


def flaky_under_a_budget(name):
    return ["budget", {"tokens": 500}, call(name, "flaky")]


def times_out_after_a_group(name):
    group = ["group", call(f"{name}.a", "refuses"), ["sleep", 4]]
    return ["timeout", 1, ["finally", group, ["sleep", 4]]]


def needs_approval_to_clean_up(name):
    plan = ["finally", ["sleep", 15], call(name, "fine", "guarded")]
    return ["call", "child", {"name": f"{name}.child", "plan": plan}, {}]


# Chance meets each of these once in many thousand seeds, so a plan leads to it. Each has a way to
# undo its handling, and the words with which a seed must then fail.
RARE_CASES = {
    fails_past_a_call: (forget_that_a_call_was_kept, "is made again, and it is succeeded"),
    flaky_under_a_budget: (give_no_last_chance, "it broke"),
    times_out_after_a_group: (run_groups_in_their_callers_task, "the workflow cancelled itself"),
    needs_approval_to_clean_up: (excuse_no_failed_clean_up, "failed (cancelled)"),
}
SEEDS = range(500)


def first_failure(plan_of=None, features=()):
    for seed in SEEDS:
        try:
            Simulation(seed, plan_of, features=features).run()
        except SeedFailed as failure:
            return seed, failure
    pytest.fail("every seed passed")


def test_every_promise_holds_and_every_fault_is_met():
    seen = sum((Simulation(seed).run().seen for seed in SEEDS), Counter())
    faults = "crash", "lose_commit", "doubt_commit", "rebalance", "compact", "fenced commits"
    faults += "full batches", "disks lost", "disks restored from a backup", "foreign_disk"
    faults += "long_absence", "upgrades", "writes of resizes", "die_draining", "pause_broker"
    faults += "recoveries", "abandoned commits that landed", "leases", "handbacks", "recalls"
    others = "copies", "poisonings", "redrive", "retry", "cancel", "answers", "paused runs"
    others += "local calls", "handlers begun before their caller's commit", "carried records"
    others += "deferred messages", *(f'rows with "line":"{n}"' for n in ("woken", "new", "job"))
    assert all(seen[what] >= 10 for what in (*faults, *others)), seen


def test_every_promise_holds_with_every_feature_and_each_of_their_paths_is_met():
    seen = sum((Simulation(seed, features=NAMES).run().seen for seed in SEEDS[:70]), Counter())
    paths = "tenants at their concurrency", 'rows with "share"', "signals in mailboxes"
    paths += (*(f"commits with ranges taken ahead of .{lane}" for lane in ("requests", "in")),)
    paths += (*(f"ticks that {rule}" for rule in ("allow", "skip", "wait")),)
    paths += (*(f"schedule commands to {n}" for n in ("add", "pause", "resume", "run", "remove")),)
    paths += "ticks declared in code", "delayed calls begun", "delayed detached calls begun"
    paths += (*(f"{workflow} runs continued" for workflow in services.WORKFLOWS),)
    paths += (*(f"asks that runs {how}" for how in ("reply", "refuse", "leave")),)
    paths += "queries answered", "queries of runs at rest", "keys with a long delay"
    paths += "ticks skipped", "faults aimed at ranges"
    assert not {what: seen[what] for what in paths if seen[what] < 5}


def test_every_promise_holds_with_values_in_a_blob_store():
    seen = sum((Simulation(seed, has_blobs=True).run().seen for seed in SEEDS[:100]), Counter())
    assert seen["blobs saved or loaded"] > 500


@pytest.mark.parametrize("plan_of", RARE_CASES)
def test_a_rare_case_is_handled(plan_of, monkeypatch):
    undo, words = RARE_CASES[plan_of]
    if undo is run_groups_in_their_callers_task and sys.version_info >= (3, 13):
        pytest.skip("a failed task group no longer leaves its task marked as cancelled")
    with monkeypatch.context() as undone:
        undo(undone)
        seed, failure = first_failure(plan_of)
    assert words in failure.why
    Simulation(seed, plan_of).run()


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
        sent = [*effects.records, *effects.eager]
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
            Simulation(seed, features=()).run()
    assert killed


@pytest.mark.parametrize("features", [(), NAMES])
def test_a_seed_always_does_the_same(features):
    first, second = (Simulation(7, features=features).run().clock.transcript() for _ in range(2))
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


def believe_any_store(monkeypatch):
    monkeypatch.setattr(Checkpoint, "doubt", lambda *_: None)


def guess_without_the_history(monkeypatch):
    monkeypatch.setattr(Partition, "_must_wait", lambda *_: False)


def commit_without_an_offset(monkeypatch):
    monkeypatch.setattr(Node, "_add_fence", lambda *_: None)


def recover_without_fencing(monkeypatch):
    monkeypatch.setattr(Worker, "_fenced", property(lambda _: 0, lambda *_: None), raising=False)


def ignore_leases(monkeypatch):
    monkeypatch.setattr(Leases, "covers", lambda *_: False)


def forget_uncommitted_outcomes(monkeypatch):
    monkeypatch.setattr(Away, "note_applied", lambda *_: None)


@pytest.mark.parametrize(
    "sabotage",
    [
        break_the_fence,
        break_the_transaction,
        break_the_duplicate_check,
        believe_any_store,
        guess_without_the_history,
        commit_without_an_offset,
        recover_without_fencing,
        ignore_leases,
        forget_uncommitted_outcomes,
    ],
)
def test_a_broken_safeguard_is_caught(sabotage, monkeypatch):
    sabotage(monkeypatch)
    _, failure = first_failure()
    assert "Traceback" not in failure.why  # caught by a promise, and not by luck
    assert " commits\n" in str(failure)
    assert "To run it again: make simulate FIRST=" in str(failure)
