"""A callee tells its caller when it only waits, so that the caller gives up its place."""

from callmesh import Capability, Service
from kit.fleet import Fleet

nested, echo = Capability("nested", str, str), Capability("echo", str, str)


def test_a_late_copy_of_no_longer_idle_does_not_take_the_place_that_the_callee_needs():
    service = Service("desk", max_active_runs=1)

    @service.workflow(nested)
    async def workflow(ctx, text):
        if text == "parent":
            return await ctx.call(nested, "child")
        await ctx.receive("a", str)
        await ctx.call(echo, "busy")
        return await ctx.receive("b", str)

    service.agent(echo)(lambda ctx, text: text)
    fleet = Fleet(service)
    worker = fleet.start().take_over()
    fleet.ask("parent", nested)
    fleet.run(3)
    (child_id,) = (event.call_id for event in fleet.events("started") if event.parent)
    fleet.signal(nested, child_id, "a")
    fleet.run(1)
    worker.finish("busy")
    fleet.run(3)
    replies = fleet.log.read(fleet.log.topics.of("desk", "replies"))
    fleet.log.append([record for record in replies if b'"idle":false' in record.value])
    fleet.run(1)
    fleet.signal(nested, child_id, "b")
    fleet.run(3)
    assert fleet.endings.get("parent", "open") is None
