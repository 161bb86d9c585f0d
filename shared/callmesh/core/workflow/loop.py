"""A private event loop that moves only when it is told to, so that asyncio code can be replayed."""

import asyncio
import contextvars
import heapq
import itertools
import sys
from collections import deque
from collections.abc import Callable, Set
from contextlib import suppress
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn

from callmesh.core.workflow.anyio_support import forget_tasks, repeats_a_cancellation
from callmesh.protocol.rows import RunRow

MAX_CALLBACKS_PER_TURN = 500_000
_MAX_CLOSES = 100
_MAX_CANCELLATIONS_PER_SCOPE = 100
_FRAMES_TO_AS_COMPLETED = 5
# True in work that the end of its run must not cancel, and so in the tasks that it makes.
PROTECTED = contextvars.ContextVar("protected", default=False)
_NEVER = 1e15  # seconds: sleep(math.inf) must not put an infinity in a row


class Stuck(KeyboardInterrupt):
    """A turn that does not end. asyncio lets a KeyboardInterrupt out of a task, so this is one."""


class _Ordered:
    """Hashes by creation order, so that the sets inside asyncio iterate alike on every replay."""

    _number: int

    def __hash__(self) -> int:
        return self._number


class _Future(_Ordered, asyncio.Future[Any]):
    def __init__(self, loop: "RunLoop") -> None:
        self._number = next(loop.numbers)
        super().__init__(loop=loop)


class _Task(_Ordered, asyncio.Task[Any]):
    def __init__(self, coro: Any, loop: "RunLoop", **options: Any) -> None:
        self._number = next(loop.numbers)
        super().__init__(coro, loop=loop, **options)
        # Every run's tasks share a few hashes, which would make asyncio's global set a list.
        asyncio._unregister_task(self)
        self._log_destroy_pending = False


class _Handle(asyncio.Handle):
    """Asyncio's own asks its loop whether to keep a traceback, each time that one is made."""

    __slots__ = ()

    def __init__(self, callback: Any, args: Any, loop: "RunLoop", context: Any) -> None:
        self._callback, self._args, self._loop, self._context = callback, args, loop, context
        self._cancelled = False
        self._repr = self._source_traceback = None


def refuse_io(what: str) -> NoReturn:
    raise RuntimeError(
        f"a workflow cannot do I/O ({what}): move it to an agent, and use `await ctx.call(...)`"
    )


