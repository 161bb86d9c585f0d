"""What a workflow is given. Everything here gives the same answer when the run is replayed."""

import asyncio
import math
import random
import uuid
import warnings
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Generic, Literal, NoReturn, TypedDict, TypeVar, Unpack, cast, overload

from callmesh.capability import Capability, Offer, as_capability
from callmesh.definitions import Topic
from callmesh.errors import CallFailed
from callmesh.protocol.budget import check_amount
from callmesh.protocol.limits import MAX_FALLBACKS
from callmesh.protocol.names import check_name
from callmesh.protocol.priority import Priority, priority_or_none
from callmesh.protocol.retry import Retry
from callmesh.protocol.rows import Delayed
from callmesh.protocol.value_types import ValueType, type_for
from callmesh.protocol.values import check_id, clip
from callmesh.running_workflow import RunningWorkflow

In = TypeVar("In")
Out = TypeVar("Out")
T = TypeVar("T")


class DefaultTimeout(float):
    """A timeout that nobody chose. It is there for a callee that is stuck, not one that waits."""


DEFAULT_TIMEOUT = DefaultTimeout(3600.0)
DEFAULT_RETRY = Retry()
_NO_DEFAULT: Any = object()
_MAX_REASON_BYTES = 500
_MAX_DELAY_SECONDS = 10**9


@dataclass(frozen=True)
class Delay:
    """Why a call cannot go on for now. `until` is when the callee expects to be back."""

    reason: str
    until: datetime | None


@dataclass(frozen=True)
class Answered(Generic[T]):
    """An answer with its author. `by` is None when nobody answered, and `value` is the default."""

    value: T
    by: str | None
    comment: str | None = None


@dataclass(frozen=True)
class Received(Generic[T]):
    """A signal whose sender may be waiting in `handle.ask`. Only the first answer is sent."""

    value: T
    _instance: RunningWorkflow = field(repr=False)
    _ask_id: str | None = field(repr=False)

    def reply(self, answer: Any = None) -> None:
        self._instance.answer(self._ask_id, answer)

    def refuse(self, reason: str) -> None:
        """The sender gets `CallFailed`, with the kind `terminal`. The run goes on."""
        self._instance.refuse(self._ask_id, "terminal", str(reason))


class CallOptions(TypedDict, total=False):
    """The keywords of `ctx.call`, for code that passes them on."""

    timeout: float | None
    retry: Retry
    fallback: Sequence[Capability[Any, Any] | str]
    on_delay: Callable[[Delay], object] | None
    priority: Priority | None


