"""The reference that stands in a record for a value in the blob store.

A reference comes from a record, which anyone may have written. So its name is the only part that
reaches the store, and only if it is hexadecimal digits in the one form that we give it.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from callmesh.protocol.big import Big
from callmesh.protocol.limits import MAX_BIG_VALUE_BYTES
from callmesh.protocol.values import BadValue

REFERENCE = "callmesh:blob"
NO_DATA_KEY = "shared"

_KEY = "[0-9a-f]{24}"
# The folder is the blob's data key, so that an erasure can find it.
_NAME = rf"(?:{_KEY}|{NO_DATA_KEY})/[0-9a-f]{{32}}"
_IN_JSON = re.compile(rf'"{REFERENCE}"\s*:\s*"({_NAME})"'.encode())


class BlobLost(BadValue):
    """Trying again cannot bring the value back."""

    kind = "blob"


class BlobRef(NamedTuple):
    name: str
    size: int
    digest: str
    key: str | None = None  # the id of the one that it is encrypted with

    @property
    def data_key(self) -> str | None:
        folder = self.name.partition("/")[0]
        return None if folder == NO_DATA_KEY else folder

    def as_data(self) -> dict[str, Any]:
        data = {REFERENCE: self.name, "bytes": self.size, "digest": self.digest}
        return data | {"key": self.key} if self.key else data


class BlobStore(Protocol):
    async def load(self, ref: BlobRef) -> Big:
        """Raises `BlobLost` or `StoreDown`."""

    async def save(self, value: Big, data_key: str | None, known: Mapping[str, BlobRef]) -> BlobRef:
        """Waits for a store that is down. `known` are blobs that need no copy, by digest."""


def is_reference(data: Any) -> bool:
    return type(data) is dict and REFERENCE in data


def reference_in(data: Mapping[str, Any]) -> BlobRef:
    match data[REFERENCE], data.get("bytes"), data.get("digest"), data.get("key", ""):
        case str(name), int(size), str(digest), str(key) if (
            re.fullmatch(_NAME, name)
            and re.fullmatch(f"({_KEY})?", key)
            and 0 <= size <= MAX_BIG_VALUE_BYTES
        ):
            return BlobRef(name, size, digest, key or None)
    raise BlobLost(f"a value has the key {REFERENCE}, and is no valid reference to the blob store")


def blobs_named_in(encoded: bytes) -> list[str]:
    return [name.decode() for name in _IN_JSON.findall(encoded)]


def without_store(what: str) -> BlobLost:
    return BlobLost(f"{what} is in the blob store, and this process has none: set CALLMESH_BLOBS")
