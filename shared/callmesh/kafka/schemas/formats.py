"""A worker's decoders and encoders. Without a topic that has a format, it imports none of them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable

from callmesh.extras import needs_extra
from callmesh.kafka.schemas.declared import Use, formatted_uses
from callmesh.kafka.schemas.outage import RegistryDown
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Registration
from callmesh.protocol.schemas import WriterSchema
from callmesh.service import Service
from callmesh.settings import Settings

log = logging.getLogger("callmesh.worker")

EXTRA = "schema-registry"
# With these, a registration still fits a record with room to spare.
_MAX_REGISTRATION_BYTES = 500_000


class Formats:
    """Blocks while it is made. `registered` is what the mesh's own registry topic holds."""

    def __init__(
        self, service: Service, settings: Settings, registered: Iterable[Registration]
    ) -> None:
        # By topic. A decoder can block on the Schema Registry, and an encoder never does.
        self.decoders: dict[str, Callable[[Record], Record]] = {}
        self.encoders: dict[str, Callable[[Record], Record]] = {}
        self._writer_schemas: dict[str, WriterSchema] = {}
        self._uses = formatted_uses(service, settings.namespace)
        if self._uses:
            ours = (entry for entry in registered if entry.service == service.name)
            kept = [each for entry in ours for each in (entry.writer_schemas or {}).values()]
            self._open(settings, kept)

    def describe(self, entry: Registration) -> None:
        """Adds what redrives, and workers that start during an outage, need to know."""
        uses = [use for use in self._uses if use.workflow.capability.name == entry.capability]
        if not uses:
            return
        entry.formats = {use.name: use.format for use in uses}
        written = (use.name for use in uses if use.role != "input")
        entry.writer_schemas = {name: self._writer_schemas[name] for name in written} or None
        if len(entry.encode()) > _MAX_REGISTRATION_BYTES:
            entry.writer_schemas = None

    def _open(self, settings: Settings, remembered: list[WriterSchema]) -> None:
        with needs_extra(EXTRA):
            from callmesh.kafka.schemas.decoder import Decoder
            from callmesh.kafka.schemas.encoder import Encoder
            from callmesh.kafka.schemas.hints import Hint
            from callmesh.kafka.schemas.registry import SchemaRegistry
            from callmesh.kafka.schemas.value_schemas import input_schema
            from callmesh.kafka.schemas.writer_schemas import settle

        registry, is_down = SchemaRegistry(settings), False
        try:
            registry.check()
        except RegistryDown as down:
            log.warning("%s", down)
            is_down = True  # so that no topic need wait for a timeout of its own
        for topic, uses in _by_topic(use for use in self._uses if use.role == "input"):
            hint = Hint.of(*map(input_schema, uses))
            self.decoders[topic] = Decoder(registry, topic, uses[0].format, hint)
        for topic, uses in _by_topic(use for use in self._uses if use.role != "input"):
            schema = self._writer_schemas[topic] = settle(registry, uses, remembered, is_down)
            self.encoders[topic] = Encoder(schema)


def _by_topic(uses: Iterable[Use]) -> Iterable[tuple[str, list[Use]]]:
    grouped = defaultdict(list)
    for use in uses:
        grouped[use.name].append(use)
    return grouped.items()
