"""A blob store in memory, which never has to wait."""

import itertools
from collections.abc import Mapping

from callmesh.core.state.effects import Transfer
from callmesh.core.state.transfers import Transferred
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import NO_DATA_KEY, BlobLost, BlobRef


class MemoryBlobs:
    def __init__(self) -> None:
        self.stored: dict[str, bytes] = {}
        self._numbers = itertools.count()

    async def load(self, ref: BlobRef) -> Big:
        return self.read(ref)

    async def save(self, value: Big, data_key: str | None, known: Mapping[str, BlobRef]) -> BlobRef:
        return known.get(value.digest()) or self._write(value, data_key)

    def carry_out(self, transfer: Transfer) -> Transferred:
        if isinstance(transfer.what, Big):
            return self._write(transfer.what, transfer.data_key)
        try:
            return self.read(transfer.what)
        except BlobLost as error:
            return error

    def read(self, ref: BlobRef) -> Big:
        if ref.name not in self.stored:
            raise BlobLost(f"blob {ref.name} is missing")
        return Big.read([self.stored[ref.name]])

    def _write(self, value: Big, data_key: str | None) -> BlobRef:
        name = f"{data_key or NO_DATA_KEY}/{next(self._numbers):032x}"
        self.stored[name] = b"".join(value.pieces())
        return BlobRef(name, value.size, value.digest())
