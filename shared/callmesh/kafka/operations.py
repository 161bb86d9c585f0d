"""Writes for an operator, in transactions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.kafka.clients import Clients, begin_transactions, produce
from callmesh.kafka.refusals import refusal_of
from callmesh.protocol.records import Place, Record

_STEP_SECONDS = 30.0
_MAX_GROUPS = 10_000
_MAX_TRANSACTION_BYTES = 4_000_000
# A broker gives the last two if the id is taken during the commit itself.
_FENCED = (
    *(KafkaError._FENCED, KafkaError.PRODUCER_FENCED, KafkaError.INVALID_PRODUCER_EPOCH),
    *(KafkaError.INVALID_TXN_STATE, KafkaError.UNKNOWN),
)


class Fenced(SetupError):
    """Another writer has taken the transactional id."""


class Group(NamedTuple):
    records: Sequence[Record]
    offsets: Mapping[Place, tuple[int, str]] = {}  # of the clients' own group, with their metadata


def send_atomically(clients: Clients, groups: Sequence[Sequence[Record]]) -> None:
    write_in_groups(clients, map(Group, groups))


def write_in_groups(
    clients: Clients, groups: Iterable[Group], transactional_id: str | None = None
) -> int:
    """Each group is written whole or not at all, so an interrupted command can be repeated.

    `groups` is read only once the transactional id has been taken. Returns how many there were.
    """
    producer, count = None, 0
    try:
        named = {"transactional.id": transactional_id} if transactional_id else {}
        producer = begin_transactions(clients, _STEP_SECONDS, **named)
        for batch in _batches(groups):
            producer.begin_transaction()
            for record in (record for group in batch for record in group.records):
                produce(producer, clients.storage.cipher.seal(record))
            if offsets := {p: commit for group in batch for p, commit in group.offsets.items()}:
                with closing(clients.reader(lasting=False)) as outsider:
                    wanted = [TopicPartition(*place, *commit) for place, commit in offsets.items()]
                    group_id = outsider.consumer_group_metadata()
                producer.send_offsets_to_transaction(wanted, group_id, _STEP_SECONDS)
            producer.commit_transaction(_STEP_SECONDS)
            count += len(batch)
    except KafkaException as error:
        with suppress(KafkaException):
            if producer is not None:
                producer.abort_transaction(2)
        cause: KafkaError = error.args[0]
        if transactional_id and cause.code() in _FENCED:
            raise Fenced(f"another writer has interrupted this one: {cause.str()}") from None
        kind = BrokerUnreachable if cause.retriable() else SetupError
        raise refusal_of(cause) or kind(f"Kafka did not take the records: {cause.str()}") from None
    return count


def _batches(groups: Iterable[Group]) -> Iterator[list[Group]]:
    """Each is made before its transaction begins, as making it can take longer than that may."""
    batch, size = [], 0
    for group in groups:
        batch.append(group)
        size += sum(record.size for record in group.records)
        if size >= _MAX_TRANSACTION_BYTES or len(batch) >= _MAX_GROUPS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
