"""A broker, a worker of each service, and plain Kafka clients that feed and watch them."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from benchmarks.environment import use_defaults
from benchmarks.scale import services
from callmesh.local.broker import LocalBroker
from callmesh.local.processes import LOOPBACK, Child, free_port

T = TypeVar("T")

PARTITIONS = 6
_PATIENCE_SECONDS = 600


def until(condition: Callable[[], T | None], pause: float = 0.02) -> T:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise SystemExit(f"nothing came in {_PATIENCE_SECONDS} s")
        time.sleep(pause)
    return value


def get(port: int, path: str) -> str:
    """Empty unless the answer is a success."""
    with suppress(httpx.HTTPError):
        answer = httpx.get(f"http://{LOOPBACK}:{port}{path}", trust_env=False, timeout=10)
        return answer.text if answer.is_success else ""
    return ""


class Rig:
    def __init__(self, address: str, folder: Path) -> None:
        self.env = {**os.environ, "CALLMESH_BROKERS": address, "PYTHONHASHSEED": "0"}
        self.folder = folder
        self.workers: dict[str, Child] = {}
        self.ports = {name: free_port() for name in ("desk", "tools")}
        self.completed: Counter[str] = Counter()  # by workflow
        self.latest: dict[str, Any] = {}  # each workflow's last result
        self._producer = Producer({"bootstrap.servers": address, "linger.ms": 0})
        self._consumer = Consumer({"bootstrap.servers": address, "group.id": "benchmark"})

    def start(self, service: str) -> None:
        target, disk = f"{services.__name__}:{service}", self.folder / service
        flags = f"--metrics-port={self.ports[service]}", f"--state-dir={disk}"
        self.workers[service] = self.spawn(service, "worker", target, *flags)

    def spawn(self, name: str, *arguments: str) -> Child:
        command = [sys.executable, "-m", "callmesh", *arguments]
        return Child(command, name=name, env=self.env, log=self.folder / f"{name}.log")

    def stop(self, service: str, *, wipe: bool = False) -> None:
        self.workers.pop(service).stop(60)
        if wipe:
            shutil.rmtree(self.folder / service)

    def wait_until_ready(self, service: str) -> None:
        until(lambda: get(self.ports[service], "/readyz"))

    def memory_mib(self, service: str, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.workers[service].pid}/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024

    def disk_mib(self, service: str) -> float:
        used = subprocess.run(["du", "-sk", self.folder / service], capture_output=True, text=True)
        return int(used.stdout.split()[0]) / 1024

    def metric(self, service: str, name: str, capability: str) -> float:
        pattern = rf'^callmesh_{name}{{capability="{capability}".*}} (\S+)$'
        return sum(map(float, re.findall(pattern, get(self.ports[service], "/metrics"), re.M)))

    def watch_results(self) -> None:
        topics = [f"callmesh.{name}-out" for name in services.desk._workflows]
        places = [(topic, number) for topic in topics for number in range(PARTITIONS)]
        self._consumer.assign([TopicPartition(*place, OFFSET_BEGINNING) for place in places])

    def send(self, workflow: str, orders: Iterable[dict[str, Any]]) -> None:
        self.produce(f"callmesh.{workflow}-in", orders)

    def produce(self, topic: str, values: Iterable[dict[str, Any]]) -> None:
        for number, value in enumerate(values, 1):
            self._producer.produce(topic, json.dumps(value), partition=number % PARTITIONS)
            if number % 10_000 == 0:
                self._producer.flush()
        self._producer.flush()

    def signal(self, workflow: str, run_id: str, partition: int) -> None:
        signal = {"type": "signal", "capability": workflow, "call_id": run_id, "name": "go"}
        value = json.dumps(signal | {"value": "now"})
        self._producer.produce("callmesh.desk.control", value, partition=partition)
        self._producer.flush()

    def wait_for(self, workflow: str, count: int) -> None:
        """Until that many of its runs have completed, in all."""
        heard_at = time.monotonic()
        while self.completed[workflow] < count:
            first = self._consumer.poll(0.5)
            for message in [first, *self._consumer.consume(5000, 0)] if first else []:
                name = (message.topic() or "").removeprefix("callmesh.").removesuffix("-out")
                result = self.latest[name] = json.loads(message.value() or b"")
                if result["status"] != "completed":
                    raise SystemExit(f"a run of {name} went wrong: {result}")
                self.completed[name] += 1
                heard_at = time.monotonic()
            if time.monotonic() - heard_at > 2 * _PATIENCE_SECONDS:
                raise SystemExit(f"only {self.completed[workflow]:,} of {count:,} runs completed")

    def run_one(self, name: str) -> float:
        """Seconds from a record to its result."""
        began = time.perf_counter()
        self.send("quick", [{"id": name}])
        self.wait_for("quick", self.completed["quick"] + 1)
        return time.perf_counter() - began

    def command(self, *arguments: str) -> tuple[float, float, str]:
        """Runs Python. Returns its seconds, its peak memory in MB, and its output."""
        began, peak = time.perf_counter(), 0
        with tempfile.TemporaryFile("w+") as output:
            process = psutil.Popen(
                [sys.executable, *arguments], env=self.env, stdout=output, stderr=subprocess.STDOUT
            )
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, process.memory_info().rss)
                time.sleep(0.01)
            seconds = time.perf_counter() - began
            output.seek(0)
            return seconds, peak / 1e6, output.read()

    def close(self) -> None:
        self._producer.close()
        self._consumer.close()
        for worker in self.workers.values():
            worker.kill()


@contextmanager
def running() -> Iterator[Rig]:
    use_defaults()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="callmesh-scale-")))
        rig = Rig(stack.enter_context(LocalBroker()).address, folder)
        stack.callback(rig.close)
        for service in rig.ports:
            rig.start(service)
        for service in rig.ports:
            rig.wait_until_ready(service)
        rig.watch_results()
        yield rig
        if restarts := (folder / "desk.log").read_text().count("starting afresh"):
            raise SystemExit(f"the worker started afresh {restarts} times")
