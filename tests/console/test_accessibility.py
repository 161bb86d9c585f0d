"""axe, on every page with something on it, in both themes and at both widths."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from console.mesh import PHONE, button, go, outcome, unique

pytestmark = pytest.mark.full

AXE = Path(__file__).parents[2] / ".tools/console/node_modules/axe-core/axe.min.js"
SCREENS = {"desktop": {"color_scheme": "light"}, "phone": PHONE | {"color_scheme": "dark"}}


def faults(page):
    page.evaluate(AXE.read_text())
    found = page.evaluate("async () => (await axe.run()).violations")
    serious = (each for each in found if each["impact"] in ("serious", "critical"))
    return [
        (each["id"], node["html"][:200], node["failureSummary"])
        for each in serious
        for node in each["nodes"]
    ]


def test_axe_can_find_a_fault(visit):
    page = visit("runs")
    page.evaluate("document.body.append(document.createElement('button'))")
    assert [name for name, *_ in faults(page)] == ["button-name"]


@pytest.mark.parametrize("screen", SCREENS)
def test_no_page_has_a_serious_fault_or_is_wider_than_the_screen(screen, mesh, visit):
    run, question = mesh.escalation("Words. " * 400, subject="A card", requester="a@example.com")
    letter, gate = mesh.rejected(b'{"id": "\xe9"}'), unique("gate")
    held, failed = mesh.ticket(f"hold {gate}"), mesh.ticket("fail x", "failed")
    pages = {
        "": "Who calls whom",
        "runs": "a@example.com",
        "runs?search=nobody": "No run matches",
        f"runs/{run}": "This run sent no reply",
        f"runs/{held}": "waits for a redrive",
        f"runs/{failed}": "It failed",
        f"runs/{mesh.call('reassigned', '')}": "Output",
        "schedules": "declared in code",
        "schedules/yearly": "Missed ticks",
        "schedules?view=add": "The input of each call",
        "try/answer": "requester",
        f"try/answer?view=chat&thread=t&runs={run},{failed}": "There is no answer",
        "inbox": "oldest first",
        f"inbox/{mesh.question_of(mesh.call('pay', 'rent'))}": "Its input",
        f"inbox/{mesh.question_of(mesh.ticket('ask'))}": "Your answer",
        "letters": gate,
        f"letters/{letter}": "Its bytes are not UTF-8",
        "activity": "on-call",
        "nowhere": "There is no such page",
        f"inbox/{question}": "The customer wrote",
    }
    page, found = visit("activity", **SCREENS[screen]), {}

    def check(name):
        for summary in page.locator("summary:visible").all():
            summary.evaluate("summary => { summary.parentElement.open = true; }")
        expect(page.locator(".loading")).to_have_count(0)
        found[name] = faults(page)
        if page.evaluate("document.documentElement.scrollWidth") > page.viewport_size["width"]:
            found[name].append("too wide")

    for address, words in pages.items():
        go(page, address)
        expect(
            page.locator("main").get_by_text(words).locator("visible=true").first
        ).to_be_visible()
        check(address)
    button(page, "Approve").click()
    outcome(page, "done")
    check("an answered question")
    go(page, "")
    button(page, "Pause add").click()
    expect(button(page, "Pause it")).to_be_enabled()
    check("a dialog")
    page = visit("", token=None, **SCREENS[screen])
    expect(page.get_by_label("Token")).to_be_visible()
    check("signing in")
    assert {name: each for name, each in found.items() if each} == {}
