"""Every action, with a stopped worker and with a lost connection."""

import pytest
from playwright.sync_api import expect

from console.actions import EVERY, assert_happened, is_action
from console.mesh import button, outcome, states_shown

pytestmark = pytest.mark.full


def test_with_the_worker_stopped_each_action_is_pending_until_it_is_back(mesh, visit, windows):
    actions = [make(mesh) for make in EVERY]
    mesh.stop_worker()
    for action in actions:
        windows.close()
        page = visit(action.address)
        action.prepare(page).click()
        outcome(page, "pending" if action.needs_a_worker else "done")
        possible = {"sending", "pending"} | (set() if action.needs_a_worker else {"done"})
        assert states_shown(page) <= possible, action

    # Someone else sees them all.
    other = visit("activity")
    outcomes = other.locator("td[data-title=Outcome] .badge")
    expect(outcomes.filter(has_text="pending")).to_have_count(
        sum(each.needs_a_worker for each in actions)
    )
    mesh.start_worker()
    expect(outcomes.filter(has_text="pending")).to_have_count(0)
    assert set(outcomes.all_inner_texts()[: len(actions)]) == {"done"}
    outcome(page, "done")
    for action in actions:
        assert_happened(action)


@pytest.mark.parametrize("make", EVERY)
def test_after_a_lost_connection_sending_again_acts_once(make, mesh, visit):
    action = make(mesh)
    page, keys = visit(action.address), []

    def lose_it(route):
        """The first try never arrives, the second loses its answer, and the third is whole."""
        if not is_action(route.request):
            return (
                route.abort()
                if "audit?key" in route.request.url and len(keys) < 3
                else route.continue_()
            )
        keys.append(route.request.headers["idempotency-key"])
        if len(keys) == 2:
            route.fetch()
        return route.abort() if len(keys) < 3 else route.continue_()

    page.route("**/api/**", lose_it)
    action.prepare(page).click()
    assert "may not have been sent" in outcome(page, "unconfirmed")[1]
    assert action.count() == 0
    with page.expect_event("requestfailed", is_action):
        button(page, "Send again").click()
    assert_happened(action)
    assert states_shown(page) <= {"sending", "unconfirmed"}

    page.reload()
    button(page, "Send again").click()
    outcome(page, "done")
    assert_happened(action)
    assert (len(keys), len(set(keys)), "refused" in states_shown(page)) == (3, 1, False)
    assert len(mesh.api.get("/audit", key=keys[0])) == 1
