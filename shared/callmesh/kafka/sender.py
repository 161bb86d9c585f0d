"""A producer outside any transaction, safe to use from any thread."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message

from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.kafka.clients import Clients, produce, record_of
from callmesh.kafka.refusals import denied, is_denial
from callmesh.protocol.records import Record
from callmesh.storage.data_keys import KeyLost

log = logging.getLogger("callmesh.worker")

_DELIVERY_SECONDS = 40.0  # past the producer's own timeout, so that a report has come
_QUEUE_WAIT_SECONDS = 0.05
_GLANCE_SECONDS = 0.002  # another thread may have taken the report that a receipt waits for
_REPORT_SECONDS = 0.1
_REMINDER_SECONDS = 60.0
# These stop the worker. So not a bad timestamp, say, which passes once a clock is put right.
_REFUSED = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError._UNKNOWN_PARTITION,
)


class Receipt:
    """Counts delivery reports. An empty send queue would not prove delivery."""

    def __init__(self) -> None:
        self.serve: Callable[[float], object] = time.sleep
        self.outstanding: list[None] = []  # which two threads can change without a lock
        self._error: Exception | None = None

    def on_report(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self.fail(_explain(error, record_of(message)))
        self.outstanding.pop()

    def fail(self, error: Exception | None) -> None:
        self._error = self._error or error

    def wait(self) -> None:
        deadline = time.monotonic() + _DELIVERY_SECONDS
        while self.outstanding:
            if time.monotonic() > deadline:
                raise BrokerUnreachable("Kafka did not confirm what was sent")
            self.serve(_GLANCE_SECONDS)
        if self._error:
            raise self._error


class Sender:
    """Unless it is `prompt`, a report waits until a receipt needs it, or for a tenth of a second.

    That spares a switch of threads for each one.
    """

    def __init__(
        self, clients: Clients, linger_ms: int = 1, *, idempotent: bool = True, prompt: bool = True
    ) -> None:
        self._producer = clients.producer(linger_ms, idempotent=idempotent)
        self._cipher = clients.storage.cipher
        self._is_prompt = prompt
        self._lost, self._warned_at = 0, -math.inf
        self._closing = threading.Event()
        self._reporter = threading.Thread(target=self._serve_reports, name="sender", daemon=True)
        self._reporter.start()

    def send(self, record: Record, on_report: Callable[[Exception | None], None]) -> bool:
        """False if the queue is full. Otherwise `on_report` is called once, from a thread."""
        try:
            sealed = self._cipher.seal(record)
            produce(self._producer, sealed, lambda error, _: on_report(_explain(error, record)))
        except BufferError:
            return False
        except KafkaException as error:
            on_report(_explain(error.args[0], record))
        return True

    def send_and_forget(self, records: Sequence[Record]) -> None:
        """For events and heartbeats, on which no work depends. Only the last one is watched."""
        cipher = self._cipher
        if not (lacking := cipher.keys_to_seal(record.value for record in records)):
            self._send_unwatched(records)
        elif not cipher.after_fetching(lacking, partial(self._send_unwatched, records)):
            self._note_loss(records[0].topic, "its data key could not be had in time")

    def _send_unwatched(self, records: Sequence[Record]) -> None:
        for record in records:
            try:
                on_report = self._on_forgotten_report if record is records[-1] else None
                produce(self._producer, self._cipher.seal(record), on_report)
            except (BufferError, KafkaException, KeyLost) as error:
                self._note_loss(record.topic, str(error))

    def send_counted(self, record: Record, receipt: Receipt) -> bool:
        """False if the queue is full."""
        receipt.serve, sealed = self._producer.poll, self._cipher.seal(record)
        receipt.outstanding.append(None)
        try:
            produce(self._producer, sealed, receipt.on_report)
        except BufferError:
            receipt.outstanding.pop()
            return False
        except KafkaException as error:
            receipt.fail(_explain(error.args[0], record))
            receipt.outstanding.pop()
        return True

    def send_and_wait(self, records: Iterable[Record]) -> None:
        receipt = Receipt()
        for record in records:
            while not self.send_counted(record, receipt):
                time.sleep(_QUEUE_WAIT_SECONDS)  # the queue empties within the producer's timeout
        receipt.wait()

    def close(self, seconds: float = 5.0) -> None:
        """Whatever is not delivered by then is reported as failed."""
        self._closing.set()
        with suppress(KafkaException):
            if self._producer.flush(seconds):
                self._producer.purge()
                self._producer.flush(seconds)
        self._reporter.join()

    def _on_forgotten_report(self, error: KafkaError | None, message: Message) -> None:
        if error is not None:
            self._note_loss(message.topic(), error.str())

    def _note_loss(self, topic: str | None, why: str) -> None:
        self._lost += 1
        if (now := time.monotonic()) - self._warned_at > _REMINDER_SECONDS:
            self._warned_at = now
            log.warning("lost a record for %s, at least %d so far: %s", topic, self._lost, why)

    def _serve_reports(self) -> None:
        # After a fatal error every send reports it, so there is nothing more to do here.
        with suppress(KafkaException):
            while not self._closing.is_set():
                self._producer.poll(_REPORT_SECONDS if self._is_prompt else 0)
                self._closing.wait(0 if self._is_prompt else _REPORT_SECONDS)


def send_once(clients: Clients, records: Iterable[Record]) -> None:
    with closing(Sender(clients)) as sender:
        sender.send_and_wait(records)


def _explain(error: KafkaError | None, record: Record) -> Exception | None:
    if error is None:
        return None
    if is_denial(error):
        return denied(f"Write topic {record.topic}")
    what = f"a record of {record.size:,} bytes for {record.topic}"
    if error.code() in _REFUSED:
        return SetupError(f"Kafka refused {what}: {error.str()}")
    return BrokerUnreachable(f"Kafka did not take {what}: {error.str()}")
