"""Undoes work in reverse dependency order, for sagas and plans."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from callmesh import CallFailed, Retry, WorkflowContext
from callmesh.patterns._steps import Named, name_of

_NEVER_DROPPED = Retry(attempts=5, on_exhausted="hold")


@dataclass(frozen=True)
class Undo:
    """`after` names the work that this work came after, and so must be undone before."""

    capability: Named | None
    value: Any
    after: Collection[str]


async def undo_all(
    ctx: WorkflowContext,
    undos: Mapping[str, Undo],
    on_undone: Callable[[str], None] = lambda _: None,
) -> dict[str, CallFailed]:
    """Returns those that were not undone, which happens when an operator discards a held undo."""
    failed: dict[str, CallFailed] = {}
    finished = {name: asyncio.Event() for name in undos}

    async def undo(name: str, own: Undo) -> None:
        for other, later in undos.items():
            if name in later.after:
                await finished[other].wait()
        try:
            if own.capability is not None:
                # By name, so that even an input of the wrong type is held, and not raised here.
                await ctx.call(
                    name_of(own.capability), own.value, timeout=None, retry=_NEVER_DROPPED
                )
                on_undone(name)
        except CallFailed as failure:
            failed[name] = failure
        finished[name].set()

    with ctx.unbudgeted():
        await asyncio.gather(*(undo(name, own) for name, own in undos.items()))
    if any(own.capability is not None for own in undos.values()):
        ctx.seal()
    return failed
