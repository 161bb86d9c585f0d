"""The thread that a worker's commits run on, and how a commit in doubt is settled.

A commit that failed or hangs may yet land. If it landed after the worker had read its table again,
the worker would go on from rows that are not the latest. So the next producer takes the same
transactional id first, which ends that transaction one way or the other, and refuses all that the
old producer still sends.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from confluent_kafka import KafkaException

from callmesh.core.node.node import Transaction
from callmesh.core.state.table import Part
from callmesh.errors import BrokerUnreachable
from callmesh.kafka.committer import Committer
from callmesh.kafka.connection import Connection
from callmesh.kafka.link import Link
from callmesh.kafka.sender import Receipt

# Past each of the committer's own timeouts, because their errors say more.
MAX_COMMIT_SECONDS = 45
_RETRY_SECONDS = 0.5


class Abandoned(Exception):
    """The worker has begun to recover, and wants nothing more of this commit."""


class Writer:
    def __init__(self, connection: Connection) -> None:
        self._usual_timeout = connection.clients.transaction_seconds
        self.link = Link(self._usual_timeout)
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._committer = connection.first_committer
        self._thread = ThreadPoolExecutor(1, "commit")
        self._abandoned: asyncio.Future[None] = self._loop.create_future()

    async def write(
        self, transaction: Transaction, eager: Receipt, generation: Any
    ) -> dict[Part, int]:
        """Returns the offsets just past its rows."""
        size, abandoned = transaction.size, self._abandoned
        timeout, began = self.link.timeout_for(size), time.monotonic()
        commit = self._committer.commit, transaction, eager, generation, timeout
        writing = asyncio.wrap_future(self._thread.submit(*commit))
        # librdkafka can ignore its timeout when a coordinator dies. Its heartbeats would go on,
        # so this worker would keep its partitions, and hold up every rebalance.
        seconds = MAX_COMMIT_SECONDS + timeout - self._usual_timeout
        ends: list[asyncio.Future[Any]] = [writing, abandoned]
        await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        is_late = writing.cancel()
        if is_late or writing.exception():
            self.link.note_failure(size, timeout)
        if abandoned.done():
            raise Abandoned
        if is_late:
            raise BrokerUnreachable(f"a commit did not end within {seconds:.0f} s")
        written_up_to = writing.result()
        self.link.note_commit(size, time.monotonic() - began)
        return written_up_to

    def serve_log(self) -> None:
        """Between commits, or the log of an idle producer would pile up."""
        if not self._abandoned.done():
            self._thread.submit(self._committer.serve_log)

    def abandon(self) -> None:
        """Nothing can be written from now until `fence` has returned."""
        if not self._abandoned.done():
            self._abandoned.set_result(None)
            self._committer.is_abandoned = True
            self._thread.submit(self._committer.close)  # which can block
            self._thread.shutdown(wait=False)
            self._thread = ThreadPoolExecutor(1, "commit")

    async def fence(self) -> None:
        """Waits for as long as Kafka is away. It does nothing unless a commit was abandoned."""
        while self._abandoned.done():
            try:
                self._committer = await self._loop.run_in_executor(self._thread, self._successor)
            except (KafkaException, BrokerUnreachable):
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._abandoned = self._loop.create_future()

    def _successor(self) -> Committer:
        successor = self._connection.new_committer(self._committer.transactional_id)
        self._connection.destinations.check_own()
        return successor
