"""What counts as a wait, and how workers' reports of their tenants add up."""

from callmesh.protocol.reports import Standing, TenantLoad
from callmesh.views.backlog import HoldUp, Unread, UnreadRequest, backlogs_of
from callmesh.views.tenants import tenants_of


def test_a_call_that_is_put_off_waits_only_from_its_time():
    unread = Unread([UnreadRequest("desk", "note", 10, "a", None, "", not_before=500)])
    called = [(HoldUp("far", 500, "other"), 1)]
    assert backlogs_of(unread, called, (), now=100) == {}
    late = backlogs_of(unread, called, (), now=600)
    assert (late["note"].unread, late["note"].since, late["far"].since) == (1, 500, 500)


def test_tenants_are_summed_once_for_each_worker():
    def standing(worker, waiting, **more):
        load = TenantLoad(capability="c", tenant="t", running=1, waiting=waiting, **more)
        return Standing(worker=worker, runs={}, unserved={}, full=[], tenants=[load])

    (total,) = tenants_of([standing("a", 2), standing("a", 2), standing("b", 5, is_exact=False)])
    assert (total.running, total.waiting, total.is_exact) == (2, 7, False)
