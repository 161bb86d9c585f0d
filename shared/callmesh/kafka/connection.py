"""What a worker sets up before it serves: topics, producers, and its entry in the registry."""

import logging
import time
import uuid
from collections.abc import Iterable, Mapping
from functools import partial

from callmesh.core.node.announce import registrations, rivalries
from callmesh.core.node.pulse import Pulse
from callmesh.core.state.directory import Directory
from callmesh.core.state.world import Layout
from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.kafka import encryption, provision
from callmesh.kafka.acls import Acl, history_needs, own_needs
from callmesh.kafka.clients import Clients
from callmesh.kafka.cluster import Cluster, TopicInfo
from callmesh.kafka.committer import Committer
from callmesh.kafka.destinations import Destinations
from callmesh.kafka.outbox import Outbox
from callmesh.kafka.reader import Reader, from_beginning
from callmesh.kafka.refusals import denied
from callmesh.kafka.schemas.formats import Formats
from callmesh.kafka.sender import Sender, send_once
from callmesh.kafka.topic_ids import TopicIds
from callmesh.protocol.names import LANES, Lane
from callmesh.protocol.records import Record, TopicChanged
from callmesh.protocol.registry import InputOrigin
from callmesh.service import Service
from callmesh.settings import Settings
from callmesh.storage.cipher import LETTER_OVERHEAD_BYTES
from callmesh.storage.storage import Storage

log = logging.getLogger("callmesh.worker")

_REMINDER_SECONDS = 60.0
# Nothing waits on an event, so they are batched on a producer of their own, away from replies.
_EVENT_LINGER_MS = 30


def wait_for_cluster(clients: Clients, seconds: float | None) -> Cluster:
    """Workers start in any order, so by default this waits for as long as it takes."""
    began, said_at = time.monotonic(), None
    while True:
        try:
            return Cluster(clients)
        except BrokerUnreachable as error:
            now = time.monotonic()
            if seconds is not None and now - began >= seconds:
                raise
            if said_at is None or now - said_at > _REMINDER_SECONDS:
                said_at = now
                log.warning("waiting: %s", error)


