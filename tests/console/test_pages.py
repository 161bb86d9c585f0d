"""What the pages show of runs, and what every page has."""

import re
import time

import pytest
from playwright.sync_api import expect

from console.mesh import button, go, outcome, status_badge, unique
from gateway.rig import READER
from on_kafka.rig import until

pytestmark = pytest.mark.full

MARKUP = "<img src=x onerror=alert(1)><b id=injected>bold</b>"


def test_a_sub_agents_tokens_show_before_its_call_ends_and_a_reload_loses_nothing(visit, mesh):
    page = visit("try/answer")
    page.get_by_label("id", exact=True).fill("T-live")
    page.get_by_label("body").fill("wait live")
    button(page, "Start").click()
    write = page.locator("[data-call=write]")
    for _ in "before", "after":
        expect(write.locator(".live")).to_have_text("You said: ")
        expect(write).to_contain_text("running")
        page.reload()
    mesh.rig.open_gate("live")
    expect(status_badge(page)).to_have_text("completed")
    write.locator("summary").click()
    expect(write.locator(".prose:not(.live)")).to_have_text(["Hmm.", "You said: wait live"])
    expect(page.locator("[data-call]")).to_have_count(3)
    expect(page.locator("dl").first).to_contain_text("5 tokens")


def test_a_retry_has_a_bar_of_its_own_and_its_false_start_is_taken_back(visit, mesh):
    mesh.api.start("retried", "flaky")
    write = visit("runs/retried").locator("[data-call=write]")
    write.locator("summary").click()
    expect(write).to_contain_text("You said: flaky")
    expect(write.locator(".bar")).to_have_count(2)
    expect(write).not_to_contain_text("A false start")


def test_each_step_has_one_row_however_often_it_is_replayed(visit, mesh):
    key = {"Idempotency-Key": "stepped"}
    mesh.api.http.post("/capabilities/stepwise/runs", json={"input": MARKUP}, headers=key)
    steps = visit("runs/stepped").locator(".step .clip")
    expect(steps).to_have_text(["plan", MARKUP, "plan", "send"])


def test_an_escalation_is_edited_and_its_markup_stays_text(visit, mesh):
    mesh.api.start("markup", f"escalate {MARKUP}")
    page = visit(f"inbox/{mesh.question_of('markup')}")
    expect(page.locator("p.message")).to_have_text(f"escalate {MARKUP}")
    expect(page.get_by_label("Reply")).to_have_value(f"You said: escalate {MARKUP}")
    expect(page.locator("#injected, main img")).to_have_count(0)
    page.get_by_label("Reply").fill("My own words")
    button(page, "Send your edit").click()
    expect(page.get_by_text("The reply was posted to the helpdesk.")).to_be_visible()
    assert (
        until(lambda: (file := mesh.rig.folder / "posted-T-markup").exists() and file.read_text())
        == "My own words"
    )

    page.locator("h1").click()
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.get_by_role("searchbox").fill("T-mark")
    page.get_by_role("link", name="T-markup", exact=True).click()
    page.locator("[data-call=write] summary").click()
    expect(page.locator("[data-call=write]")).to_contain_text(MARKUP)
    expect(page.locator("#injected, main img")).to_have_count(0)


def test_a_redrive_is_counted_first_and_its_run_finishes(visit, mesh):
    mesh.api.start("redriven", "hold <b id=injected>scanner")
    page = visit("letters")
    group = page.locator("section", has_text="<b id=injected>scanner is broken")
    expect(group).to_contain_text("1 call to write failed")
    mesh.rig.open_gate("bidinjectedscanner")
    button(group, "Redrive").click()
    expect(page.get_by_role("dialog")).to_contain_text("Redrive 1 dead letter?")
    button(page, "Redrive 1").click()
    expect(group).to_have_count(0)
    page.goto(f"{mesh.api.url}/#/runs/redriven")
    expect(status_badge(page)).to_have_text("completed")


