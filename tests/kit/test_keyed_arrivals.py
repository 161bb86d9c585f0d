"""Messages for keyed runs that wait, because their key is not known when they come."""

import json

from callmesh.core import outside
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import AnswerTo
from callmesh.testing.blobs import MemoryBlobs
from kit.desk import Desk
from kit.parts import flow


def test_an_ask_that_every_partition_had_a_copy_of_hears_that_its_run_had_no_room(monkeypatch):
    monkeypatch.setattr("callmesh.core.workflow.signals.MAX_UNRECEIVED_SIGNALS", 1)

    async def workflow(ctx, _):
        await ctx.receive("go")

    desk = Desk(workflow, key=lambda text: "k", partitions=2)
    for answer_to in None, AnswerTo(id="ask", partition=0):
        signal = outside.new_signal(flow.name, "run", "unwanted", None)
        signal.answer_to = answer_to
        desk.steer(signal)
    desk.start("run")
    desk.signal("run")

    replies = {r.key: json.loads(r.value) for r in desk.log.read("test.replies")}
    assert replies[b"ask"]["failure"]["kind"] == "undeliverable"


def test_big_inputs_keep_their_order_if_the_history_is_read_again_while_they_load():
    async def workflow(ctx, _):
        return ctx.run_id

    desk = Desk(workflow, key=lambda text: "k")
    desk.stop()
    desk.log.blobs = blobs = MemoryBlobs()
    desk.take_over()
    host = desk.host
    for run_id in "first", "second":
        big = "x" * 1_000_000
        request = outside.new_request(flow, big, run_id, None, None, host.now, has_store=True)
        request.input = blobs._write(request.input, None).as_data()
        address = ReplyAddress(topic="test.replies", partition=0)
        server = host.directory.find(flow.name)
        desk.log.append([outside.request_record(desk.log.topics, server, request, address)])
    desk.turn()
    # A rebalance, after which the partition comes back with its memory.
    host.node.stop_serving()
    desk.stop()
    host.begin_reading([0])
    host.read(("state", 0))
    host.claim()
    host.cut_and_commit()
    host.node.serve(host.now)
    desk.turn()
    host.read(("history", 0))
    desk.work()

    assert desk.replies() == ["first", "second"]
