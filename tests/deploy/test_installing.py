"""callmesh outside its checkout: from a wheel, from git, and by the Dockerfile's steps."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from callmesh.local.processes import Child, free_port
from deploy.dockerfile import ROOT, Image, clean_environment
from on_kafka.rig import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

UV = Path(sys.executable).with_name("uv")


def run(*command, code=0, **options):
    options.setdefault("env", clean_environment())
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def git_url():
    """The manual's, for this checkout."""
    manual = (ROOT / "docs" / "deployment.md").read_text()
    (start,) = re.findall(r"@ (git\+file:\S*)/path/to/callmesh", manual)
    return start + ROOT.as_uri().removeprefix("file://")


def install(folder, requirement):
    run(UV, "venv", "--python", sys.executable, folder / "venv")
    lock = ROOT / "requirements.lock"
    run(UV, "pip", "install", "--python", folder / "venv", "-c", lock, requirement, cwd=folder)
    return folder / "venv" / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--out-dir", folder, ROOT)  # by way of the source archive
    return next(folder.glob("*.whl"))


def triages_a_ticket(callmesh, *flags, **options):
    tickets = "id,body\nT-1,I forgot my passcode\n"
    done = run(callmesh, "triage", "run", "-", "-o", "jsonl", *flags, input=tickets, **options)
    output = json.loads(done.stdout)["output"]
    assert (output["category"], output["decision"]) == ("passcode_forgotten", "answered")
    assert not list(options["cwd"].iterdir())


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_triage_and_the_console_from_an_empty_folder(source, wheel, rig, tmp_path):
    url = wheel.as_uri() if source == "wheel" else git_url()
    callmesh = install(tmp_path, f"callmesh[triage] @ {url}") / "callmesh"
    (empty := tmp_path / "empty").mkdir()
    triages_a_ticket(callmesh, cwd=empty)

    port, env = free_port(), clean_environment() | rig.env
    with (
        Child([callmesh, "gateway", f"--port={port}"], name="gateway", env=env, cwd=empty),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as web,
    ):
        until(lambda: is_up(web))
        assert "<title>callmesh" in web.get("/").text
        assert web.get("/static/views/run.js").status_code == 200


def test_the_pip_that_comes_with_python_takes_the_manual_s_git_url(tmp_path):
    """Python 3.11's is stricter about a URL than uv, or than later ones."""
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip = tmp_path / "venv" / "bin" / "pip"
    run(pip, "install", "--no-deps", f"callmesh[triage] @ {git_url()}", cwd=tmp_path)
    assert pip.with_name("callmesh").exists()


def is_up(web):
    try:
        return web.get("/healthz").is_success
    except httpx.TransportError:
        return False


def test_the_bare_library_is_small_and_names_the_extra_that_is_missing(wheel, tmp_path):
    programs = install(tmp_path, wheel)
    packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    assert (packages / "callmesh" / "py.typed").exists()
    assert not {"numpy", "onnxruntime", "fastapi", "uvicorn"} & {p.name for p in packages.iterdir()}
    run(programs / "python", "-c", "import callmesh.testing, callmesh.kafka.worker", cwd=tmp_path)
    env = clean_environment() | {"CALLMESH_CACHE_DIR": str(tmp_path / "cache")}
    for extra, command in {
        "triage": ["callmesh", "triage", "demo"],
        "gateway": ["callmesh", "gateway"],
        "broker": ["callmesh", "broker", f"--port={free_port()}"],
    }.items():
        done = run(programs / command[0], *command[1:], code=2, cwd=tmp_path, env=env)
        assert f"callmesh[{extra}]" in done.stderr
        assert "Traceback" not in done.stderr
    for extra in "models", "mcp", "a2a":
        code = f"import callmesh.adapters.{extra}"
        done = run(programs / "python", "-c", code, code=1, cwd=tmp_path)
        assert f"callmesh[{extra}]" in done.stderr.splitlines()[-1]


def test_the_dockerfiles_steps_give_triage_and_a_base_for_a_new_service(rig, tmp_path):
    image = Image(tmp_path / "root")
    image.build(ROOT)
    image.env |= {"CALLMESH_METRICS_HOST": "127.0.0.1", "CALLMESH_METRICS_PORT": "0"}
    offline = image.env | {"HF_HUB_OFFLINE": "1"}
    assert run("callmesh", "triage", "prepare", env=offline).stderr == ""  # nothing left to do
    triages_a_ticket("callmesh", "-b", rig.brokers, env=offline, cwd=image.workdir)

    run("callmesh", "new", "notes", env=image.env, cwd=tmp_path)
    image.build(tmp_path / "notes")
    with Child(image.command, name="notes", env=image.env | rig.env, cwd=image.workdir):
        until(lambda: rig.partitions("registry") and rig.json("agents", "list"))
        assert json.loads(rig.cli("call", "notes.summarise", '"a b"').stdout)["words"] == 2
