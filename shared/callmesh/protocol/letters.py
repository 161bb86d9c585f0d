"""Dead letters. Each is the original record, with one more header that says where and why."""

from typing import Literal

from pydantic import Field

from callmesh.protocol.base import Part, Time, Traceback, Versioned
from callmesh.protocol.messages import Failure
from callmesh.protocol.records import Record, without_header
from callmesh.protocol.secrets import FieldNames

DEAD_LETTER_HEADER = "callmesh_deadLetter"


class FailedCall(Part):
    call_id: str
    root: str
    run_id: str | None = Field(default=None, description="The run that made the call")
    run_partition: int | None = None
    held: bool = Field(default=False, description="The call is still open, waiting for a redrive")
    failures: list[Failure] = Field(default_factory=list, description="The last few, in order")


class DeadLetter(Versioned):
    type: Literal["dead_letter"] = "dead_letter"
    id: str
    at: Time
    service: str = Field(description="Who gave up")
    capability: str | None = None
    failure: Failure
    traceback: Traceback | None = Field(
        default=None, description="Of the last exception that users' code did not expect"
    )
    secret_fields: FieldNames | None = Field(
        default=None, description="The keys of the original that viewers must hide"
    )
    topic: str | None = Field(
        default=None, description="Where the record was read, or the request sent"
    )
    partition: int | None = None
    offset: int | None = None
    call: FailedCall | None = Field(
        default=None, description="Absent for a record that was not valid"
    )
    truncated: bool = Field(default=False, description="Only the start of the original fitted")

    def record(self, topic: str, original: Record, max_bytes: int) -> Record:
        whole = Record(topic, None, original.key, original.value, self._headers(original))
        if whole.size <= max_bytes:
            return whole
        cut = self.model_copy(update={"truncated": True})
        bare = Record(topic, None, None, None, [(DEAD_LETTER_HEADER, cut.encode())])
        return bare._replace(value=(original.value or b"")[: max_bytes - bare.size])

    def _headers(self, original: Record) -> list[tuple[str, bytes | None]]:
        return [*without_letter(original).headers, (DEAD_LETTER_HEADER, self.encode())]


def without_letter(record: Record) -> Record:
    return without_header(record, DEAD_LETTER_HEADER)


class Handled(Versioned):
    """An operator has dealt with a dead letter."""

    type: Literal["handled"] = "handled"
    letter_id: str
    action: Literal["redrive", "discard"]
    at: Time
    reason: str | None = None
