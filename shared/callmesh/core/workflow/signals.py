"""The signals that a run's code has been given, and has yet to receive."""

import asyncio
from collections import Counter, defaultdict, deque
from typing import Any, NamedTuple

from pydantic_core import to_json

from callmesh.protocol.big import Big
from callmesh.protocol.limits import MAX_UNRECEIVED_BYTES, MAX_UNRECEIVED_SIGNALS
from callmesh.protocol.rows import Signalled


class Unreceived(NamedTuple):
    entry: int
    value: Any
    ask_id: str | None
    size: int


class Signals:
    def __init__(self) -> None:
        self.crowded: dict[str, None] = {}  # names of which no more should come for now
        self._queues: defaultdict[str, deque[Unreceived]] = defaultdict(deque)
        self._bytes: Counter[str] = Counter()
        self._receivers: defaultdict[str, dict[asyncio.Future[None], None]] = defaultdict(dict)

    def add(self, entry: int, signal: Signalled) -> None:
        name, value = signal.name, signal.value
        size = value.size if isinstance(value, Big) else len(to_json(value))
        self._queues[name].append(Unreceived(entry, value, signal.ask_id, size))
        self._weigh(name, size)
        for receiver in self._receivers.get(name, ()):
            if not receiver.done():
                receiver.set_result(None)

    def take(self, name: str) -> Unreceived | None:
        if not self._queues.get(name):
            return None
        signal = self._queues[name].popleft()
        self._weigh(name, -signal.size)
        return signal

    async def wait(self, name: str, arrived: asyncio.Future[None]) -> None:
        self._receivers[name][arrived] = None
        try:
            await arrived
        finally:
            self._receivers[name].pop(arrived, None)

    @property
    def entries(self) -> list[int]:
        """Where they are in the journal, in order."""
        return sorted(signal.entry for queue in self._queues.values() for signal in queue)

    def _weigh(self, name: str, change: int) -> None:
        self._bytes[name] += change
        count, size = len(self._queues[name]), self._bytes[name]
        if count >= MAX_UNRECEIVED_SIGNALS or size >= MAX_UNRECEIVED_BYTES:
            self.crowded[name] = None
        else:
            self.crowded.pop(name, None)
