"""Workers that are killed, stalled, stopped or added while work is in flight."""

import os
import signal
from contextlib import closing

import httpx
import pytest
from click.testing import CliRunner

from callmesh.cli import main
from callmesh.local.processes import free_port
from on_kafka.proxy import Proxy
from on_kafka.rig import until


def texts(rig):
    return [effect["text"] for effect in rig.effects()]


def doctor(rig):
    return CliRunner().invoke(main, ["doctor"], env=rig.env).output


def test_a_supervisor_killed_between_a_request_and_its_reply(rig):
    supervisor, _ = rig.start("supervisor", "agents")
    rig.submit("T-1", "first", "within 2 wait gate", "last")
    until(lambda: rig.effects("wait gate"))
    supervisor.kill()
    rig.open_gate("gate")
    rig.wait_for("supervisor.replies", 2)

    # By now the call's deadline has passed too, but its reply came in time.
    rig.start("supervisor")
    assert rig.results(1)["T-1"]["output"] == ["FIRST", "WAIT GATE", "LAST"]
    assert texts(rig) == ["first", "wait gate", "last"]


def test_an_agent_killed_in_mid_call(rig):
    _, agent = rig.start("supervisor", "agents")
    rig.submit("T-1", "first", "wait gate", "last")
    until(lambda: rig.effects("wait gate"))
    # Until the agent has committed, a crash may repeat "first" too, though no journal would see it.
    until(lambda: sum(b'"outcome"' in (r.value() or b"") for r in rig.read("agents.history")))
    agent.kill()
    rig.open_gate("gate")

    rig.start("agents")
    assert rig.results(1)["T-1"]["output"] == ["FIRST", "WAIT GATE", "LAST"]
    assert texts(rig) == ["first", "wait gate", "wait gate", "last"]
    assert len({effect["call_id"] for effect in rig.effects("wait gate")}) == 1
    assert not rig.read("dlq")


def test_a_timer_outlives_its_worker(rig):
    supervisor = rig.start("supervisor")
    rig.submit("T-1", "sleep 4")
    rig.wait_for_status("T-1", "waiting")
    supervisor.kill()
    rig.start("supervisor")
    assert rig.results(1)["T-1"]["output"] == ["SLEPT"]


def test_a_stalled_owner_is_fenced_even_when_only_a_timer_fired(rig):
    stalled = rig.start("supervisor")
    rig.submit("T-1", "sleep 5")
    rig.wait_for_status("T-1", "waiting")
    os.kill(stalled.pid, signal.SIGSTOP)
    rig.start("supervisor")
    rig.results(1)

    os.kill(stalled.pid, signal.SIGCONT)
    rig.wait_for_log(stalled, "recovering: ")
    rig.wait_for_log(stalled, "serving partitions", times=2)
    assert rig.results(1)["T-1"]["output"] == ["SLEPT"]


def test_a_worker_whose_commit_never_returns_fences_it_and_goes_on(rig):
    supervisor = rig.spawn("worker", "on_kafka.hanging:supervisor")
    rig.start("agents")
    rig.wait_for_log(supervisor, "serving partitions")
    rig.submit("T-1", "first")
    until((rig.folder / "hung").exists)

    rig.wait_for_log(supervisor, "recovering: a commit did not end within 5 s")
    assert rig.results(1)["T-1"]["output"] == ["FIRST"]
    assert texts(rig) == ["first"]
    assert "afresh" not in supervisor.log_tail(1000)


def test_a_request_that_kills_its_worker_is_dead_lettered_and_its_neighbours_finish(rig):
    rig.start("supervisor", "agents")[1].stop(60)  # so that all eight are there when it returns
    steps = ("die" if number == 3 else f"nap {number}" for number in range(8))
    rig.produce("tickets", *({"id": f"T-{n}", "steps": [step]} for n, step in enumerate(steps)))
    rig.wait_for("agents.requests", 8)
    deaths, worker, is_said = 0, rig.spawn("worker", "on_kafka.hasty:agents"), False
    while len(rig.read("results")) < 8:
        if worker.wait(0.5) is not None:
            deaths, worker = deaths + 1, rig.spawn("worker", "on_kafka.hasty:agents")
            assert deaths <= 4  # the fourth if a neighbour was still running at the third
        is_said = is_said or (deaths >= 3 and "isolating" in doctor(rig))

    assert is_said
    results = rig.results(8)
    assert results.pop("T-3")["error"]["kind"] == "crashed"
    assert {result["status"] for result in results.values()} == {"completed"}
    assert [letter["failure"]["kind"] for letter in rig.json("dlq", "list")] == ["crashed"]
    assert len(rig.effects("die")) == deaths >= 3


