"""Loads the big inputs of a worker's handlers, and bounds the memory that they take.

A call that cannot have its input now is `Unavailable`. Waiting in its slot would hold up the
agent's small calls, and use up its attempt's time.
"""

from callmesh.errors import StoreDown, Unavailable
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobRef, BlobStore, without_store
from callmesh.protocol.limits import MAX_BIG_BYTES_AT_ONCE

_RETRY_SECONDS = 1.0


class BigInputs:
    def __init__(self, store: BlobStore | None) -> None:
        self._store = store
        self._held: dict[str, int] = {}  # bytes, by execution

    async def load(self, execution: str, ref: BlobRef, what: str) -> Big:
        if self._store is None:
            raise without_store(what)
        if sum(self._held.values()) >= MAX_BIG_BYTES_AT_ONCE:
            raise Unavailable(
                "its worker is busy with other big values", retry_after=_RETRY_SECONDS
            )
        self._held[execution] = self._held.get(execution, 0) + ref.size
        try:
            return await self._store.load(ref)
        except StoreDown as error:
            raise Unavailable(str(error), retry_after=_RETRY_SECONDS) from None

    def release(self, execution: str) -> None:
        self._held.pop(execution, None)
