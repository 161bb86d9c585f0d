"""The ring and the blob store that the settings name. Either, or both, may be absent."""

from functools import partial

from callmesh.core.state.store import Store
from callmesh.settings import Settings
from callmesh.storage.blobs import Blobs
from callmesh.storage.bucket import Bucket
from callmesh.storage.cipher import Cipher
from callmesh.storage.data_keys import DataKeys
from callmesh.storage.ring import Ring
from callmesh.storage.sealed_store import SealedStore


class Storage:
    def __init__(self, settings: Settings) -> None:
        self.namespace = settings.namespace
        self.ring = ring = Ring(settings.keys) if settings.keys else None
        self.bucket = Bucket(settings.blobs, settings.namespace) if settings.blobs else None
        self.data_keys = DataKeys(ring, self.bucket) if ring and self.bucket else None
        self.blobs = Blobs(self.bucket, ring, self.data_keys) if self.bucket else None
        self.cipher = Cipher(settings.topics, ring, self.data_keys)

    @property
    def local_key_id(self) -> str | None:
        """A local store under any other is thrown away."""
        return self.ring.current.id if self.ring else None

    def sealed(self, store: Store) -> Store:
        return SealedStore(store, self.ring.current) if self.ring else store

    async def fetch_keys(self, data_keys: set[str]) -> None:
        """Waits for a store that is down."""
        if data_keys and self.data_keys:
            await self.data_keys.fetch_patiently(data_keys)

    async def new_data_key(self) -> str | None:
        """For a message whose subject only a worker can tell."""
        if (keys := self.data_keys) is None:
            return None
        await keys.patiently(partial(keys.store, key := keys.make()))
        return key.id
