"""Stops blocking I/O in a workflow, which the run's own loop never sees."""

import asyncio
import sys
from functools import cache

from callmesh.core.workflow.anyio_support import adapt_anyio
from callmesh.core.workflow.loop import RunLoop, refuse_io

# Files are left alone: imports, tracebacks and logging open them.
_REFUSED = frozenset({"socket.connect", "socket.getaddrinfo", "subprocess.Popen", "os.system"})


@cache
def install_io_guard() -> None:
    sys.addaudithook(_audit)
    adapt_anyio(_is_in_a_workflow, refuse_io)


def _is_in_a_workflow() -> bool:
    return isinstance(asyncio._get_running_loop(), RunLoop)


def _audit(event: str, _: tuple[object, ...]) -> None:
    if event in _REFUSED and _is_in_a_workflow():
        refuse_io(event)
