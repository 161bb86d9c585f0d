"""RocksDB against SQLite as a worker's store: the cost of an ended run, and of a damaged file."""

import hashlib
import random
import resource
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import click

from benchmarks.side_by_side.report import table
from callmesh.disk.rocks import RocksStore, StoreDamaged
from callmesh.protocol.messages import Outcome, Request
from callmesh.protocol.rows import RunRow

_RUNS_PER_COMMIT = 50
_BYTES_DAMAGED = 200
_ROW = RunRow(
    request=Request(capability="triage", call_id="ID"),
    accepted_at=1.7e9,
    order=1,
    outcome=Outcome(),
).encode()


class SqliteStore:
    def __init__(self, folder: Path) -> None:
        self._db = sqlite3.connect(folder / "rows")
        self._db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -48000;"
            "CREATE TABLE IF NOT EXISTS rows (key TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID"
        )

    def get(self, key: str) -> bytes | None:
        found = self._db.execute("SELECT value FROM rows WHERE key = ?", (key,)).fetchone()
        return found and found[0]

    def write(self, writes: Mapping[str, bytes | None]) -> None:
        with self._db:
            self._db.executemany("REPLACE INTO rows VALUES (?, ?)", writes.items())

    def close(self) -> None:
        self._db.close()


def row_of(number: int) -> tuple[str, bytes]:
    run_id = hashlib.sha256(b"%d" % number).hexdigest()[:24]
    return f"00{number % 6}h/row/run/triage/{run_id}", _ROW.replace(b"ID", run_id.encode())


def measure(
    open_store: Callable[[Path], RocksStore | SqliteStore], folder: Path, runs: int
) -> list[str]:
    store, began = open_store(folder), time.perf_counter()
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_oublock
    for first in range(0, runs, _RUNS_PER_COMMIT):
        writes: dict[str, bytes | None] = {}
        for number in range(first, first + _RUNS_PER_COMMIT):
            key, value = row_of(number)
            writes[key] = store.get(key) or value
            for index in "expiry", "listed":
                writes[f"{key[:4]}/index/{index} {number:016} {key}"] = b""
        store.write(writes)
    seconds = time.perf_counter() - began
    store.close()
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_oublock - blocks
    damage(max(folder.iterdir(), key=lambda file: file.stat().st_size))
    reads = read_back(open_store, folder, runs)
    return [
        f"{seconds / runs * 1e6:.0f}",
        f"{blocks / 2048:,.0f}",
        f"{reads['refused']:,}",
        f"{reads['wrong']:,}",
    ]


def damage(file: Path) -> None:
    chance, size = random.Random(1), file.stat().st_size
    with file.open("r+b") as data:
        for _ in range(_BYTES_DAMAGED):
            data.seek(chance.randrange(size // 100, size * 9 // 10))
            data.write(b"U")


def read_back(
    open_store: Callable[[Path], RocksStore | SqliteStore], folder: Path, runs: int
) -> Counter[str]:
    reads: Counter[str] = Counter()
    try:
        store = open_store(folder)
    except (StoreDamaged, sqlite3.Error):
        return Counter(refused=runs)
    for key, value in map(row_of, range(runs)):
        try:
            reads["right" if store.get(key) == value else "wrong"] += 1
        except (StoreDamaged, sqlite3.Error):
            reads["refused"] += 1
    return reads


@click.command(help=__doc__)
@click.option("--runs", default=500_000, show_default=True, type=click.IntRange(50_000))
def main(runs: int) -> None:
    rows = []
    for name, open_store in ("RocksDB", RocksStore), ("SQLite", SqliteStore):
        with tempfile.TemporaryDirectory() as folder:
            rows.append([name, *measure(open_store, Path(folder), runs)])
    click.echo(
        table(["Store", "µs a run", "MiB written", "Reads refused", "Wrong, in silence"], rows)
    )


if __name__ == "__main__":
    main()
