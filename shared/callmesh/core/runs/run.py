"""An open run that is in memory."""

from typing import Literal

from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.traces import span_of_work
from callmesh.core.workflow.journal import Journal
from callmesh.core.workflow.run_blobs import Shelf
from callmesh.protocol.lifecycles import RUN, RunMove, RunPhase
from callmesh.protocol.limits import LONG_JOURNAL_BYTES, LONG_JOURNAL_ENTRIES
from callmesh.protocol.rows import Line, RunRow


class Run:
    __slots__ = (
        *("_state", "_traceparent", "has_redrives", "id", "in_line", "is_heavy"),
        *("journal", "key", "partition", "phase", "row", "row_bytes", "shelf", "wakes_from"),
    )

    def __init__(
        self, state: PartitionState, key: str, row: RunRow, row_bytes: int, *, is_new: bool
    ) -> None:
        self.key = key
        self.id = row.request.capability, row.request.call_id
        self.partition = state.partition
        self.row = row
        self.row_bytes = row_bytes
        self.journal = Journal(state, key, row.request.data_key, is_new=is_new)
        self.phase: RunPhase = "queued"
        self.in_line: tuple[Line, float] | None = (
            None  # and since when; it is about to leave memory
        )
        self.has_redrives = False  # held calls that go out once it has room
        self.is_heavy: bool | None = None  # whether its last step here was
        self.wakes_from = 0.0  # its timers wait so long for replies that came in time
        self.shelf: Shelf | None = None
        self._state = state
        self._traceparent: str | None = None

    @property
    def traceparent(self) -> str:
        if self._traceparent is None:
            self._traceparent = span_of_work(self.row).traceparent
        return self._traceparent

    @property
    def data_key_of_memory(self) -> str | None:
        """A run that has named nobody is erased with its callees, but its key's memory is not."""
        return None if self.row.request.has_subject is False else self.row.request.data_key

    def move(self, move: RunMove) -> None:
        self.phase = RUN.after(self.phase, move)

    def save(self) -> None:
        self.row_bytes = self._state.put(self.key, self.row)

    @property
    def open(self) -> bool:
        """Timers and callbacks can outlive a run, and must do nothing once this is false."""
        return self.phase not in ("ended", "unloaded")

    @property
    def begun(self) -> bool:
        return self.phase in ("begun", "quarantined")

    @property
    def is_queued(self) -> bool:
        """Whether it waits only for its turn to begin."""
        return self.phase == "queued" and not self.halt and self.row.request.not_before is None

    @property
    def halt(self) -> Literal["parked", "paused"] | None:
        return "parked" if self.row.parked else "paused" if self.row.paused else None

    @property
    def is_long(self) -> bool:
        """What it has carried over does not count, as continuing again would not shed that."""
        entries, size = self.row.carried or (0, 0)
        return (
            self.journal.delivered - entries >= LONG_JOURNAL_ENTRIES
            or self.journal.size - size >= LONG_JOURNAL_BYTES
        )

    @property
    def size(self) -> int:
        return self.row_bytes + self.journal.size
