"""Keeps a partition's jobs from running twice, when a handler has outlived an earlier owner's hold.

A job does not begin while an errand of this worker has it (`away.py`), or while another worker has
a lease on it (`leases.py`). A worker that lets go in good order marks its running jobs' rows, so
its successor waits only for those. After an eviction nothing is marked, so it waits for all, as it
does when the owner's row says that the marks are not complete.

A lease is for one attempt. So an outcome never ends a later attempt, and never counts twice.
"""

from typing import Protocol

from callmesh.core.agents.away import RENEWAL_SECONDS, Away
from callmesh.core.agents.job import Job, job_key
from callmesh.core.agents.leases import Leases
from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.agents.step_rows import StepRows
from callmesh.core.agents.suspects import call_off_trial
from callmesh.core.serving import blame
from callmesh.core.state.carriers import sent_on
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.messages import Handback, Lease, LeasedCall, Outcome, StepsTaken, Tick
from callmesh.protocol.names import partition_of
from callmesh.protocol.records import Place, Record
from callmesh.protocol.rows import ForwardRow, JobRow, row_key
from callmesh.protocol.steps import StepRow
from callmesh.protocol.values import check_json, check_value

_TICKS_FOR_WORD = 2
_DEATHS_OF_A_CRASH_LOOP = 7  # a single killer is found in fewer quick deaths than this


class PartitionJobs(Protocol):
    def find(self, message: LeasedCall) -> JobRow | None: ...
    def in_memory(self, key: str) -> Job | None: ...
    def load(self, key: str) -> Job | None: ...


