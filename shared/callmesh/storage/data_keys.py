"""The keys that an erasure deletes. They are in the blob store, encrypted by the ring.

| Object | Holds |
|---|---|
| `keys/<data key>` | The key. Once erased it is empty, and so differs from one that is lost. |
| `subjects/<subject>/<data key>` | Nothing. It files the key under a subject's keyed digest. |

Each run has a key of its own. With one key for a subject, a worker that had not yet heard of an
erasure would put that subject's next run under the deleted key, and lose it.
"""

import asyncio
import math
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

from callmesh.errors import SetupError
from callmesh.storage.bucket import Bucket, Missing
from callmesh.storage.outage import patiently
from callmesh.storage.ring import ID_LENGTH, KEY_BYTES, Altered, Key, Ring, key_id_in

_MAX_REMEMBERED = 50_000
_AT_ONCE = 32
_LOST_SECONDS = 30.0  # until it is looked for again


class KeyLost(SetupError):
    """It was not erased, and yet the store does not have it whole."""

    def __init__(self, key_id: str, url: str) -> None:
        super().__init__(
            f"data key {key_id} is missing from {url}, or altered: restore keys/{key_id} in the "
            "namespace's folder, or make that object empty, which erases all that is under it"
        )


class NewKey(NamedTuple):
    id: str
    wrapped: bytes


class DataKeys:
    """Safe to use from any thread. What asks the store blocks, and can raise `StoreDown`."""

    def __init__(self, ring: Ring, bucket: Bucket) -> None:
        self._ring = ring
        self._bucket = bucket
        self._known: OrderedDict[str, Key | None] = OrderedDict()
        self._lost_at: OrderedDict[str, float] = OrderedDict()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_AT_ONCE, "keys")

    def has(self, key_id: str) -> bool:
        """Whether `get` would answer without the store."""
        return key_id in self._known or self._is_lost(key_id, _LOST_SECONDS / 2)

    def get(self, key_id: str) -> Key | None:
        """None if it has been erased."""
        with self._lock:
            if key_id in self._known:
                self._known.move_to_end(key_id)
                return self._known[key_id]
        if self._is_lost(key_id, _LOST_SECONDS):
            raise KeyLost(key_id, self._bucket.url)
        return self._look_up(key_id)

    def fetch(self, key_ids: Collection[str]) -> None:
        """Several at once, ahead of their use, which is left to say if one is lost."""
        list(self._threads.map(self._fetch_one, key_ids))

    def make(self, key_id: str | None = None) -> NewKey:
        """It can be used at once. Nothing under it may reach Kafka until it has been stored."""
        key_id, secret = key_id or secrets.token_hex(ID_LENGTH // 2), secrets.token_bytes(KEY_BYTES)
        self._remember(key_id, Key(key_id, secret))
        wrapper = self._ring.current
        return NewKey(key_id, wrapper.id.encode() + wrapper.encrypt(secret, key_id.encode()))

    def store(self, key: NewKey) -> None:
        self._bucket.put(f"keys/{key.id}", key.wrapped)

    def file(self, subject: str, key_id: str) -> None:
        self._bucket.put(f"subjects/{subject}/{key_id}", b"")

    def soon(self, work: Callable[[], object]) -> Future[object]:
        return self._threads.submit(work)

    async def patiently(self, work: Callable[[], object]) -> None:
        """Does it in a thread, and waits for a store that is down."""
        await patiently(lambda: asyncio.wrap_future(self.soon(work)))

    async def fetch_patiently(self, key_ids: Collection[str]) -> None:
        def fetch_one(key_id: str) -> asyncio.Future[object]:
            return asyncio.wrap_future(self.soon(partial(self._fetch_one, key_id)))

        await patiently(lambda: asyncio.gather(*map(fetch_one, key_ids)))

    def filed_under(self, subject: str) -> list[str]:
        """With the keys that are filed under those in turn. They come first, to be erased first."""
        found: dict[str, None] = {}
        newest = [subject]
        while newest:
            listed = chain.from_iterable(self._threads.map(self._filed_directly_under, newest))
            newest = [key for key in dict.fromkeys(listed) if key not in found]
            found |= dict.fromkeys(newest)
        return list(reversed(found))

    def erase(self, key_ids: Collection[str]) -> None:
        """With the blobs that are under them."""
        list(self._threads.map(self.erase_one, key_ids))

    def unfile(self, subject: str, key_ids: Collection[str]) -> None:
        list(self._threads.map(self._bucket.delete, (f"subjects/{subject}/{k}" for k in key_ids)))

    def note_erased(self, key_id: str) -> None:
        with self._lock:
            self._known.pop(key_id, None)
        self._remember(key_id, None)

    def erase_one(self, key_id: str) -> None:
        self._bucket.put(f"keys/{key_id}", b"")
        self.note_erased(key_id)
        for blob in list(self._bucket.list(f"blobs/{key_id}")):
            self._bucket.delete(blob.path)

    def _filed_directly_under(self, name: str) -> list[str]:
        return [found.path.rpartition("/")[2] for found in self._bucket.list(f"subjects/{name}")]

    def _fetch_one(self, key_id: str) -> None:
        if not self.has(key_id):
            with suppress(KeyLost):
                self._look_up(key_id)

    def _is_lost(self, key_id: str, seconds: float) -> bool:
        return time.monotonic() - self._lost_at.get(key_id, -math.inf) < seconds

    def _look_up(self, key_id: str) -> Key | None:
        try:
            return self._remember(key_id, self._read(key_id))
        except (Missing, Altered):
            with self._lock:
                self._lost_at[key_id] = time.monotonic()
                if len(self._lost_at) > _MAX_REMEMBERED:
                    self._lost_at.popitem(last=False)
            raise KeyLost(key_id, self._bucket.url) from None

    def _read(self, key_id: str) -> Key | None:
        if not (wrapped := self._bucket.get(f"keys/{key_id}")):
            return None
        wrapper = self._ring.key(key_id_in(wrapped[:ID_LENGTH]))
        return Key(key_id, wrapper.decrypt(wrapped[ID_LENGTH:], key_id.encode()))

    def _remember(self, key_id: str, key: Key | None) -> Key | None:
        with self._lock:
            key = self._known.setdefault(key_id, key)  # an erasure that came meanwhile wins
            if len(self._known) > _MAX_REMEMBERED:
                self._known.popitem(last=False)
            return key
