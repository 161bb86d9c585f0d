"""A service's table in memory: one mapping per partition, which remembers what changed."""

from collections.abc import Iterator, MutableMapping

from callmesh.protocol.records import Record

_RECORD_BYTES = Record("", None, None, None).size

RowId = tuple[int, str]
Changes = dict[RowId, bytes | None]
Table = MutableMapping[RowId, bytes]


class PartitionedRows(Table):
    def __init__(self) -> None:
        self.partitions: dict[int, dict[str, bytes]] = {}
        self.changes: Changes = {}
        self.changed_bytes = 0  # as records of the changelog

    def __getitem__(self, row: RowId) -> bytes:
        return self.partitions[row[0]][row[1]]

    def __contains__(self, row: object) -> bool:
        return isinstance(row, tuple) and row[1] in self.partitions.get(row[0], ())

    def __setitem__(self, row: RowId, value: bytes) -> None:
        self.partitions[row[0]][row[1]] = value
        self._note(row, value)

    def __delitem__(self, row: RowId) -> None:
        del self.partitions[row[0]][row[1]]
        self._note(row, None)

    def __iter__(self) -> Iterator[RowId]:
        return ((partition, key) for partition, rows in self.partitions.items() for key in rows)

    def __len__(self) -> int:
        return sum(map(len, self.partitions.values()))

    def _note(self, row: RowId, value: bytes | None) -> None:
        if row in self.changes:
            self.changed_bytes -= len(self.changes[row] or b"")
        else:
            self.changed_bytes += _RECORD_BYTES + len(row[1])
        self.changed_bytes += len(value or b"")
        self.changes[row] = value

    def take_changes(self) -> Changes:
        """The last value of each row written since the previous call; None if it was deleted."""
        changes, self.changes, self.changed_bytes = self.changes, {}, 0
        return changes


def apply_change(rows: dict[str, bytes], key: bytes | None, value: bytes | None) -> None:
    """Applies one record of a changelog."""
    name = (key or b"").decode(errors="replace")
    if value is None:
        rows.pop(name, None)
    else:
        rows[name] = value
