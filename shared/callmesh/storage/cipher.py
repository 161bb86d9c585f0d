"""Encrypts the records of our own topics on their way to Kafka, and decrypts them on their way in.

The core never sees it. A record in clear is read as it is, so that a mesh can turn encryption on.
One under a ring key that we lack stops its reader, which could only lose or reject work.
`docs/protocol.md` has the layout.
"""

import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from callmesh.errors import SetupError
from callmesh.protocol.blobs import REFERENCE
from callmesh.protocol.erasure import (
    ERASED_HEADER,
    NEVER_WRITTEN,
    OUTDATED_HEADER,
    data_key_in,
    data_key_of,
    remains_of,
    without_data_key,
)
from callmesh.protocol.names import Topics
from callmesh.protocol.records import SEALED, Record
from callmesh.storage.data_keys import DataKeys, KeyLost
from callmesh.storage.ring import ID_LENGTH, Altered, Key, Ring, key_id_in, needs_ring

# The most that encryption adds to a dead letter.
LETTER_OVERHEAD_BYTES = 256

_UNDER_DATA_KEY, _NAMES_BLOBS, _IS_PACKED = 1, 2, 4
_FLAGS, _KEY_ID = len(SEALED), slice(len(SEALED) + 1, len(SEALED) + 1 + ID_LENGTH)
_HEAD_BYTES = _KEY_ID.stop
_LENGTH = struct.Struct(">i")
_MAX_WAITING = 1000
_REFERENCE = REFERENCE.encode()


class Cipher:
    """Without a ring, it changes nothing. Safe to use from any thread.

    It blocks only for a data key that is not in memory, and can then raise `StoreDown`.
    """

    def __init__(self, topics: Topics, ring: Ring | None, data_keys: DataKeys | None) -> None:
        self.is_on = ring is not None
        self._topics = topics
        self._is_ours = topics.is_encryptable
        self._ring = ring
        self._data_keys = data_keys
        self._room = threading.Semaphore(_MAX_WAITING)

    # Writing.

    def seal(self, record: Record) -> Record:
        topic, partition, key, value, headers, _, _ = record
        if not self.is_on:
            return record
        if self._data_keys and headers and topic != self._topics.dlq:
            headers = [header for header in headers if header[0] not in NEVER_WRITTEN]
        if not self._is_ours(topic):
            return record._replace(headers=headers)
        if topic == self._topics.dlq:  # its key and its headers may be a user's too
            data_key = data_key_of(value) or data_key_in(record)
            try:
                sealed = self._seal(_packed(record), b"", data_key, _IS_PACKED)
            except KeyLost:  # it is a user's record, which only looks as if it had a data key
                sealed = self._seal(_packed(record), b"", None, _IS_PACKED)
            return Record(topic, partition, None, sealed)
        if value is None or value.startswith(SEALED):  # its reader could not open it
            return record
        return Record(topic, partition, key, self.seal_value(key or b"", value), headers)

    def seal_value(self, key: bytes, value: bytes) -> bytes:
        return self._seal(value, key, data_key_of(value), 0)

    def keys_to_seal(self, values: Iterable[bytes | None]) -> set[str]:
        """Those that it would have to ask the store for."""
        if (data_keys := self._data_keys) is None:
            return set()
        return {name for name in map(data_key_of, values) if name and not data_keys.has(name)}

    def _seal(self, clear: bytes, context: bytes, data_key: str | None, flags: int) -> bytes:
        flags |= _NAMES_BLOBS * (_REFERENCE in clear)
        if data_key and self._data_keys:
            key = self._data_keys.get(data_key)
            head = b"%b%c%b" % (SEALED, flags | _UNDER_DATA_KEY, data_key.encode())
            remains = None if flags & _IS_PACKED else remains_of(clear)
            kept = self._seal(remains, context, None, 0) if remains else b""
            body = key.encrypt(clear, head + context) if key else b""
            return b"".join((head, _LENGTH.pack(len(kept)), kept, body))
        key = self._the_ring().current
        head = b"%b%c%b" % (SEALED, flags, key.id.encode())
        return head + key.encrypt(clear, head + context)

    # Reading.

    def keys_to_open(self, records: Iterable[Record]) -> set[str]:
        if (data_keys := self._data_keys) is None:
            return set()
        names = (sealing_data_key(r.value) for r in records if self._is_ours(r.topic))
        return {name for name in names if name and not data_keys.has(name)}

    def after_fetching(self, data_keys: set[str], work: Callable[[], None]) -> bool:
        """For a thread that must not block. False if too much waits for the store already."""

        def fetch_and_work() -> None:
            try:
                for data_key in data_keys:
                    with suppress(KeyLost):
                        self._the_data_keys().get(data_key)
                work()
            finally:
                self._room.release()

        if has_room := self._room.acquire(blocking=False):
            self._the_data_keys().soon(fetch_and_work)
        return has_room

    def fetch(self, data_keys: set[str]) -> None:
        if data_keys and self._data_keys:
            self._data_keys.fetch(data_keys)

    def open_all(self, records: Sequence[Record], *, strict: bool = False) -> list[Record]:
        self.fetch(self.keys_to_open(records))
        return [self.open(record, strict=strict) for record in records]

    def open(self, record: Record, *, strict: bool = False) -> Record:
        """One that is altered stays as it is, for others to refuse.

        So does one whose data key is lost, unless `strict`, which is for whoever acts on records.
        """
        value = record.value
        if not (value and value.startswith(SEALED) and self._is_ours(record.topic)):
            return self._in_clear(record) if self.is_on and value else record
        try:
            return self._open(record, value)
        except (Altered, struct.error):
            return record
        except KeyLost:
            if strict:
                raise
            return record

    def _open(self, record: Record, value: bytes) -> Record:
        ring, (flags, key_id) = self._the_ring(), _head_of(value)
        key: Key | None
        if flags & _UNDER_DATA_KEY:
            body_at = _HEAD_BYTES + _LENGTH.size + _LENGTH.unpack_from(value, _HEAD_BYTES)[0]
            if (key := self._the_data_keys().get(key_id)) is None:
                kept = value[_HEAD_BYTES + _LENGTH.size : body_at]
                remains = self._open(record, kept).value if kept else None
                headers = [*record.headers, (ERASED_HEADER, key_id.encode())]
                return record._replace(value=remains, headers=headers)
        else:
            key, body_at = ring.key(key_id), _HEAD_BYTES
        topic, partition, name, _, headers_given, offset, timestamp = record
        clear = key.decrypt(value[body_at:], value[:_HEAD_BYTES] + (name or b""))
        if flags & _IS_PACKED:
            return _unpacked(record, clear)
        opened = Record(topic, partition, name, clear, headers_given, offset, timestamp)
        is_current = flags & _UNDER_DATA_KEY or key_id == ring.current.id
        return opened if is_current else self._as_outdated(opened)

    def _in_clear(self, record: Record) -> Record:
        """Its sender has no ring, so a data key in it is made up, and would stop the worker."""
        owner = self._data_keys and self._topics.split(record.topic)
        if owner and owner[1] in ("requests", "replies", "control"):
            return record._replace(value=without_data_key(record.value or b""))
        return self._as_outdated(record)

    def _as_outdated(self, record: Record) -> Record:
        is_row = record.topic.endswith((".state", ".history")) and self._is_ours(record.topic)
        return record._replace(headers=[(OUTDATED_HEADER, b"")]) if is_row else record

    def _the_ring(self) -> Ring:
        if self._ring is None:
            raise needs_ring(f"namespace {self._topics.namespace}")
        return self._ring

    def _the_data_keys(self) -> DataKeys:
        if self._data_keys is None:
            raise needs_store(self._topics.namespace)
        return self._data_keys


