"""Times workflows' steps."""

import gc
import threading
import time
from collections.abc import Mapping


class Stopwatch:
    """The CPU time of the thread that made it, less what the garbage collector took.

    A collection falls on whichever step is under way, which would then pass for a heavy one.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._collecting = 0.0
        gc.callbacks.append(self._on_collection)

    def read(self) -> float:
        return time.thread_time() - self._collecting

    def _on_collection(self, phase: str, _: Mapping[str, int]) -> None:
        if threading.get_ident() == self._thread:
            self._collecting += time.thread_time() * (1 if phase == "stop" else -1)
