"""What is written in place of a record that has nowhere to go. Nothing is only dropped.

A run's request becomes a failed reply to that run, so its retries, fallbacks and holds apply as
after any failure. Everything else becomes a dead letter.
"""

from typing import NamedTuple

from callmesh.core.serving.schedules import end_of_tick
from callmesh.core.state.world import Layout
from callmesh.protocol.headers import reply_address
from callmesh.protocol.letters import DeadLetter, FailedCall
from callmesh.protocol.messages import (
    Addressed,
    Failure,
    Outcome,
    Reply,
    Request,
    message_in,
    secret_fields_in,
)
from callmesh.protocol.names import digest
from callmesh.protocol.records import Record


class Substitute(NamedTuple):
    record: Record
    letter: DeadLetter | None = None
    to_schedule: Record | None = None  # or it would wait for ever for that tick's call to end

    @property
    def records(self) -> list[Record]:
        return [self.record, self.to_schedule] if self.to_schedule else [self.record]


def substitute_for(
    record: Record, why: str, service: str, layout: Layout, now: float, number: int
) -> Substitute:
    """`number` tells apart the letters of records that are alike, and are sent together."""
    message = message_in(record.value)
    if isinstance(message, Request) and message.parent and (address := reply_address(record)):
        failure = Failure(
            kind="unavailable",
            message=f"the request could not be sent: {why}",
            retryable=True,
            may_have_happened=False,
        )
        value = Reply.to(message, Outcome(failure=failure)).encode()
        headers = address.reply_headers()
        return Substitute(Record(address.topic, address.partition, record.key, value, headers))
    letter = DeadLetter(
        id=digest(service, layout.worker_id, now, number),
        at=now,
        service=service,
        capability=message.capability if isinstance(message, Addressed) else None,
        failure=Failure(
            kind="undeliverable",
            message=f"the {message.type if message else 'record'} could not be sent: {why}",
            may_have_happened=isinstance(message, Reply),
        ),
        secret_fields=secret_fields_in(message) or None,
        topic=record.topic,
        partition=record.partition,
    )
    to_schedule = None
    if isinstance(message, Request):
        if message.schedule and message.schedule.service == service:
            to_schedule = end_of_tick(layout.topics, message, "failed")
        # A detached call. It was never sent, so a redrive makes it afresh, to whoever serves it.
        letter.call = FailedCall(call_id=message.call_id, root=message.root_id)
        letter.topic = letter.partition = None
    dead = letter.record(layout.topics.dlq, record, layout.max_letter_bytes)
    return Substitute(dead, letter, to_schedule)
