"""Sees that each of a batch's records is delivered, or has a substitute that is."""

import itertools
import logging
import time
from collections.abc import Callable, Mapping
from functools import partial

from callmesh.core.node.undelivered import Substitute, substitute_for
from callmesh.core.state.world import Layout
from callmesh.kafka.destinations import Destinations
from callmesh.kafka.sender import Sender
from callmesh.protocol.letters import DeadLetter
from callmesh.protocol.records import Record
from callmesh.protocol.values import BadValue

log = logging.getLogger("callmesh.worker")


class Outbox:
    """`on_letter` hears of each dead letter once it is written, on any thread.

    `encoders` are for the topics that are not plain JSON. They do no I/O.
    """

    def __init__(
        self,
        service: str,
        layout: Layout,
        destinations: Destinations,
        sender: Sender,
        new_sender: Callable[[], Sender],
        encoders: Mapping[str, Callable[[Record], Record]],
    ) -> None:
        self.on_letter: Callable[[DeadLetter], object] = lambda _: None
        self._service = service
        self._layout = layout
        self._destinations = destinations
        self._sender = sender
        self._new_sender = new_sender
        self._encoders = encoders
        self._numbers = itertools.count()
        # Of its own, so that replies stuck on someone else's topic leave room for their letters.
        self._outside_sender: Sender | None = None

    def sort(self, records: list[Record]) -> tuple[list[Record], list[Substitute]]:
        """The records that have somewhere to go, and substitutes for the rest. Blocks."""
        deliverable, substitutes = [], []
        for record, why in zip(records, self._destinations.obstacles(records), strict=True):
            if why is not None:
                substitutes.append(self._substitute(record, why))
            elif encode := self._encoders.get(record.topic):
                try:
                    deliverable.append(encode(record))
                except BadValue as misfit:
                    substitutes.append(self._substitute(record, str(misfit)))
            else:
                deliverable.append(record)
        return deliverable, substitutes

    def send_outside(self, reply: Record) -> None:
        if self._outside_sender is None:
            self._outside_sender = self._new_sender()
        if not self._outside_sender.send(reply, partial(self._on_outside_report, reply)):
            self._write_letter(reply, "the queue of replies to outside topics is full")

    def close(self) -> None:
        """Call before closing `sender`, which takes the letters of replies that are still stuck."""
        if self._outside_sender is not None:
            self._outside_sender.close()

    def _substitute(self, record: Record, why: str) -> Substitute:
        return substitute_for(
            record, why, self._service, self._layout, time.time(), next(self._numbers)
        )

    def _on_outside_report(self, reply: Record, error: Exception | None) -> None:
        if error is not None:
            self._write_letter(reply, str(error))

    def _write_letter(self, reply: Record, why: str) -> None:
        """Outside any transaction: the reply's own has committed, and there may be no other."""
        record, letter, _ = self._substitute(reply, why)

        def on_report(error: object) -> None:
            if error is not None:
                call_id = (reply.key or b"").decode(errors="replace")
                log.error("lost the reply to %s (%s), and its dead letter: %s", call_id, why, error)
            elif letter is not None:
                self.on_letter(letter)

        if not self._sender.send(record, on_report):
            on_report("the producer's queue is full")
