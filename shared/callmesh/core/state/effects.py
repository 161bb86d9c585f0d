"""What the core asks its host to do. Rows are the other effect: see `table.py`."""

from dataclasses import dataclass, field
from typing import NamedTuple

from callmesh.core.state.observations import Notice, Observation
from callmesh.definitions import AgentDefinition
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobRef
from callmesh.protocol.events import Draft
from callmesh.protocol.messages import Request
from callmesh.protocol.records import Record
from callmesh.protocol.rows import JobRow
from callmesh.protocol.steps import Earlier


@dataclass(slots=True)
class Begin:
    """Run an agent's handler once, on one request or on a batch."""

    execution: str
    agent: AgentDefinition
    requests: list[Request]
    rows: list[JobRow]  # only for their spans
    earlier: Earlier | None = None  # None if it cannot take steps


class Transfer(NamedTuple):
    """Load a blob, or save a value, for however long the store is down."""

    number: int
    what: BlobRef | Big
    data_key: str | None


class Filing(NamedTuple):
    """Make a data key, and file both under the subject's digest. With none, the other under it."""

    data_key: str
    subject: str | None
    other_key: str | None


@dataclass(slots=True, eq=False)
class Effects:
    # Sent in the transaction that holds this step's rows and input offsets.
    records: list[Record] = field(default_factory=list)
    events: list[Record] = field(default_factory=list)
    # Sent at once, and delivered before that transaction commits: agents' replies, of which a
    # repeat is harmless, and requests to read-only agents.
    eager: list[Record] = field(default_factory=list)
    eager_events: list[Record] = field(default_factory=list)
    # Sent at once, whether or not the worker serves. The core repeats any that must arrive.
    announcements: list[Record] = field(default_factory=list)
    # Sent after it commits: someone else's topic must not be able to fail a transaction.
    outside_replies: list[Record] = field(default_factory=list)
    # Stored before that transaction begins.
    filings: list[Filing] = field(default_factory=list)
    erased: list[str] = field(default_factory=list)  # data keys, of which no copy may be kept
    to_erase: list[str] = field(default_factory=list)  # and those to erase from the blob store
    transfers: list[Transfer] = field(default_factory=list)
    begin: list[Begin] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    # Executions, and how many of their jobs' steps are committed.
    kept: list[tuple[str, int]] = field(default_factory=list)
    # To be reported once the transaction has committed, so that a crash repeats none.
    observations: list[Observation] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    # Something waits on the commit, though no record does.
    commit_soon: bool = False
    # They become `events` and `eager_events` when the effects are taken, all in one pass.
    drafts: list[Draft] = field(default_factory=list)
    eager_drafts: list[Draft] = field(default_factory=list)
