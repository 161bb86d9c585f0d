"""Keeps one service's worker on the latest code that loads.

1. After an edit, a spare process imports the service, and so becomes the candidate.
2. If that fails, the error is shown, and the old worker serves on.
3. Otherwise the old worker is stopped, and only then does the candidate become the worker. Two at
   once would fight over the metrics port, and over whatever the service's lifespans open.
4. Soon after it serves, another process replays the open runs, and the next spare is started.
   Any earlier, they would take the cores from the new worker's start and its first answers.

`step` never waits, so all services reload side by side.
"""

import math
import time
from collections.abc import Mapping

from callmesh.cli.dev.files import Watch, shown
from callmesh.cli.dev.messages import Check, Checked, Failed, Load, Loaded, Serve
from callmesh.cli.dev.parked import ParkedRuns
from callmesh.cli.dev.process import Process
from callmesh.cli.output import EXIT_USAGE, say
from callmesh.errors import SetupError
from callmesh.launch import Restarts, worker_arguments

# Between signals to the old worker. The second stops its handlers, whose calls then run again on
# the new code. The third ends its wait for those in threads, which cannot be stopped.
_SIGNAL_SECONDS = 0.3
# A worker that is killed keeps its partitions until its session times out, so it is a last resort.
_STOP_SECONDS = 5.0
_HEAD_START_SECONDS = 0.5


