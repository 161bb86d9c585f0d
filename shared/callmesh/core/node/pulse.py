"""A worker's heartbeats, by which it also times the silence of other services.

The registry is one partition, so all heartbeats are in one order. A worker notes the offset at
which it reads each of its own back. A service that has written nothing since the one of 15 s ago
is silent. No two clocks are compared, and the time counts only while the worker's heartbeats come
back promptly. So it blames nobody for its own stall, or for an outage of Kafka or of its network.

Each heartbeat passes that offset on, for viewers and for workers that have just started.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from callmesh.core.state.directory import HEARTBEAT_SECONDS, SILENT_SECONDS, Directory
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Heartbeat

_MAX_BREAKERS_TOLD = 100
# A longer wait between two heartbeats was our own trouble, and counts only this much.
_MAX_GAP_SECONDS = HEARTBEAT_SECONDS + 0.5


class Pulse:
    def __init__(
        self, service: str, topic: str, directory: Directory, *, has_history: bool = True
    ) -> None:
        self._has_history = has_history
        self._service = service
        self._topic = topic
        self._directory = directory
        self._awaited: bytes | None = None
        self._echoed_at: float | None = None
        self._seconds_in_touch = 0.0
        # Of the last SILENT_SECONDS in touch: that count at each echo, and the echo's offset.
        self._echoes: deque[tuple[float, int]] = deque()
        self._overflowing_until: dict[str, float] = {}

    def beat(
        self,
        at: float,
        open_breakers: list[str],
        overflowing: Sequence[str] = (),
        owns: Sequence[int] = (),
    ) -> Record:
        beat = Heartbeat(
            service=self._service,
            at=at,
            open_breakers=open_breakers[:_MAX_BREAKERS_TOLD],
            has_history=self._has_history or None,
            overflowing=list(overflowing) or None,
            owns=sorted(owns) if self._has_history and owns else None,
            silent_before=self._directory.silent_before,
        )
        self._awaited = beat.encode()  # an earlier one that is still out has come too late
        return Record(self._topic, 0, beat.key.encode(), self._awaited)

    def follow(self, records: Iterable[Record], monotonic: float) -> bool:
        """Applies the registry's records. Whether they can change where calls go."""
        changed = is_current = False
        for record in records:
            changed |= self._directory.apply(record)
            if self._awaited is not None and record.value == self._awaited:
                self._note_echo(record.offset, monotonic)
                is_current = True
        self._note_overflow(monotonic)
        # Not while catching up: a silence that we are reading of may have ended since.
        return (is_current and self._directory.notice_silence()) or changed

    def _note_overflow(self, now: float) -> None:
        """A worker says so in every heartbeat for as long as it lasts."""
        directory, told = self._directory, self._overflowing_until
        told |= dict.fromkeys(directory.told_overflowing, now + _MAX_GAP_SECONDS)
        self._overflowing_until = {name: until for name, until in told.items() if until > now}
        directory.told_overflowing, directory.overflowing = set(), set(self._overflowing_until)

    def _note_echo(self, offset: int, now: float) -> None:
        if self._echoed_at is not None:
            self._seconds_in_touch += min(now - self._echoed_at, _MAX_GAP_SECONDS)
        self._awaited, self._echoed_at = None, now
        self._echoes.append((self._seconds_in_touch, offset))
        while self._seconds_in_touch - self._echoes[0][0] >= SILENT_SECONDS:
            _, old = self._echoes.popleft()
            self._directory.silent_before = max(self._directory.silent_before, old)
