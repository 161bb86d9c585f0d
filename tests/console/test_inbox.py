"""Answering questions. Each test leaves the inbox empty for the next."""

import pytest
from playwright.sync_api import expect
from selenium.webdriver import ActionChains, Keys

from console.browser import firefox
from console.mesh import PHONE, button, go, outcome, states_shown
from gateway.rig import OPERATOR
from on_kafka.rig import until

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def _empty_inbox(mesh):
    yield
    mesh.start_worker()
    for question in open_questions(mesh):
        mesh.api.http.post(f"/runs/{question['run_id']}/cancel")
    until(lambda: not open_questions(mesh))


def open_questions(mesh):
    return mesh.api.get("/inbox", limit=500)["questions"]


def title(page):
    return page.locator(".question h2").first


@pytest.mark.parametrize("gap", [0, 60, 150, 300, 700])
def test_no_second_click_approves_the_next_ticket(gap, mesh, visit):
    (first, _), (second, waiting) = mesh.escalation("one"), mesh.escalation("two")
    page = visit("inbox")
    approve = button(page, "Approve")
    expect(approve).to_be_enabled()
    approve.hover()
    for _ in range(2):
        page.mouse.down()
        page.mouse.up()
        page.wait_for_timeout(gap)  # the person's pace is what is being tested
    outcome(page, "done")
    assert until(lambda: mesh.posted(first)) == "You said: escalate one"
    assert [(each["id"], each["pending"]) for each in open_questions(mesh)] == [(waiting, [])]
    assert mesh.posted(second) is None


def test_typed_text_outlasts_a_refresh_moving_away_and_a_reload(mesh, visit):
    _, question = mesh.escalation(subject="Mine")
    page = visit("inbox")
    reply = page.get_by_label("Reply")
    reply.fill("Half a")
    mesh.escalation(subject="Another")
    another = page.get_by_role("link", name="Another")
    expect(another).to_be_visible()
    page.keyboard.type(" thought")
    expect(reply).to_have_value("Half a thought")
    another.click()
    expect(reply).to_have_value("You said: Another\n\nescalate Where is my card?")
    go(page, "runs")
    expect(page.locator("h1")).to_have_text("Runs")
    go(page, f"inbox/{question}")
    expect(reply).to_have_value("Half a thought")
    page.reload()
    expect(reply).to_have_value("Half a thought")


def test_when_someone_else_answers_the_ticket_stays_and_so_does_the_text(mesh, visit):
    (_, question), _ = mesh.escalation(subject="First"), mesh.escalation(subject="Second")
    page = visit("inbox")
    page.get_by_label("Reply").fill("My long reply")
    mesh.api.post(f"/inbox/{question}/answer", {"value": {"action": "reject"}})
    expect(page.get_by_text("Answered by on-call")).to_be_visible()
    expect(title(page)).to_have_text("First")
    expect(page.locator(".question")).to_contain_text("Your text, which was not sentMy long reply")
    page.keyboard.type(" I have just checked")
    page.keyboard.press("Control+Enter")
    assert page.url.endswith(question)
    page.keyboard.press("Escape")
    page.keyboard.press("j")
    expect(title(page)).to_have_text("Second")
    assert [each["pending"] for each in open_questions(mesh)] == [[]]


def test_a_lost_answer_cannot_be_sent_again_once_its_text_has_changed(mesh, visit):
    run, _ = mesh.escalation()
    page = visit("inbox")
    page.route("**/answer?*", lambda route: route.abort(), times=1)
    button(page, "Approve").click()
    expect(button(page, "Send again")).to_be_visible()
    page.get_by_label("Reply").fill("On second thoughts")
    expect(button(page, "Send again")).to_have_count(0)
    button(page, "Send your edit").click()
    assert until(lambda: mesh.posted(run)) == "On second thoughts"
    expect(button(page, "Send again")).to_have_count(0)


def test_it_warns_of_a_follow_up_and_takes_the_text_to_the_new_question(mesh, visit):
    run, question = mesh.escalation()
    page = visit("inbox")
    page.get_by_label("Reply").fill("My long reply")
    mesh.stop_worker()
    mesh.rig.produce("tickets", {"id": f"T-{run}", "body": "escalate Never mind"})
    expect(page.get_by_text("Another message has come on this ticket")).to_be_visible()
    # As triage does, when it reads that message.
    mesh.api.post(f"/runs/{mesh.api.get(f'/inbox/{question}')['run_id']}/cancel")
    expect(page.get_by_text("asked to cancel the run that asks this")).to_be_visible()
    mesh.start_worker()
    page.get_by_role("link", name="Take your text to the new question").click()
    expect(page.locator("p.message")).to_have_text("escalate Never mind")
    expect(page.get_by_label("Reply")).to_have_value("My long reply")