class Leasing:
    def __init__(
        self, state: PartitionState, scheduler: Scheduler, away: Away, jobs: PartitionJobs
    ) -> None:
        self._state = state
        self._world = state.world
        self._scheduler = scheduler
        self._away = away
        self._jobs = jobs
        self._steps = StepRows(state)
        self._began_at = state.world.now
        self._leases = Leases(state, self._on_lapsed)

    # Taking over.

    def on_restored(self, key: str, row: JobRow) -> None:
        turn = row.request.turn
        if (row.leased or self._state.has_unmarked_leases) and not self._away.find(key, turn):
            self._leases.grant(key, turn, is_claimed=bool(row.leased))

    @property
    def is_in_crash_loop(self) -> bool:
        """New work must then wait too, or it would kill each owner before any lease had lapsed."""
        return self._state.quick_deaths >= _DEATHS_OF_A_CRASH_LOOP

    @property
    def may_lack_word(self) -> bool:
        """Whether a request that is still unread may be running elsewhere."""
        world, state = self._world, self._state
        if any(self._jobs.in_memory(key) is None for key in self._leases):
            return True
        requests = Place(world.topics.of(world.service.name, "requests"), state.partition)
        is_early = world.now < self._began_at + _TICKS_FOR_WORD * RENEWAL_SECONDS
        is_behind = requests not in world.ages.first_ends
        return (is_early or is_behind) and state.has_unmarked_leases and world.has_leases

    def wait_for_word(self, key: str, row: JobRow) -> None:
        """For a job with no row: only the first moments after a takeover are spent on that."""
        ticks = self._world.layout.lease_ticks + 1 if self.is_in_crash_loop else _TICKS_FOR_WORD
        ticks -= self._leases.ticks
        is_early = self._state.has_unmarked_leases and ticks > 0
        if is_early and not self._leases.covers(key, row.request.turn):
            self._leases.grant(key, row.request.turn, ticks, is_claimed=False)

    def intercept(self, job: Job) -> bool:
        """Takes a job that may be running already, and ends it if its outcome is here."""
        errand, job.is_leased = None, False
        if self._away or self._leases:
            turn = job.row.request.turn
            errand = self._away.find(job.key, turn)
            job.is_leased = errand is not None or self._leases.covers(job.key, turn)
        if not job.is_leased:
            job.row.leased = None
            if job.agent is not None:
                self._scheduler.add(job)  # it is unclaimed no more
            return False
        self._scheduler.add(job, is_unclaimed=not (errand or self._leases.is_claimed(job.key)))
        if errand and errand.outcome:
            self._apply(job, errand.outcome)
        return True

    # Letting go.

    def release(self, job: Job) -> bool:
        """For the last commit of an owner that lets go in good order.

        False if the job may be running, and its row does not say so.
        """
        row, running = job.row, job.running
        if running and running.begun_at is None:
            self._unschedule(job)
            blame.take_back(row, self._world.life)
            row.spending = False
            job.owner.save(job)
            self._scheduler.enqueue(job)
            return True
        self.detach(job)
        if not self._world.has_leases:  # so nobody would ever say that this start was harmless
            self._scheduler.suspects.end_trial(job)
            if running and blame.take_back(row, self._world.life):
                job.owner.save(job)
            return True
        self._scheduler.suspects.adjourn(job)
        if job.is_leased and not row.leased:
            if self._world.is_batch_full or (job.agent and job in job.agent.unclaimed):
                return False
            row.leased = True
            job.owner.save(job)
        return True

    def detach(self, job: Job) -> None:
        if job.running and job.running.begun_at is not None:
            self._away.adopt(job, job.running)
            job.is_leased = True

    def drop(self) -> None:
        self._leases.drop()

    # Outcomes.

    def on_outcome(self, job: Job, outcome: Outcome) -> None:
        if self._world.is_batch_full:
            job.is_leased = True
            self._away.keep(job, outcome)
        else:
            self._apply(job, outcome)

    def take_outcome(self, call: LeasedCall, outcome: Outcome) -> bool:
        """False if no job is at that attempt."""
        row = self._jobs.find(call)
        job = self._jobs.load(job_key(call)) if row and row.request.turn == call.turn else None
        if job is not None:
            self._unschedule(job)
            self._apply(job, outcome)
        return job is not None

    def is_over(self, call: LeasedCall) -> bool:
        """Not for a request with no row, as it may be unread, or deferred."""
        if (row := self._jobs.find(call)) is None:
            return bool(call.local) and self._moved_to(call) is None
        return row.request.turn >= call.turn if row.outcome else row.request.turn > call.turn

    def on_attempt_over(self, job: Job) -> None:
        request = job.row.request
        job.is_leased, job.row.leased = False, None
        if not (self._away or self._leases):
            return
        self._away.end(job.key, request.turn)
        if self._leases.end(job.key, request.turn):
            self._leases.recall(job.as_leased)

    def on_turn_changed(self, job: Job) -> None:
        """A later try has joined the job, so whoever runs the earlier one will be recalled."""
        if job.is_leased:
            job.owner.resume(job)

    def _apply(self, job: Job, outcome: Outcome) -> None:
        self._away.note_applied(job, outcome)
        job.owner.finish(job, outcome)

    # Steps.

    def job_for_steps(self, call: LeasedCall) -> Job | None:
        """Of a handler that runs as an errand. None if it has no job, or has begun here too."""
        key = job_key(call)
        job = self._jobs.in_memory(key)
        row = None if job else self._jobs.find(call)
        # Out of its line, or the errand's slot could be what that line waits for.
        if row and row.request.turn == call.turn and (job := self._jobs.load(key)):
            job.owner.resume(job)
        return job if job and job.is_leased and job.row.request.turn == call.turn else None

    def keep_steps(self, job: Job, steps: list[StepRow]) -> int | None:
        """As `StepRows.append`. A job that gets further is no longer blamed for earlier deaths."""
        before = job.row.starts and self._steps.count(job)
        count = self._steps.append(job, steps)
        if job.row.starts and (count or 0) > before and self._steps.pardon(job):
            self._scheduler.suspects.end_trial(job, save=False)
            blame.clear(job.row)
            job.owner.save(job)
        return count

    def _on_steps(self, message: StepsTaken, record: Record) -> None:
        call = message.call
        if (home := self._moved_to(call)) is not None and self._jobs.find(call) is None:
            self._world.effects.records.append(sent_on(record, home))
            return
        for step in message.steps:
            check_json(step.value_json, f"step {step.name}")
        execution = message.steps[0].execution
        if self._scheduler.running(execution) is None:  # or it is ours, and needs no message
            self._on_renewal(call)
            if job := self.job_for_steps(call):
                self._leases.answer_steps(execution, self.keep_steps(job, message.steps))

    # Messages.

    def on_message(self, message: Lease | Handback | StepsTaken | Tick, record: Record) -> None:
        match message:
            case StepsTaken():
                self._on_steps(message, record)
            case Tick():
                self._leases.on_tick(message)
            case Handback():
                self._on_handback(message, record)
            case Lease() if not self._world.is_own(message.life):
                for call in message.calls:
                    self._on_renewal(call)

    def _on_renewal(self, call: LeasedCall) -> None:
        if self.is_over(call):
            self._leases.recall(call)
            return
        key = job_key(call)
        self._leases.grant(key, call.turn, is_claimed=True)
        job = self._jobs.in_memory(key)
        # Once it has begun here too, the first outcome wins.
        has_not_begun = job and (job.is_leased or self._scheduler.is_queued(job))
        if job and has_not_begun and self._leases.covers(key, job.row.request.turn):
            self._unschedule(job)
            job.is_leased = True

    def _on_handback(self, message: Handback, record: Record) -> None:
        call, outcome, key = message.call, message.outcome, job_key(message.call)
        if (home := self._moved_to(call)) is not None and self._jobs.find(call) is None:
            self._world.effects.records.append(sent_on(record, home))
        elif outcome is not None:
            check_value(outcome.output, f"the output of {call.capability}")
            if self.take_outcome(call, outcome) or self.is_over(call):
                self._leases.recall(call)
        elif (job := self._jobs.in_memory(key)) and job.row.request.turn == call.turn:
            self._leases.end(key, call.turn)
            if job.is_leased and blame.take_back(job.row, message.life):
                call_off_trial(job.row)
                job.owner.save(job)
            self._on_lapsed(key)

    def _moved_to(self, call: LeasedCall) -> int | None:
        """The partition that a resize has given its job to."""
        if call.local:
            forward = self._state.get(row_key("forward", call.call_id), ForwardRow)
            return forward.partition if forward else None
        home = partition_of(call.call_id, self._world.layout.partitions)
        return None if home == self._state.partition else home

    def _on_lapsed(self, key: str) -> None:
        job = self._jobs.in_memory(key)
        if job and job.is_leased:
            job.owner.resume(job)

    def _unschedule(self, job: Job) -> None:
        """Takes it out of its queue, or stops its handler."""
        self._scheduler.remove(job)
        self._scheduler.add(job)
