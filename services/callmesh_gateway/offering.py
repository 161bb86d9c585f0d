"""What the MCP and A2A servers share: which capabilities are offered, and a call with its news."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from fnmatch import fnmatchcase
from typing import Any

from pydantic_core import from_json
from starlette.exceptions import HTTPException

from callmesh.protocol.messages import Result
from callmesh.protocol.registry import Registration
from callmesh_gateway.access import User
from callmesh_gateway.actions import Asker
from callmesh_gateway.gateway import Gateway, Run, cancellation
from callmesh_gateway.viewers import FellBehind

_LOOK_AGAIN_SECONDS = 60.0


class Offering:
    def __init__(self, gateway: Gateway, patterns: Sequence[str]) -> None:
        self.gateway = gateway
        self._patterns = patterns
        self._cancellations: set[asyncio.Task[None]] = set()

    @property
    def offers(self) -> dict[str, Registration]:
        return {
            entry.capability: entry
            for entry in self.gateway.registry.directory.serving()
            if not entry.internal
            and any(fnmatchcase(entry.capability, pattern) for pattern in self._patterns)
        }

    async def ended(self, run: Run, tell: Callable[[str], Awaitable[Any]]) -> tuple[Run, Result]:
        """Waits for as long as the caller does. Thinking and tokens are not passed on."""
        with suppress(FellBehind, HTTPException):
            async with aclosing(self.gateway.events(run)) as batches:
                async for batch in batches:
                    for event in (
                        from_json(f.body) for f in batch if f.kind in ("progress", "asked")
                    ):
                        await tell(f"{event['capability']}: {event.get('text', '')}")
        while run.result is None:
            run = await self.gateway.ended(run, _LOOK_AGAIN_SECONDS)
        return run, await self.gateway.big_values.whole(run.result)

    async def cancel(self, user: User, run: Run) -> None:
        asker = Asker(user)
        await self.gateway.steer(asker, "cancel", run, lambda: cancellation(run, asker))

    def cancel_soon(self, user: User, run: Run) -> None:
        """For a task that is itself being cancelled, and can wait for nothing."""
        task = asyncio.create_task(self.cancel(user, run))
        self._cancellations.add(task)
        task.add_done_callback(self._cancellations.discard)
