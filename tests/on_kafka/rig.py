"""One namespace on the real broker: its workers, and plain Kafka clients to look at it with."""

import json
import os
import sys
import time
import uuid
from pathlib import Path

from click.testing import CliRunner
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from callmesh import Client
from callmesh.cli import main
from callmesh.local.processes import Child

TESTS = Path(__file__).parent.parent
PATIENCE = 120


def until(condition, what=None, patience=PATIENCE):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.1)
    return value


class Rig:
    def __init__(self, brokers, folder, *, shows_logs=True):
        self._shows_logs = shows_logs
        self.brokers, self.folder = brokers, folder
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"
        self.env = {
            "CALLMESH_BROKERS": brokers,
            "CALLMESH_NAMESPACE": self.namespace,
            "CALLMESH_PARTITIONS": "2",
            "CALLMESH_KAFKA_SESSION_TIMEOUT_MS": "3000",
            "TEST_FOLDER": str(folder),
        }
        self.children = []
        self.admin = AdminClient({"bootstrap.servers": brokers})
        self._producer = self._new_producer()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self.children:
            child.kill()
            if self._shows_logs:  # which pytest does only if the test failed
                print(f"--- {child.name}\n{child.log_tail(40)}")

    # Processes.

    def spawn(self, *arguments, cwd=TESTS, env=None, module="callmesh"):
        name = f"{len(self.children)}-{arguments[0].partition('=')[0]}"
        command = [sys.executable, "-m", module, *arguments]
        env = {**os.environ, "PYTHONPATH": str(TESTS.parent), **self.env, **(env or {})}
        child = Child(command, name=name, env=env, log=self.folder / f"{name}.log", cwd=cwd)
        self.children.append(child)
        return child

    def worker(self, service, *flags, env=None):
        return self.spawn("worker", f"on_kafka.services:{service}", *flags, env=env)

    def start(self, *services, flags=(), env=None):
        """Returns the workers once they serve."""
        workers = [self.worker(service, *flags, env=env) for service in services]
        for worker in workers:
            self.wait_for_log(worker, "serving partitions")
        return workers[0] if len(workers) == 1 else workers

    def wait_for_log(self, child, text, times=1, patience=PATIENCE):
        def said():
            ended = child.poll() is not None
            found = child.log_tail(1000).count(text) >= times
            assert found or not ended, child.log_tail()
            return found

        until(said, text, patience)

    def cli(self, *arguments, code=0, stdin=None, env=None):
        result = CliRunner().invoke(
            main, arguments, input=stdin, env=self.env | (env or {}), catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result

    def json(self, *arguments, code=0, env=None):
        return json.loads(self.cli(*arguments, "-o", "json", code=code, env=env).stdout)

    def client(self):
        return Client(brokers=self.brokers, namespace=self.namespace)

    # What the test services' agents did, and the gates that they wait at.

    def effects(self, text=None):
        log = self.folder / "effects"
        lines = log.read_text().splitlines() if log.exists() else []
        return [e for e in map(json.loads, lines) if text in (None, e["text"])]

    def open_gate(self, name):
        (self.folder / name).touch()

    # Kafka.

    def topic(self, name):
        return name if name.startswith("outside.") else f"{self.namespace}.{name}"

    def create(self, name, partitions, **config):
        config = {key.replace("_", "."): value for key, value in config.items()}
        topic = self.topic(name)
        self.admin.create_topics([NewTopic(topic, partitions, config=config)])[topic].result()
        until(lambda: self.partitions(name) == partitions)

    def delete(self, name):
        topic = self.topic(name)
        self.admin.delete_topics([topic])[topic].result()
        until(lambda: not self.partitions(name))
        self._producer = self._new_producer()  # the old one remembers the partitions

    def _new_producer(self):
        return Producer({"bootstrap.servers": self.brokers, "message.max.bytes": 10**7})

    def partitions(self, name):
        return len(
            self.admin.list_topics(timeout=30).topics.get(self.topic(name), _Absent).partitions
        )

    def produce(self, name, *values, **options):
        errors = []
        for value in values:
            encoded = value if value is None or isinstance(value, bytes) else json.dumps(value)
            self._producer.produce(
                self.topic(name), encoded, on_delivery=lambda e, _: errors.append(e), **options
            )
        self._producer.flush(60)
        assert errors == [None] * len(values)

    def submit(self, ticket_id, *steps, **options):
        self.produce("tickets", {"id": ticket_id, "steps": steps}, **options)

    def read(self, name):
        """Every committed record."""
        config = {"group.id": "rig", "enable.auto.commit": False, "enable.partition.eof": True}
        config |= {"fetch.wait.max.ms": 5, "bootstrap.servers": self.brokers}
        unread, records = set(range(self.partitions(name))), []
        with Consumer(config) as consumer:
            consumer.assign([TopicPartition(self.topic(name), n, OFFSET_BEGINNING) for n in unread])
            deadline = time.monotonic() + PATIENCE
            while unread:
                assert time.monotonic() < deadline
                for message in consumer.consume(1000, 0.02):
                    if message.error():
                        unread.discard(message.partition())
                    else:
                        records.append(message)
        return records

    def wait_for(self, name, count):
        return until(lambda: len(r := self.read(name)) >= count and r, f"{count} records on {name}")

    def results(self, count):
        """By ticket id, once there are that many. A doubled result fails the test."""
        records = self.wait_for("results", count)
        results = {record.key().decode(): json.loads(record.value()) for record in records}
        assert len(results) == len(records) == count
        return results

    def wait_for_status(self, run, status):
        until(
            lambda: [
                r
                for r in self.json("runs", "list", "--status", status)
                if run in (r["key"], r["run_id"])
            ],
            status,
        )


class _Absent:
    partitions = ()
