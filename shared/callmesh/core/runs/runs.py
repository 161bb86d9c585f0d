"""Requests to workflows, from acceptance to their stored outcome."""

from functools import partial
from typing import Any

from callmesh.core.calling.breakers import Breakers
from callmesh.core.calling.calls import Calls
from callmesh.core.calling.detached import Detached
from callmesh.core.runs.deadlocks import Deadlocks
from callmesh.core.runs.driver import Driver
from callmesh.core.runs.keys import Keys
from callmesh.core.runs.quarantine import DELIVERIES_LIMIT, Quarantine
from callmesh.core.runs.run import Instances, Run
from callmesh.core.serving.questions import Questions, denial_of, outcome_of
from callmesh.core.serving.request_log import Arrival, RequestLog, cancelled
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.observations import Census, Notice, Queued, RunState
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.traces import span_of_work
from callmesh.core.workflow.commands import Ending, RunId
from callmesh.core.workflow.replay import CannotContinue
from callmesh.definitions import DEFAULT_MEMORY_TTL, Topic, WorkflowDefinition
from callmesh.protocol.headers import trace_headers
from callmesh.protocol.limits import MAX_ERROR_BYTES, MAX_RUNS_PER_KEY
from callmesh.protocol.messages import (
    Addressed,
    Cancel,
    DeadlockProbe,
    Failure,
    Outcome,
    PauseRun,
    Result,
    RetryRun,
    Signal,
)
from callmesh.protocol.records import Record
from callmesh.protocol.rows import (
    CallRow,
    Cause,
    Interrupted,
    QuestionRow,
    RunRow,
    Signalled,
    Start,
    TimerFired,
    row_key,
)
from callmesh.protocol.value_types import ValueType
from callmesh.protocol.values import BadValue, OverLimit, clip

