"""New rows, which stay as objects for as long as they can.

Most rows are deleted within a second of being made. So a young row is encoded only if it is still
there when a transaction is cut, and reaches the store and its indexes only if it is still there
when the table is settled. Until then, no index or tally has it. Whatever looks for a row in one
either settles the table first, or needs that row to be written with `put`.

A young row is encoded as it is at the cut, and not as it was when it was added.
"""

from collections.abc import Callable
from dataclasses import dataclass

from callmesh.protocol.rows import Row

ENVELOPE_BYTES = 700  # about what a run's, a job's or a call's row has beside its value

Draft = Row | Callable[[], Row]


@dataclass(slots=True, eq=False)
class YoungRow:
    partition: int
    key: str
    draft: Draft
    size: int  # an estimate
    committed: bytes | None = None  # as the last cut had it

    @property
    def row(self) -> Row:
        if callable(self.draft):
            self.draft = self.draft()
        return self.draft
