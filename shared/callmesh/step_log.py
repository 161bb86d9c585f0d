"""A handler's side of its finished steps: those that it began with, and those that it adds."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError as ThreadCancelled
from typing import Any

from callmesh.errors import LimitPassed
from callmesh.protocol.limits import MAX_BYTES_OF_STEPS, MAX_STEPS
from callmesh.protocol.messages import Request
from callmesh.protocol.steps import Earlier, StepRow
from callmesh.protocol.values import Json


class StepLog:
    """Any thread may `append` and `wait_in_thread`. The rest is for the worker's event loop."""

    def __init__(
        self,
        execution: str,
        request: Request,
        earlier: Earlier,
        loop: asyncio.AbstractEventLoop,
        send: Callable[[str, list[StepRow]], None],
    ) -> None:
        self.earlier = earlier
        self.rows = [StepRow.parse(value) for value in earlier.steps]  # of earlier executions
        self.loop = loop
        self.is_closed = False
        self._execution = execution
        self._request = request
        self._send = send
        self._lock = threading.Lock()
        self.count = self._committed = len(self.rows)
        self._bytes = sum(map(len, earlier.steps))
        self._last = self.rows[-1].execution if self.rows else None
        self._unsent: list[StepRow] = []
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()

    @property
    def is_on_loop(self) -> bool:
        return running_loop() is self.loop

    @property
    def is_committed(self) -> bool:
        return self._committed == self.count

    def check_open(self) -> None:
        """For a thread, which cannot be interrupted."""
        if self.is_closed:
            raise ThreadCancelled("nobody wants this attempt any more")

    def check_room(self, size: int = 0) -> None:
        if self.count >= MAX_STEPS:
            raise LimitPassed(f"this call has taken {MAX_STEPS:,} steps, which is the limit")
        if (total := self._bytes + size) > MAX_BYTES_OF_STEPS:
            raise LimitPassed(
                f"this call's steps would hold {total:,} bytes; the limit is {MAX_BYTES_OF_STEPS:,}"
            )

    def append(self, name: str, value: Json, **details: Any) -> None:
        """It is on its way. Once the log is closed, it goes nowhere."""
        call_id, turn = self._request.call_id, self._request.turn
        step = StepRow(
            name=name, place=0, execution=self._execution, call_id=call_id, turn=turn, **details
        )
        step.value_json, step.data_key = value, self._request.data_key
        with self._lock:
            if self.is_closed:
                return
            self.check_room(size := step.size)
            step.place, step.after = self.count, self._last
            self.count, self._bytes = self.count + 1, self._bytes + size
            self._last = self._execution
            self._unsent.append(step)
            if len(self._unsent) == 1:
                soon = self.loop.call_soon if self.is_on_loop else self.loop.call_soon_threadsafe
                soon(self._flush)

    async def wait(self) -> None:
        """Until all that has been appended is committed."""
        if self.is_closed:
            raise asyncio.CancelledError
        if not self.is_committed:
            done: asyncio.Future[None] = self.loop.create_future()
            self._waiters.append((self.count, done))
            await done

    def wait_in_thread(self) -> None:
        """Also for what the loop is just about to append."""
        self.check_open()
        asyncio.run_coroutine_threadsafe(self.wait(), self.loop).result()

    def on_committed(self, count: int) -> None:
        self._committed = count
        while self._waiters and self._waiters[0][0] <= count:
            if not (done := self._waiters.popleft()[1]).done():
                done.set_result(None)

    def close(self) -> None:
        self.is_closed = True
        while self._waiters:
            self._waiters.popleft()[1].cancel()

    def _flush(self) -> None:
        with self._lock:
            steps, self._unsent = self._unsent, []
        if not self.is_closed:
            self._send(self._execution, steps)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
