"""A partition's `owner` row: how its last owner left it, and the numbering of its work.

Work is numbered in the order of acceptance, which is the order within a key. A new owner does not
read dormant work, so it cannot see the highest number. The row therefore sets numbers aside before
they are used. If one were used twice, a new run could overtake those that wait on its key.
"""

from callmesh.core.state.partition_state import PartitionState
from callmesh.errors import SetupError
from callmesh.protocol.rows import OwnerRow

_ORDERS_SET_ASIDE = 1_000_000
_QUICK_DEATH_SECONDS = 5.0  # about a lease


class HistoryNeeded(Exception):
    """A worker without the history topic has met a partition that uses it."""


class Ownership:
    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._last_order = self._orders_below = self._inherited_below = 0

    def restore(self) -> None:
        row, world = self._state.get("owner", OwnerRow), self._state.world
        if row is None:
            return
        if row.resize is not None:
            raise SetupError(
                f"a resize of service {world.service.name} has begun and not ended: run "
                f"`callmesh topics resize {world.service.name} {row.resize.after}` again"
            )
        if row.v > 1 and not world.table.has_history:
            raise HistoryNeeded
        self._state.lost_life = None if row.released else row.life or "unknown"
        self._state.has_unmarked_leases = not row.released or bool(row.unmarked_leases)
        self._inherited_below = row.orders_below or 0
        self.note_order(self._inherited_below)
        if self._state.after_crash and world.has_leases:
            self._state.quick_deaths = (row.quick_deaths or 0) + 1
            self._state.set_timer(
                "owner", None, world.now + _QUICK_DEATH_SECONDS, self._on_survived
            )

    def _on_survived(self) -> None:
        self._state.quick_deaths = 0
        self.mark(released=False)

    def inherited(self, order: int) -> bool:
        """Whether an earlier owner accepted the work with that number."""
        return order < self._inherited_below

    def note_order(self, order: int) -> None:
        self._last_order = max(self._last_order, order)

    def next_order(self) -> int:
        self._last_order += 1
        if self._last_order >= self._orders_below:
            self.mark(released=False)
        return self._last_order

    def mark(self, *, released: bool, unmarked_leases: bool = False) -> None:
        self._orders_below = self._last_order + _ORDERS_SET_ASIDE
        world = self._state.world
        row = OwnerRow(released=released, life=world.life, orders_below=self._orders_below)
        row.unmarked_leases = unmarked_leases or None
        row.quick_deaths = self._state.quick_deaths or None
        row.v = 2 if world.table.has_history else 1
        self._state.put("owner", row)
