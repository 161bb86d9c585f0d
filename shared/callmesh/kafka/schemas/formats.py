"""A worker's decoders and encoders. Without a topic that has a format, it imports none of them."""

from collections.abc import Callable, Iterable

from callmesh.kafka.schemas.declared import formatted_uses
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Registration
from callmesh.protocol.schemas import WriterSchema
from callmesh.service import Service
from callmesh.settings import Settings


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

    def describe(self, entry: Registration) -> None:
        """Adds what redrives, and workers that start during an outage, need to know."""
        uses = [use for use in self._uses if use.workflow.capability.name == entry.capability]
        entry.formats = {use.name: use.topic.format for use in uses if use.topic.format} or None
