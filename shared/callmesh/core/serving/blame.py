"""Counts the starts of a piece of work that may have killed a worker.

A start is counted before it happens, since a worker that dies commits nothing more. But to its
successor, a worker that was only evicted looks just like a dead one. So each count names the life
that made it. A worker that recovers tells the registry which life it has outlived, and whoever
holds the row then takes that count back.
"""

from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.world import World
from callmesh.protocol.rows import EntryRow, JobRow

Suspected = JobRow | EntryRow


def count(row: Suspected, life: str) -> None:
    row.starts += 1
    row.started_by = [*(row.started_by or ()), life]


def assume_first_start(row: Suspected, state: PartitionState) -> None:
    """For work that was open when the last owner died. A first start is not written down."""
    if not row.starts and state.lost_life is not None:
        count(row, state.lost_life)


def take_back(row: Suspected, life: str) -> bool:
    """Whether that life had a count."""
    lives = row.started_by or []
    if life not in lives:
        return False
    lives.remove(life)
    row.starts, row.started_by = row.starts - 1, lives or None
    return True


def pardon(row: Suspected, world: World) -> bool:
    """Takes back the counts of the lives that did not end in a death. Whether there were any."""
    outlived = [life for life in row.started_by or () if world.was_outlived(life)]
    for life in outlived:
        take_back(row, life)
    return bool(outlived)


def clear(row: Suspected) -> None:
    row.starts, row.started_by = 0, None
    if isinstance(row, JobRow):
        row.trial = None
