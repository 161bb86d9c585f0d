"""The error of a value that cannot cross between JSON and a schema."""

from collections.abc import Callable
from typing import Any, TypeVar

from callmesh.protocol.values import BadValue, explain

T = TypeVar("T")


class Misfit(BadValue):
    """Names the place and the problem, and never the value, which may be a secret."""

    def __init__(self, problem: str, *path: object) -> None:
        place = ".".join(map(str, path)) or "the value"
        super().__init__(f"{place} {problem}")
        self.problem, self.path = problem, path


def at(step: object, convert: Callable[..., T], *arguments: Any) -> T:
    """Converts what is under one key or index, and adds that to the path of any misfit."""
    try:
        return convert(*arguments)
    except Misfit as misfit:
        raise Misfit(misfit.problem, step, *misfit.path) from None


def reason_for(error: Exception) -> str:
    """For whatever a codec has raised."""
    if isinstance(error, EOFError):
        return "it ends too soon"
    return str(error) if isinstance(error, BadValue) else explain(error)