def _no_io(name: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse_io(name)


if TYPE_CHECKING:  # the stubs would demand every I/O method; ours are filled in below
    _Loop = Any
else:
    _Loop = asyncio.AbstractEventLoop


class RunLoop(_Loop):  # type: ignore[misc]
    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.now = 0.0
        # Rises with each turn and each call that it makes. A turn that spins leaves it alone.
        self.headway = 0
        self.dead = False
        # For logs: whose loop this is, and whether it has taken this turn before.
        self.run: RunRow | None = None
        self.replaying = False
        self.secrets: Set[str] = frozenset()
        # Held strongly: a task that the collector closed would run `finally` inside another run.
        self.tasks: dict[asyncio.Task[Any], bool] = {}  # and whether each is protected
        self._ready: deque[Any] = deque()  # of asyncio's handles
        self._cancellations: dict[object, int] = {}
        self._next_turn: list[asyncio.Handle] = []
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._context = contextvars.Context()  # empty, so the host's variables cannot leak in

    def turn(self, action: Callable[..., object] | None = None, *args: Any) -> None:
        """Does `action` on this loop, then runs until everything is blocked."""
        self.headway += 1
        ready = self._ready
        if action is not None:
            ready.append(_Handle(action, args, self, self._context))
        if self._cancellations:
            ready += self._next_turn
            self._next_turn, self._cancellations = [], {}
        outer, host_task = self._enter()
        try:
            for _ in range(MAX_CALLBACKS_PER_TURN):
                if not ready:
                    return
                handle = ready.popleft()
                try:
                    if not handle._cancelled:
                        handle._context.run(handle._callback, *handle._args)
                except Stuck:
                    raise
                except BaseException:
                    pass  # such as SystemExit: its task has ended, and the worker must not
        finally:
            _leave(outer, host_task)
        raise Stuck(f"it ran {MAX_CALLBACKS_PER_TURN:,} callbacks without waiting for anything")

    @property
    def has_work(self) -> bool:
        return bool(self._ready)

    def next_timer(self) -> float | None:
        while self._timers and self._timers[0][2].cancelled():
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    def release_timer(self, now: float) -> bool:
        """Readies the earliest timer, if it is due.

        Only one, so that after an outage a short sleep still ends before a longer timeout.
        """
        due = self.next_timer()
        if due is None or due > now:
            return False
        self._ready.append(heapq.heappop(self._timers)[2])
        return True

    def close(self) -> None:
        """Drops every task. Their `finally` blocks run here, where they can start nothing."""
        self.dead = True
        if self.tasks:
            outer, host_task = self._enter()
            try:
                for task in list(self.tasks):
                    self._context.run(_close_coroutine, task)
            finally:
                _leave(outer, host_task)
            forget_tasks(self.tasks)
        self.tasks.clear()
        self._ready.clear()
        self._next_turn.clear()
        self._timers.clear()

    def _enter(self) -> tuple[Any, Any]:
        """Becomes the running loop. Returns the one that was, and its task, for `_leave`."""
        outer = asyncio._get_running_loop()
        # Python 3.14 allows one current task in a thread, so the host's task steps aside.
        host_task = asyncio.current_task(outer) if outer else None
        if outer and host_task:
            asyncio._leave_task(outer, host_task)
        asyncio._set_running_loop(self)
        return outer, host_task

    def time(self) -> float:
        return self.now

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return not self.dead

    def is_closed(self) -> bool:
        return self.dead

    def get_task_factory(self) -> None:
        return None

    def create_future(self) -> asyncio.Future[Any]:
        return _Future(self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if self.dead or _called_by_as_completed():
            coro.close()
            raise RuntimeError(
                "this run has left memory"
                if self.dead
                else "as_completed starts coroutines in an order that cannot be replayed: "
                "wrap each in asyncio.create_task first"
            )
        if options:
            options = {name: options[name] for name in ("name", "context") if options.get(name)}
        task = _Task(coro, self, **options)
        self.tasks[task] = PROTECTED.get()
        task.add_done_callback(self._task_done)
        return task

    def _task_done(self, task: asyncio.Task[Any]) -> None:
        self.tasks.pop(task, None)

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        handle = _Handle(
            callback, args, self, contextvars.copy_context() if context is None else context
        )
        if self.dead:
            return handle
        if type(callback) is MethodType and repeats_a_cancellation(callback):
            count = self._cancellations[callback] = self._cancellations.get(callback, 0) + 1
            # A task that outlasts these is waiting for a call, and no reply can come in this turn.
            if count > _MAX_CANCELLATIONS_PER_SCOPE:
                self._next_turn.append(handle)
                return handle
        self._ready.append(handle)
        return handle

    def call_later(
        self, delay: float, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        return self.call_at(self.now + delay, callback, *args, context=context)

    def call_at(
        self, when: float, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        if when != when:
            raise ValueError("a timer's time cannot be NaN")
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        if not self.dead and when < _NEVER:
            heapq.heappush(self._timers, (max(float(when), 0.0), next(self.numbers), handle))
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        pass

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        pass  # an exception that nobody awaits would be reported again by every replay


for _name in (
    *("add_reader", "add_writer", "add_signal_handler", "call_soon_threadsafe"),
    *("connect_read_pipe", "connect_write_pipe", "create_connection", "create_datagram_endpoint"),
    *("create_server", "create_unix_connection", "create_unix_server", "getaddrinfo"),
    *("getnameinfo", "run_in_executor", "sock_accept", "sock_connect", "sock_recv"),
    *("sock_sendall", "subprocess_exec", "subprocess_shell"),
):
    setattr(RunLoop, _name, _no_io(_name))


def _leave(outer: Any, host_task: Any) -> None:
    asyncio._set_running_loop(outer)
    if outer and host_task:
        asyncio._enter_task(outer, host_task)


def _close_coroutine(task: asyncio.Task[Any]) -> None:
    coroutine = task.get_coro()
    # A `finally` that awaits refuses to close, and each refusal gets one block further.
    for _ in range(_MAX_CLOSES):
        if coroutine is None or getattr(coroutine, "cr_frame", None) is None:
            return
        with suppress(BaseException):
            coroutine.close()


def _called_by_as_completed() -> bool:
    frame = sys._getframe(2)
    for _ in range(_FRAMES_TO_AS_COMPLETED):
        if frame.f_globals.get("__name__") != "asyncio.tasks" or frame.f_back is None:
            return False
        if frame.f_code.co_qualname.startswith(("as_completed", "_AsCompletedIterator")):
            return True
        frame = frame.f_back
    return False
