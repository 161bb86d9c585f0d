"""Faust's transport, on confluent-kafka.

Faust's own drivers cannot put a timer's writes, outgoing records and offsets in one fenced
transaction. So this one only delivers records; the host does all writing and committing.
"""

import asyncio
from collections.abc import Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn, cast

import faust
from faust.transport import base
from faust.types import TP
from faust.types.tuples import ConsumerMessage

from callmesh.kafka.clients import record_of
from callmesh.kafka.host import Host
from callmesh.kafka.membership import Assignment, Evicted, Membership
from callmesh.protocol.records import Place, Record

_CROWDED_WAIT_SECONDS = 0.005


def _unused(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("callmesh's host owns offsets and topics; Faust must not")


class Poll(ConsumerMessage):
    """One poll's input records as one message, as Faust's stream has a fixed cost per message."""

    def __init__(self, records: list[Record], generation_id: int) -> None:
        first = records[0]  # Faust routes a message by its topic and partition
        super().__init__(
            topic=first.topic,
            partition=first.partition or 0,
            offset=first.offset,
            timestamp=first.timestamp,
            timestamp_type=0,
            headers=None,
            key=None,
            value=b"",
            checksum=None,
            generation_id=generation_id,
        )
        self.records = records
        self.taken = asyncio.Event()


class Consumer(base.Consumer):
    app: "HostedApp"

    # Faust's fetcher and its recovery would call these. Neither runs.
    _commit = _getmany = _new_topicpartition = _seek = _to_message = _unused
    create_topic = earliest_offsets = highwater = highwaters = key_partition = _unused
    position = seek_to_committed = seek_wait = topic_partitions = _unused

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.current: Assignment | None = None
        self._ready: tuple[Assignment, Mapping[Place, int]] | None = None
        self._thread = ThreadPoolExecutor(1, "poll")
        self._membership: Membership | None = None
        self._taking_over: asyncio.Task[None] | None = None
        self._interrupted: Assignment | None = None
        self._leaving = False

    async def subscribe(self, topics: Iterable[str]) -> None:
        host = self.app.host
        self._membership = Membership(
            host.connection.clients,
            list(topics),
            on_assigned=lambda assignment: self._on_loop(self._assigned(assignment)),
            on_revoked=lambda: self._on_loop(self._revoked()),
            on_lost=lambda: self._on_loop(self._lost()),
        )
        host.on_recovery = self._interrupt
        self.add_future(self._poll_forever(self._membership))

    def assignment(self) -> set[TP]:
        return {TP(*place) for place in self.current.places} if self.current else set()

    def fetch_from(self, assignment: Assignment, offsets: Mapping[Place, int]) -> None:
        self._ready = assignment, offsets

    async def leave(self) -> None:
        self._leaving = True
        if self._membership is not None:
            await self.loop.run_in_executor(self._thread, self._membership.close)

    async def _poll_forever(self, membership: Membership) -> None:
        try:
            await self._poll_until_leaving(membership)
        except Exception as error:  # while it starts, Faust would only wait
            self.app.host.fail(error)

    async def _poll_until_leaving(self, membership: Membership) -> None:
        host = self.app.host
        while not self._leaving:
            if interrupted := self._interrupted:
                self._interrupted = None
                await self.loop.run_in_executor(self._thread, membership.take_again, interrupted)
                continue
            polled = await self.loop.run_in_executor(
                self._thread, membership.poll, self._ready, host.paused_places
            )
            if self._leaving:
                return
            if polled.messages:
                records = list(map(record_of, polled.messages))
                host.note_poll(records)
                await self._hand_over(await host.storage_work.opened(records))
            if polled.messages or polled.at_end:
                host.on_polled(polled.at_end)
            while not (host.node.wants_records or self._leaving or self._interrupted):  # noqa: ASYNC110
                await asyncio.sleep(_CROWDED_WAIT_SECONDS)

    async def _hand_over(self, records: list[Record]) -> None:
        """Returns when the stream is empty again, so a rebalance never finds a record in it."""
        host, inputs = self.app.host, []
        for record in records:
            if record.topic in host.connection.inputs:
                inputs.append(record)
            else:  # a call waits on it, and the stream would add a tenth to each hop
                host.node.on_record(record)
        if inputs:
            poll = Poll(inputs, self.app.consumer_generation_id)
            await self.callback(poll)
            await poll.taken.wait()

    def _on_loop(self, step: Coroutine[Any, Any, None]) -> None:
        """Holds the polling thread, and with it the rebalance, until the step is done."""
        asyncio.run_coroutine_threadsafe(step, self.loop).result()

    async def _assigned(self, assignment: Assignment) -> None:
        self.current = assignment
        self.app.on_rebalance_start()
        self.app.consumer_generation_id += 1
        # In a task of its own, so that polling goes on through a long restore.
        self._taking_over = asyncio.create_task(
            self.on_partitions_assigned(self.assignment(), self.app.consumer_generation_id)
        )

    def _interrupt(self) -> None:
        """The host has begun to recover, and must take over again whatever it still owns."""
        if self._taking_over is not None:
            self._taking_over.cancel()
        self._interrupted = self.current

    async def _lost(self) -> None:
        self.app.host.recover(Evicted())

    async def _revoked(self) -> None:
        if self._taking_over is not None:
            self._taking_over.cancel()
            with suppress(asyncio.CancelledError):
                await self._taking_over
        await self.app.host.let_go()
        await self.on_partitions_revoked(self.assignment())
        self.current = self._ready = None

    async def commit(self, *_: Any, **__: Any) -> bool:
        return False

    async def wait_empty(self) -> None:
        pass

    async def verify_all_partitions_active(self) -> None:
        pass

    async def on_stop(self) -> None:
        pass

    def close(self) -> None:
        pass


class HostedApp(faust.App):
    """What the transport and the table manager need of the worker's app."""

    host: Host

    @property
    def group(self) -> Consumer:
        return cast(Consumer, self.consumer)


class Producer(base.Producer):
    """Faust wants one. Nothing is sent through it."""

    async def on_start(self) -> None:
        pass

    async def flush(self) -> None:
        pass

    def supports_headers(self) -> bool:
        return True


class Transport(base.Transport):
    Consumer = Consumer
    Producer = Producer
    driver_version = "confluent-kafka"
