"""The workload's `callmesh worker` processes."""

import itertools
import os
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

from confluent_kafka.admin import AdminClient

from callmesh.local.processes import Child, stop_all
from chaos import topics
from chaos.traffic import PARTITIONS

SERVICES = ("supervisor", "agents")
STOP_SECONDS = 60


def clean_environment() -> dict[str, str]:
    """Without the caller's own settings, which may point at a real cluster."""
    ours = ("CALLMESH_CACHE_DIR",)
    kept = {k: v for k, v in os.environ.items() if k in ours or not k.startswith("CALLMESH_")}
    return kept | {"PYTHONHASHSEED": "0"}


def unexpected_errors(logs: str) -> list[str]:
    """What made workers give up with a traceback, which they leave out for a fault they expect."""
    return re.findall(r"(?:starting afresh|stopping): (.*)\n(?:    .*\n)*?    Traceback", logs)


class Fleet:
    def __init__(
        self,
        address: str,
        namespace: str,
        folder: Path,
        env: dict[str, str],
        module: str = "chaos.workload",
    ) -> None:
        self._module = module
        self.admin = AdminClient(topics.config(address))
        self.workers: dict[str, list[Child]] = {service: [] for service in SERVICES}
        self._namespace, self._folder = namespace, folder
        self._followed: dict[str, tuple[int, set[int]]] = {}
        self._numbers = itertools.count(1)
        self._disks: dict[Child, Path] = {}
        self._idle_disks: dict[str, list[Path]] = {service: [] for service in SERVICES}
        self.wiped = 0
        self._env = clean_environment() | env
        self._env |= {
            "CALLMESH_BROKERS": address,
            "CALLMESH_NAMESPACE": namespace,
            "CALLMESH_PARTITIONS": str(PARTITIONS),
            "CHAOS_FOLDER": str(folder),
            "PYTHONPATH": os.pathsep.join(sys.path),  # the same code as this process
        }

    @property
    def everyone(self) -> list[Child]:
        return [worker for workers in self.workers.values() for worker in workers]

    def start(self, service: str, *flags: str) -> Child:
        name = f"{service}-{next(self._numbers)}"
        command = [sys.executable, "-m", "callmesh", "worker", f"{self._module}:{service}", *flags]
        log = self._folder / f"{name}.log"
        idle = self._idle_disks[service]
        disk = idle.pop() if idle else self._folder / f"disk-of-{name}"
        worker = Child(
            command, name=name, env=self._env | {"CALLMESH_STATE_DIR": str(disk)}, log=log
        )
        self.workers[service].append(worker)
        self._disks[worker] = disk
        return worker

    def wipe_disk(self, worker: Child) -> None:
        self._wipe(self._disks[worker])

    def wipe_idle_disks(self, service: str) -> None:
        for disk in self._idle_disks[service]:
            self._wipe(disk)

    def _wipe(self, disk: Path) -> None:
        self.wiped += disk.exists()
        shutil.rmtree(disk, ignore_errors=True)

    def kill(self, service: str, worker: Child) -> None:
        self.workers[service].remove(worker)
        self._idle_disks[service].append(self._disks.pop(worker))
        worker.kill()

    def stop(self, service: str, worker: Child) -> None:
        self.workers[service].remove(worker)
        self._idle_disks[service].append(self._disks.pop(worker))
        worker.stop(STOP_SECONDS)
        # 1 is a worker that lost its group or its broker while stopping, and said so.
        if worker.poll() not in (0, 1):
            raise RuntimeError(f"SIGTERM ended {worker.name} with code {worker.poll()}")

    def close(self) -> None:
        stop_all(self.everyone, STOP_SECONDS)

    def check_alive(self) -> None:
        for worker in self.everyone:
            if (code := worker.poll()) is not None:
                raise RuntimeError(f"{worker.name} ended with code {code}: {worker.log_tail(5)}")

    def owners(self, service: str) -> dict[str, set[int]] | None:
        """Each worker's partitions, once the live workers say that they share them all."""
        owned = {worker.name: self._serving(worker.name) for worker in self.workers[service]}
        shared = sorted(number for numbers in owned.values() for number in numbers)
        return owned if all(owned.values()) and shared == list(range(PARTITIONS)) else None

    def fresh_starts(self) -> Counter[str]:
        """Why workers re-executed themselves, by their own account."""
        return self._causes_of("starting afresh")

    def recoveries(self) -> Counter[str]:
        return self._causes_of("recovering")

    def logs(self) -> str:
        logs = (log for service in SERVICES for log in self._folder.glob(f"{service}-*.log"))
        return "".join(log.read_text() for log in logs)

    def _causes_of(self, what: str) -> Counter[str]:
        causes = re.findall(f"{what}: (.*)", self.logs())
        return Counter(re.sub(r"\d+", "N", cause)[:100] for cause in causes)

    def _serving(self, name: str) -> set[int]:
        # From the log, because librdkafka's describe_consumer_groups can crash its caller.
        read, serving = self._followed.get(name, (0, set()))
        with (self._folder / f"{name}.log").open("rb") as log:
            log.seek(read)
            news = b"".join(log.read().rpartition(b"\n")[:2])
        for numbers in re.findall(
            rb"serving partitions \[(.*)\]|starting afresh|recovering:", news
        ):
            serving = set(map(int, re.findall(rb"\d+", numbers)))
        self._followed[name] = read + len(news), serving
        return serving
