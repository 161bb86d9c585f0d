"""Finds the job that kills its worker, among those that were running when it died.

One death proves little, so those jobs all run again. A job that was running at two is a suspect.
Suspects begin one after another, each with a head start on the next, and other work goes on beside
them. After a further death the latest to have begun goes first, and head starts are longer. So the
killer is soon the only suspect that runs, however long it takes to kill.

A death weighs against a suspect only if it was the only one running. The weight is committed before
it is earned, and is lowered, in a commit, before any other work that could be the killer begins.
"""

from bisect import insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from callmesh.core.agents.job import AgentQueue, Job, Running
from callmesh.core.serving import blame
from callmesh.core.state.world import World
from callmesh.protocol.messages import Failure, Outcome
from callmesh.protocol.rows import JobRow, Trial

DEATHS_OF_A_SUSPECT = 2
# Most killers kill within this time of their start, so older handlers are less likely to be one.
QUIET_SECONDS = 1.0
# A worker that was taken for dead has this long to say that it was only evicted.
VERDICT_SECONDS = 30.0
# For the leases of all partitions to lapse, so that their suspects can be put in order.
_GATHERING_SECONDS = 0.25
_HEAD_START_GROWTH = 8
_MAX_HEAD_START_SECONDS = 3600.0
# What a death weighs against the only suspect running: when no other handler had just begun; beside
# new work; and beside work that had seen a death itself, or that spends and so is never run again.
_IN_QUIET, _BESIDE_NEW_WORK, _IN_COMPANY = 12, 4, 1
_GUILTY_WEIGHT = 12
_MAX_EXPLAINED = 64


@dataclass(slots=True)
class _Hearing:
    """The part of a trial that only its worker knows."""

    trial: Trial
    weight_before: int
    is_quiet: bool
    begun_at: float | None = None

    @property
    def weight(self) -> int:
        return self.trial.weight - self.weight_before

    def is_within(self, seconds: float, now: float) -> bool:
        return self.begun_at is None or now < self.begun_at + seconds


