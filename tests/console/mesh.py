"""A namespace with a worker and a gateway, and windows on its console."""

import itertools
import json
from functools import cached_property

from playwright.sync_api import expect

from gateway.rig import OPERATOR, Gateway
from on_kafka.rig import until

expect.set_options(timeout=30_000)

PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
_numbers = itertools.count()

# An outcome is shown for a few seconds only, which a slow machine could miss.
_NOTE_OUTCOMES = """
new MutationObserver(() => {
  for (const { dataset, textContent } of document.querySelectorAll(".outcome[data-state]")) {
    window.outcomes[dataset.state] = textContent;
  }
}).observe(document, { subtree: true, childList: true, attributes: true, characterData: true });
window.outcomes = {};
"""


def unique(word):
    """In letters, since dead letters are grouped without their numbers."""
    return word + "".join(chr(ord("a") + int(digit)) for digit in f"{next(_numbers):03}")


class Mesh:
    def __init__(self, rig, service="console.services:service"):
        self.rig, self._service, self.worker = rig, service, None
        self.start_worker()
        self.api = Gateway(rig)

    @cached_property
    def other_api(self):
        return Gateway(self.rig)

    def start_worker(self, **options):
        if self.worker is None:
            self.worker = self.rig.spawn("worker", self._service, **options)
            self.rig.wait_for_log(self.worker, "serving partitions")

    def stop_worker(self):
        self.worker.stop(grace=1)
        self.worker = None

    def call(self, capability, value, run_id=None):
        run_id = run_id or unique("run")
        url, key = f"/capabilities/{capability}/runs", {"Idempotency-Key": run_id}
        self.api.http.post(url, json={"input": value}, headers=key).raise_for_status()
        return run_id

    def ticket(self, text, status=None, **fields):
        """Returns its run's id. Its own is that, after `T-`."""
        run_id = unique("t")
        self.call("answer", {"id": f"T-{run_id}", "body": text, **fields}, run_id)
        return self.wait_for(run_id, status) if status else run_id

    def run(self, run_id):
        return self.api.get(f"/runs/{run_id}")

    def wait_for(self, run_id, status):
        until(lambda: self.run(run_id)["status"] == status, f"{run_id} to be {status}")
        return run_id

    def question_of(self, run_id):
        return until(lambda: self.api.get(f"/runs/{run_id}/related")["questions"])[0]["id"]

    def escalation(self, text="Where is my card?", **fields):
        """The ids of the ticket's run, and of its question."""
        run_id = self.ticket(f"escalate {text}", **fields)
        return run_id, self.question_of(run_id)

    def letter(self, is_ours):
        return until(lambda: [e for e in self.api.get("/dead-letters", limit=500) if is_ours(e)])[0]

    def rejected(self, value):
        """The id of the letter that this record of the input topic becomes."""
        known = {each["id"] for each in self.api.get("/dead-letters", limit=500)}
        self.rig.produce("tickets", value)
        return self.letter(lambda each: each["id"] not in known and each["state"] == "rejected")[
            "id"
        ]

    def posted(self, run_id):
        file = self.rig.folder / f"posted-T-{run_id}"
        return file.read_text() if file.exists() else None

    def committed(self, topic, text):
        """The records that have the text, as any Kafka client reads them."""
        values = (record.value() or b"" for record in self.rig.read(topic))
        return [json.loads(value) for value in values if text.encode() in value]


class Windows:
    """Each has a store and connections of its own. It notes the pages' own errors."""

    def __init__(self, browser):
        self._browser, self._contexts, self.errors = browser, [], []

    def open(self, api, address, token=OPERATOR, **options):
        context = self._browser.new_context(**options)
        self._contexts.append(context)
        context.add_init_script(_NOTE_OUTCOMES)
        if token:
            context.add_init_script(f"sessionStorage.setItem('token', '{token}')")
        page = context.new_page()
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("console", lambda line: "Policy" in line.text and self.errors.append(line.text))
        page.goto(f"{api.url}/#/{address}")
        return page

    def close(self):
        while self._contexts:
            self._contexts.pop().close()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def go(page, address):
    page.evaluate("address => { location.hash = `#/${address}`; }", address)


def outcome(page, *states):
    """Waits until the page has shown an action in one of the states. Gives that, and its words."""
    seen = "states => Object.entries(window.outcomes).find(([state]) => states.includes(state))"
    return tuple(until(lambda: page.evaluate(seen, states), f"an action that is {states}", 60))


def states_shown(page):
    return set(page.evaluate("window.outcomes"))


def status_badge(page):
    return page.locator("header .badge").first


def tile(page, title):
    return page.get_by_role("region", name=title).locator(".figure")
