"""Breaks each rule of `commitment.py` in the core, and sees that the simulator notices."""

import pytest

from callmesh.core.agents.keeping import Keeping
from callmesh.core.agents.local import LocalJobs
from callmesh.core.calling.sending import Sending
from callmesh.core.serving.request_log import RequestLog
from simulation import services
from simulation.test_seeds import call, first_failure


def hurry(monkeypatch, capability):
    """Its requests leave before their commit, and its service takes them."""
    send = Sending.send

    def send_early(self, call, server):
        if call.request.capability == capability and call.request.is_first_try:
            self.make_early(call.request)
            server = server.model_copy(update={"read_only": True})
        send(self, call, server)

    monkeypatch.setattr(Sending, "send", send_early)
    for most_runs in 1, 2, 1000:
        agents = services.services(most_runs)[-1]._agents
        monkeypatch.setitem(vars(agents[capability]), "read_only", True)


def take_a_reply_with_any_digest(monkeypatch):
    monkeypatch.setattr("callmesh.core.calling.calls.answers", lambda *_: True)


def give_every_input_one_digest(monkeypatch):
    monkeypatch.setattr("callmesh.core.calling.sending.digest", lambda *_: "0" * 24)


def act_early_in_the_worker(monkeypatch):
    start = LocalJobs.start
    monkeypatch.setattr(LocalJobs, "start", lambda self, call, early: start(self, call, early=True))


def act_early_across_kafka(monkeypatch):
    hurry(monkeypatch, "rated")


def spend_early(monkeypatch):
    hurry(monkeypatch, "lookup")


def ask_early(monkeypatch):
    hurry(monkeypatch, "guarded")


def give_a_result_early(monkeypatch):
    reply = RequestLog.reply
    monkeypatch.setattr(
        RequestLog, "reply", lambda *given, **options: reply(*given, **options | {"eager": True})
    )


def confirm_a_step_early(monkeypatch):
    def on_taken(self, execution, steps):
        take(self, execution, steps)
        self._on_answer(execution, steps[-1].place + 1)

    take = Keeping.on_taken
    monkeypatch.setattr(Keeping, "on_taken", on_taken)


def chains(name):
    links = ["chain", f"{name}.a", "lookup", "lookup"], ["chain", f"{name}.b", "scan", "lookup"]
    return ["in_turn", *links]


def looks_up_under_a_budget(name):
    return ["budget", {"tokens": 50}, call(name, "fine", "lookup")]


def needs_approval(name):
    return call(name, "fine", "guarded")


@pytest.mark.parametrize(
    ("sabotage", "plan_of", "words"),
    [
        (take_a_reply_with_any_digest, chains, "took another's reply"),
        (give_every_input_one_digest, chains, "took another's reply"),
        (act_early_in_the_worker, None, "an effect rests on no commit"),
        (act_early_across_kafka, None, "an effect rests on no commit"),
        (spend_early, looks_up_under_a_budget, "spending rests on no commit"),
        (ask_early, needs_approval, "a question rests on no commit"),
        (confirm_a_step_early, None, "has two steps at"),
        (give_a_result_early, chains, "a result rests on no commit"),
    ],
)
def test_a_broken_rule_is_caught(sabotage, plan_of, words, monkeypatch):
    sabotage(monkeypatch)
    _, failure = first_failure(plan_of)
    assert words in failure.why
