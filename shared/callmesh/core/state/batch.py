"""How much one transaction may hold.

A transaction must end within its timeout, or its worker recovers, builds the same one again,
and never gets past it. So a host takes no step once its batch is full, and a batch is at most the
bound and one step. For that to hold, an input that sets off any amount of work does not do it in a
loop. It sets a timer for `AT_ONCE` on each piece, and the pieces are then steps of their own.
"""

from callmesh.core.state.effects import Effects
from callmesh.core.state.table import Table

MAX_BATCH_STEPS = 5000
MAX_BATCH_BYTES = 8_000_000

# Before any real time. Such timers fire in the order of setting, ahead of any further input.
AT_ONCE = 0.0


class BatchSize:
    """The steps taken since the last cut, and the bytes of the rows and records that they wrote."""

    def __init__(self, rows: Table, max_bytes: int = MAX_BATCH_BYTES) -> None:
        self.steps = 0
        self.max_bytes = max_bytes
        self._rows = rows
        self.record_bytes = 0
        self._counted: tuple[Effects | None, int, int, int] = None, 0, 0, 0

    def is_full(self, effects: Effects) -> bool:
        if effects.records or effects.eager or effects.outside_replies:
            self.count(effects)
        size = self.record_bytes + self._rows.changed_bytes
        return size >= self.max_bytes or self.steps >= MAX_BATCH_STEPS

    @property
    def bytes(self) -> int:
        return self.record_bytes + self._rows.changed_bytes

    def count(self, effects: Effects) -> None:
        """Adds the records that are new since the last look.

        Those that travel beside the transaction count too: it may have to hold them.
        """
        counted = effects, len(effects.records), len(effects.eager), len(effects.outside_replies)
        if counted == self._counted:
            return
        seen, records, eager, outside = self._counted
        if seen is not effects:
            records = eager = outside = 0
        new = effects.records[records:] + effects.eager[eager:] + effects.outside_replies[outside:]
        for record in new:
            self.record_bytes += record.size
        self._counted = counted

    def reset(self) -> None:
        self.steps = self.record_bytes = 0
