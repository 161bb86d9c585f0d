"""Requests to workflows, from acceptance to their stored outcome."""

from functools import partial
from typing import Any

from callmesh.core.calling.breakers import Breakers
from callmesh.core.calling.calls import Calls
from callmesh.core.calling.detached import Detached
from callmesh.core.runs.deadlocks import Deadlocks
from callmesh.core.runs.driver import Driver
from callmesh.core.runs.keys import Keys
from callmesh.core.runs.load import Load
from callmesh.core.runs.parts import RunParts
from callmesh.core.runs.quarantine import Quarantine
from callmesh.core.runs.run import Instances, Run
from callmesh.core.runs.stepper import Stepper
from callmesh.core.serving.questions import Questions, denial_of, outcome_of
from callmesh.core.serving.request_log import Arrival, RequestLog, cancelled
from callmesh.core.state.observations import Census, RunState
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.workflow.commands import RunId
from callmesh.core.workflow.replay import CannotContinue
from callmesh.protocol.limits import MAX_RUNS_PER_KEY
from callmesh.protocol.messages import (
    Addressed,
    Cancel,
    DeadlockProbe,
    Failure,
    PauseRun,
    RetryRun,
    Signal,
)
from callmesh.protocol.rows import (
    CallRow,
    Cause,
    QuestionRow,
    RunRow,
    Signalled,
    row_key,
)
from callmesh.protocol.value_types import ValueType
from callmesh.protocol.values import BadValue


