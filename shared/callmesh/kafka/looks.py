"""A broker can be behind on which topics and partitions exist, so one answer proves no absence."""

import time
from collections.abc import Iterator

_SECOND_LOOKS = 5
_LOOK_SECONDS = 0.2


def looks() -> Iterator[None]:
    """Yields at once, and then after each of a few pauses. Stop when nothing is missing."""
    yield
    for _ in range(_SECOND_LOOKS):
        time.sleep(_LOOK_SECONDS)
        yield
