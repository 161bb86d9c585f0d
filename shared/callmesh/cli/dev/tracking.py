"""In a child process: reports the files that a service is made of, as it reads them.

Those are the user's modules, whenever they are imported, and the project's other files that are
read during the service's import, such as a prompt. It also finds the libraries that the service's
next process can import ahead of time.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from callmesh.cli.dev.files import is_own, stamp
from callmesh.cli.dev.messages import Read, Wrote


class Tracker:
    """It hooks into the interpreter for good, so a process can have only one."""

    def __init__(self, tell: Callable[[Read | Wrote], None]) -> None:
        self._tell = tell
        self._project = Path.cwd()
        self._is_importing = False
        self._data_files: set[str] = set()
        self._written: set[str] = set()
        self._early_libraries: list[str] | None = None
        self._hook_modules()
        sys.addaudithook(self._audit)

    @contextmanager
    def importing(self) -> Iterator[None]:
        self._is_importing = True
        try:
            yield
        finally:
            self._is_importing = False

    def libraries(self) -> list[str]:
        """Leaves out those imported after the user's code set a variable, which they may read."""
        return _imported_libraries() if self._early_libraries is None else self._early_libraries

    def _hook_modules(self) -> None:
        usual = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            if not is_own(loader.path):
                return usual(loader, fullname)
            self._tell(Read(loader.path, stamp(loader.path)))
            # Cached bytecode is matched by size and whole seconds, so it can hide a quick edit.
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not (self._is_importing or self._data_files):
            return
        if event == "open":
            self._on_open(arguments[0], writes=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event == "os.rename":
            self._on_open(arguments[1], writes=True)
        elif event == "os.putenv" and self._is_importing and _is_run_by_own_module():
            self._early_libraries = self.libraries()

    def _on_open(self, file: Any, *, writes: bool) -> None:
        if isinstance(file, int) or not (writes or self._is_importing):
            return
        path = os.path.abspath(os.fsdecode(file))  # noqa: PTH100
        if writes:
            if self._is_importing or path in self._data_files:
                self._written.add(path)
                self._data_files.discard(path)
                self._tell(Wrote(path))
        elif path not in self._written and self._is_data_file(Path(path)):
            self._data_files.add(path)
            self._tell(Read(path, stamp(path)))

    def _is_data_file(self, file: Path) -> bool:
        if file.suffix in (".py", ".pyc") or not file.is_relative_to(self._project):
            return False
        folders = file.relative_to(self._project).parts[:-1]
        is_hidden = any(name.startswith(".") for name in folders)
        return is_own(str(file)) and not is_hidden and not os.path.isdir(file)  # noqa: PTH112


def _is_run_by_own_module() -> bool:
    """Whether the innermost module that is being imported is the user's."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and is_own(frame.f_code.co_filename)


def _imported_libraries() -> list[str]:
    # Not by getattr, which would make a lazy module load.
    files = {
        name: object.__getattribute__(module, "__dict__").get("__file__")
        for name, module in sys.modules.copy().items()
        if isinstance(module, type(sys))
    }
    return [name for name, file in files.items() if isinstance(file, str) and not is_own(file)]
