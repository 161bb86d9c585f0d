"""What one ticket of the benchmark costs its workers, in counts that no noise can change.

The kit commits after every turn, so it writes each row that a busy worker might never write.
"""

import sys
from collections import Counter
from contextlib import contextmanager

import pytest

from benchmarks.side_by_side import services, workload
from callmesh.testing import Mesh

TICKETS = 40
KINDS = {
    "SchemaSerializer.to_json": "encodings",
    "SchemaSerializer.to_python": "encodings",
    "to_json": "encodings",
    "SchemaValidator.validate_json": "validations",
    "SchemaValidator.validate_python": "validations",
    "from_json": "parses",
    "openssl_sha256": "digests",
}
COUNTED = "encodings", "validations", "parses", "digests", "records"
# Lower a figure when a change lowers the count. To raise one is to make every call dearer.
COSTS = {
    "six_default": (78, 43, 11, 16, 68),
    "six_read_only": (78, 43, 11, 18, 68),
    "one_default": (48, 33, 11, 16, 43),
    "one_read_only": (48, 33, 11, 18, 43),
}


@contextmanager
def counting(counts):
    def on_event(frame, event, function):
        if event == "c_call" and (kind := KINDS.get(function.__qualname__)):
            counts[kind] += 1

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("mode", COSTS)
async def test_a_ticket_costs_no_more_than_it_did(mode):
    counts, tickets = Counter(), [f"{number:1024}" for number in range(TICKETS)]
    async with Mesh(*services.MESHES[mode]) as mesh:
        await mesh.call(services.triage, services.Work(inputs=["the first"], seconds=0))
        before = len(mesh._log.in_order)
        works = (services.Work(inputs=[ticket], seconds=0) for ticket in tickets)
        runs = [await mesh.start(services.triage, work) for work in works]
        with counting(counts):
            await mesh.advance()
        counts["records"] = len(mesh._log.in_order) - before
        assert [await run.result() for run in runs] == list(map(workload.expected, tickets))
    each = {kind: round(counts[kind] / TICKETS) for kind in COUNTED}
    assert each == dict(zip(COUNTED, COSTS[mode], strict=True))
