"""What real workers show of themselves: probes, metrics, traces and logs."""

import json
import re
from collections import Counter

import httpx
from prometheus_client.parser import text_string_to_metric_families

from callmesh.local.processes import free_port
from deploy.collector import Collector
from on_kafka.rig import until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def get(worker, path):
    address = re.findall(r"metrics at (\S+)/metrics", worker.log_tail(999))[-1]
    return httpx.get(address + path, trust_env=False)


def total(worker, name, **labels):
    families = text_string_to_metric_families(get(worker, "/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == f"callmesh_{name}"]
    assert samples, name
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_a_worker_with_no_broker_is_alive_and_not_ready(rig):
    port = free_port()
    worker = rig.worker("agents", "-b", f"127.0.0.1:{free_port()}", f"--metrics-port={port}")
    rig.wait_for_log(worker, "waiting: cannot reach Kafka")
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as web:
        assert web.get("/healthz").status_code == 200
        ready = web.get("/readyz")
        assert (ready.status_code, ready.text) == (503, "connecting\n")
        assert 'callmesh_ready{service="agents"} 0.0' in web.get("/metrics").text


def test_metrics_count_what_happened(rig):
    supervisor, agents = rig.start("supervisor", "agents")
    until(lambda: get(supervisor, "/readyz").status_code == 200)
    steps = "hello", "fail x", "hold y", "within 0.2 wait z", "ask why", "spend"
    for number, step in enumerate(steps):
        rig.submit(f"T-{number}", step)
    rig.results(4)
    until(lambda: total(supervisor, "open_runs", state="held") == 1)
    until(lambda: total(supervisor, "open_questions") == 1)
    until(lambda: total(supervisor, "runs_total") == 4)
    assert total(supervisor, "runs_total", outcome="failed", capability="handle") == 2
    assert total(supervisor, "calls_total", outcome="completed", capability="act") == 2
    assert total(supervisor, "run_duration_seconds_count") == 4
    assert total(supervisor, "timeouts_total") == 1
    assert total(supervisor, "dead_letters_total") == len(rig.read("dlq")) == 3
    assert total(supervisor, "oldest_pending_age_seconds", capability="act") > 0
    assert total(supervisor, "commit_duration_seconds_count") > 0
    assert total(supervisor, "restore_duration_seconds_count") == 1
    until(lambda: total(agents, "queue_seconds_count") >= 4)
    until(lambda: total(agents, "tokens_total") == 12)
    assert total(agents, "cost_usd_total") == 0.5
    assert total(supervisor, "tokens_total") == 0  # or a sum over services would count them twice


def test_a_full_workflow_is_named_with_what_it_waits_for(rig):
    supervisor = rig.spawn("worker", "on_kafka.narrow:supervisor")
    rig.wait_for_log(supervisor, "serving partitions")
    assert total(supervisor, "capability_full") == 0
    for number in range(5):
        rig.submit(f"T-{number}", "hello")
    until(lambda: total(supervisor, "capability_full", capability="handle", waits_for="act") == 1)
    assert total(supervisor, "capability_full") == 1
    until(lambda: "handle is full" in get(supervisor, "/readyz").text)
    details = [finding["detail"] for finding in rig.json("doctor", code=1)]
    (full,) = (detail for detail in details if detail.startswith("handle is full"))
    assert "its runs wait for act" in full
    rig.start("agents")
    rig.results(5)
    until(lambda: total(supervisor, "capability_full") == 0)


def test_a_replay_repeats_no_span_and_no_log_line(rig):
    with Collector() as collector:
        rig.env |= collector.env | {"CALLMESH_LOG_FORMAT": "json"}
        first, agents = rig.start("supervisor", "agents")
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
        rig.submit("T-1", "log one", "nest log two", "wait gate", "log three", headers=headers)
        until(lambda: rig.effects("wait gate") and len(collector.spans) == 6)
        first.kill()
        second = rig.start("supervisor")
        rig.open_gate("gate")
        run_id = rig.results(1)["T-1"]["run_id"]
        for worker in second, agents:
            worker.stop()
        spans = collector.spans

    assert Counter(span.name for span in spans) == {
        "invoke_workflow handle": 1,
        "call nested": 1,
        "invoke_workflow nested": 1,
        "call act": 4,
        "invoke_agent act": 4,
    }
    assert {span.trace for span in spans} == {TRACE}
    ids = {span.id for span in spans}
    assert [span.parent for span in spans if span.parent not in ids] == [PARENT]

    def lines(*workers):
        found = [json.loads(line) for w in workers for line in w.log_tail(999).splitlines()]
        return [line for line in found if line["logger"] == "on_kafka.services"]

    assert [line["message"] for line in lines(first, second)] == ["one", "two", "three"]
    assert {(line["root"], line["trace_id"]) for line in lines(first, agents)} == {(run_id, TRACE)}
    assert [line["call_id"] for line in lines(agents)] == [
        effect["call_id"] for effect in rig.effects() if effect["text"].startswith("log")
    ]


def test_doctor_says_what_is_wrong_and_how_to_mend_it(rig):
    targets = "on_kafka.services:supervisor", "on_kafka.services:agents"

    def problems():
        findings = rig.json("doctor", *targets, code=1)
        return [f"{f['detail']} | {f['mend']}" for f in findings if f["status"] == "problem"]

    assert "callmesh topics provision" in problems()[0]
    rig.create("agents.state", 2, cleanup_policy="delete")
    rig.cli("topics", "provision", *targets, code=2)
    rig.start("supervisor")
    rig.submit("T-1", "hello")
    rig.wait_for_status("T-1", "running")
    compaction, unserved, unknown = problems()
    assert compaction.endswith("has cleanup.policy=delete, which loses rows | set compact")
    assert "service agents | start a worker" in unserved
    assert "no service has ever offered act" in unknown
    assert "problem" in rig.cli("doctor", "-b", f"127.0.0.1:{free_port()}", code=1).stdout
