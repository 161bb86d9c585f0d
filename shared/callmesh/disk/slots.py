"""Gives a worker a store that no other worker has open.

Workers may share a folder, so each service has numbered slots in it, and a worker locks the first
that is free. The lock ends with its process. A store's own folder has a random name: if the slot is
deleted under a worker, that worker can then never write among the files of the slot's next user.
"""

import errno
import fcntl
import logging
import os
import shutil
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO

import platformdirs

from callmesh.disk.rocks import RocksStore, StoreDamaged, disk_full
from callmesh.errors import SetupError

log = logging.getLogger("callmesh.worker")

_MAX_SLOTS = 1000
_NAME_LENGTH = 12
_LOCK = "callmesh.lock"
# A store that nobody has had open for this long holds customers' text for nothing.
_ABANDONED_SECONDS = 2 * 86_400


class Slot:
    """Without a `folder` it uses the user's cache, or a temporary folder if that is read-only.

    `key_id` is of the key that its rows are encrypted with. A store under any other is deleted.
    """

    def __init__(
        self, folder: str | None, group: str, key_id: str | None = None, *, empty: bool = False
    ) -> None:
        self._suffix = f"-{key_id}" if key_id else ""
        root = Path(folder).expanduser().absolute() if folder else _default_folder()
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            self.folder, self._lock = _take_free_slot(root, group)
            _delete_abandoned(root)
            if empty:
                self.discard()
            self.store = self._open()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise disk_full(root) from None
            raise SetupError(
                f"cannot keep a store in {root} ({error.strerror}): "
                "set CALLMESH_STATE_DIR to a folder that this user can write to"
            ) from None

    def discard(self) -> None:
        for folder in self.folder.glob("store-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        """Deletes the store, and frees the slot."""
        with self._lock:
            try:
                self.store.close()
            finally:
                self.discard()

    def _open(self) -> RocksStore:
        try:
            for folder in self.folder.glob(f"store-{'?' * _NAME_LENGTH}{self._suffix}"):
                return RocksStore(folder)
        except StoreDamaged as error:
            log.warning("%s, and is built again from Kafka", error)
        self.discard()
        try:
            return RocksStore(
                self.folder / f"store-{uuid.uuid4().hex[:_NAME_LENGTH]}{self._suffix}"
            )
        except StoreDamaged as error:
            raise SetupError(
                f"{error}, though it is new: set CALLMESH_STATE_DIR to another disk"
            ) from None


def _default_folder() -> Path:
    cache = platformdirs.user_cache_path("callmesh") / "state"
    with suppress(OSError):
        cache.mkdir(0o700, parents=True, exist_ok=True)
    if os.access(cache, os.W_OK):
        return cache
    # Under one name, so that a worker which starts afresh finds its store again.
    shared = Path(tempfile.gettempdir(), f"callmesh-state-{os.getuid()}")
    with suppress(OSError):
        shared.mkdir(0o700, exist_ok=True)
        if shared.lstat().st_uid != os.getuid():
            raise SetupError(f"{shared} belongs to another user: set CALLMESH_STATE_DIR")
    return shared


def _take_free_slot(root: Path, group: str) -> tuple[Path, IO[bytes]]:
    for number in range(_MAX_SLOTS):
        folder = root / f"{group}.{number}"
        folder.mkdir(0o700, exist_ok=True)  # it will hold customers' text
        if lock := _try_to_lock(folder):
            (folder / _LOCK).touch()
            return folder, lock
    raise SetupError(f"{_MAX_SLOTS:,} workers of {group} use {root}: set CALLMESH_STATE_DIR")


def _try_to_lock(folder: Path) -> IO[bytes] | None:
    lock = (folder / _LOCK).open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def _delete_abandoned(root: Path) -> None:
    for folder in [lock.parent for lock in root.glob(f"*/{_LOCK}")]:
        with suppress(OSError):  # another user's, or another worker has got there first
            used_at = max(path.stat().st_mtime for path in folder.rglob("*"))
            if time.time() - used_at > _ABANDONED_SECONDS and (lock := _try_to_lock(folder)):
                with lock:
                    for store in folder.glob("store-*"):
                        shutil.rmtree(store)
