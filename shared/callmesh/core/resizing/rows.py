"""Moves each row to the partition of the work that it belongs to.

A run's own row goes last, because its journal and its calls find their way by it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from callmesh.core.resizing.homes import Homes, parts_of
from callmesh.core.state.partition_state import decode_as, entry_keys
from callmesh.core.state.table import Table
from callmesh.core.workflow.commands import run_of
from callmesh.errors import SetupError
from callmesh.protocol.names import Changelog
from callmesh.protocol.rows import (
    CallRow,
    EarlyRow,
    ForwardRow,
    OwnerRow,
    QuestionRow,
    RunRow,
    SourceRow,
    row_key,
)

_CHANGELOGS: tuple[Changelog, ...] = "state", "history"
# Past any that a worker which has only just started could set aside.
_ORDERS_SKIPPED = 10_000_000


class Change(NamedTuple):
    changelog: Changelog
    partition: int
    key: str
    value: bytes | None

    def moved_to(self, partition: int) -> list["Change"]:
        if partition == self.partition:
            return []
        return [self._replace(partition=partition), self._replace(value=None)]


def owners_of(table: Table) -> list[OwnerRow]:
    values = (partition.state.get("owner") for partition in table.partitions.values())
    return [decode_as("owner", value, OwnerRow) for value in values if value is not None]


def owner_for_all(table: Table) -> OwnerRow:
    """Work will change partitions, so each takes on the highest number, and any suspicion."""
    owners = owners_of(table)
    orders = [owner.orders_below or 0 for owner in owners]
    for partition in table.partitions.values():  # 0.1.0 set no numbers aside
        orders += [int(entry.sort_key) for entry in partition.state.scan("resident")]
    released = all(owner.released for owner in owners)
    return OwnerRow(v=2, released=released, orders_below=max(orders, default=0) + _ORDERS_SKIPPED)


def check_open_runs(homes: Homes) -> None:
    """Raises if two open runs would need the same row."""
    for row in _rows(homes, ("state",), "run/"):
        _has_better_twin(homes, row)


def row_moves(homes: Homes, forward_until: float) -> Iterator[list[Change]]:
    """Each list must be written whole, and in this order."""
    dropped: set[tuple[int, str]] = set()
    for row in _rows(homes, _CHANGELOGS, "run/"):
        if _has_better_twin(homes, row):
            for gone in *_journal_of(homes, row), row:
                dropped.add((gone.partition, gone.key))
                yield [gone._replace(value=None)]
    for row in _rows(homes, ("state",), "erasure/"):  # its rows may go to any partition
        lacking = (n for n in range(homes.after) if homes.table.open(n).get(row.key) is None)
        yield from ([row._replace(partition=number)] for number in list(lacking))
    for row in _rows(homes, _CHANGELOGS):
        if (row.partition, row.key) not in dropped and (move := _part(homes, row, forward_until)):
            yield move
    for row in _rows(homes, _CHANGELOGS, "run/"):
        home = homes.new(decode_as(row.key, row.value or b"", RunRow).request.home)
        if (row.partition, row.key) not in dropped and (move := row.moved_to(home)):
            yield move


def source_marks(homes: Homes) -> Iterator[list[Change]]:
    """For when no request is unread: every record up to the highest mark has been taken in."""
    highest: dict[str, int] = {}
    for row in _rows(homes, ("state",), "source/"):
        offset = decode_as(row.key, row.value or b"", SourceRow).offset
        highest[row.key] = max(highest.get(row.key, offset), offset)
    for key, offset in highest.items():
        value = SourceRow(offset=offset).encode()
        yield [Change("state", number, key, value) for number in range(homes.after)]


def _rows(homes: Homes, changelogs: tuple[Changelog, ...], prefix: str = "") -> Iterator[Change]:
    for number, partition in homes.table.partitions.items():
        for changelog in changelogs:
            for key, value in partition.items(changelog, prefix):
                yield Change(changelog, number, key, value)


def _part(homes: Homes, row: Change, forward_until: float) -> list[Change]:
    kind, *names = parts_of(row.key)
    value = row.value or b""
    match kind, names:
        case (
            ("job" | "memory" | "conversation", [_, id_or_key, *_])
            | ("step", ["job", _, id_or_key, *_])
            | ("schedule", [id_or_key])
        ):
            return row.moved_to(homes.new(id_or_key))
        case ("entry" | "account" | "ask" | "mailbox" | "mail", [workflow, run_id, *_]) | (
            "step",
            [_, workflow, run_id, *_],
        ):
            name = homes.name_of(workflow, run_id, row.partition)
            return row.moved_to(homes.new(run_id if name is None else name))
        case "early", [capability, call_id]:
            return _early(homes, row, homes.name_of(capability, call_id, row.partition))
        case "call", [call_id]:
            call = decode_as(row.key, value, CallRow)
            home = homes.new(homes.name_of(*run_of(call), row.partition) or "")
            call.moved_from = [*(call.moved_from or ()), row.partition]
            # Its callee will answer here, however long that takes.
            moved = row._replace(value=call.encode())
            return _moved_with_forward(moved, call_id, ForwardRow(partition=home))
        case "question", [question_id]:
            question = decode_as(row.key, value, QuestionRow)
            forward = ForwardRow(partition=homes.new(question.asker.home), expires_at=forward_until)
            if question.state != "open":
                return row.moved_to(forward.partition)
            return _moved_with_forward(row, question_id, forward)
    return []


def _moved_with_forward(row: Change, name: str, forward: ForwardRow) -> list[Change]:
    if forward.partition == row.partition:
        return []
    left = Change("state", row.partition, row_key("forward", name), forward.encode())
    # One that an earlier resize left at the new home would close a circle.
    earlier = left._replace(partition=forward.partition, value=None)
    return [*row.moved_to(forward.partition), left, earlier]


def _early(homes: Homes, row: Change, name: str | None) -> list[Change]:
    early = decode_as(row.key, row.value or b"", EarlyRow)
    if name is not None:
        if row.partition == homes.old(name):
            early.moved_for = homes.after
            return row._replace(value=early.encode()).moved_to(homes.new(name))
        # A spare copy, which the run must not find at its new home.
        is_replaced = homes.table.partitions[homes.old(name)].get(row.key) is not None
        is_spare = row.partition == homes.new(name) and early.moved_for != homes.after
        return [row._replace(value=None)] if is_spare and not is_replaced else []
    # With its key unknown, every partition was sent a copy. The new ones get the first one's.
    for signal in early.signals:
        signal.copied = True
    copies = [0, *range(homes.before, homes.after)] if row.partition == 0 else []
    return [row._replace(partition=number, value=early.encode()) for number in copies]


def _has_better_twin(homes: Homes, row: Change) -> bool:
    """Runs of one id and different keys can be on different partitions, and have the same rows.

    They can both be kept only if neither moves to where the other is, or is going.
    """
    run = decode_as(row.key, row.value or b"", RunRow)
    if run.request.key is None:
        return False
    for number, value in homes.copies_of(row.key):
        twin = run if number == row.partition else decode_as(row.key, value, RunRow)
        places = {row.partition, homes.new(run.request.key)}
        if twin is run or places.isdisjoint({number, homes.new(twin.request.home)}):
            continue
        if run.outcome is None and twin.outcome is None:
            raise SetupError(
                f"two open runs of {run.request.capability} have the id {run.request.call_id}, and "
                "would meet on a partition: let one end, or choose another number"
            )
        if (twin.outcome is None, twin.accepted_at, number) > (
            run.outcome is None,
            run.accepted_at,
            row.partition,
        ):
            return True
    return False


def _journal_of(homes: Homes, run: Change) -> list[Change]:
    """With its steps. Last first, so that what is left of either is always found again."""
    partition, entries = homes.table.partitions[run.partition], []
    for keys in entry_keys(run.key), (f"step/{run.key}/{number}" for number in itertools.count()):
        for key in keys:
            found = [c for c in _CHANGELOGS if partition.rows(c).get(key) is not None]
            if not found:
                break
            entries.append(Change(found[0], run.partition, key, None))
    return entries[::-1]
