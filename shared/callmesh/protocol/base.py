"""What all formats share: a version, bounded fields, and tolerance of unknown ones."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from callmesh.protocol.limits import MAX_ERROR_BYTES, MAX_ID_LENGTH, MAX_KEY_LENGTH
from callmesh.protocol.names import CAPABILITY_PATTERN
from callmesh.protocol.values import clip, clip_traceback

# Raised only for a change that an older reader would misread. A new optional field is not one.
# Each message and row carries the lowest version that can read it, so most still say 1.
FORMAT_VERSION = 2
NEEDS_FORMAT_2 = "needs format 2: run `callmesh topics provision --upgrade`"

Id = Annotated[str, StringConstraints(min_length=1, max_length=MAX_ID_LENGTH)]
Key = Annotated[str, StringConstraints(max_length=MAX_KEY_LENGTH)]
CapabilityName = Annotated[str, StringConstraints(pattern=f"^{CAPABILITY_PATTERN}$")]
Word = Annotated[str, StringConstraints(max_length=64)]
Digest = Annotated[str, StringConstraints(pattern="^[0-9a-f]{24}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Time = Annotated[float, Field(allow_inf_nan=False, description="Seconds since the Unix epoch")]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
ErrorText = Annotated[str, AfterValidator(lambda text: clip(text, MAX_ERROR_BYTES))]
Traceback = Annotated[str, AfterValidator(clip_traceback)]
Amount = Annotated[int, Field(ge=0, le=10**18)] | Annotated[float, Field(ge=0, le=1e18)]
Usage = Annotated[dict[Word, Amount], Field(max_length=16)]


class Part(BaseModel):
    """A piece of a message or row."""

    model_config = ConfigDict(extra="ignore", defer_build=True)


class Versioned(Part):
    """A whole message or row."""

    v: int = Field(default=1, ge=1, le=1, description="Format version")

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_none=True)


def add_usage(total: Usage, more: Usage) -> Usage:
    """The sum, kept within `Usage`'s own bounds so that a stored total always reads back."""
    if not more:
        return total
    names = list(total | more)[:16]
    return {name: min(total.get(name, 0) + more.get(name, 0), 10**18) for name in names}
