"""Ends a run.

Its result, its reply, the cancellation of its calls and the passing of its key are one step, and so
one transaction. Apart, a crash between them could publish a result twice, or leave a key held by a
run that has ended.
"""

from collections.abc import Callable
from functools import partial

from callmesh.core.runs.kept_steps import end_steps, move_steps
from callmesh.core.runs.parts import RunParts
from callmesh.core.runs.run import Run
from callmesh.core.workflow.commands import Ending
from callmesh.definitions import DEFAULT_MEMORY_TTL, Topic
from callmesh.protocol.erasure import data_key_headers
from callmesh.protocol.headers import trace_headers
from callmesh.protocol.messages import (
    Failure,
    Outcome,
    Result,
)
from callmesh.protocol.records import Record

_UNANSWERED = Failure(kind="ended", message="the run ended without answering")


class Closing:
    """`begin` is given the run that is next on the key."""

    def __init__(self, parts: RunParts, begin: Callable[[Run], None]) -> None:
        self._parts = parts
        self._state = parts.state
        self._world = parts.state.world
        self._begin = begin

    def fail(self, run: Run, failure: Failure) -> None:
        """Ends a run without its code."""
        failed_at = run.row.failed_at
        if failed_at is None and run.journal.length:
            failed_at = run.journal.delivered
        failure.may_have_happened |= run.row.revision > 0  # its earlier try may have done anything
        self.finish(run, Ending(Outcome(failure=failure), failed_at))

    def finish(self, run: Run, ending: Ending) -> None:
        row = run.row
        run.move("end")
        self._parts.residency.forget(run)
        self._parts.instances.discard(run)
        self._parts.calls.cancel_all(run.id)
        self._parts.questions.withdraw_all(row.request)
        charged = self._parts.calls.budgets.close(run.id)
        if row.request.budget is not None:
            ending.outcome.charged = charged
        if (failure := ending.outcome.failure) and row.recalled and row.request.turn > row.recalled:
            # A new try came while this one was cleaning up. Its caller must send that again.
            failure.retryable, failure.retry_after = True, 0.0
        outcome = ending.outcome.without(self._world.layout.secrets)
        if outcome.traceback:
            self._parts.warn(run, "failed", f":\n{outcome.traceback}")
        outcome = self._parts.requests.settle(row, outcome, [])
        definition = self._world.service._newest(run.id[0])
        if definition and definition.output:
            self._publish(run, outcome, definition.output)
        if outcome.failure is None:  # a failed run keeps its input and journal, for a retry
            row.request = row.request.without_input()
            run.journal.delete()
            if definition and definition.has_steps:
                end_steps(self._state, run)
        else:
            run.journal.move_to("history")
            move_steps(self._state, run, "history")
        row.parked, row.paused, row.failed_at = None, False, ending.failed_at
        row.cancelling = row.request.not_before = None
        row.expires_at = self._world.now + self._world.layout.duplicate_window
        self._parts.requests.save_ended(run.key, row)
        self._parts.requests.early.release(row.request, _UNANSWERED)
        self._parts.asks.give_up(row.request, _UNANSWERED)
        if outcome.failure:
            self._parts.mailboxes.refuse_asks(run.id, _UNANSWERED)
        give_up_at = row.expires_at if outcome.failure else self._world.now
        self._parts.mailboxes.give_up_at(run.id, give_up_at)
        memory_ttl = definition.memory_ttl if definition else DEFAULT_MEMORY_TTL
        next_key = self._parts.keys.leave(run, memory_ttl)
        if next_key and (following := self._parts.residency.load(next_key)):
            # By a timer, or a queue of runs that end at once would nest as deep as it is long.
            begin = partial(self._begin, following)
            self._state.set_timer("begin", following.key, self._world.now, begin)

    def _publish(self, run: Run, outcome: Outcome, output: Topic) -> None:
        request = run.row.request
        result = Result.of(request.call_id, outcome, run.row.revision)
        topic = output._resolve(self._world.topics.namespace)
        key = request.home.encode()
        headers = [*trace_headers(run.traceparent), *data_key_headers(request.data_key)]
        self._world.effects.records.append(Record(topic, None, key, result.encode(), headers))