def needs_store(namespace: str) -> SetupError:
    return SetupError(f"namespace {namespace} keeps keys in a blob store: set CALLMESH_BLOBS to it")


def sealing_data_key(value: bytes | None) -> str | None:
    """Of a value as Kafka has it."""
    with suppress(Altered):
        if value and value.startswith(SEALED):
            flags, key_id = _head_of(value)
            return key_id if flags & _UNDER_DATA_KEY else None
    return None


def may_name_blobs(value: bytes) -> bool:
    """Of a value as Kafka has it, so that most need no decrypting."""
    if value.startswith(SEALED) and len(value) > _FLAGS:
        return bool(value[_FLAGS] & _NAMES_BLOBS)
    return _REFERENCE in value


def _head_of(value: bytes) -> tuple[int, str]:
    key_id = key_id_in(value[_KEY_ID])
    return value[_FLAGS], key_id


def _packed(record: Record) -> bytes:
    parts = [record.key, record.value]
    for name, value in record.headers:
        parts += name.encode(), value
    return b"".join(
        _LENGTH.pack(-1) if part is None else _LENGTH.pack(len(part)) + part for part in parts
    )


def _unpacked(record: Record, packed: bytes) -> Record:
    parts: list[bytes | None] = []
    at = 0
    while at < len(packed):
        (length,), at = _LENGTH.unpack_from(packed, at), at + _LENGTH.size
        parts.append(None if length < 0 else packed[at : at + length])
        at += max(length, 0)
    key, value, *rest = parts
    names = [(name or b"").decode() for name in rest[::2]]
    return record._replace(key=key, value=value, headers=[*zip(names, rest[1::2], strict=True)])
