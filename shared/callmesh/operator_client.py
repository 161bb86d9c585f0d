"""What the gateway needs from a client, beyond its public API.

This is the only module through which the gateway depends on the library's private attributes. It
is not exported, and can change in any release.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

from callmesh.client import Client
from callmesh.core.outside import new_id, new_query
from callmesh.core.state.directory import Directory
from callmesh.handle import Handle
from callmesh.kafka.inspector import Inspector, Located
from callmesh.protocol.messages import Answer, AnswerTo, Outcome, ScheduleCommand, Signal
from callmesh.protocol.records import Record
from callmesh.settings import Settings
from callmesh.views.questions import QuestionView
from callmesh.views.schedules import ScheduleView

_QUERY_PAUSE_SECONDS = 0.25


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

    def schedule_record(self, view: ScheduleView, command: ScheduleCommand) -> Record:
        """It has a reply address, without which a refusal would become a dead letter."""
        return self.client._prepare_command(view.service, view.partition, command)[0]

    def expect_answer(self, signal: Signal) -> asyncio.Future[Outcome]:
        """Makes the signal ask for an answer, and gives the run's reply to come."""
        signal.answer_to = self._new_answer_to()
        return self.client._expect(signal.capability, signal.answer_to.id)

    async def query(self, place: Located, name: str | None, seconds: float) -> Outcome:
        """As `Handle.query`, but it gives the whole reply, which says whether it has a secret."""
        handle: Handle[Any] = self.client.handle(place.call_id)
        handle._place, why = place, "no worker has answered"
        query = new_query(place.capability, place.call_id, name, self._new_answer_to())
        try:
            async with asyncio.timeout(seconds):
                while (
                    failure := (reply := await handle._put(query)).failure
                ) and failure.retryable:
                    why = failure.message
                    await asyncio.sleep(_QUERY_PAUSE_SECONDS)
        except TimeoutError:
            raise TimeoutError(f"run {handle.id} gave no answer in {seconds:g} s: {why}") from None
        return reply

    def _new_answer_to(self) -> AnswerTo:
        return AnswerTo(id=new_id(), partition=self.client._replies.partition)


def last_heard(directory: Directory) -> dict[str, float]:
    """The timestamp of each service's latest heartbeat or registration."""
    return {service: record.timestamp for service, record in directory._last_heard.items()}
