"""What an agent remembers for one key: a document in its framework's own format.

It is stored as lines of JSON, each a patch to the document so far. Once the lines are much bigger
than the document, as when an agent trims its history, one line takes the place of them all.
"""

from pydantic_core import from_json, to_json

from callmesh.adapters._frameworks.patches import apply, patch_between
from callmesh.errors import LimitPassed
from callmesh.protocol.steps import ConversationPart, ConversationRow
from callmesh.protocol.values import Json
from callmesh.steps import Steps

MAX_CONVERSATION_BYTES = 8_000_000
_PART_CHARACTERS = 200_000  # at four bytes each, a step can hold them
_STORED_PER_BYTE = 4
_STORED_BYTES_ANYWAY = 100_000
_LAST_PART = "conversation, last part"


class Conversation:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        earlier = steps.log.earlier
        self.turns = earlier.turns
        self._stored_bytes = sum(map(len, earlier.conversation))
        document = bytearray()
        lines = "".join(ConversationRow.parse(row).text for row in earlier.conversation)
        for line in lines.split("\n")[:-1]:
            apply(from_json(line), document)
        self.document = bytes(document)
        # At the start, since to refuse a turn at its end would lose what it has done.
        if len(document) > MAX_CONVERSATION_BYTES:
            raise LimitPassed(
                f"this conversation has {len(document):,} bytes, and the limit is "
                f"{MAX_CONVERSATION_BYTES:,}: use a new key, and have the agent trim its history"
            )

    def save(self, document: bytes) -> None:
        """As the run's last steps, which join the conversation if the run completes."""
        log = self._steps.log
        if log.rows and log.rows[-1].name == _LAST_PART and log.count == len(log.rows):
            return  # an earlier execution got this far
        is_wasteful = self._stored_bytes > _STORED_PER_BYTE * len(document) + _STORED_BYTES_ANYWAY
        patch = patch_between(b"" if is_wasteful else self.document, document)
        line = to_json(patch).decode() + "\n"
        kind: ConversationPart = "replaces" if is_wasteful else "adds"
        for at in range(0, len(line), _PART_CHARACTERS):
            name = _LAST_PART if at + _PART_CHARACTERS >= len(line) else "conversation"
            part = Json.of(line[at : at + _PART_CHARACTERS])
            self._steps.append(name, part, name, conversation=kind, given=str(self.turns))
            kind = "continues"
