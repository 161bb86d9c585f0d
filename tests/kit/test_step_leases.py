"""Steps of a handler that has outlived its worker's hold on the partition."""

from callmesh.protocol.messages import Request
from callmesh.protocol.records import Record
from kit.fleet import Fleet, tools


def begun():
    fleet = Fleet(tools())
    first = fleet.start().take_over()
    fleet.ask("x")
    fleet.run()
    return fleet, first


def test_a_handler_goes_on_taking_steps_after_its_partition_has_moved():
    fleet, first = begun()
    first.take_step("x", "a")
    fleet.run()
    first.let_go()
    second = fleet.start().take_over()
    first.take_step("x", "b")
    fleet.run()
    assert (first.kept["x"], fleet.starts["x"]) == (2, 1)
    first.die()
    fleet.run(10)
    assert second.steps_of("x") == ["a", "b"]


def test_a_step_that_is_rolled_back_is_written_again():
    fleet, first = begun()
    first.commits_hang = True
    first.take_step("x", "a")
    fleet.run()
    assert first.kept["x"] == 0
    first.recover()
    fleet.run()
    assert first.kept["x"] == 0
    first.take_over()
    fleet.run(2)
    assert (first.kept["x"], fleet.starts["x"]) == (1, 1)


def test_the_steps_of_two_executions_are_never_mixed():
    fleet, first = begun()
    first.let_go()
    first.is_stalled = True
    second = fleet.start().take_over()
    fleet.run(10)
    second.take_step("x", "second's")
    fleet.run()
    first.is_stalled = False
    first.take_step("x", "first's")
    first.take_step("x", "first's next")
    fleet.run(3)
    assert (first.kept["x"], second.kept["x"]) == (0, 1)
    second.die()
    third = fleet.start().take_over()
    fleet.run(20)
    assert (first.stopped, third.steps_of("x")) == (["x"], ["second's"])


def test_a_call_that_gets_further_is_not_blamed_for_deaths():
    fleet, worker = begun()
    for number in range(8):
        worker.take_step("x", str(number))
        fleet.run()
        worker.die()
        worker = fleet.start().take_over()
        assert fleet.run(15, until=lambda worker=worker: "x" in worker.running)
    assert len(worker.steps_of("x")) == 8


def test_a_call_that_kills_its_worker_after_each_new_step_is_stopped():
    fleet, worker = begun()
    while not fleet.endings:
        assert fleet.starts["x"] < 20
        worker.take_step("x", "one more")
        fleet.run()
        worker.die()
        worker = fleet.start().take_over()
        fleet.run(60, until=lambda worker=worker: "x" in worker.running)
    assert fleet.endings == {"x": "crashed"}


def test_a_later_try_does_not_begin_with_a_step_that_is_not_committed():
    fleet = Fleet(tools(attempt_timeout=1))
    worker = fleet.start().take_over()

    def send(attempt):
        request = Request(capability="work", call_id="x", input="x", parent="run", attempt=attempt)
        fleet.log.append(
            [Record(fleet.log.topics.of("tools", "requests"), 0, b"x", request.encode())]
        )

    send(1)
    fleet.run()
    worker.commits_hang = True
    worker.take_step("x", "charge")
    fleet.run(2)
    send(2)
    fleet.run()
    assert fleet.starts["x"] == 1
    worker.commits_hang = False
    fleet.run()
    assert (fleet.starts["x"], worker.steps_of("x")) == (2, ["charge"])
