"""Requests whose key, subject or tenant is in an input that must first be loaded.

Such a request becomes a row, so that the messages behind it go on. So do the later requests for the
same keyed workflow, or they could overtake one of their own key.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from callmesh.core.node.deferral import Deferral, deferred_row, record_in
from callmesh.core.node.homing import Homing, ReadInput, read_input
from callmesh.core.node.subjects import key_for_copy, needs_own_copy
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.indexes import unopened_for
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.transfers import Transferred
from callmesh.definitions import Definition
from callmesh.protocol.any_size import read_big
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobLost, BlobRef, is_reference, reference_in, without_store
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import Request
from callmesh.protocol.records import Record
from callmesh.protocol.rows import DeferredRow


class Unopened:
    """`handle` is given each request's record again, with a way to read its input."""

    def __init__(
        self,
        state: PartitionState,
        deferral: Deferral,
        homing: Homing,
        handle: Callable[[Record, ReadInput], None],
    ) -> None:
        self._state = state
        self._world = state.world
        self._deferral = deferral
        self._homing = homing
        self._handle = handle
        self._is_dropped = False

    def must_wait(self, request: Request) -> bool:
        if is_reference(request.input):
            return self._homing.needs_input(request)
        is_any_ahead = unopened_for(request.capability) in self._state.table.state.tallies
        return is_any_ahead and request.key is None and self._is_keyed(request.capability)

    def keep(
        self, request: Request, record: Record, address: ReplyAddress | None, order: int
    ) -> None:
        row = deferred_row(request, record, address)
        row.unopened = True
        self._deferral.keep(row, order)
        self._go_on_soon(request.capability)

    def resume(self) -> None:
        """Once the history is read."""
        for tally in self._state.table.state.tallies:
            if tally.startswith(prefix := unopened_for("")):
                self._go_on_soon(tally.removeprefix(prefix))

    def drop(self) -> None:
        self._is_dropped = True

    def _is_keyed(self, capability: str) -> bool:
        workflow = self._world.service._newest(capability)
        return workflow is not None and workflow.key is not None

    def _awaits_history(self, capability: str) -> bool:
        """A request taken now would be deferred, and so go behind later ones of its key."""
        return self._state.table.is_reading("history") and self._is_keyed(capability)

    def _go_on_soon(self, capability: str) -> None:
        if not self._is_dropped:
            self._state.set_timer("unopened", capability, AT_ONCE, partial(self._go_on, capability))

    def _go_on(self, capability: str) -> None:
        asker, transfers = (self, capability), self._world.transfers
        first = self._state.table.state.first(unopened_for(capability))
        if first is None or transfers.has(asker) or self._awaits_history(capability):
            return
        request = self._state.read(first.key, DeferredRow).message
        if not (isinstance(request, Request) and is_reference(request.input)):
            self._take(capability, first.key, read_input)
            return
        on_loaded = partial(self._on_loaded, capability, first.key)
        try:
            if not self._world.layout.has_store:
                raise without_store(f"the input of {capability}")
            again = partial(self._go_on_soon, capability)
            transfers.ask(asker, reference_in(request.input), None, on_loaded, again)
        except BlobLost as error:
            on_loaded(error)

    def _on_loaded(self, capability: str, key: str, loaded: Transferred) -> None:
        def read(definition: Definition, _: Request) -> Any:
            if not isinstance(loaded, Big):
                raise BlobLost(str(loaded))
            return read_big(definition.capability._input, loaded, definition.capability._the_input)

        if self._is_dropped:
            return
        row = self._state.get(key, DeferredRow)
        request, take = row and row.message, partial(self._take, capability, key, read)
        if (
            isinstance(loaded, Big)
            and isinstance(request, Request)
            and needs_own_copy(self._world, request)
        ):
            data_key = key_for_copy(self._world, request)
            self._world.transfers.ask((self, capability), loaded, data_key, take, lambda: None)
        else:
            take()

    def _take(
        self, capability: str, key: str, read: ReadInput, copy: Transferred | None = None
    ) -> None:
        if self._is_dropped or self._awaits_history(capability):
            return
        if row := self._state.get(key, DeferredRow):
            self._state.delete(key)
            request = row.message
            if isinstance(copy, BlobRef) and isinstance(request, Request) and not request.erased:
                request.input, request.data_key = copy.as_data(), copy.data_key
            self._handle(record_in(self._world, row), read)
        self._go_on_soon(capability)
