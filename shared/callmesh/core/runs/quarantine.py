"""Finds a journal entry that kills the worker which delivers it.

After a crash, a delivery is counted in its entry, and happens only once that count is committed.
A step that kills its worker commits nothing, so without the count each new owner would take the
same step and die, and the partition would never be served again.
"""

from collections.abc import Callable
from functools import partial

from callmesh.core.runs.run import Run
from callmesh.core.serving import blame
from callmesh.core.state.world import World

# Twice alone, unlike an agent's once: a takeover has many innocent entries, and each waits for a
# commit, during which the worker may die of something else.
DELIVERIES_LIMIT = 5
_DELIVERIES_BEFORE_TURNS = 2
# A turn takes a commit. Two deaths in a row leave hundreds of suspects, so the first is shared.
_FIRST_TURN_SIZE = 32


class Quarantine:
    """Counts a suspect delivery in its entry, and lets it happen once that is committed."""

    def __init__(self, world: World, on_counted: Callable[[], None]) -> None:
        self._world = world
        self._on_counted = on_counted
        self._repeat_suspects: dict[Run, Callable[[], None]] = {}
        self._in_turn = False
        self._counted: dict[Run, None] = {}  # in this turn, and not yet let out
        self._uncommitted_turns = 0

    def __len__(self) -> int:
        return sum(run.open for run in (*self._repeat_suspects, *self._counted))

    @property
    def has_suspects(self) -> bool:
        return bool(self._repeat_suspects or self._counted)

    @property
    def is_trying_suspects(self) -> bool:
        """Whether a death now would be blamed on a repeat suspect."""
        return self._in_turn or self._uncommitted_turns > 0

    def admit(self, run: Run, deliver: Callable[[], None]) -> None:
        run.move("be suspected")
        if run.journal[run.journal.delivered].starts < _DELIVERIES_BEFORE_TURNS:
            self._count(run)
            self._world.after_commit(partial(self._let_out, run, deliver))
        else:
            self._repeat_suspects[run] = deliver

    def next_turn(self) -> None:
        if not self._in_turn and (turn := self._take_turn()):
            self._in_turn, self._counted = True, dict.fromkeys(turn)
            for run in turn:
                self._count(run)
                self._world.after_commit(partial(self._let_out, run, turn[run]))
            self._world.after_commit(self._end_turn)

    def absolve(self) -> None:
        """The worker is letting go in good order, so a turn that never came killed nobody."""
        for run in self._counted:
            if run.open:
                entry = run.journal[run.journal.delivered]
                blame.take_back(entry, self._world.life)
                run.journal.write(run.journal.delivered, entry)
        self._counted.clear()

    def _take_turn(self) -> dict[Run, Callable[[], None]]:
        turn: dict[Run, Callable[[], None]] = {}
        while self._repeat_suspects and len(turn) < _FIRST_TURN_SIZE:
            run = next(iter(self._repeat_suspects))
            alone = (
                run.open and run.journal[run.journal.delivered].starts > _DELIVERIES_BEFORE_TURNS
            )
            if alone and turn:
                break
            deliver = self._repeat_suspects.pop(run)
            if run.open:
                turn[run] = deliver
            if alone:
                break
        return turn

    def _count(self, run: Run) -> None:
        entry = run.journal[run.journal.delivered]
        blame.count(entry, self._world.life)
        run.journal.write(run.journal.delivered, entry)
        self._on_counted()

    def _let_out(self, run: Run, deliver: Callable[[], None]) -> None:
        self._counted.pop(run, None)
        if run.open:
            run.move("be let out")
            deliver()

    def _end_turn(self) -> None:
        self._in_turn = False
        self._uncommitted_turns += 1
        self._world.after_commit(self._on_turn_committed)

    def _on_turn_committed(self) -> None:
        self._uncommitted_turns -= 1
