"""Records of the compacted registry topic: who serves what."""

from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, TypeAdapter

from callmesh.protocol.base import CapabilityName, Count, ErrorText, Id, Part, Time, Versioned
from callmesh.protocol.budget import Reserve
from callmesh.protocol.limits import MAX_CALLS_PER_LEASE, MAX_LIVES_TOLD
from callmesh.protocol.messages import LeasedCalls
from callmesh.protocol.names import Lane, partition_of
from callmesh.protocol.schemas import Format, WriterSchema
from callmesh.protocol.secrets import SecretFields


class InputOrigin(Part):
    """An input topic as its service first found it. Only those partitions can hold history."""

    topic_id: Id
    partitions: int

    def has_history(self, topic_id: str, partition: int) -> bool:
        """Whether the partition is older than the service. All of a later one is new work."""
        return topic_id == self.topic_id and partition < self.partitions


class Registration(Versioned):
    """A service offers a capability. If several do, calls go to the latest to say so."""

    type: Literal["capability"] = "capability"
    capability: CapabilityName
    service: str
    kind: Literal["agent", "workflow"]
    partitions: int = Field(ge=1)
    keyed: bool = False
    first_partitions: int | None = Field(
        default=None,
        ge=1,
        description="Before any resize. Keyed requests still enter by this count.",
    )
    beside_workflows: bool = Field(default=False, description="The service also has workflows")
    has_subject: Literal[True] | None = Field(
        default=None, description="A client must give its request a data key of its own"
    )
    approval: str | None = Field(default=None, description="The queue that approves each call")
    read_only: Literal[True] | None = Field(
        default=None, description="A run may send its request before its own commit"
    )
    internal: Literal[True] | None = Field(
        default=None, description="Only one workflow of its service can call it"
    )
    has_history: Literal[True] | None = Field(
        default=None, description="The service is in format 2, which delays and queries need"
    )
    description: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)
    output_schema: dict[str, Any] = Field(default_factory=dict)
    input_topic: str | None = None
    input_origin: InputOrigin | None = Field(
        default=None, description="Of an input topic that is read from its latest record"
    )
    output_topic: str | None = None
    formats: dict[str, Format] | None = Field(
        default=None, description="Of the workflow's topics that are not plain JSON, by name"
    )
    writer_schemas: dict[str, WriterSchema] | None = Field(
        default=None, description="Of those that it writes, by name, unless they are too big"
    )
    reserve: Reserve | None = None
    secrets: SecretFields | None = None
    remote: dict[str, JsonValue] | None = Field(
        default=None, description="How the service reaches an agent that was added at run time"
    )
    at: Time

    @property
    def key(self) -> str:
        return f"capability/{self.capability}/{self.service}"

    @property
    def lane_for_runs(self) -> Lane:
        """Control is never paused, so a service full of runs cannot starve what they wait for."""
        return "control" if self.kind == "workflow" or self.beside_workflows else "requests"

    def partition_for(self, call_id: str) -> int:
        if self.keyed:
            return entry_partition(self.capability, self.first_partitions or self.partitions)
        return partition_of(call_id, self.partitions)


def entry_partition(workflow: str, first_partitions: int) -> int:
    """Where a caller sends a request for a keyed workflow.

    Only the service can work out a key. So all such requests enter by one partition, which keeps
    their order as it passes them on. A resize leaves it where it is: callers hear of that one by
    one, and requests that came by two entries would have no order.
    """
    return partition_of(workflow, first_partitions)


class Heartbeat(Versioned):
    """Some worker of the service is serving. Only advice: it moves calls to their fallbacks."""

    type: Literal["heartbeat"] = "heartbeat"
    service: str
    at: Time
    open_breakers: list[str] = Field(
        default_factory=list, description="In the worker that wrote it"
    )
    has_history: Literal[True] | None = Field(
        default=None, description="The service is in format 2, so its workers answer queries"
    )
    overflowing: list[str] | None = Field(
        default=None, description="Workflows whose input the service's other workers must hold"
    )
    owns: list[Count] | None = Field(
        default=None,
        max_length=1000,
        description="The worker's partitions. It takes their requests and replies on any of them.",
    )
    silent_before: Count = Field(
        default=0, description="A service whose last record is before this offset is silent"
    )

    @property
    def key(self) -> str:
        return f"heartbeat/{self.service}"


class Pause(Versioned):
    """Nothing new starts for this capability until the record is deleted."""

    type: Literal["pause"] = "pause"
    capability: CapabilityName
    at: Time

    @property
    def key(self) -> str:
        return f"pause/{self.capability}"


class Condition(Versioned):
    """A worker is recovering or isolating suspects, or has stopped doing so."""

    type: Literal["condition"] = "condition"
    service: str
    worker: Id
    at: Time
    recovering: ErrorText | None = Field(default=None, description="From what")
    suspects: Count = Field(default=0, description="Calls and runs that it is isolating")
    outlived: list[Id] = Field(
        default_factory=list,
        max_length=MAX_LIVES_TOLD,
        description="The service's latest lives that ended while their process went on",
    )

    @property
    def key(self) -> str:
        return f"condition/{self.service}"

    @property
    def notes(self) -> list[str]:
        """For an operator. There are none when all is well."""
        notes = [] if self.recovering is None else [f"recovering: {self.recovering}"]
        if self.suspects:
            suspects = f"{self.suspects:,} suspect{'s' * (self.suspects > 1)}"
            notes.append(f"isolating {suspects}, to find what killed a worker")
        return notes


class Recall(Versioned):
    """These leased attempts are over. Their worker reads no partition of theirs, but reads this."""

    type: Literal["recall"] = "recall"
    service: str
    calls: LeasedCalls

    @property
    def key(self) -> str:
        return f"recall/{self.service}"


class StepsKept(Versioned):
    """Answers `steps` messages, for the same reason as a recall."""

    type: Literal["steps_kept"] = "steps_kept"
    service: str
    counts: dict[Id, Count | None] = Field(
        max_length=MAX_CALLS_PER_LEASE,
        description="By execution: how many steps are committed. Null if others took their place.",
    )

    @property
    def key(self) -> str:
        return f"steps_kept/{self.service}"


class Encryption(Versioned):
    """The namespace is encrypted. Whoever has no ring, or another, must stop."""

    type: Literal["encryption"] = "encryption"
    ring: Id = Field(description="A digest that stays the same when its keys rotate")
    has_plain_ids: bool = Field(description="It had runs before, whose ids are not keyed")
    has_data_keys: bool = Field(description="Some records are under keys in the blob store")

    @property
    def key(self) -> str:
        """Workers that start together each write one, and none may take back the data keys."""
        return "encryption/data-keys" if self.has_data_keys else "encryption/ring"


RegistryEntry = Registration | Heartbeat | Pause | Condition | Recall | StepsKept | Encryption


@cache
def registry_adapter() -> TypeAdapter[RegistryEntry]:
    return TypeAdapter(Annotated[RegistryEntry, Field(discriminator="type")])
