"""A service's table: each partition's rows in the local store, and what has changed since a cut.

A row is in one of two changelogs. `state` has all that open work needs, and `history` the rest, so
a new owner can serve once it has read `state`. While it reads `history`, that part of the store
holds rows that a later record will replace or delete, so reads see none of it. The owner's own
writes there are newer than anything that it has yet to read, so it skips the records of those keys.

While a worker serves, its store is brought up to date only every few seconds, so that most rows
never reach it: see `young_rows.py`. A store that is behind only costs a little more reading.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from callmesh.core.state.checkpoint import Checkpoint, LogFacts
from callmesh.core.state.indexed_rows import IndexedRows
from callmesh.core.state.indexes import changelog_of, entries_of
from callmesh.core.state.store import Store, WriteBuffer, Writes
from callmesh.core.state.young_rows import Draft, YoungRow
from callmesh.protocol.erasure import ERASED_HEADER, OUTDATED_HEADER
from callmesh.protocol.names import Changelog
from callmesh.protocol.records import Record
from callmesh.protocol.rows import ErasureRow, Expiring, Row, UnreadableRow, decode_row, row_key
from callmesh.settings import MAX_PARTITIONS

_RECORD_BYTES = Record("", None, None, None).size
STORE_LAG_SECONDS = 2.0
_MAX_STORE_LAG_BYTES = 16_000_000

Part = tuple[Changelog, int]  # one partition of one changelog
Changes = dict[tuple[Changelog, int, str], bytes | None]


@dataclass(slots=True)
class StoreBatch:
    """What a transaction adds to the store once it has committed."""

    writes: Writes = field(default_factory=dict)
    checkpoints: dict[Part, Checkpoint] = field(default_factory=dict)
    # The transaction's own offsets count only for these. The others have older records to read.
    current: set[Part] = field(default_factory=set)


@dataclass(slots=True)
class _Reading:
    end: int
    began_at: float
    written: set[str] = field(default_factory=set)  # the keys that the owner has written meanwhile


class Table:
    """Without `has_history`, the service is in format 1, and every row is in `state`."""

    def __init__(self, store: Store, *, has_history: bool) -> None:
        self.has_history = has_history
        self.partitions: dict[int, PartitionTable] = {}
        self.changes: Changes = {}
        self.changed_bytes = 0  # as records of the changelogs
        self.buffer = WriteBuffer(store)
        self.unwritten: dict[YoungRow, None] = {}  # changed since the last cut
        # The partitions that are ahead of the store, and when each last passed the fence.
        self.touched: dict[int, float | None] = {}
        self.must_store = False
        self._lag_bytes = 0
        self._created: set[tuple[Changelog, int, str]] = set()

    def open(self, number: int) -> "PartitionTable":
        if number not in self.partitions:
            self.partitions[number] = PartitionTable(self, number)
        return self.partitions[number]

    def roll_back(self) -> None:
        """Leaves only what the store has, which Kafka has committed."""
        self.partitions.clear()
        self.buffer = WriteBuffer(self.buffer.store)
        self.unwritten, self.touched, self._lag_bytes = {}, {}, 0
        self._forget_changes()

    @property
    def has_changes(self) -> bool:
        return bool(self.changes or self.unwritten)

    def forget_unowned(self, current_before: float) -> None:
        """Deletes the copies of partitions that moved away long ago. Only between transactions."""
        number = 0
        while key := next(self.buffer.store.keys(f"{number:03}", f"{MAX_PARTITIONS - 1}~"), None):
            number = int(key[:3])
            if number not in self.partitions:
                copy = PartitionTable(self, number)
                if not copy.state.checkpoint or copy.state.checkpoint.current_at < current_before:
                    copy.history.clear()
                    copy.state.clear()
            if (number := number + 1) == MAX_PARTITIONS:
                return

    def note(self, part: Part, key: str, value: bytes | None, *, existed: bool) -> None:
        row = *part, key
        self.touched.setdefault(part[1])
        if row in self.changes:
            self.changed_bytes -= len(self.changes[row] or b"")
        else:
            self.changed_bytes += _RECORD_BYTES + len(key)
            if not existed and part[0] == "state":
                self._created.add(row)
        self.changed_bytes += len(value or b"")
        self.changes[row] = value

    def write_young(self) -> None:
        """Adds them to the changes."""
        unwritten, self.unwritten = self.unwritten, {}
        for young in unwritten:
            self.changed_bytes -= young.size
            self.partitions[young.partition].write(young)

    def cut(self, now: float, *, may_lag: bool = False) -> tuple[Changes, StoreBatch]:
        """The last value of each row written since the previous cut; None if it was deleted."""
        self.write_young()
        changes, batch = self.changes, StoreBatch()
        for row in self._created:
            if changes[row] is None:  # Kafka has never had it
                del changes[row]
        # Only a fenced commit proves that nobody else has written to a partition.
        self.touched |= dict.fromkeys({number for _, number, _ in changes}, now)
        self._lag_bytes += self.changed_bytes
        if not may_lag or self._is_store_due(now):
            for number, fenced_at in self.touched.items():
                self.partitions[number].settle()
                self.partitions[number].add_checkpoints(batch, fenced_at)
            batch.writes = self.buffer.cut()
            self.touched, self.must_store, self._lag_bytes = {}, False, 0
        self._forget_changes()
        return changes, batch

    def _is_store_due(self, now: float) -> bool:
        if self.must_store or self._lag_bytes >= _MAX_STORE_LAG_BYTES:
            return True
        # By each partition's own age: a copy that is both behind and old is thrown away.
        ages = (abs(now - self.partitions[number].stored_at) for number in self.touched)
        return any(age >= STORE_LAG_SECONDS for age in ages)

    def _forget_changes(self) -> None:
        self.changes, self.changed_bytes, self._created = {}, 0, set()

    def flush(self, batch: StoreBatch, written_up_to: Mapping[Part, int]) -> None:
        """`written_up_to` has the offsets just past the transaction's rows, where known."""
        for (changelog, number), up_to in written_up_to.items():
            self.partitions[number].note_written(changelog, up_to)
        for part, checkpoint in batch.checkpoints.items():
            partition = self.partitions[part[1]]
            if part in batch.current:
                checkpoint.offset = partition.offsets[part[0]]
            rows = partition.rows(part[0])
            batch.writes[rows.checkpoint_key] = checkpoint.model_dump_json().encode()
        if batch.writes:
            self.buffer.flush(batch.writes)