# A shorter wait is not worth a message to the caller.
_IDLE_SECONDS = 1.0
_TIMER_FIRED = TimerFired()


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
        self.load = 0  # runs that count towards the worker being full
        self._state = state
        self._world = state.world
        self._requests = requests
        self._instances = instances
        self._quarantine = quarantine
        self._questions = questions
        self._driver = Driver(state.world, self.calls, questions, self.detached, instances)
        self._keys = Keys(state)
        self._deadlocks = Deadlocks(state, self._keys, self.calls, self._fail)
        self._open: dict[RunId, Run] = {}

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
            self._interrupt(run, cancelled(cancel, may_have_happened=run.begun), cancel.force)

    def signal(self, signal: Signal) -> None:
        run = self._open.get((signal.capability, signal.call_id))
        if run is None:
            raise BadValue(f"run {signal.call_id} ended before signal {signal.name} reached it")
        if run.begun:
            self._wake(run, Signalled(name=signal.name, value=signal.value))
        else:
            self._requests.early.keep(signal)
            self._requests.early.hold(signal)

    def pause(self, message: PauseRun) -> None:
        if run := self._open.get((message.capability, message.call_id)):
            self._set_paused(run, message.paused)

    def probe(self, probe: DeadlockProbe) -> None:
        if run := self._open.get((probe.capability, probe.call_id)):
            self._deadlocks.follow(run, probe)

    def answer_type(self, question: QuestionRow) -> ValueType[Any] | None:
        """None if the workflow's code cannot be asked just now."""
        run = self._open[question.asker.capability, question.asker.call_id]
        if run.row.parked or run.quarantined:
            return None
        try:
            return self._driver.answer_type(run, question.id)
        except CannotContinue as why:
            self._park(run, str(why))
            return None

    def on_question_closed(self, question: QuestionRow) -> None:
        run = self._open[question.asker.capability, question.asker.call_id]
        if not question.approval:
            self._wake(run, outcome_of(question))
        elif denial := denial_of(question):
            self._fail(run, denial)
        else:
            self._begin(run)

    def restore(self, rows: list[tuple[str, RunRow]], calls: list[CallRow]) -> None:
        runs = [self._track(key, row) for key, row in rows]
        for call in calls:
            self.calls.restore(call)
        for run in runs:
            run.begun = run.journal.length > 0 and run.row.failed_at is None
            if run.begun:
                self._rest(run)
            if run.row.parked or not run.begun or run.journal.has_undelivered:
                # By a timer: no workflow code may run before the partition's claim is committed.
                resume = partial(self._resume, run)
                self._state.set_timer("resume", run.key, self._world.now, resume)
            else:
                run.shrink()

    def on_directory_change(self) -> None:
        self.calls.on_directory_change()
        self.detached.on_directory_change()
        for run in list(self._open.values()):
            if not run.begun:
                self._world.pace(
                    (self._state.partition, "begin", run.key), partial(self._begin, run)
                )

    def count_into(self, census: Census) -> None:
        self.calls.count_into(census)
        for run in self._open.values():
            census.runs[run.id[0], self._state_of(run)] += 1

    def _state_of(self, run: Run) -> RunState:
        if run.halt:
            return run.halt
        if self.calls.any_held(run.id):
            return "held"
        return "running" if self.calls.any_out(run.id) else "waiting"

    def drop(self) -> None:
        self.calls.drop()
        for run in self._open.values():
            run.open = False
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
            self._begin(run)

    def _track(self, key: str, row: RunRow) -> Run:
        run = Run(self._state, self._instances, key, row)
        self._open[run.id] = run
        self._keys.join(run)
        self._requests.early.hold(row.request)
        self._deadlocks.watch(run)
        if row.request.parent is None:  # a run keeps time for its own calls
            on_deadline = partial(self._on_deadline, run)
            self._state.set_timer("run deadline", key, row.request.deadline, on_deadline)
        return run

    def _begin(self, run: Run) -> None:
        """Starts the run if its turn has come."""
        if not run.open or run.begun or run.row.parked:
            return
        request = run.row.request
        paused = run.row.paused or request.capability in self._world.directory.paused
        if paused or self._keys.first(run) is not run:
            self._weigh(self._keys.first(run))
        elif request.deadline is not None and request.deadline <= self._world.now:
            self._on_deadline(run)
        elif run.row.failed_at is not None:
            self._rewind(run, run.row.failed_at)
        elif definition := self._world.service._newest(request.capability):
            self._start(run, definition)
        else:
            self._park(run, f"service {self._world.service.name} has no such workflow")

    def _start(self, run: Run, definition: WorkflowDefinition) -> None:
        run.unapproved = self._questions.awaits_approval(run.row.request, definition.approval)
        if run.unapproved:
            self._weigh(run)
            return
        self._questions.withdraw_all(run.row.request)  # if new code needs no approval
        self._mark_begun(run)
        self._wake(run, Start(version=definition.version, memory=self._keys.load_memory(run)))
        self._deliver_early_signals(run)

    def _rewind(self, run: Run, failed_at: int) -> None:
        try:
            self._driver.rewind(run, failed_at)
        except CannotContinue as why:
            self._park(run, str(why))
            return
        run.row.failed_at = None
        self._state.put(run.key, run.row)
        self._mark_begun(run)
        self._wake(run, None)
        self._deliver_early_signals(run)

    def _mark_begun(self, run: Run) -> None:
        run.begun = True
        waited = self._world.now - (run.row.revised_at or run.row.accepted_at)
        self._world.observe(Queued(run.row.request.capability, waited))
        self._world.event("started", run.row.request)

    def _deliver_early_signals(self, run: Run) -> None:
        signals = self._requests.early.take_signals(run.row.request)
        while signals and run.open:
            signal = signals.pop(0)
            self._wake(run, Signalled(name=signal.name, value=signal.value))
        self._requests.early.dead_letter(signals, "ended before signals could reach it")

    def _resume(self, run: Run) -> None:
        if not run.open:
            return
        was_parked, run.row.parked = run.row.parked is not None, None
        if was_parked:  # this may be the code that it was waiting for
            self._state.put(run.key, run.row)
        if run.begun:
            self._wake(run, None)
        else:
            self._begin(run)

    # Waking.

    def _on_entry(self, run_id: RunId, cause: Cause) -> None:
        self._wake(self._open[run_id], cause)

    def _on_wait_changed(self, run_id: RunId) -> None:
        if run := self._open.get(run_id):  # not while an ended run's calls are cancelled
            self._weigh(run)

    def _is_paused(self, run_id: RunId) -> bool:
        return self._open[run_id].row.paused

    def _on_deadline(self, run: Run) -> None:
        if run.begun and not run.halt and run.journal.is_interrupted():
            return  # each new owner sets this timer again, while the run cleans up
        if run.row.request.parent is None:  # a run counts its own
            self._world.count("timeouts", run.id[0])
        message = f"{run.row.request.capability} did not finish before the caller's deadline"
        failure = Failure(kind="timeout", message=message, may_have_happened=run.begun)
        self._interrupt(run, failure, force=False)

    def _interrupt(self, run: Run, failure: Failure, force: bool) -> None:
        if force or not run.begun or run.row.parked:
            self._fail(run, failure)
        elif run.row.paused:  # it must run, to clean up
            run.journal.append(Interrupted(failure=failure))
            self._set_paused(run, False)
        else:
            self._wake(run, Interrupted(failure=failure))

    def _set_paused(self, run: Run, paused: bool) -> None:
        if run.row.paused == paused:
            return
        run.row.paused = paused
        self._state.put(run.key, run.row)
        self._world.event("paused" if paused else "resumed", run.row.request)
        message = PauseRun(capability=run.id[0], call_id=run.id[1], paused=paused)
        self.calls.tell_children(run.id, message)
        self._rest(run)
        if run.begun:
            self._wake(run, None)
        else:
            self._begin(run)

    def _wake(self, run: Run, cause: Cause | None) -> None:
        journal = run.journal
        if why := journal.over_limit():
            self._fail(run, Failure(kind="limit", message=why))
            return
        kept_back = run.row.parked is not None or run.row.paused or run.quarantined
        if cause and (kept_back or journal.has_undelivered or self._state.suspects_input):
            journal.append(cause)
            cause = None
        if kept_back:
            return
        starts = journal[journal.delivered].starts if journal.has_undelivered else None
        if starts is not None and starts >= DELIVERIES_LIMIT:
            message = f"{DELIVERIES_LIMIT} workers died while running this workflow"
            self._fail(run, Failure(kind="crashed", message=message))
        elif starts is not None and (starts or self._state.suspects_input):
            self._state.clear_timer("wake", run.key)
            self._quarantine.admit(run, partial(self._advance_unless_paused, run))
            self._weigh(run)
        else:
            self._advance(run, cause)

    def _advance_unless_paused(self, run: Run) -> None:
        if not run.row.paused:
            self._advance(run, None)

    def _advance(self, run: Run, cause: Cause | None) -> None:
        if self._world.is_batch_full:
            if cause:
                run.journal.append(cause)
            self._rest(run)
            return
        try:
            ending = self._driver.advance(run, cause)
        except CannotContinue as why:
            self._park(run, str(why))
            return
        if ending is None:
            self._rest(run)
            return
        try:
            self._keys.save_memory(run, ending.memory_before or {}, ending.memory_after or {})
        except OverLimit as error:
            failure = Failure(kind=error.kind, message=str(error))
            outcome = Outcome(failure=failure, usage=ending.outcome.usage)
            ending = Ending(outcome, run.journal.delivered - 1)
        self._finish(run, ending)

    def _rest(self, run: Run) -> None:
        when = run.journal.wake_at if run.begun and not run.halt else None
        self._state.set_timer("wake", run.key, when, partial(self._wake, run, _TIMER_FIRED))
        if run.journal.has_undelivered and self._world.is_batch_full and not run.halt:
            self._state.set_timer("resume", run.key, AT_ONCE, partial(self._resume, run))
        self._weigh(run)

    def _park(self, run: Run, why: str) -> None:
        run.row.parked = clip(why, 2 * MAX_ERROR_BYTES)
        self._state.put(run.key, run.row)
        if run.journal.has_undelivered:  # it came back, so it has killed nobody
            entry = run.journal[run.journal.delivered]
            run.journal.write(run.journal.delivered, entry.model_copy(update={"starts": 0}))
        self._state.clear_timer("wake", run.key)
        self._world.event("parked", run.row.request, text=run.row.parked)
        self._warn(run, f"is parked: {run.row.parked}")
        self._weigh(run)

    def _warn(self, run: Run, what: str) -> None:
        notice = Notice(f"run {run.id[1]} {what}", run.row.request, is_run=True)
        self._world.effects.warnings.append(notice)

    def _weigh(self, run: Run) -> None:
        """An active run counts, and so does the queue behind it. One that only waits does not."""
        row = run.row
        active = run.open and not (row.parked or row.paused or run.unapproved)
        active = active and (not run.begun or run.quarantined or self.calls.any_out(run.id))
        load = self._keys.weight(run) if active else 0
        self.load += load - run.load
        run.load = load
        if row.request.parent is None:
            return
        if active or not run.open:
            self._state.clear_timer("idle", run.key)
            self._requests.report_idle(run.key, row, False)
        elif not row.idle:
            report = partial(self._report_idle, run)
            self._state.set_timer("idle", run.key, self._world.now + _IDLE_SECONDS, report)

    def _report_idle(self, run: Run) -> None:
        self._requests.report_idle(run.key, run.row, True)

    # Ending.

    def _fail(self, run: Run, failure: Failure) -> None:
        """Ends a run without its code."""
        failed_at = run.row.failed_at
        if failed_at is None and run.journal.length:
            failed_at = run.journal.delivered
        failure.may_have_happened |= run.row.revision > 0  # its earlier try may have done anything
        self._finish(run, Ending(Outcome(failure=failure), failed_at))

    def _finish(self, run: Run, ending: Ending) -> None:
        row = run.row
        del self._open[run.id]
        run.open = False
        self._instances.discard(run)
        self._state.clear_timer("wake", run.key)
        self._state.clear_timer("run deadline", run.key)
        self._deadlocks.forget(run)
        self.calls.cancel_all(run.id)
        self._questions.withdraw_all(row.request)
        charged = self.calls.budgets.close(run.id)
        if row.request.budget is not None:
            ending.outcome.charged = charged
        if (failure := ending.outcome.failure) and row.recalled and row.request.turn > row.recalled:
            # A new try came while this one was cleaning up. Its caller must send that again.
            failure.retryable, failure.retry_after = True, 0.0
        outcome = ending.outcome.without(self._world.layout.secrets)
        if outcome.traceback:
            self._warn(run, f"failed:\n{outcome.traceback}")
        outcome = self._requests.settle(row, outcome, [])
        definition = self._world.service._newest(run.id[0])
        if definition and definition.output:
            self._publish(run, outcome, definition.output)
        if outcome.failure is None:  # a failed run keeps its input and journal, for a retry
            row.request = row.request.model_copy(update={"input": None})
            self._state.delete_entries(run.key, 0)
        row.parked, row.paused, row.failed_at = None, False, ending.failed_at
        row.expires_at = self._world.now + self._world.layout.duplicate_window
        self._state.put(run.key, row)
        self._weigh(run)
        self._requests.early.release(row.request)
        memory_ttl = definition.memory_ttl if definition else DEFAULT_MEMORY_TTL
        if following := self._keys.leave(run, memory_ttl):
            self._weigh(following)
            # By a timer, or a queue of runs that end at once would nest as deep as it is long.
            begin = partial(self._begin, following)
            self._state.set_timer("begin", following.key, self._world.now, begin)

    def _publish(self, run: Run, outcome: Outcome, output: Topic) -> None:
        request = run.row.request
        result = Result.of(request.call_id, outcome, run.row.revision)
        topic = output._resolve(self._world.topics.namespace)
        key = (request.call_id if request.key is None else request.key).encode()
        headers = trace_headers(span_of_work(run.row).traceparent)
        self._world.effects.records.append(Record(topic, None, key, result.encode(), headers))


def _key(message: Addressed) -> str:
    return row_key("run", message.capability, message.call_id)
