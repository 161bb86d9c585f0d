"""Questions to the cluster, and the creation of topics. Every call blocks, for a bounded time."""

import logging
import re
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import tenacity
from confluent_kafka import (
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import ConfigResource, NewPartitions, NewTopic, OffsetSpec, ResourceType

from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.kafka.clients import Clients
from callmesh.kafka.negotiation import TopicPlan, negotiate, plain_plans, replica_count
from callmesh.kafka.refusals import handshake_refusal, is_invalid, refusal_of
from callmesh.protocol.records import Place

T = TypeVar("T")
log = logging.getLogger("callmesh.topics")

_REQUEST_SECONDS = 10.0
_GLANCE_SECONDS = 0.25
_ERRORS_KEPT = 4
_MADE_WITH_LESS = "made %s without our %s, which Kafka refused: `callmesh doctor` gives the cost"
# Longer than a leader's election, or a dead worker's open transaction.
_PATIENCE_SECONDS = 45.0
_UNKNOWN = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC)
# How services that keep their settings to themselves answer DescribeConfigs.
_NOT_TOLD = (
    KafkaError.INVALID_REQUEST,
    KafkaError.POLICY_VIOLATION,
    KafkaError.UNSUPPORTED_VERSION,
    KafkaError._UNSUPPORTED_FEATURE,
)
_LOOK_SECONDS = 1.0, 5.0  # for a first answer; a refused login is told after each
_LOOK_SECONDS_IN_SILENCE = (4.0,) * 6  # a busy broker is slow to shake hands and to log us in


@dataclass(frozen=True, slots=True)
class TopicInfo:
    name: str
    id: str
    partitions: int
    replicas: int
    in_sync: int = field(default=1, compare=False)  # in its worst partition

    @property
    def places(self) -> list[Place]:
        return [Place(self.name, number) for number in range(self.partitions)]


