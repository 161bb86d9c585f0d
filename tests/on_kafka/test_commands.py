"""The commands that inspect and operate."""

import json
import socket

import pytest

from on_kafka.rig import TESTS, until


def call(rig, ticket_id, *steps, flags=(), code=0):
    value = json.dumps({"id": ticket_id, "steps": steps})
    return rig.cli("call", "handle", value, "--id", f"run-{ticket_id}", *flags, code=code)


def letters(rig, *flags, count):
    return until(lambda: len(found := rig.json("dlq", "list", *flags)) == count and found)


def test_call_prints_the_output_and_follows_on_standard_error(shared):
    result = call(shared, "a", "hi", flags=["--follow"])
    assert result.stdout == '["HI"]\n'
    assert "act progress: doing hi" in result.stderr
    assert shared.cli("call", "act", "-", stdin='"piped"').stdout == '"PIPED"\n'


def test_exit_codes(shared):
    assert "x is broken" in call(shared, "b", "fail x", code=1).stderr
    assert "not JSON" in shared.cli("call", "act", "hello", code=2).stderr
    assert "no run 'nope'" in shared.cli("runs", "show", "nope", code=2).stderr
    assert "run-c" in call(shared, "c", "receive go", flags=["--wait=0.1"], code=4).stderr
    shared.cli("runs", "result", "run-c", "--wait=0", code=4)
    shared.cli("runs", "signal", "run-c", "go", '"went"')
    assert shared.json("runs", "result", "run-c")["output"] == ["went"]
    assert shared.json("runs", "result", "run-b", code=1)["error"]["kind"] == "terminal"
    assert "already ended" in shared.cli("runs", "cancel", "run-c", code=2).stderr


@pytest.mark.parametrize(
    "command",
    [("call", "act", "1"), ("worker", "on_kafka.services:agents", "--wait-for-broker=0")],
    ids=lambda command: command[0],
)
def test_an_unreachable_broker_gives_one_line_and_exit_code_3(rig, command):
    with socket.socket() as held:  # ours, and not listening
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        child = rig.spawn(*command, "-b", address)
        assert child.wait(60) == 3
    (line,) = child.log_tail().splitlines()
    assert line.startswith(f"callmesh: cannot reach Kafka at {address}")


def test_runs_show_draws_the_tree_and_keeps_text_as_text(shared):
    call(shared, "[red]\x1b[2J", "one", "nest [/bold]two")
    lines = shared.cli("runs", "show", "[red]\x1b[2J").stdout.splitlines()
    assert "key         [red]\\x1b[2J" in lines
    assert [line.partition("  completed")[0] for line in lines[-4:]] == [
        "handle",
        "├── act",
        "└── nested",
        "    └── act",
    ]
    assert lines[-1].endswith('"[/BOLD]TWO"')
    tree = shared.json("runs", "show", "run-[red]\x1b[2J")["tree"]
    assert tree["calls"][1]["calls"][0]["service"] == "agents"
    assert "[red]\\x1b[2J" in shared.cli("runs", "list").stdout


def test_tail_decodes_replies_and_filters_by_run(shared):
    call(shared, "d", "mine", "nest deep")
    call(shared, "e", "theirs")
    replies = shared.json("topics", "tail", "supervisor.replies", "--run", "d")
    assert sorted(record["value"]["output"] for record in replies) == ["DEEP", "DEEP", "MINE"]
    (request, _) = shared.json("topics", "tail", "agents.requests", "--run", "run-d")
    assert request["headers"]["kafka_replyPartition"] in (0, 1)
    everything = shared.cli("topics", "tail", "--run", "d").stdout
    assert f"{shared.namespace}.results[" in everything
    assert "THEIRS" not in everything
    assert (
        "entry/handle/run-d/0" in shared.cli("topics", "tail", "supervisor.state", "--run=d").stdout
    )
    assert "no topic nope" in shared.cli("topics", "tail", "nope", code=2).stderr


