"""Does what the core asks of the blob store. Everything here runs on the event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import chain
from typing import Any, NoReturn

from callmesh.core.node.node import Transaction
from callmesh.core.state.effects import Effects, Filing, Transfer
from callmesh.core.state.transfers import Transferred
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobLost
from callmesh.protocol.records import Record
from callmesh.storage.blobs import Blobs
from callmesh.storage.data_keys import DataKeys, NewKey
from callmesh.storage.outage import patiently
from callmesh.storage.storage import Storage

_PURGE_AFTER_SECONDS = 5.0  # the local store has had the deletions by then
_SECONDS_BETWEEN_PURGES = 600.0  # each rewrites all of it


class StorageWork:
    """`purge` has the local store drop what was deleted from it. It blocks."""

    def __init__(
        self,
        storage: Storage,
        on_transferred: Callable[[int, Transferred], None],
        purge: Callable[[], None],
        fail: Callable[[BaseException], NoReturn],
    ) -> None:
        self._storage = storage
        self._on_transferred = on_transferred
        self._purge = purge
        self._fail = fail
        self._tasks: set[asyncio.Task[None]] = set()
        self._filings: list[asyncio.Task[None]] = []  # since the last cut
        self._is_purge_due = False
        self._purging: asyncio.Task[None] | None = None
        if storage.blobs:
            storage.blobs.on_missing_key = fail

    def carry_out(self, effects: Effects) -> None:
        if keys := self._storage.data_keys:
            for filing in effects.filings:
                self._filings.append(self._start(_file(keys, keys.make(filing.data_key), filing)))
            for data_key in effects.erased:
                keys.note_erased(data_key)
                self._purge_soon()
            for data_key in effects.to_erase:
                self._start(keys.patiently(partial(keys.erase_one, data_key)))
        if blobs := self._storage.blobs:
            for transfer in effects.transfers:
                self._start(self._transfer(blobs, transfer))

    async def prepare(self, transaction: Transaction) -> None:
        """Call it at the cut. It waits until the store has its new keys, and we have its others."""
        if self._storage.data_keys is None:
            return
        filings, self._filings = self._filings, []
        if filings:
            await asyncio.wait(filings)
        records = chain(transaction.records, transaction.events)
        values = chain(transaction.rows.values(), (record.value for record in records))
        await self._storage.fetch_keys(self._storage.cipher.keys_to_seal(values))

    async def opened(self, records: list[Record]) -> list[Record]:
        await self._storage.fetch_keys(self._storage.cipher.keys_to_open(records))
        return [self._storage.cipher.open(record, strict=True) for record in records]

    async def _transfer(self, blobs: Blobs, transfer: Transfer) -> None:
        result: Transferred
        if isinstance(transfer.what, Big):
            result = await blobs.save(transfer.what, transfer.data_key, {})
        else:
            try:
                result = await patiently(partial(blobs.load, transfer.what))
            except BlobLost as error:
                result = error
        self._on_transferred(transfer.number, result)

    def _purge_soon(self) -> None:
        self._is_purge_due = True
        if self._purging is None or self._purging.done():
            self._purging = self._start(self._purge_while_due())

    async def _purge_while_due(self) -> None:
        while self._is_purge_due:
            self._is_purge_due = False
            await asyncio.sleep(_PURGE_AFTER_SECONDS)
            await asyncio.to_thread(self._purge)
            await asyncio.sleep(_SECONDS_BETWEEN_PURGES)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)


async def _file(keys: DataKeys, key: NewKey, filing: Filing) -> None:
    """The key goes first, and only once. Written again, it could undo an erasure."""
    await keys.patiently(partial(keys.store, key))
    if filing.other_key:
        await keys.patiently(partial(keys.file, filing.subject or key.id, filing.other_key))
    if filing.subject:
        await keys.patiently(partial(keys.file, filing.subject, key.id))
