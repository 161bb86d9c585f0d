"""The supervisor, on a disk that is full once a file named `full` exists."""

import resource
import threading
import time

from on_kafka.services import FOLDER, supervisor

__all__ = ["supervisor"]

# Past the worker's log, which the limit applies to as well.
_FILE_BYTES = 100_000


def _limit_files_when_told():
    while not (FOLDER / "full").exists():
        time.sleep(0.02)
    resource.setrlimit(resource.RLIMIT_FSIZE, (_FILE_BYTES, _FILE_BYTES))
    (FOLDER / "limited").touch()


threading.Thread(target=_limit_files_when_told, daemon=True).start()
