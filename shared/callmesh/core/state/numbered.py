"""Rows that are numbered from 0 under one prefix, with no gap: steps, and conversations."""

import itertools
from collections.abc import Iterator

from callmesh.core.state.table import PartitionTable
from callmesh.protocol.rows import row_key


def steps_of_run(workflow: str, run_id: str) -> str:
    return row_key("step/run", workflow, run_id)


def conversation_of(workflow: str, key: str) -> str:
    return row_key("conversation", workflow, key)


def read_all(table: PartitionTable, prefix: str) -> Iterator[bytes]:
    for number in itertools.count():
        if (value := table.get(f"{prefix}/{number}")) is None:
            return
        yield value


def delete_all(table: PartitionTable, prefix: str, first: int = 0) -> None:
    for number in itertools.count(first):
        if not table.delete(f"{prefix}/{number}"):
            return
