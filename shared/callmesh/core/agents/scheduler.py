"""Decides when a worker's agents run: concurrency, batches, rates and attempt timeouts.

A handler holds its slot until the host reports its end, even after it has been told to stop, or a
handler that ignores cancellation would break the concurrency limit. A start that may kill the
worker, or that spends from a budget, is committed before the handler begins, so that the next owner
knows of it.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from callmesh.core.state.effects import Begin
from callmesh.core.state.observations import Queued
from callmesh.core.state.traces import span_of_work
from callmesh.core.state.world import World
from callmesh.definitions import AgentDefinition
from callmesh.protocol.messages import Failure, Outcome
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import JobRow

MAX_OPEN_JOBS = 50_000
MAX_OPEN_BYTES = 64_000_000
# Ticks are coarse, so a rate may catch up on this much of the past.
_RATE_SLACK_SECONDS = 0.1
_STARTS_BEFORE_ALONE = 2


class JobOwner(Protocol):
    def save(self, job: "Job") -> None: ...
    def finish(self, job: "Job", outcome: Outcome) -> None: ...
    def expire(self, job: "Job") -> None: ...


@dataclass(eq=False, slots=True)
class Job:
    owner: JobOwner
    key: str
    row: JobRow
    size: int
    agent: "AgentQueue | None" = None
    running: "Running | None" = None
    queued_at: float = 0.0
    ready_since: float | None = None  # if later than its acceptance


@dataclass(eq=False, slots=True)
class Running:
    """One execution of a handler. It holds its slot until the host reports its end."""

    id: str
    agent: "AgentQueue"
    jobs: list[Job]
    begun: bool = False
    counted: bool = False

    @property
    def wanted(self) -> list[Job]:
        return [job for job in self.jobs if job.running is self]


@dataclass(eq=False, slots=True)
class AgentQueue:
    definition: AgentDefinition
    waiting: OrderedDict[Job, None] = field(default_factory=OrderedDict)
    open_jobs: int = 0
    open_bytes: int = 0
    slots_used: int = 0
    next_start: float | None = None
    adopted_from: Registration | None = None

    def has_long_queue(self, least: int) -> bool:
        at_once = self.definition.concurrency * (self.definition.batch_size or 1)
        return len(self.waiting) >= max(at_once, least) + at_once * (not self.slots_used)

    @property
    def is_at_bound(self) -> bool:
        """Jobs that are backing off are in no queue, and count only here."""
        return self.open_jobs >= MAX_OPEN_JOBS or self.open_bytes >= MAX_OPEN_BYTES


class Scheduler:
    def __init__(self, world: World) -> None:
        self._world = world
        self._agents = {name: AgentQueue(agent) for name, agent in world.service._agents.items()}
        self._running: dict[str, Running] = {}
        self._numbers = itertools.count(1)
        self._repeat_suspects: dict[Job, AgentQueue] = {}
        self._alone: Running | None = None
        self._uncommitted_counts = 0
        self._uncommitted_turns: set[Running] = set()

    def is_full(self, capability: str) -> bool:
        agent = self._agents.get(capability)
        if agent is None:
            return False
        # In format 1 a full agent holds up the others, which a mere pause must not.
        is_excused = (
            capability in self._world.directory.paused and not self._world.table.has_history
        )
        return agent.is_at_bound or (
            agent.has_long_queue(self._world.layout.agent_queue) and not is_excused
        )

    @property
    def capabilities(self) -> Iterable[str]:
        return self._agents

    @property
    def is_busy(self) -> bool:
        return any(running.wanted for running in self._running.values())

    @property
    def is_trying_suspects(self) -> bool:
        """Whether a suspect is about to begin, or a death now would be blamed on one alone."""
        return bool(self._alone or self._uncommitted_turns or self._uncommitted_counts)

    def add(self, job: Job) -> None:
        """Counts the job towards its agent being full, until it is removed."""
        self._assign(job, self._agent_for(job.row.request.capability))

    def enqueue(self, job: Job) -> bool:
        """False if this worker does not serve the job's capability."""
        agent = self._agent_for(job.row.request.capability)
        self._assign(job, agent)
        if agent is None:
            return False
        job.queued_at = self._world.now
        if job.row.starts >= _STARTS_BEFORE_ALONE:
            self._repeat_suspects[job] = agent
        else:
            agent.waiting[job] = None
        return True

    def remove(self, job: Job) -> None:
        self._repeat_suspects.pop(job, None)
        self._assign(job, None)
        running, job.running = job.running, None
        if running and not running.wanted:
            self._abandon(running)

    def dispatch(self, share: float) -> None:
        """Starts what may start. `share` is this worker's part of the service's partitions."""
        if self._alone is not None:
            return
        if self._repeat_suspects:
            # Alone, so that if the worker dies again, the blame is certain.
            if not self.is_busy:
                job = next(iter(self._repeat_suspects))
                self._alone = self._start(self._repeat_suspects.pop(job), [job])
            return
        if self._uncommitted_turns:
            # A death now would be blamed on the suspect, whose row still says that it runs.
            return
        for name, agent in list(self._agents.items()):
            if name not in self._world.directory.paused:
                self._fill_slots(agent, share)

    def on_finished(self, execution: str, outcomes: Sequence[Outcome]) -> None:
        """The handler has returned. `outcomes` is empty if it was stopped."""
        running = self._running.get(execution)
        if running is None:
            return
        self._free(running)
        for job, outcome in zip(running.jobs, outcomes, strict=False):
            self._world.pace((None, "finish", job), partial(self._finish, running, job, outcome))
        if self._alone is running:
            self._world.pace((None, "turn", execution), partial(self._end_turn, running))

    def _finish(self, running: Running, job: Job, outcome: Outcome) -> None:
        if job.running is running:
            job.running = None
            job.owner.finish(job, outcome)

    def absolve(self) -> None:
        """The worker is letting go in good order, so what it started did not kill it."""
        for running in self._running.values():
            if running.counted:
                running.counted = False
                for job in running.wanted:
                    job.row.starts = max(job.row.starts - 1, 0)
                    job.owner.save(job)

    def _assign(self, job: Job, agent: AgentQueue | None) -> None:
        if job.agent is not None:
            job.agent.open_jobs -= 1
            job.agent.open_bytes -= job.size
            job.agent.waiting.pop(job, None)
        if agent is not None:
            agent.open_jobs += 1
            agent.open_bytes += job.size
        job.agent = agent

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
            agent = self._agents[name] = AgentQueue(service._adopt(entry))
        elif agent.adopted_from is not entry:
            agent.definition = service._adopt(entry)
        agent.adopted_from = entry
        return agent

    def _fill_slots(self, agent: AgentQueue, share: float) -> None:
        while agent.waiting and agent.slots_used < agent.definition.concurrency:
            if self._world.is_batch_full or self._must_wait_for_rate(agent):
                return
            if jobs := self._take_batch(agent):
                self._spend_rate(agent, share)
                self._start(agent, jobs)

    def _take_batch(self, agent: AgentQueue) -> list[Job]:
        jobs: list[Job] = []
        while agent.waiting and len(jobs) < (agent.definition.batch_size or 1):
            job = next(iter(agent.waiting))
            request = job.row.request
            # A retry goes alone: one bad input must not fail the same neighbours again.
            if request.attempt > 1 and jobs:
                break
            del agent.waiting[job]
            if request.deadline is not None and request.deadline <= self._world.now:
                job.owner.expire(job)
                continue
            jobs.append(job)
            if request.attempt > 1:
                break
        return jobs

    def _must_wait_for_rate(self, agent: AgentQueue) -> bool:
        if agent.next_start is None or agent.next_start <= self._world.now:
            return False
        # Any tick is followed by a dispatch; the timer only says when one is needed.
        timer = (None, "rate", agent.definition.capability.name)
        self._world.timers.set(timer, agent.next_start, lambda: None)
        return True

    def _spend_rate(self, agent: AgentQueue, share: float) -> None:
        # Each worker takes its partitions' share of the rate, so none needs to ask the others.
        if rate := agent.definition.starts_per_second:
            now = self._world.now
            due = now if agent.next_start is None else agent.next_start
            agent.next_start = max(due, now - _RATE_SLACK_SECONDS) + 1 / (rate * share)

    def _start(self, agent: AgentQueue, jobs: list[Job]) -> Running:
        running = Running(f"{self._world.layout.worker_id}-{next(self._numbers)}", agent, jobs)
        self._running[running.id] = running
        agent.slots_used += 1
        for job in jobs:
            row, job.running = job.row, running
            row.spending = row.request.budget is not None and row.request.budget.can_be_spent
            if row.starts:
                row.starts += 1
                running.counted = True
            if row.starts or row.spending:
                job.owner.save(job)
        if running.counted:
            self._uncommitted_counts += 1
            self._world.after_commit(self._on_count_committed)
        # Others wait too, or a stream of deadly requests would lose every count.
        if self._uncommitted_counts or any(job.row.spending for job in jobs):
            self._world.after_commit(partial(self._begin, running))
        else:
            self._begin(running)
        return running

    def _on_count_committed(self) -> None:
        self._uncommitted_counts -= 1

    def _begin(self, running: Running) -> None:
        running.jobs = running.wanted
        if not running.jobs:
            return
        running.begun = True
        requests = [job.row.request for job in running.jobs]
        spans = [span_of_work(job.row) for job in running.jobs]
        begin = Begin(running.id, running.agent.definition, requests, spans)
        self._world.effects.begin.append(begin)
        for job in running.jobs:
            self._world.observe(Queued(job.row.request.capability, self._world.now - job.queued_at))
        if seconds := running.agent.definition.attempt_timeout:
            expire = partial(self._on_attempt_timeout, running, seconds)
            self._world.timers.set((None, "attempt", running.id), self._world.now + seconds, expire)

    def _on_attempt_timeout(self, running: Running, seconds: float) -> None:
        message = f"the handler ran for more than its attempt_timeout of {seconds:g} s"
        failure = Failure(kind="attempt_timeout", message=message, retryable=True)
        jobs = running.wanted
        for job in jobs:
            job.running = None
        self._abandon(running)
        for job in jobs:
            job.owner.finish(job, Outcome(failure=failure))

    def _abandon(self, running: Running) -> None:
        self._end_turn(running)
        if not running.begun:
            self._free(running)
            return
        self._world.effects.stop.append(running.id)
        self._stop_watching(running)

    def _free(self, running: Running) -> None:
        del self._running[running.id]
        running.agent.slots_used -= 1
        self._stop_watching(running)

    def _stop_watching(self, running: Running) -> None:
        self._world.timers.clear((None, "attempt", running.id))

    def _end_turn(self, running: Running) -> None:
        if self._alone is running:
            self._alone = None
            self._uncommitted_turns.add(running)
            self._world.after_commit(partial(self._uncommitted_turns.remove, running))
