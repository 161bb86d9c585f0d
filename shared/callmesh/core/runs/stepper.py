"""Takes a run from one step to the next: begins it, wakes it, pauses it and parks it.

Whatever wakes a run is in its journal by the end of the step, delivered or not. So a run that
cannot go on now, because it is paused, parked or suspected, or the batch is full, loses nothing,
and takes its entries later in the order in which they came.
"""

from functools import partial

from callmesh.core.runs.blob_waits import wait_for_blob
from callmesh.core.runs.closing import Closing
from callmesh.core.runs.continuing import continue_as_new, signals_to_carry, why_not_continue
from callmesh.core.runs.cpu import CpuTurns
from callmesh.core.runs.driver import Driver
from callmesh.core.runs.parts import RunParts
from callmesh.core.runs.quarantine import DELIVERIES_LIMIT, Quarantine
from callmesh.core.runs.run import Run
from callmesh.core.serving import blame
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.observations import Queued
from callmesh.core.state.turns import share_of
from callmesh.core.workflow.commands import Ending
from callmesh.core.workflow.replay import CannotContinue
from callmesh.core.workflow.run_blobs import NeedsBlob
from callmesh.definitions import WorkflowDefinition
from callmesh.protocol.blobs import BlobLost
from callmesh.protocol.limits import MAX_ERROR_BYTES
from callmesh.protocol.messages import (
    Failure,
    Outcome,
    PauseRun,
    Signal,
)
from callmesh.protocol.rows import (
    Cause,
    Interrupted,
    Line,
    Signalled,
    Start,
    TimerFired,
)
from callmesh.protocol.values import OverLimit, clip

_TIMER_FIRED = TimerFired()


