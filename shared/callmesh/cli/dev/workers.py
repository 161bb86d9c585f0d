"""The workers of one `callmesh dev`, and the loop that tends them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Self

from callmesh.cli.dev.files import Project
from callmesh.cli.dev.reloader import Reloader
from callmesh.launch import STOP_SECONDS, Heartbeats, Launcher
from callmesh.local.processes import stop_all

_STEP_SECONDS = 0.03


class Workers:
    """They cannot share a port for metrics, so they count up from the one given, or take any."""

    def __init__(
        self,
        launcher: Launcher,
        targets: Sequence[str],
        metrics_address: tuple[str, int],
        *,
        reloads: bool,
    ) -> None:
        host, port = metrics_address
        env = launcher.environment({"CALLMESH_METRICS_HOST": host})
        flags = launcher.settings.as_flags()
        self._launcher = launcher
        self._project = Project(Path.cwd()) if reloads else None
        self._reloaders = [
            Reloader(target, env, port and port + number, flags, reloads=reloads)
            for number, target in enumerate(targets)
        ]

    def __enter__(self) -> Self:
        self._heartbeats = Heartbeats(self._launcher.connect())
        return self

    def __exit__(self, *_: object) -> None:
        with closing(self._heartbeats):
            stop_all((p.child for each in self._reloaders for p in each.processes), STOP_SECONDS)

    def start(self) -> None:
        """Returns once each has served, which may take a fix to its code."""
        for reloader in self._reloaders:
            reloader.load()
        self._tend_until(lambda: all(reloader.has_served for reloader in self._reloaders))
        self._launcher.is_serving = True

    def tend_forever(self) -> None:
        self._tend_until(lambda: False)

    @property
    def example(self) -> str:
        """A capability to suggest calling: a workflow, if there is one."""
        loaded = [reloader.loaded for reloader in self._reloaders if reloader.loaded]
        return max(loaded, key=lambda each: each.has_workflows).example or "NAME"

    def _tend_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            self._launcher.check()
            heartbeats = self._heartbeats.poll(_STEP_SECONDS)
            has_new_modules = self._project is not None and self._project.has_new_modules()
            for reloader in self._reloaders:
                reloader.step(heartbeats)
                if has_new_modules:
                    reloader.load()
