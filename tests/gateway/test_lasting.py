"""Schedules, calls that are put off, and runs that last, through the API."""

import json

import pytest

from gateway.rig import READER, Gateway
from on_kafka.rig import Rig, until

AS_READER = {"Authorization": f"Bearer {READER}"}
LOGIN = {"user": "ada", "password": "hunter2-hunter2"}


@pytest.fixture(scope="module")
def mesh(brokers, tmp_path_factory):
    with Rig(brokers, tmp_path_factory.mktemp("lasting")) as rig:
        workers = [rig.spawn("worker", f"on_kafka.lasting:{name}") for name in ("clock", "other")]
        for worker in workers:
            rig.wait_for_log(worker, "serving partitions")
        yield rig


@pytest.fixture(scope="module")
def api(mesh):
    return Gateway(mesh)


def start(api, capability, run_id, value, **terms):
    url, key = f"/capabilities/{capability}/runs", {"Idempotency-Key": run_id}
    api.post(url, {"input": value, **terms}, status=202, headers=key)
    until(lambda: api.get(f"/runs/{run_id}")["status"] != "pending")


def add(api, name, capability="note", value="x", status=200, **fields):
    body = {"name": name, "capability": capability, "input": value, "every": 3600} | fields
    return api.post("/schedules", body, status=status)


def signal(api, run_id, name, value=None, status=200, **params):
    url, body = f"/runs/{run_id}/signals", {"name": name, "value": value}
    return api.post(url, body, status=status, params={"wait": 60} | params)


def test_a_schedule_is_changed_and_each_change_is_recorded(api):
    assert add(api, "nightly", "sign_in", LOGIN) == {
        "state": "done",
        "replaced": False,
        "run_id": None,
    }
    api.post("/schedules/nightly/pause", status=200)
    (row,) = api.get("/schedules", name="nightly")
    assert (row["status"], row["input"]) == ("paused", {"user": "ada", "password": "[secret]"})

    once = {"Idempotency-Key": "once"}
    first, second = (api.post("/schedules/nightly/run", status=200, headers=once) for _ in "12")
    assert first == second
    assert api.result(first["run_id"])["output"] == "ada"
    assert [run["schedule"] for run in api.get("/runs", search="nightly@")["runs"]] == ["nightly"]

    for _ in "12":
        api.post("/schedules/nightly/remove", status=200, headers=once)
    assert api.get("/schedules", name="nightly") == []
    api.post("/schedules/nightly/remove", status=404)
    assert [(each["action"], each["state"]) for each in api.get("/audit", subject="nightly")] == [
        (f"{verb}_schedule", "done") for verb in ("remove", "run", "pause", "add")
    ]


def test_a_schedule_replaces_one_in_another_service(api):
    add(api, "moving")
    assert add(api, "moving", "far")["replaced"]
    until(lambda: [row["service"] for row in api.get("/schedules", name="moving")] == ["other"])


def test_what_cannot_be_done_to_a_schedule_is_refused(api):
    add(api, "a", "nobody", status=404)
    assert "not valid" in add(api, "a", value=7, status=422)["detail"]
    assert "five fields" in add(api, "a", every=None, cron="daily", status=422)["detail"]
    until(lambda: len(api.get("/schedules", name="yearly")) == 2)
    assert "declared" in add(api, "yearly", status=409)["detail"]
    assert "?service=" in api.post("/schedules/yearly/pause", status=409)["detail"]
    api.post("/schedules/yearly/remove?service=other", status=409)
    api.post("/schedules/yearly/pause?service=other", status=403, headers=AS_READER)
    assert api.http.get("/schedules", headers=AS_READER).is_success


def test_a_call_that_is_put_off_is_no_backlog(api):
    start(api, "note", "job", "x", delay=3600, priority="high")
    start(api, "tally", "run", {"name": "x"}, at="2050-01-01T00:00:00Z")
    assert api.get("/runs/job")["priority"] == "high"
    assert api.get("/runs", search="run")["runs"][0]["not_before"] == pytest.approx(
        2524608000, abs=1
    )
    until(lambda: api.get("/backlog")["at"] > api.get("/runs/run")["started_at"] + 0.5)
    backlog = api.get("/backlog")
    assert (backlog["capabilities"], backlog["oldest_wait"]) == ({}, 0)
    assert "to begin at 2050" in api.http.get("/runs/run/state").json()["detail"]
    for terms in (
        {"delay": -1},
        {"at": "2050-01-01T00:00"},
        {"delay": 1, "at": 0},
        {"priority": "x"},
    ):
        api.post("/capabilities/note/runs", {"input": "x", **terms}, status=422)


def test_a_run_shows_its_state_and_answers_signals_as_it_continues(api):
    start(api, "keyed_tally", "sums", {"name": "till"})
    assert [signal(api, "sums", "add", n)["value"] for n in (1, 2, 3)] == [1, 3, 6]
    assert api.get("/runs/sums/state")["value"] == {"seen": [1, 2, 3], "name": "till"}
    assert api.http.get("/runs/sums/state?name=nope").status_code == 422
    run = until(
        lambda: (run := api.get("/runs/sums"))["status"] == "waiting" and run["continued"] and run
    )
    assert (run["continued"], run["input"]["seen"]) == (1, [1, 2])
    assert "signal" in run["detail"]

    assert signal(api, "sums", "add", -1)["error"] == "it is negative"
    assert not signal(api, "sums", "other", status=202, wait=0.1)["answered"]
    assert signal(api, "sums", "add", 0)["value"] == "done"
    assert api.result("sums")["output"] == [1, 2, 3]
    assert api.http.get("/runs/sums/state").status_code == 409
    assert "skipped" not in api.process.log_tail(1000)


def test_an_answers_secrets_are_for_operators_who_ask(api):
    start(api, "keeper", "kept", LOGIN)
    hidden = {"value": "[secret]", "hidden": True}
    assert api.http.get("/runs/kept/state", headers=AS_READER).json() == hidden
    assert api.get("/runs/kept/state", name="careless")["value"] == "it is [secret]"
    assert api.http.get("/runs/kept/state?reveal=true", headers=AS_READER).status_code == 403
    assert api.get("/runs/kept/state", name="login", reveal=True)["value"] == LOGIN
    assert signal(api, "kept", "tell").items() >= hidden.items()
    assert signal(api, "kept", "tell", reveal=True)["value"] == LOGIN


@pytest.mark.full
def test_the_stream_of_a_run_that_lasts_can_begin_near_its_end(api):
    start(api, "spin", "spinning", 80)
    signal(api, "spinning", "stop")
    api.result("spinning")
    lines = api.http.get("/runs/spinning/events?recent=true").text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith('data: {"')]
    assert 2000 <= len(events) < len(list(api.events("spinning")))
    assert [e["data"]["times"] for e in events if e["kind"] == "continued"][-1] == 80