def test_a_plan_shows_as_its_graph(visit, mesh):
    run = mesh.api.post("/capabilities/planned/runs", {"input": "wait plan"}, status=202)
    page = visit(f"runs/{run['run_id']}")
    expect(page.locator(".node .badge")).to_have_text(["done", "running"])
    expect(page.locator(".graph path")).to_have_count(1)
    mesh.api.post(f"/runs/{run['run_id']}/cancel")


def test_a_token_is_asked_for_and_a_readers_changes_nothing(visit):
    page = visit("", token=None)
    for token in "wrong", READER:
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        if token == "wrong":
            expect(page.get_by_text("That token was not accepted.")).to_be_visible()
    expect(page.locator("svg.chart")).to_have_count(5)
    expect(button(page, "Pause add")).to_be_disabled()
    go(page, "runs/nothing")
    expect(page.get_by_text("there is no run nothing")).to_be_visible()


def test_a_run_that_is_cleaning_up_says_that_it_is_being_cancelled(visit, mesh):
    run = mesh.wait_for(mesh.call("tidy", gate := unique("gate")), "waiting")
    page = visit(f"runs/{run}")
    button(page, "Cancel").click()
    button(page, "Cancel the run").click()
    expect(status_badge(page)).to_have_text("cancelling")
    expect(button(page, "Cancel")).to_have_count(0)
    expect(visit(f"runs?search={run}").locator("td .badge")).to_have_text(["cancelling"])
    assert "being cancelled" in mesh.rig.cli("runs", "show", run).stdout
    mesh.rig.open_gate(gate)
    expect(status_badge(page)).to_have_text("cancelled")


def test_a_retry_that_does_nothing_is_refused_and_one_that_fails_again_says_so(visit, mesh):
    page = visit(f"runs/{mesh.wait_for(mesh.call('sealed', 'a'), 'failed')}")
    button(page, "Retry from the failure").click()
    assert "ended again at once" in outcome(page, "refused", "done")[1]

    page = visit(f"runs/{mesh.ticket('fail always', 'failed')}")
    button(page, "Retry from the failure").click()
    expect(page.get_by_text("It was retried, and failed again")).to_be_visible()


def test_a_cancelled_plan_shows_each_task_as_it_is_undone(visit, mesh):
    run = mesh.call("undoable", gate := unique("gate"))
    tasks = visit(f"runs/{run}").locator(".node .badge")
    expect(tasks).to_have_text(["done", "done", "running"])
    mesh.api.post(f"/runs/{run}/cancel")
    expect(tasks).to_have_text(["undoing", "undone", "skipped"])
    mesh.rig.open_gate(f"slow{gate}")
    expect(tasks).to_have_text(["undone", "undone", "skipped"])


def test_a_reassigned_task_names_the_agent_that_did_it(visit, mesh):
    task = visit(f"runs/{mesh.call('reassigned', '')}").locator(".node")
    expect(task.locator(".badge")).to_have_text("done")
    expect(task.locator("p")).to_have_text("add")


def test_an_escalated_runs_draft_is_not_shown_as_its_reply(visit, mesh):
    run, _ = mesh.escalation("a secret plan")
    output = visit(f"runs/{run}").locator("section", has_text="This run sent no reply")
    draft = output.locator("p.draft")
    expect(draft).to_be_hidden()
    output.get_by_text("The draft, which this run did not send").click()
    expect(draft).to_have_text("You said: escalate a secret plan")


def test_a_ticket_its_review_and_its_question_link_to_each_other(visit, mesh):
    run, question = mesh.escalation()
    page = visit(f"runs/{run}")

    def follow(name):
        page.locator("main").get_by_role("link", name=re.compile(name)).click()
        return page.url

    is_review = page.locator("dd", has_text="review_escalation")
    follow("^review_escalation")
    expect(is_review).to_be_visible()
    assert question in follow("was escalated")
    assert f"runs/{run}" in follow("^Triage$")
    assert question in follow("was escalated")
    follow("^Review$")
    expect(is_review).to_be_visible()
    assert f"runs/{run}" in follow(f"answer T-{run}")


