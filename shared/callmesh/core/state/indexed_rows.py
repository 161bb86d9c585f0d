"""The rows of one partition of one changelog, with their indexes and tallies.

A row is stored with the list of its entries, and the three change together. So replacing a row
needs no decoding of the old one, and no index can name a row that has gone.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from callmesh.core.state.checkpoint import Checkpoint
from callmesh.core.state.indexes import FEW_AND_TIMED, TIMED, time_in
from callmesh.core.state.store import WriteBuffer

_MAX_HEADS_REMEMBERED = 10_000
_LAST = "\U0010ffff"


class Entry(NamedTuple):
    sort_key: str
    key: str

    def __str__(self) -> str:
        return f"{self.sort_key} {self.key}"


class IndexedRows:
    """`on_timed` hears of each new entry of an index that is in the order of time."""

    def __init__(self, buffer: WriteBuffer, prefix: str) -> None:
        self.on_timed: Callable[[str, float], None] = lambda *_: None
        self.checkpoint_key = f"{prefix}/checkpoint"
        self._buffer = buffer
        self._prefix = prefix
        self._rows, self._entries = f"{prefix}/row/", f"{prefix}/index/"
        stored = buffer.get(self.checkpoint_key)
        self.checkpoint = Checkpoint.model_validate_json(stored) if stored else None
        # By name: how many rows, and their bytes. "rows" has them all.
        self.tallies = dict(self.checkpoint.tallies) if self.checkpoint else {}
        # For each index, a bound below which it has no entry, and whether that is its first.
        # A queue is taken from the front, where a search would pass over all that was deleted.
        self._heads: dict[str, tuple[str, bool]] = {}

    def get(self, key: str) -> bytes | None:
        stored = self._buffer.get(self._rows + key)
        return stored and stored[stored.index(0) + 1 :]

    def keys(self, after: str = "", prefix: str = "") -> Iterator[str]:
        start = max(after + "\0", prefix)
        found = self._buffer.keys(self._rows + start, self._rows + prefix + _LAST)
        return (key[len(self._rows) :] for key in found)

    def count(self, tally: str) -> int:
        return self.tallies.get(tally, (0, 0))[0]

    def scan(self, index: str, after: str = "") -> Iterator[Entry]:
        """`after` is an entry as text."""
        return self._scan_from(index, after + "\0")

    def first(self, index: str) -> Entry | None:
        head, is_exact = self._heads.get(index, ("", False))
        if not is_exact:
            if len(self._heads) >= _MAX_HEADS_REMEMBERED:
                self._heads = {i: h for i, h in self._heads.items() if i.startswith(FEW_AND_TIMED)}
            head = str(next(self._scan_from(index, head), _LAST))
            self._heads[index] = head, True
        return None if head == _LAST else Entry(*head.split(" ", 1))

    def from_first(self, index: str) -> Iterator[Entry]:
        """As `scan`, but it does not pass over what has been deleted from the front."""
        first = self.first(index)
        return self._scan_from(index, str(first) if first else _LAST)

    def next_index(self, prefix: str, after: str) -> str | None:
        """The name of the next index that has any entry."""
        start = self._entries + (f"{after}!" if after else prefix)  # "!" follows the space
        key = next(self._buffer.keys(start, self._entries + prefix + _LAST), None)
        return key and key[len(self._entries) :].partition(" ")[0]

    def replace(self, key: str, value: bytes | None, entries: Sequence[str] = ()) -> bool:
        """No value deletes the row. Returns whether there was one before."""
        stored = self._buffer.get(self._rows + key)
        if stored is None and value is None:
            return False
        before: Sequence[str] = ()
        if stored is not None:
            end = stored.index(0)
            before = stored[:end].decode().split("\n") if end else ()
            self._tally(before, -1, end + 1 - len(stored))
            for entry in before:
                if entry not in entries and entry[0] != "#":
                    self._remove_entry(entry, key)
        if value is None:
            self._buffer.set(self._rows + key, None)
        else:
            self.insert(key, value, entries, before)
        return stored is not None

    def insert(
        self, key: str, value: bytes, entries: Sequence[str], present: Sequence[str] = ()
    ) -> None:
        """For a key that has no row. `present` are entries that it still has."""
        self._tally(entries, 1, len(value))
        for entry in entries:
            if entry not in present and entry[0] != "#":
                self._add_entry(entry, key)
        self._buffer.set(self._rows + key, b"%b\0%b" % ("\n".join(entries).encode(), value))

    def mark(self, index: str, key: str, *, is_marked: bool) -> None:
        """For an index that does not follow from the rows. The key need have none."""
        (self._add_entry if is_marked else self._remove_entry)(f"{index} -", key)

    def clear(self) -> None:
        """Only while the buffer is empty."""
        start, stop = f"{self._prefix}/", f"{self._prefix}/{_LAST}"
        if next(self._buffer.store.keys(start, stop), None) is not None:
            self._buffer.store.clear(start, stop)
        self.checkpoint, self.tallies, self._heads = None, {}, {}

    def _scan_from(self, index: str, first: str) -> Iterator[Entry]:
        prefix = f"{self._entries}{index} "
        found = self._buffer.keys(prefix + first, prefix + _LAST)
        return (Entry(*key[len(prefix) :].split(" ", 1)) for key in found)

    def _add_entry(self, entry: str, key: str) -> None:
        self._buffer.set(f"{self._entries}{entry} {key}", b"")
        index, _, sort_key = entry.partition(" ")
        if index in self._heads and (text := f"{sort_key} {key}") <= self._heads[index][0]:
            self._heads[index] = text, True
        if index.startswith(TIMED):
            self.on_timed(index, time_in(sort_key))

    def _remove_entry(self, entry: str, key: str) -> None:
        self._buffer.set(f"{self._entries}{entry} {key}", None)
        index, _, sort_key = entry.partition(" ")
        if index in self._heads and (text := f"{sort_key} {key}") == self._heads[index][0]:
            self._heads[index] = text, False

    def _tally(self, entries: Sequence[str], rows: int, size: int) -> None:
        for name in "rows", *[entry[1:] for entry in entries if entry[0] == "#"]:
            count, total = self.tallies.get(name, (0, 0))
            if count + rows:
                self.tallies[name] = count + rows, total + size
            else:
                del self.tallies[name]
