"""What the core asks its host to do. Rows are the other effect: see `table.py`."""

from dataclasses import dataclass, field

from callmesh.core.state.observations import Notice, Observation
from callmesh.core.state.traces import Span
from callmesh.definitions import AgentDefinition
from callmesh.protocol.messages import Request
from callmesh.protocol.records import Record


@dataclass(frozen=True, slots=True)
class Begin:
    """Run an agent's handler once, on one request or on a batch."""

    execution: str
    agent: AgentDefinition
    requests: list[Request]
    spans: list[Span]


@dataclass(slots=True)
class Effects:
    # Sent in the transaction that holds this step's rows and input offsets.
    records: list[Record] = field(default_factory=list)
    # Sent at once, and delivered before that transaction commits. A repeat is harmless.
    eager_replies: list[Record] = field(default_factory=list)
    eager_events: list[Record] = field(default_factory=list)
    # Sent at once, whether or not the worker serves. The core repeats any that must arrive.
    announcements: list[Record] = field(default_factory=list)
    # Sent after it commits: someone else's topic must not be able to fail a transaction.
    outside_replies: list[Record] = field(default_factory=list)
    begin: list[Begin] = field(default_factory=list)
    stop: list[str] = field(default_factory=list)
    # To be reported once the transaction has committed, so that a crash repeats none.
    observations: list[Observation] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    # Something waits on the commit, though no record does.
    commit_soon: bool = False
