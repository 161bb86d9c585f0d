"""Makes Kafka compact the changelogs now, and sees that it has."""

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from chaos import topics
from chaos.fleet import SERVICES
from chaos.rig import Rig

# How long a broker's cleaner rests when it finds nothing to do.
BROKER_PROPERTIES = {"log.cleaner.backoff.ms": "1000"}

# Tombstones expire too, which is what could bring a deleted row back.
_EAGER = {"segment.ms": "2000", "min.cleanable.dirty.ratio": "0", "delete.retention.ms": "60000"}
_SAMPLE = 300

_Spans = dict[int, range]  # offsets, by partition
_Places = set[tuple[int, int]]  # a partition and an offset


def compact(rig: Rig) -> str:
    """Returns once every partition of the supervisor's state has lost records that were new."""
    state = f"{rig.namespace}.supervisor.state"

    def sample(spans: _Spans) -> _Places:
        return {entry[:2] for entry in topics.read(rig.address, state, spans)}

    def of_every_partition(spans: _Spans, records: _Places) -> _Places | None:
        return records if {partition for partition, _ in records} == spans.keys() else None

    def newest() -> tuple[_Spans, _Places] | None:
        """After a stall, all of a partition's newest records may be aborted ones."""
        ends = topics.ends(rig.address, state)
        spans = {number: range(max(end - _SAMPLE, 0), end) for number, end in ends.items()}
        records = of_every_partition(spans, sample(spans))
        return (spans, records) if records else None

    spans, before = rig.wait_for("new records in every partition", newest)
    usual = {c: _read_config(rig, f"{rig.namespace}.supervisor.{c}") for c in ("state", "history")}
    for changelog in usual:
        _configure(rig, changelog, _EAGER)
    gone = rig.wait_for("the cleaner", lambda: of_every_partition(spans, before - sample(spans)))
    for changelog, config in usual.items():
        _configure(rig, changelog, {name: config[name].value for name in _EAGER})
    return f"{len(gone):,} of the supervisor's newest {len(before):,} state records are gone"


def _read_config(rig: Rig, topic: str) -> dict[str, ConfigEntry]:
    resource = ConfigResource(ResourceType.TOPIC, topic)
    return rig.fleet.admin.describe_configs([resource])[resource].result()


def _configure(rig: Rig, changelog: str, config: dict[str, str]) -> None:
    entries = [
        ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        for name, value in config.items()
    ]
    resources = [
        ConfigResource(
            ResourceType.TOPIC, f"{rig.namespace}.{s}.{changelog}", incremental_configs=entries
        )
        for s in SERVICES
    ]
    for answer in rig.fleet.admin.incremental_alter_configs(resources).values():
        answer.result()
