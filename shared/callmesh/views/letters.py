"""Dead letters, together with what operators have done about them."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from callmesh.protocol.framing import SchemaId, frame_of
from callmesh.protocol.letters import DEAD_LETTER_HEADER, DeadLetter, Handled, without_letter
from callmesh.protocol.messages import Failure
from callmesh.protocol.names import Topics, digest
from callmesh.protocol.records import Record
from callmesh.protocol.secrets import HIDDEN, masked

STATE_AFTER = {"redrive": "redriven", "discard": "discarded"}
# A bare three-digit number is kept: it is most likely an HTTP status.
_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|(?<!\S)(?![1-5]\d\d\b)[^\s\d]*\d\S*""")


@dataclass(slots=True)
class Letter:
    about: DeadLetter
    original: Record
    handled: Handled | None = None

    @property
    def state(self) -> str:
        if self.handled is not None:
            return STATE_AFTER[self.handled.action]
        if self.about.call is None:
            return "rejected"
        return "held" if self.about.call.held else "failed"

    @property
    def cause(self) -> str:
        """The error without its numbers, ids and quoted text, so that like errors group."""
        failure = self.about.failure
        return f"{failure.kind}: {_PARTICULARS.sub('_', failure.message)}"

    @property
    def schema_id(self) -> SchemaId | None:
        """In a Schema Registry, if the original names one."""
        frame = frame_of(self.original)
        return frame and frame.schema_id

    def as_json(self) -> dict[str, Any]:
        return {
            **self.about.model_dump(mode="json", exclude={"type", "v"}),
            "state": self.state,
            "key": text_or_base64(self.original.key),
            "value": self._shown_value(),
            **({} if self.schema_id is None else {"schema_id": str(self.schema_id)}),
            "headers": [[name, text_or_base64(value)] for name, value in self.original.headers],
        }

    def _shown_value(self) -> str | dict[str, str] | None:
        value, fields = self.original.value, self.about.secret_fields
        if not (value and fields):
            # Avro and Protobuf are often valid UTF-8 by chance.
            is_binary = self.schema_id is not None
            return _in_base64(value) if value and is_binary else text_or_base64(value)
        try:
            data = from_json(value)
        except ValueError:
            return HIDDEN  # there is no telling where in it the secret is
        if not isinstance(data, dict):
            return HIDDEN
        return to_json(masked(data, [*fields, "data_base64"])).decode()  # a CloudEvent's data


def open_letters(topics: Topics, records: Iterable[Record]) -> list[Letter]:
    """Folds the dead-letter topic and its companion. A record read twice by intake counts once."""
    letters: dict[str, Letter] = {}
    notes = []
    for record in records:
        if record.topic == topics.dlq:
            about = _about(record)
            letters.setdefault(about.id, Letter(about, without_letter(record)))
        else:
            notes.append(record)
    handled = handled_in(notes)
    for letter in letters.values():
        letter.handled = handled.get(letter.about.id)
    return sorted(letters.values(), key=lambda letter: letter.about.at)


def handled_in(records: Iterable[Record]) -> dict[str, Handled]:
    """The first note about each letter."""
    handled: dict[str, Handled] = {}
    for record in records:
        with suppress(ValueError):
            note = Handled.model_validate_json(record.value or b"")
            handled.setdefault(note.letter_id, note)
    return handled


def _about(record: Record) -> DeadLetter:
    try:
        return DeadLetter.model_validate_json(record.header(DEAD_LETTER_HEADER) or b"")
    except ValueError:
        why = f"it has no {DEAD_LETTER_HEADER} header that this callmesh can read"
        return DeadLetter(
            id=digest(record.partition, record.offset),
            at=record.timestamp,
            service="unknown",
            failure=Failure(kind="unreadable", message=why),
        )


def text_or_base64(data: bytes | None) -> str | dict[str, str] | None:
    """JSON for any bytes, from which they can be had again."""
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError:
        return _in_base64(data or b"")


def _in_base64(data: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(data).decode()}
