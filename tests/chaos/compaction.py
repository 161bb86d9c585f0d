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


def compact(rig: Rig) -> str:
    """Returns once every partition of the supervisor's state has lost records that were new."""
    state = f"{rig.namespace}.supervisor.state"
    spans: dict[int, range] = {}

    def sample() -> set[tuple[int, int]]:
        return {entry[:2] for entry in topics.read(rig.address, state, spans)}

    def of_every_partition(records: set[tuple[int, int]]) -> set[tuple[int, int]] | None:
        return records if {partition for partition, _ in records} == spans.keys() else None

    def newest() -> set[tuple[int, int]] | None:
        """After a stall, all of a partition's newest records may be aborted ones."""
        for number, end in topics.ends(rig.address, state).items():
            spans[number] = range(max(end - _SAMPLE, 0), end)
        return of_every_partition(sample())

    before = rig.wait_for("new records in every partition", newest)
    usual = {c: _read_config(rig, f"{rig.namespace}.supervisor.{c}") for c in ("state", "history")}
    for changelog in usual:
        _configure(rig, changelog, _EAGER)
    gone = rig.wait_for("the cleaner", lambda: of_every_partition(before - sample()))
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