def test_with_the_supervisor_stopped_an_answer_shows_as_pending_to_everyone(mesh, visit):
    run, question = mesh.escalation()
    mesh.stop_worker()
    page = visit("inbox")
    button(page, "Approve").click()
    assert "No worker has read this yet" in outcome(page, "pending")[1]
    other = visit(f"inbox/{question}")
    expect(other.get_by_text("on-call asked to answer this")).to_be_visible()
    expect(other.locator(".choices .badge", has_text="pending")).to_be_visible()
    expect(button(other, "Approve")).to_be_disabled()
    assert (states_shown(page) <= {"sending", "pending"}, mesh.posted(run)) == (True, None)
    mesh.start_worker()
    for each in page, other:
        expect(each.get_by_text("The reply was posted to the helpdesk.")).to_be_visible()


def test_the_loser_of_two_answers_is_told_on_whichever_page_and_keeps_the_text(mesh, visit):
    run, question = mesh.escalation()
    mesh.stop_worker()
    page = visit(f"inbox/{question}")
    expect(button(page, "Approve")).to_be_enabled()
    page.route("**/api/audit?subject*", lambda route: route.abort())  # it must not hear in time
    mesh.api.post(f"/inbox/{question}/answer?wait=0", {"value": {"action": "approve"}}, status=202)
    page.get_by_label("Reply").fill("Second best")
    button(page, "Send your edit").click()
    outcome(page, "pending")
    go(page, "runs")
    mesh.start_worker()
    refusal = page.get_by_role("region", name="Your actions").get_by_role("alert")
    expect(refusal).to_contain_text("has already been answered, by on-call")
    refusal.get_by_role("link").click()
    expect(page.locator(".question")).to_contain_text("Your text, which was not sentSecond best")
    assert until(lambda: mesh.posted(run)) != "Second best"


def test_an_answer_that_the_worker_refuses_can_be_mended(mesh, visit):
    run, _ = mesh.escalation()
    page = visit("inbox")
    reply = page.get_by_label("Reply")
    reply.fill(" ")
    button(page, "Send your edit").click()
    expect(page.get_by_text("Nothing was sent. Write a reply")).to_be_visible()
    reply.evaluate("box => box.removeAttribute('maxlength')")
    reply.fill("x" * 16_001)
    button(page, "Send your edit").click()
    assert "at most 16000 characters" in outcome(page, "refused")[1]
    reply.fill("Shorter")
    button(page, "Send your edit").click()
    assert until(lambda: mesh.posted(run)) == "Shorter"


def test_an_empty_queue_or_page_says_where_the_questions_are(mesh, visit):
    mesh.escalation()
    page = visit("inbox?queue=numbers")
    expect(page.locator(".empty")).to_contain_text("1 question is waiting in other queues")
    go(page, "inbox?offset=100")
    expect(page.locator(".empty")).to_contain_text("1 question is waiting on earlier pages")
    page.get_by_role("link", name="1 question is waiting").click()
    expect(button(page, "Approve")).to_be_visible()


def test_the_list_is_paged_to_its_end(mesh, visit):
    mesh.rig.produce("tickets", *({"id": f"many-{n}", "body": "ask"} for n in range(101)))
    page = visit("inbox?queue=numbers")
    expect(page.get_by_text("1 to 100 of 101")).to_be_visible()
    page.get_by_role("link", name="Newer questions").click()
    expect(page.locator(".choices > a")).to_have_count(1)


def test_a_request_that_hangs_or_a_question_that_is_gone_does_not_freeze_it(mesh, visit):
    page, hung = visit("inbox/gone"), []
    expect(page.get_by_text("There is no question gone")).to_be_visible()
    page.route("**/api/inbox?*", lambda route: hung.append(route), times=1)
    until(lambda: page.evaluate("0") or hung)
    mesh.escalation(subject="Later")
    expect(page.get_by_role("link", name="Later")).to_be_visible()


