"""Lets runs take turns at the CPU, when their steps are heavy.

A step cannot be interrupted, and all of a worker's I/O waits behind it. So after a heavy one the
worker rests: it goes on with everything else, and takes no other heavy step for a moment. A light
run needs several trips to Kafka, so the rest grows while such work keeps coming.

A step's cost is known only afterwards. A run counts as heavy if its last step was, and one with no
step yet if its workflow's last first step was. Those two kinds, of each workflow, wait in lines
that share the CPU by time. A line of light runs, taken for heavy after one slow step, is so served
at once, and not one run for each heavy step.
"""

from collections.abc import Callable

from callmesh.core.runs.run import Run
from callmesh.core.state.world import World

_HEAVY_SECONDS = 0.01
_LIGHT_SECONDS_PER_TURN = 0.05
# A rest, as a share of the step before it and in seconds: with nothing else to do, and at most.
_SHORT_REST = 0.1, 0.03
_LONG_REST = 0.5, 0.5
_TRIP_SECONDS = 0.1
_TIMER = None, "cpu", None


class CpuTurns:
    """`stopwatch` gives the CPU time of the thread that runs the core."""

    def __init__(self, world: World, stopwatch: Callable[[], float]) -> None:
        self._world = world
        self._stopwatch = stopwatch
        self._lines: dict[tuple[str, bool], dict[Run, Callable[[], None]]] = {}
        # The CPU that each line has had. One that was empty joins level with the last to be served.
        self._used: dict[tuple[str, bool], float] = {}
        self._level = 0.0
        self._heavy_at_first: set[str] = set()  # workflows
        self._in_turn: Run | None = None
        # Since the host last had control.
        self._heavy_seconds = self._light_seconds = 0.0
        self._rest_until = self._longest_rest_until = 0.0

    @property
    def must_yield(self) -> bool:
        return self._heavy_seconds > 0 or self._light_seconds >= _LIGHT_SECONDS_PER_TURN

    def on_host_returned(self) -> None:
        """The rest begins now, because the core cannot tell when the step ended."""
        if seconds := self._heavy_seconds:
            short, long = (
                self._world.now + min(seconds * share, most)
                for share, most in (_SHORT_REST, _LONG_REST)
            )
            self._rest_until = max(self._rest_until, short)
            self._longest_rest_until = max(self._longest_rest_until, long)
            self._set_timer()
        self._heavy_seconds = self._light_seconds = 0.0

    def note_light_work(self) -> None:
        if (now := self._world.now) < self._longest_rest_until:
            self._rest_until = min(now + _TRIP_SECONDS, self._longest_rest_until)
            self._set_timer()

    def has_waited(self, run: Run) -> bool:
        return run is self._in_turn

    def must_wait(self, run: Run) -> bool:
        is_busy = self._lines or self._heavy_seconds or self._world.now < self._rest_until
        if not is_busy or self.has_waited(run):
            return False
        if run in self._lines.get(_line_of(run), ()):
            return True
        return run.id[0] in self._heavy_at_first if run.is_heavy is None else run.is_heavy

    def line_up(self, run: Run, take_turn: Callable[[], None]) -> None:
        kind = _line_of(run)
        self._lines.setdefault(kind, {})[run] = take_turn
        self._used[kind] = max(self._used.get(kind, 0.0), self._level)
        self._set_timer()

    def leave(self, run: Run) -> None:
        if (line := self._lines.get(_line_of(run))) is not None:
            line.pop(run, None)
            if not line:
                del self._lines[_line_of(run)]

    def begin_step(self, run: Run) -> float:
        """Returns the stopwatch's reading, for `has_had_its_turn` and `end_step`."""
        if self._lines:
            self.leave(run)
        return self._stopwatch()

    def has_had_its_turn(self, began: float) -> bool:
        return self._stopwatch() - began >= _HEAVY_SECONDS

    def end_step(self, run: Run, began: float) -> None:
        seconds = self._stopwatch() - began
        is_heavy = seconds >= _HEAVY_SECONDS
        if self.has_waited(run):
            self._used[_line_of(run)] += seconds
        if run.is_heavy is None:
            (self._heavy_at_first.add if is_heavy else self._heavy_at_first.discard)(run.id[0])
        run.is_heavy, self._in_turn = is_heavy, None
        if is_heavy:
            self._heavy_seconds += seconds
        else:
            self._light_seconds += seconds
            self.note_light_work()

    def _set_timer(self) -> None:
        when = max(self._rest_until, self._world.now) if self._lines else None
        self._world.timers.set(_TIMER, when, self._give_turn)

    def _give_turn(self) -> None:
        if self._lines and not self._heavy_seconds:
            kind = min(reversed(self._lines), key=self._used.__getitem__)
            self._level = self._used[kind]
            run, take_turn = next(iter(self._lines[kind].items()))
            self.leave(run)
            self._in_turn = run
            take_turn()
            self._in_turn = None
        if not self._heavy_seconds:  # or the rest will set it
            self._set_timer()


def _line_of(run: Run) -> tuple[str, bool]:
    return run.id[0], run.is_heavy is None
