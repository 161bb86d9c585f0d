"""Schedules, calls that are put off, and runs that last."""

import pytest
from playwright.sync_api import expect

from console.mesh import button, go, outcome, status_badge, unique
from gateway.rig import READER
from on_kafka.rig import until

pytestmark = pytest.mark.full

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_schedule_is_added_and_outlasts_a_kill_and_its_runs_link_back(mesh, visit):
    name, page = unique("beat"), visit("schedules")
    page.get_by_role("link", name="Add a schedule").click()
    page.get_by_label("Capability", exact=True).select_option("note")
    page.get_by_label("input", exact=True).fill(MARKUP)
    page.get_by_label("Schedule name").fill(name)
    page.get_by_label("Or by cron").fill("daily")
    button(page, "Add").click()
    assert "five fields" in outcome(page, "refused")[1]
    page.get_by_label("Or by cron").fill("")
    page.get_by_label("Every (seconds)").fill("1")
    button(page, "Add").click()
    row = page.locator("tbody tr", has_text=name)
    expect(row).to_contain_text("every 1 s")
    expect(button(page, "Remove: yearly")).to_have_count(0)

    mesh.worker.kill()
    mesh.worker, count = None, len(mesh.rig.effects(MARKUP))
    mesh.start_worker()
    until(lambda: len(mesh.rig.effects(MARKUP)) > count + 1)
    button(page, f"Pause: {name}").click()
    expect(row).to_contain_text("paused")
    row.locator("[data-title='Last call'] a").click()
    expect(status_badge(page)).to_have_text("completed")
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.locator("h1")).to_have_text(name)  # the run's page shows the input too
    expect(page.locator("pre")).to_have_text(MARKUP)
    go(page, "activity")
    expect(page.locator("tbody tr").first).to_contain_text(f"pause schedule {name}")


def test_a_reader_sees_no_secret_and_can_change_nothing(mesh, visit):
    name, login = unique("login"), {"user": "ada", "password": "hunter2-hunter2"}
    body = {"name": name, "capability": "sign_in", "input": login, "every": 3600}
    mesh.api.post("/schedules", body, status=200)
    page = visit(f"schedules/{name}", token=READER)
    expect(page.locator("pre")).to_contain_text("[secret]")
    expect(button(page, f"Run now: {name}")).to_be_disabled()
    go(page, f"runs/{mesh.call('keeper', login)}")
    button(page, "Show its state").click()
    expect(page.get_by_role("region", name="State")).to_contain_text("It holds a secret")
    assert "hunter2" not in page.content()


def test_a_call_is_put_off_from_the_form(mesh, visit):
    page = visit("try/note")
    page.get_by_label("input", exact=True).fill("later")
    page.get_by_label("Call priority").select_option("urgent")
    page.get_by_label("Begin after (seconds)").fill("7200")
    button(page, "Start").click()
    expect(status_badge(page)).to_have_text("waiting")
    expect(page.locator("dl").first).to_contain_text("urgent")
    expect(page.locator("dl").first).to_contain_text("in 2 h")


def test_a_run_shows_its_state_and_its_answers(mesh, visit):
    page = visit(f"runs/{mesh.call('tally', {'name': MARKUP})}")
    state, signal = (page.get_by_role("region", name=name) for name in ("State", "Signal"))
    button(page, "Show its state").click()
    expect(state).to_contain_text(MARKUP)
    button(page, "Write a signal").click()
    page.get_by_label("Signal name").fill("add")

    def send(value):
        page.get_by_label("Signal value").fill(value)
        button(page, "Send the signal").click()

    for value, total in ("11", "11"), ("22", "33"), ("44", "77"):
        send(value)
        expect(signal.locator("pre")).to_have_text(total)
    expect(state).to_contain_text("44")
    expect(page.locator(".timeline .continued")).to_have_count(1)
    send("-1")
    expect(signal).to_contain_text("it is negative")
    send("0")
    expect(status_badge(page)).to_have_text("completed")
    expect(page.locator("section", has_text="Its answer to add")).to_contain_text("done")


def test_the_timeline_of_a_run_that_lasts_has_its_latest_calls(mesh, visit):
    run = mesh.call("spin", 100)
    until(lambda: mesh.run(run)["continued"] == 100)
    page = visit(f"runs/{run}")
    expect(page.locator(".timeline")).to_contain_text("Its latest calls")
    expect(page.locator("[data-call=sign_in]")).to_have_count(50)
    expect(page.locator("dl").first).to_contain_text("100 times")


def test_the_overview_shows_each_tenants_load(mesh, visit):
    runs = [mesh.call("in_turn", tenant) for tenant in (MARKUP, MARKUP, MARKUP, "small")]
    page = visit("")
    cells = page.get_by_role("group", name="Tenants").locator("tbody tr").first.locator("td")
    expect(cells).to_have_text([MARKUP, "in_turn", "1", "2", "It is at its own limit."])
    go(page, f"runs/{runs[-1]}")
    expect(page.locator("dl").first).to_contain_text("small")
    mesh.rig.open_gate("turns")
