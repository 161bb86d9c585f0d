"""A run's journal: one table row per entry, so that a step writes only what is new.

Entries are numbered from 0 with no gap, and those that have been delivered come first. A new owner
finds a journal's length and its place in it from that alone, so a gap would cut the run's past off.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from callmesh.core.state.partition_state import PartitionState
from callmesh.core.workflow.commands import Step
from callmesh.protocol.limits import (
    MAX_JOURNAL_BYTES,
    MAX_JOURNAL_ENTRIES,
)
from callmesh.protocol.names import Changelog
from callmesh.protocol.rows import (
    CallEnded,
    Cause,
    EntryRow,
    Interrupted,
    Start,
    TimerFired,
    entry_key,
)

_MAX_MOVED_BYTES = 1_000_000


class Journal:
    """Entries up to `delivered` have reached the workflow. The rest wait, as while it is parked."""

    __slots__ = (
        *("_data_key", "_last_at", "_run_key", "_state"),
        *("crowded", "delivered", "length", "size", "wake_at"),
    )

    def __init__(
        self, state: PartitionState, run_key: str, data_key: str | None, *, is_new: bool = False
    ) -> None:
        self._state = state
        self._run_key = run_key
        self._data_key = data_key
        self._forget()
        if not is_new:
            self._scan()

    def _forget(self) -> None:
        self.length = self.size = self.delivered = 0
        self._last_at = 0.0
        self.wake_at: float | None = None
        self.crowded: Sequence[str] = ()

    def _scan(self) -> None:
        while value := self._state.table.get(entry_key(self._run_key, self.length)):
            self.size += len(value)
            self.length += 1
        self.delivered = self.length
        while self.delivered:
            entry = self[self.delivered - 1]
            self._last_at = max(self._last_at, entry.at)
            if entry.reaction is not None:
                self.wake_at, self.crowded = entry.reaction.wake_at, entry.reaction.crowded or ()
                break
            self.delivered -= 1

    def __getitem__(self, number: int) -> EntryRow:
        return self._state.read(entry_key(self._run_key, number), EntryRow)

    def read(self, start: int, stop: int) -> Iterator[EntryRow]:
        return (self[number] for number in range(start, stop))

    @property
    def has_undelivered(self) -> bool:
        return self.delivered < self.length

    @property
    def is_overdue(self) -> bool:
        """Whether a timer of the workflow is due, and no entry that waits will fire it."""
        if self.wake_at is None or self.wake_at > self._state.world.now:
            return False
        return not self.has_undelivered or self._last_at < self.wake_at

    @property
    def undelivered_bytes(self) -> int:
        keys = (entry_key(self._run_key, n) for n in range(self.delivered, self.length))
        return sum(len(self._state.table.get(key) or b"") for key in keys)

    def is_interrupted(self) -> bool:
        return any(isinstance(entry.cause, Interrupted) for entry in self.read(0, self.length))

    def over_limit(self) -> str | None:
        if self.length < MAX_JOURNAL_ENTRIES and self.size < MAX_JOURNAL_BYTES:
            return None
        for what, count, limit in (
            ("entries", self.length, MAX_JOURNAL_ENTRIES),
            ("bytes", self.size, MAX_JOURNAL_BYTES),
        ):
            if count >= limit:
                return f"the run's journal has {count:,} {what}; the limit is {limit:,}"
        return None

    def next_entry(self, cause: Cause) -> EntryRow:
        # An earlier owner's clock may have been ahead of ours.
        self._last_at = max(self._last_at, self._state.world.now)
        return EntryRow(at=self._last_at, cause=cause, data_key=self._data_key)

    def write(self, number: int, entry: EntryRow) -> None:
        key = entry_key(self._run_key, number)
        if number == self.length:
            self.length += 1
        else:
            self.size -= len(self._state.table.get(key) or b"")
        self.size += self._state.put(key, entry)
        self._last_at = max(self._last_at, entry.at)
        if entry.reaction is not None:
            self.delivered, self.wake_at = number + 1, entry.reaction.wake_at
            self.crowded = entry.reaction.crowded or ()

    def write_delivered(self, entry: EntryRow, step: Step, revision: int) -> None:
        """For the next entry. Its reaction is worked out only if its row comes to be written."""
        number, size = self.delivered, _size_of(entry.cause)
        if size is None or number < self.length:
            self.write(number, _with_reaction(entry, step, revision))
            return
        size += step.reaction_bytes
        draft = partial(_with_reaction, entry, step, revision)
        self._state.table.add(entry_key(self._run_key, number), draft, size)
        self.length = self.delivered = number + 1
        self.size, self.wake_at, self.crowded = self.size + size, step.wake_at, step.crowded
        self._last_at = max(self._last_at, entry.at)

    def append(self, cause: Cause) -> None:
        self.write(self.length, self.next_entry(cause))

    def replace_from(self, number: int, entries: list[EntryRow]) -> None:
        self.truncate(number)
        for entry in entries:
            self.write(self.length, entry)

    def move_to(self, changelog: Changelog) -> None:
        """A big one stays with the open work, because a move is one step."""
        if changelog == "history" and self.size > _MAX_MOVED_BYTES:
            return
        for number in range(self.length):
            self._state.table.move_entry(entry_key(self._run_key, number), changelog)

    def truncate(self, length: int) -> None:
        self._state.delete_entries(self._run_key, length)
        self._forget()
        self._scan()

    def delete(self) -> None:
        for number in range(self.length):
            self._state.table.delete(entry_key(self._run_key, number))


def _with_reaction(entry: EntryRow, step: Step, revision: int) -> EntryRow:
    entry.reaction = step.reaction(revision)
    return entry


def _size_of(cause: Cause) -> int | None:
    """Of its value. None where only encoding it would tell."""
    if type(cause) is CallEnded and cause.failure is None:
        return len(cause.output_json.text)
    return 0 if type(cause) is TimerFired or (type(cause) is Start and not cause.memory) else None
