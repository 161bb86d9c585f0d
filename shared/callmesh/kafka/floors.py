"""Where a reader of a state topic may begin.

Every live row of a partition has a record at or after its floor, so nothing before that needs
reading: see `core/state/sweep.py`. An owner commits the floor as the metadata of its offset on the
replies topic. It then moves with the transaction that makes it true, and can be found without
reading anything. An offset without one, as after a reset, means the beginning: slower, but right.
"""

import re
from collections.abc import Mapping
from contextlib import suppress

from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.kafka.cluster import Cluster
from callmesh.protocol.records import Place

_FLOOR = re.compile(r"callmesh\.floor=(\d{1,19})@(\S+) ")


def with_floor(label: str, floor: int, state_topic_id: str) -> str:
    return f"callmesh.floor={floor}@{state_topic_id} {label}"


def without_floor(label: str) -> str:
    return _FLOOR.sub("", label, 1)


def floors_in(commits: Mapping[Place, tuple[int, str]], state_topic_id: str) -> dict[int, int]:
    found = ((place, _FLOOR.match(label)) for place, (_, label) in commits.items())
    return {
        p.partition: int(floor[1]) for p, floor in found if floor and floor[2] == state_topic_id
    }


def state_starts(cluster: Cluster, service: str) -> dict[Place, int]:
    """For a reader outside the group. Call it before taking the ends that it will read up to."""
    topics = cluster.settings.topics
    state = cluster.describe([topics.of(service, "state")]).get(topics.of(service, "state"))
    if state is None:
        return {}
    replies = [Place(topics.of(service, "replies"), number) for number in range(state.partitions)]
    floors: dict[int, int] = {}
    with suppress(SetupError, BrokerUnreachable):  # this login may not ask
        commits = cluster.last_commits(f"{topics.namespace}.{service}", replies)
        floors = floors_in(commits, state.id)
    beginnings = cluster.beginnings(state.places).items()
    return {place: max(first, floors.get(place.partition, 0)) for place, first in beginnings}
