"""Child processes that never outlive their launcher."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from callmesh.errors import SetupError

LOOPBACK = "127.0.0.1"

_GUARDIAN = Path(__file__).with_name("guardian.py")
_MAX_TAIL_BYTES = 64 * 1024
_recent_ports: deque[int] = deque(maxlen=64)


class Child:
    """A running program that ends when this process does, even by SIGKILL.

    It is in a session of its own, so a terminal's Ctrl-C reaches only the launcher, which can then
    stop things in order. Signals go to the program's whole process group.

    `env` is the whole environment, as in `subprocess`. Output is appended to `log`, or inherited.
    `scratch` is a folder to remove if the launcher dies while the program runs.
    The program inherits the descriptors in `pass_fds`.
    """

    def __init__(
        self,
        argv: Sequence[str | Path],
        *,
        name: str,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        cwd: Path | None = None,
        scratch: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.name = name
        self._log = log
        self._log_start = 0
        self._code: int | None = None
        self._lock = threading.Lock()
        lifeline, self._lifeline = os.pipe()
        self._report, report = os.pipe()
        try:
            self._guardian = self._start_guardian(
                argv, env, cwd, scratch, (lifeline, report), pass_fds
            )
        except OSError as error:
            self._close_pipes()
            raise SetupError(f"cannot start {name}: {error}") from error

        self.pid = self._read_report() or 0
        if self.pid <= 0:
            self._close_pipes()
            self._guardian.wait()
            cause = os.strerror(-self.pid) if self.pid else "its guardian process failed"
            raise SetupError(f"cannot start {name}: {argv[0]}: {cause}")

    def poll(self) -> int | None:
        """The exit code (minus the signal's number, if one ended it), or None while it runs."""
        with self._lock:
            if self._code is None and self._guardian.poll() is not None:
                self._code = self._read_report()
                if self._code is None:  # The guardian was killed; nothing may run unguarded.
                    self._signal_group(signal.SIGKILL)
                    self._code = -signal.SIGKILL.value
                self._close_pipes()
            return self._code

    def wait(self, timeout: float | None = None) -> int | None:
        """Wait for the end, and return the exit code; None if `timeout` seconds pass first."""
        with suppress(subprocess.TimeoutExpired):
            self._guardian.wait(timeout)
        return self.poll()

    def terminate(self) -> None:
        """Send SIGTERM, without waiting."""
        if self.poll() is None:
            self._signal_group(signal.SIGTERM)

    def kill(self) -> None:
        """Send SIGKILL, and wait for the end."""
        if self.poll() is None:
            self._signal_group(signal.SIGKILL)
            self.wait()

    def stop(self, grace: float = 10) -> None:
        """Terminate, kill after `grace` seconds, and wait for the end."""
        stop_all([self], grace)

    def log_tail(self, lines: int = 20) -> str:
        """The last lines that this process wrote to its log; empty without one."""
        if self._log is None:
            return ""
        try:
            with self._log.open("rb") as file:
                file.seek(max(self._log_start, file.seek(0, os.SEEK_END) - _MAX_TAIL_BYTES))
                text = file.read(_MAX_TAIL_BYTES).decode(errors="replace")
        except FileNotFoundError:
            return ""
        return "\n".join(text.splitlines()[-lines:])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start_guardian(
        self,
        argv: Sequence[str | Path],
        env: Mapping[str, str] | None,
        cwd: Path | None,
        scratch: Path | None,
        pipes: tuple[int, int],
        pass_fds: Sequence[int],
    ) -> subprocess.Popen[bytes]:
        with ExitStack() as handed_over:
            for descriptor in pipes:
                handed_over.callback(os.close, descriptor)
            output = None
            if self._log is not None:
                output = handed_over.enter_context(self._log.open("ab"))
                self._log_start = output.tell()
            settings = [os.getpid(), *pipes, scratch.absolute() if scratch else ""]
            return subprocess.Popen(
                [sys.executable, "-S", "-I", _GUARDIAN, *map(str, settings), *argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                pass_fds=(*pipes, *pass_fds),
                start_new_session=True,
            )

    def _read_report(self) -> int | None:
        line = b""
        while (byte := os.read(self._report, 1)) not in (b"", b"\n"):
            line += byte
        return int(line) if line else None

    def _close_pipes(self) -> None:
        os.close(self._lifeline)
        os.close(self._report)

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for zombies
            os.killpg(self.pid, number)


def stop_all(children: Iterable[Child], grace: float = 10) -> None:
    """Stop children side by side, within one grace period. A second Ctrl-C kills them at once."""
    stopping = list(children)
    deadline = time.monotonic() + grace
    try:
        for child in stopping:
            child.terminate()
        for child in stopping:
            child.wait(max(0.0, deadline - time.monotonic()))
    finally:
        for child in stopping:
            child.kill()


def free_port() -> int:
    """A loopback port that is free now, and that no recent call has returned."""
    with ExitStack() as held:  # Held open, a port cannot come up twice, which bounds the loop.
        while True:
            probe = held.enter_context(socket.socket())
            probe.bind((LOOPBACK, 0))
            port: int = probe.getsockname()[1]
            if port not in _recent_ports:
                _recent_ports.append(port)
                return port
