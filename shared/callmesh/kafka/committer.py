"""Writes one batch as one transaction. It blocks, so the host gives it a thread."""

import logging
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from callmesh.core.node.node import Transaction
from callmesh.core.state.table import Changes, Part
from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.kafka.clients import Clients, begin_transactions, produce
from callmesh.kafka.destinations import Destinations
from callmesh.kafka.outbox import Outbox
from callmesh.kafka.refusals import denied, is_denial
from callmesh.kafka.sender import Receipt
from callmesh.kafka.stragglers import Stragglers
from callmesh.kafka.topic_ids import TopicIds
from callmesh.protocol.records import Place, Record

log = logging.getLogger("callmesh.worker")

_STEP_SECONDS = 30.0
_ABORT_SECONDS = 2.0


class Committer:
    def __init__(
        self,
        clients: Clients,
        service: str,
        topic_ids: TopicIds,
        destinations: Destinations,
        outbox: Outbox,
        transactional_id: str,
    ) -> None:
        self.is_abandoned = False  # set from another thread: see `writer.py`
        self._topic = partial(clients.settings.topics.of, service)
        self._topic_ids = topic_ids
        self._destinations = destinations
        self._outbox = outbox
        self._clients = clients
        self._cipher = clients.storage.cipher
        self._timeout = clients.transaction_seconds
        self._new_producer(transactional_id)
        self._written_up_to: dict[Part, int] = {}

    def commit(
        self,
        batch: Transaction,
        eager: Receipt,
        generation: Any,
        timeout: float | None = None,
    ) -> dict[Part, int]:
        """Returns the offsets just past its rows, where Kafka has given them.

        After any exception the worker's memory is ahead of Kafka, and must not be used.
        """
        if not batch.offsets:
            raise ValueError("without an offset, librdkafka would skip the fence")
        timeout = timeout or self._clients.transaction_seconds
        if not timeout <= self._timeout < 2 * timeout:
            self._timeout = timeout
            self._new_producer()
        # 1. A row may say that a request is answered, or sent early, only once that is so.
        eager.wait()
        records, substitutes = self._outbox.sort(batch.records)
        records += batch.events
        outside_replies, more_substitutes = self._outbox.sort(batch.outside_replies)
        substitutes += more_substitutes
        records += [record for substitute in substitutes for record in substitute.records]
        rows = batch.rows
        if self._cipher.is_on:
            seal = self._cipher.seal_value
            records = list(map(self._cipher.seal, records))
            rows = {row: value and seal(row[2].encode(), value) for row, value in rows.items()}
        if not self._transact(records, rows, batch, generation):
            return {}
        # 5. A crash here loses these. Asking again gets the stored outcome.
        for record in outside_replies:
            self._outbox.send_outside(record)
        for letter in filter(None, (substitute.letter for substitute in substitutes)):
            self._outbox.on_letter(letter)
        # 6. Nothing of this transaction may reach the next.
        while self._producer.poll(0):
            pass
        if not self._stragglers.are_ruled_out():
            log.warning("a request of the last commit went unanswered: taking a new producer id")
            self._new_producer()
        return self._written_up_to

    def _transact(
        self, records: list[Record], rows: Changes, batch: Transaction, generation: Any
    ) -> bool:
        """False if only deleted inputs had offsets, so that nothing could be committed.

        That takes a worker with no partition of the service's own topics. It has no rows, and its
        records are only those of the deleted inputs, on their way to their runs.
        """
        offsets = batch.offsets
        while True:
            try:
                self._write(records, rows)
                # As late as can be: Kafka's refusal of a deleted topic's offset takes the whole
                # of the transaction's timeout, because librdkafka keeps trying.
                deleted = self._topic_ids.deleted_among(offsets)
                offsets = {p: offset for p, offset in offsets.items() if p.topic not in deleted}
                if offsets and self._send_offsets(offsets, batch, generation):
                    # 4. All of it, or none.
                    self._producer.commit_transaction(self._step_seconds)
                    return True
            except Exception as error:
                self._abort()
                if isinstance(error, KafkaException) and is_denial(error.args[0]):
                    raise self._denial(error.args[0], records) from None
                raise
            # No commit was asked for, so this transaction can only abort, and memory still holds.
            self._abort()
            self._new_producer()
            if not offsets:
                return False

    def _write(self, records: list[Record], rows: Changes) -> None:
        # 2. Rows and records.
        self._producer.begin_transaction()
        for record in records:
            self._produce(record)
        self._written_up_to = {}
        by_part: defaultdict[Part, list[tuple[str, bytes | None]]] = defaultdict(list)
        for (changelog, number, key), value in rows.items():
            by_part[changelog, number].append((key, value))
        for part, changes in by_part.items():
            topic, number = self._topic(part[0]), part[1]
            *others, (last_key, last_value) = changes
            for key, value in others:
                try:  # most of a batch is rows, so they take the shortest way
                    self._producer.produce(topic, value, key, number)
                except (BufferError, KafkaException):
                    self._produce(Record(topic, number, key.encode(), value))
            last = Record(topic, number, last_key.encode(), last_value)
            self._produce(last, partial(self._note_end, part))

    def _send_offsets(self, offsets: dict[Place, int], batch: Transaction, generation: Any) -> bool:
        """False if they were refused, and one is of an input that has just been deleted."""
        # 3. The fence: the broker refuses offsets from an earlier generation of the group.
        floor_of = {
            Place(self._topic("replies"), number): at for number, at in batch.floors.items()
        }
        labelled = [
            TopicPartition(
                *place,
                offset,
                self._topic_ids.label(
                    place.topic, floor_of.get(place, 0), batch.ahead.get(place, "")
                ),
            )
            for place, offset in offsets.items()
        ]
        try:
            self._producer.send_offsets_to_transaction(labelled, generation, self._step_seconds)
        except KafkaException:
            if self._topic_ids.deleted_among(offsets):
                return False
            raise
        return True

    def _abort(self) -> None:
        with suppress(KafkaException):  # so that readers need not wait for its timeout
            self._producer.abort_transaction(_ABORT_SECONDS)

    @property
    def _step_seconds(self) -> float:
        return max(_STEP_SECONDS, self._timeout)

    def _new_producer(self, transactional_id: str | None = None) -> None:
        """By default with a transactional id of its own, which no earlier request names."""
        self.transactional_id = transactional_id or self._clients.new_transactional_id()
        self._stragglers = Stragglers(self._clients.settings.properties)
        forced = self._stragglers.properties | {
            "transactional.id": self.transactional_id,
            "transaction.timeout.ms": round(self._timeout * 1000),
        }
        self._producer = begin_transactions(self._clients, _STEP_SECONDS * 2, **forced)
        if self.is_abandoned:  # the fence may have gone to the id before this one
            raise BrokerUnreachable("the commit was abandoned")

    def serve_log(self) -> None:
        self._producer.poll(0)

    def close(self) -> None:
        del self._producer

    def _denial(self, error: KafkaError, records: list[Record]) -> SetupError:
        """Kafka does not say which topic it was."""
        topic = self._destinations.forbidden({self._topic("state"), *(r.topic for r in records)})
        return denied(f"Write topic {topic}" if topic else f"commit ({error.str()})")

    def _produce(self, record: Record, on_delivery: Any = None) -> None:
        deadline = None
        while True:
            try:
                return produce(self._producer, record, on_delivery)
            except BufferError:
                deadline = deadline or time.monotonic() + self._step_seconds
                if time.monotonic() > deadline:
                    raise
                self._producer.poll(0.05)

    def _note_end(self, part: Part, error: KafkaError | None, message: Message) -> None:
        offset = message.offset()  # a retried write may come back without one
        if error is None and offset is not None and offset >= 0:
            self._written_up_to[part] = offset + 1
