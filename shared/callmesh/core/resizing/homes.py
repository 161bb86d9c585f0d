"""Finds the partition that work belongs on, before and after a resize."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from urllib.parse import unquote

from callmesh.core.state.partition_state import decode_as
from callmesh.core.state.table import Table
from callmesh.protocol.names import partition_of
from callmesh.protocol.rows import MovedRow, RunRow, row_key


@dataclass(frozen=True)
class Homes:
    table: Table
    before: int
    after: int
    keyed: Container[str]  # workflows
    first: int  # the count before any resize

    def old(self, name: str) -> int:
        return partition_of(name, self.before)

    def new(self, name: str) -> int:
        return partition_of(name, self.after)

    def copies_of(self, key: str) -> Iterator[tuple[int, bytes]]:
        """The row in each partition that has it."""
        for number, partition in self.table.partitions.items():
            if (value := partition.get(key)) is not None:
                yield number, value

    def name_of(self, capability: str, call_id: str, near: int) -> str | None:
        """What decides the partition of that work: its key, or its id. None if it is not known.

        Of several runs with that id, it means the one that is at `near`, or is going there.
        """
        names = self._names_of_runs(capability, call_id)
        if near in names:
            return names[near]
        if names:
            return min(names.values(), key=lambda name: self.new(name) != near)
        key = row_key("moved", capability, call_id)
        for _, value in self.copies_of(key):
            return decode_as(key, value, MovedRow).key
        return None if capability in self.keyed else call_id

    def name_for_message(self, capability: str, call_id: str, origin: int) -> str | None:
        """Messages move after runs, so the run that was at `origin` may have left it."""
        names = self._names_of_runs(capability, call_id).values()
        was_there = next((name for name in names if self.old(name) == origin), None)
        return self.name_of(capability, call_id, origin) if was_there is None else was_there

    def _names_of_runs(self, capability: str, call_id: str) -> dict[int, str]:
        key = row_key("run", capability, call_id)
        return {n: decode_as(key, v, RunRow).request.home for n, v in self.copies_of(key)}


def parts_of(key: str) -> list[str]:
    return [unquote(part) for part in key.split("/")]
