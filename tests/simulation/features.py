"""Which of the optional features a seed uses. Most use none, as most services do."""

import random
import zlib
from contextlib import ExitStack
from unittest.mock import patch

PRIORITIES = "low", "normal", "high", "urgent"
CHANCES = {"fairness": 0.12, "schedules": 0.07, "delays": 0.08, "lasting": 0.1}
_DECLARATIONS = 24  # of fairness. Services are cached, as they are slow to build.
_WITH_SIGNAL_LIMIT = "callmesh.protocol.limits", "callmesh.core.workflow.signals"


class Features:
    """It has its own chance, so that a change here leaves the seeds with no feature as they are."""

    def __init__(self, seed, chosen=None):
        self.rng = rng = random.Random(f"features {seed}")
        drawn = [name for name, chance in CHANCES.items() if rng.random() < chance]
        self.names = drawn if chosen is None else list(chosen)
        self.fairness, self.schedules, self.delays, self.lasting = (
            name in self.names for name in CHANCES
        )
        self.declaration = rng.randrange(_DECLARATIONS) if self.fairness else None
        self.layout = {}
        if self.fairness:
            self.layout["max_read_ahead"] = rng.choice([2, 6, 100_000, 100_000])
            self.layout["max_ahead_characters"] = rng.choice([0, 7, 3500, 3500])
            self.layout["max_shares"] = rng.choice([1, 2, 10_000])
        self._most_unreceived = rng.choice([1, 2, 3, None]) if self.lasting else None

    def limits(self):
        """While it is entered, a few signals are enough to need a mailbox."""
        stack = ExitStack()
        for module in _WITH_SIGNAL_LIMIT if self._most_unreceived else ():
            stack.enter_context(patch(f"{module}.MAX_UNRECEIVED_SIGNALS", self._most_unreceived))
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
