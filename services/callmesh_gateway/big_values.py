"""Values that are too big for a record, on their way between callers and the blob store.

A reference is followed only if it is the whole of a run's input or output, or of an approval's
context, in a row that a worker wrote. A caller's JSON that looks like one never gets there as it
is: it is stored as a blob itself, and what is loaded from a blob is never followed further.

The library waits for a store that is down. A web server's caller is told instead.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException

from callmesh.errors import SetupError, StoreDown
from callmesh.protocol.any_size import write_any_size
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobLost, is_reference, reference_in, without_store
from callmesh.protocol.limits import MAX_BIG_VALUE_BYTES
from callmesh.protocol.messages import Failure, Result
from callmesh.protocol.secrets import masked
from callmesh.protocol.value_types import ANY
from callmesh.protocol.values import Json, check_json
from callmesh.storage.storage import Storage
from callmesh_gateway.allowance import Allowance
from callmesh_gateway.waiting import until

# Of a request's body, and of an output in an MCP, A2A or AG-UI message. Those are copied and parsed
# several times, unlike a download.
MAX_MESSAGE_BYTES = 16_000_000

_ROOM_SECONDS = 30.0
# Apart from the others, which a slow store would use up.
_THREADS = ThreadPoolExecutor(8, "store")


class BigValues:
    def __init__(self, storage: Storage) -> None:
        self.has_store = storage.blobs is not None
        self._storage = storage
        self._in_memory = Allowance(MAX_BIG_VALUE_BYTES)

    def written(self, value: Any, what: str) -> Json | Big:
        """Raises `BadValue` for JSON data that cannot be sent. It can take a while."""

        def write() -> Json:
            check_json(encoded := Json.of(value), what)
            return encoded

        return write_any_size(ANY, value, what, write, has_store=self.has_store)

    async def check_store(self) -> None:
        """Gives 503 if it does not answer."""
        if bucket := self._storage.bucket:
            with _as_http():
                await asyncio.wrap_future(_THREADS.submit(next, bucket.list("meshes"), None))

    async def saved(self, value: Big, data_key: str | None) -> dict[str, Any]:
        """The reference to it."""
        with _as_http():
            if (blobs := self._storage.blobs) is None:
                raise without_store("a value")
            ref = await asyncio.wrap_future(_THREADS.submit(blobs.write, value, data_key, {}))
        return ref.as_data()

    @asynccontextmanager
    async def loaded(self, reference: Any, secret_fields: Collection[str]) -> AsyncIterator[Big]:
        """Whole, so that a blob that is lost or altered is an error before any of it is sent."""
        if (blobs := self._storage.blobs) is None:
            raise HTTPException(503, str(without_store("the value")))
        with _as_http():
            ref = reference_in(reference)

        def load() -> Big:
            value = blobs.read(ref)
            return Big.of(masked(value.data(), secret_fields)) if secret_fields else value

        await until(lambda: self._in_memory.has(ref.size), _ROOM_SECONDS)
        with self._in_memory.taken(ref.size):
            with _as_http():
                value = await asyncio.wrap_future(_THREADS.submit(load))
            yield value

    async def whole(self, result: Result, secret_fields: Collection[str] = ()) -> Result:
        """With the output itself, or else with an error that says why it cannot be given."""
        if not is_reference(result.output):
            return replace(result, output=masked(result.output, secret_fields))
        try:
            with _as_http():
                size = reference_in(result.output).size
            if size > MAX_MESSAGE_BYTES:
                raise HTTPException(
                    413,
                    f"it is {size:,} bytes, and a message holds {MAX_MESSAGE_BYTES:,}: get it "
                    "from /api/runs/{id}/values/output/download",
                )
            async with self.loaded(result.output, secret_fields) as value:
                return replace(result, output=await asyncio.to_thread(value.data))
        except HTTPException as error:
            why = f"run {result.run_id} has completed, but its output cannot be given: "
            failure = Failure(kind=BlobLost.kind, message=why + error.detail)
            return replace(result, output=None, error=failure)


@contextmanager
def _as_http() -> Iterator[None]:
    try:
        yield
    except (StoreDown, SetupError) as error:
        raise HTTPException(503, str(error), {"Retry-After": "5"}) from None
    except BlobLost as error:
        raise HTTPException(410, str(error)) from None
