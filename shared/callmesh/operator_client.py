"""What the gateway needs from a client, beyond its public API.

This is the only module through which the gateway depends on the library's private attributes. It
is not exported, and can change in any release.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

from callmesh.client import Client, Handle
from callmesh.core.state.directory import Directory
from callmesh.kafka.inspector import Inspector, Located
from callmesh.protocol.messages import Addressed
from callmesh.protocol.records import Record
from callmesh.settings import Settings


class OperatorClient:
    """An open client, for a program that keeps its own index of where runs are."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.inspector: Inspector = client._inspector

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings) -> AsyncIterator[Self]:
        async with Client._from(settings) as client:
            yield cls(client)

    async def send(self, record: Record) -> None:
        """Returns once Kafka has the record."""
        await self.client._send(record)

    def handle_at(self, place: Located) -> Handle[Any]:
        """A handle that need not search Kafka for its run."""
        handle = self.client.handle(place.call_id, place.capability)
        handle._place = place
        return handle

    async def send_control(self, handle: Handle[Any], message: Addressed) -> None:
        """Sends a message for which a handle has no method, to the partition that owns its run."""
        await handle._steer(await handle._locate(), message)


def last_heard(directory: Directory) -> dict[str, float]:
    """The timestamp of each service's latest heartbeat or registration."""
    return {service: record.timestamp for service, record in directory._last_heard.items()}
