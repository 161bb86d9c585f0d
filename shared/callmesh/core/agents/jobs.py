"""Requests to agents, from acceptance to their stored outcome."""

import math
from dataclasses import replace
from functools import partial

from callmesh.core.agents.away import Away
from callmesh.core.agents.job import Job, job_key, lost, steps_of_job
from callmesh.core.agents.leasing import Leasing
from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.agents.step_rows import StepRows
from callmesh.core.calling.retries import final_failure, next_turn, note_failure, timed_out
from callmesh.core.calling.routes import misrouted
from callmesh.core.serving import blame
from callmesh.core.serving.lines import Lines
from callmesh.core.serving.questions import Questions, denial_of
from callmesh.core.serving.request_log import Arrival, RequestLog, cancelled
from callmesh.core.state.numbered import delete_all
from callmesh.core.state.observations import Census
from callmesh.core.state.partition_state import PartitionState, decode_as
from callmesh.core.state.turns import share_of
from callmesh.protocol.base import add_usage
from callmesh.protocol.erasure import erased_failure, erased_request
from callmesh.protocol.messages import Addressed, CallClosed, Cancel, Failure, LeasedCall, Outcome
from callmesh.protocol.retry import Retry
from callmesh.protocol.rows import Dormancy, JobRow, QuestionRow, Tries
from callmesh.protocol.status import status_of
from callmesh.protocol.steps import Earlier

# A run sends each attempt exactly once, so its calls need not be remembered for long.
CHILD_WINDOW_SECONDS = 600.0
# For a calling run that never says that it has given up.
_STEPS_KEPT_SECONDS = 30 * 86_400.0
_REDEPLOY_SECONDS = 5.0
_TIMERS = "job retry", "job deadline"


