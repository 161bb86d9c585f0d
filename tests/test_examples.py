"""The short examples, as a reader runs them, and the reorganisation on the test kit."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from callmesh.testing import Mesh
from examples.reorganisation import supervisor, systems
from examples.reorganisation.contracts import Move, move_employee
from examples.reorganisation.records import FOLDER_SETTING, switch

ROOT = Path(__file__).parent.parent
SAYS = {
    "flow_control": '"7.00"',
    "refine": r"Bridge reopens, after repairs \(stopped on quality\)",
    "master": '"answer": "Thank you for asking! We have 3 kettles in stock."',
    "plan": '"output": "north sold 120, south sold 95"',
    "saga": r"(?s)cancelled the hotel.*cancelled the flight.*nothing is booked",
    "handoff": "We have refunded order 1042.",
    "group_chat": "someone said 'deal', and lawyer spoke",
    "people": r"(?s)250 \(spent so far: {'usd': 0.02}\).*paid 250",
    "events": r"(?s)thanked the buyer of O-7.*O-7 is packed",
}


def test_every_example_is_listed_and_tested():
    listed = re.findall(r"python -m examples\.(\w+)`", (ROOT / "examples/README.md").read_text())
    files = {file.stem for file in (ROOT / "examples").glob("*.py")}
    assert set(listed) == SAYS.keys() == files - {"hello", "showing"}


@pytest.mark.parametrize("name", SAYS)
def test_a_short_example(name):
    command, env = [sys.executable, "-m", f"examples.{name}"], os.environ | {"CALLMESH_MODEL": ""}
    printed = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    assert re.search(SAYS[name], printed)


@pytest.mark.parametrize(
    ("switches", "statuses", "paid_by"),
    [
        ([], "done done done done", "finance.move_cost"),
        (["hr.fails-once"], "done done done done", "finance.move_cost"),
        (["hr.fails"], "failed skipped done done", "finance.move_cost"),
        (["it.fails"], "undone failed done done", "finance.move_cost"),
        (["finance.down"], "done done done done", "finance.move_cost_in_batch"),
        (["finance.fails", "finance-batch.fails"], "done done done done", "payroll-clerk"),
    ],
)
async def test_each_way_of_recovering(switches, statuses, paid_by, tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_SETTING, str(tmp_path))
    for each in switches:
        switch(*each.split(".")).touch()
    workers = systems.hr, systems.it, systems.facilities, systems.finance, supervisor.service
    async with Mesh(*workers, always_crash=True) as mesh:
        move = Move(id="M-1", employee="E-100", department="research")
        run = await mesh.start(move_employee, move)
        for question in await mesh.questions():
            await mesh.answer(question, {"action": "done"}, by="payroll-clerk")
        reports = (await run.result()).reports
    assert " ".join(report.status for report in reports.values()) == statuses
    assert reports["pay"].by == paid_by
    department = "research" if reports["it"].status == "done" else "sales"
    assert systems.RECORDS["hr"].read()["E-100 department"] == department
    assert systems.RECORDS["it"].read()["E-100 groups"] == f"staff {department} {department}-leads"
    assert systems.RECORDS["facilities"].read()["E-100 desk"] == "2.02"