def test_more_streaming_tabs_than_a_browser_has_connections_do_not_freeze_it(mesh, visit):
    page = visit("inbox")
    for _ in range(7):
        tab = page.context.new_page()
        tab.goto(f"{mesh.api.url}/#/runs/{mesh.ticket('receive')}")
        expect(tab.locator("[data-call=answer]")).to_be_visible()
    run, _ = mesh.escalation()
    button(page, "Approve").click()
    outcome(page, "done")
    until(lambda: mesh.posted(run))


def test_it_works_from_the_keyboard_and_takes_a_corrected_category(mesh, visit):
    runs = [mesh.escalation(subject=name) for name in ("One", "Two", "Three")]
    page = visit("inbox")
    press = page.keyboard.press
    expect(title(page)).to_have_text("One")
    for key, shown in ("j", "Two"), ("k", "One"):
        press(key)
        expect(title(page)).to_have_text(shown)
    press("c")
    page.keyboard.type("fees")
    press("Enter")  # sends nothing
    press("Escape")
    press("e")
    press("Control+a")
    page.keyboard.type("Just keys")
    expect(button(page, "Send your edit")).to_be_enabled()
    press("Control+Enter")
    expect(page.get_by_role("link", name="Next question")).to_be_focused()
    press("Enter")
    expect(title(page)).to_have_text("Two")
    expect(button(page, "Approve")).to_be_enabled()
    press("e")
    for _ in "category", "comment", "Approve", "Reject":
        press("Tab")
    press("Control+Enter")  # approves nothing
    press("Enter")
    expect(page.get_by_text("Rejected: nothing was posted")).to_be_visible()
    answers = [mesh.api.get(f"/inbox/{question}")["answer"] for _, question in runs]
    assert [answer and answer["value"] for answer in answers] == [
        {"action": "edit", "reply": "Just keys", "category": "fees"},
        {"action": "reject"},
        None,
    ]


def test_it_fits_a_phone_and_shows_the_whole_reply(mesh, visit):
    run, _ = mesh.escalation("x" * 300 + "\n" * 40 + "end", subject="y" * 200, requester="z" * 200)
    page = visit("inbox", **PHONE)

    def overflow():
        return page.evaluate("document.documentElement.scrollWidth") - PHONE["viewport"]["width"]

    expect(page.locator(".choices > a")).to_have_count(1)
    assert overflow() == 0
    page.locator(".choices > a").tap()
    expect(page.locator(".choices")).to_be_hidden()
    assert page.get_by_label("Reply").evaluate("box => box.scrollHeight <= box.clientHeight + 1")
    assert overflow() == 0
    button(page, "Approve").tap()
    expect(page.get_by_role("link", name="Back to the inbox")).to_be_in_viewport()
    # Until its outcome has come and gone, the page moves, and a tap could miss.
    outcome(page, "done")
    expect(page.locator(".outcome")).to_have_count(0)
    page.get_by_role("link", name="All questions").tap()
    expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
    until(lambda: mesh.posted(run))


def test_it_works_in_firefox(mesh):
    (first, _), (second, _), (_, third) = (mesh.escalation(subject=s) for s in "ABC")
    with firefox() as browser:
        browser.implicitly_wait(30)
        browser.set_window_size(1300, 1000)

        def find(path):
            return browser.find_element("xpath", path)

        def keys(*pressed):
            ActionChains(browser).send_keys(*pressed).perform()

        browser.get(f"{mesh.api.url}/#/inbox")
        find("//input[@name='token']").send_keys(OPERATOR, Keys.ENTER)
        approve = find("//button[.='Approve' and not(@aria-disabled)]")
        ActionChains(browser).double_click(approve).perform()
        find("//p[.='The reply was posted to the helpdesk.']")
        keys(Keys.ENTER)
        find("//h2[.='B']")
        find("//textarea").clear()
        find("//textarea").send_keys("From Firefox")
        browser.refresh()
        find("//button[.='Send your edit' and not(@aria-disabled)]")
        keys("c", "fees")
        ActionChains(browser).key_down(Keys.CONTROL).send_keys(Keys.ENTER).key_up(
            Keys.CONTROL
        ).perform()
        find("//p[.='The category was corrected to fees.']")
        find("//a[.='Triage']").click()
        find("//*[@data-call='write']")
    assert [until(lambda run=run: mesh.posted(run)) for run in (first, second)] == [
        "You said: A\n\nescalate Where is my card?",
        "From Firefox",
    ]
    assert [each["id"] for each in open_questions(mesh)] == [third]
