"""A run's calls to agents of its own service, which stay in the run's worker.

Such a job has no request, reply or row of its own. What its next owner must know is in the row of
its call, and its outcome is in the run's journal by the end of the step that ends it. It shares the
queues, slots, leases and suspicion of every other job. It begins once its call is committed, unless
its agent is read-only.

A call travels through Kafka instead if it must wait for a person, or on disk, or if another worker
may be able to begin it sooner.
"""

from collections import defaultdict
from functools import partial

from callmesh.core.agents.job import Job, local_key, lost
from callmesh.core.agents.jobs import Jobs
from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.calling.calls import Calls
from callmesh.core.calling.routes import misrouted
from callmesh.core.serving.lines import Lines
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.observations import Ended, Stayed
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.traces import traceparent_of_call
from callmesh.definitions import AgentDefinition
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import Failure, Outcome, Request
from callmesh.protocol.rows import CallRow, JobRow, LocalJob


class LocalJobs:
    """One partition's. `calls` must be set before any call is made."""

    calls: Calls

    def __init__(
        self, state: PartitionState, jobs: Jobs, scheduler: Scheduler, lines: Lines
    ) -> None:
        self._state = state
        self._world = state.world
        self._jobs = jobs
        self._leasing = jobs.leasing
        self._scheduler = scheduler
        self._lines = lines
        self._uncommitted: defaultdict[int, list[Job]] = defaultdict(list)  # by batch
        # For the events of a handler that outlives this worker's hold on the partition.
        replies = state.world.topics.of(state.world.service.name, "replies")
        self._address = [ReplyAddress(topic=replies, partition=state.partition)]

    # What a run's calls ask.

    def agent_for(self, request: Request, home: int) -> AgentDefinition | None:
        """None if the request must travel. `home` is the partition that it would go to."""
        name, table = request.capability, self._world.table
        agent = self._agent_of(request)
        if agent is None or not table.has_history or self._lines.must_wait(name, "job"):
            return None
        return agent if home in table.partitions or self._scheduler.has_free_slot(name) else None

    def start(self, call: CallRow, *, early: bool) -> None:
        world = self._world
        call.local = LocalJob(accepted_at=world.now)
        job = self._track(call, call.local)
        world.observe(Stayed(call.request))
        world.hold_until_commit(call.request.input_json)
        if self._leasing.is_in_crash_loop:
            self._leasing.wait_for_word(job.key, job.row)
        if early:
            world.early_jobs.add(world.batch, job.row)
            self.resume(job)
            return
        self._scheduler.add(job, is_unclaimed=True)  # so that it counts as waiting
        if world.batch not in self._uncommitted:
            world.after_commit(partial(self._on_committed, world.batch))
        self._uncommitted[world.batch].append(job)

    def restore(self, call: CallRow, local: LocalJob) -> None:
        job = self._track(call, local)
        row = job.row
        row.is_committed = True
        row.starts, row.started_by, row.trial = local.starts or 0, local.started_by, local.trial
        row.leased, row.spending = local.leased, bool(local.spending)
        self._jobs.weigh_restored(job.key, row)
        self._scheduler.add(job)
        # From a timer: its outcome may be here, and no workflow may run before the claim.
        self._state.set_timer("job retry", job.key, AT_ONCE, partial(self._resume_if_open, job))

    def cancel(self, call: CallRow, reason: str) -> None:
        self._close(
            self._jobs.open[local_key(call.request)],
            Outcome(failure=Failure(kind="cancelled", message=reason)),
        )

    # What the scheduler and the leases ask.

    def resume(self, job: Job) -> None:
        if self._leasing.intercept(job):
            return
        request = job.row.request
        agent = self._agent_of(request)
        if job.row.spending:
            self.finish(job, lost())
        elif agent is None:  # this worker has other code than the one that made the call
            self.finish(job, Outcome(failure=misrouted(may_have_happened=True)))
        else:
            self._scheduler.enqueue(job)

    def save(self, job: Job) -> None:
        call, row = self._call_of(job), job.row
        call.local = LocalJob(
            accepted_at=row.accepted_at,
            starts=row.starts or None,
            started_by=row.started_by,
            trial=row.trial,
            leased=row.leased,
            spending=row.spending or None,
        )
        self.calls.open.save(call)

    def on_outcome(self, job: Job, outcome: Outcome) -> None:
        self._leasing.on_outcome(job, outcome)

    def finish(self, job: Job, outcome: Outcome) -> None:
        call, outcome = self._call_of(job), outcome.without(self._world.layout.secrets)
        self._close(job, outcome)
        self._world.hold_until_commit(outcome.output_json)
        # If the run's next step is what killed a worker, the job must not get the blame again.
        self._state.has_suspect_input = job.row.starts > 0
        self.calls.on_outcome(call, outcome, is_local=True)
        self._state.has_suspect_input = False

    def expire(self, job: Job) -> None:
        """There is nothing to do: its call's own timer is due, and will cancel it."""

    # Bookkeeping.

    def _agent_of(self, request: Request) -> AgentDefinition | None:
        agent = self._world.service._agents.get(request.capability)
        return agent if agent and agent.approval is None else None

    def _call_of(self, job: Job) -> CallRow:
        call = self.calls.open.get(job.row.request.call_id)
        if call is None:
            raise RuntimeError(f"{job.key} has outlived its call")
        return call

    def _track(self, call: CallRow, local: LocalJob) -> Job:
        request, key = call.request, local_key(call.request)
        row = JobRow(
            request=request,
            reply_to=self._address,
            traceparent=traceparent_of_call(call),
            accepted_at=local.accepted_at,
            order=request.attempt + request.waits,  # only for its span
        )
        size = len(request.input_json.text)
        job = self._jobs.open[key] = Job(self, self._state.partition, key, row, size, True)
        return job

    def _on_committed(self, batch: int) -> None:
        for job in self._uncommitted.pop(batch):
            self._resume_if_open(job)

    def _resume_if_open(self, job: Job) -> None:
        if self._jobs.open.get(job.key) is job:
            self.resume(job)

    def _close(self, job: Job, outcome: Outcome) -> None:
        row, world = job.row, self._world
        self._leasing.on_attempt_over(job)
        self._scheduler.remove(job, save=False)
        del self._jobs.open[job.key]
        self._call_of(job).local = None
        world.observe(Ended("agent", row, row.accepted_at, world.now, outcome))
