"""How soon a call is served, beside others that wait."""

from typing import Literal, get_args

Priority = Literal["low", "normal", "high", "urgent"]

# While calls of two priorities wait, their turns are in this ratio. None is zero, so none starves.
WEIGHTS: dict[Priority, int] = {"low": 1, "normal": 4, "high": 16, "urgent": 64}


def check_priority(priority: object) -> Priority:
    for known in get_args(Priority):
        if priority == known:
            found: Priority = known
            return found
    raise ValueError(f"priority must be 'low', 'normal', 'high' or 'urgent', not {priority!r}")


def priority_or_none(priority: object) -> Priority | None:
    return None if priority is None else check_priority(priority)
