"""A worker's local store, with its rows encrypted. Its keys hold only ids and runs' keys."""

from collections.abc import Iterator, Mapping

from callmesh.core.state.store import Store
from callmesh.disk.rocks import StoreDamaged
from callmesh.storage.ring import Altered, Key


class SealedStore:
    def __init__(self, store: Store, key: Key) -> None:
        self._store = store
        self._key = key

    def get(self, key: str) -> bytes | None:
        sealed = self._store.get(key)
        try:
            return sealed and self._key.decrypt(sealed, key.encode())
        except Altered:
            raise StoreDamaged("a row of the local store has been altered") from None

    def keys(self, start: str, stop: str) -> Iterator[str]:
        return self._store.keys(start, stop)

    def write(self, writes: Mapping[str, bytes | None]) -> None:
        encrypt = self._key.encrypt
        self._store.write({k: value and encrypt(value, k.encode()) for k, value in writes.items()})

    def clear(self, start: str, stop: str) -> None:
        self._store.clear(start, stop)
