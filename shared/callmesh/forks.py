"""Keeps a forked child away from the Kafka clients that it inherits.

Their threads exist only in the parent. Closing one in the child, or merely freeing it, waits for
those threads for ever. So the child leaks them all, even at its exit. That includes clients that
the parent has finished with and not yet freed: a traceback or a reference cycle can hold one.
"""

import ctypes
import gc
import os
import sys
import threading

from callmesh.errors import SetupError
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.reader import Reader
from callmesh.kafka.sender import Sender
from callmesh.settings import Settings

_OWNERS = Cluster, Reader, Sender  # of librdkafka's objects

# By the thread that forks. Held from before the fork, since the child can collect garbage early.
_inherited: dict[int, list[object]] = {}
_is_store_inherited = False


def check_store(settings: Settings) -> None:
    """obstore starts one pool of threads for the whole process, and never a second."""
    if settings.blobs and _is_store_inherited:
        raise SetupError(
            "this process was forked from one that had used a blob store, or imported obstore, "
            "which hangs after a fork: make no call before the fork, or run gunicorn without "
            '--preload and multiprocessing with "spawn"'
        )


def leak(value: object) -> None:
    """A global variable would not do: those are freed at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _hold() -> None:
    owners = [each for each in gc.get_referrers(*_OWNERS) if type(each) in _OWNERS]
    readers = [each for each in owners if type(each) is Reader]
    # A suspended generator closes its reader when it is freed.
    _inherited[threading.get_ident()] = [*owners, *(gc.get_referrers(*readers) if readers else ())]


def _release() -> None:
    _inherited.pop(threading.get_ident(), None)


def _disown() -> None:
    global _is_store_inherited
    _is_store_inherited = "obstore" in sys.modules  # which a bucket imports on first use
    leak(list(_inherited.values()))
    _inherited.clear()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_disown)
