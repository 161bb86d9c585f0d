"""The Faust app of one worker: an agent for its inputs, and timers for deadlines and heartbeats."""

from typing import Any, cast

import faust
from faust.app.base import BootStrategy

from callmesh.core.state.directory import HEARTBEAT_SECONDS
from callmesh.disk.rocks import RocksStore
from callmesh.kafka.connection import Connection
from callmesh.kafka.host import TICK_SECONDS, Fail, Host
from callmesh.kafka.tables import Tables
from callmesh.kafka.transport import HostedApp, Poll
from callmesh.monitoring.monitor import Monitor
from callmesh.runtime.resources import Resources


class _Boot(BootStrategy):
    enable_web = False  # it would show the table to the network
    enable_sensors = False


class WorkerApp(HostedApp):
    BootStrategy = _Boot

    def __init__(
        self,
        connection: Connection,
        store: RocksStore,
        resources: Resources,
        monitor: Monitor,
        fail: Fail,
    ) -> None:
        super().__init__(
            connection.clients.prefix,
            broker="callmesh://",
            TableManager=Tables,
            web_enabled=False,
            topic_disable_leader=True,
            topic_allow_declare=False,
            key_serializer="raw",
            value_serializer="raw",
        )
        self.host = Host(connection, store, resources, monitor, fail)
        lanes = [connection.topic(lane) for lane in ("requests", "replies", "control")]
        # The lanes are here only to be subscribed to: the transport gives them to the host.
        topics = self.topic(
            *dict.fromkeys(lanes + connection.inputs),
            key_type=bytes,
            value_type=bytes,
            acks=False,
        )
        self.agent(topics, name="inbox")(self._take_records)
        self.timer(TICK_SECONDS, traced=False, name="tick")(self._tick)
        self.timer(HEARTBEAT_SECONDS, traced=False, name="heartbeat")(self._beat)

    async def _take_records(self, stream: faust.StreamT[Any]) -> None:
        async for event in stream.events():
            poll = cast(Poll, event.message)
            for record in poll.records:
                self.host.on_input(record)
            poll.records.clear()  # or an idle stream would keep them
            poll.taken.set()

    async def _tick(self, *_: Any) -> None:
        self.host.on_tick()

    async def _beat(self, *_: Any) -> None:
        if self.host.node.serving:
            self.host.beat()

    async def crash(self, reason: BaseException) -> None:
        self.host.fail(reason)

    def _create_directories(self) -> None:
        """Faust keeps nothing on disk."""
