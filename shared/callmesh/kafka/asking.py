"""Puts queries to the owners of a namespace's partitions. Every call blocks.

A service whose workers are down, or silent for too long, is read from its topics instead. The same
code answers either way.
"""

import random
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from callmesh.core.node.queries import reports_for
from callmesh.errors import SetupError
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.reader import Reader
from callmesh.kafka.replica import Replica
from callmesh.kafka.sender import Sender
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import Query
from callmesh.protocol.records import Place, Record
from callmesh.protocol.reports import Report

_PATIENCE_SECONDS = 30.0  # longer than a takeover
_LOOK_SECONDS = 1.0


class Home(NamedTuple):
    service: str
    partition: int


class Asking:
    """`up` are the services to ask, and `are_down` says which of some have lost their workers."""

    def __init__(
        self,
        cluster: Cluster,
        services: Collection[str],
        up: Collection[str],
        are_down: Callable[[Collection[str]], set[str]],
    ) -> None:
        self._cluster, self._topics = cluster, cluster.settings.topics
        self._are_down = are_down
        self._replicas: dict[str, Replica] = {}
        self._stack = ExitStack()
        names = {self._topics.of(s, "control" if s in up else "state"): s for s in {*services, *up}}
        found = cluster.describe(sorted(names)).values()
        self.homes = [Home(names[info.name], n) for info in found for n in range(info.partitions)]
        self.up = set(up)
        self.waited_for: set[str] = set()  # the services that the user was told are slow

    def close(self) -> None:
        self._stack.close()

    def ask(self, query: Query, homes: Iterable[Home]) -> dict[Home, Report]:
        homes = list(homes)
        reports = self.ask_workers(query, homes)
        for home in homes:
            if home not in reports:
                reports[home] = self._read(query, home)
        return reports

    def ask_workers(self, query: Query, homes: Iterable[Home]) -> dict[Home, Report]:
        """Leaves out the partitions that have no owner to answer."""
        if not (waiting := {home for home in homes if home.service in self.up}):
            return {}
        query = replace(query, call_id=uuid.uuid4().hex[:24])
        try:
            reader, place = self._listening
            self._send(query, waiting, place)
        except SetupError:  # a login that may only read
            self.up.clear()
            return {}
        key, reports, heard_at = query.call_id.encode(), {}, time.monotonic()
        reader.wanted = lambda record: record.key == key
        pieces: dict[Home, list[Report]] = {}
        look_at = heard_at + _LOOK_SECONDS
        while waiting:
            for report in _reports_in(reader.poll()):
                home, heard_at = Home(report.service, report.partition), time.monotonic()
                if home not in waiting:  # the query was sent twice
                    continue
                pieces.setdefault(home, []).append(report)
                if not report.continued:
                    reports[home] = _joined(pieces.pop(home))
                    waiting.discard(home)
            if waiting and time.monotonic() > look_at:
                silent = {home.service for home in waiting}
                has_waited = time.monotonic() - heard_at > _PATIENCE_SECONDS
                self.up -= silent if has_waited else self._are_down(silent)
                waiting = {home for home in waiting if home.service in self.up}
                look_at = time.monotonic() + _LOOK_SECONDS
        return reports

    @cached_property
    def _listening(self) -> tuple[Reader, Place]:
        topic = self._topics.client_replies
        place = random.choice(self._cluster.describe([topic])[topic].places)
        reader = Reader(self._cluster, self._cluster.ends([place]), lasting=False)
        return self._stack.enter_context(closing(reader)), place

    @cached_property
    def _sender(self) -> Sender:
        return self._stack.enter_context(closing(Sender(self._cluster.clients, idempotent=False)))

    def _send(self, query: Query, homes: Iterable[Home], reply_to: Place) -> None:
        headers = ReplyAddress(topic=reply_to.topic, partition=reply_to.partition).request_headers()
        key, value = query.call_id.encode(), query.encode()
        self._sender.send_and_wait(
            Record(self._topics.of(service, "control"), partition, key, value, headers)
            for service, partition in homes
        )

    def _read(self, query: Query, home: Home) -> Report:
        if home.service not in self._replicas:
            replica = Replica(self._cluster, home.service)
            self._replicas[home.service] = self._stack.enter_context(closing(replica))
        replica = self._replicas[home.service]
        if query.needs_history:
            replica.read_history()
        table = replica.table.open(home.partition)
        return _joined(reports_for(query, home.service, table, with_secrets=True))


def _reports_in(records: list[Record]) -> Iterable[Report]:
    for record in records:
        with suppress(ValueError):
            yield Report.model_validate_json(record.value or b"")


def _joined(pieces: list[Report]) -> Report:
    return pieces[-1].model_copy(update={"found": [each for p in pieces for each in p.found]})
