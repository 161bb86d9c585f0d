"""The console, in real Chromium."""

import time

import pytest
from playwright.sync_api import expect

from gateway.browser import chromium
from gateway.rig import OPERATOR, READER
from on_kafka.rig import until

pytestmark = pytest.mark.full
expect.set_options(timeout=20_000)

MARKUP = "<img src=x onerror=alert(1)><b id=injected>bold</b>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, gateway):
    """Signs in at an address. The test fails if the page meets any error of its own."""
    context, errors = browser.new_context(), []

    def sign_in(address, token=OPERATOR):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.goto(f"{gateway.url}/#/{address}")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        return page

    yield sign_in
    context.close()
    assert errors == []


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_a_sub_agents_tokens_show_before_its_call_ends_and_a_reload_loses_nothing(visit, desk):
    page = visit("try/answer")
    page.get_by_label("id", exact=True).fill("T-live")
    page.get_by_label("body").fill("wait live")
    button(page, "Start").click()
    write = page.locator("[data-call=write]")
    for _ in "before", "after":
        expect(write.locator(".live")).to_have_text("You said: ")
        expect(write).to_contain_text("running")
        page.reload()
    desk.open_gate("live")
    expect(page.locator("header .badge").first).to_have_text("completed")
    write.locator("summary").click()
    expect(write.locator(".prose:not(.live)")).to_have_text(["Hmm.", "You said: wait live"])
    expect(page.locator("[data-call]")).to_have_count(3)
    expect(page.locator("dl").first).to_contain_text("5 tokens")


def test_a_retry_has_a_bar_of_its_own_and_its_false_start_is_taken_back(visit, gateway):
    gateway.start("retried", "flaky")
    write = visit("runs/retried").locator("[data-call=write]")
    write.locator("summary").click()
    expect(write).to_contain_text("You said: flaky")
    expect(write.locator(".bar")).to_have_count(2)
    expect(write).not_to_contain_text("A false start")


def test_an_escalation_is_edited_and_its_markup_stays_text(visit, gateway, desk):
    gateway.start("markup", f"escalate {MARKUP}")
    page = visit("inbox?queue=triage")
    expect(page.locator("p.prose").first).to_have_text(f"escalate {MARKUP}")
    expect(page.get_by_label("Reply")).to_have_value(f"You said: escalate {MARKUP}")
    expect(page.locator("#injected, main img")).to_have_count(0)
    page.get_by_label("Reply").fill("My own words")
    button(page, "Send your edit").click()
    expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
    assert (
        until(lambda: (file := desk.folder / "posted-T-markup").exists() and file.read_text())
        == "My own words"
    )

    page.keyboard.press("/")
    page.get_by_role("searchbox").fill("T-mark")
    page.get_by_role("link", name="T-markup").click()
    page.locator("[data-call=write] summary").click()
    expect(page.locator("[data-call=write]")).to_contain_text(MARKUP)
    expect(page.locator("#injected, main img")).to_have_count(0)


def test_a_redrive_is_counted_first_and_its_run_finishes(visit, gateway, desk):
    gateway.start("redriven", "hold <b id=injected>scanner")
    page = visit("letters")
    group = page.locator("section", has_text="<b id=injected>scanner is broken")
    expect(group).to_contain_text("1 \N{MULTIPLICATION SIGN} write")
    desk.open_gate("bidinjectedscanner")
    button(group, "Redrive").click()
    expect(page.get_by_role("dialog")).to_contain_text("Redrive 1 dead letter?")
    button(page, "Redrive 1").click()
    expect(group).to_have_count(0)
    page.goto(f"{gateway.url}/#/runs/redriven")
    expect(page.locator("header .badge").first).to_have_text("completed")


def test_a_chat_streams_can_be_stopped_and_survives_a_reload(visit):
    page = visit("try/answer?view=chat")
    for text in "hello", "wait forever":
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")
        expect(page.get_by_label("Message")).to_have_value("")
    expect(page.locator(".voice .thinking")).to_have_count(2)
    button(page, "Stop").click()
    for _ in "before", "after":
        expect(page.get_by_text("Stopped.")).to_be_visible()
        expect(page.locator(".bubble")).to_have_text(["hello", "You said: hello", "wait forever"])
        page.reload()


def test_a_plan_shows_as_its_graph(visit, gateway):
    run = gateway.post("/capabilities/planned/runs", {"input": "wait plan"}, status=202)
    page = visit(f"runs/{run['run_id']}")
    expect(page.locator(".node .badge")).to_have_text(["done", "running"])
    expect(page.locator(".graph path")).to_have_count(1)
    gateway.post(f"/runs/{run['run_id']}/cancel")


def test_the_map_pauses_a_capability_and_a_reader_cannot(visit):
    page = visit("")
    button(page, "Pause add").click()
    button(page, "Resume add").click()
    expect(page.locator("svg.chart")).to_have_count(5)
    expect(button(visit("", READER), "Pause add")).to_be_disabled()
    expect(visit("", "wrong").get_by_text("That token was not accepted.")).to_be_visible()
    expect(visit("runs/nothing").get_by_text("there is no run nothing")).to_be_visible()


def test_a_notice_shows_while_a_worker_is_recovering(visit, desk):
    def tell(**condition):
        about = {"type": "condition", "service": "desk", "worker": "w", "at": time.time()}
        desk.produce("registry", about | condition, key="condition/desk")

    notice = visit("runs").get_by_text(f"A worker of desk is recovering: {MARKUP}")
    tell(recovering=MARKUP)
    expect(notice).to_be_visible()
    tell()
    expect(notice).to_be_hidden()


def test_a_notice_shows_for_as_long_as_older_records_are_being_indexed(visit):
    def with_progress(route):
        indexing = {"done": 0.427, "records_left": 1000}
        route.fulfill(json=route.fetch().json() | {"indexing": indexing})

    page = visit("runs")
    page.route("**/api/counts*", with_progress)
    notice = page.get_by_text("Still indexing older records: 42% done")
    expect(notice).to_be_visible()
    page.unroute("**/api/counts*")
    expect(notice).to_be_hidden()
