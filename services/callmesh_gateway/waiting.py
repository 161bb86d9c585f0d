"""Waits for the index to show something."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_LOOK_SECONDS = 0.02, 0.25


async def until(condition: Callable[[], T | None], seconds: float | None) -> T | None:
    """The index is local, so looking again is cheap."""
    pause, longest = _LOOK_SECONDS
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not (value := condition()):  # noqa: ASYNC110
                await asyncio.sleep(pause := min(pause * 1.3, longest))
            return value
    return condition()
