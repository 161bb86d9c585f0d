"""A fresh server for each of a peer's runs. Each syncs every commit to disk."""

import os
import pwd
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from callmesh.local.processes import LOOPBACK, Child, free_port

PROGRAMS = Path(".tools/peer-servers/bin").absolute()
RESTATE = Path(".tools/restate/node_modules/@restatedev").absolute()
_START_SECONDS = 60
_TEMPORAL_SETTINGS = (
    "frontend.enableServerVersionCheck=false",
    "system.enableEagerWorkflowStart=true",
    "system.enableActivityEagerExecution=true",
    "history.transferProcessorMaxPollRPS=1000",  # the default adds 50 ms to each hop
)
_RESTATE_SETTINGS = {
    "BIND_IP": LOOPBACK,
    "ADVERTISED_HOST": LOOPBACK,
    "DISABLE_TELEMETRY": "true",
    "ADMIN__DISABLE_WEB_UI": "true",
    "LOG_FILTER": "warn",
    "DEFAULT_NUM_PARTITIONS": "1",  # on two cores, the default of 24 halves the rate of calls
    "WORKER__MAX_COMMAND_BATCH_SIZE": "256",
    "DEFAULT_JOURNAL_RETENTION": "0s",  # outcomes are still kept for a day, as ours are
    "ROCKSDB_PERF_LEVEL": "disable",
    "WORKER__STORAGE__ROCKSDB_DISABLE_STATISTICS": "true",
    "LOG_SERVER__ROCKSDB_DISABLE_STATISTICS": "true",
}


class Server(NamedTuple):
    address: str
    pid: int = 0
    enter: tuple[str, ...] = ()  # goes before a command that must reach the server


@contextmanager
def sqlite() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        yield Server(f"{folder}/checkpoints.db")


@contextmanager
def postgres() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        port, as_user = str(free_port()), []
        if os.geteuid() == 0:  # it refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            as_user = ["setpriv", "--reuid=nobody", f"--regid={nobody.pw_gid}", "--clear-groups"]
        create = [PROGRAMS / "initdb", "-D", folder, "-Ubench", "-Atrust", "-EUTF8", "--no-sync"]
        subprocess.run([*as_user, *create], check=True, stdout=subprocess.DEVNULL, cwd=folder)
        serve = [
            *as_user,
            PROGRAMS / "postgres",
            "-D",
            folder,
            "-h",
            LOOPBACK,
            "-p",
            port,
            "-k",
            "",
        ]
        with _serving(serve, [PROGRAMS / "pg_isready", "-h", LOOPBACK, "-p", port], folder) as pid:
            yield Server(f"postgresql://bench@{LOOPBACK}:{port}/postgres", pid)


@contextmanager
def temporal() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        program, port = PROGRAMS / "temporal", free_port()
        serve = [program, "server", "start-dev", f"--ip={LOOPBACK}", f"--port={port}", "--headless"]
        serve += [f"--db-filename={folder}/temporal.db", "--log-level=error"]
        serve += ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"]
        serve += [f"--dynamic-config-value={setting}" for setting in _TEMPORAL_SETTINGS]
        address = f"{LOOPBACK}:{port}"
        ask = [program, "operator", "namespace", "describe", "-ndefault", f"--address={address}"]
        with _serving(serve, ask, folder) as pid:
            yield Server(address, pid)


@contextmanager
def restate() -> Iterator[Server]:
    """It looks for updates when it starts, so it gets a network with only loopback."""
    (program,) = RESTATE.glob("restate-server-linux-*/bin/restate-server")
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$0"']
    with tempfile.TemporaryDirectory() as folder:
        settings = _RESTATE_SETTINGS | {"BASE_DIR": folder}
        env = os.environ | {f"RESTATE_{name}": value for name, value in settings.items()}
        log = Path(folder, "log")
        with Child(
            [*isolated, program], name="server", env=env, log=log, cwd=Path(folder)
        ) as child:
            enter = "nsenter", f"--target={child.pid}", "--user", "--net", "--preserve-credentials"
            _wait_for(child, lambda: any(Path(folder).glob("*/db")))
            yield Server(LOOPBACK, child.pid, enter)


def _wait_for(server: Child, is_up: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not is_up():
        if server.poll() is not None or time.monotonic() > deadline:
            raise SystemExit(f"the server did not start: {server.log_tail()}")
        time.sleep(0.2)


@contextmanager
def _serving(serve: list, ask: list, folder: str) -> Iterator[int]:
    env = os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with Child(serve, name="server", env=env, log=Path(folder, "log"), cwd=Path(folder)) as server:
        _wait_for(server, lambda: not subprocess.run(ask, env=env, capture_output=True).returncode)
        yield server.pid
        os.kill(server.pid, signal.SIGINT)
        server.wait()
