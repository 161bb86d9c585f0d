"""A workflow that kills its worker, among hundreds that do not."""

import pytest

from callmesh.core.outside import new_request, request_record
from callmesh.protocol.events import Event
from callmesh.testing.host import MemoryHost
from callmesh.testing.log import MemoryLog
from kit.parts import flow, serving

RUNS = 300


def serve(host, is_dead):
    """Returns the number of commits that the host made before it died or had nothing to do."""
    host.assign([0])
    host.node.serve(host.now)
    for commits in range(1, 10 * RUNS):
        host.take_effects()
        is_idle = host.node.commit_within is None
        host.cut_and_commit()
        if not host.poll_all() and is_idle:
            return commits
        host.node.take_turn(host.now, 10 * RUNS)
        if is_dead():
            host.crash()
            return commits
    raise AssertionError("the host never came to rest")


@pytest.mark.parametrize("deadly", ["0", "150", "299"])
def test_only_it_fails_and_the_rest_do_not_each_wait_for_a_commit(deadly):
    deaths = []

    async def workflow(ctx, text):
        if text == deadly:
            deaths.append(text)

    log, service = MemoryLog("test", 1), serving(workflow)
    first = MemoryHost(service, log, "first")
    first.register()
    first.follow_registry()
    server = first.directory.find(flow.name)
    requests = (new_request(flow, f"{n}", f"{n}", None, None, log.now) for n in range(RUNS))
    log.append(request_record(log.topics, server, request, None) for request in requests)

    commits = sum(
        serve(MemoryHost(service, log, f"{n}"), lambda n=n: len(deaths) > n) for n in range(9)
    )

    events = (Event.model_validate_json(record.value) for record in log.read(log.topics.events))
    endings = {e.call_id: e.failure and e.failure.kind for e in events if e.kind == "ended"}
    assert endings == {f"{n}": None for n in range(RUNS)} | {deadly: "crashed"}
    assert len(deaths) == 5
    assert commits < RUNS / 4
