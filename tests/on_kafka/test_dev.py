"""`callmesh dev` while its user edits, breaks and mends a project, and kills it."""

import json
import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from callmesh.local.processes import free_port
from on_kafka.rig import until

FLOW = """
from callmesh import Capability, Service

shout, hold = Capability("shout", str, str), Capability("hold", str, str)
service = Service("flow")

@service.workflow(hold)
async def wait_for_go(ctx, text):
    loud = await ctx.call(shout, text)
    await ctx.receive("go", str)
    return loud
"""
TOOLS = """
import threading
from pathlib import Path
from callmesh import Capability, Service

service = Service("tools")
ENDING = Path("ending.txt").read_text()

@service.lifespan
def opened():
    assert ENDING != "unopenable"
    yield

@service.agent(Capability("shout", str, str))
def shout(ctx, text):
    if text == "stall" and ENDING == "!":
        Path("stalled").touch()
        threading.Event().wait()
    import style
    return style.apply(text) + ENDING
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    files = {"flow.py": FLOW, "tools.py": TOOLS, "style.py": "apply = str.upper", "ending.txt": "!"}
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def save(file, text):
    """By a rename, as many editors do."""
    draft = file.with_suffix(".tmp")
    draft.write_text(text)
    draft.replace(file)


def shout(rig):
    return json.loads(rig.cli("call", "shout", '"Hi"').stdout)


def start_held_runs(rig, *ids):
    for run in ids:
        rig.cli("call", "hold", '"Hi"', f"--id={run}", "--wait=0", code=4)
    until(lambda: len(rig.json("runs", "list", "--status=waiting")) == len(ids))


def test_a_service_is_reloaded_when_its_own_files_change_and_load(rig, project):
    save(project / "flow.py", f"import not_written_yet\n{FLOW}")
    dev = rig.spawn("dev", "tools:service", "flow:service", "--console-port=0", cwd=project)
    rig.wait_for_log(dev, "flow.py:1: ModuleNotFoundError")
    (project / "not_written_yet.py").touch()
    rig.wait_for_log(dev, "Ready.")
    assert shout(rig) == "HI!"

    # A module that only a handler imports, and an edit that cached bytecode would hide.
    before = (project / "style.py").stat()
    (project / "style.tmp").write_text("apply = str.lower")
    os.utime(project / "style.tmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    (project / "style.tmp").replace(project / "style.py")
    rig.wait_for_log(dev, "tools: reloaded")
    assert shout(rig) == "hi!"

    save(project / "tools.py", f"def broken(:\n{TOOLS}")
    rig.wait_for_log(dev, "tools does not load: tools.py:1: SyntaxError")
    assert shout(rig) == "hi!"

    # A handler that never ends does not hold up the fix, and its call runs again.
    rig.cli("call", "shout", '"stall"', "--id=stalled", "--wait=0", code=4)
    until((project / "stalled").exists)
    save(project / "ending.txt", "unopenable")
    save(project / "tools.py", TOOLS)
    rig.wait_for_log(dev, "tools ended with exit code 1")
    save(project / "ending.txt", "?")
    assert rig.json("runs", "result", "stalled")["output"] == "stall?"
    assert dev.log_tail(1000).count("flow INFO serving partitions") == 1


def test_it_names_the_runs_that_an_edit_parks_and_an_undo_frees(rig, project):
    dev = rig.spawn("dev", "tools:service", "flow:service", "--console-port=0", cwd=project)
    rig.wait_for_log(dev, "Ready.")
    start_held_runs(rig, "first", "second")

    save(project / "flow.py", FLOW.replace("shout, text", "shout, text * 2"))
    rig.wait_for_log(dev, "flow: the new code parks 2 of 2 open runs")
    rig.wait_for_log(dev, "hold second: replay differs at entry 0 (start): the journal has [call")
    rig.cli("runs", "signal", "first", "go", '""')
    rig.wait_for_status("first", "parked")

    save(project / "flow.py", FLOW)
    rig.wait_for_log(dev, "flow: no longer parked: 2 runs")
    assert rig.json("runs", "result", "first")["output"] == "HI!"


def test_a_wrong_command_ends_it_and_so_does_broken_code_without_reload(rig, project):
    save(project / "tools.py", "1 / 0")
    for arguments, said in (
        (["flow:absent"], "absent is not a Service"),
        (["tools:service", "--no-reload"], "tools.py:1: ZeroDivisionError"),
        (["flow:service", "--clean"], "only a broker that `callmesh dev` starts"),
    ):
        dev = rig.spawn("dev", *arguments, cwd=project)
        assert dev.wait(60) == 2
        assert said in dev.log_tail()


def test_clean_deletes_nothing_in_a_folder_that_is_not_a_brokers(rig, project, monkeypatch):
    (project / "kafka").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", [*sys.path])
    flags = "--clean", "--data-dir=.", f"--port={free_port()}"
    refused = rig.cli("dev", "flow:service", *flags, env={"CALLMESH_BROKERS": None}, code=2)
    assert "holds no broker's data" in refused.stderr
    assert (project / "kafka").exists()


@pytest.mark.full
def test_data_outlives_every_kind_of_kill_until_a_clean_start(rig, project):
    port = free_port()
    rig.env["CALLMESH_BROKERS"] = f"127.0.0.1:{port}"

    def spawn(*arguments):
        flags = f"--port={port}", "--console-port=0"
        env = {"CALLMESH_BROKERS": "", "CALLMESH_STATE_DIR": ""}
        return rig.spawn("dev", *flags, *arguments, cwd=project, env=env)

    def start(*flags):
        dev = spawn("tools:service", "flow:service", *flags)
        rig.wait_for_log(dev, "Ready.")
        return dev

    def kill_below(dev, word):
        for process in psutil.Process(dev.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if word in process.cmdline() and not process.children():  # not its guardian
                    process.kill()

    dev = start()
    start_held_runs(rig, "kept")
    second = spawn("flow:service", "--clean")
    assert second.wait(60) == 2
    assert "another `callmesh dev`" in second.log_tail()
    for flags, words in ((), "Using the broker"), ((f"--port={free_port()}",), "nothing is kept"):
        second = spawn("tools:service", *flags)
        rig.wait_for_log(second, "Ready.")
        assert words in second.log_tail()
        second.stop(60)

    kill_below(dev, "callmesh.cli.dev.child")
    rig.wait_for_log(dev, "starting it again", times=2)
    assert shout(rig) == "HI!"
    os.kill(dev.pid, signal.SIGKILL)
    dev = start()
    kill_below(dev, "kafka.Kafka")
    assert dev.wait(60) == 3

    dev = start()
    rig.cli("runs", "signal", "kept", "go", '""')
    assert rig.json("runs", "result", "kept")["output"] == "HI!"
    dev.stop(60)
    (project / ".callmesh" / "mine.txt").touch()
    dev = start("--clean")
    assert rig.json("runs", "list") == []
    assert (project / ".callmesh" / "mine.txt").exists()
    dev.stop(60)
