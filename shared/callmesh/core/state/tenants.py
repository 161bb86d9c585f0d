"""Holds each tenant to its capability's `tenant_concurrency` and `tenant_rate`, in one worker."""

from collections import Counter
from functools import partial

from callmesh.core.state.rates import RATE_SLACK_SECONDS, next_start_after
from callmesh.core.state.timers import Timers
from callmesh.core.state.turns import Holds
from callmesh.definitions import Fairness
from callmesh.service import Service

Name = tuple[str, str]  # a capability, and a tenant


class Tenants:
    def __init__(self, service: Service, timers: Timers, holds: Holds) -> None:
        self.running: Counter[Name] = Counter()
        self._timers = timers
        self._holds = holds
        self._next_starts: dict[Name, float] = {}
        self._limits: dict[str, Fairness] = {
            each.capability.name: each.fairness
            for each in service._definitions()
            if each.fairness and each.fairness.has_limits
        }

    def has_limits(self, capability: str) -> bool:
        return capability in self._limits

    def is_limited(
        self, capability: str, tenant: str | None, now: float, *, is_start: bool = True
    ) -> bool:
        """If its rate is the cause, a timer releases it. A run that only wakes is no start."""
        if tenant is None or (limits := self._limits.get(capability)) is None:
            return False
        name = capability, tenant
        if limits.concurrency is not None and self.running[name] >= limits.concurrency:
            return True
        if not is_start or (when := self._next_starts.get(name, now)) <= now:
            return False
        self._timers.set((None, "tenant rate", name), when, partial(self._holds.release, *name))
        return True

    def note_start(
        self, capability: str, tenant: str | None, now: float, owned_part: float
    ) -> None:
        """A worker has the same part of the rate as it has of the service's partitions."""
        limits = self._limits.get(capability)
        if tenant is not None and limits and limits.starts_per_second:
            name, rate = (capability, tenant), limits.starts_per_second * owned_part
            when = self._next_starts[name] = next_start_after(
                self._next_starts.get(name), now, rate
            )
            forget = partial(self._next_starts.pop, name)
            self._timers.set((None, "tenant idle", name), when + RATE_SLACK_SECONDS, forget)

    def enter(self, capability: str, tenant: str | None) -> None:
        if tenant is not None:
            self.running[capability, tenant] += 1

    def leave(self, capability: str, tenant: str | None) -> None:
        if tenant is not None:
            self.running[capability, tenant] -= 1
            if not self.running[capability, tenant]:
                del self.running[capability, tenant]
            self._holds.release(capability, tenant)
