"""The big values of one attempt at a call: its output, and its steps' results."""

import asyncio

from callmesh.errors import StoreDown
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobRef, BlobStore, is_reference, reference_in, without_store
from callmesh.protocol.values import Json

_RETRY_SECONDS = 1.0


class CallBlobs:
    """It waits for a store that is down, as the handler has done work that a retry would lose."""

    __slots__ = ("_data_key", "_known", "_store")

    def __init__(self, store: BlobStore | None, data_key: str | None) -> None:
        self._store = store
        self._data_key = data_key
        self._known: dict[str, BlobRef] = {}  # by digest: the call's rows name them already

    @property
    def has_store(self) -> bool:
        return self._store is not None

    def note(self, ref: BlobRef) -> BlobRef:
        self._known[ref.digest] = ref
        return ref

    async def saved(self, value: Json | Big) -> Json:
        """As a record holds it."""
        if isinstance(value, Json):
            return value
        if self._store is None:
            raise without_store("a value")
        ref = await self._store.save(value, self._data_key, self._known)
        return Json.of(self.note(ref).as_data())

    async def loaded(self, value: Json, what: str) -> Json | Big:
        """Raises `BlobLost`."""
        if not is_reference(value.data):
            return value
        if self._store is None:
            raise without_store(what)
        while True:
            try:
                return await self._store.load(self.note(reference_in(value.data)))
            except StoreDown:
                await asyncio.sleep(_RETRY_SECONDS)
