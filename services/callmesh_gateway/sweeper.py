"""Sweeps the blob store now and then, so that nobody has to schedule `callmesh blobs sweep`."""

import logging
import random
import threading

from callmesh.kafka.inspector import Inspector
from callmesh.kafka.sweeping import sweep

log = logging.getLogger("callmesh.gateway")

# Once the start's own reading is over, and at a different time in each gateway.
_FIRST_SECONDS = 300.0, 900.0
_EVERY_SECONDS = 6 * 3600.0


class Sweeper:
    def __init__(self, mesh: Inspector) -> None:
        self._mesh = mesh
        self._closing = threading.Event()
        # A daemon, as a sweep can be long, and one that is cut short does no harm.
        threading.Thread(target=self._run, name="sweeper", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def _run(self) -> None:
        seconds = random.uniform(*_FIRST_SECONDS)
        while not self._closing.wait(seconds):
            seconds = _EVERY_SECONDS
            try:
                swept = sweep(self._mesh)
            except Exception as error:
                log.warning("the blob store was not swept: %s", error)
            else:
                said = "swept the blob store: deleted %d blobs (%d bytes) and %d data keys"
                log.info(said, swept.blobs, swept.bytes, swept.keys)
