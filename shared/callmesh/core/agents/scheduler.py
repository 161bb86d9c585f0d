"""Decides when a worker's agents run: concurrency, batches, rates and attempt timeouts.

A handler holds its slot until the host reports its end, even after it has been told to stop, or a
handler that ignores cancellation would break the concurrency limit. A start that may kill the
worker, or that spends from a budget, is committed before the handler begins, so that the next owner
knows of it.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from callmesh.core.agents.job import AgentQueue, Awaiting, Job, Running
from callmesh.core.agents.suspects import QUIET_SECONDS, Suspects
from callmesh.core.serving import blame
from callmesh.core.state.effects import Begin
from callmesh.core.state.observations import Queued
from callmesh.core.state.rates import next_start_after
from callmesh.core.state.turns import FairQueue, Share, share_of
from callmesh.core.state.world import World
from callmesh.definitions import AgentDefinition
from callmesh.protocol.messages import Failure, Outcome
from callmesh.protocol.rows import JobRow
from callmesh.protocol.steps import Earlier

# A long queue still takes one job of each share that has none in it, up to so many more.
_MAX_NEWCOMERS = 2048
_LEAST_WAITING_OF_A_LIMITED_TENANT = 32
_NOTHING_EARLIER = Earlier()


class Scheduler:
    def __init__(self, world: World) -> None:
        self._world = world
        self._agents = {
            name: self._queue_for(agent) for name, agent in world.service._agents.items()
        }
        self._running: dict[str, Running] = {}
        self._numbers = itertools.count(1)
        self.suspects = Suspects(world, self.guard, self.enqueue)
        self._uncommitted_blame = self._unconfirmed_claims = 0

    def is_full(self, capability: str) -> bool:
        agent = self._agents.get(capability)
        if agent is None:
            return False
        if agent.is_at_bound:
            return True
        # In format 1 a full agent holds up the others, which a mere pause must not.
        world = self._world
        return agent.has_long_queue(world.layout.agent_queue) and (
            world.table.has_history or capability not in world.directory.paused
        )

    def is_shut(self, capability: str) -> bool:
        """Whether it has no room, even for a share that has nothing waiting."""
        if not self.is_full(capability):
            return False
        agent, least = self._agents[capability], self._world.layout.agent_queue
        if agent.is_at_bound or self._world.tenants.has_limits(capability):
            return agent.is_at_bound
        return not agent.waiting or agent.has_long_queue(least, and_more=_MAX_NEWCOMERS)

    def has_room_to_spare(self, capability: str) -> bool:
        """Whether its queue is under half full."""
        agent, half = self._agents[capability], self._world.layout.agent_queue // 2
        return not agent.is_at_bound and agent.length < half

    def has_enough_of(self, capability: str, share: Share) -> bool:
        """Whether that share's further jobs must wait elsewhere, until one of these has left."""
        agent = self._agents.get(capability)
        if agent is None or not (count := agent.waiting.count(share)):
            return False
        if (fairness := agent.definition.fairness) and fairness.has_limits:
            return count >= max(fairness.concurrency or 0, _LEAST_WAITING_OF_A_LIMITED_TENANT)
        return self.is_full(capability)

    def waiting(self) -> Iterator[tuple[str, Share, int]]:
        for name, agent in self._agents.items():
            yield from ((name, share, agent.waiting.count(share)) for share in agent.waiting.shares)

    def has_free_slot(self, capability: str) -> bool:
        """Whether one more job would begin at once."""
        agent = self._agents[capability]
        definition = agent.definition
        if definition.starts_per_second:
            return not agent.open_jobs and (agent.next_start or 0.0) <= self._world.now
        return agent.open_jobs < definition.concurrency * (definition.batch_size or 1)

    @property
    def capabilities(self) -> Iterable[str]:
        return self._agents

    @property
    def has_work(self) -> bool:
        """Whether `dispatch` could do anything."""
        for agent in self._agents.values():
            if agent.waiting:
                return True
        return self.suspects.has_any

    @property
    def is_busy(self) -> bool:
        return any(running.is_wanted for running in self._running.values())

    @property
    def is_trying_suspects(self) -> bool:
        """Whether a suspect is about to begin, or a death now would be blamed on one alone."""
        return self._uncommitted_blame > 0 or self.suspects.is_quiet

    def add(self, job: Job, *, is_unclaimed: bool = False) -> None:
        """Counts the job towards its agent being full, until it is removed."""
        self._assign(job, self._agent_for(job.row.request.capability))
        if is_unclaimed and job.agent:
            job.agent.unclaimed.add(job)

    def enqueue(self, job: Job) -> bool:
        """False if this worker does not serve the job's capability."""
        agent = self._agent_for(job.row.request.capability)
        self._assign(job, agent)
        if agent is None:
            return False
        job.queued_at = self._world.now
        if not (job.row.starts and self.suspects.take(job, agent)):
            agent.waiting.add(job, share_of(job.row.request))
        return True

    def is_queued(self, job: Job) -> bool:
        return job.agent is not None and (job in job.agent.waiting or self.suspects.waits(job))

    def remove(self, job: Job, *, save: bool = True) -> None:
        """Without `save`, its partition is being dropped, and its row must not be written."""
        if job.row.trial or job.row.starts:
            self.suspects.remove(job)
        self.suspects.end_trial(job, save=save)
        self._assign(job, None)
        running, job.running = job.running, None
        if running:
            self.withdraw(running, job)

    def withdraw(self, running: Running, unwanted: Job | Awaiting) -> None:
        running.replace(unwanted, None)
        if not running.is_wanted:
            self._abandon(running)

    def dispatch(self) -> None:
        """Starts what may start."""
        if self.suspects.is_gathering:
            return
        suspect = self.suspects.next_up(self._can_try)
        if suspect and not self._try_suspect(suspect):
            return
        if not self.suspects.is_quiet:
            for agent in [each for each in self._agents.values() if each.waiting]:
                self._fill_slots(agent)

    def running(self, execution: str) -> Running | None:
        return self._running.get(execution)

    def job_of(self, execution: str, row: JobRow) -> Job | None:
        """None if it has left its partition, or is no longer wanted."""
        running = self._running.get(execution)
        for place in running.places if running else ():
            if type(place) is Job and place.row is row:
                return place
        return None

    def on_finished(self, execution: str, outcomes: Sequence[Outcome]) -> None:
        """The handler has returned. `outcomes` is empty if it was stopped."""
        if running := self._running.get(execution):
            self._free(running)
            self._report(running, outcomes)

    def on_progress(self, running: Running) -> None:
        """A step of its handler has been committed."""
        if running.agent.definition.is_part_of_run:
            self._watch(running)

    def fail(self, running: Running, failure: Failure) -> None:
        """Stops its handler, and ends the attempt."""
        self._abandon(running)
        self._report(running, itertools.repeat(Outcome(failure=failure)))

    def _report(self, running: Running, outcomes: Iterable[Outcome]) -> None:
        for number, outcome in zip(range(len(running.places)), outcomes, strict=False):
            place, running.places[number] = running.places[number], None
            if isinstance(place, Job):
                place.running = None
                self.suspects.end_trial(place)
                place.owner.on_outcome(place, outcome)
            elif place:
                place.on_outcome(outcome)

    def _assign(self, job: Job, agent: AgentQueue | None) -> None:
        if (before := job.agent) is not None:
            before.open_jobs -= 1
            before.open_bytes -= job.size
            self._stop_waiting(before, job)
            before.unclaimed.discard(job)
        if agent is not None:
            agent.open_jobs += 1
            agent.open_bytes += job.size
        job.agent = agent

    def _stop_waiting(self, agent: AgentQueue, job: Job) -> None:
        if job in agent.waiting:
            agent.waiting.discard(job)
            self._world.holds.release(job.row.request.capability, job.row.request.tenant)

    def _queue_for(self, agent: AgentDefinition) -> AgentQueue:
        return AgentQueue(agent, FairQueue(agent.capability.name, self._world.holds))

    def _agent_for(self, name: str) -> AgentQueue | None:
        service, agent = self._world.service, self._agents.get(name)
        if service._adopt is None or name in service._agents:
            return agent
        entry = self._world.directory.find(name)
        if entry is None or entry.remote is None or entry.service != service.name:
            if agent is not None and not (agent.open_jobs or agent.slots_used):
                del self._agents[name]
            return None
        if agent is None:
            agent = self._agents[name] = self._queue_for(service._adopt(entry))
        elif agent.adopted_from is not entry:
            agent.definition = service._adopt(entry)
        agent.adopted_from = entry
        return agent

    def _can_start(self, agent: AgentQueue) -> bool:
        return (
            agent.slots_used < agent.definition.concurrency
            and agent.definition.capability.name not in self._world.directory.paused
            and (agent.next_start is None or not self._must_wait_for_rate(agent, agent.next_start))
        )

    def _can_try(self, agent: AgentQueue, suspect: Job) -> bool:
        request, world = suspect.row.request, self._world
        is_limited = world.tenants.is_limited(request.capability, request.tenant, world.now)
        return self._can_start(agent) and not is_limited

    def _try_suspect(self, job: Job) -> bool:
        """False while all work waits, for the handlers that have just begun to end or to age."""
        now, agent = self._world.now, job.agent
        begun = (now if r.begun_at is None else r.begun_at for r in self._running.values())
        quiet_at = max(begun, default=0.0) + QUIET_SECONDS
        if quiet_at > now and self.suspects.needs_quiet(job):
            self._world.timers.set((None, "settle", None), quiet_at, lambda: None)
            return False
        if agent is not None:
            running = self._take_slot(agent, [job])
            self.suspects.begin_trial(job, running, is_quiet=quiet_at <= now)
            self._start(running, [job], is_trial=True)
        return True

    def _fill_slots(self, agent: AgentQueue) -> None:
        while self._next_of(agent) and self._can_start(agent) and not self._world.is_batch_full:
            if jobs := self._take_batch(agent):
                self._start(self._take_slot(agent, jobs), jobs, is_trial=False)

    def _next_of(self, agent: AgentQueue) -> Job | None:
        tenants, name, now = self._world.tenants, agent.definition.capability.name, self._world.now
        if not tenants.has_limits(name):
            return agent.waiting.first()
        return agent.waiting.first(lambda share: tenants.is_limited(name, share.tenant, now))

    def _take_batch(self, agent: AgentQueue) -> list[Job]:
        jobs: list[Job] = []
        while len(jobs) < (agent.definition.batch_size or 1) and (job := self._next_of(agent)):
            request = job.row.request
            # A retry goes alone: one bad input must not fail the same neighbours again.
            if request.attempt > 1 and jobs:
                break
            agent.waiting.note_served(job)
            self._stop_waiting(agent, job)
            if request.deadline is not None and request.deadline <= self._world.now:
                job.owner.expire(job)
                continue
            jobs.append(job)
            if request.attempt > 1:
                break
        return jobs

    def _must_wait_for_rate(self, agent: AgentQueue, next_start: float) -> bool:
        if next_start <= self._world.now:
            return False
        # Any tick is followed by a dispatch; the timer only says when one is needed.
        timer = (None, "rate", agent.definition.capability.name)
        self._world.timers.set(timer, next_start, lambda: None)
        return True

    def _take_slot(self, agent: AgentQueue, jobs: list[Job]) -> Running:
        world, name = self._world, agent.definition.capability.name
        if rate := agent.definition.starts_per_second:
            agent.next_start = next_start_after(
                agent.next_start, world.now, rate * world.owned_part
            )
        tenants = [job.row.request.tenant for job in jobs] if agent.definition.fairness else []
        for tenant in tenants:
            world.tenants.note_start(name, tenant, world.now, world.owned_part)
            world.tenants.enter(name, tenant)
        running = Running(
            f"{world.layout.worker_id}-{next(self._numbers)}", agent, [*jobs], tenants
        )
        self._running[running.id] = running
        agent.slots_used += 1
        return running

    def _start(self, running: Running, jobs: list[Job], *, is_trial: bool) -> None:
        weighty = []  # their starts must be committed first
        for job in jobs:
            row, job.running = job.row, running
            budget = row.request.budget
            # A part of a run goes on from its steps, which say what it has spent.
            is_resumable = running.agent.definition.is_part_of_run
            row.spending = budget is not None and budget.can_be_spent and not is_resumable
            if row.starts or row.spending:
                weighty.append(job)
        if weighty and not is_trial:
            self.suspects.note_company()
        for job in weighty:
            if job.row.starts:
                blame.count(job.row, self._world.life)
                self.guard()
            job.owner.save(job)
        # An earlier attempt's last step may not be committed yet, and must be before a replay.
        will_replay = jobs[0].may_have_steps and jobs[0].owner.has_steps(jobs[0])
        if self._uncommitted_blame or weighty or will_replay:
            self._world.after_commit(partial(self._begin, running))
        else:
            self._begin(running)

    def guard(self) -> None:
        """Every start waits for this commit, or a stream of deadly requests would lose it."""
        self._uncommitted_blame += 1
        self._world.after_commit(self._on_blame_committed)

    def _on_blame_committed(self) -> None:
        self._uncommitted_blame -= 1

    def await_claim(self) -> None:
        """No handler begins until this batch has passed the fence."""
        self._unconfirmed_claims += 1
        self._world.after_commit(self._on_claim_confirmed)

    def _on_claim_confirmed(self) -> None:
        self._unconfirmed_claims -= 1

    def _begin(self, running: Running) -> None:
        if not (jobs := running.jobs):
            return
        if self._unconfirmed_claims:
            self._world.after_commit(partial(self._begin, running))
            return
        now = running.begun_at = self._world.now
        running.places = [*jobs]
        begin = Begin(running.id, running.agent.definition, [], [])
        self._world.effects.begin.append(begin)
        for job in jobs:
            begin.requests.append(job.row.request)
            begin.rows.append(job.row)
            self._world.observe(Queued(job.row.request.capability, now - job.queued_at))
            self.suspects.on_begun(job)
        if begin.agent.batch_size is None and self._world.table.has_history:
            job = jobs[0]
            begin.earlier = job.owner.earlier(job) if job.may_have_steps else _NOTHING_EARLIER
        self._watch(running)

    def _watch(self, running: Running) -> None:
        if seconds := running.agent.definition.attempt_timeout:
            world, expire = self._world, partial(self._on_attempt_timeout, running, seconds)
            world.handler_timers.set((None, "attempt", running.id), world.now + seconds, expire)

    def _on_attempt_timeout(self, running: Running, seconds: float) -> None:
        message = f"the handler ran for more than its attempt_timeout of {seconds:g} s"
        self.fail(running, Failure(kind="attempt_timeout", message=message, retryable=True))

    def _abandon(self, running: Running) -> None:
        if running.begun_at is None:
            self._free(running)
            return
        self._world.effects.stop.append(running.id)
        self._stop_watching(running)

    def _free(self, running: Running) -> None:
        del self._running[running.id]
        running.agent.slots_used -= 1
        for tenant in running.tenants:
            self._world.tenants.leave(running.agent.definition.capability.name, tenant)
        self.suspects.on_freed(running)
        self._stop_watching(running)

    def _stop_watching(self, running: Running) -> None:
        self._world.handler_timers.clear((None, "attempt", running.id))
