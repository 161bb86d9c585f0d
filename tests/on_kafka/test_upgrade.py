"""Runs that a released version began, and that this code finishes.

The release's client and workers leave a run open in each state. The workers are then replaced, as
a deploy would replace them. A test here that fails means that users' open runs would be harmed.
"""

import json
from collections import Counter
from pathlib import Path

import pytest

import callmesh
from on_kafka.releases import RELEASES, unpack
from on_kafka.rig import PATIENCE, TESTS, Rig, until

pytestmark = pytest.mark.timeout(600)

PROGRAM = "on_kafka.upgrade_services"
STARS = "*" * 10

# What a run saw of each value under 04a6705: as an output, as a run's input and as an agent's.
ODD_VALUES = {
    "secret": [STARS] * 3,
    "validator": ["Price(cents=103)", "Price(cents=102)", "Price(cents=102)"],
    "union": ["Home(pet=Cat(name='Rex'))"] * 3,
    "excluded": ["Draft(text='hello', private='')"] * 3,
    "tuple": ["Bag(holds=[1, 2])"] * 3,
}
# In the order that they start. `status` is the run's at the upgrade, and `output` its last.
RUNS = {
    "ended": {"steps": ["remember a"], "key": "shared", "ends": True, "status": "completed",
              "output": [{"a": 0}]},
    "first-on-key": {"steps": ["remember b", "wait on key"], "key": "shared", "status": "running",
                     "output": [{"a": 0, "b": 1}, "WAIT ON KEY"]},
    "queued": {"steps": ["receive go", "remember c"], "key": "shared", "signal": ["go", "early"],
               "status": "waiting", "output": ["early", {"a": 0, "b": 1, "c": 2}]},
    "calling": {"steps": ["before call", "wait in call", "after call"], "status": "running",
                "output": ["BEFORE CALL", "WAIT IN CALL", "AFTER CALL"]},
    "calling-a-run": {"steps": ["child wait in child"], "status": "running",
                      "output": ["WAIT IN CHILD"]},
    "receiving": {"steps": ["before signal", "receive go"], "status": "waiting",
                  "output": ["BEFORE SIGNAL", "late"]},
    "signalled": {"steps": ["wait for signal", "receive go"], "signal": ["go", "early"],
                  "status": "running", "output": ["WAIT FOR SIGNAL", "early"]},
    "approving": {"steps": ["approve pay"], "status": "waiting", "output": ["PAY"]},
    "approving-a-run": {"steps": ["approve-run refund"], "status": "waiting", "output": ["REFUND"]},
    "asking": {"steps": ["ask How many?"], "status": "waiting", "output": [7]},
    "held": {"steps": ["hold it"], "status": "held", "output": ["HOLD IT"]},
    "thinking": {"steps": ["think hello", "think again"], "status": "running",
                 "output": ["hello | QUICK TOOL | WAIT TOOL | signed-0 | signed-1",
                            "hello | again"]},
    **{name: {"steps": [f"send {name}"], "status": "running", "output": [seen]}
       for name, seen in ODD_VALUES.items()},
}  # fmt: skip
# It starts last, and its sleep only has to outlast the stopping of the release's workers.
SLEEPING = {"sleeping": {"steps": ["sleep 20"], "status": "waiting", "output": ["SLEPT"]}}
EVERY_RUN = RUNS | SLEEPING

INPUTS = "keyed", "unkeyed"
INPUT_PARTITIONS = 3
# The release hashed the parsed model, without its defaults. Only the first shape is that very JSON.
SHAPES = {}, {"currency": "EUR", "tags": []}, {"memo": "undeclared"}, {"currency": "USD", "to": [1]}
PAYMENTS = [
    {"id": f"{state}-{number}", "account": f"A-{state}-{number}", **SHAPES[number % len(SHAPES)]}
    for state in ("ended", "open")
    for number in range(8)
]
# One call that is out for each step that waits, two for each odd value, and each open payment's.
CALLS_OUT = 5 + 2 * len(ODD_VALUES) + len(INPUTS) * len(PAYMENTS) // 2


def start_workers(rig, env=None):
    workers = [
        rig.spawn("worker", f"{PROGRAM}:{name}", "--grace=0.5", env=env)
        for name in ("flows", "tools")
    ]
    for worker in workers:
        rig.wait_for_log(worker, "serving partitions")
    return workers


def start_runs(rig, runs, env):
    client = rig.spawn("client", json.dumps(runs), module=PROGRAM, env=env)
    assert client.wait(PATIENCE) == 0, client.log_tail()


def pay(rig, topic, payments, shift=0):
    for number, payment in enumerate(payments):
        rig.produce(topic, payment, partition=(number + shift) % INPUT_PARTITIONS)


def listed(rig, capability):
    return {run["run_id"]: run for run in rig.json("runs", "list", "--capability", capability)}


def statuses(rig):
    return {run_id: run["status"] for run_id, run in listed(rig, "follow").items()}


