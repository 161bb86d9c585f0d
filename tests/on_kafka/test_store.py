"""Real workers and their disks, and finding runs with and without them."""

import json
import shutil

from on_kafka.rig import PATIENCE, until


def stop(worker):
    worker.terminate()
    assert worker.wait(PATIENCE) == 0


def test_a_worker_uses_its_disk_and_does_without_one_that_is_damaged_or_gone(rig):
    rig.env["CALLMESH_STATE_DIR"] = str(disk := rig.folder / "disk")
    _, worker = rig.start("agents", "supervisor")
    rig.submit("ended", "once")
    for name in "abc":
        rig.submit(name, "receive go")
        rig.wait_for_status(name, "waiting")

    def damage():
        for file in [*disk.glob("*.supervisor.0/*/MANIFEST-*")]:
            file.write_bytes(b"?" * file.stat().st_size)

    for number, (name, harm, said) in enumerate(
        [
            ("a", lambda: None, "(0 records read"),
            ("b", damage, "is built again from Kafka"),
            ("c", lambda: shutil.rmtree(next(disk.glob("*.supervisor.0"))), "records read"),
        ]
    ):
        stop(worker)
        harm()
        worker = rig.start("supervisor")
        assert said in worker.log_tail(20)
        rig.submit("ended", "once")
        rig.cli("runs", "signal", name, "go", '"now"')
        assert rig.results(number + 2)[name]["output"] == ["now"]
    assert len(rig.effects("once")) == 1


def test_a_full_disk_stops_a_worker_in_good_order_and_loses_nothing(rig):
    # With no agents yet, the runs stay open for long enough to reach the store.
    worker = rig.spawn("worker", "on_kafka.full_disk:supervisor")
    rig.wait_for_log(worker, "serving partitions")
    rig.open_gate("full")
    until((rig.folder / "limited").exists)
    for number in range(20):
        rig.submit(f"t{number}", f"{number} " + "x" * 20_000)
    assert worker.wait(PATIENCE) == 2
    assert "is full. Nothing is lost" in worker.log_tail(1)
    owners = {r.partition(): r.value() for r in rig.read("supervisor.state") if r.key() == b"owner"}
    assert [json.loads(owner)["released"] for owner in owners.values()] == [True, True]

    rig.start("agents", "supervisor")
    assert {result["status"] for result in rig.results(20).values()} == {"completed"}
    assert (len(rig.effects()), rig.read("dlq")) == (20, [])


async def test_runs_are_found_and_paged_alike_by_the_workers_and_from_the_topics(rig):
    workers = rig.start("agents", "supervisor")
    for number in range(7):
        rig.submit(f"t{number}", "receive go" if number == 3 else f"step {number}")
    results = rig.results(6)
    rig.wait_for_status("t3", "waiting")

    async def look():
        pages, before = [], ()
        while page := rig.json("runs", "list", "--limit=3", *before):
            pages, before = [*page, *pages], ("--before", page[0]["run_id"])
        assert pages == rig.json("runs", "list")
        async with rig.client() as client:
            assert await client.handle(results["t5"]["run_id"]).result() == ["STEP 5"]
        return pages, rig.json("runs", "show", "t5")

    def queries():
        return sum(b'"query"' in record.value() for record in rig.read("supervisor.control"))

    asked = queries()
    listed, shown = await look()
    assert sorted(run["key"] for run in listed) == [f"t{number}" for number in range(7)]
    assert [call["capability"] for call in shown["tree"]["calls"]] == ["act"]
    assert queries() > asked
    assert not any(b"receive go" in record.value() for record in rig.read("replies"))

    for worker in workers:
        stop(worker)
    asked = queries()
    assert await look() == (listed, shown)
    assert queries() == asked


async def test_a_secret_in_an_output_is_read_from_the_table_and_never_reported(rig):
    rig.start("vault")
    rig.produce("users", b'"ada"')
    rig.wait_for("vault.history", 1)
    (run,) = rig.json("runs", "list")
    assert rig.json("runs", "show", run["run_id"])["result"]["output"] == "[secret]"
    assert rig.json("runs", "result", run["run_id"])["output"] == "ada's password"
    async with rig.client() as client:
        assert await client.handle(run["run_id"]).result() == "ada's password"
    assert not any(b"password" in record.value() for record in rig.read("replies"))
