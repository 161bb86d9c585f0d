"""The parent's end of one `child.py`."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe

from callmesh.cli.dev.files import Stamp, are_unchanged, installed_packages
from callmesh.cli.dev.messages import Check, Failed, Load, Outcome, Read, Serve, Started, Wrote
from callmesh.local.processes import Child


class Process:
    """`files`, `written` and `outcome` are what the child had reported at the last `listen`."""

    def __init__(self, name: str, env: Mapping[str, str], libraries: Sequence[str] = ()) -> None:
        self.files: dict[str, Stamp] = {}
        self.written: set[str] = set()
        self.outcome: Outcome | None = None
        self._packages = installed_packages()
        self._unsent: list[object] = [libraries]
        self._has_started = False
        self._channel, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", "callmesh.cli.dev.child", str(theirs.fileno())]
            self.child = Child(command, name=name, env=env, pass_fds=[theirs.fileno()])

    @property
    def is_usable_spare(self) -> bool:
        """Not if it has died, or what it imported may have been replaced since."""
        return self.child.poll() is None and are_unchanged(self._packages | self.files)

    def order(self, order: Load | Serve | Check) -> None:
        self._unsent.append(order)
        self.listen()

    def listen(self) -> None:
        """Does not wait."""
        code = self.child.poll()  # first, so that its last words are read
        with suppress(EOFError, OSError):  # it has ended
            while self._channel.poll():
                self._note(self._channel.recv())
            while self._has_started and self._unsent:
                self._channel.send(self._unsent.pop(0))
        if code is not None and self.outcome is None:
            self.outcome = Failed(f"its process ended with exit code {code}")

    def close(self) -> None:
        self.child.kill()
        self._channel.close()

    def _note(self, message: Started | Read | Wrote | Outcome) -> None:
        match message:
            case Started():
                self._has_started = True
            case Read():
                self.files.setdefault(message.path, message.stamp)
            case Wrote():
                self.written.add(message.path)
            case _:
                self.outcome = message
