"""One partition's rows and timers, as the rest of the core uses them."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from callmesh.core.state.world import World
from callmesh.protocol.rows import Row, UnreadableRow, decode_row, entry_key
from callmesh.protocol.slotted import Stored

R = TypeVar("R", bound=Stored)

# Whatever killed the last owner came just after its last commit, so it comes up again at once.
_SUSPECT_SECONDS = 2.0


class PartitionState:
    def __init__(self, world: World, partition: int) -> None:
        self.world = world
        self.partition = partition
        self.table = world.table.partitions[partition]
        self.lost_life: str | None = None  # the last owner, if it did not let go in good order
        self.has_unmarked_leases = False  # any job may be running in another worker
        self.quick_deaths = 0
        self.has_suspect_input = False  # whenever it came, and from wherever
        # A reply that came in time may yet be passed on by another partition's new owner.
        self.late_replies_until = 0.0
        self._suspect_until: dict[str, float] = {}

    @property
    def after_crash(self) -> bool:
        return self.lost_life is not None and not self.world.was_outlived(self.lost_life)

    @property
    def suspects_input(self) -> bool:
        """Whether what is being handled now may be what killed the last owner."""
        if self.lost_life is None or not self.after_crash:
            return False
        if self.has_suspect_input:
            return True
        now = self.world.now
        return now < self._suspect_until.setdefault(self.world.cause, now + _SUSPECT_SECONDS)

    def get(self, key: str, row_type: type[R]) -> R | None:
        value = self.table.get(key)
        return None if value is None else decode_as(key, value, row_type)

    def read(self, key: str, row_type: type[R]) -> R:
        return decode_as(key, self.table.get(key) or b"", row_type)

    def put(self, key: str, row: Row) -> int:
        """Returns the row's size."""
        return self.table.put(key, row)

    def delete(self, key: str) -> None:
        self.table.delete(key)

    def keys_in(self, index: str) -> list[str]:
        return [entry.key for entry in self.table.state.scan(index)]

    def delete_entries(self, run_key: str, first: int) -> None:
        for key in entry_keys(run_key, first):
            if not self.table.delete(key):
                return

    def set_timer(
        self, kind: str, name: Hashable, when: float | None, fire: Callable[[], None]
    ) -> None:
        self.world.timers.set((self.partition, kind, name), when, fire)

    def clear_timer(self, kind: str, name: Hashable) -> None:
        self.world.timers.clear((self.partition, kind, name))

    def clear_timers(self, kinds: Iterable[str], name: Hashable) -> None:
        self.world.timers.clear_kinds(self.partition, kinds, name)

    def timer(self, kind: str, name: Hashable) -> float | None:
        return self.world.timers.when((self.partition, kind, name))

    def set_chore(self, name: str, when: float, fire: Callable[[], None]) -> None:
        """One that is already set for earlier stays. None goes ahead of those that are due."""
        chores, chore, when = (
            self.world.chores,
            (self.partition, name, None),
            max(when, self.world.now),
        )
        if (earlier := chores.when(chore)) is None or when < earlier:
            chores.set(chore, when, fire)


def entry_keys(run_key: str, first: int = 0) -> Iterator[str]:
    return (entry_key(run_key, number) for number in itertools.count(first))


def decode_as(key: str, value: bytes, row_type: type[R]) -> R:
    row = decode_row(key, value)
    if not isinstance(row, row_type):
        raise UnreadableRow(f"row {key} is not a {row_type.__name__}")
    return row
