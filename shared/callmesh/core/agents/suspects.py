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

from callmesh.core.agents.job import AgentQueue, Job
from callmesh.core.serving import blame
from callmesh.core.state.world import World
from callmesh.protocol.messages import Failure, Outcome
from callmesh.protocol.rows import Trial

DEATHS_OF_A_SUSPECT = 2
# Most killers kill within this time of their start, so older handlers are less likely to be one.
QUIET_SECONDS = 1.0
# A worker that was taken for dead has this long to say that it was only evicted.
VERDICT_SECONDS = 30.0
# Before a suspect that may kill the worker again at once, so that callers get some answers.
_OTHERS_FIRST_SECONDS = 0.75
_HEAD_START_GROWTH = 8
_MAX_HEAD_START_SECONDS = 3600.0
# Of a death at which no other handler had just begun. Beside new work, it weighs 1.
_GUILTY_WEIGHT = 3
_MAX_EXPLAINED = 64


@dataclass(slots=True)
class _Turn:
    trial: Trial
    weight_before: int
    is_quiet: bool
    begun_at: float | None = None


class Suspects:
    """`guard` keeps handlers from beginning until all that is written so far is committed."""

    def __init__(
        self, world: World, guard: Callable[[], None], enqueue: Callable[[Job], object]
    ) -> None:
        self._world = world
        self._guard = guard
        self._enqueue = enqueue
        self._waiting: dict[AgentQueue, list[Job]] = {}  # the next is last
        self._turns: dict[Job, _Turn] = {}
        self._accused: dict[Job, None] = {}
        self._explained: deque[str] = deque(maxlen=_MAX_EXPLAINED)  # lives that an accused ended
        self._company_until = 0.0
        self._others_are_next = False
        self._others_first_until: float | None = None

    def __len__(self) -> int:
        has_turn = sum(self._has_head_start(job, turn) for job, turn in self._turns.items())
        return sum(map(len, self._waiting.values())) + has_turn + len(self._accused)

    @property
    def is_quiet(self) -> bool:
        """Whether nothing else may begin."""
        return any(turn.is_quiet for turn in self._turns.values())

    def take(self, job: Job, agent: AgentQueue) -> bool:
        """False if the job is no suspect."""
        row = job.row
        if not self._waiting:
            self._others_first_until = None
        if blame.pardon(row, self._world):
            self._forget_weight(job)
        if row.starts < DEATHS_OF_A_SUSPECT:
            row.trial = None
            return False
        if row.starts > DEATHS_OF_A_SUSPECT and row.trial and row.trial.weight >= _GUILTY_WEIGHT:
            self._accuse(job, row.trial)
        else:
            insort(self._waiting.setdefault(agent, []), job, key=_last_trial)
        return True

    def waits(self, job: Job) -> bool:
        is_listed = job.agent is not None and job in self._waiting.get(job.agent, ())
        return is_listed or job in self._accused

    def remove(self, job: Job) -> None:
        """For a job that is leaving its queue, for any reason but its turn."""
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

    # Turns.

    def next_up(self, can_start: Callable[[AgentQueue], bool]) -> Job | None:
        """Also brings the weights up to date. Call it before starting anything."""
        if self._turns:
            self._reweigh()
        if self._others_are_next:
            self._others_are_next = False
            if self._waiting:
                self._world.after_commit(lambda: None)  # which brings another dispatch
            return None
        if not self._waiting or any(map(self._has_head_start, self._turns, self._turns.values())):
            return None
        firsts = (jobs[-1] for agent, jobs in self._waiting.items() if can_start(agent))
        job = max(firsts, key=_last_trial, default=None)
        # Only once for each of its deaths, or a stream of deadly requests would keep it waiting.
        if job and job.ran_at_last_death:
            if self._others_first_until is None:
                self._others_first_until = self._world.now + _OTHERS_FIRST_SECONDS
                self._wake_at("others first", self._others_first_until)
            if self._world.now < self._others_first_until:
                return None
        return job

    def needs_quiet(self, job: Job) -> bool:
        """Whether other work must pause, so that a death now would be certain to be the job's."""
        return not self._turns and job.row.starts > DEATHS_OF_A_SUSPECT

    def give_turn(self, job: Job, agent: AgentQueue, *, is_quiet: bool) -> None:
        """Then count its start, and save it."""
        self._unlist(job, agent)
        self._discount_explained(job)
        weight = job.row.trial.weight if job.row.trial else 0
        trial = job.row.trial = Trial(began_at=self._world.now, weight=weight)
        self._turns[job] = _Turn(trial, weight, is_quiet and not self._turns)
        self._reweigh()

    def on_begun(self, job: Job) -> None:
        if turn := self._turns.get(job):
            now = turn.begun_at = self._world.now
            self._wake_at("quiet", now + QUIET_SECONDS)
            self._wake_at("head start", now + _head_start(job))

    def end_turn(self, job: Job, *, save: bool = True) -> None:
        """Its handler has ended, or runs on where this worker can no longer weigh it."""
        if turn := self._turns.pop(job, None):
            self._others_are_next |= turn.is_quiet
            if save:
                self._weigh(job, turn, 0)

    def note_company(self) -> None:
        """Other work that has seen a death is about to begin."""
        if self._turns:
            self._company_until = self._world.now + QUIET_SECONDS
            self._reweigh()
            self._world.after_commit(self._restart_company)

    def _restart_company(self) -> None:
        self._company_until = self._world.now + QUIET_SECONDS
        self._wake_at("company", self._company_until)

    def _reweigh(self) -> None:
        now = self._world.now
        has_company = len(self._turns) > 1 or now < self._company_until
        for job, turn in self._turns.items():
            if turn.is_quiet and turn.begun_at is not None and now >= turn.begun_at + QUIET_SECONDS:
                turn.is_quiet = False
            self._weigh(job, turn, _GUILTY_WEIGHT if turn.is_quiet else int(not has_company))

    def _weigh(self, job: Job, turn: _Turn, weight: int) -> None:
        before, turn.trial.weight = turn.trial.weight, turn.weight_before + weight
        if turn.trial.weight != before:
            job.owner.save(job)
        if turn.trial.weight < before:
            self._guard()

    def _has_head_start(self, job: Job, turn: _Turn) -> bool:
        return turn.begun_at is None or self._world.now < turn.begun_at + _head_start(job)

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
        message = f"{job.row.starts} workers died while running this request"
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


def _last_trial(job: Job) -> tuple[float, bool]:
    return job.row.trial.began_at if job.row.trial else 0.0, not job.ran_at_last_death


def _head_start(job: Job) -> float:
    """For a job whose present start has been counted."""
    further_deaths = min(job.row.starts - DEATHS_OF_A_SUSPECT - 1, 8)
    return min(QUIET_SECONDS * float(_HEAD_START_GROWTH**further_deaths), _MAX_HEAD_START_SECONDS)
