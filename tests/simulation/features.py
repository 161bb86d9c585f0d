"""Which of the optional features a seed uses. Most use none, as most services do."""

import random
import zlib
from contextlib import ExitStack
from unittest.mock import patch

PRIORITIES = "low", "normal", "high", "urgent"
NAMES = "fairness", "schedules", "delays", "lasting"
_PART_WITH_ANY = 0.15  # such a seed costs more, and has each feature as often as not
_DECLARATIONS = 24  # of fairness. Services are cached, as they are slow to build.
_SIGNAL_LIMITS = (
    "callmesh.protocol.limits.MAX_UNRECEIVED_SIGNALS",
    "callmesh.core.workflow.signals.MAX_UNRECEIVED_SIGNALS",
)
_CROWD_LIMITS = (
    "callmesh.core.node.new_work._MAX_PASSED_ON_EACH",
    "callmesh.core.node.new_work._MAX_PASSED_ON",
    "callmesh.core.node.homing._MAX_AHEAD_REMEMBERED",
    "callmesh.core.agents.scheduler._MAX_NEWCOMERS",
    "callmesh.core.agents.scheduler._LEAST_WAITING_OF_A_LIMITED_TENANT",
)


class Features:
    """It has its own chance, so that a change here leaves the seeds with no feature as they are."""

    def __init__(self, seed, chosen=None):
        self.rng = rng = random.Random(f"features {seed}")
        has_any = rng.random() < _PART_WITH_ANY
        drawn = [name for name in NAMES if rng.random() < 0.5 and has_any]
        self.names = drawn if chosen is None else list(chosen)
        self.fairness, self.schedules, self.delays, self.lasting = (
            name in self.names for name in NAMES
        )
        self.declaration = rng.randrange(_DECLARATIONS) if self.fairness else None
        self.layout, self.small_limits = {}, {}
        if self.fairness:
            self.layout["max_read_ahead"] = rng.choice([2, 6, 100_000, 100_000])
            self.layout["max_ahead_characters"] = rng.choice([0, 7, 3500, 3500])
            self.layout["max_shares"] = rng.choice([1, 2, 10_000])
            self.small_limits |= {n: rng.randint(1, 3) for n in _CROWD_LIMITS if rng.random() < 0.6}
        if self.lasting and rng.random() < 0.75:
            self.small_limits |= dict.fromkeys(_SIGNAL_LIMITS, rng.randint(1, 3))

    def limits(self):
        """While it is entered, a few calls are a crowd, and a few signals need a mailbox."""
        stack = ExitStack()
        for name, value in self.small_limits.items():
            stack.enter_context(patch(name, value))
        return stack


def fairness_of(declaration, capability, *, is_workflow=False):
    """The keywords with which that capability is declared."""
    if declaration is None:
        return {}
    rng = random.Random(f"{declaration} {capability}")
    limits = [{}, {}, {"tenant_concurrency": 1}, {"tenant_concurrency": 1}, {"tenant_rate": "1/s"}]
    limits += [{"tenant_concurrency": 2, "tenant_rate": "20/min"}]
    options = {"fair_by": tenant_of, **rng.choice(limits)} if rng.random() < 0.75 else {}
    return options | ({"priority": _priority_of} if is_workflow and rng.random() < 0.4 else {})


def tenant_of(value):
    return ("a", "a", "a", "b", "b", "c/d")[_digest(value) % 6]


def _priority_of(value):
    return (*PRIORITIES, None)[_digest(value) % 5]


def _digest(value):
    return zlib.crc32(getattr(value, "name", value).encode())
