"""The manual's code runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from callmesh import Service
from callmesh.protocol.lifecycles import CALL, RUN
from manual import blocks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_in(*pages):
    return "\n".join(block for page in pages for block in blocks(page, "python"))


@pytest.mark.parametrize(
    ("pages", "count"),
    [(("services.md", "testing.md"), 2), (("schedules.md",), 1), (("long-runs.md",), 1)],
)
async def test_the_manuals_own_tests_pass(pages, count):
    manual = {}
    exec(code_in(*pages), manual)
    tests = [test for name, test in manual.items() if name.startswith("test_")]
    assert len(tests) == count
    for test in tests:
        await test()


@pytest.mark.parametrize(
    "page", ["adapters.md", "fairness.md", "models.md", "own-agents.md", "patterns.md"]
)
def test_the_code_of_a_page_declares_its_service(page, monkeypatch):
    monkeypatch.setenv("CALLMESH_MODEL", "test")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    exec(code_in(page), names := {})
    assert any(value._agents for value in names.values() if isinstance(value, Service))


def test_a_type_checker_knows_what_calls_give_and_take(tmp_path):
    mistakes = """
async def mistakes(ctx: WorkflowContext, order: Order) -> int:
    await ctx.call(charge, "not an order")
    return await ctx.call(charge, order)

@payments.agent(score)
async def wrong_output(ctx: AgentContext, order: Order) -> str:
    return ""
"""
    (tmp_path / "manual.py").write_text(code_in("services.md") + mistakes)
    cache = ROOT / ".mypy_cache" / "manual"
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", f"--cache-dir={cache}"]
    env = {**os.environ, "MYPYPATH": str(ROOT / "shared")}
    report = subprocess.run(
        [*command, "manual.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    ).stdout
    first = code_in("services.md").count("\n") + 1
    lines = [int(line) - first for line in re.findall(r"manual.py:(\d+): error", report)]
    assert lines == [2, 3, 5], report
    assert '"Capability[Order, str]"; expected "Capability[Order, int]"' in report


@pytest.mark.parametrize(("heading", "cycle"), [("A run", RUN), ("An open call", CALL)])
def test_a_life_cycle_is_the_one_that_the_core_follows(heading, cycle):
    page = (ROOT / "docs" / "lifecycles.md").read_text().replace("`", "")
    section = page.split(f"## {heading}\n")[1].split("## ")[0]
    rows = [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")]
    assert [row for row in rows if row[0] not in ("State", "Move")] == [
        *map(list, cycle.states.items()),
        *([move, ", ".join(sources), target] for move, (sources, target) in cycle.moves.items()),
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
