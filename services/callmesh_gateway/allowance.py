"""Bounds the bytes of big values that requests hold in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException


class Allowance:
    """Only the event loop's thread touches it."""

    def __init__(self, max_bytes: int) -> None:
        self._left = max_bytes

    def has(self, size: int) -> bool:
        return size <= self._left

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        if not self.has(size):
            why = "the gateway is busy with other big values: try again shortly"
            raise HTTPException(429, why, {"Retry-After": "5"})
        self._left -= size
        try:
            yield
        finally:
            self._left += size
