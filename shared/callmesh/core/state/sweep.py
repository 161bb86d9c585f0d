"""Keeps what a new owner must read of `state` in proportion to the open work.

Compaction does not: it lags, it keeps deletions, and some services will not let us tune it. So when
most records since the partition's floor are dead, the owner writes every live row again, and then
moves the floor up to where it began. Every live row has a record at or after the floor. The floor
moves in the transaction that has the last of those rows, or in a later one: sooner, and a new owner
would never see the rest.

The same pass moves the ended rows of format 1 to `history`.
"""

from functools import partial
from itertools import islice

from callmesh.core.state.partition_state import PartitionState

# So a sweep adds a third to what is written, at most.
_RECORDS_PER_LIVE_ROW = 3
_BYTES_PER_RECORD = 1000  # a big row costs more to write again
_ROWS_PER_STEP = 64


class Sweep:
    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._table = state.table
        self._is_under_way = False

    def begin_if_due(self) -> None:
        table, world = self._table, self._state.world
        if self._is_under_way or not world.table.has_history:
            return
        rows, size = table.state.tallies.get("rows", (0, 0))
        rows += len(table.young)
        most = world.layout.sweep_after + _RECORDS_PER_LIVE_ROW * (rows + size // _BYTES_PER_RECORD)
        if table.offsets["state"] - table.floor > most or table.state.count("misplaced"):
            self._is_under_way = True
            table.settle()
            self._go_on(table.offsets["state"], "")

    def _go_on(self, began_at: int, after: str) -> None:
        self._state.set_chore("sweep", 0, partial(self._step, began_at, after))

    def _step(self, began_at: int, after: str) -> None:
        keys = list(islice(self._table.state.keys(after), _ROWS_PER_STEP))
        for key in keys:
            if self._state.world.is_batch_full:
                self._go_on(began_at, after)
                return
            self._table.rewrite(after := key)
        if len(keys) == _ROWS_PER_STEP:
            self._go_on(began_at, after)
        else:
            self._table.move_floor(began_at)
            self._is_under_way = False
