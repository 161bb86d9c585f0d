"""What happens to the records of input topics between the poll and the core.

Each waits until its topic is known to be the one that the worker began with. If the topic has a
format, the record is then decoded. A topic's records leave in the order in which they came: the
core commits the offset after each record that it takes, so one that was overtaken would be lost.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NoReturn

from callmesh.core.node.record_queue import RecordQueue
from callmesh.errors import BrokerUnreachable
from callmesh.kafka.connection import Connection
from callmesh.kafka.schemas.outage import Outage, RegistryDown
from callmesh.protocol.records import Record

# A topic that was made again may bring no record past our position, so an idle worker looks too.
_CHECK_SECONDS = 2.0
# Of one trip to a decoding thread. So the core gets the start of a backlog without delay.
_DECODING_SECONDS = 0.02
_DECODING_RECORDS = 200

OnReady = Callable[[list[Record]], None]


class InputStage:
    def __init__(
        self, connection: Connection, on_ready: OnReady, fail: Callable[[BaseException], NoReturn]
    ) -> None:
        self._connection = connection
        self._on_ready = on_ready
        self._fail = fail
        self._unchecked = RecordQueue()
        self._check_wanted = asyncio.Event()
        self._decoding = {
            topic: _Decoding(topic, decode, on_ready)
            for topic, decode in connection.formats.decoders.items()
        }

    def put(self, record: Record) -> None:
        self._unchecked.put(record)
        self._check_wanted.set()

    def clear(self) -> None:
        """Forgets every record, those on a thread too. Their next owner polls them again."""
        self._unchecked = RecordQueue()
        for each in self._decoding.values():
            each.clear()

    @property
    def crowded_topics(self) -> Collection[str]:
        """Those that must not be polled. That bounds each queue here."""
        if self._unchecked.crowded:
            return self._connection.inputs
        return [topic for topic, each in self._decoding.items() if each.waiting.crowded]

    @property
    def notes(self) -> list[str]:
        """For an operator."""
        paused = (topic for topic, each in self._decoding.items() if each.outage.is_on)
        return [f"{topic} is paused until the Schema Registry answers" for topic in paused]

    async def run_forever(self) -> NoReturn:
        decoding = (each.run_forever() for each in self._decoding.values())
        try:
            await asyncio.gather(self._check_forever(), *decoding)
        except Exception as error:
            self._fail(error)
        raise AssertionError("the input stage has ended")

    async def _check_forever(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        thread = ThreadPoolExecutor(1, "check")  # handlers can fill the loop's own pool
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._check_wanted.wait()
            self._check_wanted.clear()
            unchecked, fetched = self._unchecked, len(self._unchecked)
            try:
                found = await loop.run_in_executor(thread, self._connection.topic_ids.check)
            except BrokerUnreachable:
                continue  # the records wait, and a commit will report the outage
            if unchecked is self._unchecked:
                records = (unchecked.take() for _ in range(fetched))
                self._pass_on([record for record in records if record.topic in found])

    def _pass_on(self, records: list[Record]) -> None:
        plain = []
        for record in records:
            if decoding := self._decoding.get(record.topic):
                decoding.put(record)
            else:
                plain.append(record)
        self._on_ready(plain)


class _Decoding:
    """Of one topic, on a thread of its own, so that its wait for a schema holds up no other."""

    def __init__(self, topic: str, decode: Callable[[Record], Record], on_ready: OnReady) -> None:
        self.waiting = RecordQueue()
        self.outage = Outage(f"{topic} is paused", f"{topic} is read again")
        self._decode = decode
        self._on_ready = on_ready
        self._next: list[Record] = []  # taken from `waiting`, and not yet decoded
        self._has_work = asyncio.Event()

    def put(self, record: Record) -> None:
        self.waiting.put(record)
        self._has_work.set()

    def clear(self) -> None:
        self.waiting, self._next = RecordQueue(), []
        self.outage.forget()

    async def run_forever(self) -> NoReturn:
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "decode")
        while True:
            if not self._next:
                count = min(len(self.waiting), _DECODING_RECORDS)
                self._next = [self.waiting.take() for _ in range(count)]
            if not (records := self._next):
                self._has_work.clear()
                await self._has_work.wait()
                continue
            decoded, down = await loop.run_in_executor(thread, self._decode_some, records)
            if records is not self._next:
                continue  # they were forgotten meanwhile
            self._next = records[len(decoded) :]
            if decoded:
                self.outage.end()
                self._on_ready(decoded)
            if down is not None:
                await asyncio.sleep(self.outage.note(down))

    def _decode_some(self, records: list[Record]) -> tuple[list[Record], RegistryDown | None]:
        decoded, deadline = [], time.monotonic() + _DECODING_SECONDS
        for record in records:
            try:
                decoded.append(self._decode(record))
            except RegistryDown as down:
                return decoded, down
            if time.monotonic() > deadline:
                break
        return decoded, None