def leave_runs_open(rig, env):
    for topic in INPUTS:
        rig.create(topic, INPUT_PARTITIONS)
        pay(rig, topic, PAYMENTS)
    workers = start_workers(rig, env)
    start_runs(rig, RUNS, env)
    until(lambda: sum(e["text"].startswith("wait") for e in rig.effects()) == CALLS_OUT, "calls")
    until(lambda: len(rig.json("inbox", "list")) == 3, "two approvals and a question")
    until(lambda: statuses(rig) == {name: run["status"] for name, run in RUNS.items()}, "statuses")
    for topic in INPUTS:
        rig.wait_for(f"{topic}-results", len(PAYMENTS) // 2)
    start_runs(rig, SLEEPING, env)
    until(lambda: "timer" in listed(rig, "follow").get("sleeping", {}).get("detail", ""), "sleep")
    for worker in workers:
        worker.terminate()
    assert [worker.wait(PATIENCE) for worker in workers] == [0, 0]
    assert statuses(rig) == {name: run["status"] for name, run in EVERY_RUN.items()}


@pytest.fixture(scope="module", params=RELEASES)
def upgraded(request, brokers, tmp_path_factory):
    """This code's workers, which have the release's runs, and all that those were waiting for."""
    library = unpack(request.param, tmp_path_factory.mktemp("release"))
    with Rig(brokers, tmp_path_factory.mktemp("upgrade")) as rig:
        rig.env["CALLMESH_PARTITIONS"] = "4"
        leave_runs_open(rig, {"PYTHONPATH": f"{library}:{TESTS}"})
        rig.library, rig.effects_of_release = library, rig.effects()

        # Until the upgrade step this code stays in format 1, and so the release can follow it.
        assert "stays in format 1" in rig.cli("topics", "provision", f"{PROGRAM}:flows").stderr
        for env in None, {"PYTHONPATH": f"{library}:{TESTS}"}:
            worker = rig.spawn("worker", f"{PROGRAM}:flows", env=env)
            rig.wait_for_log(worker, "serving partitions")
            worker.stop()
            assert env or "callmesh topics provision --upgrade" in worker.log_tail(100)
        rig.cli("topics", "provision", "--upgrade", f"{PROGRAM}:flows", f"{PROGRAM}:tools")
        rig.effects_before = rig.effects()

        rig.open_gate("upgraded")
        rig.workers = start_workers(rig)
        rig.cli("runs", "signal", "receiving", "go", '"late"')
        for question in rig.json("inbox", "list"):
            answer = {"finance": "true", "desk": "7"}[question["queue"]]
            rig.cli("inbox", "answer", question["id"], answer)
        (letter,) = rig.json("dlq", "list")
        rig.cli("dlq", "redrive", letter["id"])
        yield rig


@pytest.fixture(scope="module")
def endings(upgraded):
    """Each run, once it has ended or can go no further."""

    def settled():
        runs = listed(upgraded, "follow")
        stuck = any(run["status"] == "parked" for run in upgraded.json("runs", "list"))
        return (stuck or all(run["ended_at"] for run in runs.values())) and runs

    runs = until(settled, "the runs to end")
    parked = upgraded.json("runs", "list", "--status", "parked")
    assert [(run["capability"], run["key"], run["detail"]) for run in parked] == []
    return runs


def test_the_release_ran_first_and_this_code_second(upgraded, endings):
    before = upgraded.effects_of_release
    after = upgraded.effects()[len(upgraded.effects_before) :]
    assert {"flows started", "client started", "before call"} <= {e["text"] for e in before}
    assert {"flows started", "after call"} <= {e["text"] for e in after}
    assert {Path(e["code"]) for e in before} == {upgraded.library / "callmesh" / "__init__.py"}
    assert {e["code"] for e in after} == {callmesh.__file__}


def test_each_open_run_ends_once_with_the_right_output(upgraded, endings):
    results = [json.loads(record.value()) for record in upgraded.read("results")]
    assert sorted(result["run_id"] for result in results) == sorted(EVERY_RUN)
    assert {result["run_id"]: result["error"] or result["output"] for result in results} == {
        name: run["output"] for name, run in EVERY_RUN.items()
    }
    assert upgraded.json("dlq", "list") == []


def test_no_call_that_had_ended_is_made_again(upgraded, endings):
    counts = Counter(effect["text"] for effect in upgraded.effects())
    assert [counts[f"model {size}"] for size in (1, 2, 3)] == [1, 2, 1]  # and "again" makes two
    may_repeat = ("wait", "hold", "model", "flows started", "client started")
    assert [t for t, count in counts.items() if count > 1 and not t.startswith(may_repeat)] == []


def test_a_call_that_was_out_keeps_its_idempotency_key(upgraded, endings):
    first, second = upgraded.effects("wait in call")
    assert first["call_id"] == second["call_id"]


@pytest.mark.parametrize("topic", INPUTS)
def test_a_record_that_the_release_accepted_starts_nothing_when_repeated(upgraded, topic):
    accepted = set(listed(upgraded, topic))
    assert len(accepted) == len(PAYMENTS)
    for shift in 0, 1:  # on the partition that it first came by, and on another
        pay(upgraded, topic, PAYMENTS, shift)

    # New records follow the repeats through every partition. Two rounds allow for a forwarding.
    payments = [*PAYMENTS]
    for round_number in range(2):
        fresh = [{"id": f"new-{round_number}-{n}", "account": f"B-{n}"} for n in range(24)]
        pay(upgraded, topic, fresh)
        payments += fresh
        records = upgraded.wait_for(f"{topic}-results", len(payments))

    results = [json.loads(record.value()) for record in records]
    assert Counter(result["output"] for result in results) == {p["id"]: 1 for p in payments}
    assert {r["run_id"] for r in results if not r["output"].startswith("new")} == accepted
    assert len(listed(upgraded, topic)) == len(payments)


def test_ended_runs_have_moved_to_the_history_and_the_release_then_stops(upgraded, endings):
    until(lambda: b"run/follow/ended" in [r.key() for r in upgraded.read("flows.history")])
    upgraded.workers[0].stop()
    env = {"PYTHONPATH": f"{upgraded.library}:{TESTS}"}
    worker = upgraded.spawn("worker", f"{PROGRAM}:flows", env=env)
    assert worker.wait(PATIENCE) == 2
    assert "has format version 2, and this callmesh reads up to 1: upgrade it" in worker.log_tail(1)
