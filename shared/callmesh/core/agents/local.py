"""A run's calls to agents of its own service, which stay in the run's worker.

Such a job has no request, reply or row of its own. What its next owner must know is in the row of
its call, and its outcome is in the run's journal by the end of the step that ends it. It shares the
queues, slots, leases and suspicion of every other job. It begins once its call is committed, unless
its agent is read-only.

A call travels through Kafka instead if it must wait for a person, or on disk, or if another worker
may be able to begin it sooner. One that has steps stays on the path where those are.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from callmesh.core.agents.job import Job, local_key, lost
from callmesh.core.agents.jobs import Jobs
from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.agents.step_rows import StepRows
from callmesh.core.calling.calls import Calls
from callmesh.core.calling.routes import misrouted
from callmesh.core.serving.lines import Lines
from callmesh.core.serving.shares import fill_in_share, lacks_share
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.numbered import conversation_of, delete_all, read_all, steps_of_run
from callmesh.core.state.observations import Ended, Stayed
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.timers import HISTORY_POLL_SECONDS
from callmesh.core.state.traces import traceparent_of_call
from callmesh.core.state.turns import share_of
from callmesh.core.workflow.commands import RunId, run_of
from callmesh.definitions import AgentDefinition
from callmesh.protocol.blobs import is_reference
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import Failure, Outcome, Request
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import CallRow, JobRow, LocalJob, MemoryRow, row_key
from callmesh.protocol.steps import CONVERSATION, Earlier
from callmesh.protocol.values import BadValue


class LocalJobs:
    """One partition's. `calls` and `key_of` must be set before any call is made."""

    calls: Calls
    key_of: Callable[[RunId], str | None]

    def __init__(
        self, state: PartitionState, jobs: Jobs, scheduler: Scheduler, lines: Lines
    ) -> None:
        self._state = state
        self._world = state.world
        self._jobs = jobs
        self._leasing = jobs.leasing
        self._scheduler = scheduler
        self._lines = lines
        self._steps = StepRows(state)
        self._uncommitted: defaultdict[int, list[Job]] = defaultdict(list)  # by batch
        # For the events of a handler that outlives this worker's hold on the partition.
        replies = state.world.topics.of(state.world.service.name, "replies")
        self._address = [ReplyAddress(topic=replies, partition=state.partition)]

    # What a run's calls ask.

    def agent_for(self, call: CallRow, server: Registration) -> AgentDefinition | None:
        """None if the request must travel."""
        request, table = call.request, self._world.table
        name, agent = request.capability, self._agent_of(request)
        if agent is None or not table.has_history:
            return None
        steps_are = call.steps and call.steps.get(name)
        if agent.is_part_of_run or steps_are == "here":
            self._has_share(agent, request)  # which fills in a tenant that a redrive has cleared
            return agent
        is_own = server.service == self._world.service.name and server.kind == "agent"
        if steps_are or not is_own or not self._has_share(agent, request):
            return None
        if self._must_wait_on_disk(request):
            return None
        is_home = server.partition_for(request.call_id) in table.partitions
        return agent if is_home or self._scheduler.has_free_slot(name) else None

    def start(self, call: CallRow, *, early: bool) -> None:
        world = self._world
        call.local = LocalJob(accepted_at=world.now)
        job = self._track(call, call.local)
        job.may_have_steps = bool(call.steps) or self._is_part_of_run(job)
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

    def drop_steps(self, call: CallRow, capability: str) -> None:
        delete_all(self._state.table, _steps_of_call(call, capability))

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
        elif agent.is_part_of_run and self._awaits_conversation(job):
            later = self._world.now + HISTORY_POLL_SECONDS
            self._state.set_timer("job retry", job.key, later, partial(self._resume_if_idle, job))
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

    def steps_key(self, job: Job) -> str:
        call = self._call_of(job)
        if self._is_part_of_run(job):
            return steps_of_run(*run_of(call))
        return _steps_of_call(call, job.row.request.capability)

    def has_steps(self, job: Job) -> bool:
        return self._steps.has_any(job)

    def earlier(self, job: Job) -> Earlier:
        earlier = Earlier(steps=self._steps.read(job), is_of_run=self._is_part_of_run(job))
        earlier.key = self.key_of(run_of(self._call_of(job))) if earlier.is_of_run else None
        if earlier.is_of_run and (found := self._conversation_of(job)):
            prefix, so_far = found
            rows = itertools.islice(read_all(self._state.table, prefix), so_far["rows"])
            earlier.conversation, earlier.turns = [*rows], so_far["turns"]
        return earlier

    def finish(self, job: Job, outcome: Outcome) -> None:
        call, outcome = self._call_of(job), outcome.without(self._world.layout.secrets)
        if outcome.failure:
            outcome = self._steps.with_usage(job, outcome)
            if self._is_part_of_run(job):  # it was granted all that was left, and used only this
                outcome = replace(outcome, charged=outcome.usage)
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

    def _must_wait_on_disk(self, request: Request) -> bool:
        """A call may pass the line while the agent has room to spare.

        That line waits only for the CPU. If every call travelled to join it, at twice the cost of
        staying, it might not empty for as long as new runs keep coming.
        """
        name, share = request.capability, share_of(request)
        if self._scheduler.has_room_to_spare(name):
            return self._scheduler.has_enough_of(name, share)
        return self._lines.must_wait(name, "job", share)

    def _has_share(self, agent: AgentDefinition, request: Request) -> bool:
        """If not, the request travels, to have its big input loaded or to be refused."""
        if lacks_share(agent, request) and not is_reference(request.input):
            with suppress(BadValue):
                value = agent.capability._decode_input(request.input_json)
                fill_in_share(self._world, agent, request, value)
        return not lacks_share(agent, request)

    def _is_part_of_run(self, job: Job) -> bool:
        agent = self._agent_of(job.row.request)
        return agent is not None and agent.is_part_of_run

    def _conversation_of(self, job: Job) -> tuple[str, dict[str, int]] | None:
        """The prefix of its rows, and how far it has come."""
        run = run_of(self._call_of(job))
        if (key := self.key_of(run)) is None:
            return None
        row = self._state.get(row_key("memory", run[0], key), MemoryRow)
        so_far = row.memory.get(CONVERSATION) if row else None
        return (conversation_of(run[0], key), so_far) if so_far else None

    def _awaits_conversation(self, job: Job) -> bool:
        return self._state.table.is_reading("history") and self._conversation_of(job) is not None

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

    def _resume_if_idle(self, job: Job) -> None:
        if job.running is None:  # a lease that lapsed may have resumed it meanwhile
            self._resume_if_open(job)

    def _close(self, job: Job, outcome: Outcome) -> None:
        row, world = job.row, self._world
        self._leasing.on_attempt_over(job)
        self._scheduler.remove(job, save=False)
        del self._jobs.open[job.key]
        call = self._call_of(job)
        call.local = None
        if job.may_have_steps and not self._is_part_of_run(job):
            if outcome.failure is None:
                self._steps.delete(job)
            elif self._steps.has_any(job):
                call.steps = (call.steps or {}) | {row.request.capability: "here"}
        world.observe(Ended("agent", row, row.accepted_at, world.now, outcome))


def _steps_of_call(call: CallRow, capability: str) -> str:
    return row_key("step/call", *run_of(call), call.request.call_id, capability)
