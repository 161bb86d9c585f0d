"""The steps that an agent's handler has finished, and the conversations that runs have left."""

from typing import Annotated, Any, Literal

from pydantic import Field

from callmesh.protocol.base import FORMAT_VERSION, Count, Id, Usage
from callmesh.protocol.slotted import Erasable, Remembered, field, slotted
from callmesh.protocol.values import Json

# A run's last steps can be a new piece of its key's conversation, or a whole one in its place.
ConversationPart = Literal["adds", "replaces", "continues"]
# Where a key's memory says how far its conversation has come.
CONVERSATION = "conversation"


@slotted
class StepRow(Erasable):
    """A finished step. Key: `step/<whose>/<place>`."""

    v: int = field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    type: Literal["step"] = "step"
    name: Annotated[str, Field(max_length=1024)]
    place: Count = field(description="In the order in which the steps finished, from 0")
    execution: Id = field(description="The run of the handler that took it")
    after: Id | None = field(default=None, description="The execution of the step before")
    call_id: Id
    turn: tuple[Count, Count, Count] = field(description="Revision, attempt and waits")
    usage: Usage | None = field(default=None, description="Of that attempt, up to here")
    given: Id | None = field(default=None, description="A digest of what it was asked to do")
    arguments: Id | None = field(default=None, description="A digest of its function's")
    shape: Id | None = field(default=None, description="A digest of its value's type")
    said: list[tuple[str, str]] | None = field(
        default=None, description="What it told viewers: kinds of event, and their text"
    )
    pardons: Count | None = field(
        default=None, description="How often a step, up to this one, has cleared its job of deaths"
    )
    conversation: ConversationPart | None = None
    value: Any = None
    _json: Remembered = field(default=None, init=False)

    @property
    def value_json(self) -> Json:
        known: Json | None = self._json
        if known is None:
            known = self._json = Json.of(self.value)
        return known

    @value_json.setter
    def value_json(self, value: Json) -> None:
        self.value, self._json = value.data, value

    @property
    def size(self) -> int:
        """About that of its row."""
        said = sum(2 * len(text.encode()) for _, text in self.said) if self.said else 0
        return 400 + 2 * len(self.name) + len(self.value_json.text) + said

    def encode(self) -> bytes:
        return self._encode_around(self, "value", self._json)


@slotted
class ConversationRow(Erasable):
    """A piece of a key's conversation. Key: `conversation/<capability>/<key>/<number>`."""

    v: int = field(default=2, ge=2, le=FORMAT_VERSION, description="Format version")
    type: Literal["conversation"] = "conversation"
    text: str


@slotted
class Earlier:
    """What a handler begins with. The rows are left for it to decode."""

    steps: list[bytes] = field(default_factory=list)
    is_of_run: bool = False  # the steps are the calling run's, and outlast this call
    key: str | None = None  # of that run
    conversation: list[bytes] = field(default_factory=list)
    turns: int = 0  # of the conversation
