"""Every action that the console has: how to get ready for it, take it, and count its effect.

Effects are counted in Kafka or on the command line, and never through the console.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from console.mesh import button, unique
from on_kafka.rig import until


@dataclass
class Action:
    address: str
    button: str
    count: Callable[[], int]
    typed: dict[str, str] = field(default_factory=dict)  # by label
    confirm: str | None = None
    within: str | None = None  # the text of the card that has the button
    needs_a_worker: bool = True
    is_for_each_window: bool = False  # two people who do it mean it twice
    # Only a worker or a transaction can tell the second of two apart, and this has neither.
    may_be_done_twice: bool = False

    def prepare(self, page):
        """Does all but the last click, and returns what is to be clicked."""
        first = self.fill_in(page)
        if self.confirm:
            first.click()
        return button(page.get_by_role("dialog"), self.confirm) if self.confirm else first

    def fill_in(self, page):
        for label, text in self.typed.items():
            page.get_by_label(label, exact=True).fill(text)
        scope = page.locator("section", has_text=self.within) if self.within else page
        return button(scope, self.button)


def _events(mesh, run_id, kind):
    own = (e for e in mesh.committed("events", run_id) if e["call_id"] == run_id)
    return sum(event["kind"] == kind for event in own)


def _answering(mesh, question_id, name, value, **typed):
    def count():
        rows = [row for row in mesh.rig.json("inbox", "list", "--all") if row["id"] == question_id]
        return sum(bool(row["answer"]) and row["answer"]["value"] == value for row in rows)

    return Action(f"inbox/{question_id}", name, count, typed)


def approve_a_reply(mesh):
    return _answering(mesh, mesh.escalation()[1], "Approve", {"action": "approve"})


def edit_a_reply(mesh):
    ruling = {"action": "edit", "reply": "Mine"}
    return _answering(mesh, mesh.escalation()[1], "Send your edit", ruling, Reply="Mine")


def reject_a_reply(mesh):
    return _answering(mesh, mesh.escalation()[1], "Reject", {"action": "reject"})


def approve_a_call(mesh):
    return _answering(mesh, mesh.question_of(mesh.call("pay", "rent")), "Approve", True)


def reject_a_call(mesh):
    return _answering(mesh, mesh.question_of(mesh.call("pay", "rent")), "Reject", False)


def answer_a_question(mesh):
    return _answering(mesh, mesh.question_of(mesh.ticket("ask")), "Answer", 7, answer="7")


def pause_a_run(mesh):
    run = mesh.ticket("receive", "waiting")
    return Action(
        f"runs/{run}", "Pause", lambda: _events(mesh, run, "paused") - _events(mesh, run, "resumed")
    )


def resume_a_run(mesh):
    run = mesh.ticket("receive", "waiting")
    mesh.api.post(f"/runs/{run}/pause")
    mesh.wait_for(run, "paused")
    return Action(
        f"runs/{run}",
        "Resume",
        lambda: _events(mesh, run, "resumed") - _events(mesh, run, "paused") + 1,
    )


def cancel_a_run(mesh):
    run = mesh.ticket("receive", "waiting")
    return Action(
        f"runs/{run}", "Cancel", lambda: _events(mesh, run, "ended"), confirm="Cancel the run"
    )


def retry_a_run(mesh):
    run = mesh.ticket(f"fail {unique('gate')}", "failed")
    return Action(f"runs/{run}", "Retry from the failure", lambda: _events(mesh, run, "called") - 1)


def _switching(mesh, name, verb, status):
    def count():
        rows = mesh.rig.json("agents", "list")
        return sum(
            row["capability"] == name and (row["status"] == "paused") == status for row in rows
        )

    manner = {"confirm": f"{verb} it", "needs_a_worker": False, "may_be_done_twice": True}
    return Action("", f"{verb} {name}", count, **manner)


def pause_a_capability(mesh):
    mesh.api.post("/capabilities/transfer/resume")
    return _switching(mesh, "transfer", "Pause", True)


def resume_a_capability(mesh):
    mesh.api.post("/capabilities/refuse/pause")
    return _switching(mesh, "refuse", "Resume", False)


def _held(mesh, verb, *, as_group):
    gate = unique("gate")
    mesh.ticket(f"hold {gate}")
    letter = mesh.letter(lambda each: gate in each["message"])["id"]
    mesh.rig.open_gate(gate)

    def count():
        return sum(
            each["action"] == verb.lower() for each in mesh.committed("desk.control", letter)
        )

    where = {"address": "letters", "within": gate} if as_group else {"address": f"letters/{letter}"}
    return Action(**where, button=verb, count=count, confirm=f"{verb} 1")


def redrive_a_group(mesh):
    return _held(mesh, "Redrive", as_group=True)


def discard_a_group(mesh):
    return _held(mesh, "Discard", as_group=True)


def redrive_a_letter(mesh):
    return _held(mesh, "Redrive", as_group=False)


def discard_a_letter(mesh):
    letter = mesh.rejected({"id": unique("T-")})

    def count():
        return len(mesh.committed("dlq.handled", letter))

    return Action(f"letters/{letter}", "Discard", count, confirm="Discard 1", needs_a_worker=False)


def correct_a_letter(mesh):
    word = unique("mended")
    address, typed = f"letters/{mesh.rejected({'id': 'T'})}", f'{{"id": "T", "body": "{word}"}}'

    def count():
        return len(mesh.committed("tickets", word))

    return Action(address, "Redrive", count, {"Value": typed}, confirm="Redrive 1")


def _runs_with(mesh, word):
    return len({e["call_id"] for e in mesh.committed("events", word) if e["kind"] == "called"})


def start_a_run(mesh):
    word = unique("word")
    typed = {"input": word}
    return Action(
        "try/write", "Start", lambda: _runs_with(mesh, word), typed, is_for_each_window=True
    )


def send_a_message(mesh):
    word = unique("word")
    address, typed = "try/write?view=chat", {"Message": word}
    return Action(address, "Send", lambda: _runs_with(mesh, word), typed, is_for_each_window=True)


def stop_a_chat(mesh):
    run = mesh.ticket("receive", "waiting")
    address = f"try/answer?view=chat&thread=t&runs={run}"
    return Action(address, "Stop", lambda: _events(mesh, run, "ended"))


def _schedule(mesh, verb, **manner):
    name = unique("schedule")
    body = {"name": name, "capability": "write", "input": name, "every": 3600}
    mesh.api.post("/schedules", body, status=200)

    def count():
        rows = [row for row in mesh.rig.json("schedules", "list") if row["name"] == name]
        if verb == "Run now":
            return _runs_with(mesh, name)
        return 1 - len(rows) if verb == "Remove" else int(rows[0]["status"] == "paused")

    return Action(f"schedules/{name}", f"{verb}: {name}", count, **manner)


def pause_a_schedule(mesh):
    return _schedule(mesh, "Pause", may_be_done_twice=True)


def run_a_schedule(mesh):
    return _schedule(mesh, "Run now", is_for_each_window=True)


def remove_a_schedule(mesh):
    return _schedule(mesh, "Remove", confirm="Remove it")


EVERY = [
    *(approve_a_reply, edit_a_reply, reject_a_reply, approve_a_call, reject_a_call),
    *(answer_a_question, pause_a_run, resume_a_run, cancel_a_run, retry_a_run),
    *(pause_a_capability, resume_a_capability, redrive_a_group, discard_a_group),
    *(redrive_a_letter, discard_a_letter, correct_a_letter),
    *(start_a_run, send_a_message, stop_a_chat),
    *(pause_a_schedule, run_a_schedule, remove_a_schedule),
]


def is_action(request):
    return request.method == "POST" and '"dry_run":true' not in request.post_data


def assert_happened(action, times=1):
    until(lambda: action.count() >= times, f"the effect of {action.button}", 60)
    assert action.count() == times