class Connection:
    """Blocks while it is made."""

    def __init__(
        self, service: Service, settings: Settings, storage: Storage, wait_seconds: float | None
    ) -> None:
        self.service = service
        self.settings = settings
        self.clients = Clients(settings, service.name, storage)
        self.storage = storage
        self.cluster = cluster = wait_for_cluster(self.clients, wait_seconds)
        topics = settings.topics
        shared = topics.registry, topics.events, topics.client_replies, topics.dlq
        plans = provision.plans_of(settings, *shared) + provision.service_plans(
            cluster, service, history=False
        )
        found = provision.ensure(cluster, plans)
        self._check_rights(own_needs(service, settings))
        self.has_history = self._add_history(found)
        self.inputs = provision.input_topics(service, settings)
        self.directory = Directory(service.name)
        self.pulse = Pulse(
            service.name, topics.registry, self.directory, has_history=self.has_history
        )
        self.registry = Reader(cluster, from_beginning(cluster, settings.topics.registry))
        self._read_registry()
        self._agree_on_storage(found[topics.registry])
        agreed = self.directory.encryption
        overhead = LETTER_OVERHEAD_BYTES if agreed else 0
        self.formats = Formats(service, settings, self.directory.registrations.values())
        ours = (e for e in self.directory.registrations.values() if e.service == service.name)
        self.layout = Layout(
            topics=settings.topics,
            partitions=found[self.topic("state")].partitions,
            first_partitions=next(filter(None, (entry.first_partitions for entry in ours)), None),
            event_partitions=found[settings.topics.events].partitions,
            worker_id=uuid.uuid4().hex[:8],
            input_topic_ids={topic: found[topic].id for topic in self.inputs},
            max_letter_bytes=provision.check(cluster, service, found) - overhead,
            duplicate_window=settings.duplicate_window,
            outside_reply_topics=settings.reply_topics,
            secrets=settings.secrets(),
            salt=uuid.uuid4().hex,
            has_store=storage.blobs is not None,
            ring_digest=storage.ring.digest if storage.ring else None,
            has_plain_ids=agreed is None or agreed.has_plain_ids,
        )
        read = [*map(self.topic, LANES), topics.registry, *self.inputs]
        read += [self.topic("history")] if self.has_history else []
        state = found[self.topic("state")]
        self.topic_ids = TopicIds(cluster, {t: found[t] for t in read}, self.inputs, state.name)
        self.origins = self._origins(found)
        if any(cluster.ends(state.places).values()):
            self._check_not_grown()
        self.sender = Sender(self.clients, linger_ms=0, prompt=False)
        self.event_sender = Sender(self.clients, _EVENT_LINGER_MS, prompt=False)
        # Someone may be reading along, and the last words should come before the call's end.
        self.stream_sender = Sender(self.clients, prompt=False)
        self.destinations = Destinations(cluster, found, self.inputs)
        self.outbox = Outbox(
            service.name,
            self.layout,
            self.destinations,
            self.sender,
            partial(Sender, self.clients),
            self.formats.encoders,
        )
        self.first_committer = self.new_committer(self.clients.new_transactional_id())

    def new_committer(self, transactional_id: str) -> Committer:
        parts = self.topic_ids, self.destinations, self.outbox
        return Committer(self.clients, self.service.name, *parts, transactional_id)

    def topic(self, lane: Lane) -> str:
        return self.settings.topics.of(self.service.name, lane)

    def register(self) -> None:
        """Offers the service's capabilities, and withdraws those that it no longer has."""
        name, registry = self.service.name, self.settings.topics.registry
        ours = registrations(
            self.service,
            self.settings.namespace,
            self.layout.partitions,
            time.time(),
            self.layout.first_partitions,
            has_history=self.has_history,
        )
        for entry in ours:
            entry.input_origin = self.origins.get(entry.input_topic or "")
            self.formats.describe(entry)
        self._read_registry()  # a lifespan can take long
        for text in rivalries(ours, self.directory.registrations.values(), self.directory.silent):
            log.warning("%s", text)
        values: dict[str, bytes | None] = {
            key: None
            for key, entry in self.directory.registrations.items()
            if entry.service == name and entry.remote is None
        }
        values |= {entry.key: entry.encode() for entry in ours}
        records = [Record(registry, 0, key.encode(), value) for key, value in values.items()]
        self.sender.send_and_wait(records)
        # From their first step, our runs must find our own agents, and all that came before them.
        self._read_registry()

    def send_heartbeat(
        self, open_breakers: list[str], overflowing: list[str], owns: list[int]
    ) -> None:
        self.sender.send_and_forget(
            [self.pulse.beat(time.time(), open_breakers, overflowing, owns)]
        )

    def flush(self) -> None:
        self.outbox.close()
        self.sender.close()
        self.event_sender.close()
        self.stream_sender.close()

    def _read_registry(self) -> None:
        for record in self.registry.catch_up():
            self.directory.apply(record)
        self.directory.notice_silence()

    def _agree_on_storage(self, registry: TopicInfo) -> None:
        directory, storage = self.directory, self.storage
        encryption.check_ring(directory, storage)
        has_subjects = any(workflow.subject for workflow in self.service._newest_workflows())
        topics = [self.topic("state"), *provision.output_topics(self.service, self.settings)]
        needs_keys = has_subjects and storage.data_keys is not None
        mesh = encryption.mesh_id(registry.id)
        encryption.join_store(directory, storage, mesh, topics, needs_keys=needs_keys)
        # Again, as another worker's may have come after ours, with another ring or less in it.
        while entry := encryption.announcement(directory, storage, has_subjects=has_subjects):
            send_once(self.clients, [Record(registry.name, 0, entry.key.encode(), entry.encode())])
            self._read_registry()
            encryption.check_ring(directory, storage)
        if has_subjects and storage.ring and not needs_keys:
            log.warning(
                "without CALLMESH_BLOBS, `callmesh erase` will not reach this service's runs"
            )

    def _origins(self, found: Mapping[str, TopicInfo]) -> dict[str, InputOrigin]:
        """Kept in the registry, because Kafka deletes a topic's offsets with the topic."""
        inputs = (workflow.input for workflow in self.service._newest_workflows())
        latest = {t._resolve(self.settings.namespace) for t in inputs if t and t.start == "latest"}
        first_seen = {
            entry.input_topic: entry.input_origin
            for entry in self.directory.registrations.values()
            if entry.service == self.service.name and entry.input_origin
        }
        return {
            topic: first_seen.get(topic)
            or InputOrigin(topic_id=found[topic].id, partitions=found[topic].partitions)
            for topic in latest
        }

    def explain_missing_history(self) -> Exception:
        """For a worker in format 1 that has met a partition in format 2."""
        try:
            self._find_history()
            self._check_rights(history_needs(self.service, self.settings))
        except SetupError as error:
            return SetupError(f"service {self.service.name} is in format 2, and {error}")
        return TopicChanged(f"service {self.service.name} has been upgraded to format 2")

    def _add_history(self, found: dict[str, TopicInfo]) -> bool:
        state, name = found[self.topic("state")], self.service.name
        try:
            if self.settings.create_topics and not provision.is_in_format_1(self.cluster, name):
                plan = provision.history_plan(self.settings, name, state.partitions)
                # Not looked up again, as the next broker to be asked may not have heard of it.
                history = provision.ensure(self.cluster, [plan])[plan.name]
            else:
                history = self._find_history()
            self._check_rights(history_needs(self.service, self.settings))
            found[history.name] = history
        except SetupError as error:
            log.warning("staying in format 1, where takeovers read all ended work, as %s", error)
            return False
        return True

    def _find_history(self) -> TopicInfo:
        name, flags = self.topic("history"), self.settings.as_flags()
        if (info := self.cluster.describe([name]).get(name)) is None:
            raise SetupError(
                f"{name} does not exist: once every worker runs this version, run "
                f"`callmesh topics provision --upgrade MODULE:SERVICE{flags}`, and restart them"
            )
        return info

    def _check_rights(self, acls: Iterable[Acl]) -> None:
        """Now, and not at the first dead letter, or never: nobody hears of a refused event."""
        needs = [acl for acl in acls if acl.resource == "topic"]
        rights = self.cluster.rights({acl.name for acl in needs})
        for acl in needs:
            may = {right.replace("_", "") for right in rights[acl.name]}
            if may and acl.operation.upper() not in may:
                raise denied(f"{acl.operation} topic {acl.name}")

    def _check_not_grown(self) -> None:
        for entry in self.directory.registrations.values():
            if entry.service == self.service.name and entry.partitions != self.layout.partitions:
                raise SetupError(
                    f"the topics of {entry.service} have {self.layout.partitions} partitions, and "
                    f"its state was written for {entry.partitions}: run "
                    f"`callmesh topics resize {entry.service} {self.layout.partitions}`"
                )
