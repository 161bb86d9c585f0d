"""Requests to workflows, from acceptance to their stored outcome."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from callmesh.core.calling.breakers import Breakers
from callmesh.core.calling.calls import Calls
from callmesh.core.calling.detached import Detached
from callmesh.core.calling.routes import LocalAgents
from callmesh.core.runs.answering import answer_query
from callmesh.core.runs.cpu import CpuTurns
from callmesh.core.runs.deadlocks import Deadlocks
from callmesh.core.runs.driver import Driver
from callmesh.core.runs.instances import Instances
from callmesh.core.runs.kept_steps import move_steps
from callmesh.core.runs.keys import Keys
from callmesh.core.runs.mailbox import Mailboxes
from callmesh.core.runs.parts import RunParts
from callmesh.core.runs.quarantine import Quarantine
from callmesh.core.runs.residency import Residency
from callmesh.core.runs.room import Room
from callmesh.core.runs.run import Run
from callmesh.core.runs.stepper import Stepper
from callmesh.core.serving.asks import Asks
from callmesh.core.serving.lines import Lines
from callmesh.core.serving.questions import Questions, denial_of, outcome_of
from callmesh.core.serving.request_log import Arrival, RequestLog, cancelled
from callmesh.core.state.observations import Census
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.timers import HISTORY_POLL_SECONDS
from callmesh.core.workflow.commands import RunId, run_of
from callmesh.core.workflow.replay import CannotContinue
from callmesh.core.workflow.run_blobs import NeedsBlob
from callmesh.protocol.blobs import BlobLost
from callmesh.protocol.erasure import erased_failure, erased_request
from callmesh.protocol.messages import (
    Addressed,
    Cancel,
    DeadlockProbe,
    PauseRun,
    QueryRun,
    Release,
    RetryRun,
    RunState,
    Signal,
)
from callmesh.protocol.rows import (
    CallRow,
    Cause,
    QuestionRow,
    RunRow,
    UnreadableRow,
    row_key,
)
from callmesh.protocol.value_types import ValueType
from callmesh.protocol.values import BadValue


class WorkerRuns(NamedTuple):
    """What all of a worker's partitions share, for their runs."""

    breakers: Breakers
    instances: Instances
    quarantine: Quarantine
    room: Room
    lines: Lines
    cpu: CpuTurns


