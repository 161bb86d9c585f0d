"""A local broker's data folder, which one broker at a time may use."""

import base64
import fcntl
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from callmesh.errors import SetupError
from callmesh.local.properties import LOG_DIR

_FORMAT = 1
_MARKER = "callmesh-broker.json"
_TRASH = "callmesh-trash"
_HARMLESS = {".DS_Store", "lost+found"}
_ORPHAN_WAIT_SECONDS = 10.0


class _InUse(SetupError):
    pass


@contextmanager
def claim(folder: Path, id_if_new: str | None = None) -> Iterator[str]:
    """Hold `folder`, making it a broker's if it is new or empty. Yields its cluster id."""
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cluster_id = _cluster_id(folder, id_if_new or new_cluster_id())
            _wait_for_orphan(folder)
        except BlockingIOError:
            raise _InUse(
                f"the data folder {folder} is in use by another broker: stop it, or choose another"
            ) from None
        except OSError as error:
            cause = "it is a file" if folder.is_file() else error.strerror
            raise SetupError(f"cannot keep the broker's data in {folder}: {cause}") from error
        yield cluster_id


def has_data(folder: Path) -> bool:
    return (folder / _MARKER).exists() and (folder / LOG_DIR).exists()


def is_in_use(folder: Path) -> bool:
    """It waits for a broker whose launcher was killed to end."""
    if not os.path.exists(folder / _MARKER):  # noqa: PTH110
        return False
    try:
        with claim(folder):
            return False
    except _InUse:
        return True


def empty(folder: Path, *others: str) -> None:
    """Deletes the broker's topics, and the `others` that were kept beside them, and nothing else.

    It refuses a folder that is not a broker's, or is in use.
    """
    trash = folder / _TRASH
    with claim(folder):
        # Moved first, since Kafka would open what was left of a deletion that was cut short.
        batch = trash / uuid.uuid4().hex
        batch.mkdir(parents=True)
        for name in LOG_DIR, *others:
            with suppress(FileNotFoundError):
                (folder / name).rename(batch / name)
        shutil.rmtree(trash)


def _cluster_id(folder: Path, id_if_new: str) -> str:
    marker = folder / _MARKER
    if not marker.exists():
        if any(entry.name not in _HARMLESS for entry in folder.iterdir()):
            raise SetupError(
                f"{folder} is not empty and holds no broker's data: choose a new or empty folder"
            )
        marker.write_text(json.dumps({"format": _FORMAT, "cluster_id": id_if_new}))
    try:
        stored = json.loads(marker.read_bytes())
        if stored["format"] != _FORMAT:
            raise SetupError(
                f"{folder} has format {stored['format']} and this callmesh reads {_FORMAT}: "
                "upgrade callmesh, or choose another folder"
            )
        return str(stored["cluster_id"])
    except (ValueError, KeyError, TypeError) as error:
        raise SetupError(f"{marker} is damaged: choose another data folder") from error


def new_cluster_id() -> str:
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).rstrip(b"=").decode()


def _wait_for_orphan(folder: Path) -> None:
    """A killed launcher frees our lock at once, while its Kafka holds its own a little longer."""
    deadline = time.monotonic() + _ORPHAN_WAIT_SECONDS
    while True:
        try:
            with (folder / LOG_DIR / ".lock").open("r+b") as lock:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            return
