"""Whether a stored copy of a changelog's partition can be believed.

A copy is written together with the offset that it reflects. Reading on from there makes it current,
unless the log is another one, or has lost a deletion that the copy has not seen. Such a copy would
bring ended work back to life, so in any doubt it is thrown away: that costs only a longer read.
"""

from typing import NamedTuple

from pydantic import Field

from callmesh.core.state.indexes import INDEX_VERSION
from callmesh.protocol.base import Part


class LogFacts(NamedTuple):
    """One partition of a changelog, as Kafka has it at a takeover."""

    topic_id: str
    start: int  # every live row has a record at or after this
    end: int
    deletions_kept_seconds: float


class Checkpoint(Part):
    index_version: int = INDEX_VERSION
    topic_id: str
    offset: int = Field(description="Of the first record that the copy may lack")
    current_at: float = Field(description="When no record that it lacks had been written yet")
    tallies: dict[str, tuple[int, int]] = Field(default_factory=dict)

    def doubt(self, log: LogFacts, now: float) -> str | None:
        """Why the copy cannot be brought up to date, if so."""
        if self.topic_id != log.topic_id:
            return "it is of another topic or cluster"
        if self.index_version != INDEX_VERSION:
            return "another version of callmesh wrote it"
        if self.offset > log.end:
            return "it is ahead of Kafka"
        if self.offset < log.start:
            return "it is too far behind"
        # One offset is only the marker of the copy's own last transaction. Half of the time is a
        # margin for the read itself.
        is_recent = 0 <= now - self.current_at < log.deletions_kept_seconds / 2
        if log.end > self.offset + 1 and not is_recent:
            return "Kafka may have dropped deletions that it has not seen"
        return None