class WorkflowContext:
    """One run. For waiting, use asyncio itself: `sleep`, `timeout`, `gather` and the rest."""

    def __init__(self, instance: RunningWorkflow) -> None:
        self._instance = instance

    @property
    def run_id(self) -> str:
        return self._instance.request.call_id

    @property
    def memory(self) -> dict[str, Any]:
        """JSON data shared by the runs of one key. Changes are kept if this run completes."""
        if self._instance.request.key is None:
            raise RuntimeError("ctx.memory needs a keyed workflow: declare it with key=...")
        return self._instance.memory

    @property
    def usage(self) -> dict[str, float]:
        """The `tokens` and `usd` that this run's ended calls have reported."""
        return dict(self._instance.usage)

    @property
    def should_continue_as_new(self) -> bool:
        """True once the journal has 1,000 entries or 16 MB, which is well within its limits."""
        return self._instance.is_long

    @property
    def _key(self) -> str | None:
        return self._instance.request.key

    @property
    def _replays_first_release(self) -> bool:
        """Whether release 0.1.0 first took this step, which a pattern must then take as it did."""
        return self._instance.is_under_first_rules

    @cached_property
    def random(self) -> random.Random:
        return self._instance.random

    def uuid(self) -> uuid.UUID:
        return uuid.UUID(int=self.random.getrandbits(128), version=4)

    def now(self) -> datetime:
        """When the run was last woken. It never goes back."""
        return datetime.fromtimestamp(self._instance.now, UTC)

    def progress(self, text: str, *, data: Any = None) -> None:
        """Tells viewers what is happening, with any JSON data. A replay does not say it again."""
        self._instance.note(text, data)

    def publish(self, topic: Topic, value: Any, *, key: str | None = None) -> None:
        """Writes JSON to one of the workflow's `publishes`, once, in this step's transaction.

        The record's key is by default the run's key, or else its id.
        """
        if not isinstance(topic, Topic):
            raise TypeError(f"a topic must be such as Topic('notices'), not {topic!r}")
        self._instance.publish(topic, value, None if key is None else check_id("a key", key))

    @overload
    async def call(
        self,
        capability: Capability[In, Out],
        value: In,
        *,
        timeout: float | None = ...,
        retry: Retry = ...,
        fallback: Sequence[Capability[In, Out] | str] = ...,
        on_delay: Callable[[Delay], object] | None = ...,
        priority: Priority | None = ...,
    ) -> Out: ...

    @overload
    async def call(
        self,
        capability: str,
        value: Any,
        *,
        timeout: float | None = ...,
        retry: Retry = ...,
        fallback: Sequence[Capability[Any, Any] | str] = ...,
        on_delay: Callable[[Delay], object] | None = ...,
        priority: Priority | None = ...,
    ) -> Any: ...

    async def call(
        self,
        capability: Capability[Any, Any] | str,
        value: Any,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        retry: Retry = DEFAULT_RETRY,
        fallback: Sequence[Capability[Any, Any] | str] = (),
        on_delay: Callable[[Delay], object] | None = None,
        priority: Priority | None = None,
    ) -> Any:
        """Calls a capability, and returns its output or raises `CallFailed`.

        `timeout` is in seconds, and bounds the whole call, queueing and retries included; a
        redrive starts it afresh. The default, an hour, does not run while the callee only waits,
        as for a person. The call moves on to the next `fallback`, with fresh attempts, when its
        attempts run out, its circuit breaker is open, or nobody serves it. `on_delay` is called
        once if the callee turns out to be down, and the call goes on. Cancelling the wait cancels
        the callee. `priority` is by default the run's own.
        """
        check_timeout(timeout)
        _check_retry(retry)
        others = [fallback] if isinstance(fallback, str | Capability) else fallback
        if len(others) > MAX_FALLBACKS:
            raise ValueError(f"{len(others)} fallbacks were given; the limit is {MAX_FALLBACKS}")
        names = [as_capability(other).name for other in others]
        tell = None if on_delay is None else lambda entry: on_delay(_delay(entry))
        typed = as_capability(capability)
        priority = priority_or_none(priority)
        return await self._instance.call(typed, value, timeout, retry, names, tell, priority)

    @overload
    def start(
        self,
        capability: Capability[In, Out] | str,
        value: In,
        *,
        detach: Literal[False] = ...,
        **options: Unpack[CallOptions],
    ) -> asyncio.Task[Out]: ...

    @overload
    def start(
        self,
        capability: Capability[In, Any] | str,
        value: In,
        *,
        detach: Literal[True],
        id: str | None = ...,
        retry: Retry = ...,
        priority: Priority | None = ...,
        delay: float | None = ...,
        at: datetime | None = ...,
    ) -> str: ...

    def start(
        self,
        capability: Capability[Any, Any] | str,
        value: Any,
        *,
        detach: bool = False,
        **options: Any,
    ) -> asyncio.Task[Any] | str:
        """Makes a call without waiting, and returns its task. The run's end cancels it.

        With `detach`, it returns the call's id instead. That call outlives the run, as if a client
        had made it: it has no timeout, and is outside the run's budgets. It can be put off, by
        `delay` seconds or until `at`.
        """
        typed = as_capability(capability)
        if detach:
            return self._detach(typed, value, **options)
        return asyncio.create_task(self.call(typed, value, **options))

    def _detach(
        self,
        capability: Capability[Any, Any],
        value: Any,
        *,
        id: str | None = None,  # noqa: A002
        retry: Retry = DEFAULT_RETRY,
        priority: Priority | None = None,
        delay: float | None = None,
        at: datetime | None = None,
    ) -> str:
        _check_retry(retry)
        if retry.on_exhausted == "hold":
            raise ValueError("a detached call cannot be held; its dead letter can be redriven")
        call_id = None if id is None else check_id("an id", id)
        priority, not_before = priority_or_none(priority), start_time(delay, at, self._instance.now)
        return self._instance.detach(capability, value, call_id, retry, priority, not_before)

    def cancel(
        self,
        capability: Capability[Any, Any] | str,
        id: str,  # noqa: A002
        *,
        reason: str = "cancelled by another run",
    ) -> None:
        """Cancels a detached call, which any run may have started. One that has ended stays so."""
        name, why = as_capability(capability).name, clip(str(reason), _MAX_REASON_BYTES)
        self._instance.cancel_detached(name, check_id("an id", id), why)

    @overload
    async def ask(
        self,
        question: str,
        answer_type: type[T],
        *,
        queue: str = ...,
        context: Any = ...,
        timeout: float | None = ...,
        default: T = ...,
        with_author: Literal[False] = ...,
    ) -> T: ...

    @overload
    async def ask(
        self,
        question: str,
        answer_type: type[T],
        *,
        queue: str = ...,
        context: Any = ...,
        timeout: float | None = ...,
        default: T = ...,
        with_author: Literal[True],
    ) -> Answered[T]: ...

    @overload
    async def ask(
        self,
        question: str,
        answer_type: Any,
        *,
        queue: str = ...,
        context: Any = ...,
        timeout: float | None = ...,
        default: Any = ...,
        with_author: bool = ...,
    ) -> Any: ...

    async def ask(
        self,
        question: str,
        answer_type: Any,
        *,
        queue: str = "default",
        context: Any = None,
        timeout: float | None = None,
        default: Any = _NO_DEFAULT,
        with_author: bool = False,
    ) -> Any:
        """Puts a question in an inbox queue, and waits for the first valid answer.

        `context` is JSON data to show with it. After `timeout` seconds it returns `default`, or
        without one raises `CallFailed`. With `with_author`, it returns an `Answered`.
        """
        check_timeout(timeout)
        wanted, queue = _checked_type(answer_type, "the answer"), check_name("queue", queue)
        try:
            given = await self._instance.ask(str(question), wanted, queue, context, timeout)
        except CallFailed as failure:
            if failure.kind != "timeout" or default is _NO_DEFAULT:
                raise
            return Answered(default, None) if with_author else default
        return Answered(*given) if with_author else given[0]

    async def uninterrupted(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs `work` to its end, even if this wait is cancelled or the run ends meanwhile.

        A cancellation is raised afterwards. Only `runs cancel --force` cuts it short.
        """
        return cast(T, await self._instance.uninterrupted(work))

    def seal(self) -> None:
        """An operator's retry of this run will not go back before this point.

        Call it after undoing something, or a retry would take the undone work for done.
        """
        self._instance.seal()

    def budget(
        self,
        *,
        tokens: int | None = None,
        usd: float | None = None,
        seconds: float | None = None,
        calls: int | None = None,
        share: float | None = None,
    ) -> AbstractContextManager[None]:
        """Limits the calls made inside the `with` block, together with all below them.

        A call that the budget cannot pay for raises `CallFailed` with the kind `budget`. With
        `share`, a workflow called here is given at most that part of what the budgets have left.
        """
        if share is not None and not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, not {share!r}")
        given = {"tokens": tokens, "usd": usd, "calls": calls, "seconds": seconds}
        amounts = {name: amount for name, amount in given.items() if amount is not None}
        for name, amount in amounts.items():
            check_amount(name, amount)
        amounts.pop("seconds", None)
        return self._instance.budget(amounts, seconds, None if share is None else float(share))

    def unbudgeted(self) -> AbstractContextManager[None]:
        """Frees the `with` block's calls from every budget. It is for what must be done."""
        return self._instance.budget({}, None, None, lifts=True)

    async def catalog(self, *, allow: Sequence[str] = ("*",)) -> list[Offer]:
        """The registered capabilities that match any of the names or glob patterns, by name."""
        patterns = [allow] if isinstance(allow, str) else list(allow)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"allow takes names or patterns such as 'crm.*', not {allow!r}")
        return [Offer(**offer) for offer in await self._instance.catalog(patterns)]

    @overload
    async def receive(
        self, name: str, value_type: type[T], *, with_reply: Literal[False] = ...
    ) -> T: ...

    @overload
    async def receive(
        self, name: str, value_type: type[T], *, with_reply: Literal[True]
    ) -> Received[T]: ...

    @overload
    async def receive(self, name: str, value_type: Any = ..., *, with_reply: bool = ...) -> Any: ...

    async def receive(self, name: str, value_type: Any = Any, *, with_reply: bool = False) -> Any:
        """Waits for the next signal of that name, which may have come already.

        A signal that does not fit the type is passed over, with a progress event that says why.
        With `with_reply`, it returns a `Received`. Without, a sender who asked is answered None.
        """
        value, ask_id = await self._instance.receive(name, _checked_type(value_type, "a signal"))
        if with_reply:
            return Received(value, self._instance, ask_id)
        if ask_id:
            self._instance.answer(ask_id, None)
        return value

    def on_query(self, name: str, read: Callable[[], Any]) -> None:
        """From now on, `handle.query(name)` gives what `read` returns. It must change nothing."""
        if not callable(read):
            raise TypeError(f"a query must be a function, such as lambda: total, not {read!r}")
        self._instance.queries[check_id("a query's name", name)] = read

    def continue_as_new(self, value: Any) -> NoReturn:
        """Ends this code, and starts the newest version on `value`, with an empty journal.

        The run keeps its id, its key, its callers, and the signals that it has not received.
        """
        self._instance.continue_as_new(value)


