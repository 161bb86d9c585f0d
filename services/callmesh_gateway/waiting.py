"""Waits for the index, or for Kafka, without holding up other requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_LOOK_SECONDS = 0.02, 0.25
# Apart from the threads that read the index, which calls that wait out an outage would use up.
_KAFKA_THREADS = ThreadPoolExecutor(16, "kafka")


async def on_kafka(function: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(_KAFKA_THREADS, function, *arguments)


async def until(condition: Callable[[], T | None], seconds: float | None) -> T | None:
    """The index is local, so looking again is cheap."""
    pause, longest = _LOOK_SECONDS
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not (value := condition()):  # noqa: ASYNC110
                await asyncio.sleep(pause := min(pause * 1.3, longest))
            return value
    return condition()
