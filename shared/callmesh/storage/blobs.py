"""Big values in the blob store. A blob is its value's JSON, or that in encrypted frames.

Each has a random name, and is written once. A name that followed from the content could be taken up
again just as a sweep deleted its blob, and would let anyone test a guess at that content.
"""

import asyncio
import itertools
import secrets
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from callmesh.errors import SetupError, StoreDown
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import NO_DATA_KEY, BlobLost, BlobRef
from callmesh.storage import outage
from callmesh.storage.bucket import Bucket, Missing
from callmesh.storage.data_keys import DataKeys
from callmesh.storage.ring import Altered, Key, Ring, needs_ring

_AT_ONCE = 8
_PIECE_BYTES = 2**18  # the cipher holds up the worker's other threads for so long
_MAX_FRAME_BYTES = 8 * 2**20
_MOST_BYTES_PER_BYTE = 7  # an escape takes six
_LENGTH = struct.Struct(">I")


class Blobs:
    def __init__(self, bucket: Bucket, ring: Ring | None, data_keys: DataKeys | None) -> None:
        self.on_missing_key: Callable[[SetupError], object] = lambda _: None
        self._bucket = bucket
        self._ring = ring
        self._data_keys = data_keys
        self._threads = ThreadPoolExecutor(_AT_ONCE, "blobs")  # handlers can fill the loop's own

    async def load(self, ref: BlobRef) -> Big:
        try:
            return await asyncio.wrap_future(self._threads.submit(self.read, ref))
        except StoreDown as error:
            outage.report(error)
            raise
        except SetupError as error:
            self.on_missing_key(error)
            raise

    async def save(self, value: Big, data_key: str | None, known: Mapping[str, BlobRef]) -> BlobRef:
        write = partial(self.write, value, data_key, known)
        try:
            return await outage.patiently(lambda: asyncio.wrap_future(self._threads.submit(write)))
        except SetupError as error:
            self.on_missing_key(error)
            raise

    def read(self, ref: BlobRef) -> Big:
        """Blocks."""
        where = f"blob {ref.name} in {self._bucket.url}"
        try:
            value = Big.read(_at_most(self._stream(ref), _MOST_BYTES_PER_BYTE * ref.size))
            if value.digest() != ref.digest:
                raise Altered
        except BlobLost:
            raise
        except Missing:
            raise BlobLost(f"{where} is missing") from None
        except (Altered, ValueError):
            raise BlobLost(f"{where} has been altered") from None
        return value

    def write(self, value: Big, data_key: str | None, known: Mapping[str, BlobRef]) -> BlobRef:
        """Blocks."""
        if stored := known.get(value.digest()):
            return stored
        key, folder = self._ring.current if self._ring else None, NO_DATA_KEY
        if data_key and self._data_keys:
            key, folder = self._data_keys.get(data_key), data_key
        name, pieces = f"{folder}/{secrets.token_hex(16)}", _joined(value.pieces())
        if key:
            self._bucket.put(f"blobs/{name}", _encrypted(pieces, key, name))
        elif not self._ring:  # with one, its subject has just been erased
            self._bucket.put(f"blobs/{name}", pieces)
        return BlobRef(name, value.size, value.digest(), key.id if key else None)

    def _stream(self, ref: BlobRef) -> Iterator[bytes]:
        chunks = self._bucket.stream(f"blobs/{ref.name}")
        return _decrypted(chunks, self._key(ref.key, ref), ref.name) if ref.key else chunks

    def _key(self, key_id: str, ref: BlobRef) -> Key:
        if self._ring is None:
            raise BlobLost(str(needs_ring(f"blob {ref.name}")))
        if key_id != ref.data_key or self._data_keys is None:
            return self._ring.key(key_id)
        if (key := self._data_keys.get(key_id)) is None:
            raise BlobLost(f"blob {ref.name} has been erased")
        return key


def _joined(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """A value of many short pieces then needs few frames."""
    some = bytearray()
    for piece in pieces:
        some += piece
        if len(some) >= _PIECE_BYTES:
            yield bytes(some)
            some.clear()
    if some:
        yield bytes(some)


def _encrypted(pieces: Iterable[bytes], key: Key, name: str) -> Iterator[bytes]:
    """The value's digest shows if any are missing from the end."""
    for number, piece in enumerate(pieces):
        frame = key.encrypt(piece, f"{name}/{number}".encode())
        yield _LENGTH.pack(len(frame)) + frame


def _decrypted(chunks: Iterable[bytes], key: Key, name: str) -> Iterator[bytes]:
    unread, numbers = b"", itertools.count()
    for chunk in chunks:
        unread += chunk
        while len(unread) >= _LENGTH.size:
            if (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]) > _MAX_FRAME_BYTES:
                raise Altered
            if len(unread) < end:
                break
            yield key.decrypt(unread[_LENGTH.size : end], f"{name}/{next(numbers)}".encode())
            unread = unread[end:]
    if unread:
        raise Altered


def _at_most(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """So that an object which was replaced by a huge one cannot fill the memory."""
    for chunk in chunks:
        if (size := size - len(chunk)) < 0:
            raise Altered
        yield chunk
