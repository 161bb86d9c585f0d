"""What an agent's handler is given. Every method is safe to call from a thread."""

import itertools
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar, cast, overload

from callmesh.call_blobs import CallBlobs
from callmesh.definitions import Resource
from callmesh.errors import TerminalError
from callmesh.protocol.base import Usage, add_usage
from callmesh.protocol.blobs import BlobStore
from callmesh.protocol.budget import Allowance
from callmesh.protocol.limits import MAX_EVENT_TEXT_BYTES, MAX_EVENTS_PER_EXECUTION
from callmesh.protocol.messages import Request
from callmesh.protocol.names import digest
from callmesh.protocol.values import clip
from callmesh.step_functions import result_type_of
from callmesh.step_log import StepLog, running_loop
from callmesh.steps import Steps

T = TypeVar("T")

# Takes an event's request, kind, sequence number, text and other fields.
Report = Callable[[Request, str, int, str | None, dict[str, Any]], None]

_FROM_FUNCTION: Any = object()
_OPENING = threading.Lock()


class AgentContext:
    """One attempt at one call."""

    def __init__(
        self,
        request: Request,
        resources: Mapping[Resource[Any], Any],
        report: Report,
        now: float = 0.0,
        open_log: Callable[[], StepLog] | None = None,
        secrets: set[str] | None = None,
        store: BlobStore | None = None,
    ) -> None:
        self._blobs = CallBlobs(store, request.data_key)
        self._open_log = open_log
        self._secrets = set[str]() if secrets is None else secrets  # to hide, and steps add theirs
        self._thread: threading.Thread | None = None  # of a plain `def` handler
        self._opened_steps: Steps | None = None
        self._began = now
        self._request = request
        self._resources = resources
        self._report = report
        self._sequence = itertools.count()
        self._usage: Usage = {}
        self._cancelled = False

    @property
    def call_id(self) -> str:
        """The same on every attempt, and after a crash. Use it as an idempotency key."""
        return self._request.call_id

    @property
    def attempt(self) -> int:
        """From 1. A crash repeats an attempt, so 1 does not prove that nothing has happened."""
        return self._request.attempt

    @property
    def cancelled(self) -> bool:
        """Nobody wants the answer any more. A thread cannot be interrupted, but it can look."""
        return self._cancelled

    @property
    def allowance(self) -> Allowance:
        """What a budget has set aside for this attempt. The handler must stay within it."""
        return Allowance._of(self._request.budget, self._began)

    def resource(self, resource: Resource[T]) -> T:
        """What one of this service's lifespans yielded."""
        if resource not in self._resources:
            raise LookupError(f"{resource.opener.__name__} is not a lifespan of this service")
        return cast(T, self._resources[resource])

    @overload
    def step(
        self, name: str, fn: Callable[[], Awaitable[T]], *, returns: Any = ...
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def step(
        self, name: str, fn: Callable[[], T], *, returns: Any = ...
    ) -> Coroutine[Any, Any, T]: ...

    def step(self, name: str, fn: Callable[[], Any], *, returns: Any = _FROM_FUNCTION) -> Any:
        """Runs `fn` and commits its result, or gives the result that an earlier attempt committed.

        The result's type is `returns`, or else `fn`'s return annotation, or else plain JSON. A name
        can be used again, in the same order on every attempt, but by one task only. A step that
        raises is not kept. In a plain `def` handler, this is `step_sync`.
        """
        steps = self._steps
        if running_loop() is None:
            return self.step_sync(name, fn, returns=returns)
        if not steps.log.is_on_loop:
            raise TerminalError("a step cannot be awaited on another event loop: use step_sync")
        return steps.take(name, fn, result_type_of(fn) if returns is _FROM_FUNCTION else returns)

    def step_sync(self, name: str, fn: Callable[[], T], *, returns: Any = _FROM_FUNCTION) -> T:
        """`step`, for a plain `def` handler or any other thread. It returns the result itself."""
        if self._steps.log.is_on_loop:
            raise TerminalError("step_sync would block the worker: use `await ctx.step(...)`")
        result_type = result_type_of(fn) if returns is _FROM_FUNCTION else returns
        return cast(T, self._steps.take_in_thread(name, fn, result_type))

    @property
    def step_id(self) -> str:
        """Inside a step, its idempotency key: its own, and the same on every attempt."""
        if (step := self._opened_steps.current if self._opened_steps else None) is None:
            raise TerminalError("ctx.step_id has a value only inside a step's function")
        return digest(self._request.capability, self.call_id, step.name)

    @property
    def _steps(self) -> Steps:
        """Most handlers take none, and pay nothing for them."""
        if self._opened_steps is None:
            if self._open_log is None:
                raise TerminalError("this context cannot take steps")
            with _OPENING:
                self._opened_steps = self._opened_steps or Steps(self, self._open_log())
                if self._cancelled:
                    self._opened_steps.log.close()
        return self._opened_steps

    def progress(self, text: str) -> None:
        """Tells viewers what is happening. The caller does not see it."""
        self._emit("progress", text)

    def token(self, text: str) -> None:
        """Streams the next piece of the answer to viewers."""
        self._emit("token", text)

    def thinking(self, text: str) -> None:
        """Streams the next piece of reasoning to viewers, apart from the answer."""
        self._emit("thinking", text)

    def spend(self, *, tokens: int = 0, usd: float = 0.0) -> None:
        """Adds to the `usage` of this call and of every run above it, even if the attempt fails."""
        if not (0 <= tokens < math.inf and 0 <= usd < math.inf):
            raise ValueError(f"spend takes amounts of zero or more, not {tokens=}, {usd=}")
        amounts: Usage = {"tokens": int(tokens), "usd": float(usd)}
        self._usage = add_usage(self._usage, {name: n for name, n in amounts.items() if n})

    def _emit(self, kind: str, text: str | None = None, **details: Any) -> None:
        sequence = next(self._sequence)
        if sequence < MAX_EVENTS_PER_EXECUTION and not self._cancelled:
            shown = None if text is None else clip(str(text), MAX_EVENT_TEXT_BYTES)
            self._report(self._request, kind, sequence, shown, details)
            if shown and self._opened_steps and kind != "step":
                self._opened_steps.note_said(kind, shown)


class BatchContext:
    """One attempt at several calls."""

    def __init__(self, calls: Sequence[AgentContext]) -> None:
        self._calls = calls

    @property
    def calls(self) -> Sequence[AgentContext]:
        """Each input's own context, in the inputs' order."""
        return self._calls

    def resource(self, resource: Resource[T]) -> T:
        """What one of this service's lifespans yielded."""
        return self._calls[0].resource(resource)