def test_a_workflow_that_kills_its_worker_fails_and_one_that_spins_is_parked(rig):
    rig.cli("topics", "provision", "on_kafka.services:supervisor")
    for ticket, step in ("T-1", "sleep 0.1"), ("T-2", "exit"), ("T-3", "sleep 0.1"):
        rig.submit(ticket, step)
    deaths, worker = 0, rig.worker("supervisor")
    while len(rig.read("results")) < 3:
        if worker.wait(0.5) is not None:
            deaths, worker = deaths + 1, rig.worker("supervisor")
            assert deaths <= 5  # as docs/guarantees.md says
    kinds = {name: r["error"] and r["error"]["kind"] for name, r in rig.results(3).items()}
    assert kinds == {"T-1": None, "T-2": "crashed", "T-3": None}

    rig.submit("T-4", "spin")
    rig.submit("T-5", "sleep 0.1")
    rig.wait_for_status("T-4", "parked")
    assert "services.py" in rig.json("runs", "show", "T-4")["detail"]
    assert "T-5" in rig.results(4)
    assert worker.poll() is None


def test_sigterm_lets_running_handlers_finish_and_starts_no_more(rig):
    _, agent = rig.start("supervisor", "agents")
    rig.submit("T-1", "wait gate", "next")
    until(lambda: rig.effects("wait gate"))
    agent.terminate()
    rig.wait_for_log(agent, "stopping")
    rig.submit("T-2", "late")
    rig.wait_for("agents.requests", 2)
    rig.open_gate("gate")
    assert agent.wait(60) == 0
    assert texts(rig) == ["wait gate"]
    assert len(rig.read("supervisor.replies")) == 1

    rig.start("agents")
    rig.results(2)
    assert sorted(texts(rig)) == ["late", "next", "wait gate"]


@pytest.mark.parametrize("first_to_act", ["new", "old"])
def test_a_handler_goes_on_through_a_deploy_and_can_still_be_cancelled(rig, first_to_act):
    _, old = rig.start("supervisor", "agents", flags=["--grace=100"])
    for number in range(4):
        rig.submit(f"T-{number}", f"wait gate-{number}")
    until(lambda: len(rig.effects()) == 4)
    if first_to_act == "old":
        old.terminate()
        rig.wait_for_log(old, "stopping")
    new = rig.start("agents")
    if first_to_act == "new":
        old.terminate()
    rig.wait_for_log(new, "serving partitions [0, 1]")
    rig.submit("T-4", "quick")
    rig.results(1)

    rig.cli("runs", "cancel", "T-0")
    for number in 1, 2, 3:
        rig.open_gate(f"gate-{number}")
    assert old.wait(60) == 0  # short of its grace period, so the first handler was stopped
    statuses = [result["status"] for _, result in sorted(rig.results(5).items())]
    assert statuses == ["cancelled", *["completed"] * 4]
    assert [effect["pid"] for effect in rig.effects()] == [*[old.pid] * 4, new.pid]


def test_a_worker_that_is_cut_off_says_so_and_keeps_its_handlers(rig):
    rig.start("supervisor")
    with closing(Proxy(rig.brokers)) as proxy:
        port = free_port()
        agent = rig.start("agents", flags=[f"--brokers={proxy.address}", f"--metrics-port={port}"])
        rig.submit("T-1", "wait gate")
        until(rig.effects)
        proxy.go_down()
        ready = until(lambda: (r := httpx.get(f"http://127.0.0.1:{port}/readyz")).is_error and r)
        assert ready.text.startswith("recovering\nrecovering: ")
        rig.open_gate("gate")
        proxy.is_down = False
        assert rig.results(1)["T-1"]["output"] == ["WAIT GATE"]
    assert texts(rig) == ["wait gate"]
    assert "afresh" not in agent.log_tail(1000)


def test_a_handler_that_outlasts_the_grace_period_is_handed_over(rig):
    rig.start("supervisor")
    agent = rig.start("agents", flags=["--grace=0.5"])
    rig.submit("T-1", "wait gate")
    until(rig.effects)
    agent.terminate()
    assert agent.wait(60) == 0
    rig.open_gate("gate")
    rig.start("agents")
    assert rig.results(1)["T-1"]["status"] == "completed"


def test_calls_move_to_a_fallback_when_every_worker_of_a_service_is_dead(rig):
    agent = rig.start("agents")  # first, or the call could find that nobody serves it yet
    rig.start("supervisor")
    rig.submit("T-1", "either wait gate")
    until(rig.effects)
    agent.kill()
    assert rig.results(1)["T-1"]["output"] == ["SPARE"]


def test_a_rate_holds_across_workers(rig):
    first, second = rig.start("agents", "agents", env={"TEST_RATE": "20/s"})
    for worker in first, second:
        until(lambda w=worker: w.log_tail(1).count(",") == 1 and "serving" in w.log_tail(1))
    rig.start("supervisor")
    rig.produce("tickets", *({"id": f"T-{n}", "steps": [f"{n}"]} for n in range(100)))
    rig.results(100)

    effects = rig.effects()
    assert {effect["pid"] for effect in effects} == {first.pid, second.pid}
    # No machine is too slow for this: each worker may only start two calls ahead of its share.
    times = sorted(effect["at"] for effect in effects)
    assert times[-1] - times[0] >= (100 - 2 * 3) / 20


def test_workers_that_start_together_agree_on_their_topics(rig):
    workers = [rig.worker(name) for name in ["supervisor", "agents"] * 2]
    until(lambda: rig.partitions("tickets"))
    rig.submit("T-1", "nest hello")
    assert rig.results(1)["T-1"]["output"] == ["HELLO"]
    assert not [worker.name for worker in workers if "ERROR" in worker.log_tail(100)]