class Suspects:
    """`guard` keeps handlers from beginning until all that is written so far is committed."""

    def __init__(
        self, world: World, guard: Callable[[], None], enqueue: Callable[[Job], object]
    ) -> None:
        self._world = world
        self._guard = guard
        self._enqueue = enqueue
        self._waiting: dict[AgentQueue, list[Job]] = {}  # the next is last
        self._on_trial: dict[Job, _Hearing] = {}
        self._adjourned: dict[Job, _Hearing] = {}  # until the job leaves this worker's memory
        # Also those that have left their partition, or will not stop. They can still kill.
        self._executions: set[Running] = set()
        self._accused: dict[Job, None] = {}
        self._explained: deque[str] = deque(maxlen=_MAX_EXPLAINED)  # lives that an accused ended
        self._company_until = 0.0
        self._others_are_next = False
        self._gathering_until = 0.0

    def __len__(self) -> int:
        if not self.has_any:
            return 0
        return sum(map(len, self._waiting.values())) + self._count_ahead() + len(self._accused)

    @property
    def has_any(self) -> bool:
        """Whether there is a suspect, or a trial has just ended and others must go next."""
        return bool(self._waiting or self._on_trial or self._accused or self._others_are_next)

    @property
    def is_quiet(self) -> bool:
        """Whether nothing else may begin."""
        return bool(self._on_trial) and any(hearing.is_quiet for hearing in self._on_trial.values())

    @property
    def is_gathering(self) -> bool:
        """Nothing begins meanwhile, or a stream of deadly requests would always go first."""
        return bool(self._waiting) and self._world.now < self._gathering_until

    def take(self, job: Job, agent: AgentQueue) -> bool:
        """False if the job is no suspect."""
        row = job.row
        if blame.pardon(row, self._world):
            self._forget_weight(job)
        if row.starts < DEATHS_OF_A_SUSPECT:
            row.trial = None
            return False
        if row.starts > DEATHS_OF_A_SUSPECT and row.trial and row.trial.weight >= _GUILTY_WEIGHT:
            self._accuse(job, row.trial)
        else:
            if not self._waiting and not self._on_trial:
                self._gathering_until = self._world.now + _GATHERING_SECONDS
                self._wake_at("gathering", self._gathering_until)
            insort(self._waiting.setdefault(agent, []), job, key=_last_trial)
        return True

    def waits(self, job: Job) -> bool:
        is_listed = job.agent is not None and job in self._waiting.get(job.agent, ())
        return is_listed or job in self._accused

    def remove(self, job: Job) -> None:
        """For a job that is leaving its queue, for any reason but its trial."""
        if job.row.starts < DEATHS_OF_A_SUSPECT:
            return
        if job.agent is not None and job in self._waiting.get(job.agent, ()):
            self._unlist(job, job.agent)
        self._accused.pop(job, None)
        self._world.timers.clear((None, "verdict", job))

    def on_pardons(self) -> None:
        for job in [*self._accused, *(job for jobs in self._waiting.values() for job in jobs)]:
            if any(map(self._world.was_outlived, job.row.started_by or ())):
                self._world.pace((job.partition, "pardon", job.key), partial(self._retake, job))

    # Trials.

    def next_up(self, can_start: Callable[[AgentQueue, Job], bool]) -> Job | None:
        """Also brings the weights up to date. Call it before starting anything."""
        if self._on_trial:
            self._reweigh()
        if self._others_are_next:
            self._others_are_next = False
            if self._waiting:
                self._world.after_commit(lambda: None)  # which brings another dispatch
            return None
        if not self._waiting or self._count_ahead():
            return None
        firsts = (jobs[-1] for agent, jobs in self._waiting.items() if can_start(agent, jobs[-1]))
        return max(firsts, key=_last_trial, default=None)

    def needs_quiet(self, job: Job) -> bool:
        """Whether other work must pause, so that a death now would be certain to be the job's."""
        return not self._executions and job.row.starts > DEATHS_OF_A_SUSPECT

    def begin_trial(self, job: Job, running: Running, *, is_quiet: bool) -> None:
        """Then count its start, and save it."""
        self._unlist(job, running.agent)
        self._adjourned.pop(job, None)
        self._discount_explained(job)
        weight = job.row.trial.weight if job.row.trial else 0
        trial = job.row.trial = Trial(began_at=self._world.now, weight=weight)
        self._on_trial[job] = _Hearing(trial, weight, is_quiet and not self._executions)
        self._executions.add(running)
        self._reweigh()

    def on_begun(self, job: Job) -> None:
        if hearing := self._on_trial.get(job):
            now = hearing.begun_at = self._world.now
            self._wake_at("quiet", now + QUIET_SECONDS)
            self._wake_at("head start", now + _head_start(job))

    def end_trial(self, job: Job, *, save: bool = True) -> None:
        """Its handler has ended, or been told to."""
        if not (self._on_trial or self._adjourned):
            return
        self._adjourned.pop(job, None)
        if hearing := self._on_trial.pop(job, None):
            self._others_are_next |= hearing.is_quiet
            if save:
                self._weigh(job, hearing, 0)

    def adjourn(self, job: Job) -> None:
        """Its handler runs on as an errand. Its row can change only if the partition comes back.

        Some weight stays. A dead worker's replacement sets off a rebalance, maybe in every trial.
        """
        if hearing := self._on_trial.pop(job, None):
            self._adjourned[job] = hearing
            self._weigh(job, hearing, min(hearing.weight, _BESIDE_NEW_WORK))

    def on_freed(self, running: Running) -> None:
        self._executions.discard(running)

    def note_company(self) -> None:
        """Other work is about to begin that is likelier than most to be a killer."""
        if self._on_trial or self._adjourned:
            for hearing in self._on_trial.values():
                hearing.is_quiet = False
            self._company_until = self._world.now + QUIET_SECONDS
            self._reweigh()
            self._world.after_commit(self._restart_company)

    def _restart_company(self) -> None:
        self._company_until = self._world.now + QUIET_SECONDS
        self._wake_at("company", self._company_until)

    def _reweigh(self) -> None:
        now = self._world.now
        weight = _IN_COMPANY if now < self._company_until else _BESIDE_NEW_WORK
        is_alone = len(self._executions) == 1
        for job, hearing in self._on_trial.items():
            hearing.is_quiet &= hearing.is_within(QUIET_SECONDS, now)
            self._weigh(job, hearing, _IN_QUIET if hearing.is_quiet else weight * is_alone)
        for job, hearing in self._adjourned.items():
            self._weigh(job, hearing, min(hearing.weight, weight * is_alone))

    def _weigh(self, job: Job, hearing: _Hearing, weight: int) -> None:
        before, hearing.trial.weight = hearing.trial.weight, hearing.weight_before + weight
        if hearing.trial.weight != before:
            job.owner.save(job)
        if hearing.trial.weight < before:
            self._guard()

    def _count_ahead(self) -> int:
        """Those that still have their head start."""
        hearings = self._on_trial.items()
        return sum(each.is_within(_head_start(job), self._world.now) for job, each in hearings)

    def _wake_at(self, why: str, when: float) -> None:
        # Any step is followed by a dispatch; the timer only says when one is needed.
        self._world.timers.set((None, why, None), when, lambda: None)

    def _unlist(self, job: Job, agent: AgentQueue) -> None:
        self._waiting[agent].remove(job)
        if not self._waiting[agent]:
            del self._waiting[agent]

    # Verdicts.

    def _accuse(self, job: Job, trial: Trial) -> None:
        if trial.verdict_at is None:
            trial.verdict_at = self._world.now + VERDICT_SECONDS
            job.owner.save(job)
        self._accused[job] = None
        self._explained += job.row.started_by or ()
        self._world.timers.set((None, "verdict", job), trial.verdict_at, partial(self._judge, job))

    def _judge(self, job: Job) -> None:
        if any(map(self._world.was_outlived, job.row.started_by or ())):
            self._retake(job)
            return
        self.remove(job)
        message = f"at least {job.row.starts} workers died while running this request"
        job.owner.finish(job, Outcome(failure=Failure(kind="crashed", message=message)))

    def _retake(self, job: Job) -> None:
        if self.waits(job):
            self.remove(job)
            self._enqueue(job)

    def _forget_weight(self, job: Job) -> None:
        if job.row.trial:
            job.row.trial = Trial(began_at=job.row.trial.began_at)
        job.owner.save(job)

    def _discount_explained(self, job: Job) -> None:
        """It stays a suspect, in case there are two killers, but with the shortest head start."""
        row, lives = job.row, job.row.started_by or []
        if len(unexplained := [life for life in lives if life not in self._explained]) < len(lives):
            row.starts = max(len(unexplained), DEATHS_OF_A_SUSPECT)
            row.started_by, row.trial = unexplained or None, None


def call_off_trial(row: JobRow) -> None:
    """For a handler that its worker stopped. After a planned move, earlier deaths still weigh."""
    if row.trial and row.leased:
        row.trial.weight = max(row.trial.weight - _BESIDE_NEW_WORK, 0)
    else:
        row.trial = None


def _last_trial(job: Job) -> float:
    return job.row.trial.began_at if job.row.trial else 0.0


def _head_start(job: Job) -> float:
    """For a job whose present start has been counted."""
    further_deaths = min(job.row.starts - DEATHS_OF_A_SUSPECT - 1, 8)
    return min(QUIET_SECONDS * float(_HEAD_START_GROWTH**further_deaths), _MAX_HEAD_START_SECONDS)
