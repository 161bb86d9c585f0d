"""The overview's counts, beside what was sent and what the command line says."""

import time
from collections import Counter

import pytest
from playwright.sync_api import expect

from callmesh.kafka.clients import Clients
from callmesh.kafka.operations import send_atomically
from callmesh.protocol.records import Record
from callmesh.settings import Settings
from console.mesh import Mesh, button, outcome, tile, unique
from on_kafka.rig import until

pytestmark = pytest.mark.full


@pytest.fixture
def mesh(rig):
    """One for each test, so that every count begins at nothing."""
    return Mesh(rig)


def assert_counts(page, mesh, *, unread=0, queued=0, questions=0, letters=0, **open_runs):
    """The true figures, on the page and then on the command line."""
    expect(page.get_by_text(f"{unread} unread, {queued} queued", exact=True)).to_be_visible()
    expect(tile(page, "Backlog")).to_have_text(str(unread + queued))
    badges = [f"{count} {status}" for status, count in sorted(open_runs.items())]
    expect(page.locator(".open-runs a")).to_have_text(badges)
    for name, count in ("Inbox", questions), ("Dead letters", letters):
        expect(page.locator("nav a", has_text=name)).to_have_text(f"{name}{count or ''}")

    backlog = mesh.rig.json("backlog")
    assert [sum(row[name] for row in backlog) for name in ("unread", "queued")] == [unread, queued]
    runs = mesh.rig.json("runs", "list")
    assert Counter(run["status"] for run in runs if not run["ended_at"]) == open_runs
    assert [len(mesh.rig.json(name, "list")) for name in ("inbox", "dlq")] == [questions, letters]
    since = min((row["since"] for row in backlog), default=None)
    if since is None:
        expect(tile(page, "Oldest wait")).to_have_text("None")
    else:
        expect(tile(page, "Oldest wait")).not_to_have_text("None")
        shown = mesh.api.get("/backlog")
        assert shown["at"] - shown["oldest_wait"] == pytest.approx(since, abs=0.01)
    return since


def test_with_the_worker_stopped(mesh, visit):
    mesh.question_of(asking := mesh.ticket("ask"))
    mesh.rejected(b"nope")
    page = visit("")
    known = {"questions": 1, "letters": 1, "waiting": 1}
    assert_counts(page, mesh, **known)
    mesh.stop_worker()

    before = time.time()
    mesh.rig.produce("tickets", {"id": "T-first", "subject": "The first", "body": "hello"})
    after = time.time()
    assert before - 0.01 <= assert_counts(page, mesh, unread=1, **known) <= after

    # Each of these takes an offset for its marker too, and so does a command.
    clients = Clients(Settings(brokers=mesh.rig.brokers, namespace=mesh.rig.namespace))
    for number in range(4):
        value = b'{"id": "T-%d", "body": "hello"}' % number
        send_atomically(clients, [[Record(mesh.rig.topic("tickets"), None, None, value)]])
    mesh.api.post(f"/runs/{asking}/pause")
    mesh.api.post(f"/runs/{asking}/resume")
    assert_counts(page, mesh, unread=5, **known)

    for run_id in "sum", "sum", "other":
        mesh.call("add", [1, 2], run_id)
    assert_counts(page, mesh, unread=7, **known)
    runs = visit("runs")
    expect(runs.locator("tbody .badge", has_text="pending")).to_have_count(7)
    runs.get_by_role("searchbox").fill("first")
    expect(runs.locator("tbody tr")).to_contain_text(["The first"])

    mesh.start_worker()
    assert_counts(page, mesh, **known)
    expect(runs.locator("tbody .badge")).to_have_text(["completed"])


def is_held_back(mesh):
    """A call that the pause has missed ends, and leaves no count."""
    run = mesh.call("middle", "x")

    def settled():
        seen = mesh.run(run)
        return (seen["ended_at"] or "is paused" in seen["detail"]) and seen

    return not until(settled)["ended_at"]


def test_with_capabilities_paused(mesh, visit):
    page = visit("")
    for name in "answer", "add", "write":
        mesh.api.post(f"/capabilities/{name}/pause")
    until(lambda: is_held_back(mesh), "the worker to obey")
    for _ in range(3):
        mesh.ticket("hello")
    for _ in range(2):
        mesh.call("add", [1])
    assert_counts(page, mesh, queued=6, waiting=3, running=3)
    for name in "answer", "add", "write":
        mesh.api.post(f"/capabilities/{name}/resume")
    assert_counts(page, mesh)


def test_with_the_worker_busy(mesh, visit):
    page, gate = visit(""), unique("gate")
    for _ in range(4):
        mesh.call("one_at_a_time", gate)
    mesh.ticket("hold x")  # it waits for the run that it has called, which is held
    assert_counts(page, mesh, running=4, waiting=1, held=1, letters=1)
    page.get_by_role("link", name="1 held").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.go_back()
    mesh.rig.open_gate(gate)
    assert_counts(page, mesh, waiting=1, held=1, letters=1)


def test_latency_leaves_out_the_time_that_people_take(mesh, visit):
    run = mesh.ticket("ask")
    page = visit(f"inbox/{mesh.question_of(run)}")
    page.get_by_label("answer", exact=True).fill("1")
    button(page, "Answer").click()
    outcome(page, "done")
    ended = mesh.run(mesh.wait_for(run, "completed"))
    (waited,) = {
        each["closed_at"] - each["asked_at"]
        for each in mesh.committed("desk.history", '"closed_at"')
    }
    (median,) = [
        b["median_seconds"] for b in mesh.api.get("/overview")["buckets"] if b["completed"]
    ]
    assert median == pytest.approx(ended["ended_at"] - ended["started_at"] - waited, abs=1e-6)
    assert waited > 0.5
    expect(tile(visit(""), "Latency")).to_have_text(f"{round(median * 1000)} ms")
