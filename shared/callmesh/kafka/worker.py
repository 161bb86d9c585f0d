"""A worker process from start to end: connect, serve, drain, or start afresh."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import uvloop
from confluent_kafka import KafkaException

from callmesh.disk.rocks import StoreDamaged
from callmesh.disk.slots import Slot
from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.kafka.app import WorkerApp
from callmesh.kafka.connection import Connection
from callmesh.kafka.host import Host
from callmesh.kafka.membership import Evicted
from callmesh.kafka.reader import Follower
from callmesh.kafka.recovery import cause_of
from callmesh.kafka.watchdog import LoopBlocked, Watchdog
from callmesh.monitoring.monitor import Monitor
from callmesh.protocol.records import TopicChanged
from callmesh.protocol.rows import UnreadableRow
from callmesh.runtime.logs import conceal_users_text
from callmesh.runtime.resources import open_resources
from callmesh.service import Service
from callmesh.settings import Settings
from callmesh.storage.storage import Storage

log = logging.getLogger("callmesh.worker")

_RESTARTS = "_CALLMESH_RESTARTS"
_MAX_BACKOFF_SECONDS = 5.0
_HEALTHY_SECONDS = 60.0
_WEDGED_SECONDS = 120.0
_UNWIND_SECONDS = 2.0
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
# A commit's thread needs the interpreter dozens of times, and by default waits 5 ms for each.
_SWITCH_SECONDS = 0.0005


class Wedged(Exception):
    pass


_EXPECTED = (
    KafkaException,
    BrokerUnreachable,
    Evicted,
    LoopBlocked,
    StoreDamaged,
    TopicChanged,
    Wedged,
)


class Worker:
    def __init__(
        self,
        service: Service,
        settings: Settings,
        *,
        grace: float,
        wait_for_broker: float | None,
        metrics_address: tuple[str, int],
    ) -> None:
        self._service = service
        self._settings = settings
        self._grace = grace
        self._wait_for_broker = wait_for_broker
        self._restarts = int(os.environ.pop(_RESTARTS, 0))
        self._monitor = Monitor(service, settings.namespace, metrics_address, self._restarts)
        self._began = time.monotonic()
        self._stop_signals = 0
        self._failing = threading.Lock()

    def run(self) -> NoReturn:
        """Ends the process, or replaces it with a fresh one."""
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: _exit(0))  # nothing is owned yet
        if self._restarts:
            time.sleep(min(0.1 * 2 ** min(self._restarts, 10), _MAX_BACKOFF_SECONDS))
        try:
            settings, storage = self._settings, Storage(self._settings)
            if storage.ring:
                conceal_users_text()
            group = f"{settings.namespace}.{self._service.name}"
            self._slot = Slot(settings.state_dir, group, storage.local_key_id)
            connection = Connection(self._service, settings, storage, self._wait_for_broker)
        except (BrokerUnreachable, KafkaException, SetupError) as error:
            if self._wait_for_broker is not None and isinstance(error, BrokerUnreachable):
                raise
            self._fail(error)
        uvloop.run(self._serve(connection))

    async def _serve(self, connection: Connection) -> NoReturn:
        loop = asyncio.get_running_loop()
        self._monitor.state = "starting"
        log.info("metrics at %s/metrics; store in %s", self._monitor.url, self._slot.folder)
        async with open_resources(self._service, {}) as resources:
            app = WorkerApp(connection, self._slot.store, resources, self._monitor, self._fail)
            host, stop = app.host, asyncio.Event()
            try:
                # Only now: a worker whose lifespan fails must not draw calls to itself.
                await asyncio.to_thread(connection.register)
            except (BrokerUnreachable, KafkaException, SetupError) as error:
                self._fail(error)
            for number in signal.SIGTERM, signal.SIGINT:
                loop.add_signal_handler(number, self._on_stop_signal, stop)
            Follower(
                connection.registry,
                lambda records: loop.call_soon_threadsafe(host.on_registry, records),
                self._fail,
            )
            watchdog = Watchdog(self._fail)
            forever = host.commit_forever(), host.check_forever(), host.tend_forever()
            chores = list(map(asyncio.create_task, forever))
            await app.start()
            _collect_less_often()
            sys.setswitchinterval(_SWITCH_SECONDS)
            while not await _within(1, stop):
                if name := host.handlers.wedged(_WEDGED_SECONDS):
                    self._fail(
                        Wedged(f"every handler of {name} is past its time, and will not end")
                    )
            await self._drain(app, host)
            for chore in chores:
                chore.cancel()
            watchdog.close()
        log.info("stopped")
        # Faust's services hold nothing, and a handler's thread may never return.
        _exit(0)

    def _on_stop_signal(self, stop: asyncio.Event) -> None:
        """A second signal ends the grace period, and a third the wait for handlers to unwind."""
        self._stop_signals += 1
        if self._stop_signals > 1:
            self._grace = 0
        stop.set()

    async def _drain(self, app: WorkerApp, host: Host) -> None:
        """Hands over the partitions, lets running handlers finish, and sends on their outcomes."""
        log.info("stopping: handlers have %g s to finish", self._grace)
        host.drain()
        began = time.monotonic()

        def is_over() -> bool:
            return not host.core.is_busy or time.monotonic() - began > self._grace

        # Without leases, only a partition's owner can record an outcome. And a worker with no
        # peer to hand over to can still answer its callers, until one comes.
        await _until(lambda: is_over() or (host.core.has_leases and not host.is_alone))
        await app.group.leave()
        await _until(lambda: not host.core.has_leases or is_over())
        last_words = host.give_up()
        with suppress(TimeoutError):
            async with asyncio.timeout(_UNWIND_SECONDS):
                await _until(lambda: not host.handlers.tasks or self._stop_signals > 2)
        try:
            await asyncio.to_thread(host.connection.sender.send_and_wait, last_words)
        except (BrokerUnreachable, SetupError) as error:
            self._fail(error)
        await asyncio.to_thread(host.connection.flush)
        await _in_background(self._monitor.flush, _UNWIND_SECONDS)

    def _fail(self, error: BaseException) -> NoReturn:
        """Memory may be ahead of Kafka, so nothing goes on from it. Any thread can call this."""
        self._failing.acquire()  # never released: the first cause is the one to report
        if isinstance(error, SetupError | UnreadableRow):
            log.error("%s", error)
            _exit(2)
        if isinstance(error, StoreDamaged):
            self._slot.discard()
        expected = isinstance(error, _EXPECTED)
        action = "stopping" if self._stop_signals else "starting afresh"
        log.error("%s: %s", action, cause_of(error), exc_info=None if expected else error)
        if self._stop_signals:
            _exit(1)
        healthy = time.monotonic() - self._began > _HEALTHY_SECONDS
        os.environ[_RESTARTS] = str(1 if healthy else self._restarts + 1)
        _start_again()


def _collect_less_often() -> None:
    """By default, the collector would spend its time on modules, and on runs that are open."""
    gc.collect()
    gc.freeze()
    # A run that leaves memory is old garbage, with cycles. At this interval, Python's usual ten and
    # ten would let a gigabyte of that pile up before a full collection.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, 3, 1)


def _start_again() -> NoReturn:
    _flush()
    # A process inherits the mask of the thread that calls exec.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _exit(code: int) -> NoReturn:
    _flush()
    os._exit(code)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError, RuntimeError):
            stream.flush()


async def _in_background(work: Callable[[], None], seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.to_thread(work), seconds)


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
