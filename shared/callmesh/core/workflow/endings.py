"""Turns the exception that ended a workflow into its run's failure."""

from collections.abc import Iterator, Mapping, Set

from callmesh.errors import CallFailed, OverBudget, TerminalError
from callmesh.protocol.messages import Failure
from callmesh.protocol.secrets import hide
from callmesh.protocol.values import BadValue, explain, text_of, traceback_of


def explain_failure(
    error: BaseException,
    entry: int,
    failed_calls: Mapping[str, tuple[int, Failure]],
    secrets: Set[str],
) -> tuple[int, Failure, str | None]:
    """The entry that a retry goes back to, the failure, and a traceback if it looks like a bug."""
    calls = [cause for cause in _causes(error) if isinstance(cause, CallFailed)]
    known = [failed_calls[call.call_id] for call in calls if call.call_id in failed_calls]
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    trace = None
    if isinstance(error, CallFailed | BadValue):
        kind, message = "error" if error.kind == "cancelled" else error.kind, str(error)
    elif isinstance(error, TerminalError):
        kind, message = "budget" if isinstance(error, OverBudget) else "terminal", text_of(error)
    else:
        kind, message = "error", explain(error)
        trace = hide(traceback_of(error), secrets)
    lettered = trace is None and any(failure.dead_lettered for _, failure in known)
    failure = Failure(kind=kind, message=hide(message, secrets), dead_lettered=lettered)
    return min([entry, *(at for at, _ in known)]), failure, trace


def _causes(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    todo: list[BaseException | None] = [error]
    while todo:
        if (cause := todo.pop()) is not None and id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            todo += [cause.__cause__, cause.__context__]
            todo += cause.exceptions if isinstance(cause, BaseExceptionGroup) else []
