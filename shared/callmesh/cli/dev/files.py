"""Which files are the user's own, and whether they have changed.

It polls. A service has few files, and a stamp shows a change however an editor saves: in place, by
a rename, or from outside a container, where the kernel sends no events.
"""

import os
import site
import sysconfig
import time
from collections import deque
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from pathlib import Path

import callmesh

Stamp = tuple[int, int, int] | None

# A save can be several writes, to several files.
_QUIET_SECONDS = 0.1
_SCAN_SECONDS = 0.5
_MAX_SCANNED = 10_000  # the working directory may be someone's home
_INSTALLED = {"site-packages", "dist-packages"}
_NEVER_SOURCE = {"__pycache__", "node_modules", *_INSTALLED}
_LIBRARIES = Path(sysconfig.get_path("stdlib")), Path(callmesh.__file__).parent


def stamp(path: str) -> Stamp:
    """None if there is no such file."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def stamps(paths: Iterable[str]) -> dict[str, Stamp]:
    return {path: stamp(path) for path in paths}


def are_unchanged(files: Mapping[str, Stamp]) -> bool:
    return stamps(files) == files


def installed_packages() -> dict[str, Stamp]:
    """Installing or upgrading a package changes one of these."""
    return stamps([*site.getsitepackages(), site.getusersitepackages()])


def is_own(path: str) -> bool:
    """Whether a file is the user's, and not of Python, callmesh or an installed package."""
    file = Path(path)
    is_library = _INSTALLED & {*file.parts} or any(map(file.is_relative_to, _LIBRARIES))
    return not (is_library or path.startswith("<"))


def shown(path: str) -> str:
    file, here = Path(path), Path.cwd()
    return str(file.relative_to(here)) if file.is_relative_to(here) else path


class Watch:
    def __init__(self) -> None:
        self._known: dict[str, Stamp] = {}  # as each file was when it was last acted on
        self._ignored: set[str] = set()
        self._latest: dict[str, Stamp] = {}
        self._changed_at = 0.0

    def add(self, files: Mapping[str, Stamp], ignoring: Set[str]) -> None:
        """A file that is ignored once stays so."""
        self._ignored |= ignoring
        self._known = self._watched({**files, **self._known})

    def clear(self) -> None:
        self._known = {}

    def is_current(self, files: Mapping[str, Stamp]) -> bool:
        return are_unchanged(self._watched(files))

    @property
    def has_edits(self) -> bool:
        return not are_unchanged(self._known)

    def take_edits(self) -> list[str]:
        """The files that have changed, once they have all stopped changing."""
        latest, now = stamps(self._known), time.monotonic()
        if latest != self._latest:
            self._latest, self._changed_at = latest, now
        if now - self._changed_at < _QUIET_SECONDS:
            return []
        edits = [path for path in latest if latest[path] != self._known[path]]
        self._known = dict(latest)
        return edits

    def _watched(self, files: Mapping[str, Stamp]) -> dict[str, Stamp]:
        return {path: files[path] for path in files if path not in self._ignored}


class Project:
    """Notices new Python files, which can mend a failed import or be found as plug-ins."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules = self._scan()
        self._scanned_at = time.monotonic()

    def has_new_modules(self) -> bool:
        if time.monotonic() - self._scanned_at < _SCAN_SECONDS:
            return False
        before, self._modules = self._modules, self._scan()
        self._scanned_at = time.monotonic()
        return bool(self._modules - before)

    def _scan(self) -> set[str]:
        modules, folders, count = set(), deque([str(self._folder)]), 0
        while folders and count < _MAX_SCANNED:
            with suppress(OSError), os.scandir(folders.popleft()) as listing:
                entries = [entry for entry in listing if not entry.name.startswith(".")]
                count += len(entries)
                if any(entry.name == "pyvenv.cfg" for entry in entries):
                    continue
                for entry in entries:
                    if entry.name.endswith(".py"):
                        modules.add(entry.path)
                    elif entry.is_dir(follow_symlinks=False) and entry.name not in _NEVER_SOURCE:
                        folders.append(entry.path)
        return modules