class PartitionTable:
    def __init__(self, table: Table, number: int) -> None:
        self.number = number
        self.state = IndexedRows(table.buffer, f"{number:03}s")
        self.history = IndexedRows(table.buffer, f"{number:03}h")
        self.young: dict[str, YoungRow] = {}
        self.floor = 0
        # Past the last record of each changelog that is known to be ours, or to have been read.
        self.offsets: dict[Changelog, int] = {"state": 0, "history": 0}
        self._table = table
        self._reading: dict[Changelog, _Reading] = {}

    def rows(self, changelog: Changelog) -> IndexedRows:
        return self.state if changelog == "state" else self.history

    def is_reading(self, changelog: Changelog) -> bool:
        return changelog in self._reading

    def items(self, changelog: Changelog, prefix: str = "") -> Iterator[tuple[str, bytes]]:
        self.settle()
        rows = self.rows(changelog)
        return ((key, rows.get(key) or b"") for key in rows.keys(prefix=prefix))

    # Reading a changelog.

    def begin_reading(self, changelog: Changelog, log: LogFacts, now: float) -> str | None:
        """Then read from `position`. Returns why the stored copy was thrown away, if it was."""
        rows = self.rows(changelog)
        doubt = rows.checkpoint.doubt(log, now) if rows.checkpoint else None
        if doubt or rows.checkpoint is None:
            rows.clear()
            rows.checkpoint = Checkpoint(topic_id=log.topic_id, offset=log.start, current_at=now)
        self._reading[changelog], self.offsets[changelog] = _Reading(log.end, now), 0
        if changelog == "state":
            self.floor = log.start
        if not self._table.has_history:
            self.history.clear()  # any that is stored is of another service or cluster
        return doubt

    @property
    def stored_at(self) -> float:
        return self._checkpoint("state").current_at

    def move_floor(self, floor: int) -> None:
        self.floor, self._table.must_store = floor, True  # or the store could be behind the floor

    def position(self, changelog: Changelog) -> int:
        return self._checkpoint(changelog).offset

    def read(self, changelog: Changelog, records: Iterable[Record], reached: int) -> None:
        """Applies the next records. `reached` is the offset that the reader has come to."""
        rows, reading = self.rows(changelog), self._reading[changelog]
        latest = {(record.key or b"").decode(errors="replace"): record for record in records}
        has_outdated = rows.first("outdated") is not None
        for key, record in latest.items():
            if key not in reading.written:
                value = record.value
                rows.replace(key, value, () if value is None else _entries(key, value, changelog))
                if record.headers or has_outdated:
                    self._note_sealing(rows, key, record)
        checkpoint = self._checkpoint(changelog)
        checkpoint.offset = max(checkpoint.offset, reached)
        self._table.touched.setdefault(self.number)
        self._table.must_store = True
        if checkpoint.offset >= reading.end:
            del self._reading[changelog]
            checkpoint.current_at = reading.began_at
            self.note_written(changelog, checkpoint.offset)
            if unreadable := rows.first("unreadable"):
                decode_row(unreadable.key, rows.get(unreadable.key) or b"")

    def _note_sealing(self, rows: IndexedRows, key: str, record: Record) -> None:
        erased = record.header(ERASED_HEADER)
        is_outdated = erased is not None or record.header(OUTDATED_HEADER) is not None
        rows.mark("outdated", key, is_marked=is_outdated)
        if erased:  # this store may have other rows under that key, from before
            erasure, name = ErasureRow(), row_key("erasure", erased.decode())
            self.state.replace(name, erasure.encode(), entries_of(erasure, "state"))

    def note_written(self, changelog: Changelog, up_to: int) -> None:
        self.offsets[changelog] = max(self.offsets[changelog], up_to)
        if not self.is_reading(changelog):
            self._checkpoint(changelog).offset = self.offsets[changelog]

    def add_checkpoints(self, batch: StoreBatch, now: float | None) -> None:
        for changelog in ("state", "history") if self._table.has_history else ("state",):
            checkpoint, rows = self._checkpoint(changelog), self.rows(changelog)
            if not self.is_reading(changelog):
                checkpoint.current_at = now or checkpoint.current_at
                batch.current.add((changelog, self.number))
            copy = checkpoint.model_copy(update={"tallies": dict(rows.tallies)})
            batch.checkpoints[changelog, self.number] = copy

    def _checkpoint(self, changelog: Changelog) -> Checkpoint:
        checkpoint = self.rows(changelog).checkpoint
        if checkpoint is None:
            raise RuntimeError(f"the {changelog} of partition {self.number} was never read")
        return checkpoint

    # Rows.

    def get(self, key: str) -> bytes | None:
        if (young := self.young.get(key)) is not None:
            return young.row.encode() if young in self._table.unwritten else young.committed
        value = self.state.get(key)
        return self.history.get(key) if value is None and self._knows_history_of(key) else value

    def put(self, key: str, row: Row) -> int:
        """Returns the row's size."""
        if key in self.young:
            self._delete_young(key)
        changelog: Changelog = changelog_of(row) if self._table.has_history else "state"
        value = row.encode()
        existed = self._write(changelog, key, value, entries_of(row, changelog))
        if changelog == "history":
            self.delete_from("state", key)
        elif not existed and isinstance(row, Expiring):
            self.delete_from("history", key)
        return len(value)

    def add(self, key: str, draft: Draft, size: int) -> None:
        """For a key that the table lacks, and a row that needs no index yet. `size` is a guess."""
        young = self.young[key] = YoungRow(self.number, key, draft, size + _RECORD_BYTES)
        self._table.unwritten[young] = None
        self._table.changed_bytes += young.size

    def update(self, key: str, row: Row, size: int) -> None:
        """As `put`, but a young row stays young."""
        table = self._table
        if (young := self.young.get(key)) is None:
            self.put(key, row)
            return
        table.changed_bytes -= young.size if young in table.unwritten else 0
        young.draft, young.size = row, size + _RECORD_BYTES
        table.unwritten[young] = None
        table.changed_bytes += young.size

    def write(self, young: YoungRow) -> None:
        row, key, table = young.row, young.key, self._table
        value = row.encode()
        if table.has_history and changelog_of(row) == "history":
            self._delete_young(key)
            self._write("history", key, value, entries_of(row, "history"))
        else:
            young.committed = value
            table.note(("state", self.number), key, value, existed=True)
            if isinstance(row, Expiring) and row.expires_at is not None:
                self._settle(self.young.pop(key))

    def settle(self) -> None:
        """Gives the young rows to the store's buffer, and so to the indexes."""
        if self.young:
            self._table.write_young()
            for young in self.young.values():
                self._settle(young)
            self.young = {}

    def _settle(self, young: YoungRow) -> None:
        self.state.insert(young.key, young.committed or b"", entries_of(young.row, "state"))

    def _delete_young(self, key: str) -> None:
        young, table = self.young.pop(key), self._table
        if young in table.unwritten:
            del table.unwritten[young]
            table.changed_bytes -= young.size
        if young.committed is not None:
            table.note(("state", self.number), key, None, existed=True)

    def delete(self, key: str) -> bool:
        if key in self.young:
            self._delete_young(key)
            return True
        return self.delete_from("state", key) or self.delete_from("history", key)

    def delete_from(self, changelog: Changelog, key: str) -> bool:
        if changelog == "history" and not self._knows_history_of(key):
            return False
        return self._write(changelog, key, None, [])

    def move_entry(self, key: str, to: Changelog) -> None:
        """For a journal's entry, which does not say itself whether its run is open."""
        if key in self.young:
            self.put(key, self.young[key].row)
        other: Changelog = "history" if to == "state" else "state"
        if self._table.has_history and (value := self.rows(other).get(key)) is not None:
            self._write(to, key, value, [])
            self._write(other, key, None, [])

    def rewrite(self, key: str) -> None:
        """Gives a row of `state` a new record, in the changelog where it belongs."""
        value = self.state.get(key) or b""
        if self.state.count("misplaced") and changelog_of(row := decode_row(key, value)) != "state":
            self.put(key, row)
        else:
            self._table.note(("state", self.number), key, value, existed=True)

    def renew_outdated(self, changelog: Changelog) -> None:
        """Gives one such key a new record: its row, or a deletion."""
        rows = self.rows(changelog)
        if first := rows.first("outdated"):
            self.settle()
            rows.mark("outdated", first.key, is_marked=False)
            self._table.note((changelog, self.number), first.key, rows.get(first.key), existed=True)

    def _knows_history_of(self, key: str) -> bool:
        reading = self._reading.get("history")
        return self._table.has_history and (reading is None or key in reading.written)

    def _write(
        self, changelog: Changelog, key: str, value: bytes | None, entries: list[str]
    ) -> bool:
        existed = self.rows(changelog).replace(key, value, entries)
        if existed or value is not None:
            self._table.note((changelog, self.number), key, value, existed=existed)
            if changelog in self._reading:
                self._reading[changelog].written.add(key)
        return existed


def _entries(key: str, value: bytes, changelog: Changelog) -> list[str]:
    try:
        return entries_of(decode_row(key, value), changelog)
    except UnreadableRow:  # a later record may yet replace it
        return ["unreadable -"]


def apply_change(rows: dict[str, bytes], key: bytes | None, value: bytes | None) -> None:
    """Applies one record of a changelog to a plain mapping."""
    name = (key or b"").decode(errors="replace")
    if value is None:
        rows.pop(name, None)
    else:
        rows[name] = value