class Stepper:
    def __init__(
        self, parts: RunParts, driver: Driver, quarantine: Quarantine, cpu: CpuTurns
    ) -> None:
        self.closing = Closing(parts, self.begin)
        self._parts = parts
        self._state = parts.state
        self._world = parts.state.world
        self._driver = driver
        self._quarantine = quarantine
        self._cpu = cpu

    def admit(self, run: Run) -> None:
        """Its turn in the line has come, which may have been the common share's."""
        line = run.in_line[0] if run.in_line else "woken"
        if self._parts.lines.gate.is_held(run.id[0], line, share_of(run.row.request)):
            self._parts.residency.line_up(run, line, self._world.now)
            return
        self._take_place(run)
        if not run.begun:
            self.begin(run)
        else:
            self.wake(run, _TIMER_FIRED if run.journal.is_overdue else None)

    def begin(self, run: Run) -> None:
        """Starts the run if its turn has come."""
        if not run.open or run.begun or run.row.parked:
            return
        request = run.row.request
        if run.row.paused or request.not_before is not None or not self._parts.keys.is_first(run):
            self._parts.weigh(run)
        elif request.deadline is not None and request.deadline <= self._world.now:
            self.on_deadline(run)
        elif not self._parts.questions.any_open(request) and self._lines_up(
            run, self._line_to_begin(run)
        ):
            pass
        elif request.capability in self._world.directory.paused:
            self._parts.weigh(run)
        elif run.row.failed_at is not None:
            self._rewind(run, run.row.failed_at)
        elif definition := self._world.service._newest(request.capability):
            self._start(run, definition)
        else:
            self.park(run, f"service {self._world.service.name} has no such workflow")

    def _start(self, run: Run, definition: WorkflowDefinition) -> None:
        if self._parts.questions.awaits_approval(run.row.request, definition.approval):
            run.move("ask approval")
            self._parts.weigh(run)
            return
        self._parts.questions.withdraw_all(run.row.request)  # if new code needs no approval
        self._mark_begun(run)
        self.wake(run, Start(version=definition.version, memory=self._parts.keys.load_memory(run)))
        self._deliver_early_signals(run)

    def _rewind(self, run: Run, failed_at: int) -> None:
        try:
            self._driver.rewind(run, failed_at)
        except (CannotContinue, BlobLost) as why:
            self._stop_for(run, why)
            return
        except NeedsBlob as need:
            wait_for_blob(self._world, run, need, partial(self.begin, run))
            return
        run.row.failed_at = None
        run.save()
        self._mark_begun(run)
        self.wake(run, None)
        self._deliver_early_signals(run)

    def _take_place(self, run: Run) -> None:
        run.in_line = None
        self._parts.room.give_place(run, run.size)

    def _line_to_begin(self, run: Run) -> Line:
        parts, name, share = self._parts, run.id[0], share_of(run.row.request)
        has_limits = self._world.tenants.has_limits(name) and self._world.table.has_history
        if (
            has_limits
            and not parts.room.has_place(run)
            and (
                parts.lines.gate.is_held(name, "new", share)
                or parts.lines.has_any(name, "new", share)
            )
        ):
            # A caller then gives up its place, which may be the one that this run waits for.
            parts.requests.report_idle(run.key, run.row, True)
        return "called" if _counts_for_its_caller(run) else "new"

    def _lines_up(self, run: Run, line: Line) -> bool:
        """Puts the run in that line, unless it can go on now."""
        parts = self._parts
        can_wait = not parts.room.has_place(run) and parts.calls.can_leave_memory(run.id)
        if can_wait and parts.lines.must_wait(run.id[0], line, share_of(run.row.request)):
            parts.residency.line_up(run, line, self._world.now)
            return True
        run.in_line = None
        return False

    def _mark_begun(self, run: Run) -> None:
        run.move("begin")
        self._take_place(run)
        world = self._world
        world.tenants.note_start(run.id[0], run.row.request.tenant, world.now, world.owned_part)
        waited = self._world.now - run.row.tried_at
        self._world.observe(Queued(run.row.request.capability, waited))
        self._world.event("started", run.row.request)

    def _deliver_early_signals(self, run: Run) -> None:
        signals = self._parts.requests.early.take_signals(run.row.request)
        while signals and run.open:
            self.signal(run, signals.pop(0))
        self._parts.requests.early.dead_letter(signals, "ended before signals could reach it")

    def signal(self, run: Run, signal: Signal) -> None:
        """For a run that has begun."""
        if self._parts.mailboxes.keep(run, signal):
            self._look_for_mail(run)
        else:
            self.wake(run, self._cause_of(run, signal))

    def _cause_of(self, run: Run, signal: Signal) -> Signalled:
        cause = Signalled(name=signal.name, value=signal.value)
        if signal.answer_to:
            cause.ask_id = signal.answer_to.id
            self._parts.asks.open(run.row.request, signal.answer_to)
        return cause

    def _look_for_mail(self, run: Run) -> None:
        if self._parts.mailboxes.has_ready(run) and self._has_room_for_mail(run):
            self._state.set_timer("mail", run.key, self._world.now, partial(self._take_mail, run))

    def _has_room_for_mail(self, run: Run) -> bool:
        return run.begun and not (run.halt or run.journal.has_undelivered)

    def _take_mail(self, run: Run) -> None:
        if self._has_room_for_mail(run):
            for signal in self._parts.mailboxes.take_ready(run):
                run.journal.append(self._cause_of(run, signal))
            self.wake(run, None)
        else:
            self._parts.weigh(run)  # this timer has kept it in memory

    def resume(self, run: Run) -> None:
        if not run.open:
            return
        was_parked, run.row.parked = run.row.parked is not None, None
        if was_parked:  # this may be the code that it was waiting for
            run.save()
        if run.begun:
            self.wake(run, None)
        else:
            self.begin(run)

    def on_deadline(self, run: Run) -> None:
        if run.begun and not run.halt and run.journal.is_interrupted():
            return  # each new owner sets this timer again, while the run cleans up
        if run.row.request.parent is None:  # a run counts its own
            self._world.count("timeouts", run.id[0])
        message = f"{run.row.request.capability} did not finish before the caller's deadline"
        failure = Failure(kind="timeout", message=message, may_have_happened=run.begun)
        self.interrupt(run, failure, force=False)

    def interrupt(self, run: Run, failure: Failure, force: bool) -> None:
        if force or not run.begun or run.row.parked:
            self.closing.fail(run, failure)
            return
        self._take_place(run)  # a cancellation must work on a workflow that is full, too
        if run.row.paused:  # it must run, to clean up
            run.journal.append(Interrupted(failure=failure))
            self.set_paused(run, False)
        else:
            self.wake(run, Interrupted(failure=failure))

    def set_paused(self, run: Run, paused: bool) -> None:
        if run.row.paused == paused:
            return
        run.row.paused, run.in_line = paused, None
        run.save()
        self._world.event("paused" if paused else "resumed", run.row.request)
        message = PauseRun(capability=run.id[0], call_id=run.id[1], paused=paused)
        self._parts.calls.tell_children(run.id, message)
        if run.begun and paused:
            self.rest(run)
        elif run.begun:
            self.wake(run, None)
        else:
            self.begin(run)

    def wake(self, run: Run, cause: Cause | None) -> None:
        journal = run.journal
        if why := journal.over_limit():
            self.closing.fail(run, Failure(kind="limit", message=why))
            return
        kept_back = run.row.parked is not None or run.row.paused or run.phase == "quarantined"
        needs_room = (cause or journal.has_undelivered or run.has_redrives) and not kept_back
        if needs_room and not _counts_for_its_caller(run) and self._lines_up(run, "woken"):
            if cause and cause is not _TIMER_FIRED:  # the journal has the timer's time already
                if journal.is_overdue:  # or load would decide whether a timeout holds
                    journal.append(_TIMER_FIRED)
                journal.append(cause)
            return
        if run.has_redrives and not kept_back:
            run.has_redrives = False
            self._parts.calls.send_redriven(run.id)
        if cause and (kept_back or journal.has_undelivered or self._state.suspects_input):
            journal.append(cause)
            cause = None
        if kept_back:
            self._parts.weigh(run)
        else:
            self._deliver(run, cause)

    def _deliver(self, run: Run, cause: Cause | None) -> None:
        if self._world.transfers.has(run):
            self._wait_for_blob(run, cause)
            return
        starts = self._starts_of_next_entry(run) if run.journal.has_undelivered else 0
        if starts >= DELIVERIES_LIMIT:
            message = f"{DELIVERIES_LIMIT} workers died while running this workflow"
            self.closing.fail(run, Failure(kind="crashed", message=message))
        elif starts:
            self._state.clear_timer("wake", run.key)
            self._quarantine.admit(run, partial(self._advance_unless_paused, run))
            self._parts.weigh(run)
        elif self._cpu.must_wait(run):
            self._wait_for_cpu(run, cause)
        else:
            self._advance(run, cause)

    def _starts_of_next_entry(self, run: Run) -> int:
        entry = run.journal[run.journal.delivered]
        is_changed = blame.pardon(entry, self._world)
        if not entry.starts and self._state.suspects_input:
            blame.assume_first_start(entry, self._state)
            is_changed = True
        if is_changed:
            run.journal.write(run.journal.delivered, entry)
        return entry.starts

    def _wait_for_cpu(self, run: Run, cause: Cause | None) -> None:
        if cause:
            run.journal.append(cause)
        if run.journal.has_undelivered:
            self._cpu.line_up(run, partial(self._go_on, run))
            self._parts.weigh(run)
        else:
            self.rest(run)

    def _go_on(self, run: Run) -> None:
        if run.open and run.phase != "quarantined":
            self.wake(run, None)

    def _wait_for_blob(self, run: Run, cause: Cause | None) -> None:
        if cause:
            run.journal.append(cause)
        self._state.clear_timer("wake", run.key)
        self._parts.weigh(run)

    def _on_blob(self, run: Run) -> None:
        """It is not suspected again: the delivery that was counted has yet to happen."""
        if not (run.halt or run.phase == "quarantined"):
            self._advance(run, None, has_waited=True)

    def _advance_unless_paused(self, run: Run) -> None:
        if not run.row.paused:
            self._advance(run, None)

    def _advance(self, run: Run, cause: Cause | None, *, has_waited: bool = False) -> None:
        if self._world.is_batch_full:
            if cause:
                run.journal.append(cause)
            self.rest(run)
            return
        cpu = self._cpu
        not_before = self._world.now if has_waited or cpu.has_waited(run) else 0.0
        began = cpu.begin_step(run)
        try:
            must_stop = partial(cpu.has_had_its_turn, began)
            ending = self._driver.advance(run, cause, must_stop, not_before)
        except (CannotContinue, BlobLost) as why:
            cpu.end_step(run, began)
            self._stop_for(run, why)
            return
        except NeedsBlob as need:
            cpu.end_step(run, began)
            wait_for_blob(self._world, run, need, partial(self._on_blob, run))
            self._wait_for_blob(run, None)
            return
        cpu.end_step(run, began)
        if ending is None:
            # Read first: `rest` can fill the batch, too late to set its timer for the next one.
            needs_cpu = run.journal.has_undelivered and not self._world.is_batch_full
            self.rest(run)
            if needs_cpu:
                self._wait_for_cpu(run, None)
            return
        self._end_code(run, ending)

    def _end_code(self, run: Run, ending: Ending) -> None:
        if ending.unreceived is not None:
            self._continue(run, ending, signals_to_carry(run, ending.unreceived))
        elif failure := self._save_memory(run, ending):
            self._fail_last_step(run, ending, failure)
        else:
            self.closing.finish(run, ending)

    def _continue(self, run: Run, ending: Ending, carried: list[Signalled]) -> None:
        failure = why_not_continue(run, carried, self._world.now)
        if failure := failure or self._save_memory(run, ending):
            self._fail_last_step(run, ending, failure)
            return
        continue_as_new(self._parts, run, ending, carried)
        self.rest(run)
        # After a commit, or a run that does nothing else would take the whole worker.
        self._world.after_commit(partial(self._go_on, run))

    def _fail_last_step(self, run: Run, ending: Ending, failure: Failure) -> None:
        outcome = Outcome(failure=failure, usage=ending.outcome.usage)
        self.closing.finish(run, Ending(outcome, run.journal.delivered - 1))

    def _save_memory(self, run: Run, ending: Ending) -> Failure | None:
        try:
            after = ending.memory.data if ending.memory else {}
            self._parts.keys.save_memory(run, ending.memory_before or {}, after)
        except OverLimit as error:
            return Failure(kind=error.kind, message=str(error))
        return None

    def set_deadline(self, run: Run) -> None:
        if run.row.request.parent is None:  # a run keeps time for its own calls
            on_deadline = partial(self.on_deadline, run)
            self._state.set_timer("run deadline", run.key, run.row.request.deadline, on_deadline)

    def rest(self, run: Run) -> None:
        if (when := run.journal.wake_at) is not None and run.begun and not run.halt:
            wake = partial(self.wake, run, _TIMER_FIRED)
            self._state.set_timer("wake", run.key, max(when, run.wakes_from), wake)
        else:
            self._state.clear_timer("wake", run.key)
        if run.journal.has_undelivered and self._world.is_batch_full and not run.halt:
            self._state.set_timer("resume", run.key, AT_ONCE, partial(self.resume, run))
        self._look_for_mail(run)
        self._parts.weigh(run)

    def _stop_for(self, run: Run, why: CannotContinue | BlobLost) -> None:
        if isinstance(why, CannotContinue):
            self.park(run, str(why))
        else:
            self.closing.fail(run, Failure(kind=why.kind, message=str(why)))

    def park(self, run: Run, why: str) -> None:
        run.in_line = None
        run.row.parked = clip(why, 2 * MAX_ERROR_BYTES)
        run.save()
        if run.journal.has_undelivered:  # it came back, so it has killed nobody
            entry = run.journal[run.journal.delivered]
            blame.clear(entry)
            run.journal.write(run.journal.delivered, entry)
        self._state.clear_timer("wake", run.key)
        self._world.event("parked", run.row.request, text=run.row.parked)
        self._parts.warn(run, "is parked", f": {run.row.parked}")
        self._parts.weigh(run)


def _counts_for_its_caller(run: Run) -> bool:
    return run.row.request.parent is not None and not run.row.idle
