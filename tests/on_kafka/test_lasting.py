"""A client's delays, queries and answers to signals, across the death of a worker."""

import asyncio
import time

import pytest

from callmesh import CallFailed
from on_kafka.lasting import Tally, keyed_tally, tally
from on_kafka.private_rig import Private
from on_kafka.rig import PATIENCE

MARKER = "marker-7c1d"


@pytest.mark.parametrize(
    "encrypted", [True, pytest.param(False, marks=pytest.mark.full)], ids=["encrypted", "plain"]
)
async def test_they_go_on_after_a_kill(rig, encrypted):
    private = Private(rig, encrypted=encrypted)
    (worker,) = private.start("clock", module="lasting")
    add = "schedules", "add", "private", "note", f'"{MARKER}"', "--every=3600"
    await asyncio.to_thread(rig.cli, *add)
    async with private.client() as client, asyncio.timeout(PATIENCE):
        runs = [await client.start(each, Tally(name=MARKER)) for each in (tally, keyed_tally)]
        for run in runs:
            assert await run.query("seen") == []
            assert [await run.ask("add", n) for n in (1, 2, 3)] == [1, 3, 6]
        due = time.time() + 3
        later = [await client.start(e, Tally(name="b"), delay=3) for e in (tally, keyed_tally)]
        await asyncio.to_thread(rig.wait_for_status, later[-1].id, "waiting")

        worker.kill()
        asked = [asyncio.create_task(run.ask("add", 4)) for run in runs]
        private.spawn("clock", module="lasting")
        for run in later:
            assert await run.query("seen", timeout=None) == []
            assert time.time() >= due
        assert await asyncio.gather(*asked) == [10, 10]
        for run in runs:
            found = client.handle(run.id)
            assert await found.query() == {"seen": [1, 2, 3, 4], "name": MARKER}
            with pytest.raises(CallFailed, match="it is negative"):
                await found.ask("add", -1)
            assert await run.ask("add", 0) == "done"
            assert await run.result() == [1, 2, 3, 4]
            with pytest.raises(CallFailed, match="has ended"):
                await run.query("seen")

    assert rig.json("schedules", "show", "private")["input"] == MARKER
    assert rig.json("dlq", "list") == []
    for topic in "replies", "clock.control", "clock.state":
        is_in_clear = any(MARKER.encode() in (each.value() or b"") for each in rig.read(topic))
        assert is_in_clear != encrypted
