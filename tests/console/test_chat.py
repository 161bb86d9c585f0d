"""The chat, with the test service and with the master agent example."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect

from console.mesh import Mesh, button, go, unique

pytestmark = pytest.mark.full

MASTER = "examples.master:service"
NOTE_LINES = """() => {
  window.lines = new Set();
  new MutationObserver(() => {
    for (const each of document.querySelectorAll(".voice p")) lines.add(each.textContent);
  }).observe(document, { subtree: true, childList: true, characterData: true });
}"""


def say(page, text):
    page.get_by_role("textbox").fill(text)
    expect(button(page, "Send")).to_be_enabled()
    page.keyboard.press("Enter")
    expect(page.get_by_role("textbox")).to_have_value("")


def test_stop_keeps_what_was_said_and_what_is_being_typed_and_so_does_a_reload(visit):
    page = visit("try/answer?view=chat")
    for text in "hello", "wait forever":
        say(page, text)
    expect(page.locator(".voice .thinking")).to_have_count(2)
    page.get_by_role("textbox").fill("Half a thought")
    button(page, "Stop").click()
    for _ in "before", "after":
        expect(page.get_by_text("Stopped.")).to_be_visible()
        expect(page.locator(".bubble")).to_have_text(["hello", "You said: hello", "wait forever"])
        expect(page.locator(".turn").last.locator(".voice p")).to_have_text(["Hmm.", "You said: "])
        expect(page.get_by_role("textbox")).to_have_value("Half a thought")
        page.reload()
    go(page, "inbox")
    expect(page.locator("h1")).to_have_text("Inbox")
    go(page, "try/answer?view=chat")
    expect(page.locator(".bubble")).to_have_count(3)


def test_the_same_words_twice_are_two_messages_even_while_the_first_is_unread(mesh, visit):
    mesh.stop_worker()
    page = visit("try/write?view=chat")
    for _ in range(2):
        say(page, "yes")
    expect(page.get_by_role("log").get_by_text("No worker has read this request")).to_have_count(2)


def test_it_scrolls_with_its_text_unless_the_reader_has_scrolled_back(mesh, visit):
    page, gate = (
        visit("try/write?view=chat", viewport={"width": 900, "height": 600}),
        unique("gate"),
    )
    say(page, "Many words. " * 300)
    say(page, f"wait {gate}")
    expect(page.get_by_text("Working…")).to_be_in_viewport()
    log = page.get_by_role("log")
    log.evaluate("log => { log.scrollTop = 0; }")
    mesh.rig.open_gate(gate)
    expect(page.locator(".bubble")).to_have_count(4)
    assert log.evaluate("log => log.scrollTop") == 0
    say(page, "And again")
    expect(page.locator(".bubble", has_text="You said: And again")).to_be_in_viewport()


def test_the_master_example_streams_and_remembers(rig, windows):
    page = windows.open(Mesh(rig, MASTER).api, "try?view=chat")
    page.evaluate(NOTE_LINES)
    answers = page.locator(".bubble:not(.mine)")
    say(page, "Do you sell toasters?")
    expect(answers).to_contain_text(["We have 12 toasters"])
    whole = "Thank you for asking! We have 12 toasters in stock."
    lines = page.evaluate("[...lines]")
    assert any(line != whole and whole.startswith(line) for line in lines), lines
    say(page, "How many did you say?")
    expect(answers).to_contain_text(["We have 12 toasters"] * 2)
    page.get_by_role("link", name="Begin a new conversation").click()
    expect(answers).to_have_count(0)
    say(page, "How many did you say?")
    expect(answers).to_contain_text(["I stand in for a model"])


class Overloaded(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_error(self.server.status)

    def do_GET(self):
        self.send_error(self.server.status)


def test_it_says_when_the_model_is_down_and_when_it_has_given_up(rig, windows):
    with HTTPServer(("127.0.0.1", 0), Overloaded) as model:
        model.status = 503
        threading.Thread(target=model.serve_forever, daemon=True).start()
        rig.env["CALLMESH_MODEL"] = f"http://127.0.0.1:{model.server_port}/v1#small"
        page = windows.open(Mesh(rig, MASTER).api, "try/assistant?view=chat")
        say(page, "Hello?")
        expect(
            page.get_by_text("The model (chat) is failing, and will be tried again")
        ).to_contain_text("503")
        model.status = 401
        expect(page.get_by_text("There is no answer")).to_contain_text("401")
        model.shutdown()


def test_it_says_when_what_it_waits_for_is_paused(mesh, visit):
    mesh.api.post("/capabilities/write/pause")
    page = visit("try/middle?view=chat")
    say(page, "wait paused")
    expect(page.get_by_role("log")).to_contain_text("write is paused.")
    mesh.api.post("/capabilities/write/resume")
    expect(page.get_by_role("log")).not_to_contain_text("write is paused.")
