"""A worker's answer to a query. Every client can read it, so it holds no input or secret."""

from typing import Annotated, Literal

from pydantic import Field

from callmesh.protocol.base import Digest, Part, Versioned
from callmesh.protocol.lifecycles import CallState
from callmesh.protocol.messages import RunStatus
from callmesh.protocol.rows import JobRow, RunRow


class Found(Part):
    """Only one that was asked for by its id has its output."""

    row: Annotated[RunRow | JobRow, Field(discriminator="type")]
    status: RunStatus
    detail: str
    held_letters: list[str] = Field(default_factory=list)
    masked: bool = Field(default=False, description="Secrets in the output have been hidden")


class Wait(Part):
    """So many open calls of a workflow's runs are to one callee, and in one state."""

    callee: str
    state: CallState
    calls: int


class Full(Part):
    """A capability that takes no more work for now, in one worker."""

    capability: str
    active: int = Field(description="Runs with calls out, or jobs in memory")
    queued: int = Field(description="Runs or jobs that wait on disk")
    waits: list[Wait] = Field(default_factory=list, description="The commonest first")
    holds_up_others: bool = Field(default=False, description="The requests topic is paused for it")


class TenantLoad(Part):
    """One tenant's work for a capability that has `fair_by`, in one worker."""

    capability: str
    tenant: str
    running: int = Field(description="Handlers, or runs with calls out")
    waiting: int = Field(description="In memory, on disk, and as far as it has read ahead in Kafka")
    is_limited: bool = Field(default=False, description="By its own concurrency or rate, just now")
    is_exact: bool = Field(default=True, description="If not, more are waiting")


class Standing(Part):
    """What is open in one worker, on all its partitions."""

    worker: str
    runs: dict[str, int] = Field(description="By status, with calls to agents from outside a run")
    unserved: dict[str, int] = Field(description="Calls, by the capability that nobody offers")
    full: list[Full]
    tenants: list[TenantLoad] = Field(default_factory=list, description="The hundred busiest")


class Report(Versioned):
    data_key: Digest | None = Field(default=None, description="Of all that it has found")
    type: Literal["report"] = "report"
    query_id: str
    service: str
    partition: int
    found: list[Found] = Field(default_factory=list)
    continued: bool = Field(default=False, description="Another report follows for this query")
    next: str | None = Field(default=None, description="Ask after this, for older runs")
    reading_history: bool = Field(default=False, description="So ended runs are missing: ask again")
    standing: Standing | None = None