class Runs:
    """The workflows' work on one partition."""

    def __init__(
        self,
        state: PartitionState,
        requests: RequestLog,
        breakers: Breakers,
        instances: Instances,
        quarantine: Quarantine,
        questions: Questions,
    ) -> None:
        self.calls = Calls(state, breakers, self._on_entry, self._on_wait_changed, self._is_paused)
        self.detached = Detached(state)
        self._state = state
        self._world = state.world
        self._requests = requests
        self._instances = instances
        self._driver = Driver(state.world, self.calls, questions, self.detached, instances)
        self._keys = Keys(state)
        self._deadlocks = Deadlocks(state, self._keys, self.calls, self._fail)
        self.load = Load(state, requests, self.calls, self._keys)
        parts = RunParts(
            state,
            requests,
            self.calls,
            questions,
            self._keys,
            self._deadlocks,
            instances,
            self.load,
        )
        self._open = parts.open
        self._stepper = Stepper(parts, self._driver, quarantine)

    def find(self, message: Addressed) -> RunRow | None:
        run = self._open.get((message.capability, message.call_id))
        return run.row if run else self._state.get(_key(message), RunRow)

    def accept(self, arrival: Arrival) -> None:
        request, key = arrival.request, _key(arrival.request)
        reply_to = [arrival.address] if arrival.address else []
        row = self.find(request)
        if row is None:
            row = RunRow(
                request=request,
                reply_to=reply_to,
                traceparent=arrival.traceparent,
                accepted_at=self._world.now,
                order=0,
            )
            self._enter(key, row)
        elif self._requests.repeat(key, row, arrival):
            # The journal goes with the first input, whatever a repeat may carry.
            row.request = request.model_copy(update={"input": row.request.input})
            row.reply_to = reply_to
            self._reopen(key, row)

    def retry(self, message: RetryRun) -> None:
        row = self.find(message)
        if row and row.outcome and row.outcome.failure and row.revision == message.revision:
            row.request = row.request.model_copy(update={"deadline": None})
            self._reopen(_key(message), row)

    def cancel(self, cancel: Cancel) -> None:
        run = self._open.get((cancel.capability, cancel.call_id))
        if run and cancel.covers(run.row.request):
            run.row.recalled = cancel.up_to
            self._state.put(run.key, run.row)
            self._stepper.interrupt(
                run, cancelled(cancel, may_have_happened=run.begun), cancel.force
            )

    def signal(self, signal: Signal) -> None:
        run = self._open.get((signal.capability, signal.call_id))
        if run is None:
            raise BadValue(f"run {signal.call_id} ended before signal {signal.name} reached it")
        if run.begun:
            self._stepper.wake(run, Signalled(name=signal.name, value=signal.value))
        else:
            self._requests.early.keep(signal)
            self._requests.early.hold(signal)

    def pause(self, message: PauseRun) -> None:
        if run := self._open.get((message.capability, message.call_id)):
            self._stepper.set_paused(run, message.paused)

    def probe(self, probe: DeadlockProbe) -> None:
        if run := self._open.get((probe.capability, probe.call_id)):
            self._deadlocks.follow(run, probe)

    def answer_type(self, question: QuestionRow) -> ValueType[Any] | None:
        """None if the workflow's code cannot be asked just now."""
        run = self._open[question.asker.capability, question.asker.call_id]
        if run.row.parked or run.phase == "quarantined":
            return None
        try:
            return self._driver.answer_type(run, question.id)
        except CannotContinue as why:
            self._stepper.park(run, str(why))
            return None

    def on_question_closed(self, question: QuestionRow) -> None:
        run = self._open[question.asker.capability, question.asker.call_id]
        if not question.approval:
            self._stepper.wake(run, outcome_of(question))
        elif denial := denial_of(question):
            self._fail(run, denial)
        else:
            self._stepper.begin(run)

    def restore(self, rows: list[tuple[str, RunRow]], calls: list[CallRow]) -> None:
        runs = [self._track(key, row) for key, row in rows]
        for call in calls:
            self.calls.restore(call)
        for run in runs:
            if run.journal.length > 0 and run.row.failed_at is None:
                run.move("begin")
                self._stepper.rest(run)
            if run.row.parked or not run.begun or run.journal.has_undelivered:
                # Resume from a timer: workflow code must not run until the takeover is committed.
                resume = partial(self._stepper.resume, run)
                self._state.set_timer("resume", run.key, self._world.now, resume)
            else:
                run.shrink()

    def on_directory_change(self) -> None:
        self.calls.on_directory_change()
        self.detached.on_directory_change()
        for run in list(self._open.values()):
            if not run.begun:
                self._world.pace(
                    (self._state.partition, "begin", run.key), partial(self._stepper.begin, run)
                )

    def count_into(self, census: Census) -> None:
        self.calls.open.count_into(census)
        for run in self._open.values():
            census.runs[run.id[0], self._state_of(run)] += 1

    def _state_of(self, run: Run) -> RunState:
        if run.halt:
            return run.halt
        if self.calls.open.any_held(run.id):
            return "held"
        return "running" if self.calls.open.any_out(run.id) else "waiting"

    def drop(self) -> None:
        self.calls.drop()
        for run in self._open.values():
            run.move("leave memory")
            self._instances.discard(run)

    # Beginning.

    def _reopen(self, key: str, row: RunRow) -> None:
        row.revision, row.revised_at = row.revision + 1, self._world.now
        row.outcome = row.ended_at = row.expires_at = row.recalled = None
        self._enter(key, row)

    def _enter(self, key: str, row: RunRow) -> None:
        row.order = self._requests.next_order()
        row.paused = self._requests.early.take_pause(row.request)
        self._state.put(key, row)
        self._requests.announce(row.request)
        run = self._track(key, row)
        if cancel := self._requests.early.take_cancel(row.request):
            self._fail(run, cancelled(cancel, may_have_happened=False))
        elif (waiting := self._keys.length(run)) > MAX_RUNS_PER_KEY:
            message = (
                f"this would be {waiting:,} runs on one key; the limit is {MAX_RUNS_PER_KEY:,}"
            )
            self._fail(run, Failure(kind="limit", message=message, may_have_happened=False))
        else:
            self._stepper.begin(run)

    def _track(self, key: str, row: RunRow) -> Run:
        run = Run(self._state, self._instances, key, row)
        self._open[run.id] = run
        self._keys.join(run)
        self._requests.early.hold(row.request)
        self._deadlocks.watch(run)
        if row.request.parent is None:  # a run keeps time for its own calls
            on_deadline = partial(self._stepper.on_deadline, run)
            self._state.set_timer("run deadline", key, row.request.deadline, on_deadline)
        return run

    # Waking.

    def _on_entry(self, run_id: RunId, cause: Cause) -> None:
        self._stepper.wake(self._open[run_id], cause)

    def _on_wait_changed(self, run_id: RunId) -> None:
        if run := self._open.get(run_id):  # not while an ended run's calls are cancelled
            self.load.weigh(run)

    def _is_paused(self, run_id: RunId) -> bool:
        return self._open[run_id].row.paused

    def _fail(self, run: Run, failure: Failure) -> None:
        self._stepper.closing.fail(run, failure)


def _key(message: Addressed) -> str:
    return row_key("run", message.capability, message.call_id)