@dataclass(slots=True)
class _Reports:
    """What librdkafka has said of its connections."""

    errors: list[KafkaError] = field(default_factory=list)
    all_down: bool = False

    def note(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self.all_down = True
        else:
            self.errors = [*self.errors, error][-_ERRORS_KEPT:]


class Cluster:
    """Raises `BrokerUnreachable` when there is no answer, and `SetupError` for a refusal.

    Setting `abandoned` cuts short the wait for a first answer.
    """

    def __init__(self, clients: Clients, abandoned: threading.Event | None = None) -> None:
        self.clients = clients
        self.settings = clients.settings
        self._abandoned = abandoned or threading.Event()
        self._reports = _Reports()
        self._admin = clients.admin(self._reports.note)
        self.addresses = self._connect()

    def _connect(self) -> list[tuple[str, int]]:
        """Gives up early only if every address has turned us away. Silence may be slowness."""
        self._reports.all_down = False
        try:
            return self._look(_LOOK_SECONDS, "Disconnected")  # librdkafka reports no hang-up
        except BrokerUnreachable:
            if self._reports.all_down or self._abandoned.is_set():
                raise
        return self._look(_LOOK_SECONDS_IN_SILENCE, "no answer")

    def _look(self, waits: Sequence[float], unreported_cause: str) -> list[tuple[str, int]]:
        for seconds in waits:
            try:
                brokers = self._admin.list_topics(timeout=seconds).brokers.values()
                return [(broker.host or "", broker.port) for broker in brokers]
            except KafkaException as error:
                failure = self._explain(error, unreported_cause)
            if isinstance(failure, SetupError) or self._abandoned.is_set():
                break
        raise failure

    def topic_names(self) -> list[str]:
        listing = self._ask(lambda: self._admin.list_topics(timeout=_REQUEST_SECONDS))
        return sorted(listing.topics)

    def brokers_known(self) -> int:
        """Those that are up, and those that hold a replica of a topic that this login can see."""
        listing = self._ask(lambda: self._admin.list_topics(timeout=_REQUEST_SECONDS))
        partitions = (p for topic in listing.topics.values() for p in topic.partitions.values())
        return len({*listing.brokers, *(broker for p in partitions for broker in p.replicas)})

    def describe(self, names: Iterable[str]) -> dict[str, TopicInfo]:
        """Those of the topics that exist."""
        wanted = list(dict.fromkeys(names))
        return self._ask(lambda: self._describe(wanted)) if wanted else {}

    def seems_to_lack(self, names: Collection[str]) -> bool:
        """Whether a broker says at once that one of the topics is missing. No answer is False."""
        if not names:
            return False
        answers = self._admin.describe_topics(
            TopicCollection(list(names)), request_timeout=_GLANCE_SECONDS
        )
        errors = (answer.exception() for answer in wait(answers.values(), _GLANCE_SECONDS).done)
        return any(isinstance(e, KafkaException) and e.args[0].code() in _UNKNOWN for e in errors)

    def rights(self, names: Iterable[str]) -> dict[str, set[str]]:
        """What this login may do with each topic, such as READ. Empty if the broker won't say."""

        def ask() -> dict[str, set[str]]:
            answers = self._admin.describe_topics(
                TopicCollection(list(names)),
                request_timeout=_REQUEST_SECONDS,
                include_authorized_operations=True,
            )
            found = (_result(each, f"use topic {name}") for name, each in answers.items())
            return {t.name: {right.name for right in t.authorized_operations or ()} for t in found}

        return self._ask(ask)

    def configs(self, names: Sequence[str]) -> dict[str, dict[str, str]]:
        """Each topic's settings. A service may leave out any of them."""
        return self._configs(ResourceType.TOPIC, names) if names else {}

    def broker_config(self) -> dict[str, str]:
        """One broker's settings. Empty if this login may not read them, as ours need not."""
        listing = self._ask(lambda: self._admin.list_topics(timeout=_REQUEST_SECONDS))
        broker = str(min(listing.brokers))
        denied = KafkaError.CLUSTER_AUTHORIZATION_FAILED
        return self._configs(ResourceType.BROKER, [broker], denied)[broker]

    def preview(self, plans: Sequence[TopicPlan]) -> list[TopicPlan]:
        """The topics as `create` would make them. It changes nothing, but needs the right to."""
        return [self._negotiate(plan) for plan in self._with_replicas(plans)]

    def create(self, plans: Sequence[TopicPlan]) -> dict[str, TopicInfo]:
        """Creates the topics, unless someone else does first, and waits until they are known.

        Each gets as much of its plan as the cluster accepts.
        """
        if not plans:
            return {}
        plans = self._with_replicas(plans)
        refused = self._refusals(plans, validate_only=False)
        for plan in plans:
            if plan.name in refused:
                self._create_with_less(plan)

        def find() -> dict[str, TopicInfo]:
            found = self._describe([plan.name for plan in plans])
            if len(found) < len(plans):
                raise KafkaException(KafkaError(KafkaError.LEADER_NOT_AVAILABLE))
            return found

        return self._ask(find)

    def grow(self, names: Sequence[str], partitions: int) -> None:
        """Gives each of the topics that many partitions, and waits until they have leaders."""

        def ask() -> None:
            found = self._describe(list(names)).values()
            if small := [
                NewPartitions(t.name, partitions) for t in found if t.partitions < partitions
            ]:
                for name, answer in self._admin.create_partitions(
                    small, request_timeout=30
                ).items():
                    # An earlier try may have done it, and our broker not have heard yet.
                    _result(answer, f"Alter topic {name}", KafkaError.INVALID_PARTITIONS)
                raise KafkaException(KafkaError(KafkaError.LEADER_NOT_AVAILABLE))

        self._ask(ask)
        self.ends(Place(name, number) for name in names for number in range(partitions))

    def ends(self, places: Iterable[Place]) -> dict[Place, int]:
        """High watermarks. The last stable offset would stop short of committed records, for as
        long as a stalled worker holds an earlier transaction open."""
        return self._offsets(places, OffsetSpec.latest())

    def beginnings(self, places: Iterable[Place]) -> dict[Place, int]:
        return self._offsets(places, OffsetSpec.earliest())

    def offsets_since(self, places: Sequence[Place], seconds: float) -> dict[Place, int]:
        ends = self.ends(places)
        found = self._offsets(places, OffsetSpec.for_timestamp(max(int(seconds * 1000), 1)))
        return {place: offset if offset >= 0 else ends[place] for place, offset in found.items()}

    def committed(self, group: str, places: Sequence[Place]) -> dict[Place, int]:
        return {place: offset for place, (offset, _) in self.commits(group, places).items()}

    def commits(self, group: str, places: Sequence[Place]) -> dict[Place, tuple[int, str]]:
        """The offsets that exist, and their metadata, once no open transaction can change them."""
        try:
            return self._ask(partial(self._commits, group, places, stable=True)) if places else {}
        except BrokerUnreachable:
            self._connect()  # which raises, if that is the cause
            raise BrokerUnreachable(
                f"Kafka answers, but the offsets of group {group} do not settle: if this lasts, "
                "run `callmesh doctor`, and look for a hanging transaction with "
                "`kafka-transactions.sh find-hanging`"
            ) from None

    def last_commits(self, group: str, places: Sequence[Place]) -> dict[Place, tuple[int, str]]:
        """As `commits`, but it does not wait for open transactions, and asks only once."""
        try:
            return self._commits(group, places, stable=False)
        except KafkaException as error:
            raise self._explain(error) from None

    def _commits(
        self, group: str, places: Sequence[Place], *, stable: bool
    ) -> dict[Place, tuple[int, str]]:
        # Not through the admin client: when the group's coordinator is away, librdkafka's
        # list_consumer_group_offsets frees memory twice, and takes the process with it.
        with closing(self.clients.onlooker(group, stable=stable)) as consumer:
            wanted = [TopicPartition(*place) for place in places]
            partitions = consumer.committed(wanted, _REQUEST_SECONDS)
        for partition in partitions:
            if partition.error:  # not "no offset", which would mean starting over
                raise KafkaException(partition.error)
        known = (p for p in partitions if p.offset >= 0)
        return {Place(p.topic, p.partition): (p.offset, p.metadata or "") for p in known}

    def members(self, groups: Sequence[str]) -> dict[str, int]:
        def ask() -> dict[str, int]:
            answers = self._admin.describe_consumer_groups(
                list(groups), request_timeout=_REQUEST_SECONDS
            )
            found = {
                group: _result(answer, f"Describe group {group}", KafkaError.GROUP_ID_NOT_FOUND)
                for group, answer in answers.items()
            }
            return {group: len(about.members) if about else 0 for group, about in found.items()}

        return self._ask(ask) if groups else {}

    def _configs(
        self, kind: ResourceType, names: Sequence[str], *harmless: int
    ) -> dict[str, dict[str, str]]:
        def ask() -> dict[str, dict[str, str]]:
            resources = [ConfigResource(kind, name) for name in names]
            answers = self._admin.describe_configs(resources, request_timeout=_REQUEST_SECONDS)
            configs = {}
            for resource, answer in answers.items():
                action = f"DescribeConfigs {kind.name.lower()} {resource.name}"
                entries = _result(answer, action, *_NOT_TOLD, *harmless) or {}
                configs[resource.name] = {name: e.value for name, e in entries.items() if e.value}
            return configs

        return self._ask(ask)

    def _with_replicas(self, plans: Sequence[TopicPlan]) -> list[TopicPlan]:
        def is_too_many(count: int) -> bool:
            # About them all, since one that another worker has just made is not refused.
            bare = [replace(plan, replicas=count, config={}) for plan in plans]
            codes = {error.code() for error in self._refusals(bare, validate_only=True).values()}
            return KafkaError.INVALID_REPLICATION_FACTOR in codes

        if not plans:
            return []
        count = replica_count(is_too_many, len(self.addresses), self.brokers_known)
        return [plan.with_replicas(count) for plan in plans]

    def _negotiate(self, plan: TopicPlan) -> TopicPlan:
        reasons: list[KafkaError] = []

        def accepts(offer: TopicPlan) -> bool:
            refused = self._refusals([offer], validate_only=True)
            if offer.replicas == plan.replicas:
                reasons.extend(refused.values())
            return not refused

        if agreed := negotiate(plan, accepts):
            return agreed
        raise _not_created(plan, reasons[-1])  # the last is about what we cannot go without

    def _create_with_less(self, plan: TopicPlan) -> None:
        # The plain plans are for a service that validates less than it refuses.
        for offer in self._negotiate(plan), *plain_plans(plan):
            if not (refused := self._refusals([offer], validate_only=False)):
                lost = [name for name, v in plan.config.items() if offer.config.get(name) != v]
                lost += [] if offer.replicas == plan.replicas else [f"{plan.replicas} replicas"]
                if lost:  # nothing is, if another worker made it meanwhile
                    log.info(_MADE_WITH_LESS, plan.name, ", ".join(lost))
                return
        raise _not_created(plan, refused[plan.name])

    def _refusals(
        self, plans: Sequence[TopicPlan], *, validate_only: bool
    ) -> dict[str, KafkaError]:
        """Asks for the topics, and returns why each was refused that other settings might mend."""
        new = [NewTopic(p.name, p.partitions, p.replicas, config=dict(p.config)) for p in plans]

        def ask() -> dict[str, KafkaError]:
            refused = {}
            answers = self._admin.create_topics(
                new, request_timeout=30, validate_only=validate_only
            )
            for name, answer in answers.items():
                error = answer.exception()
                if isinstance(error, KafkaException) and is_invalid(error.args[0]):
                    refused[name] = error.args[0]
                else:
                    _result(answer, f"Create topic {name}", KafkaError.TOPIC_ALREADY_EXISTS)
            return refused

        return self._ask(ask)

    def _describe(self, names: list[str]) -> dict[str, TopicInfo]:
        answers = self._admin.describe_topics(
            TopicCollection(names), request_timeout=_REQUEST_SECONDS
        )
        found = (_result(each, f"use topic {name}", *_UNKNOWN) for name, each in answers.items())
        return {
            topic.name: TopicInfo(
                topic.name,
                str(topic.topic_id),
                len(topic.partitions),
                len(topic.partitions[0].replicas),
                min(len(partition.isr) for partition in topic.partitions),
            )
            for topic in found
            if topic and topic.partitions
        }

    def _offsets(self, places: Iterable[Place], spec: Any) -> dict[Place, int]:
        wanted = {TopicPartition(*place): spec for place in places}

        def ask() -> dict[Place, int]:
            answers = self._admin.list_offsets(
                wanted,
                isolation_level=IsolationLevel.READ_UNCOMMITTED,
                request_timeout=_REQUEST_SECONDS,
            )
            return {Place(p.topic, p.partition): a.result().offset for p, a in answers.items()}

        return self._ask(ask) if wanted else {}

    def _ask(self, question: Callable[[], T]) -> T:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=tenacity.wait_exponential(0.05, max=0.25),
            stop=tenacity.stop_after_delay(_PATIENCE_SECONDS),
            before_sleep=lambda _: self._renew_metadata(),
            reraise=True,
        )
        try:
            return retrying(question)
        except KafkaException as error:
            raise self._explain(error) from None
        finally:
            self._admin.poll(0)  # or its error reports would pile up

    def _renew_metadata(self) -> None:
        """Or librdkafka would keep asking the leader or controller it remembers, for 15 minutes."""
        with suppress(KafkaException):  # the next try reports it
            self._admin.list_topics(timeout=_REQUEST_SECONDS)

    def _explain(
        self, error: KafkaException, unreported_cause: str | None = None
    ) -> SetupError | BrokerUnreachable:
        self._admin.poll(0)
        brokers, reported = self.settings.brokers, self._reports.errors
        handshakes = (handshake_refusal(seen, self.settings) for seen in reported)
        if refusal := refusal_of(error.args[0]) or next(filter(None, handshakes), None):
            return refusal
        if (answer := error.args[0]).code() >= KafkaError.UNKNOWN:  # lower ones are the client's
            return BrokerUnreachable(
                f"Kafka at {brokers} keeps answering {answer.name()} ({answer.str()}): "
                "look in the brokers' logs"
            )
        cause = _cause(reported[-1]) if reported else unreported_cause or _cause(error.args[0])
        if re.search(r"Disconnected|SSL|SASL|Invalid response size", cause):
            advice = "check that security.protocol fits that port"
        else:
            advice = "check CALLMESH_BROKERS, or start one with `callmesh broker`"
        return BrokerUnreachable(f"cannot reach Kafka at {brokers} ({cause}): {advice}")


def _not_created(plan: TopicPlan, reason: KafkaError) -> SetupError:
    return SetupError(
        f"Kafka refused to create topic {plan.name}, even without tuning ({reason.name()}, "
        f"{reason.str()}): change what it names, or have the topic made for you"
    )


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, KafkaException) and refusal_of(error.args[0]) is None


def _cause(error: KafkaError) -> str:
    """librdkafka writes "broker: what happened (after 0ms in state CONNECT)"."""
    return error.str().partition(": ")[2].partition(" (after ")[0] or error.str()


def _result(answer: Future[Any], action: str, *harmless: int) -> Any:
    """None after a harmless error. `action` names what a denial was about."""
    try:
        return answer.result()
    except KafkaException as error:
        if error.args[0].code() in harmless:
            return None
        raise refusal_of(error.args[0], action) or error from None
