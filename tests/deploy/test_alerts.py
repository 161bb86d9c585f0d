"""Each alert fires on its fault, and none on a healthy mesh."""

import subprocess
from pathlib import Path

import pytest
import yaml

RULES = Path(__file__).parents[2] / "deploy" / "prometheus" / "alerts.yml"
LABELS = 'service="s",capability="c"'

HEALTHY = {
    f"callmesh_ready{{{LABELS}}}": "1x30",
    f"callmesh_fresh_starts{{{LABELS}}}": "3x30",  # long ago
    f"callmesh_recoveries_total{{{LABELS}}}": "0x25 2x4",  # one pause of the broker
    f"callmesh_dead_letters_total{{{LABELS}}}": "4x30",
    f'callmesh_runs_total{{{LABELS},outcome="completed"}}': "0+100x30",
    f'callmesh_runs_total{{{LABELS},outcome="failed"}}': "0+1x30",
    f'callmesh_open_runs{{{LABELS},state="held"}}': "0x25 3x4",
    f'callmesh_open_runs{{{LABELS},state="parked"}}': "0x27 3x2",  # in the middle of a deploy
    f"callmesh_breaker_open{{{LABELS}}}": "0x28 1x1",
    f'callmesh_capability_full{{{LABELS},waits_for="d"}}': "_x25 1x4",  # a burst
    f"callmesh_oldest_pending_age_seconds{{{LABELS}}}": "30x30",
    f"callmesh_topic_wait_seconds_sum{{{LABELS}}}": "0+100x30",
    f"callmesh_topic_wait_seconds_count{{{LABELS}}}": "0+100x30",
    f'callmesh_commit_duration_seconds_bucket{{{LABELS},le="1"}}': "0+100x30",
    f'callmesh_commit_duration_seconds_bucket{{{LABELS},le="5"}}': "0+100x30",
    f'callmesh_commit_duration_seconds_bucket{{{LABELS},le="+Inf"}}': "0+100x30",
}
# The alert, a part of the series that goes wrong, and its values by the minute.
FAULTS = [
    ("CallmeshServiceDown", "callmesh_ready", "1x10 stale"),
    ("CallmeshServiceDown", "callmesh_ready", "1x10 0x19"),
    ("CallmeshWorkerKeepsRestarting", "fresh_starts", "0+1x30"),
    ("CallmeshWorkerKeepsRecovering", "recoveries", "0+1x30"),
    ("CallmeshDeadLetters", "dead_letters", "0x25 1x4"),
    ("CallmeshRunsFailing", '"failed"', "0+10x30"),
    ("CallmeshRunsHeld", '"held"', "1x30"),
    ("CallmeshRunsParked", '"parked"', "1x30"),
    ("CallmeshBreakerOpen", "breaker_open", "1x30"),
    ("CallmeshWorkWaitsTooLong", "oldest_pending", "0+60x30"),
    ("CallmeshCapabilityFull", "capability_full", "1x30"),
    ("CallmeshBacklog", "wait_seconds_sum", "0+9000x30"),
    ("CallmeshCommitsSlow", 'le="1"', "0+50x30"),
]


def test_every_rule_has_a_fault_here():
    rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    assert {rule["alert"] for rule in rules} == {alert for alert, *_ in FAULTS}


@pytest.mark.full
@pytest.mark.parametrize(("alert", "part", "values"), [(None, "nothing", ""), *FAULTS])
def test_only_the_right_alert_fires(tmp_path, alert, part, values):
    series = [{"series": s, "values": values if part in s else v} for s, v in HEALTHY.items()]
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [test]}))
    done = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "test.yml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
