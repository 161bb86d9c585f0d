"""What anyio's cancel scopes need, to run on a loop that is replayed and then thrown away.

This leans on anyio's private names. Its tests fail if they change.
"""

import asyncio
import sys
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

_BACKEND = "anyio._backends._asyncio"


class _OrderedSet(dict[Any, None]):
    def add(self, item: Any) -> None:
        self[item] = None

    def discard(self, item: Any) -> None:
        self.pop(item, None)

    remove = dict.__delitem__


def adapt_anyio(is_in_a_workflow: Callable[[], bool], refuse_io: Callable[[str], None]) -> None:
    """Changes nothing outside workflows. Call it once."""
    from anyio._backends._asyncio import CancelScope, WorkerThread

    initialise, start = CancelScope.__init__, WorkerThread.start

    # anyio keeps a scope's children in a set, and so cancels them in the order of their addresses.
    # A replay would then cancel calls, and run `finally` blocks, in another order.
    @wraps(initialise)
    def with_ordered_children(scope: Any, *args: Any, **options: Any) -> None:
        initialise(scope, *args, **options)
        if is_in_a_workflow():
            scope._child_scopes = _OrderedSet()

    # The thread's answer could never come back, and the run would wait for it in silence.
    def start_unless_in_a_workflow(thread: Any) -> None:
        if is_in_a_workflow():
            refuse_io("anyio.to_thread")
        start(thread)

    CancelScope.__init__ = with_ordered_children  # type: ignore[method-assign, assignment]
    WorkerThread.start = start_unless_in_a_workflow  # type: ignore[method-assign, assignment]


def repeats_a_cancellation(callback: object) -> bool:
    """A cancelled scope schedules this again and again, for as long as it has a task."""
    return getattr(callback, "__name__", None) == "_deliver_cancellation"


def forget_tasks(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """anyio would keep a task for ever if it is dropped inside a scope."""
    states = getattr(sys.modules.get(_BACKEND), "_task_states", {})
    for task in tasks:
        states.pop(task, None)
