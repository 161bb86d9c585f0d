"""Takes a handler's finished steps to its job's partition, and tells it when they are committed.

A step stays with its execution until then, and is offered again each second. So it survives a
rollback, and a move of the partition: a handler that has become an errand (`away.py`) sends its
steps to the new owner, which answers through the registry.
"""

from collections.abc import Callable, Iterable
from functools import partial

from callmesh.core.agents.away import RENEWAL_SECONDS, Errand, control_record_of
from callmesh.core.agents.job import Job, Running
from callmesh.core.agents.leasing import Leasing
from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.state.world import World
from callmesh.protocol.limits import MAX_STEPS_PER_MESSAGE, MAX_VALUE_BYTES
from callmesh.protocol.messages import Failure, StepsTaken
from callmesh.protocol.steps import StepRow

_OVERTAKEN = Failure(
    kind="error", message="another worker has taken other steps for this call", retryable=True
)
_TIMER = None, "offer steps", None


class Keeping:
    """`home_of` finds a partition that this worker is serving."""

    def __init__(
        self, world: World, scheduler: Scheduler, home_of: Callable[[int], Leasing | None]
    ) -> None:
        self._world = world
        self._scheduler = scheduler
        self._home_of = home_of
        self._uncommitted: dict[str, list[StepRow]] = {}  # by execution, in order

    def on_taken(self, execution: str, steps: list[StepRow]) -> None:
        waiting = self._uncommitted.setdefault(execution, [])
        is_under_way = bool(waiting)
        waiting += steps
        self._offer(execution, may_send=not is_under_way)
        if self._world.handler_timers.when(_TIMER) is None:
            self._offer_all_in(RENEWAL_SECONDS)

    def on_answers(self, answers: Iterable[tuple[str, int | None]]) -> None:
        for execution, count in answers:
            self._on_answer(execution, count)

    def on_ownership_changed(self) -> None:
        self._offer_all_in(0.0)

    def _offer_all_in(self, seconds: float) -> None:
        when = self._world.now + seconds if self._uncommitted else None
        self._world.handler_timers.set(_TIMER, when, self._offer_all)

    def _offer_all(self) -> None:
        for execution in list(self._uncommitted):
            self._offer(execution)
        self._offer_all_in(RENEWAL_SECONDS)

    def _offer(self, execution: str, *, may_send: bool = True) -> None:
        if (running := self._wanted(execution)) is None:
            return
        world, place, steps = self._world, running.places[0], self._uncommitted[execution]
        if not isinstance(place, Job | Errand):
            return
        if (home := self._home_of(place.partition)) is None:
            if isinstance(place, Errand) and may_send:
                self._send(place, steps)
        elif not world.is_batch_full:
            job = place if isinstance(place, Job) else home.job_for_steps(place.call)
            if job is not None:
                count = home.keep_steps(job, steps)
                world.after_commit(partial(self._on_committed, world.life, execution, count))

    def _on_committed(self, life: str, execution: str, count: int | None) -> None:
        if life == self._world.life:  # or that batch was rolled back
            self._on_answer(execution, count)

    def _on_answer(self, execution: str, count: int | None) -> None:
        if (running := self._wanted(execution)) is None:
            return
        steps = self._uncommitted[execution]
        if count is None:
            del self._uncommitted[execution]
            self._scheduler.fail(running, _OVERTAKEN)
        elif count > steps[0].place:
            del steps[: count - steps[0].place]
            self._world.effects.kept.append((execution, count))
            self._scheduler.on_progress(running)
            if steps:
                self._offer(execution)
            else:
                del self._uncommitted[execution]

    def _wanted(self, execution: str) -> Running | None:
        """If it has steps that wait."""
        running = self._scheduler.running(execution)
        if running and running.is_wanted and execution in self._uncommitted:
            return running
        self._uncommitted.pop(execution, None)
        return None

    def _send(self, errand: Errand, steps: list[StepRow]) -> None:
        """Always from the first that waits, so a lost message leaves no gap."""
        some, size = steps[:1], steps[0].size
        for step in steps[1:MAX_STEPS_PER_MESSAGE]:
            if (size := size + step.size) > MAX_VALUE_BYTES:
                break
            some.append(step)
        if self._world.has_leases:
            message = StepsTaken(call=errand.call, steps=some, data_key=errand.data_key)
            record = control_record_of(self._world, errand.partition, message)
            self._world.effects.announcements.append(record)
