"""The topics that a namespace and a service need: their settings, creation and checks.

A plan is what we ask for. `negotiation.py` goes without whatever tuning a cluster refuses, and
`check` then holds the topics to what correctness needs.
"""

from collections.abc import Mapping, Sequence

from callmesh.errors import SetupError
from callmesh.kafka.cluster import Cluster, TopicInfo
from callmesh.kafka.negotiation import TopicPlan
from callmesh.kafka.tuning import DAY_MS, HOUR_MS, MIB, MINUTE_MS, number_in
from callmesh.protocol.limits import MAX_LETTER_BYTES, MAX_RECORD_BYTES
from callmesh.protocol.names import LANES
from callmesh.service import Service
from callmesh.settings import DEFAULT_PARTITIONS, Settings


def _kept_for(days: int) -> dict[str, str]:
    return {
        "cleanup.policy": "delete",
        "retention.ms": str(days * DAY_MS),
        "segment.ms": str(DAY_MS),  # only a closed segment can be deleted
        "max.message.bytes": "1048588",
    }


# Only a closed segment is compacted, so small ones keep a restore short.
_COMPACTED = {
    "cleanup.policy": "compact",
    "segment.bytes": str(16 * MIB),
    "segment.ms": str(2 * MINUTE_MS),
    "min.cleanable.dirty.ratio": "0.3",
    "max.compaction.lag.ms": str(DAY_MS),
    "delete.retention.ms": str(10 * MINUTE_MS),  # most of what a restore reads is deletions
    "max.message.bytes": "1048588",
}


def shared_plans(settings: Settings) -> list[TopicPlan]:
    topics = settings.topics
    room_for_letters = {"max.message.bytes": str(MAX_LETTER_BYTES + 4096)}
    # A follower that was cut off reads on from where it was, and must not miss a resume.
    lasting_deletions = {"delete.retention.ms": str(7 * DAY_MS)}
    return [
        TopicPlan(topics.registry, 1, _COMPACTED | lasting_deletions),
        # Every transaction writes to most of its partitions, and no worker has to own any.
        TopicPlan(topics.events, min(settings.partitions, DEFAULT_PARTITIONS), _kept_for(3)),
        TopicPlan(topics.client_replies, settings.partitions, _kept_for(1)),
        TopicPlan(topics.dlq, 1, _kept_for(30) | room_for_letters),
        TopicPlan(topics.audit, 1, _kept_for(90)),
        TopicPlan(topics.handled, 1, _kept_for(35)),  # outlasts the letters that it is about
    ]


def plans_of(settings: Settings, *names: str) -> list[TopicPlan]:
    """Some of the shared topics, for a login that may not see the others."""
    return [plan for plan in shared_plans(settings) if plan.name in names]


def history_plan(settings: Settings, service: str, partitions: int) -> TopicPlan:
    # A worker that was away for less than half of this keeps its copy, and does not read it all.
    lasting_deletions = {"delete.retention.ms": str(HOUR_MS)}
    return TopicPlan(
        settings.topics.of(service, "history"), partitions, _COMPACTED | lasting_deletions
    )


def service_plans(cluster: Cluster, service: Service, *, history: bool = True) -> list[TopicPlan]:
    settings = cluster.settings
    names = {lane: settings.topics.of(service.name, lane) for lane in LANES}
    existing = cluster.describe(names.values())
    partitions = next((info.partitions for info in existing.values()), settings.partitions)
    plans = [
        TopicPlan(name, partitions, _COMPACTED if lane == "state" else _kept_for(7))
        for lane, name in names.items()
    ]
    history_topic = history_plan(settings, service.name, partitions)
    plans += [history_topic] if history else []
    ours = {*names.values(), history_topic.name, *(plan.name for plan in shared_plans(settings))}
    for topic in dict.fromkeys(
        [*input_topics(service, settings), *output_topics(service, settings)]
    ):
        if topic in ours:
            raise SetupError(f"{topic} is one of callmesh's own topics: name another")
        plans.append(TopicPlan(topic, settings.partitions, {}))
    return plans


def is_in_format_1(cluster: Cluster, service: str) -> bool:
    """Only a new service gets format 2 unasked, because it stops any older worker."""
    state, history = (cluster.settings.topics.of(service, name) for name in ("state", "history"))
    found = cluster.describe([state, history])
    return found.keys() == {state} and any(cluster.ends(found[state].places).values())


def input_topics(service: Service, settings: Settings) -> list[str]:
    return [w.input._resolve(settings.namespace) for w in service._newest_workflows() if w.input]


def output_topics(service: Service, settings: Settings) -> list[str]:
    topics = [w.output for w in service._newest_workflows() if w.output]
    for versions in service._workflows.values():
        topics += [topic for workflow in versions.values() for topic in workflow.publishes]
    return [topic._resolve(settings.namespace) for topic in topics]


def ensure(cluster: Cluster, plans: Sequence[TopicPlan]) -> dict[str, TopicInfo]:
    found = cluster.describe(plan.name for plan in plans)
    missing = [plan for plan in plans if plan.name not in found]
    if missing and not cluster.settings.create_topics:
        raise SetupError(
            f"topic {missing[0].name} does not exist: create it with `callmesh topics provision`"
        )
    return found | cluster.create(missing)


def check(cluster: Cluster, service: Service, found: Mapping[str, TopicInfo]) -> int:
    """Refuses topics on which the service would lose work. Returns a dead letter's size limit.

    A setting that the cluster does not report is taken on trust, and `doctor` says so.
    """
    settings, topics = cluster.settings, cluster.settings.topics
    own = [found[topics.of(service.name, lane)] for lane in LANES]
    own += filter(None, [found.get(topics.of(service.name, "history"))])
    for other in own[1:]:
        if other.partitions != own[0].partitions:
            raise SetupError(
                f"{own[0].name} has {own[0].partitions} partitions and {other.name} has "
                f"{other.partitions}: a service's topics must agree: run "
                f"`callmesh topics resize {service.name} {max(info.partitions for info in own)}`"
            )
    written = [info.name for info in own] + output_topics(service, settings)
    written += [topics.registry, topics.events, topics.client_replies, topics.dlq]
    configs = cluster.configs(list(dict.fromkeys(written)))
    for name in *(info.name for info in own[3:]), topics.registry:
        if (policy := configs[name].get("cleanup.policy", "compact")) != "compact":
            raise SetupError(f"{name} has cleanup.policy={policy}, which loses rows: set compact")
    for name in *(topics.of(service.name, lane) for lane in LANES[:3]), topics.events, topics.dlq:
        if "compact" in configs[name].get("cleanup.policy", ""):
            raise SetupError(
                f"{name} is compacted, which loses messages: set cleanup.policy=delete"
            )
    sizes = {name: number_in(config, "max.message.bytes") for name, config in configs.items()}
    for name, size in sizes.items():
        if size is not None and size < MAX_RECORD_BYTES:
            raise SetupError(
                f"{name} has max.message.bytes={size:.0f}: set it to {MAX_RECORD_BYTES} or more"
            )
    return int(min(sizes[topics.dlq] or MAX_RECORD_BYTES, MAX_LETTER_BYTES))
