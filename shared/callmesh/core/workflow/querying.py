"""Calls a run's query functions, in such a way that its journal cannot change."""

import inspect
from collections.abc import Callable, Mapping, Set
from contextlib import closing
from typing import Any

from callmesh.core.workflow.loop import RunLoop, Stuck
from callmesh.protocol.messages import Failure, Response, response_of
from callmesh.protocol.secrets import hide
from callmesh.protocol.values import BadValue, explain

Queries = Mapping[str, Callable[[], Any]]


def run_query(queries: Queries, name: str | None, secrets: Set[str]) -> Response | Failure:
    """Without a name, it answers them all."""
    if name is not None and name not in queries:
        offered = f"it has {', '.join(queries)}" if queries else "see ctx.on_query"
        return _failure("invalid", f"the run has no query {name}: {offered}")
    found: list[Response | Failure] = []

    def ask() -> None:
        try:
            value = _ask(queries[name]) if name else {n: _ask(f) for n, f in queries.items()}
            found.append(response_of(value, "the query's answer"))
        except BadValue as error:
            found.append(_failure(error.kind, hide(str(error), secrets)))
        except Exception as error:
            found.append(_failure("error", hide(explain(error), secrets)))

    # On a loop of its own, so that I/O is refused, and no task that it makes joins the run.
    with closing(RunLoop()) as loop:
        try:
            loop.turn(ask)
        except Stuck as stuck:
            return _failure("error", f"the query is stuck: {stuck}")
    return found[0] if found else _failure("error", "the query did not return")


def _ask(function: Callable[[], Any]) -> Any:
    if inspect.iscoroutine(value := function()):
        value.close()
        raise TypeError("a query cannot wait: use a plain function")
    return value


def _failure(kind: str, message: str) -> Failure:
    return Failure(kind=kind, message=message, may_have_happened=False)
