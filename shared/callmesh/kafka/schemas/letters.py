"""What operators' tools need for the dead letters of topics that have a format."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from callmesh.errors import SetupError
from callmesh.extras import needs_extra
from callmesh.kafka.schemas.formats import EXTRA
from callmesh.kafka.schemas.outage import RegistryDown
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Registration
from callmesh.protocol.schemas import WriterSchema
from callmesh.protocol.secrets import masked
from callmesh.protocol.values import BadValue
from callmesh.settings import Settings
from callmesh.views.letters import Letter

if TYPE_CHECKING:
    from callmesh.kafka.schemas.encoder import Encoder
    from callmesh.kafka.schemas.registry import SchemaRegistry


class LetterFormats:
    """For one command. Each method blocks, and raises `BadValue` to say why it cannot be done."""

    def __init__(self, settings: Settings, registered: Iterable[Registration]) -> None:
        self._settings = settings
        self._registered = sorted(registered, key=lambda entry: entry.at, reverse=True)
        self._encoders: dict[tuple[str, str], Encoder] = {}  # by service and topic

    def decode(self, letter: Letter) -> Any:
        """The original as JSON data, without its secrets."""
        topic = letter.about.topic or ""
        try:
            with needs_extra(EXTRA):
                from callmesh.kafka.schemas.decoder import Decoder
                from callmesh.kafka.schemas.hints import Hint
            decoder = Decoder(self._registry, topic, None, Hint.of(*self._input_schemas(topic)))
            decoded = decoder(letter.original).decoded
        except (SetupError, RegistryDown) as error:
            raise BadValue(str(error)) from None
        if isinstance(decoded, BadValue):
            raise decoded
        return masked(from_json(decoded.json), letter.about.secret_fields or ())

    def encode(self, record: Record, service: str) -> Record:
        """Gives JSON the format of its topic, where plain JSON would break every consumer."""
        key = service, record.topic
        if key not in self._encoders:
            try:
                with needs_extra(EXTRA):
                    from callmesh.kafka.schemas.encoder import Encoder
                self._encoders[key] = Encoder(self._schema_for(*key))
            except (SetupError, RegistryDown) as error:
                raise BadValue(str(error)) from None
        return self._encoders[key](record)

    def _schema_for(self, service: str, topic: str) -> WriterSchema:
        """The one that the service's workers last started with, or else the subject's latest."""
        from callmesh.kafka.schemas.registry import subject_of

        for entry in self._registered:
            if entry.service == service and topic in (entry.writer_schemas or {}):
                return (entry.writer_schemas or {})[topic]
        if not (types := self._input_schemas(topic)):
            raise BadValue(f"the schema that {service} writes {topic} with was too big to keep")
        schema_id, resolved = self._registry.latest(subject_of(topic))
        return WriterSchema(id=schema_id, resolved=resolved, value_schemas=types, origin="")

    def _input_schemas(self, topic: str) -> list[dict[str, Any]]:
        return [entry.input_schema for entry in self._registered if entry.input_topic == topic]

    @cached_property
    def _registry(self) -> "SchemaRegistry":
        from callmesh.kafka.schemas.registry import SchemaRegistry

        return SchemaRegistry(self._settings)
