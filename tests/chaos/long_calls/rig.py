"""Workers of the long calls' workload, orders going in, and an outside reader of the results."""

import itertools
import json
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Producer, TopicPartition

from chaos import topics
from chaos.fleet import Fleet
from chaos.rig import require, say, wait_for
from chaos.traffic import PARTITIONS

LONG_CALLS, LONG_SECONDS, QUICK_RATE = 50, 60, 20


class Rig:
    def __init__(self, address: str, folder: Path, namespace: str) -> None:
        self.address, self.namespace, self.folder = address, namespace, folder / namespace
        self.folder.mkdir()
        env = {"CALLMESH_GRACE": str(LONG_SECONDS + 10)}
        self.fleet = Fleet(address, namespace, self.folder, env, "chaos.long_calls.workload")
        self.sent_at: dict[str, float] = {}
        self.done_at: dict[str, float] = {}
        self.failures: list[dict] = []
        self.doubled: list[str] = []
        self._producer = Producer(topics.config(address) | {"enable.idempotence": True})
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch)

    def open(self, *supervisors_flags: str) -> None:
        self.fleet.start("supervisor", *supervisors_flags)
        self.fleet.start("agents")
        self.wait_for_group("supervisor")
        self.wait_for_group("agents")
        self._watcher.start()
        self.send("quick", "warm-up")
        wait_for("the first result", lambda: self.done_at)

    def close(self) -> None:
        self._closing.set()
        if self._watcher.is_alive():
            self._watcher.join()
        for worker in self.fleet.everyone:
            worker.kill()

    def wait_for_group(self, service: str) -> None:
        wait_for(f"every worker of {service} to serve", lambda: self.fleet.owners(service))

    def send(self, workflow: str, name: str, **fields: object) -> None:
        self.sent_at[name] = time.monotonic()
        value = json.dumps({"id": name, **fields})
        self._producer.produce(f"{self.namespace}.{workflow}", value, name)
        self._producer.poll(0)

    def begin_long_calls(self, seconds: float = LONG_SECONDS) -> None:
        for number in range(LONG_CALLS):
            self.send("long", f"long-{number}", seconds=seconds)
        wait_for("the long calls to begin", lambda: len(self.starts()) == LONG_CALLS)

    @contextmanager
    def quick_runs(self, rate: float = QUICK_RATE) -> Iterator[None]:
        stop = threading.Event()

        def send() -> None:
            began = time.monotonic()
            for number in itertools.count():
                if stop.wait(began + number / rate - time.monotonic()):
                    return
                self.send("quick", f"quick-{number}")

        sender = threading.Thread(target=send)
        sender.start()
        try:
            yield
        finally:
            stop.set()
            sender.join()

    def lines(self, name: str) -> list[str]:
        log = self.folder / name
        return log.read_text().splitlines() if log.exists() else []

    def starts(self) -> Counter[str]:
        return Counter(self.lines("starts.log"))

    def count_done(self, kind: str) -> int:
        return sum(name.startswith(kind) for name in list(self.done_at))

    def quick_waits(self) -> list[float]:
        names = (name for name in self.sent_at if name.startswith("quick"))
        return sorted(self.done_at[name] - self.sent_at[name] for name in names)

    def flows_again(self, since: float) -> float:
        """Seconds until a quick run that was sent after that time had its result."""
        done = (at for name, at in self.done_at.items() if self.sent_at[name] >= since)
        return min(done) - since

    def finish(self, failures: int = 0) -> None:
        """Every order has one result, and only the failures have dead letters."""
        wanted = len(self.sent_at) - failures
        wait_for("every result", lambda: len(self.done_at) >= wanted or self.failures[failures:])
        wait_for("every failure", lambda: len(self.failures) >= failures)
        letters = list(topics.read(self.address, f"{self.namespace}.dlq"))
        for cause, count in self.fleet.recoveries().most_common():
            say(f"  Workers recovered {count} times from: {cause}")
        require(len(self.failures) == failures, f"these runs failed: {self.failures}")
        require(len(letters) == failures, f"there are {len(letters)} dead letters")
        require(not self.doubled, f"these runs have two results: {self.doubled}")
        require(not self.fleet.fresh_starts(), f"fresh starts: {self.fleet.fresh_starts()}")

    def _watch(self) -> None:
        topic = f"{self.namespace}.results"
        with closing(topics.consumer(self.address)) as reader:
            reader.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
            while not self._closing.is_set():
                for message in reader.consume(1000, 0.02):
                    if not message.error():
                        self._note(json.loads(message.value()))

    def _note(self, result: dict) -> None:
        if result["error"]:
            self.failures.append(result["error"])
        elif result["output"] in self.done_at:
            self.doubled.append(result["output"])
        else:
            self.done_at[result["output"]] = time.monotonic()