def test_agents_list_pause_and_resume(shared):
    def act():
        return next(row for row in shared.json("agents", "list") if row["capability"] == "act")

    assert act().items() >= {"service": "agents", "workers": 1, "status": "serving"}.items()
    assert act()["input_schema"] == {"type": "string"}
    shared.cli("agents", "pause", "act")
    assert act()["status"] == "paused"
    call(shared, "f", "paused step", flags=["--wait=0"], code=4)
    until(lambda: "act is paused" in shared.json("runs", "show", "run-f")["detail"])
    assert not shared.effects("paused step")
    shared.cli("agents", "resume", "act")
    assert shared.json("runs", "result", "run-f")["output"] == ["PAUSED STEP"]
    shared.cli("agents", "pause", "nobody", code=2)


def test_redriving_resumes_held_runs_and_twice_is_harmless(shared):
    for name in "ghi":
        shared.submit(name, f"before {name}", f"hold crm {name}")
    held = letters(shared, "--error", "crm", count=3)
    assert {run["key"] for run in shared.json("runs", "list", "--status", "held")} == set("ghi")
    assert "crm " in shared.cli("dlq", "show", held[0]["id"]).stdout

    shared.open_gate("crm")
    assert "Would redrive 3" in shared.cli("dlq", "redrive", "--error=crm", "--dry-run").stderr
    assert "Add --yes" in shared.cli("dlq", "redrive", "--error=crm", code=2).stderr
    shared.cli("dlq", "discard", held[0]["id"])
    assert "Redrove 2" in shared.cli("dlq", "redrive", "--error=crm", "--yes").stderr
    assert "1 handled before" in shared.cli("dlq", "redrive", held[1]["id"]).stderr

    discarded, *resumed = (letter["call"]["run_id"] for letter in held)
    assert shared.json("runs", "result", discarded, code=1)["error"]["kind"] == "terminal"
    assert [shared.json("runs", "result", run)["status"] for run in resumed] == ["completed"] * 2
    assert not shared.json("dlq", "list", "--error=crm")
    assert [len(shared.effects(f"before {name}")) for name in "ghi"] == [1, 1, 1]


def test_a_failed_run_is_retried_from_its_failure_as_a_later_revision(shared):
    shared.submit("j", "kept", "nest fail billing", "after")
    (letter,) = letters(shared, "--error", "billing", count=1)
    run = shared.json("runs", "result", "j", code=1)["run_id"]
    refusal = shared.cli("dlq", "redrive", letter["id"], code=1).stderr
    assert f"has ended (failed); use `callmesh runs retry {run}`" in refusal

    shared.open_gate("billing")
    shared.cli("runs", "retry", "j")

    def revisions():
        found = [json.loads(r.value()) for r in shared.read("results") if r.key() == b"j"]
        return len(found) == 2 and [(r["revision"], r["output"]) for r in found]

    assert until(revisions) == [(0, None), (1, ["KEPT", "FAIL BILLING", "AFTER"])]
    assert len(shared.effects("kept")) == 1
    assert len({effect["call_id"] for effect in shared.effects("fail billing")}) == 1
    assert "only a failed" in shared.cli("runs", "retry", "j", code=2).stderr


def test_a_failed_call_from_outside_can_be_redriven(shared):
    shared.cli("call", "act", '"fail mail"', "--id=mail-1", code=1)
    (letter,) = letters(shared, "--error", "mail", count=1)
    shared.open_gate("mail")
    shared.cli("dlq", "redrive", letter["id"])
    until(lambda: shared.json("runs", "show", "mail-1")["status"] == "completed")


