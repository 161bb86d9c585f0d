"""Waits for a blob store that is down."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from callmesh.errors import StoreDown

T = TypeVar("T")

log = logging.getLogger("callmesh.worker")

RETRY_SECONDS = 1.0
_REMINDER_SECONDS = 60.0

_said_at = -math.inf


def report(error: StoreDown) -> None:
    global _said_at
    if time.monotonic() - _said_at > _REMINDER_SECONDS:
        _said_at = time.monotonic()
        log.warning("waiting: %s", error)


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await attempt()
        except StoreDown as error:
            report(error)
            await asyncio.sleep(RETRY_SECONDS)
