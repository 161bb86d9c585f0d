"""Handlers' outcomes that wait for the core, and how far they may go ahead of other inputs.

An early local call can end by the next turn, and its run then makes another. While such a wave
lasts, new work and the commit wait: most of its runs will soon have ended, and their rows need
never be written. But a wave can feed itself for ever. So a long one is followed by a lull, in which
further outcomes are held back. Otherwise no reply, cancellation or timer would get a step.
"""

from collections import deque
from collections.abc import Sequence

from callmesh.protocol.messages import Outcome

_MAX_TURNS = 12  # of a wave, and of a lull

Finished = tuple[str, Sequence[Outcome]]  # an execution, and how each of its requests ended


class Waves:
    def __init__(self) -> None:
        self.ready: deque[Finished] = deque()
        self.lull_began_at: float | None = None
        self._held: list[Finished] = []
        self._turns = 0

    @property
    def is_mid_wave(self) -> bool:
        return self._turns > 0 and self.lull_began_at is None

    def add(self, finished: Finished) -> None:
        (self.ready if self.lull_began_at is None else self._held).append(finished)

    def end_turn(self, now: float, *, made_early_calls: bool, has_more: bool) -> bool:
        """Whether the next turn has something to do."""
        if self.lull_began_at is not None:
            self._turns += not self.ready
            if self._turns >= _MAX_TURNS or not (has_more or self.ready):
                self.end_lull()
                return True
            return has_more
        self._turns = self._turns + 1 if made_early_calls or (self._turns and self.ready) else 0
        if self._turns == _MAX_TURNS:
            self._turns, self.lull_began_at = 0, now
            return True
        return has_more or self._turns > 0

    def end_lull(self) -> None:
        if self.lull_began_at is not None:
            self.ready += self._held
            self._held, self._turns, self.lull_began_at = [], 0, None
