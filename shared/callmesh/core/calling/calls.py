"""The caller's side of a call: routing, timeouts, retries, fallbacks and holds.

A call ends once. Its row is written in the transaction that sends its request, and deleted in the
one that gives its run the outcome, so a late or repeated reply finds no call. A failure counts only
if it answers the attempt that is out: an older one would use up a retry that is still running.

All of this is below the journal. A run sees only how each call ends, so these policies can change
under open runs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from callmesh.core.calling.breakers import Breakers
from callmesh.core.calling.budgets import Budgets, ends_at, scopes_for, share_in, used_up
from callmesh.core.calling.fallbacks import Fallbacks
from callmesh.core.calling.open_calls import OpenCalls, call_key
from callmesh.core.calling.retries import final_failure, next_turn, note_failure, timed_out
from callmesh.core.calling.routes import (
    MISROUTED,
    LocalAgents,
    delay_of,
    is_travelling,
    report_unserved,
    request_record,
)
from callmesh.core.calling.sending import Sending, answers
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.observations import Ended
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.timers import TimerId
from callmesh.core.workflow.commands import RunId, StartCall, run_of
from callmesh.protocol.base import add_usage
from callmesh.protocol.budget import Budget
from callmesh.protocol.letters import FailedCall
from callmesh.protocol.lifecycles import CALL, CallMove
from callmesh.protocol.messages import (
    AgentEvent,
    Attempted,
    Failure,
    Idle,
    Outcome,
    Release,
    Reply,
    Request,
    Steering,
)
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import (
    CallEnded,
    CallRow,
    Delayed,
    RunRow,
    Tries,
)
from callmesh.protocol.status import held_letters
from callmesh.protocol.values import Json
from callmesh.workflow_context import DefaultTimeout

# A workflow whose budget has run out of time gets this long to return its best work.
_LAST_WORD_SECONDS = 10.0
_CLOCKS = "call deadline", "budget deadline"
_TIMERS = *_CLOCKS, "retry", "delay", "reroute"
_SUCCESS = Outcome()
# Someone chose these, so nobody needs to look into them.
_NO_LETTER = ("cancelled", "budget", "denied")


class Calls:
    """The open calls of one partition's runs."""

    def __init__(
        self,
        state: PartitionState,
        breakers: Breakers,
        local: LocalAgents,
        on_entry: Callable[[RunId, CallEnded | Delayed], None],
        on_wait_changed: Callable[[RunId], None],
        is_paused: Callable[[RunId], bool],
    ) -> None:
        self.open = OpenCalls(state)
        self.budgets = Budgets(state, self._send)
        self._state = state
        self._world = state.world
        self._breakers = breakers
        self._local = local
        self._on_entry = on_entry
        self._on_wait_changed = on_wait_changed
        self._sending = Sending(state, local, is_paused)
        self._fallbacks = Fallbacks(state.world.directory, breakers)
        self._told_unserved: dict[str, str] = {}  # the capability last named, by open call

    def tell_children(self, run: RunId, message: Steering) -> None:
        """Sends a copy to each workflow that the run is waiting for."""
        for call in self.open.of(run):
            self._sending.tell_child(call, message)

    def start(self, run: RunRow, traceparent: str, command: StartCall, *, may_hurry: bool) -> None:
        """With `may_hurry`, a read-only callee need not wait for the commit."""
        world, name, timeout = self._world, command.choices[0], command.timeout
        request = Request(
            data_key=run.request.data_key,
            capability=name,
            call_id=command.call_id,
            revision=run.revision,
            root=run.request.root_id,
            parent=run.request.call_id,
            depth=run.request.depth + 1,
            deadline=None if timeout is None else world.now + timeout,
            spent=command.spent or None,
            secrets=world.secret_fields_of(name, command.secrets),
            priority=command.priority or run.request.inherited_priority,
        )
        request.input_json = command.input
        call = CallRow(
            workflow=run.request.capability,
            request=request,
            traceparent=traceparent,
            started_at=world.now,
            retry=command.retry,
            timeout=None if timeout is None else float(timeout),
            patient=isinstance(timeout, DefaultTimeout),
            watched=command.watched,
            choices=command.choices,
            tries=Tries(may_have_happened=command.again),
        )
        if command.blocks or run.request.budget:
            call.scopes, call.share = scopes_for(run, command.blocks), share_in(command.blocks)
        server = None if call.scopes or command.paced else self._fallbacks.ready_server(call)
        if server and server.read_only and may_hurry and not command.again:
            self._sending.make_early(request)
        shown = request.input_for_events()
        world.called(request, shown, previewed=command.previewed, whole=command.shown_whole)
        self._track(call)
        if server:
            self._go_out(call, server)
            self.open.save_new(call)
            self._watch(call)
        elif command.paced:
            self._save(call, "look for a server")
            self._retry_at(call, AT_ONCE)
        else:
            self._dispatch(call)

    def restore(self, call: CallRow, size: int) -> None:
        self._track(call, self._state.late_replies_until if is_travelling(call) else 0.0)
        self.open.note_size(call, size)
        self.budgets.restore_reservation(call)
        self._watch(call)
        if call.local:
            self._local.restore(call, call.local)
        if call.state == "unrouted":
            self._told_unserved[call.request.call_id] = call.request.capability
        if call.state == "sent":  # its service may have fallen silent before the partition came
            self._reroute_at(call, self._world.now)
        elif call.state != "held":
            self._retry_at(call, call.tries.retry_at or self._world.now)

    def can_leave_memory(self, run: RunId) -> bool:
        """Whether only a message or a deadline can change them, and no change in the registry."""
        return all(
            not call.watched
            and (call.state == "held" or (call.idle and not self._fallbacks.remaining(call)))
            for call in self.open.of(run)
        )

    def deadlines_of(self, run: RunId) -> list[TimerId]:
        calls, partition = self.open.of(run), self._state.partition
        return [(partition, kind, call.request.call_id) for call in calls for kind in _CLOCKS]

    def unload(self, run: RunId) -> None:
        """Leaves the run's calls to their rows."""
        for call in list(self.open.of(run)):
            self._forget(call)
        self.budgets.unload(run)

    def cancel(self, call_id: str, reason: str) -> None:
        if call := self.open.get(call_id):
            self._cancel_attempt(call, reason)
            failure = Failure(kind="cancelled", message=reason)
            self._close(call, failure)
            self._world.event("ended", call.request, failure=failure)

    def cancel_all(self, run: RunId) -> None:
        for call in list(self.open.of(run)):
            self.cancel(call.request.call_id, "the calling run ended")

    def drop(self) -> None:
        for call in self.open:
            self._stop_waiting(call)

    def on_reply(self, reply: Reply) -> None:
        call = self.open.get(reply.call_id)
        if call is None or not answers(reply, call):
            self._world.count("late_replies", reply.capability)
            if reply.has_steps:
                self._sending.tell_callee(reply.capability, reply.call_id, reply.early_digest)
            return
        if reply.has_steps and reply.capability not in (call.steps or ()):
            call.steps = (call.steps or {}) | {reply.capability: "there"}
            self._save(call)
        if reply.early_events:
            self.on_events(reply, reply.early_events)
        if reply.turn == call.request.turn and call.state == "sent" and not call.local:
            self.on_outcome(call, reply, is_local=False)
        elif reply.failure is None:
            # Work that got done is good, whichever attempt did it.
            self._cancel_attempt(call, "an earlier attempt succeeded")
            self._succeed(call, reply, reply.capability)
        else:
            self._world.count("late_replies", reply.capability)

    def on_events(self, attempt: Attempted, events: list[AgentEvent]) -> None:
        """Of the handler that has an early request. They join the call's own in the transaction."""
        call = self.open.get(attempt.call_id)
        if call and attempt.early_digest == call.request.early_digest:
            server = self._world.directory.find(attempt.capability)
            service = server.service if server and not call.local else self._world.service.name
            self._world.relay(call.request, attempt, service, events)

    def on_outcome(self, call: CallRow, outcome: Outcome, *, is_local: bool) -> None:
        """Of the attempt that is out."""
        failure = outcome.failure
        if failure is None:
            self._succeed(call, outcome, call.request.capability)
        elif failure.kind == MISROUTED and (call.request.is_early or is_local):
            self.budgets.settle(call, outcome)
            call.tries.may_have_happened |= failure.may_have_happened
            call.request = next_turn(call.request, failure)
            self._dispatch(call)
        else:
            self._on_failure(call, outcome, failure)

    def _succeed(self, call: CallRow, outcome: Outcome, callee: str) -> None:
        self._breakers[callee].note_outcome(None)
        if call.scopes:
            self.budgets.settle(call, outcome)
        if outcome.usage:
            call.tries.usage = add_usage(call.tries.usage, outcome.usage)
        self._end(call, outcome.output_json, None)

    def on_idle(self, message: Idle) -> None:
        call = self.open.get(message.call_id)
        if not call or call.state != "sent" or message.turn != call.request.turn:
            return
        # A late "no longer idle" would give the run a place that its callee may be waiting for.
        if message.number is None or message.number > (call.idle_number or 0):
            self._set_idle(call, message.idle, message.number)
            self._save(call)

    def is_held_for(self, release: Release) -> bool:
        call = self.open.get(release.call_id)
        return call is not None and release.letter_id in held_letters([call])

    def on_release(self, release: Release) -> None:
        """A call that is redriven then waits for `send_redriven`."""
        call = self.open.get(release.call_id)
        if call and release.action == "discard":
            failure = final_failure(call.tries, call.tries.failures[-1])
            self._end(call, None, failure.model_copy(update={"dead_lettered": True}))
        elif call:
            call.redriven = True
            self._save(call)

    def send_redriven(self, run: RunId) -> None:
        for call in [call for call in self.open.of(run) if call.redriven]:
            self._world.pace(
                (self._state.partition, "retry", call.request.call_id), partial(self._redrive, call)
            )

    def _redrive(self, call: CallRow) -> None:
        call.redriven = None
        self._restart_clock(call)
        call.letter_id, call.state = None, CALL.after(call.state, "be redriven")
        if call.tries.failures[-1].kind == "budget":
            call.scopes = []  # the operator has overruled it
        self._switch_to(call, call.choices[0])
        self._track(call)
        self._dispatch(call)
        self._on_wait_changed(run_of(call))

    def on_directory_change(self) -> None:
        for call in self.open:
            self._watch(call)
            self._reroute_at(call, AT_ONCE)

    def _reroute_at(self, call: CallRow, when: float) -> None:
        if self._can_move(call):
            reroute = partial(self._reroute, call)
            self._state.set_timer("reroute", call.request.call_id, when, reroute)

    def _can_move(self, call: CallRow) -> bool:
        if call.state == "unrouted" and self._world.directory.open_for_calls(
            call.request.capability
        ):
            return True
        return call.state != "held" and self._fallbacks.is_abandoned(call)

    def _reroute(self, call: CallRow) -> None:
        if self._can_move(call):
            self._cancel_attempt(call, "moved to a fallback")
            call.request = next_turn(call.request) if call.state == "sent" else call.request
            self._dispatch(call)

    # Sending.

    def _dispatch(self, call: CallRow) -> None:
        self._stop_waiting(call)
        self._tell_if_unserved(call)
        if not self._fallbacks.is_usable(call.request.capability) and (
            other := self._fallbacks.first_usable(call)
        ):
            why = f"{call.request.capability} is not available; trying {other}"
            self._world.event("retrying", call.request, text=why)
            self._switch_to(call, other)
        breaker = self._breakers[call.request.capability]
        if call.state == "unavailable" and breaker.is_open:
            breaker.wait(call.request.call_id, partial(self._send, call))
        else:
            self._send(call)

    def _tell_if_unserved(self, call: CallRow) -> None:
        request = call.request
        if self._world.directory.find(request.capability) is None:
            is_new = self._told_unserved.get(request.call_id) != request.capability
            self._told_unserved[request.call_id] = request.capability
            # With a fallback it does not wait, and the move has an event of its own.
            report_unserved(
                self._world, request, event=is_new and not self._fallbacks.first_usable(call)
            )

    def _send(self, call: CallRow) -> None:
        request = call.request
        server = self._world.directory.open_for_calls(request.capability)
        call.tries.retry_at = None
        if server is None:
            self.budgets.leave_queue(call)
            self._save(call, "look for a server")
            return
        if call.scopes and not self._fund(call, server):
            return
        self._go_out(call, server)
        self._save(call)

    def _go_out(self, call: CallRow, server: Registration) -> None:
        self._breakers[call.request.capability].note_request()
        call.state = CALL.after(call.state, "go out")
        self._sending.send(call, server)

    def _fund(self, call: CallRow, server: Registration) -> bool:
        grant = self.budgets.reserve(call, server)
        if isinstance(grant, Budget):
            return True
        if call.state != "unfunded":
            self._save(call, "wait for budget")
        if grant is not None:
            self.budgets.leave_queue(call)
            # By a timer: the run may be in the middle of the step that made this call.
            refuse = partial(self._stop_for_budget, call, grant)
            self._state.set_timer("retry", call.request.call_id, self._world.now, refuse)
        return False

    def _cancel_attempt(self, call: CallRow, reason: str) -> None:
        """Cancels the attempt that is out, if there is one."""
        if call.state != "sent" or call.route is None:
            return
        call.tries.may_have_happened = True
        self._set_idle(call, False)
        self.budgets.settle(call, None)
        self._sending.cancel(call, call.route, reason)

    def _switch_to(self, call: CallRow, capability: str) -> None:
        call.request = replace(call.request, capability=capability, tenant=None)
        call.tries.used, call.route = 0, None
        call.state = CALL.after(call.state, "look for a server")

    # Failing.

    def _on_failure(self, call: CallRow, reply: Outcome, failure: Failure) -> None:
        breaker = self._breakers[call.request.capability]
        breaker.note_outcome(failure)
        self._set_idle(call, False)
        self.budgets.settle(call, reply)
        note_failure(call.tries, call.retry, call.request, failure, reply.usage, self._world.now)
        call.tries.traceback = reply.traceback or call.tries.traceback
        retry_at, fallbacks = call.tries.retry_at, self._fallbacks.remaining(call)
        if retry_at is None and not (failure.retryable and fallbacks):
            self._give_up(call, failure)
            return
        self._world.count(
            "retries" if failure.retry_after is None else "waits", call.request.capability
        )
        self._world.event("retrying", call.request, failure=failure)
        call.request = next_turn(call.request, failure)
        if retry_at is None:
            self._switch_to(call, fallbacks[0])
            self._dispatch(call)
        elif breaker.refuses and self._fallbacks.first_usable(call):
            self._dispatch(call)
        else:
            self._save(call, "back off" if failure.retry_after is None else "wait")
            self._retry_at(call, retry_at)

    def _on_deadline(self, call: CallRow) -> None:
        name = call.request.capability
        why = f"{name} gave no answer within {call.timeout:g} s"
        if call.state == "unrouted":
            state = "is paused" if name in self._world.directory.paused else "has no service"
            why = f"{name} {state}, and {call.timeout:g} s have passed"
            why += self._world.directory.suggestion(name)
        elif call.state == "unfunded":
            why = f"{name} was not called in {call.timeout:g} s, as other calls held the budget"
        self._world.count("timeouts", name)
        self._cancel_attempt(call, why)
        failure = timed_out(call.tries, why, may_have_happened=call.tries.may_have_happened)
        if call.state == "sent":
            self._breakers[name].note_outcome(failure)
        note_failure(call.tries, call.retry, call.request, failure, {}, self._world.now)
        self._give_up(call, failure)

    def _on_budget_deadline(self, call: CallRow, until: float) -> None:
        is_workflow = call.state == "sent" and call.route and call.route.workflow
        if is_workflow and self._world.now < (last := until + _LAST_WORD_SECONDS):
            again = partial(self._on_budget_deadline, call, until)
            self._state.set_timer("budget deadline", call.request.call_id, last, again)
        else:
            self._stop_for_budget(call, used_up("seconds"))

    def _stop_for_budget(self, call: CallRow, failure: Failure) -> None:
        self._cancel_attempt(call, failure.message)
        note_failure(call.tries, call.retry, call.request, failure, {}, self._world.now)
        self._give_up(call, failure)

    def _give_up(self, call: CallRow, last: Failure) -> None:
        failure, hold = final_failure(call.tries, last), call.retry.on_exhausted == "hold"
        # One cause, one letter, however many runs it fails on its way up.
        if hold or not (failure.dead_lettered or failure.kind in _NO_LETTER):
            about = FailedCall(
                call_id=call.request.call_id,
                root=call.request.root_id,
                run_id=call.request.parent,
                run_partition=self._state.partition,
                held=hold,
                failures=call.tries.failures,
            )
            record = request_record(self._state, call)
            trace = call.tries.traceback
            call.letter_id = self._world.give_up(call.request, failure, about, record, trace)
            failure.dead_lettered = True
        if not hold:
            self._end(call, None, failure)
            return
        self._world.event("held", call.request, failure=failure)
        call.request = next_turn(call.request)
        self._stop_waiting(call)
        self._stop_clocks(call)
        self._save(call, "be held")
        self._on_wait_changed(run_of(call))

    # Waiting.

    def _set_idle(self, call: CallRow, idle: bool, number: int | None = None) -> None:
        call.idle_number = number
        if call.idle == idle:
            return
        call.idle = idle
        if call.patient:
            self._restart_clock(call)
            self._track(call)
        self._on_wait_changed(run_of(call))

    def _restart_clock(self, call: CallRow) -> None:
        seconds = None if call.idle else call.timeout
        deadline = None if seconds is None else self._world.now + seconds
        call.request = replace(call.request, deadline=deadline)

    def _watch(self, call: CallRow) -> None:
        if call.watched:
            # By a timer: the run may be in the middle of the step that made this call.
            report = partial(self._report_delay, call)
            self._state.set_timer("delay", call.request.call_id, self._world.now, report)

    def _report_delay(self, call: CallRow) -> None:
        if delay := delay_of(call, self._world.directory):
            call.watched = False
            self._save(call)
            self._on_entry(run_of(call), delay)

    # Bookkeeping.

    def _end(self, call: CallRow, output: Json | None, failure: Failure | None) -> None:
        self._close(call, failure)
        usage = call.tries.usage
        request = call.request  # its service may have registered since the call began
        request.secrets = self._world.secret_fields_of(request.capability, request.secrets)
        self._world.ended(request, output and request.output_for_events(output), failure, usage)
        ended = CallEnded(call_id=request.call_id, failure=failure, usage=usage)
        if output:
            ended.output_json = output
        self._on_entry(run_of(call), ended)

    def _track(self, call: CallRow, not_before: float = 0.0) -> None:
        call_id, deadline = call.request.call_id, call.request.deadline
        self.open.add(call)
        if call.state != "held":
            on_deadline = partial(self._on_deadline, call)
            self._state.set_timer(
                "call deadline", call_id, deadline and max(deadline, not_before), on_deadline
            )
            if call.scopes and (until := ends_at(call)) is not None:
                on_deadline = partial(self._on_budget_deadline, call, until)
                self._state.set_timer("budget deadline", call_id, until, on_deadline)

    def _stop_clocks(self, call: CallRow) -> None:
        self._state.clear_timers(_CLOCKS, call.request.call_id)

    def _retry_at(self, call: CallRow, when: float) -> None:
        self._state.set_timer("retry", call.request.call_id, when, partial(self._dispatch, call))

    def _stop_waiting(self, call: CallRow) -> None:
        self._state.clear_timer("retry", call.request.call_id)
        self._breakers[call.request.capability].forget(call.request.call_id)
        self.budgets.leave_queue(call)

    def _save(self, call: CallRow, move: CallMove | None = None) -> None:
        if move is not None:
            call.state = CALL.after(call.state, move)
        self.open.save(call)
        self._watch(call)

    def _close(self, call: CallRow, failure: Failure | None) -> None:
        route = call.route
        topic = self._world.topics.of(route.service, route.lane) if route else None
        outcome = Outcome(failure=failure) if failure else _SUCCESS
        self._world.observe(Ended("call", call, call.started_at, self._world.now, outcome, topic))
        self._forget(call)
        self._state.table.delete(call_key(call.request.call_id))
        if call.steps:
            self._sending.drop_steps(call)
        if call.moved_from:
            self._sending.tell_former_homes(call.request, call.moved_from)

    def _forget(self, call: CallRow) -> None:
        call_id = call.request.call_id
        if call.state != "sent":
            self._stop_waiting(call)
        self._state.clear_timers(_TIMERS, call_id)
        self._told_unserved.pop(call_id, None)
        self.open.forget(call)
