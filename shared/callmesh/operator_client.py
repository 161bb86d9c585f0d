"""What the gateway needs from a client, beyond its public API.

This is the only module through which the gateway depends on the library's private attributes. It
is not exported, and can change in any release.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from callmesh.client import Client
from callmesh.core.state.directory import Directory
from callmesh.kafka.inspector import Inspector
from callmesh.protocol.messages import Answer, Outcome
from callmesh.protocol.records import Record
from callmesh.settings import Settings
from callmesh.views.questions import QuestionView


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

    def prepare_answer(
        self, view: QuestionView, answer: Answer
    ) -> tuple[Record, asyncio.Future[Outcome]]:
        """The record to send, and the worker's reply to come."""
        return self.client._prepare_command(view.service, view.partition, answer)


def last_heard(directory: Directory) -> dict[str, float]:
    """The timestamp of each service's latest heartbeat or registration."""
    return {service: record.timestamp for service, record in directory._last_heard.items()}
