"""Runs a broker and workers on this machine, as children that end with their launcher."""

import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn, Self

import platformdirs

from callmesh.core.state.directory import Directory
from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.kafka import provision
from callmesh.kafka.clients import Clients
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.reader import Reader, from_beginning
from callmesh.local.broker import LocalBroker
from callmesh.local.processes import LOOPBACK, Child, free_port, stop_all
from callmesh.protocol.names import digest
from callmesh.settings import Settings

BLOBS = "blobs"  # within a data folder
_GRACE_SECONDS = 5
STOP_SECONDS = _GRACE_SECONDS + 5
_START_SECONDS = 1800.0  # a lifespan may download or train a model
_MAX_RESTARTS_A_MINUTE = 5


class Restarts:
    """Tells a program that has died now and then from one that keeps dying."""

    def __init__(self) -> None:
        self._times: list[float] = []

    def allow_another(self) -> bool:
        now = time.monotonic()
        self._times = [*(at for at in self._times if now - at < 60), now]
        return len(self._times) <= _MAX_RESTARTS_A_MINUTE


class Heartbeats:
    """Shows when a worker has begun to serve. It first makes the namespace's shared topics."""

    def __init__(self, cluster: Cluster) -> None:
        provision.ensure(cluster, provision.shared_plans(cluster.settings))
        self._reader = Reader(cluster, from_beginning(cluster, cluster.settings.topics.registry))
        self._directory = Directory()

    def poll(self, seconds: float) -> Mapping[str, float]:
        """The time of each service's latest heartbeat."""
        for record in self._reader.poll(seconds):
            self._directory.apply(record)
        return self._directory.heartbeats

    def close(self) -> None:
        self._reader.close()


@dataclass
class _Program:
    start: Callable[[], Child]
    child: Child
    restarts: Restarts = field(default_factory=Restarts)


class Launcher:
    """Children write to files in `logs`, or else to this process's own output."""

    def __init__(self, settings: Settings, say: Callable[[str], None], logs: Path | None = None):
        self.settings = settings
        self.is_serving = False  # until then, a child that dies is not started again
        self._say = say
        self._logs = logs
        self._broker: LocalBroker | None = None
        self._programs: list[_Program] = []
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(terminate_as_interrupt())
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:  # the broker goes last, so that workers can hand over
            stop_all((program.child for program in self._programs), STOP_SECONDS)

    def start_broker(
        self, port: int | None, data_dir: Path | None = None, stores: Path | None = None
    ) -> None:
        """With a port on which something already listens, that is taken to be the broker.

        `stores` is for the workers' stores, unless the settings name a folder.
        """
        if port and data_dir is None and is_listening(port):
            self.settings = replace(self.settings, brokers=f"{LOOPBACK}:{port}")
            self._say(f"Using the broker that is already at {self.settings.brokers}")
            return
        self._say("Starting Kafka")
        self._broker = self._stack.enter_context(LocalBroker(port, data_dir))
        # A store is of no use once its broker has gone, and holds the tickets' text.
        state_dir = (
            self.settings.state_dir
            or stores
            or self._stack.enter_context(
                tempfile.TemporaryDirectory(prefix="callmesh-state-", ignore_cleanup_errors=True)
            )
        )
        self.settings = replace(
            self.settings, brokers=self._broker.address, state_dir=str(state_dir)
        )

    def keep_blobs_locally(self, data_dir: Path | None) -> str | None:
        """Unless a store is named. The folder lasts as the broker's data does. Returns its URL."""
        if self.settings.blobs:
            return None
        if self._broker is None:  # it outlives us
            mesh = digest(self.settings.brokers)[:8]
            folder = platformdirs.user_data_path("callmesh") / f"blobs-{mesh}"
        elif data_dir:
            folder = data_dir.absolute() / BLOBS
        else:
            temporary = tempfile.TemporaryDirectory(
                prefix="callmesh-blobs-", ignore_cleanup_errors=True
            )
            folder = Path(self._stack.enter_context(temporary))
        self.settings = replace(self.settings, blobs=folder.as_uri())
        return self.settings.blobs

    @property
    def has_children(self) -> bool:
        return bool(self._programs)

    def connect(self) -> Cluster:
        return Cluster(Clients(self.settings))

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """For a child: ours, with these settings and `env`."""
        return {**os.environ, **self.settings.as_environment(), **env, "PYTHONHASHSEED": "0"}

    def start(self, name: str, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        """Runs `python ARGUMENTS`, with these settings in its environment."""
        environment = self.environment(env)
        log = self._logs and self._logs / f"{name}.log"

        def start() -> Child:
            return Child([sys.executable, *arguments], name=name, env=environment, log=log)

        self._programs.append(_Program(start, start()))

    def start_workers(
        self, targets: Mapping[str, str], env: Mapping[str, str], metrics_port: int = 0
    ) -> None:
        """One worker for each service's name and `module:name`. Returns once they all serve.

        They cannot share a port for metrics, so they count up from `metrics_port`, or take any.
        """
        waiting, began = set(targets), time.time()
        with closing(Heartbeats(self.connect())) as heartbeats:
            for number, (name, target) in enumerate(targets.items()):
                arguments = worker_arguments(target, metrics_port and metrics_port + number)
                self.start(name, ["-m", "callmesh", *arguments], env)
            while waiting:
                self.check()
                if time.time() - began > _START_SECONDS:
                    raise SetupError(f"{min(waiting)} did not start in {_START_SECONDS:.0f} s")
                waiting -= {name for name, at in heartbeats.poll(0.1).items() if at > began}
        self.is_serving = True

    def start_console(self, port: int) -> str | None:
        """Its address, or None if it is not installed. A busy port gives way to a free one."""
        if not (find_spec("fastapi") and find_spec("ag_ui")):
            self._say("For the console, install callmesh[gateway]")
            return None
        port = free_port() if is_listening(port) else port
        self.start("gateway", ["-m", "callmesh", "gateway", f"--port={port}", "--quiet"], {})
        self.wait_until_listening(port)
        return f"http://{LOOPBACK}:{port}"

    def wait_until_listening(self, port: int) -> None:
        began = time.monotonic()
        while not is_listening(port):
            self.check()
            if time.monotonic() - began > _START_SECONDS:
                raise SetupError(f"nothing listened on port {port} in {_START_SECONDS:.0f} s")
            time.sleep(0.1)

    def check(self) -> None:
        """Starts a child again if it has died. Raises if that cannot help."""
        if self._broker and (code := self._broker.process.poll()) is not None:
            raise BrokerUnreachable(f"the local broker ended with exit code {code}")
        for program in self._programs:
            child = program.child
            if (code := child.poll()) is None:
                continue
            if not self.is_serving or code == 2 or not program.restarts.allow_another():
                last_words = child.log_tail(1) or "see above"
                raise SetupError(f"{child.name} ended with exit code {code}: {last_words}")
            self._say(f"{child.name} ended with exit code {code}; starting it again")
            program.child = program.start()

    def wait(self) -> NoReturn:
        while True:
            self.check()
            time.sleep(0.2)


def worker_arguments(target: str, metrics_port: int) -> list[str]:
    return ["worker", target, f"--grace={_GRACE_SECONDS}", f"--metrics-port={metrics_port}"]


@contextmanager
def terminate_as_interrupt() -> Iterator[None]:
    """Makes SIGTERM unwind as Ctrl-C does. So does SIGINT, which a background shell ignores."""
    before = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
