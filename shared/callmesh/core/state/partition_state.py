"""One partition's share of the table and the timers."""

import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

from callmesh.core.state.world import World
from callmesh.protocol.base import Versioned
from callmesh.protocol.rows import Expiring, UnreadableRow, decode_row, entry_key

R = TypeVar("R", bound=Versioned)

# Whatever killed the last owner came just after its last commit, so it comes up again at once.
_SUSPECT_SECONDS = 2.0


class PartitionState:
    def __init__(self, world: World, partition: int) -> None:
        self.world = world
        self.partition = partition
        self.after_crash = False
        self._suspect_until: dict[str, float] = {}

    @property
    def suspects_input(self) -> bool:
        """Whether what is being handled now may be what killed the last owner."""
        if not self.after_crash:
            return False
        now = self.world.now
        return now < self._suspect_until.setdefault(self.world.cause, now + _SUSPECT_SECONDS)

    def has(self, key: str) -> bool:
        return (self.partition, key) in self.world.table

    def size(self, key: str) -> int:
        return len(self.world.table[self.partition, key])

    def get(self, key: str, row_type: type[R]) -> R | None:
        return self.read(key, row_type) if self.has(key) else None

    def read(self, key: str, row_type: type[R]) -> R:
        row = decode_row(key, self.world.table[self.partition, key])
        if not isinstance(row, row_type):
            raise UnreadableRow(f"row {key} is not a {row_type.__name__}")
        return row

    def put(self, key: str, row: Versioned) -> int:
        """Returns the row's size."""
        self.world.table[self.partition, key] = value = row.encode()
        if isinstance(row, Expiring):
            self.expire(key, row.expires_at)
        return len(value)

    def delete(self, key: str) -> None:
        if self.has(key):
            del self.world.table[self.partition, key]
            self.clear_timer("expiry", key)

    def expire(self, key: str, when: float | None) -> None:
        self.set_timer("expiry", key, when, partial(self._forget, key))

    def set_timer(
        self, kind: str, name: Hashable, when: float | None, fire: Callable[[], None]
    ) -> None:
        self.world.timers.set((self.partition, kind, name), when, fire)

    def clear_timer(self, kind: str, name: Hashable) -> None:
        self.world.timers.clear((self.partition, kind, name))

    def _forget(self, key: str) -> None:
        self.delete(key)
        if key.startswith("run/"):
            self.delete_entries(key, 0)

    def delete_entries(self, run_key: str, first: int) -> None:
        for number in itertools.count(first):
            key = entry_key(run_key, number)
            if not self.has(key):
                return
            del self.world.table[self.partition, key]
