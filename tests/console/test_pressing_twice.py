"""Every action, under a double click and from two windows."""

import pytest

from console.actions import EVERY, assert_happened, is_action
from console.mesh import outcome, states_shown
from on_kafka.rig import until

pytestmark = [pytest.mark.full, pytest.mark.parametrize("make", EVERY)]


def click_three_times(page, target):
    """A double click, and then a click of its own on whatever has come under the pointer."""
    target.click(trial=True)
    box = target.bounding_box()
    middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.dblclick(*middle, delay=40)
    page.mouse.click(*middle)


def test_a_double_click_acts_once(make, mesh, visit):
    action = make(mesh)
    page, sent = visit(action.address), []
    page.on("request", lambda request: is_action(request) and sent.append(request))
    first = action.fill_in(page)
    if action.confirm:
        first.dblclick(delay=40)
        first = page.get_by_role("dialog").get_by_role("button", name=action.confirm)
    click_three_times(page, first)
    outcome(page, "done")
    assert_happened(action)
    assert (len(sent), "refused" in states_shown(page)) == (1, False)


def test_two_windows_act_once_and_each_is_told(make, mesh, windows):
    action, held = make(mesh), []
    # On two gateways, so that no lock in one process can be what keeps them apart.
    pages = [windows.open(api, action.address) for api in (mesh.api, mesh.other_api)]
    for page in pages:
        page.route("**/api/**", lambda r: held.append(r) if is_action(r.request) else r.continue_())
    for target in [action.prepare(page) for page in pages]:
        target.click()
    until(lambda: pages[0].evaluate("0") or len(held) == 2, "both requests")
    for route in held:
        route.continue_()
    ends = sorted(outcome(page, "done", "refused")[0] for page in pages)
    if action.is_for_each_window:
        assert ends == ["done", "done"]
    elif action.may_be_done_twice:
        assert ends[0] == "done"
    else:
        assert ends == ["done", "refused"]
    assert_happened(action, 2 if action.is_for_each_window else 1)
