"""The callee's side of a call, common to agents and workflows: repeats, replies and expiry.

An id has one row, from its acceptance until the duplicate window after its end. A request that
finds the row joins the work or gets its outcome. Only a later try at failed work runs again.
Without that, every redelivery and every caller's retry would be new work.
"""

from dataclasses import dataclass, fields, replace

from callmesh.core.serving.early import Early
from callmesh.core.serving.ownership import Ownership
from callmesh.core.serving.schedules import end_of_tick
from callmesh.core.state.ages import Age
from callmesh.core.state.carriers import Loose
from callmesh.core.state.observations import Ended
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.young_rows import ENVELOPE_BYTES
from callmesh.protocol.headers import ReplyAddress, trace_headers
from callmesh.protocol.letters import FailedCall
from callmesh.protocol.limits import MAX_REPLY_ADDRESSES
from callmesh.protocol.messages import (
    AgentEvent,
    Attempted,
    Cancel,
    Failure,
    Idle,
    Outcome,
    Reply,
    Request,
)
from callmesh.protocol.records import Record
from callmesh.protocol.rows import JobRow, RunRow, WorkRow

# Someone chose these endings, so nobody needs to look into them.
_CHOSEN = ("cancelled", "denied")


@dataclass(slots=True)
class Arrival:
    """A request, with what its headers said."""

    request: Request
    address: ReplyAddress | None
    traceparent: str | None
    age: Age = "oldest"


class RequestLog:
    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._world = state.world
        self.early = Early(state)
        self.ownership = Ownership(state)

    def save_accepted(self, key: str, row: RunRow | JobRow, *, is_new: bool) -> int:
        """Returns about how big the row is."""
        if not is_new or row.request.key is not None:  # a key's queue is an index
            return self._state.put(key, row)
        size = ENVELOPE_BYTES + len(row.request.input_json.text)
        self._state.table.add(key, row, size)
        return size

    def save_ended(self, key: str, row: RunRow | JobRow) -> None:
        if row.outcome is None or row.outcome.failure is not None:
            self._state.put(key, row)
        else:
            self._state.table.update(key, row, ENVELOPE_BYTES + len(row.outcome.output_json.text))

    def announce(self, request: Request, *, eager: bool = False) -> None:
        """Tells of work that was accepted. A run reports the calls that it makes itself."""
        self.early.acknowledge(request)
        if request.parent is None:
            workflow = self._world.service._newest(request.capability)
            shown = request.input_for_events(workflow.redact if workflow else None)
            self._world.called(request, shown, eager=eager)

    def repeat(self, key: str, row: RunRow | JobRow, arrival: Arrival) -> bool:
        """Handles a request that is known already. True if it is a new try at failed work."""
        request, address = arrival.request, arrival.address
        later = request.turn > row.request.turn
        if row.outcome is not None and row.outcome.failure is not None and later:
            return True
        self._world.count("repeated_requests", request.capability)
        if request.schedule and not row.request.schedule:  # someone has used its tick's id
            row.request = replace(row.request, schedule=request.schedule)
            self._state.put(key, row)
        if row.outcome is not None:
            self.reply(row.request, row.outcome, [address] if address else [], row.traceparent)
            return False
        if address and address not in row.reply_to:
            if len(row.reply_to) >= MAX_REPLY_ADDRESSES:
                message = f"more than {MAX_REPLY_ADDRESSES} callers wait for this call"
                self.refuse(arrival, Failure(kind="limit", message=message))
                return False
            row.reply_to.append(address)
        elif not later:
            return False
        if later:
            revision, attempt, waits = request.turn
            row.request = replace(row.request, revision=revision, attempt=attempt, waits=waits)
        self._state.put(key, row)
        return False

    def settle(
        self,
        row: WorkRow,
        outcome: Outcome,
        failures: list[Failure],
        *,
        eager: bool = False,
        events: list[AgentEvent] | None = None,
    ) -> Outcome:
        """Tells everyone how the work ended, and puts that in its row for the caller to store."""
        request, failure = row.request, outcome.failure
        if request.parent is None:
            # A run dead-letters its own calls, and a ticket's failure is in its result.
            unreported = failure and not failure.dead_lettered and failure.kind not in _CHOSEN
            if failure and unreported and request.source is None:
                self._dead_letter(row, failure, failures, outcome.traceback)
                failure = failure.model_copy(update={"dead_lettered": True})
                outcome, eager = replace(outcome, failure=failure), False
            shown = None if failure else request.output_for_events(outcome.output_json)
            self._world.ended(request, shown, failure, outcome.usage, eager=eager)
        self.reply(request, outcome, row.reply_to, row.traceparent, eager=eager, events=events)
        is_run = isinstance(row, RunRow)
        self._world.observe(
            Ended("run" if is_run else "agent", row, row.tried_at, self._world.now, outcome)
        )
        row.outcome, row.ended_at, row.reply_to = outcome, self._world.now, []
        row.idle = False
        return outcome

    def report_idle(self, key: str, row: RunRow | JobRow, idle: bool) -> None:
        """Tells a calling run, which then need not count this call as work under way."""
        if row.idle == idle or row.request.parent is None:
            return
        row.idle, row.idle_number = idle, (row.idle_number or 0) + 1
        # The caller keeps the time, and may now stop its clock.
        row.request = replace(row.request, deadline=None)
        self._state.put(key, row)
        attempt = {each.name: getattr(row.request, each.name) for each in fields(Attempted)}
        name = row.request.call_id.encode()
        value = Idle(**attempt, idle=idle, number=row.idle_number).encode()
        for address in row.reply_to:
            if self._world.topics.split(address.topic):
                self._world.effects.records.append(
                    Record(address.topic, address.partition, name, value, address.reply_headers())
                )

    def refuse(self, arrival: Arrival, failure: Failure) -> None:
        addresses = [arrival.address] if arrival.address else []
        self.reply(arrival.request, Outcome(failure=failure), addresses, arrival.traceparent)

    def reply(
        self,
        request: Request,
        outcome: Outcome,
        addresses: list[ReplyAddress],
        traceparent: str | None,
        *,
        eager: bool = False,
        events: list[AgentEvent] | None = None,
    ) -> None:
        if ended := end_of_tick(self._world.topics, request, outcome.status):
            self._world.effects.records.append(ended)
        if not addresses:
            return
        effects = self._world.effects
        key, value = request.call_id.encode(), Reply.to(request, outcome, events).encode()
        # Unless its events have gone ahead, in messages that it must not overtake.
        kind = Loose if eager and (events or not request.is_early) else Record
        for address in addresses:
            headers = [*address.reply_headers(), *trace_headers(traceparent)]
            record = kind(address.topic, address.partition, key, value, headers)
            if not self._world.topics.is_reply_topic(address.topic):
                effects.outside_replies.append(record)
            else:
                (effects.eager if eager else effects.records).append(record)

    def _dead_letter(
        self, row: WorkRow, failure: Failure, failures: list[Failure], traceback: str | None
    ) -> None:
        request = row.request
        topic = self._world.topics.of(self._world.service.name, "requests")
        headers = trace_headers(row.traceparent)
        key = request.call_id.encode()
        record = Record(topic, self._state.partition, key, request.encode(), headers)
        about = FailedCall(call_id=request.call_id, root=request.root_id, failures=failures)
        self._world.give_up(request, failure, about, record, traceback)


def cancelled(cancel: Cancel, *, may_have_happened: bool) -> Failure:
    return Failure(kind="cancelled", message=cancel.reason, may_have_happened=may_have_happened)