def test_a_bad_ticket_is_summarised_corrected_and_sent_again(shared, tmp_path):
    for number in range(3):
        shared.produce("tickets", {"id": f"k{number}"}, key=b"key", headers={"mine": b"\xff"})
    first, *_ = letters(shared, "--error", "steps: Field", count=3)
    (group,) = shared.json("dlq", "summary", "--kind", "invalid")
    assert (group["capability"], group["count"]) == ("handle", 3)
    assert shared.cli("dlq", "show", first["id"], "--raw").stdout_bytes == b'{"id": "k0"}'

    fixed = tmp_path / "fixed.json"
    fixed.write_text('{"id": "k0", "steps": ["fixed"]}', encoding="utf-16")
    shared.cli("dlq", "redrive", first["id"], "--file", str(fixed))
    until(lambda: shared.effects("fixed"))
    (resent,) = (r for r in shared.read("tickets") if b"fixed" in r.value())
    assert (resent.key(), resent.headers()) == (b"key", [("mine", b"\xff")])
    shared.cli("dlq", "discard", "--kind=invalid", "--yes")
    states = [row["state"] for row in shared.json("dlq", "list", "--kind=invalid", "--handled")]
    assert states == ["redriven", "discarded", "discarded"]


def test_runs_cancel(shared):
    shared.submit("m", "nest wait for-ever")
    shared.wait_for_status("m", "running")
    shared.cli("runs", "cancel", "m", "--reason", "duplicate")
    result = shared.json("runs", "result", "m", code=1)
    assert (result["status"], result["error"]["message"]) == ("cancelled", "duplicate")


def test_provisioning(rig):
    target = "on_kafka.services:supervisor"
    assert {row["state"] for row in rig.json("topics", "provision", target, "--dry-run")} == {
        "missing"
    }
    refused = rig.worker("supervisor", "--no-create-topics")
    assert refused.wait(60) == 2
    assert "callmesh topics provision" in refused.log_tail()
    assert not rig.json("topics", "list")

    rig.cli("topics", "provision", target, "--partitions=3")
    listed = {row["topic"]: row for row in rig.json("topics", "list")}
    assert len(listed) == 6 + 5 + 2  # shared, the service's own, and those that it declares
    state = listed[rig.topic("supervisor.state")]
    assert (state["partitions"], state["cleanup"]) == (3, "compact")

    rig.create("agents.state", 2, cleanup_policy="delete")
    assert "loses rows" in rig.cli("topics", "provision", "on_kafka.services:agents", code=2).stderr


def test_replay_check_finds_what_new_code_would_park_and_changes_nothing(rig):
    supervisor, _ = rig.start("supervisor", "agents")
    rig.submit("T-1", "one", "receive go")
    until(lambda: "signal" in str(rig.json("runs", "list")))
    supervisor.stop()
    before = len(rig.read("supervisor.state"))

    same = rig.spawn("replay-check", "on_kafka.services:supervisor")
    changed = rig.spawn("replay-check", "on_kafka.services:supervisor", env={"TEST_SUFFIX": "!"})
    assert (same.wait(60), changed.wait(60)) == (0, 1)
    assert "Replayed 1 open run; 0 would be parked." in same.log_tail()
    assert 'has [call act "one"], and the code now gives [call act "one!"]' in changed.log_tail()
    assert len(rig.read("supervisor.state")) == before

    wrong = rig.start("supervisor", env={"TEST_SUFFIX": "!"})
    rig.cli("runs", "signal", "T-1", "go", '"kept while parked"')
    rig.wait_for_status("T-1", "parked")
    wrong.stop()
    rig.start("supervisor")
    assert rig.results(1)["T-1"]["output"] == ["ONE", "kept while parked"]


def test_the_readmes_example_runs_as_written(rig, tmp_path):
    readme = (TESTS.parent / "README.md").read_text()
    example = readme.partition("```python\n")[2].partition("```")[0]
    assert example == (TESTS.parent / "examples" / "hello.py").read_text()
    assert len(example.splitlines()) < 30
    (tmp_path / "hello.py").write_text(example)

    dev = rig.spawn("dev", "hello:tools", "hello:supervisor", cwd=tmp_path)
    rig.wait_for_log(dev, "Ready")
    assert (
        rig.cli("call", "describe", '"hello big world"').stdout == '"HELLO BIG WORLD has 3 words"\n'
    )
    dev.terminate()
    assert dev.wait(60) == 130
    assert {row["workers"] for row in rig.json("agents", "list")} == {0}
