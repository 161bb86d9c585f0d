"""The last commit's README works outside the checkout. `make test-install` runs this.

It installs as a user does: with pip, the README's extras, and no lock file.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from deploy.dockerfile import ROOT, clean_environment
from deploy.readme import Reader, extras_in

pytestmark = pytest.mark.timeout(1800)

UV = Path(sys.executable).with_name("uv")
DEMO = "callmesh triage demo"
TASKS = {
    "password": ("reset my password", "Choose Forgot password, and follow the link that we mail."),
    "invoice": ("download an invoice", "Open Billing, and choose Download beside the invoice."),
    "address": ("change my address", "Open Profile, edit the address, and choose Save."),
}
OPENINGS = "How do I", "I need to", "Help me", "Where can I", "I cannot", "I would like to"


def run(*command):
    subprocess.run(command, env=clean_environment(), check=True)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", ROOT, folder)
    return folder


def wheel_url(clone, folder):
    run(UV, "build", "--quiet", "--out-dir", folder / "dist", clone)  # by way of the source archive
    return next(folder.glob("dist/*.whl")).as_uri()


def git_url(clone, _):
    return f"git+file://localhost{clone}"


def write_the_readers_own_files(folder):
    """Those that the README's commands name."""
    (folder / "help-centre").mkdir(parents=True)
    labelled = ["text,category"]
    for category, (task, answer) in TASKS.items():
        (folder / "help-centre" / f"{category}.md").write_text(f"# How to {task}\n\n{answer}\n")
        labelled += [f"{opening} {task},{category}" for opening in OPENINGS]
    (folder / "labelled.csv").write_text("\n".join(labelled))
    (folder / "tickets.csv").write_text("id,body\nT-1,I forgot my password\n")


@pytest.mark.parametrize("url_of", [wheel_url, git_url], ids=["wheel", "git"])
def test_the_readme_and_the_demo_run_as_written(url_of, clone, tmp_path):
    text, programs = (clone / "README.md").read_text(), tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    requirement = f"callmesh{extras_in(text)} @ {url_of(clone, tmp_path)}"
    run(programs / "pip", "install", "--quiet", requirement)
    run(programs / "pip", "check")

    env = clean_environment()
    env["PATH"] = f"{programs}{os.pathsep}{env['PATH']}"
    write_the_readers_own_files(tmp_path / "work")
    reader = Reader(tmp_path / "work", env)
    reader.follow(text)
    assert reader.ran, "no example was found"
    if DEMO not in reader.ran:
        reader.run(DEMO)
