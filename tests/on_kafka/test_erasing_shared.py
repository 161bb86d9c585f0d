"""An erasure takes all of one subject's data and none of another's. A lost key takes nothing."""

import shutil

from callmesh.local.processes import stop_all
from on_kafka.private_rig import Private
from on_kafka.rig import until
from on_kafka.sharing import Parcel, hand_on, hold, route

BIG = "." * 1_000_000


async def test_runs_that_shared_a_value_with_an_erased_subject_go_on(rig):
    private = Private(rig)
    (worker,) = private.start("depot", module="sharing")
    shared = Parcel(who="ada", to="bob", text="for both" + BIG)
    async with private.client() as client:
        await client.call(hand_on, shared)
        assert (await client.call(route, Parcel(who="ada", text="only hers"))).text == "+"
        until(lambda: rig.json("runs", "list", "--status", "waiting"))
        worker.kill()
        assert rig.json("erase", "ada")["open_runs"] == []
        private.start("depot", module="sharing")
        handed_on = client.handle("handed on")
        await handed_on.signal("go", None)
        assert await handed_on.result() == dict(shared)
        assert (await client.call(route, Parcel(who="bob", text="his"))).text == "++"
    assert private.places_decrypting_to("only hers", private.records(), with_disk=False) == set()
    rig.cli("erase", "bob")
    assert private.places_decrypting_to("for both", private.records(), with_disk=False) == set()


async def test_a_lost_data_key_stops_workers_and_sweeps_until_it_is_put_back(rig):
    private = Private(rig)
    workers = private.start("depot", module="sharing")
    keys, away = private.blobs / rig.namespace / "keys", rig.folder / "away"
    made_up = {"type": "request", "capability": "mirror", "call_id": "made up"}
    rig.produce(
        "depot.requests", made_up | {"data_key": "a" * 24, "input": {"who": "", "text": ""}}
    )
    async with private.client() as client:
        run = await client.start(hold, Parcel(who="ada", text=BIG))
        until(lambda: {r["status"] for r in rig.json("runs", "list")} == {"waiting", "completed"})
        stop_all(workers, 30)
        await run.signal("go", None)
        keys.rename(away)

        assert "is missing from" in rig.cli("blobs", "sweep", "--older-than=0", code=2).stderr
        for has_store in True, False:
            worker = private.spawn("depot", "sharing")
            until(lambda worker=worker: worker.poll() is not None)
            assert (worker.poll(), "is missing from" in worker.log_tail()) == (2, True)
            if has_store:
                shutil.rmtree(rig.folder / "state")
        away.rename(keys)
        private.start("depot", module="sharing")
        assert (await run.result()).text == BIG
    assert rig.read("dlq") == []