class Jobs:
    """The agents' work on one partition.

    A handler starts before its row is committed, so an earlier owner may have run any request.
    That is why a cancellation or a deadline here never says that nothing has happened.
    """

    def __init__(
        self,
        state: PartitionState,
        requests: RequestLog,
        scheduler: Scheduler,
        away: Away,
        questions: Questions,
        lines: Lines,
    ) -> None:
        self._questions = questions
        self._state = state
        self._world = state.world
        self._requests = requests
        self._scheduler = scheduler
        self._lines = lines
        self._steps = StepRows(state)
        self.open: dict[str, Job] = {}
        self.leasing = Leasing(state, scheduler, away, self)

    def find(self, message: Addressed | LeasedCall) -> JobRow | None:
        return self._find(job_key(message))

    def _find(self, key: str) -> JobRow | None:
        return self.open[key].row if key in self.open else self._state.get(key, JobRow)

    def accept(self, arrival: Arrival) -> None:
        request, key = arrival.request, job_key(arrival.request)
        known = self._find(key)
        if known is not None and not self._requests.repeat(key, known, arrival):
            if key in self.open:
                self.leasing.on_turn_changed(self.open[key])
            return
        row = JobRow(
            request=request,
            reply_to=[arrival.address] if arrival.address else [],
            traceparent=arrival.traceparent,
            accepted_at=self._world.now,
            order=self._requests.ownership.next_order(),
        )
        if self.leasing.is_in_crash_loop:
            self.leasing.wait_for_word(key, row)
        if arrival.age == "oldest":
            self._suspect(key, row)
        elif arrival.age == "unread" and self._state.suspects_input:
            self._scheduler.guard()  # so that if it does kill, the next owner finds its row
        self._requests.announce(request, eager=True)
        size = self._requests.save_accepted(key, row, is_new=known is None)
        job = self._track(key, row, size, is_counted=False)
        job.may_have_steps = known is not None or request.turn != (0, 1, 0)
        if cancel := self._requests.early.take_cancel(request):
            self._close(job, Outcome(failure=cancelled(cancel, may_have_happened=True)))
        else:
            self._enter(job)

    def restore(self, key: str, row: JobRow, size: int) -> None:
        self.weigh_restored(key, row)
        job = self._track(key, row, size)
        self._world.pace((self._state.partition, "job retry", key), partial(self.resume, job))

    def weigh_restored(self, key: str, row: JobRow) -> None:
        """Whether the last owner may have died of it, or may still be running it."""
        if blame.pardon(row, self._world):
            row.trial = None
        if self._state.after_crash:
            blame.assume_first_start(row, self._state)
        self.leasing.on_restored(key, row)

    def _suspect(self, key: str, row: JobRow) -> None:
        """For a job that the last owner may have begun, though no commit says so."""
        self.leasing.wait_for_word(key, row)
        if self._state.suspects_input:
            blame.assume_first_start(row, self._state)

    def resume(self, job: Job) -> None:
        """Goes on with a job as its row has it."""
        key, row = job.key, job.row
        if self.leasing.intercept(job):
            return
        if row.spending:
            self.finish(job, lost())
        elif row.tries and row.tries.retry_at:
            self._state.set_timer("job retry", key, row.tries.retry_at, partial(self._offer, job))
        else:
            self._offer(job)

    def cancel(self, cancel: Cancel) -> None:
        row = self.find(cancel)
        if row and cancel.covers(row.request) and (job := self.load(job_key(cancel))):
            self._close(job, Outcome(failure=cancelled(cancel, may_have_happened=True)))

    def erase(self, key: str) -> None:
        if job := self.load(key):
            row = job.row
            row.request, row.tries, job.events = erased_request(row.request), None, None
            if row.request.parent is not None:  # its run is under the same key, and ends too
                row.reply_to = []
            self._close(job, Outcome(failure=erased_failure()))

    def on_call_closed(self, message: CallClosed) -> None:
        """Unless an operator's retry has made the call again meanwhile."""
        row = self.find(message)
        if row is None or row.outcome is not None:
            delete_all(self._state.table, steps_of_job(job_key(message)))

    def on_decision(self, question: QuestionRow) -> bool:
        """False if the approval was not for a job."""
        job = self.load(job_key(question.asker))
        if job is None:
            return False
        if denial := denial_of(question):
            self._close(job, Outcome(failure=denial))
        else:
            # Or a crash could lose the approval of something that has been done.
            self._world.after_commit(partial(self._enter_if_open, job))
        return True

    def _enter_if_open(self, job: Job) -> None:
        if self.open.get(job.key) is job:
            job.ready_since = self._world.now
            self._enter(job)

    def admit(self, key: str) -> None:
        """Its turn in the line has come."""
        dormancy = self._state.read(key, JobRow).dormant
        if dormancy and (job := self.load(key)) and not self._take_stored_outcome(job):
            if self._requests.ownership.inherited(job.row.order):
                self._suspect(key, job.row)
            self._offer(job)
            job.ready_since = job.queued_at = dormancy.ready_at or self._world.now

    def try_again(self, key: str) -> None:
        if job := self.load(key):
            self._enter(job)

    def on_due(self, key: str) -> None:
        if (job := self.load(key)) is None:
            return
        request = job.row.request
        if request.not_before is None or (request.deadline or math.inf) <= self._world.now:
            self.expire(job)
        else:
            job.row.request = replace(request, not_before=None)
            job.row.revised_at = job.ready_since = self._world.now
            self.save(job)
            # Or the next owner would find it still put off, and count no death against it.
            self._world.after_commit(partial(self._enter_if_open, job))

    def on_history_read(self) -> None:
        for job in [job for job in self.open.values() if not job.is_local]:
            settle = partial(self._take_stored_outcome, job)
            self._world.pace((self._state.partition, "stored outcome", job.key), settle)

    def _take_stored_outcome(self, job: Job) -> bool:
        """A run's first try is accepted before the history is read, so it may be a repeat."""
        table = self._state.table
        stored = None if table.is_reading("history") else table.history.get(job.key)
        if stored is None or self.open.get(job.key) is not job:
            return False
        row, ended = job.row, decode_as(job.key, stored, JobRow)
        if ended.outcome is None or (
            ended.outcome.failure and row.request.turn > ended.request.turn
        ):
            return False
        self.leasing.on_attempt_over(job)
        self._forget(job)
        self._steps.delete(job)
        self._requests.reply(ended.request, ended.outcome, row.reply_to, row.traceparent)
        self._state.put(job.key, ended)
        return True

    def count_into(self, census: Census) -> None:
        for job in self.open.values():
            if job.row.request.parent is None:
                census.outside_calls[status_of(job.row, [], None, True)[0]] += 1
            if job.agent is not None:  # or it waits for a person
                name = job.row.request.capability
                census.jobs[name] += 1
                census.note_wait(name, self._world.now - (job.ready_since or job.row.accepted_at))

    def release(self) -> bool:
        """Whether every job that may be running says so in its row."""
        are_marked = [self.leasing.release(job) for job in list(self.open.values())]
        return all(are_marked) and not self.leasing.may_lack_word

    def drop(self) -> None:
        for job in self.open.values():
            self.leasing.detach(job)
            self._scheduler.remove(job, save=False)
        self.leasing.drop()
        self.open.clear()

    # What the scheduler calls.

    def save(self, job: Job) -> None:
        self._state.put(job.key, job.row)

    def on_outcome(self, job: Job, outcome: Outcome) -> None:
        self.leasing.on_outcome(job, outcome)

    def steps_key(self, job: Job) -> str:
        return steps_of_job(job.key)

    def has_steps(self, job: Job) -> bool:
        return self._steps.has_any(job)

    def earlier(self, job: Job) -> Earlier:
        return Earlier(steps=self._steps.read(job))

    def finish(self, job: Job, outcome: Outcome) -> None:
        outcome = self._steps.with_usage(job, outcome).without(self._world.layout.secrets)
        row, failure = job.row, outcome.failure
        if failure is None or row.request.parent is not None or row.spending:
            self._close(job, outcome)
            return
        # A client may be gone by now, so its retries happen here.
        tries = row.tries = row.tries or Tries()
        retry = row.request.retry or Retry()
        note_failure(tries, retry, row.request, failure, outcome.usage, self._world.now)
        tries.traceback = outcome.traceback or tries.traceback
        if tries.retry_at is None:
            self._close(job, Outcome(failure=failure))
            return
        self._world.count(
            "retries" if failure.retry_after is None else "waits", row.request.capability
        )
        self._world.event("retrying", row.request, eager=True, failure=failure)
        self.leasing.on_attempt_over(job)
        row.request = next_turn(row.request, failure)
        blame.clear(row)
        self.save(job)
        # Or a rollback would leave the row at one attempt, and a handler running the next.
        self._world.after_commit(partial(self._retry, job, tries.retry_at))

    def _retry(self, job: Job, when: float) -> None:
        if self.open.get(job.key) is job:
            self._state.set_timer("job retry", job.key, when, partial(self._offer, job))

    def expire(self, job: Job) -> None:
        request = job.row.request
        if request.parent is None:  # a run counts its own
            self._world.count("timeouts", request.capability)
        why = f"{request.capability} did not finish before the caller's deadline"
        self._close(job, Outcome(failure=timed_out(job.row.tries, why, may_have_happened=True)))

    # Bookkeeping.

    def _track(self, key: str, row: JobRow, size: int, *, is_counted: bool = True) -> Job:
        job = self.open[key] = Job(self, self._state.partition, key, row, size)
        if is_counted:
            self._scheduler.add(job)
        if row.request.parent is None:  # a run keeps time for its own calls
            deadline = row.request.deadline
            self._state.set_timer("job deadline", key, deadline, partial(self.expire, job))
        return job

    def in_memory(self, key: str) -> Job | None:
        return self.open.get(key)

    def load(self, key: str) -> Job | None:
        """An open job, brought into memory if it is dormant."""
        if key in self.open:
            return self.open[key]
        row = self._state.get(key, JobRow)
        if row is None or row.dormant is None:
            return None
        row.dormant = None
        return self._track(key, row, self._state.put(key, row))

    def _put_away(self, job: Job, dormancy: Dormancy) -> None:
        times = self._state.timer("job deadline", job.key), job.row.request.not_before
        dormancy.due_at = min((when for when in times if when is not None), default=None)
        self._forget(job)
        job.row.dormant = dormancy
        self.save(job)

    def _forget(self, job: Job) -> None:
        del self.open[job.key]
        self._scheduler.remove(job)
        self._state.clear_timers(_TIMERS, job.key)

    def _enter(self, job: Job) -> None:
        if job.agent is not None:
            self._scheduler.remove(job)  # or a big job would find its agent full of itself
        name, share = job.row.request.capability, share_of(job.row.request)
        if job.row.request.not_before is not None:
            self._put_away(job, Dormancy())
        elif self._lines.must_wait(name, "job", share):
            self._requests.report_idle(job.key, job.row, False)
            dormancy = Dormancy(queued=True, line="job", ready_at=self._world.now)
            dormancy.share = self._lines.place_for(name, "job", share)
            self._put_away(job, dormancy)
        else:
            self._offer(job)

    def _offer(self, job: Job) -> None:
        if self.leasing.intercept(job):
            return
        service, name = self._world.service, job.row.request.capability
        agent = service._agents.get(name)
        if job.row.request.is_early and not (agent and agent.read_only):
            self._close(job, Outcome(failure=misrouted(may_have_happened=False)))
            return
        if (
            agent
            and agent.approval
            and self._questions.awaits_approval(job.row.request, agent.approval)
        ):
            self._scheduler.remove(job)
            self._requests.report_idle(job.key, job.row, True)
            if self._world.table.has_history:
                self._put_away(job, Dormancy(unapproved=True))
            return
        self._questions.withdraw_all(job.row.request)  # if new code needs no approval
        self._requests.report_idle(job.key, job.row, False)
        if self._scheduler.enqueue(job):
            return
        # In a rolling deploy, the caller's next try may reach a worker that does serve it.
        failure = Failure(
            kind="unavailable",
            message=f"service {service.name} does not serve {name}",
            retry_after=_REDEPLOY_SECONDS if job.row.request.parent else None,
            may_have_happened=False,
        )
        self.finish(job, Outcome(failure=failure))

    def _close(self, job: Job, outcome: Outcome) -> None:
        row, tries = job.row, job.row.tries
        self.leasing.on_attempt_over(job)
        self._forget(job)
        self._questions.withdraw_all(row.request)
        if tries:
            outcome = Outcome(
                output=outcome.output,
                failure=outcome.failure and final_failure(tries, outcome.failure),
                usage=add_usage(tries.usage, outcome.usage),
                traceback=outcome.traceback or tries.traceback,
            )
        # Only a calling run knows whether it will try again.
        if outcome.failure and row.request.parent is not None and self._steps.has_any(job):
            outcome = replace(outcome, has_steps=True)
        else:
            self._steps.delete(job)
        self._requests.settle(
            row, outcome, tries.failures if tries else [], eager=True, events=job.events
        )
        window = self._world.layout.duplicate_window
        if row.request.parent is not None:
            window = _STEPS_KEPT_SECONDS if outcome.has_steps else min(window, CHILD_WINDOW_SECONDS)
        row.request = row.request.without_input()
        row.tries, row.spending = None, False
        blame.clear(row)
        row.expires_at = self._world.now + window
        self._requests.save_ended(job.key, row)
