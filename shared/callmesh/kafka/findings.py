"""One line of what `callmesh doctor` says."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

_NAMES_SHOWN = 3


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    mend: str | None = None


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
