"""Faust's table, its store and its manager, as the host needs them."""

import asyncio
import logging
import threading
import time
from typing import Any, NoReturn

import faust
from faust.stores import base
from faust.tables import TableManager
from faust.types import TP

from callmesh.core.state.table import PartitionedRows
from callmesh.kafka.membership import Assignment
from callmesh.kafka.restore import restore
from callmesh.kafka.transport import HostedApp
from callmesh.protocol.records import TopicChanged

log = logging.getLogger("callmesh.worker")


def _unused(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("callmesh restores its table itself")


class Store(PartitionedRows, base.Store[Any, Any]):
    """Faust's own store in memory keeps the keys of a partition that it has lost."""

    apply_changelog_batch = backup_partition = reset_state = restore_backup = _unused

    def __init__(self, table: faust.Table[Any, Any]) -> None:
        PartitionedRows.__init__(self)
        base.Store.__init__(self, "memory://", table.app, table)


class StateTable(faust.Table[Any, Any]):
    """Keyed by partition and row key. Its writes join the host's batch, by way of its store."""

    def _new_store(self) -> Store:
        return Store(self)

    def _changelog_topic_name(self) -> str:
        return f"{self.app.conf.id}.{self.name}"

    def on_key_get(self, key: Any) -> None:
        pass

    def on_key_set(self, key: Any, value: Any) -> None:
        pass

    def on_key_del(self, key: Any) -> None:
        pass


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
        if assignment is not None:
            await self._take_over(assignment)
            self.app.on_rebalance_end()

    async def _take_over(self, assignment: Assignment) -> None:
        app, host, began = self.app, self.app.host, time.monotonic()
        connection, abandoned = host.connection, threading.Event()
        partitions = self._owned_partitions(assignment)
        try:
            restored = await asyncio.to_thread(
                restore,
                connection,
                assignment.places,
                partitions,
                host.forget_all_but(partitions),
                abandoned,
            )
        finally:
            abandoned.set()
        rows = sum(map(len, restored.rows.values()))
        await host.take_over(assignment, restored)
        app.flow_control.resume()
        app.group.resume_flow()
        app.group.fetch_from(assignment, restored.offsets)
        connection.send_heartbeat([])
        took = time.monotonic() - began
        host.monitor.metrics.note_restore(took, rows)
        log.info("serving partitions %s (%d rows read in %.2f s)", sorted(partitions), rows, took)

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