class Reloader:
    """Unless it `reloads`, it watches nothing, and raises where it would wait for an edit."""

    def __init__(
        self, target: str, env: Mapping[str, str], metrics_port: int, flags: str, *, reloads: bool
    ) -> None:
        self.loaded: Loaded | None = None  # by the latest worker
        self.has_served = False
        self._target, self._env, self._reloads = target, env, reloads
        self._arguments = worker_arguments(target, metrics_port)
        self._watch = Watch()
        self._parked = ParkedRuns(target, flags)
        self._restarts = Restarts()
        self._spare: Process | None = None
        self._candidate: Process | None = None
        self._worker: Process | None = None
        self._checker: Process | None = None
        self._starting_since: float | None = None  # by the clock that heartbeats use
        self._stopping_since: float | None = None
        self._signalled_at = 0.0
        self._follow_up_at = math.inf
        self._edited_at: float | None = None
        self._failure: Failed | None = None

    @property
    def processes(self) -> list[Process]:
        return list(filter(None, (self._spare, self._candidate, self._worker, self._checker)))

    @property
    def _name(self) -> str:
        return self.loaded.service if self.loaded else self._target

    def load(self) -> None:
        """Makes a new candidate, from the files as they are now."""
        if self._candidate:
            self._candidate.close()
        if self._spare and not self._spare.is_usable_spare:
            self._spare.close()
            self._spare = None
        self._candidate, self._spare = self._spare or Process(self._target, self._env), None
        self._candidate.order(Load(self._target))

    def step(self, heartbeats: Mapping[str, float]) -> None:
        for process in self.processes:
            process.listen()
        if self._reloads:
            self._look_for_edits()
        if self._worker:
            self._tend_worker(self._worker, heartbeats)
        if self._candidate:
            self._tend_candidate(self._candidate)
        if self._checker:
            self._tend_checker(self._checker)

    def _look_for_edits(self) -> None:
        for process in filter(None, (self._candidate, self._worker)):
            self._watch.add(process.files, ignoring=process.written)
        if edits := self._watch.take_edits():
            more = f" and {len(edits) - 1} more" if len(edits) > 1 else ""
            say(f"{self._name}: {shown(edits[0])}{more} changed")
            self._edited_at, self._failure = time.monotonic(), None
            self._restarts = Restarts()
            self.load()

    # The candidate.

    def _tend_candidate(self, candidate: Process) -> None:
        match candidate.outcome:
            case Failed() as failure:
                self._drop_candidate(candidate)
                self._show(failure)
            case Loaded() if self._watch.has_edits:
                pass  # another edit is under way, and will replace it
            case Loaded() as loaded if self._worker is None:
                self._promote(candidate, loaded)
            case Loaded() if self._worker and self._stopping_since is None:
                files = self._worker.files
                if candidate.files.keys() <= files.keys() and self._watch.is_current(files):
                    self._drop_candidate(candidate)  # a new file, which this service does not use
                    if self._edited_at is not None:
                        say(f"{self._name}: it loads, and is the code that already serves")
                    self._edited_at = self._failure = None
                else:
                    self._stopping_since = self._signalled_at = time.monotonic()
                    self._worker.child.terminate()

    def _drop_candidate(self, candidate: Process) -> None:
        candidate.close()
        self._candidate = None
        self._start_spare()

    def _show(self, failure: Failed) -> None:
        is_wrong_command = failure.is_usage and self.loaded is None and self._edited_at is None
        if failure == self._failure and self._reloads:
            return  # it was tried again for a new file, which did not help
        self._failure = failure
        for line in failure.details.splitlines():
            say(f"    {line}")
        if is_wrong_command or not self._reloads:
            raise SetupError(failure.summary)
        say(f"{self._name} does not load: {failure.summary}")
        serves = self._worker and self._stopping_since is None
        meanwhile = "The old code still serves" if serves else "Its calls wait"
        say(f"{meanwhile}. Save a fix to reload.")

    def _promote(self, candidate: Process, loaded: Loaded) -> None:
        if self.loaded and self.loaded.service != loaded.service:
            say(f"{self._name} is now {loaded.service}: runs that are open under the old name wait")
            self._parked.forget()
        self._drop_checker()
        self._follow_up_at = math.inf
        self._worker, self._candidate, self.loaded = candidate, None, loaded
        self._watch.clear()  # of the files that only earlier code used
        self._starting_since, self._failure = time.time(), None
        candidate.order(Serve(self._arguments))

    # The worker.

    def _tend_worker(self, worker: Process, heartbeats: Mapping[str, float]) -> None:
        if (code := worker.child.poll()) is not None:
            was_asked, had_served = self._stopping_since is not None, self._starting_since is None
            worker.close()
            self._worker = self._stopping_since = self._starting_since = None
            if not (was_asked or self._candidate):
                self._on_death(code, had_served=had_served)
        elif self._stopping_since is not None:
            now = time.monotonic()
            if now - self._stopping_since > _STOP_SECONDS:
                say(f"{self._name}: the old worker does not stop, and is killed")
                worker.child.kill()
            elif now - self._signalled_at > _SIGNAL_SECONDS:
                self._signalled_at = now
                worker.child.terminate()
        elif self._starting_since and heartbeats.get(self._name, 0) > self._starting_since:
            self._on_serving()
        elif time.monotonic() > self._follow_up_at:
            self._follow_up()

    def _on_serving(self) -> None:
        if self._edited_at is not None and not (self._candidate or self._failure):
            say(f"{self._name}: reloaded in {time.monotonic() - self._edited_at:.1f} s")
            self._edited_at = None
        self._starting_since, self.has_served = None, True
        if self._reloads:
            self._follow_up_at = time.monotonic() + _HEAD_START_SECONDS

    def _follow_up(self) -> None:
        self._follow_up_at = math.inf
        self._start_spare()
        self._checker = Process(self._target, self._env)
        self._checker.order(Check(self._target, self._name))

    def _on_death(self, code: int, *, had_served: bool) -> None:
        ended = f"{self._name} ended with exit code {code}"
        # One that fails as it starts, as in a lifespan, would only do so again.
        if (had_served or code < 0) and code != EXIT_USAGE and self._restarts.allow_another():
            say(f"{ended}; starting it again")
            self._failure = None
            self.load()
        elif not self._reloads or (code == EXIT_USAGE and self._edited_at is None):
            raise SetupError(f"{ended}: see above")
        else:
            say(f"{ended}: see above. Its calls wait. Save a fix to reload.")
            self._start_spare()

    def _start_spare(self) -> None:
        if self._reloads and self._spare is None:
            libraries = self.loaded.libraries if self.loaded else ()
            self._spare = Process(self._target, self._env, libraries)

    # The check of open runs.

    def _tend_checker(self, checker: Process) -> None:
        if checker.outcome is None:
            return
        self._drop_checker()
        if not (self._worker and self._watch.is_current(self._worker.files)):
            return  # it may have tried other code than the worker's
        if isinstance(checker.outcome, Checked):
            self._parked.report(self._name, checker.outcome)
        elif isinstance(checker.outcome, Failed):
            say(f"{self._name}: its open runs were not checked: {checker.outcome.summary}")

    def _drop_checker(self) -> None:
        if self._checker:
            self._checker.close()
            self._checker = None
