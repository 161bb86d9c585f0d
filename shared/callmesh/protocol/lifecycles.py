"""The life of a run and of a call, as tables.

The core changes a state only through these tables, so a move that is not listed stops the worker
before it can be committed. Operators' views take their words from here, and a test holds
docs/lifecycles.md to them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

State = TypeVar("State", bound=str)
Move = TypeVar("Move", bound=str)


@dataclass(frozen=True)
class Lifecycle(Generic[State, Move]):
    subject: str
    states: Mapping[State, str]  # and what each means; the first is where it starts
    moves: Mapping[Move, tuple[tuple[State, ...], State]]  # from any of these, to that

    def after(self, state: State, move: Move) -> State:
        sources, target = self.moves[move]
        if state not in sources:
            raise RuntimeError(f"a {self.subject} that is {state} cannot {move}")
        return target


RunPhase = Literal["queued", "unapproved", "begun", "quarantined", "ended", "unloaded"]
RunMove = Literal["ask approval", "begin", "be suspected", "be let out", "end", "leave memory"]
_OPEN: tuple[RunPhase, ...] = "queued", "unapproved", "begun", "quarantined"

RUN = Lifecycle[RunPhase, RunMove](
    "run",
    states={
        "queued": "for its turn",
        "unapproved": "for a person's approval",
        "begun": "for a timer or a signal",
        "quarantined": "for a commit, as its next step may have killed a worker",
        "ended": "for nothing: it answers repeats until it expires",
        "unloaded": "as its rows say: it is not in this worker's memory",
    },
    moves={
        "ask approval": (("queued", "unapproved"), "unapproved"),
        "begin": (("queued", "unapproved"), "begun"),
        "be suspected": (("begun",), "quarantined"),
        "be let out": (("quarantined",), "begun"),
        "end": (_OPEN, "ended"),
        "leave memory": (_OPEN, "unloaded"),
    },
)

CallState = Literal["unrouted", "unfunded", "sent", "backoff", "unavailable", "held"]
CallMove = Literal[
    "look for a server", "wait for budget", "go out", "back off", "wait", "be held", "be redriven"
]
_NOT_HELD: tuple[CallState, ...] = "unrouted", "unfunded", "sent", "backoff", "unavailable"

CALL = Lifecycle[CallState, CallMove](
    "call",
    states={
        "unrouted": "{callee} is paused, or nobody serves it",
        "unfunded": "{callee} waits for other calls to free some of the budget",
        "sent": "calling {callee}",
        "backoff": "will retry {callee}: {failure}",
        "unavailable": "until {callee} is back: {failure}",
        "held": "{callee} needs a redrive of dead letter {letter}: {failure}",
    },
    moves={
        "look for a server": (_NOT_HELD, "unrouted"),
        "wait for budget": (_NOT_HELD, "unfunded"),
        "go out": (_NOT_HELD, "sent"),
        "back off": (("sent",), "backoff"),
        "wait": (("sent",), "unavailable"),
        "be held": (_NOT_HELD, "held"),
        "be redriven": (("held",), "unrouted"),
    },
)
