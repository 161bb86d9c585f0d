"""Steps that are undone if the work as a whole fails, or is cancelled."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, Self, TypeVar, Unpack

from callmesh import CallFailed, CallOptions, Capability, TerminalError, WorkflowContext
from callmesh.errors import ContinuesAsNew
from callmesh.patterns._steps import Named, name_of
from callmesh.patterns._undoing import Undo, undo_all

In = TypeVar("In")
Out = TypeVar("Out")


class Saga:
    """Use it as `async with Saga(ctx) as saga`. Any exception that leaves the block undoes it.

    A step depends on those that had ended when it began, and is undone before them. An undo that
    fails is held with a dead letter, and the run waits for its redrive.
    """

    def __init__(self, ctx: WorkflowContext) -> None:
        self._ctx = ctx
        self._numbers = itertools.count(1)
        self._open: list[asyncio.Event] = []
        self._undos: dict[str, Undo] = {}
        self._is_over = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._is_over = True
        if isinstance(error, BaseExceptionGroup):
            _, error = error.split(ContinuesAsNew)
        # GeneratorExit is only the run leaving memory, to be replayed later.
        if not isinstance(error, GeneratorExit | ContinuesAsNew | None):
            await self._ctx.uninterrupted(self._undo())

    async def call(
        self,
        capability: Capability[In, Out] | str,
        value: In,
        *,
        undo: Named | None = None,
        undo_with: Callable[[Out | None], Any] | None = None,
        **options: Unpack[CallOptions],
    ) -> Out:
        """As `ctx.call`, but it is never cancelled: its undo could then overtake it.

        `undo` gets the same `value`, or `undo_with(output)`. A call that fails and may have
        happened is undone too, with an output of None, so an undo must allow for nothing to undo.
        """
        if self._is_over:
            raise asyncio.CancelledError("the saga is over")
        name, after, settled = str(next(self._numbers)), set(self._undos), asyncio.Event()
        self._open.append(settled)

        def keep(output: Out | None) -> None:
            try:
                given = value if undo_with is None else undo_with(output)
            except Exception as error:
                # The undo then has no valid input, so it is held for someone to see to.
                self._ctx.progress(f"undo_with failed for {name_of(capability)}: {error!r}")
                given = None
            self._undos[name] = Undo(undo, given, after)

        async def step() -> Out:
            try:
                output: Out = await self._ctx.call(capability, value, **options)
            except Exception as error:
                if not isinstance(error, CallFailed) or error.may_have_happened:
                    keep(None)
                raise
            else:
                keep(output)
                return output
            finally:
                settled.set()

        return await self._ctx.uninterrupted(step())

    async def _undo(self) -> None:
        for settled in self._open:
            await settled.wait()
        self._ctx.progress("undoing")
        if failed := await undo_all(self._ctx, self._undos):
            raise TerminalError(f"a step was not undone: {next(iter(failed.values()))}")
