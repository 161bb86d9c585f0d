"""Handlers that have outlived their worker's hold on a partition, and outcomes not yet committed.

When a worker lets go of its partitions, or loses them, each running job becomes an errand. The
handler keeps its slot and its attempt timeout. The errand renews its lease with whoever owns the
partition now, which may be this worker again, and hands the outcome back. It lasts until the owner
recalls it, which the owner does only once the attempt's end is committed.

An outcome that an owner has applied is remembered until its commit. If that fails, the outcome
becomes an errand too, or a paid call would be made again because the broker was slow.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from callmesh.core.agents.job import Job, Running, job_key, leased_call
from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.state.world import World
from callmesh.protocol.limits import MAX_CALLS_PER_LEASE
from callmesh.protocol.messages import Handback, Lease, LeasedCall, Outcome, Request, Turn
from callmesh.protocol.records import Record
from callmesh.protocol.slotted import Stored

RENEWAL_SECONDS = 1.0
_MAX_RESEND_SECONDS = 30.0
_KEPT_SECONDS = 3600.0  # an outcome that no owner takes


class Home(Protocol):
    """The jobs of a partition that this worker serves."""

    def is_over(self, call: LeasedCall) -> bool: ...
    def take_outcome(self, call: LeasedCall, outcome: Outcome) -> bool: ...


# The batch, the partition, the request, whether its job is local, and the outcome.
_Applied = tuple[int, int, Request, bool, Outcome]


@dataclass(eq=False, slots=True)
class Errand:
    partition: int
    call: LeasedCall
    is_secret: bool
    data_key: str | None
    on_ended: Callable[["Errand", Outcome], None]
    running: Running | None = None
    outcome: Outcome | None = None
    ended_at: float = 0.0
    resend_at: float = 0.0

    def on_outcome(self, outcome: Outcome) -> None:
        self.on_ended(self, outcome)


class Away:
    """`home_of` finds a partition that this worker is serving."""

    def __init__(
        self, world: World, scheduler: Scheduler, home_of: Callable[[int], Home | None]
    ) -> None:
        self._world = world
        self._scheduler = scheduler
        self._home_of = home_of
        self._errands: dict[str, Errand] = {}
        self._uncommitted: deque[_Applied] = deque()

    def __bool__(self) -> bool:
        return bool(self._errands)

    def find(self, key: str, turn: Turn) -> Errand | None:
        errand = self._errands.get(key)
        return errand if errand and errand.call.turn == turn else None

    # What a partition's jobs call.

    def adopt(self, job: Job, running: Running) -> None:
        errand = self._add(job.partition, job.row.request, job.is_local)
        errand.running, job.running = running, None
        running.replace(job, errand)

    def keep(self, job: Job, outcome: Outcome) -> None:
        """For an outcome that the batch has no room for."""
        self._on_ended(self._add(job.partition, job.row.request, job.is_local), outcome)

    def note_applied(self, job: Job, outcome: Outcome) -> None:
        self._uncommitted.append(
            (self._world.batch, job.partition, job.row.request, job.is_local, outcome)
        )

    def end(self, key: str, up_to: Turn) -> None:
        errand = self._errands.get(key)
        if errand and errand.call.turn <= up_to:
            del self._errands[key]
            if errand.running:
                self._scheduler.withdraw(errand.running, errand)

    # What the worker calls.

    def on_committed(self, batch: int) -> None:
        while self._uncommitted and self._uncommitted[0][0] <= batch:
            self._uncommitted.popleft()

    def on_rolled_back(self) -> None:
        for _, partition, request, is_local, outcome in reversed(self._uncommitted):
            if job_key(leased_call(request, is_local)) not in self._errands:  # a later attempt's
                self._on_ended(self._add(partition, request, is_local), outcome)
        self._uncommitted.clear()

    def on_recalled(self, calls: Iterable[LeasedCall]) -> None:
        for call in calls:
            self.end(job_key(call), call.turn)

    def on_serving(self) -> None:
        """Kafka answers again, and some errands may be at home."""
        for errand in self._errands.values():
            errand.resend_at = 0.0
        self._renew()

    def give_up(self) -> None:
        """Before the process ends. The owners then need not wait for the leases to lapse."""
        for key, errand in list(self._errands.items()):
            self._send_handback(errand)
            self.end(key, errand.call.turn)

    # Errands.

    def _add(self, partition: int, request: Request, is_local: bool) -> Errand:
        call = leased_call(request, is_local)
        key, timers = job_key(call), self._world.handler_timers
        if earlier := self._errands.get(key):
            self.end(key, earlier.call.turn)
        is_secret = bool(request.secrets and request.secrets.output)
        errand = Errand(partition, call, is_secret, request.data_key, self._on_ended)
        self._errands[key] = errand
        if timers.when((None, "renew", None)) is None:
            timers.set((None, "renew", None), self._world.now, self._renew)
        return errand

    def _on_ended(self, errand: Errand, outcome: Outcome) -> None:
        errand.running, errand.ended_at = None, self._world.now
        errand.outcome = outcome.without(self._world.layout.secrets)
        self._hand_back(errand)

    def _renew(self) -> None:
        world, leased = self._world, defaultdict[int, list[LeasedCall]](list)
        for key, errand in list(self._errands.items()):
            if self._is_spent(errand):
                self.end(key, errand.call.turn)
                continue
            if errand.outcome and errand.resend_at <= world.now:
                self._hand_back(errand)
            if self._home_of(errand.partition) is None:
                leased[errand.partition].append(errand.call)
        for partition, calls in leased.items():
            for at in range(0, len(calls), MAX_CALLS_PER_LEASE):
                some = calls[at : at + MAX_CALLS_PER_LEASE]
                self._send(partition, Lease(life=world.life, calls=some))
        when = world.now + RENEWAL_SECONDS if self._errands else None
        world.handler_timers.set((None, "renew", None), when, self._renew)

    def _is_spent(self, errand: Errand) -> bool:
        world = self._world
        if errand.outcome and world.now - errand.ended_at > _KEPT_SECONDS:
            return True
        if home := self._home_of(errand.partition):
            return home.is_over(errand.call)
        # Its partition has gone to another worker, which without leases runs the job again.
        return world.is_serving and not world.has_leases

    def _hand_back(self, errand: Errand) -> None:
        now = self._world.now
        errand.resend_at = now + min(now - errand.ended_at + RENEWAL_SECONDS, _MAX_RESEND_SECONDS)
        if self._home_of(errand.partition) is None:
            self._send_handback(errand)
        else:
            self._world.pace((None, "hand back", errand), partial(self._hand_back_here, errand))

    def _hand_back_here(self, errand: Errand) -> None:
        """With no such job yet, the errand stays, and the job finds it when its request is read."""
        home = self._home_of(errand.partition)
        if home and errand.outcome and self._errands.get(job_key(errand.call)) is errand:
            home.take_outcome(errand.call, errand.outcome)

    def _send_handback(self, errand: Errand) -> None:
        message = Handback(life=self._world.life, call=errand.call, outcome=errand.outcome)
        message.secret, message.data_key = errand.is_secret or None, errand.data_key
        self._send(errand.partition, message)

    def _send(self, partition: int, message: Lease | Handback) -> None:
        if (world := self._world).has_leases:
            world.effects.announcements.append(control_record_of(world, partition, message))


def control_record_of(world: World, partition: int, message: Stored) -> Record:
    topic = world.topics.of(world.service.name, "control")
    return Record(topic, partition, world.life.encode(), message.encode())
