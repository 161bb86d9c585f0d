"""Seeded tickets going in, and a watch on what comes out. The checker uses neither."""

import json
import random
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from chaos import topics

PARTITIONS = 6
INVALID = (b"not JSON", b'{"id": "no-value", "turn": 1}', b"\xff\xfe", b"[]", None)


class Sent(NamedTuple):
    key: str
    value: bytes | None
    name: tuple[str, int] | None = None  # only for a valid ticket, the first time


def tickets(seed: int, count: int) -> Iterator[Sent]:
    """`count` valid tickets, a fifth of them follow-ups, among repeats and invalid records."""
    chance, sent, turns = random.Random(seed), [], {}

    def earlier() -> Sent:  # as often one that may still be running as one from long ago
        return chance.choice(sent[-20:] if chance.random() < 0.5 else sent)

    for number in range(count):
        if chance.random() < 0.01:
            yield Sent(f"bad-{number}", chance.choice(INVALID))
        if sent and chance.random() < 0.04:
            yield earlier()._replace(name=None)
        key = earlier().key if sent and chance.random() < 0.2 else f"T-{number}"
        turn = turns[key] = turns.get(key, 0) + 1
        value = json.dumps({"id": key, "turn": turn, "value": chance.randrange(10_000)})
        sent.append(Sent(key, value.encode(), (key, turn)))
        yield sent[-1]


class Served(NamedTuple):
    sent_at: float
    seen_at: float
    partitions: dict[str, int]  # by service, one that the ticket went through


class Traffic:
    """Sends `rate` valid tickets a second from a thread, until told to stop or `limit` is sent."""

    def __init__(self, address: str, namespace: str, seed: int, rate: float, limit: int) -> None:
        self.rate = rate
        self.sent_at: dict[tuple[str, int], float] = {}
        self.records: Counter[bytes | None] = Counter()
        self.invalid = self.letters = 0
        self.served: dict[tuple[str, int], Served] = {}
        self._address, self._namespace = address, namespace
        self._stop_sending, self._stop_watching = threading.Event(), threading.Event()
        self._sender = threading.Thread(target=self._send, args=(tickets(seed, limit),))
        self._watcher = threading.Thread(target=self._watch)
        self._sender.start()
        self._watcher.start()

    @property
    def is_sending(self) -> bool:
        return self._sender.is_alive()

    @property
    def outstanding(self) -> int:
        return len(self.sent_at) - len(self.served) + max(self.invalid - self.letters, 0)

    def served_again(self, service: str, partitions: set[int], since: float) -> float | None:
        """Seconds until each partition had taken a ticket sent after `since` to its result."""
        first = {}
        for served in reversed(list(self.served.values())):
            if served.seen_at < since:
                break
            if served.sent_at > since:
                first[served.partitions[service]] = served.seen_at
        return max(first[p] for p in partitions) - since if partitions <= first.keys() else None

    def stop_sending(self) -> None:
        self._stop_sending.set()
        self._sender.join()

    def close(self) -> None:
        self._stop_watching.set()
        self.stop_sending()
        self._watcher.join()

    def _send(self, source: Iterator[Sent]) -> None:
        producer, due = topics.producer(self._address), time.monotonic()
        for ticket in source:
            if self._stop_sending.wait(due - time.monotonic()):
                break
            if ticket.name:
                due += 1 / self.rate
                self.sent_at[ticket.name] = time.monotonic()
            self.records[ticket.value] += 1
            self.invalid += ticket.value in INVALID
            producer.produce(f"{self._namespace}.tickets", ticket.value, ticket.key)
            producer.poll(0)
        producer.flush(120)

    def _watch(self) -> None:
        results, letters = f"{self._namespace}.results", f"{self._namespace}.dlq"
        places = [*((results, number) for number in range(PARTITIONS)), (letters, 0)]
        with closing(topics.consumer(self._address)) as reader:
            reader.assign([TopicPartition(*place, OFFSET_BEGINNING) for place in places])
            while not self._stop_watching.is_set():
                for message in reader.consume(1000, 0.1):
                    if message.error():
                        continue
                    if message.topic() == letters:
                        self.letters += 1
                    elif output := json.loads(message.value())["output"]:
                        self._note(output)

    def _note(self, output: dict) -> None:
        name = output["id"], output["turn"]
        ids = {"supervisor": output["id"], "agents": output["receipt"]}
        partitions = {s: zlib.crc32(text.encode()) % PARTITIONS for s, text in ids.items()}
        self.served.setdefault(name, Served(self.sent_at[name], time.monotonic(), partitions))