def start_time(delay: float | None, at: datetime | None, now: float) -> float | None:
    """None for at once."""
    if at is not None:
        if delay is not None:
            raise ValueError("give either delay or at, and not both")
        if not isinstance(at, datetime) or at.utcoffset() is None:
            raise ValueError(f"at must be a datetime with a time zone, not {at!r}")
        delay = max(at.timestamp() - now, 0)
    if delay is not None and not 0 <= delay <= _MAX_DELAY_SECONDS:
        raise ValueError(f"a call can be put off by 0 to 1e9 seconds, and not by {delay!r}")
    return now + delay if delay else None


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be more than zero seconds, or None, not {timeout!r}")


def _check_retry(retry: Retry) -> None:
    if not isinstance(retry, Retry):
        raise TypeError(f"retry must be a Retry, such as Retry(attempts=3), not {retry!r}")


def _delay(entry: Delayed) -> Delay:
    until = None if entry.until is None else datetime.fromtimestamp(entry.until, UTC)
    return Delay(entry.reason, until)


def _checked_type(annotation: Any, what: str) -> ValueType[Any]:
    """Its sender does not have this type, and so cannot tell which member of a union it will be."""
    value_type = type_for(annotation)
    for hazard in value_type.shape.ambiguities:
        warnings.warn(f"{what} may arrive as another class: {hazard}", stacklevel=3)
    return value_type
