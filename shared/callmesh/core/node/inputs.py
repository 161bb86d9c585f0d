"""Takes the input topics' records. Behind a big one, they wait for the blob store."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from callmesh.core.node.intake import Taken, send_on, take_in
from callmesh.core.state.transfers import Transferred
from callmesh.core.state.world import World
from callmesh.definitions import WorkflowDefinition
from callmesh.protocol.blobs import BlobRef
from callmesh.protocol.messages import Request
from callmesh.protocol.records import Record


class _Begun(NamedTuple):
    record: Record
    taken: list[Taken]


class Inputs:
    def __init__(self, world: World, readers: Mapping[str, Sequence[WorkflowDefinition]]) -> None:
        self._world = world
        self._readers = readers
        self._begun: dict[str, _Begun] = {}  # by topic

    def is_waiting(self, topic: str) -> bool:
        return self._world.transfers.has(topic)

    def take(self, record: Record, overtook: int | None) -> bool:
        """If not, it must be given again once its topic is no longer waiting."""
        world, topic = self._world, record.topic
        begun = self._begun.pop(topic, None)
        if begun is None or begun.record is not record:
            begun = _Begun(
                record, [take_in(world, each, record, overtook) for each in self._readers[topic]]
            )
        for taken in begun.taken:
            if taken.unsaved is not None and isinstance(request := taken.outcome, Request):
                self._begun[topic] = begun
                on_saved = partial(_refer, taken, request)
                world.transfers.ask(topic, taken.unsaved, request.data_key, on_saved, lambda: None)
                return False
        for taken in begun.taken:
            send_on(world, taken, record)
        return True


def _refer(taken: Taken, request: Request, saved: Transferred) -> None:
    if isinstance(saved, BlobRef):
        request.input, taken.unsaved = saved.as_data(), None
