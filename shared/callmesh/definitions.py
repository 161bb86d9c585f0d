"""What a service's decorators record."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from uuid import UUID

from callmesh.capability import Capability
from callmesh.protocol.budget import Reserve
from callmesh.protocol.limits import MAX_ID_LENGTH, MAX_KEY_LENGTH
from callmesh.protocol.priority import Priority, check_priority
from callmesh.protocol.values import BadValue, OverLimit, explain
from callmesh.topic import Topic as Topic

T = TypeVar("T")

DEFAULT_MEMORY_TTL = 30 * 86_400.0


@dataclass(frozen=True, eq=False)
class Resource(Generic[T]):
    """What `@service.lifespan` returns. Pass it to `ctx.resource`."""

    opener: Callable[[], AsyncIterator[T] | Iterator[T]]


@dataclass(frozen=True)
class Fairness:
    fair_by: Callable[[Any], object]
    concurrency: int | None = None
    starts_per_second: float | None = None

    @property
    def has_limits(self) -> bool:
        return self.concurrency is not None or self.starts_per_second is not None

    def tenant_of(self, value: Any) -> str:
        """All inputs for which the function gives None are one tenant."""
        return _name(
            "tenant",
            lambda each: _or_empty(self.fair_by(each)),
            value,
            MAX_ID_LENGTH,
            "the fair_by",
        )


@dataclass(frozen=True)
class AgentDefinition:
    capability: Capability[Any, Any]
    handler: Callable[[Any, Any], Any]
    concurrency: int
    attempt_timeout: float | None
    starts_per_second: float | None
    batch_size: int | None
    reserve: Reserve | None = None
    approval: str | None = None
    read_only: bool = False
    # It is the other half of one workflow, as `adapters/_serving.py` declares them. It always runs
    # in the run's worker, its steps are the run's, and each step starts its attempt timeout afresh.
    is_part_of_run: bool = False
    fairness: Fairness | None = None
    priority: None = None  # only a workflow can have such a function

    @property
    def takes_turns(self) -> bool:
        return self.fairness is not None


@dataclass(frozen=True)
class WorkflowDefinition:
    capability: Capability[Any, Any]
    handler: Callable[[Any, Any], Coroutine[Any, Any, Any]]
    version: int
    input: Topic | None
    output: Topic | None
    key: Callable[[Any], str] | None
    memory_ttl: float
    publishes: tuple[Topic, ...] = ()
    approval: str | None = None
    id: Callable[[Any], object] | None = None
    redact: Callable[[str], str] | None = None
    compare_inputs: bool = True
    subject: Callable[[Any], object] | None = None
    has_steps: bool = False  # it calls an agent that `is_part_of_run`
    fairness: Fairness | None = None
    priority: Callable[[Any], object] | None = None

    @property
    def takes_turns(self) -> bool:
        return self.fairness is not None or self.priority is not None

    def key_of(self, value: Any) -> str | None:
        return None if self.key is None else _name("key", self.key, value, MAX_KEY_LENGTH)

    def subject_of(self, value: Any) -> str | None:
        """None for nobody, which its function can say with None or empty text."""
        if (function := self.subject) is None:
            return None
        return (
            _name("subject", lambda each: _or_empty(function(each)), value, MAX_KEY_LENGTH) or None
        )

    def id_of(self, value: Any) -> str | None:
        name = None if self.id is None else _name("id", self.id, value, MAX_ID_LENGTH)
        if name == "":
            raise BadValue("the workflow's id function returned empty text")
        return name


Definition = AgentDefinition | WorkflowDefinition


def priority_by(function: Callable[[Any], object], value: Any) -> Priority:
    try:
        return check_priority(function(value) or "normal")
    except Exception as error:
        raise BadValue(f"the workflow's priority function failed: {explain(error)}") from error


def _or_empty(name: object) -> object:
    return "" if name is None else name


def _name(
    what: str, function: Callable[[Any], object], value: Any, max_length: int, whose: str = ""
) -> str:
    try:
        name = function(value)
        if not isinstance(name, str | int | UUID):
            raise TypeError(f"it must return text, an int or a UUID, not {type(name).__name__}")
        text = str(name).encode().decode()  # refuses lone surrogates
    except Exception as error:
        whose = whose or f"the workflow's {what}"
        raise BadValue(f"{whose} function failed: {explain(error)}") from error
    if len(text) > max_length:
        raise OverLimit(f"the {what} has {len(text):,} characters; the limit is {max_length}")
    return text
