"""Who has asked a gateway to do what, and what became of it.

An action's messages carry its id in a header. The worker that takes or refuses one writes a
`receipt` event in the same transaction, so the receipt is true whoever has died since.
"""

from typing import Literal

from pydantic import Field

from callmesh.protocol.base import (
    CapabilityName,
    Count,
    Digest,
    ErrorText,
    Id,
    Part,
    Time,
    Versioned,
)
from callmesh.protocol.records import Headers, Record

ACTION_HEADER = "callmesh_action"
RECEIPT = "receipt"  # an event's kind
OUTCOME, ERASE = "outcome", "erase"  # audit records' actions


class Audit(Versioned):
    """Written before the action, so one that then fails is here too, and none is missing.

    A later record, whose `action` is `outcome`, has the same `id` and says how it ended.
    """

    type: Literal["audit"] = "audit"
    at: Time
    by: str
    action: str
    capability: str | None = None
    subject: str | None = Field(
        default=None, description="The id of a run, question or letter, or a subject's digest"
    )
    detail: ErrorText | None = None
    id: Id | None = Field(default=None, description="Absent if 0.1.0 wrote it")
    key: Id | None = Field(default=None, description="The request's idempotency key")
    receipts: Count | None = Field(default=None, description="How many workers' receipts it needs")
    refused: bool | None = Field(default=None, description="Of an outcome. `detail` says why.")
    data_keys: list[Digest] | None = Field(default=None, description="Those that `erase` deletes")


class ActionTag(Part):
    """Asks for a receipt."""

    id: Id
    part: str = Field(default="", max_length=256, description="Which of the action's messages")
    capability: CapabilityName | None = Field(
        default=None, description="Whose receipt counts, if several workflows read the topic"
    )


def tag_of(record: Record) -> ActionTag | None:
    if not (record.headers and (value := record.header(ACTION_HEADER))):
        return None
    try:
        return ActionTag.model_validate_json(value)
    except ValueError:
        return None


def tag_headers(tag: ActionTag | None) -> Headers:
    return [(ACTION_HEADER, tag.model_dump_json(exclude_defaults=True).encode())] if tag else []


def with_tag(record: Record, tag: ActionTag | None) -> Record:
    """In place of any that it has."""
    others = [header for header in record.headers if header[0] != ACTION_HEADER]
    return record._replace(headers=[*others, *tag_headers(tag)])
