"""Calls capabilities from code without asyncio.

Each method hands its arguments to the method of the same name on `Client` or `Handle`, which has
the logic, the defaults and the full description.
"""

import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

from callmesh.capability import Capability
from callmesh.client import Client
from callmesh.client_thread import ClientThread
from callmesh.handle import Handle
from callmesh.protocol.events import Event
from callmesh.protocol.priority import Priority
from callmesh.protocol.retry import Retry
from callmesh.views.questions import Question

In = TypeVar("In")
Out = TypeVar("Out")
T = TypeVar("T")


class _Options(TypedDict, total=False):
    """The keyword arguments of `Client.call` and `Client.start`."""

    id: str | None
    timeout: float | None
    retry: Retry | None
    priority: Priority | None
    delay: float | None
    at: datetime | None


class BlockingClient:
    """`Client` for code without asyncio. Use it in a `with`, or keep one for the whole program.

    Any number of threads can share it. It connects on first use, and again after a fork, a failed
    connection or `close`.
    """

    def __init__(
        self,
        *,
        brokers: str | None = None,
        namespace: str | None = None,
        properties: Mapping[str, object] | None = None,
    ) -> None:
        self._unconnected = Client(brokers=brokers, namespace=namespace, properties=properties)
        self._thread: ClientThread | None = None
        self._stop_thread: Callable[[], object] = lambda: None
        # By process, since a fork can copy a lock while another thread holds it.
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> Self:
        self._usable_thread().wait_until_connected()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Threads that are waiting get a `RuntimeError`. Their calls go on in the mesh."""
        with self._lock:
            thread, self._thread = self._thread, None
            self._stop_thread()
        if thread is not None:
            thread.close()

    @overload
    def call(
        self, capability: Capability[In, Out], value: In, **options: Unpack[_Options]
    ) -> Out: ...

    @overload
    def call(self, capability: str, value: Any, **options: Unpack[_Options]) -> Any: ...

    def call(
        self, capability: Capability[Any, Any] | str, value: Any, **options: Unpack[_Options]
    ) -> Any:
        """Starts a call, and returns its output or raises `CallFailed`."""
        return self._run(lambda client: client.call(capability, value, **options))

    @overload
    def start(
        self, capability: Capability[In, Out], value: In, **options: Unpack[_Options]
    ) -> "BlockingHandle[Out]": ...

    @overload
    def start(
        self, capability: str, value: Any, **options: Unpack[_Options]
    ) -> "BlockingHandle[Any]": ...

    def start(
        self, capability: Capability[Any, Any] | str, value: Any, **options: Unpack[_Options]
    ) -> "BlockingHandle[Any]":
        """Returns once Kafka has the request. It waits for a capability that nobody offers yet."""
        handle = self._run(lambda client: client.start(capability, value, **options))
        return BlockingHandle(self, handle)

    @overload
    def handle(self, id: str, capability: Capability[Any, Out]) -> "BlockingHandle[Out]": ...

    @overload
    def handle(self, id: str, capability: str | None = ...) -> "BlockingHandle[Any]": ...

    def handle(
        self,
        id: str,  # noqa: A002
        capability: Capability[Any, Any] | str | None = None,
    ) -> "BlockingHandle[Any]":
        """A call that any process started. Its methods raise `LookupError` if there is none."""
        return BlockingHandle(self, self._unconnected.handle(id, capability))

    def questions(self, queue: str | None = None) -> list[Question]:
        """The open questions, oldest first."""
        return self._run(lambda client: client.questions(queue))

    def answer(
        self, question: Question | str, value: Any, *, by: str, comment: str | None = None
    ) -> None:
        """Returns once a worker has taken the answer, or raises `AnswerRefused` with the reason."""
        self._run(lambda client: client.answer(question, value, by=by, comment=comment))

    def _run(self, method: Callable[[Client], Awaitable[T]]) -> T:
        thread = self._usable_thread()
        return thread.run(lambda: method(thread.client))

    @property
    def _lock(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _usable_thread(self) -> ClientThread:
        with self._lock:
            if self._thread is None or not self._thread.is_usable:
                self._stop_thread()
                thread = ClientThread(self._unconnected._settings)
                # A client that is dropped without `close` must not leave its threads running.
                finalizer = weakref.finalize(self, thread.stop)
                finalizer.atexit = False  # the program's own exit handlers may still call
                self._thread, self._stop_thread = thread, finalizer
            return self._thread


class BlockingHandle(Generic[Out]):
    """A call in the mesh. Get one from `BlockingClient.start` or `BlockingClient.handle`."""

    def __init__(self, client: BlockingClient, handle: Handle[Out]) -> None:
        self.id = handle.id
        self._client = client
        self._handle = handle

    def result(self, *, timeout: float | None = None) -> Out:
        """The output, or `CallFailed`. Past `timeout` seconds, `TimeoutError`: the call goes on."""
        return self._run(lambda handle: handle.result(timeout=timeout))

    def events(self) -> Iterator[Event]:
        """What happens in the call's whole tree, from its start until the call ends."""
        thread = self._client._usable_thread()
        # If this is dropped half way, the loop closes it, as it does any async generator.
        events = self._on(thread.client).events()
        while (event := thread.run(lambda: anext(events, None))) is not None:
            yield event

    def signal(self, name: str, value: Any = None) -> None:
        """Sends a value to the run's `ctx.receive(name, ...)`."""
        self._run(lambda handle: handle.signal(name, value))

    @overload
    def ask(
        self, name: str, value: Any, answer_type: type[T], *, timeout: float | None = ...
    ) -> T: ...

    @overload
    def ask(
        self, name: str, value: Any = ..., answer_type: Any = ..., *, timeout: float | None = ...
    ) -> Any: ...

    def ask(
        self, name: str, value: Any = None, answer_type: Any = Any, *, timeout: float | None = None
    ) -> Any:
        """Sends a signal, and returns the run's answer to it, or raises `CallFailed`."""
        return self._run(lambda handle: handle.ask(name, value, answer_type, timeout=timeout))

    @overload
    def query(
        self, name: str | None, answer_type: type[T], *, timeout: float | None = ...
    ) -> T: ...

    @overload
    def query(
        self, name: str | None = ..., answer_type: Any = ..., *, timeout: float | None = ...
    ) -> Any: ...

    def query(
        self, name: str | None = None, answer_type: Any = Any, *, timeout: float | None = 30.0
    ) -> Any:
        """What the run's `ctx.on_query(name, ...)` gives now. With no name, a dict of them all."""
        return self._run(lambda handle: handle.query(name, answer_type, timeout=timeout))

    def cancel(self, reason: str = "cancelled by the caller") -> None:
        """Cancels the call and all below it. A workflow's `finally` blocks still run."""
        self._run(lambda handle: handle.cancel(reason))

    def pause(self) -> None:
        """Stops the run and the runs below it from going on. Calls that are out still end."""
        self._run(lambda handle: handle.pause())

    def resume(self) -> None:
        self._run(lambda handle: handle.resume())

    def _run(self, method: Callable[[Handle[Out]], Awaitable[T]]) -> T:
        return self._client._run(lambda client: method(self._on(client)))

    def _on(self, client: Client) -> Handle[Out]:
        """A handle belongs to one connection. On a later one, the call is found again by its id."""
        handle = self._handle
        if handle._client is not client:
            handle = self._handle = client.handle(self.id, handle._capability)
        return handle
