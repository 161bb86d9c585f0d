"""Asks the workers how each tenant stands, no more often than they can afford."""

import asyncio
import time

from callmesh.kafka.inspector import Census, Inspector
from callmesh_gateway.waiting import on_kafka

# A census puts a query to every partition, so all viewers share one for this long.
_FRESH_SECONDS = 3.0


class CensusTaker:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._lock = asyncio.Lock()
        self._latest: tuple[float, Census] | None = None

    async def fresh(self) -> tuple[float, Census]:
        """When it was taken, and what it found."""
        async with self._lock:
            if self._latest is None or time.time() - self._latest[0] > _FRESH_SECONDS:
                census = await on_kafka(self._inspector.census)
                self._latest = time.time(), census
            return self._latest
