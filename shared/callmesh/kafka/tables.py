"""Faust's table manager, as a takeover needs it. The table itself is the core's."""

import asyncio
import logging
import time
from typing import Any

from faust.tables import TableManager
from faust.types import TP

from callmesh.kafka.membership import Assignment
from callmesh.kafka.restore import survey
from callmesh.kafka.transport import HostedApp
from callmesh.protocol.records import TopicChanged

log = logging.getLogger("callmesh.worker")


class Tables(TableManager):
    """Restores the table before any record flows. Faust's own recovery can drop records."""

    app: HostedApp

    async def on_start(self) -> None:
        self._tables_finalized.set()
        self._tables_registered.set()

    async def on_stop(self) -> None:
        pass

    def on_partitions_revoked(self, revoked: set[TP]) -> None:
        pass

    async def wait_until_recovery_completed(self) -> bool:
        return False

    async def on_rebalance(self, *_: Any, **__: Any) -> None:
        assignment = self.app.group.current
        if assignment is None:
            return
        try:
            await self._take_over(assignment)
        except Exception as error:
            self.app.host.recover(error)
        else:
            self.app.on_rebalance_end()

    async def _take_over(self, assignment: Assignment) -> None:
        app, host, began = self.app, self.app.host, time.monotonic()
        connection, partitions = host.connection, self._owned_partitions(assignment)
        await host.until_writable()
        found = await asyncio.to_thread(survey, connection, assignment.places, partitions)
        rows = await host.take_over(assignment, found)
        app.flow_control.resume()
        app.group.resume_flow()
        app.group.fetch_from(assignment, found.offsets)
        host.beat()
        took = time.monotonic() - began
        host.monitor.metrics.note_restore(took, rows)
        log.info(
            "serving partitions %s (%d records read in %.2f s)", sorted(partitions), rows, took
        )

    def _owned_partitions(self, assignment: Assignment) -> set[int]:
        connection = self.app.host.connection
        topics = [connection.topic(lane) for lane in ("requests", "replies", "control")]
        owned = [{p.partition for p in assignment.places if p.topic == t} for t in topics]
        if (
            owned.count(owned[0]) != len(owned)
            or max(owned[0], default=0) >= connection.layout.partitions
        ):
            # Starting afresh checks the topics again, and names the counts if one was grown.
            raise TopicChanged(f"the service's topics were assigned unevenly: {owned}")
        return owned[0]
