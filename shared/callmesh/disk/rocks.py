"""The store, on RocksDB.

It gives the value that was written, or raises: every block has a checksum, which RocksDB checks as
it reads. A crash can lose the latest writes, which are then read from Kafka again. But a loss from
the middle, as when a file is cut short or deleted, would hide behind the later checkpoints. So each
write replaces the last one's link in a chain, and a gap leaves two links.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import rocksdict

from callmesh.errors import SetupError

_MIB = 2**20
_CHAIN = "chain/"
_FULL = "No space left", "quota exceeded", "File too large"


class StoreDamaged(Exception):
    """Nothing more may be read from it."""


class DiskFull(SetupError):
    pass


class RocksStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._db = rocksdict.Rdict(str(folder), _options())
        except Exception as error:
            raise self._explain(error) from None
        links = list(islice(self.keys(_CHAIN, _CHAIN + "~"), 2))
        self._link = int(links[0].removeprefix(_CHAIN)) if links else 0
        if len(links) > 1 or (links and self.get("first") is None):
            self.close()
            raise StoreDamaged(f"the store in {folder} has lost some of its writes")

    def get(self, key: str) -> bytes | None:
        try:
            value: bytes | None = self._db.get(key.encode())
        except Exception as error:
            raise self._explain(error) from None
        return value

    def keys(self, start: str, stop: str) -> Iterator[str]:
        # The iterator borrows the bound's bytes, so `bound` must live for as long as it does.
        bound, options = stop.encode(), rocksdict.ReadOptions()
        options.set_iterate_upper_bound(bound)
        try:
            cursor = self._db.iter(options)
            cursor.seek(start.encode())
            while cursor.valid():
                yield cursor.key().decode()
                cursor.next()
            cursor.status()
        except Exception as error:
            raise self._explain(error) from None

    def write(self, writes: Mapping[str, bytes | None]) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, value in writes.items():
            if value is None:
                batch.delete(key.encode())
            else:
                batch.put(key.encode(), value)
        self._apply(batch)

    def clear(self, start: str, stop: str) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        batch.delete_range(start.encode(), stop.encode())
        self._apply(batch)

    def purge(self) -> None:
        """Rewrites its files without what has been deleted. Any thread can call it, and waits."""
        options = rocksdict.CompactOptions()
        options.set_bottommost_level_compaction(rocksdict.BottommostLevelCompaction.force())
        try:
            self._db.flush()
            self._db.compact_range(None, None, options)
        except Exception as error:
            raise self._explain(error) from None

    def close(self) -> None:
        try:
            self._db.close()
        except Exception as error:
            raise self._explain(error) from None

    def _apply(self, batch: rocksdict.WriteBatch) -> None:
        if self._link:
            batch.delete(f"{_CHAIN}{self._link}".encode())
        else:
            batch.put(b"first", b"")
        batch.put(f"{_CHAIN}{self._link + 1}".encode(), b"")
        try:
            self._db.write(batch)
        except Exception as error:
            raise self._explain(error) from None
        self._link += 1

    def _explain(self, error: Exception) -> Exception:
        if any(words in str(error) for words in _FULL):
            return disk_full(self.folder)
        return StoreDamaged(f"the store in {self.folder} is damaged ({error})")


def disk_full(folder: Path) -> DiskFull:
    return DiskFull(
        f"the disk that holds {folder} is full. Nothing is lost, as Kafka has it all: "
        "make room there, or set CALLMESH_STATE_DIR to a larger disk"
    )


def _options() -> rocksdict.Options:
    """About 50 MiB of memory, whatever it holds."""
    blocks = rocksdict.BlockBasedOptions()
    blocks.set_block_cache(rocksdict.Cache(16 * _MIB))
    blocks.set_bloom_filter(10, False)  # most lookups are for an id that is new
    # Filters and indexes share that cache, in pieces: a whole one would push out everything else.
    blocks.set_cache_index_and_filter_blocks(True)
    blocks.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
    blocks.set_partition_filters(True)
    blocks.set_pin_top_level_index_and_filter(True)
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(rocksdict.DBCompressionType.lz4())
    options.set_write_buffer_size(16 * _MIB)
    options.set_target_file_size_base(32 * _MIB)
    options.set_max_bytes_for_level_base(64 * _MIB)
    options.set_max_open_files(256)
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(_MIB)
    return options
