"""Ties log lines to the run or call that wrote them, and keeps replays and secrets out."""

import asyncio
import logging
import traceback
from collections.abc import Set
from contextvars import ContextVar

from callmesh.core.state.observations import Notice
from callmesh.core.state.traces import Span, span_of_work
from callmesh.core.workflow.loop import RunLoop
from callmesh.protocol.messages import Request
from callmesh.protocol.rows import JobRow
from callmesh.protocol.secrets import hide

IDS = ("run_id", "call_id", "root", "capability", "trace_id", "span_id")

# Set in a handler's context.
CURRENT_JOB: ContextVar[tuple[Request, JobRow] | None] = ContextVar("job", default=None)
CURRENT_SECRETS: ContextVar[Set[str]] = ContextVar("secrets", default=frozenset())

_LEFT_OUT = " (its text is left out of logs, as the mesh is encrypted)"
_is_concealing = False


def ids_of(request: Request, span: Span | None = None, *, is_run: bool = False) -> dict[str, str]:
    ids = {
        "run_id": request.call_id if is_run else request.parent,
        "call_id": request.call_id,
        "root": request.root_id,
        "capability": request.capability,
        "trace_id": span and span.trace_id,
        "span_id": span and span.id,
    }
    return {name: value for name, value in ids.items() if value}


def conceal_users_text() -> None:
    """For the rest of the process. A log is not encrypted, and an error can quote any value."""
    global _is_concealing
    _is_concealing = True


def is_concealing() -> bool:
    return _is_concealing


def frames_of(error: BaseException) -> str:
    """Its traceback, without the text of it or of its causes."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}{_LEFT_OUT}"


def warn(notice: Notice) -> None:
    ids = ids_of(notice.about, is_run=notice.is_run) if notice.about else {}
    end = _LEFT_OUT if _is_concealing and notice.quoting else notice.quoting
    logging.getLogger("callmesh.worker").warning("%s%s", notice.text, end, extra=ids)


class Screen(logging.Filter):
    """For a handler of log records. It gives each record the `IDS` that are known."""

    def __init__(self, secrets: Set[str]) -> None:
        super().__init__()
        self._secrets = secrets

    def filter(self, record: logging.LogRecord) -> bool:
        loop, job, carried = asyncio._get_running_loop(), CURRENT_JOB.get(), CURRENT_SECRETS.get()
        ids = ids_of(job[0], span_of_work(job[1])) if job else {}
        if isinstance(loop, RunLoop) and loop.run is not None:
            if loop.replaying or loop.dead:
                return False
            ids = ids_of(loop.run.request, span_of_work(loop.run), is_run=True)
            carried = loop.secrets
        for name, value in ids.items():
            record.__dict__.setdefault(name, value)
        if _is_concealing and record.exc_info and (error := record.exc_info[1]):
            record.exc_info, record.exc_text = None, frames_of(error)
        if secrets := self._secrets | carried:
            self._hide(secrets, record)
        return True

    def _hide(self, secrets: Set[str], record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
        except Exception:  # logging's own report of it would print the arguments
            message = f"{record.msg!r} does not fit its arguments"
        record.msg, record.args = hide(message, secrets), None
        if record.exc_info:
            trace = logging.Formatter().formatException(record.exc_info)
            record.exc_info, record.exc_text = None, hide(trace, secrets)
