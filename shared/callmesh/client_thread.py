"""One connected `Client`, on an event loop in a thread of its own."""

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

from callmesh import forks
from callmesh.client import Client
from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.settings import Settings

T = TypeVar("T")

_CLOSED = "the client was closed; get the call again with client.handle"
_FORKED = "this began before the process forked: begin it again, as with handle.events()"
_STUCK = (
    "This process was forked while its parent was using Kafka, which can leave a lock of the C "
    "library held. If Kafka is up, restart this process, and make no call before the fork."
)

_running: set["ClientThread"] = set()
_is_exiting = False
_was_forked_in_use = False


class ClientThread:
    """Connects at once, in the background. It serves one process, and connects only once."""

    def __init__(self, settings: Settings) -> None:
        _check_threads()
        forks.check_store(settings)
        self.client = Client._from(settings)
        self._pid = os.getpid()
        self._loop = _Loop()
        self._connected: Future[None] = Future()
        self._stopping = asyncio.Event()
        # Nothing may be given to the loop after it is told to stop, or its caller would hang.
        # Re-entrant, since a signal handler or the garbage collector can stop it.
        self._lock = threading.RLock()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._serve, name="callmesh client", daemon=True)
        _running.add(self)
        self._thread.start()

    @property
    def is_usable(self) -> bool:
        return not (self._is_inherited or self._is_stopped or self.client._broken)

    def wait_until_connected(self) -> None:
        self._connected.result()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Does it on the loop, with the caller's context variables. Ctrl-C cancels it."""
        try:
            return self._wait_for(work)
        except RuntimeError:
            # A daemon thread that the program's exit has woken should end without a traceback.
            if _is_exiting and threading.current_thread().daemon:
                raise SystemExit from None
            raise

    def _wait_for(self, work: Callable[[], Awaitable[T]]) -> T:
        async def awaited() -> T:
            return await work()

        if self._is_inherited:
            raise RuntimeError(_FORKED)
        self.wait_until_connected()
        with self._lock:
            if self._is_stopped:
                raise RuntimeError(_CLOSED)
            future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise RuntimeError(_CLOSED) from None
        finally:
            future.cancel()

    def stop(self) -> None:
        """Does not wait."""
        if self._is_inherited:
            return
        with self._lock:
            if not self._is_stopped:
                self._is_stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        """Waits for what is being sent. One that is still connecting has sent nothing."""
        self.stop()
        if not self._is_inherited and self._connected.done():
            self._thread.join()

    @property
    def _is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._stay_connected())
        finally:
            _running.discard(self)

    async def _stay_connected(self) -> None:
        try:
            await self.client.__aenter__()
        except Exception as error:
            if _was_forked_in_use and isinstance(error, BrokerUnreachable):
                error.add_note(_STUCK)
                if "no answer" in str(error):
                    forks.leak(error)  # freeing its Kafka client would wait for the stuck thread
            self.stop()
            self._connected.set_exception(error)
            return
        self._connected.set_result(None)
        await self._stopping.wait()
        await self.client.__aexit__()


class _Loop(asyncio.SelectorEventLoop):
    """Gives each blocking job a daemon thread.

    In asyncio's own pool, a few waiting handles would hold up all others. That pool also delays
    the program's exit, and refuses work once the main thread has ended.
    """

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        future: Future[T] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(func(*args))
                except BaseException as error:
                    future.set_exception(error)

        try:
            threading.Thread(target=work, name="callmesh job", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread at exit
            work()
        return asyncio.wrap_future(future, loop=self)


def _check_threads() -> None:
    """On greenlets, librdkafka's polls never yield, and the whole process would freeze."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        raise SetupError(
            "BlockingClient needs real threads, and gevent has replaced them: run gunicorn with "
            "--threads in place of --worker-class gevent, or call through the gateway's HTTP API"
        )


@atexit.register
def _close_all() -> None:
    """Or librdkafka's threads would run on while the process frees what they use."""
    global _is_exiting
    _is_exiting, threads = True, list(_running)
    for thread in threads:
        thread.stop()
    with suppress(KeyboardInterrupt):
        for thread in threads:
            thread.close()


def _disown_all() -> None:
    global _was_forked_in_use
    _was_forked_in_use |= bool(_running)
    forks.leak(list(_running))
    _running.clear()


os.register_at_fork(after_in_child=_disown_all)
