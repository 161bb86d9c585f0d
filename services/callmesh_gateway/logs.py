"""Keeps users' text out of the log of a gateway that has a key ring.

The library leaves out the text of each traceback's error. But the web server, asyncio and the MCP
and A2A SDKs also quote requests and errors in their messages, and nothing marks which of their
words are a user's. So of another package's message, only its origin is logged.
"""

import logging
from typing import Any

from callmesh.errors import BrokerUnreachable, SetupError, StoreDown
from callmesh.runtime.logs import conceal_users_text

_OURS = "callmesh", "callmesh_gateway"
_ABOUT_THE_SETUP = BrokerUnreachable, SetupError, StoreDown, OSError


def conceal_in_logs() -> None:
    """For the rest of the process."""
    make_record = logging.getLogRecordFactory()

    def make_concealed(*arguments: Any, **options: Any) -> logging.LogRecord:
        return concealed(make_record(*arguments, **options))

    conceal_users_text()
    logging.setLogRecordFactory(make_concealed)


def concealed(record: logging.LogRecord) -> logging.LogRecord:
    if (record.name or "").partition(".")[0] not in _OURS:
        record.msg = "%s said something at %s:%d (its text is left out, as the mesh is encrypted)"
        record.args = record.name, record.filename, record.lineno
    elif isinstance(record.args, tuple):
        record.args = tuple(map(_without_text, record.args))
    return record


def _without_text(argument: object) -> object:
    if not isinstance(argument, BaseException) or isinstance(argument, _ABOUT_THE_SETUP):
        return argument
    return getattr(argument, "sqlite_errorname", type(argument).__name__)