def test_a_run_is_found_by_its_customer_subject_decision_or_any_word(visit, mesh):
    body = "Hello. " + "Nothing much. " * 400 + "My café's zeppelin, 東京タワー"
    fields = {"subject": "Overdrawn again", "requester": "found@example.com"}
    found = mesh.ticket(body, "completed", **fields)
    escalated, _ = mesh.escalation("unusual")
    page = visit("runs?capability=answer")
    rows = page.locator("tbody tr .run a")
    for words in "found@example.com", "overdr", "ZEPPELIN cafe", "東京", f"T-{found}":
        page.get_by_role("searchbox").fill("nobody wrote this")
        expect(page.get_by_text("No run matches")).to_be_visible()
        page.get_by_role("searchbox").fill(words)
        expect(rows).to_have_text([f"T-{found}"])
    page.get_by_role("searchbox").fill("escalated unusual")
    expect(rows).to_have_text([f"T-{escalated}"])


def test_a_whole_input_and_output_are_shown_on_request(visit, mesh):
    text = "Start. " + "More. " * 50_000 + "The very end"
    page = visit(f"runs/{mesh.ticket(text, 'completed')}")
    call = page.locator("[data-call=write]")
    call.locator("summary").click()
    own = page.locator("section", has=page.get_by_role("heading", name="Input", level=2))
    for scope, side in (call, "input"), (call, "output"), (own, "input"):
        wholes = scope.locator("pre", has_text="The very end")
        before = wholes.count()
        button(scope, f"Show the whole {side}").click()
        expect(wholes).to_have_count(before + 1)
    assert call.locator("pre").first.text_content() == text


def test_a_big_number_keeps_its_digits(visit):
    page = visit("try/add")
    page.get_by_label("input").fill("[12345678901234567890, 1]")
    button(page, "Start").click()
    expect(page.locator("pre").last).to_have_text("12345678901234567891")


def test_starting_again_while_the_first_is_unread_starts_no_second_run(visit, mesh):
    mesh.stop_worker()
    page, word = visit("try/write"), unique("word")
    page.get_by_label("input").fill(word)
    runs = set()
    for _ in range(2):
        button(page, "Start").click()
        expect(status_badge(page)).to_have_text("pending")
        runs.add(page.url)
        page.go_back()
        expect(page.get_by_label("input")).to_have_value(word)
    mesh.start_worker()
    expect(button(page, "Start another run")).to_be_visible()
    assert len(runs) == len(mesh.api.get("/runs", words=word)["runs"]) == 1


def test_activity_has_each_outcome(visit, mesh):
    run = mesh.ticket("receive", "waiting")
    for verb in "pause", "pause", "resume":
        mesh.api.post(f"/runs/{run}/{verb}")
    told = ["done", "refusedThe run was already paused.", "done", "done"]
    expect(visit(f"activity?run={run}").locator("td[data-title=Outcome]")).to_have_text(told)


def test_who_did_what_to_a_ticket_has_its_answer_and_the_review_is_found_by_it(visit, mesh):
    run, question = mesh.escalation(word := unique("word"))
    mesh.api.post(f"/inbox/{question}/answer", {"value": {"action": "approve"}})
    page = visit(f"runs/{run}")
    page.get_by_role("link", name="Who did what").click()
    expect(page.locator("td[data-title='Asked to']")).to_contain_text(["answer question", "start"])
    go(page, f"runs?search=approved+{word}")
    expect(page.locator("td .badge")).to_have_text(["completed", "approved"])


def test_a_page_that_cannot_reach_the_gateway_says_how_old_it_is(visit, mesh):
    page = visit("letters")
    expect(page.locator("h1")).to_have_text("Dead letters")
    page.context.set_offline(True)
    expect(page.get_by_text("Nothing on this page is being updated")).to_be_visible()
    expect(page.get_by_text("No dead letters")).to_have_count(0)
    page.context.set_offline(False)
    expect(page.get_by_text("Nothing on this page is being updated")).to_be_hidden()


def test_a_notice_shows_while_a_worker_is_recovering(visit, mesh):
    def tell(**condition):
        about = {"type": "condition", "service": "desk", "worker": "w", "at": time.time()}
        mesh.rig.produce("registry", about | condition, key="condition/desk")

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
