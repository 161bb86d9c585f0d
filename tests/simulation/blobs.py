"""Puts half of the workflows' inputs, outputs and signals in a blob store that takes its time.

A value that looks like a reference is stored as a blob whatever its size, which keeps a seed cheap.
"""

import zlib

from pydantic_core import from_json

from callmesh.protocol.big import Big
from callmesh.protocol.blobs import REFERENCE, is_reference, reference_in
from callmesh.testing.blobs import MemoryBlobs


class Blobs:
    def __init__(self, simulation, *, is_on):
        self.is_on = is_on
        self._simulation = simulation
        self._store = simulation.log.blobs = MemoryBlobs() if is_on else None

    def mark_for(self, name):
        """The fields that make a value big."""
        return {REFERENCE: name} if self.is_on and zlib.crc32(name.encode()) % 2 else {}

    def saved(self, value):
        return self._store._write(value, None).as_data() if isinstance(value, Big) else value

    def opened(self, data):
        return (
            from_json(self._store.stored[reference_in(data).name]) if is_reference(data) else data
        )

    def carry_out(self, worker, transfer):
        self._simulation.seen["blobs saved or loaded"] += 1
        seconds = self._simulation.rng.choice([0, 0.05, 0.05, 0.5, 3])
        worker.later(seconds, self._finish, worker, transfer)

    def _finish(self, worker, transfer):
        worker.node.on_transferred(transfer.number, self._store.carry_out(transfer))
        worker.wake()
