"""The faults. Each returns a line about itself. Most leave the next to land on their recovery."""

import os
import random
import signal
import time

from confluent_kafka import KafkaException

from callmesh.local.cluster import LocalCluster
from chaos import compaction
from chaos.fleet import SERVICES
from chaos.rig import Rig

GROUP_TIMEOUT_SECONDS = 6
USUAL_WORKERS = 2


class Faults:
    def __init__(self, rig: Rig, cluster: LocalCluster, chance: random.Random) -> None:
        self.recoveries: dict[str, list[float]] = {service: [] for service in SERVICES}
        self._rig, self._fleet, self._cluster, self._chance = rig, rig.fleet, cluster, chance

    def crash(self, service: str) -> str:
        """A kill whose recovery nobody waits for."""
        self._rig.wait_for_groups()
        victim, disk = self._kill_and_replace(service)
        return f"{victim}{disk}"

    def kill(self, service: str) -> str:
        """Timed, with whatever backlog the faults before it have left."""
        owners = self._rig.wait_for("a stable group", lambda: self._fleet.owners(service))
        killed_at = time.monotonic()
        victim, disk = self._kill_and_replace(service)
        seconds = self._rig.wait_for_service(service, owners[victim], killed_at)
        self.recoveries[service].append(seconds)
        return f"{victim}{disk}; partitions {sorted(owners[victim])} serve again in {seconds:.1f} s"

    def stall(self, service: str) -> str:
        self._rig.wait_for_groups()
        # Some wake while their partitions are changing hands, and some long after.
        victim, seconds = self._pick(service), GROUP_TIMEOUT_SECONDS + self._chance.uniform(1, 7)
        os.kill(victim.pid, signal.SIGSTOP)
        try:
            time.sleep(seconds)
        finally:
            os.kill(victim.pid, signal.SIGCONT)
        return f"{victim.name} for {seconds:.1f} s"

    def scale(self, service: str) -> str:
        if len(self._fleet.workers[service]) > USUAL_WORKERS:
            self._rig.wait_for_groups()
            self._fleet.stop(service, self._pick(service))
            return f"{service} down to {USUAL_WORKERS}"
        self._fleet.start(service)
        self._rig.wait_for_groups()
        return f"{service} up to {USUAL_WORKERS + 1}"

    def roll(self, service: str) -> str:
        for worker in list(self._fleet.workers[service]):
            self._rig.wait_for_groups()
            self._fleet.stop(service, worker)
            self._replace(service)
        return f"every worker of {service}, by SIGTERM"

    def kill_broker(self, service: str | None) -> str:
        """With a service, one of its workers is killed while the broker is down."""
        node = self._chance.randrange(len(self._cluster.brokers))
        broker, seconds = self._cluster.brokers[node], self._chance.uniform(1, 8)
        broker.kill()
        time.sleep(seconds)
        if service:
            self._kill_and_replace(service)
        broker.start()
        self._rig.wait_for("every replica to be in sync", self._is_in_sync)
        return f"node {node + 1} for {seconds:.1f} s" + (f", and one {service}" if service else "")

    def compact(self, _: None) -> str:
        return compaction.compact(self._rig)

    def wipe(self, service: str) -> str:
        """Under a worker that goes on running."""
        victim = self._pick(service)
        self._fleet.wipe_disk(victim)
        return f"the disk of {victim.name}"

    def _kill_and_replace(self, service: str) -> tuple[str, str]:
        """Returns the victim's name, and what to say of its disk."""
        victim = self._pick(service)
        self._fleet.kill(service, victim)
        return victim.name, self._replace(service)

    def _replace(self, service: str) -> str:
        """Starts a worker. Half of the time, the disk that it would have found is gone."""
        is_wiped = self._chance.random() < 0.5
        if is_wiped:
            self._fleet.wipe_idle_disks(service)
        self._fleet.start(service)
        return ", with its disk" if is_wiped else ""

    def _pick(self, service: str):
        return self._chance.choice(self._fleet.workers[service])

    def _is_in_sync(self) -> bool:
        try:
            found = self._fleet.admin.list_topics(timeout=5).topics.values()
        except KafkaException:
            return False
        nodes = len(self._cluster.brokers)
        return all(len(p.isrs) == nodes for topic in found for p in topic.partitions.values())
