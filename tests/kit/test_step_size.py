"""However a step uses its limits, its transaction stays within the stated bound."""

import asyncio

import pytest
from pydantic import BaseModel

from callmesh import CallFailed, Capability
from callmesh.testing import Mesh
from callmesh.testing.host import MemoryHost
from kit.parts import flow, serving

STATED_BYTES = 56_000_000


class Padded(BaseModel):
    text: str = "x" * 800_000


take, take_padded = Capability("take", str, int), Capability("take_padded", Padded, int)


@pytest.fixture
def largest(monkeypatch):
    """Gives the size of the largest transaction so far."""
    sizes, commit = [], MemoryHost.commit

    def measured(host, transaction):
        if host.service.name == "supervisor":
            sizes.append(sum(record.size for record in host.records_of(transaction)))
        return commit(host, transaction)

    monkeypatch.setattr(MemoryHost, "commit", measured)
    return lambda: max(sizes)


async def test_the_most_calls_with_the_most_input_all_go_out_in_order(largest):
    delays = []

    async def fan_out(ctx, _):
        for _ in range(1000):
            ctx.progress("x" * 16_000, data="x" * 100_000)
        texts = [f"{number:04}" + '"' * 3190 for number in range(5000)]
        return sum(
            await asyncio.gather(*(ctx.call(take, t, on_delay=delays.append) for t in texts))
        )

    async with Mesh(serving(fan_out)) as mesh:
        mesh.replace(take, lambda ctx, text: 1)
        assert await mesh.call(flow, "") == 5000
        assert [int(text[:4]) for text in mesh.requests(take)] == list(range(5000))
    assert not delays
    assert 32_000_000 < largest() < STATED_BYTES


@pytest.mark.parametrize(
    "make",
    [
        lambda ctx: ctx.call(take, "🙂" * 200_000),
        lambda ctx: ctx.call(take_padded, Padded()),
        lambda ctx: ctx.ask("x" * 16_000, bool, context="x" * 780_000),
    ],
    ids=["wide characters", "defaults", "questions"],
)
async def test_the_limit_counts_the_bytes_that_are_written(make, largest):
    async def fan_out(ctx, _):
        await asyncio.gather(*(make(ctx) for _ in range(41)))

    async with Mesh(serving(fan_out)) as mesh:
        with pytest.raises(CallFailed, match="bytes of input at once; the limit is 32,000,000"):
            await mesh.call(flow, "")
    assert largest() < STATED_BYTES