class Runs:
    """The workflows' work on one partition."""

    def __init__(
        self,
        state: PartitionState,
        requests: RequestLog,
        questions: Questions,
        local: LocalAgents,
        shared: WorkerRuns,
    ) -> None:
        self.calls = calls = Calls(
            state, shared.breakers, local, self._on_entry, self._on_wait_changed, self._is_paused
        )
        self.detached = Detached(state)
        self._state = state
        self._world = state.world
        self._requests = requests
        self._keys = keys = Keys(state)
        instances, room = shared.instances, shared.room
        self._residency = Residency(
            state, requests, calls, keys, room, shared.lines, instances, self._set_timers
        )
        asks, self.mailboxes = Asks(state), Mailboxes(state, requests.early)
        self._parts = RunParts(
            state=state,
            requests=requests,
            calls=calls,
            questions=questions,
            keys=keys,
            instances=instances,
            room=room,
            lines=shared.lines,
            residency=self._residency,
            asks=asks,
            mailboxes=self.mailboxes,
        )
        self._driver = Driver(
            state.world, calls, questions, asks, self.detached, instances, self._is_above_suspicion
        )
        self._stepper = Stepper(self._parts, self._driver, shared.quarantine, shared.cpu)
        self._deadlocks = Deadlocks(state, keys, calls, self._residency, self._stepper.closing.fail)

    def find(self, message: Addressed) -> RunRow | None:
        run = self._residency.runs.get(_key(message))
        return run.row if run else self._state.get(_key(message), RunRow)

    def key_of(self, run: RunId) -> str | None:
        """Of a run that is in memory."""
        return self._residency.by_id[run].row.request.key

    # Messages.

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
            self._enter(key, row, is_new=True)
        elif row.request.erased and request.turn > row.request.turn:
            self._requests.refuse(arrival, erased_failure())
        elif self._requests.repeat(key, row, arrival):
            # The journal goes with the first input, whatever a repeat may carry.
            row.request = replace(request, input=row.request.input, data_key=row.request.data_key)
            row.reply_to = reply_to
            self._reopen(key, row)

    def retry(self, message: RetryRun) -> None:
        row = self.find(message)
        has_failed = row and row.outcome and row.outcome.failure and not row.request.erased
        if row and has_failed and row.revision == message.revision:
            row.request = replace(row.request, deadline=None)
            self._reopen(_key(message), row)

    def cancel(self, cancel: Cancel) -> None:
        run = self._residency.load(_key(cancel))
        if run and cancel.covers(run.row.request):
            run.row.recalled, run.row.cancelling = cancel.up_to, True
            run.save()
            failure = cancelled(cancel, may_have_happened=run.begun)
            self._stepper.interrupt(run, failure, cancel.force)

    def erase(self, key: str) -> None:
        """Its code does not get to clean up, as that would take its data."""
        if run := self._residency.load(key):
            run.row.request, run.row.recalled = erased_request(run.row.request), None
            self._stepper.closing.fail(run, erased_failure())

    def signal(self, signal: Signal) -> None:
        run = self._residency.load(_key(signal))
        if run is None:
            raise BadValue(f"run {signal.call_id} ended before signal {signal.name} reached it")
        if run.begun:
            self.mailboxes.check_room(run.id, signal.name)
            self._stepper.signal(run, signal)
        else:
            self.mailboxes.keep_early(signal, None, is_accepted=True)

    def query(self, query: QueryRun) -> None:
        """For a run that has a row here."""
        answer_query(self._parts, self._driver, self._stepper, query)

    def pause(self, message: PauseRun) -> None:
        if run := self._residency.load(_key(message)):
            self._stepper.set_paused(run, message.paused)

    def probe(self, probe: DeadlockProbe) -> None:
        if run := self._residency.load(_key(probe)):
            self._deadlocks.follow(run, probe)

    def load_caller(self, call_id: str) -> Run | None:
        """The run that has this call open, if it is on this partition."""
        call = self.calls.open.get(call_id) or self._state.get(row_key("call", call_id), CallRow)
        return self._residency.load(row_key("run", *run_of(call))) if call else None

    def release(self, release: Release) -> bool:
        """False if no call is held for that letter."""
        run = self.load_caller(release.call_id)
        if run is None or not self.calls.is_held_for(release):
            return False
        self.calls.on_release(release)
        if release.action == "discard":
            return True
        if run.halt or run.phase == "quarantined":
            self.calls.send_redriven(run.id)
        else:
            run.has_redrives = True
            self._stepper.wake(run, None)
        return True

    def answer_type(self, question: QuestionRow) -> ValueType[Any] | None:
        """None if the workflow's code cannot be asked just now."""
        run = self._asker_of(question)
        if run.row.parked or run.phase == "quarantined":
            return None
        try:
            return self._driver.answer_type(run, question.id)
        except CannotContinue as why:
            self._stepper.park(run, str(why))
        except (NeedsBlob, BlobLost):
            pass
        return None

    def on_question_closed(self, question: QuestionRow) -> None:
        run = self._asker_of(question)
        if not question.approval:
            self._stepper.wake(run, outcome_of(question))
        elif denial := denial_of(question):
            self._stepper.closing.fail(run, denial)
        else:
            self._stepper.begin(run)

    def _asker_of(self, question: QuestionRow) -> Run:
        if (run := self._residency.load(_key(question.asker))) is None:
            raise UnreadableRow(f"question {question.id} is open, and its run is not")
        return run

    # What the partition asks.

    def restore(self, key: str, row: RunRow, size: int) -> None:
        run = self._residency.restore(key, row, size)
        self._set_timers(run)
        self._deadlocks.watch(run)
        # In format 1, a key's memory kept its expiry while the key had open runs.
        self._world.pace((run.partition, "memory", key), partial(self._keys.keep_memory, run))
        if run.row.parked or not run.begun or run.journal.has_undelivered or run.has_redrives:
            self._resume_soon(run)

    def try_again(self, key: str) -> None:
        if run := self._residency.load(key):
            self._resume_soon(run)

    def admit(self, key: str) -> None:
        if run := self._residency.load(key):
            self._stepper.admit(run)

    def on_due(self, key: str) -> None:
        self._residency.on_due(key)

    def on_directory_change(self) -> None:
        self.calls.on_directory_change()
        self.detached.on_directory_change()
        for run in list(self._residency.runs.values()):
            if not run.begun:
                self._world.pace(
                    (run.partition, "begin", run.key), partial(self._stepper.begin, run)
                )

    def count_into(self, census: Census) -> None:
        self.calls.open.count_into(census)
        for run in self._residency.runs.values():
            census.runs[run.id[0], self._state_of(run)] += 1

    def _state_of(self, run: Run) -> RunState:
        if run.halt:
            return run.halt
        if self.calls.open.any_held(run.id):
            return "held"
        return "running" if self.calls.open.any_out(run.id) else "waiting"

    def drop(self) -> None:
        self.calls.drop()
        self._residency.drop()

    # Coming into memory.

    def _reopen(self, key: str, row: RunRow) -> None:
        row.revision, row.revised_at = row.revision + 1, self._world.now
        row.outcome = row.ended_at = row.expires_at = row.recalled = None
        self._enter(key, row)

    def _enter(self, key: str, row: RunRow, *, is_new: bool = False) -> None:
        row.order = self._requests.ownership.next_order()
        row.paused = self._requests.early.take_pause(row.request)
        size = self._requests.save_accepted(key, row, is_new=is_new)
        run = self._residency.add(key, row, size, is_new=is_new)
        self._requests.announce(row.request)
        run.journal.move_to("state")
        move_steps(self._state, run, "state")
        self._keys.keep_memory(run)
        self.mailboxes.give_up_at(run.id, None)
        self._set_deadlines(run)
        self._deadlocks.watch(run)
        if row.request.erased:
            self._stepper.closing.fail(run, erased_failure())
        elif cancel := self._requests.early.take_cancel(row.request):
            self._stepper.closing.fail(run, cancelled(cancel, may_have_happened=False))
        else:
            self._stepper.begin(run)

    def _set_timers(self, run: Run) -> None:
        if not run.begun and self._parts.questions.any_open(run.row.request):
            run.move("ask approval")
        self._set_deadlines(run)
        self._stepper.rest(run)

    def _set_deadlines(self, run: Run) -> None:
        self._stepper.set_deadline(run)
        if (when := run.row.request.not_before) is not None:
            self._state.set_timer("not before", run.key, when, partial(self._end_delay, run))

    def _end_delay(self, run: Run) -> None:
        """Only now does it join its key's queue, which it would otherwise have held up."""
        if run.row.request.key is not None and self._state.table.is_reading("history"):
            later = self._world.now + HISTORY_POLL_SECONDS  # the key's memory may be there
            self._state.set_timer("not before", run.key, later, partial(self._end_delay, run))
            return
        run.row.request = replace(run.row.request, not_before=None)
        run.row.order, run.row.revised_at = self._requests.ownership.next_order(), self._world.now
        run.save()
        self._keys.keep_memory(run)
        self._stepper.begin(run)

    def _resume_soon(self, run: Run) -> None:
        # Resume from a timer: workflow code must not run until the takeover is committed.
        self._state.set_timer(
            "resume", run.key, self._world.now, partial(self._stepper.resume, run)
        )

    # What its calls ask.

    def _on_entry(self, run_id: RunId, cause: Cause) -> None:
        self._stepper.wake(self._residency.by_id[run_id], cause)

    def _on_wait_changed(self, run_id: RunId) -> None:
        # Not while an ended run's calls are cancelled.
        if run := self._residency.by_id.get(run_id):
            self._parts.weigh(run)

    def _is_above_suspicion(self, run: Run) -> bool:
        """If not, its calls wait for their commit, so that one which kills gets the blame."""
        state = self._state
        if state.lost_life is None or not state.after_crash:
            return True
        return not (state.quick_deaths or self._requests.ownership.inherited(run.row.order))

    def _is_paused(self, run_id: RunId) -> bool:
        return self._residency.by_id[run_id].row.paused


def _key(message: Addressed) -> str:
    return row_key("run", message.capability, message.call_id)
