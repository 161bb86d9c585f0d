"""A call as someone outside any run makes it: the client, the command line or a test."""

import uuid
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

from callmesh.call_blobs import CallBlobs
from callmesh.capability import Capability, as_capability
from callmesh.errors import AnswerRefused, CallFailed
from callmesh.protocol.any_size import read_any_size, write_any_size
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobLost, BlobStore, is_reference
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import (
    Addressed,
    Answer,
    AnswerTo,
    Failure,
    Outcome,
    QueryRun,
    Request,
    ScheduleAction,
    ScheduleCommand,
    Signal,
)
from callmesh.protocol.names import Topics
from callmesh.protocol.priority import Priority, priority_or_none
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Registration
from callmesh.protocol.retry import Retry
from callmesh.protocol.rows import QuestionRow
from callmesh.protocol.schedule import Schedule
from callmesh.protocol.value_types import ANY, ValueType, encode_untyped, holds_a_secret, type_for
from callmesh.protocol.values import BadValue, Json, check_id
from callmesh.workflow_context import check_timeout, start_time

Out = TypeVar("Out")


def new_id() -> str:
    return uuid.uuid4().hex[:24]


def new_request(
    capability: Capability[Any, Any],
    value: Any,
    call_id: str | None,
    timeout: float | None,
    retry: Retry | None,
    now: float,
    *,
    has_store: bool = False,
    priority: Priority | None = None,
    delay: float | None = None,
    at: datetime | None = None,
) -> Request:
    """With a store, call `save_value` before it is sent."""
    check_timeout(timeout)
    not_before = start_time(delay, at, now)
    if retry is not None and retry.on_exhausted == "hold":
        raise ValueError(
            "only a workflow can hold a call; a client's call can be redriven as it is"
        )
    call_id = new_id() if call_id is None else check_id("an id", call_id)
    try:
        written = capability._encode_input(value, has_store=has_store)
    except BadValue as error:
        raise refusal_of(capability, call_id, error) from None
    request = Request(
        capability=capability.name,
        call_id=call_id,
        deadline=None if timeout is None else (not_before or now) + timeout,
        retry=retry,
        priority=priority_or_none(priority),
        not_before=not_before,
        secrets=capability._secrets,
    )
    if isinstance(written, Big):
        request.input = written
    else:
        request.input_json = written
    return request


def refusal_of(capability: Capability[Any, Any], call_id: str, error: BadValue) -> CallFailed:
    """For an input that was never sent."""
    return CallFailed(
        str(error),
        capability=capability.name,
        call_id=call_id,
        kind=error.kind,
        may_have_happened=False,
    )


def new_signal(
    capability: str, run_id: str, name: str, value: Any, *, has_store: bool = False
) -> Signal:
    """With a store, call `save_value` before it is sent."""
    what = f"signal {name}"
    written = write_any_size(
        ANY, value, what, lambda: Json.of(encode_untyped(value, what)), has_store=has_store
    )
    return Signal(
        capability=capability,
        call_id=run_id,
        name=check_id("a signal's name", name),
        value=written if isinstance(written, Big) else written.data,
        secret=holds_a_secret(value) or None,
    )


def new_query(capability: str, run_id: str, name: str | None, answer_to: AnswerTo) -> QueryRun:
    name = None if name is None else check_id("a query's name", name)
    return QueryRun(capability=capability, call_id=run_id, name=name, answer_to=answer_to)


async def save_value(message: Addressed, store: BlobStore | None) -> None:
    """Puts a reference in place of a big one. It goes under the message's data key."""
    name = "input" if isinstance(message, Request) else "value"
    if store and isinstance(value := getattr(message, name, None), Big):
        setattr(message, name, (await store.save(value, message.data_key, {})).as_data())


async def load_output(outcome: Outcome, blobs: CallBlobs, what: str) -> Outcome:
    """For `output_of`. A blob that is lost makes it a failure."""
    if outcome.failure or not is_reference(outcome.output):
        return outcome
    loaded = Outcome()
    try:
        loaded.output_json = Json(await blobs.loaded(outcome.output_json, what), b"")
    except BlobLost as error:
        loaded.failure = Failure(kind=error.kind, message=str(error))
    return loaded


def _read(value_type: ValueType[Out], given: Json, what: str) -> Out:
    return read_any_size(value_type, given.data if type(given.data) is Big else given, what)


def request_record(
    topics: Topics, server: Registration, request: Request, address: ReplyAddress | None
) -> Record:
    return Record(
        topics.of(server.service, "requests"),
        server.partition_for(request.call_id),
        request.call_id.encode(),
        request.encode(),
        address.request_headers() if address else (),
    )


def new_answer(question: QuestionRow, value: Any, by: str, comment: str | None) -> Answer:
    try:
        data = encode_untyped(value, "the answer")
    except BadValue as error:
        raise AnswerRefused(str(error)) from None
    return Answer(
        data_key=question.data_key,
        capability=question.asker.capability,
        call_id=new_id(),
        question_id=question.id,
        value=data,
        by=check_id("who answers", by),
        comment=comment or None,
    )


def new_command(schedule: Schedule, action: ScheduleAction) -> ScheduleCommand:
    return ScheduleCommand(
        capability=schedule.capability,
        call_id=new_id(),
        name=schedule.name,
        action=action,
        schedule=schedule if action == "add" else None,
    )


def control_record(
    topics: Topics,
    service: str,
    partition: int,
    message: Addressed,
    address: ReplyAddress | None = None,
) -> Record:
    topic, headers = topics.of(service, "control"), address.request_headers() if address else ()
    return Record(topic, partition, message.call_id.encode(), message.encode(), headers)


def answer_in(reply: Outcome, capability: str, run_id: str, answer_type: Any) -> Any:
    """A run's answer to a signal or a query, or `CallFailed`."""

    def read(_: ValueType[Any], given: Json, __: str) -> Any:
        return type_for(answer_type).read(given, "the run's answer")

    try:
        return output_of(as_capability(capability), run_id, reply, read)
    except CallFailed as failed:  # the run itself may be well
        failed.args = (f"{capability} gave no answer ({failed.kind}): {failed.message}",)
        raise


def output_of(
    capability: Capability[Any, Out],
    call_id: str,
    outcome: Outcome,
    decode: Callable[[ValueType[Out], Json, str], Out] = _read,
) -> Out:
    """The output, or `CallFailed`."""
    if failure := outcome.failure:
        message, kind, happened = failure.message, failure.kind, failure.may_have_happened
    else:
        try:
            return decode(capability._output, outcome.output_json, capability._the_output)
        except BadValue as error:
            message, kind, happened = str(error), error.kind, True
    raise CallFailed(
        message, capability=capability.name, call_id=call_id, kind=kind, may_have_happened=happened
    )
