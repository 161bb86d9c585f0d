"""A deployable group of handlers, and the decorators that declare them."""

import inspect
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar, overload
from uuid import UUID

from callmesh.agent_context import AgentContext, BatchContext
from callmesh.capability import Capability
from callmesh.definitions import (
    DEFAULT_MEMORY_TTL,
    AgentDefinition,
    Definition,
    Fairness,
    Resource,
    Topic,
    WorkflowDefinition,
)
from callmesh.protocol.budget import Reserve
from callmesh.protocol.names import check_name
from callmesh.protocol.priority import Priority
from callmesh.protocol.registry import Registration
from callmesh.protocol.schedule import Missed, Overlap, Schedule, new_schedule
from callmesh.workflow_context import WorkflowContext

In = TypeVar("In")
Out = TypeVar("Out")
T = TypeVar("T")

_DAY = 86_400.0
_SECONDS_IN = {"s": 1.0, "sec": 1.0, "second": 1.0, "min": 60.0, "minute": 60.0}
_SECONDS_IN |= {"h": 3600.0, "hour": 3600.0, "day": _DAY}

AsyncAgent = Callable[[AgentContext, In], Coroutine[Any, Any, Out]]
PlainAgent = Callable[[AgentContext, In], Out]
AsyncBatch = Callable[[BatchContext, list[In]], Awaitable[Sequence[Out | Exception]]]
PlainBatch = Callable[[BatchContext, list[In]], Sequence[Out | Exception]]
Workflow = Callable[[WorkflowContext, In], Coroutine[Any, Any, Out]]
FairBy = Callable[[In], str | int | UUID | None]


class _AgentDecorator(Protocol[In, Out]):
    @overload
    def __call__(self, handler: AsyncAgent[In, Out], /) -> AsyncAgent[In, Out]: ...
    @overload
    def __call__(self, handler: PlainAgent[In, Out], /) -> PlainAgent[In, Out]: ...


class _BatchDecorator(Protocol[In, Out]):
    @overload
    def __call__(self, handler: AsyncBatch[In, Out], /) -> AsyncBatch[In, Out]: ...
    @overload
    def __call__(self, handler: PlainBatch[In, Out], /) -> PlainBatch[In, Out]: ...


class Service:
    """Handlers that are deployed together: one consumer group, with any number of workers.

    A worker begins and wakes no more runs of a workflow while `max_active_runs` of them have calls
    out. The rest wait on disk, or in Kafka.
    """

    def __init__(self, name: str, *, max_active_runs: int = 2048) -> None:
        self.name = check_name("service", name)
        self.max_active_runs = _count("max_active_runs", max_active_runs)
        self._agents: dict[str, AgentDefinition] = {}
        self._workflows: dict[str, dict[int, WorkflowDefinition]] = {}
        self._latest: dict[str, WorkflowDefinition] = {}  # the highest version of each
        self._schedules: dict[str, Schedule] = {}
        self._resources: list[Resource[Any]] = []
        # Makes an agent for a remote capability that was registered to this service.
        self._adopt: Callable[[Registration], AgentDefinition] | None = None

    def lifespan(self, opener: Callable[[], AsyncIterator[T] | Iterator[T]]) -> Resource[T]:
        """Declares a generator that yields once: before a worker serves, until it stops.

        Agents get what it yields from `ctx.resource(<the decorated name>)`. It may also
        declare agents that it has discovered.
        """
        if not (inspect.isgeneratorfunction(opener) or inspect.isasyncgenfunction(opener)):
            raise TypeError(f"lifespan {opener.__name__} must yield its resource")
        resource: Resource[T] = Resource(opener)
        self._resources.append(resource)
        return resource

    def agent(
        self,
        capability: Capability[In, Out],
        *,
        concurrency: int = 64,
        attempt_timeout: float | None = 300.0,
        rate: str | None = None,
        reserve: Reserve | None = None,
        approval: str | None = None,
        read_only: bool = False,
        fair_by: FairBy[In] | None = None,
        tenant_concurrency: int | None = None,
        tenant_rate: str | None = None,
    ) -> _AgentDecorator[In, Out]:
        """Declares a handler that does I/O. It runs at least once for each call.

        A plain `def` runs in a thread. `concurrency` is for each worker; `rate`, such as
        "400/min", is for all the service's workers together. An agent that spends says with
        `reserve` what a budget must set aside for each attempt. With `approval`, the name of a
        queue, each call waits for a person to approve it, whoever the caller is.

        `read_only` says that running it again, or for nothing, harms nobody and costs nothing. A
        run's call to it then begins before the run's step is committed, which is much quicker.

        With `fair_by`, which names an input's tenant, waiting calls take turns by tenant. Like
        their namesakes, `tenant_concurrency` is for each worker, and `tenant_rate` for them all.
        """
        fairness = _fairness(fair_by, tenant_concurrency, tenant_rate)
        return self._agent_decorator(
            *(capability, concurrency, attempt_timeout, rate, None, reserve, approval, read_only),
            fairness,
        )

    def batch(
        self,
        capability: Capability[In, Out],
        *,
        max_size: int = 32,
        concurrency: int = 1,
        attempt_timeout: float | None = 300.0,
        reserve: Reserve | None = None,
        read_only: bool = False,
        fair_by: FairBy[In] | None = None,
    ) -> _BatchDecorator[In, Out]:
        """Declares an agent that takes whatever inputs are waiting, and never waits for more.

        It returns an output or an exception for each, in order. `read_only` and `fair_by` are as
        for an agent.
        """
        size, fairness = _count("max_size", max_size), _fairness(fair_by, None, None)
        return self._agent_decorator(
            capability, concurrency, attempt_timeout, None, size, reserve, None, read_only, fairness
        )

    def workflow(
        self,
        capability: Capability[In, Out],
        *,
        input: Topic | None = None,  # noqa: A002
        output: Topic | None = None,
        key: Callable[[In], str] | None = None,
        version: int = 1,
        memory_ttl: float = DEFAULT_MEMORY_TTL,
        publishes: Sequence[Topic] = (),
        approval: str | None = None,
        id: Callable[[In], str | int | UUID] | None = None,  # noqa: A002
        redact: Callable[[str], str] | None = None,
        compare_inputs: bool = True,
        subject: Callable[[In], str | int | UUID | None] | None = None,
        fair_by: FairBy[In] | None = None,
        tenant_concurrency: int | None = None,
        tenant_rate: str | None = None,
        priority: Callable[[In], Priority | None] | None = None,
    ) -> Callable[[Workflow[In, Out]], Workflow[In, Out]]:
        """Declares a handler that only calls, waits and decides. It must be deterministic.

        Each record on `input` starts a run, and each run's result goes to `output`. Runs with
        one `key` go one at a time, in order, and share `ctx.memory`, which is forgotten
        `memory_ttl` seconds after the last. New runs use the highest `version` declared.
        `publishes` lists the topics for `ctx.publish`, and `approval` is as for an agent.

        A record that repeats another's JSON starts nothing. With `id`, what that returns is the
        run's id, and a repeat is a record with the same one.

        `redact` rewrites each text in the input for the event that announces a run. With
        `compare_inputs=False`, a replay must make the same calls, but their inputs may differ.

        `subject` says whose data a run holds, for `callmesh erase`. It may return None for nobody.

        `fair_by` and the tenants' limits are as for an agent, and a run counts while it has calls
        out. `priority` gives that of a run whose caller has given none.
        """
        fairness = _fairness(fair_by, tenant_concurrency, tenant_rate)
        if not (priority is None or callable(priority)):
            raise TypeError(f"priority must be a function of the input, not {priority!r}")
        _queue(approval)
        topics = (publishes,) if isinstance(publishes, Topic | str) else tuple(publishes)
        for topic in input, output, *topics:
            if not isinstance(topic, Topic | None):
                raise TypeError(f"a topic must be such as Topic('orders'), not {topic!r}")
        _count("version", version)
        _seconds("memory_ttl", memory_ttl)
        _check_id_function(id, input)
        if not (redact is None or callable(redact)):
            raise TypeError(f"redact must be a function from text to text, not {redact!r}")
        if not (subject is None or callable(subject)):
            raise TypeError(f"subject must be a function of the input, not {subject!r}")
        if output is not None:
            capability._output.warn_of_secrets(f"the results on {output.name}", stacklevel=3)

        def declare(handler: Workflow[In, Out]) -> Workflow[In, Out]:
            if not inspect.iscoroutinefunction(handler):
                raise TypeError(f"workflow {handler.__name__} must be an `async def`")
            _check_signature(handler)
            if capability.name in self._agents or version in self._versions(capability.name):
                raise self._served_twice(capability)
            versions = self._workflows.setdefault(capability.name, {})
            versions[version] = WorkflowDefinition(
                *(capability, handler, version, input, output, key, memory_ttl, topics),
                *(approval, id, redact, compare_inputs, subject),
                fairness=fairness,
                priority=priority,
            )
            self._latest[capability.name] = versions[max(versions)]
            return handler

        return declare

    def schedule(
        self,
        name: str,
        capability: Capability[In, Any],
        value: In,
        *,
        every: float | None = None,
        cron: str | None = None,
        timezone: str = "UTC",
        overlap: Overlap = "allow",
        missed: Missed = "once",
        priority: Priority | None = None,
        timeout: float | None = None,
    ) -> None:
        """Calls one of this service's capabilities `every` so many seconds, or by `cron`.

        At a tick while the last call is still open, `overlap` allows another, skips the tick, or
        has it wait. Ticks that are over five minutes late are `missed`: they get one call between
        them, or all get one, or none does. `timeout` is for each call.
        """
        if name in self._schedules:
            raise ValueError(f"service {self.name} already has a schedule {name}")
        if self._definition(capability.name) is None:
            raise ValueError(
                f"service {self.name} has no handler for {capability.name}: "
                f"declare that before schedule {name}"
            )
        written = capability._encode_input(value, has_store=False)
        self._schedules[name] = new_schedule(
            name,
            capability=capability.name,
            input=written.data,
            secrets=capability._secrets,
            every=every,
            cron=cron,
            timezone=timezone,
            overlap=overlap,
            missed=missed,
            priority=priority,
            timeout=timeout,
        )

    def _agent_decorator(
        self,
        capability: Capability[In, Out],
        concurrency: int,
        attempt_timeout: float | None,
        rate: str | None,
        batch_size: int | None,
        reserve: Reserve | None,
        approval: str | None,
        read_only: bool,
        fairness: Fairness | None,
    ) -> Callable[[Any], Any]:
        _queue(approval)
        _count("concurrency", concurrency)
        if attempt_timeout is not None:
            _seconds("attempt_timeout", attempt_timeout)
        if not isinstance(reserve, Reserve | None):
            raise TypeError(f"reserve must be such as Reserve(tokens=1000), not {reserve!r}")
        _check_read_only(read_only, reserve, approval)
        per_second = None if rate is None else _parse_rate(rate)

        def declare(handler: Any) -> Any:
            _check_signature(handler)
            if capability.name in self._agents or capability.name in self._workflows:
                raise self._served_twice(capability)
            self._agents[capability.name] = AgentDefinition(
                capability,
                handler,
                concurrency,
                attempt_timeout,
                per_second,
                batch_size,
                reserve,
                approval,
                read_only,
                fairness=fairness,
            )
            return handler

        return declare

    def _join(self, workflow: str, agent: str) -> None:
        """Makes the agent a part of that workflow's runs: see `AgentDefinition.is_part_of_run`."""
        self._agents[agent] = replace(self._agents[agent], is_part_of_run=True)
        joined = self._latest[workflow] = replace(self._latest[workflow], has_steps=True)
        self._workflows[workflow][joined.version] = joined

    def _versions(self, capability: str) -> dict[int, WorkflowDefinition]:
        return self._workflows.get(capability, {})

    def _newest(self, capability: str) -> WorkflowDefinition | None:
        return self._latest.get(capability)

    def _definition(self, capability: str) -> Definition | None:
        return self._agents.get(capability) or self._latest.get(capability)

    def _definitions(self) -> list[Definition]:
        return [*self._agents.values(), *self._latest.values()]

    def _newest_workflows(self) -> list[WorkflowDefinition]:
        return list(self._latest.values())

    def _served_twice(self, capability: Capability[Any, Any]) -> ValueError:
        return ValueError(f"service {self.name} already has a handler for {capability.name}")

    def __repr__(self) -> str:
        return f"Service({self.name!r})"


def _count(name: str, value: int) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return value


def _seconds(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be more than zero seconds, not {value!r}")


def _queue(name: str | None) -> None:
    if name is not None:
        check_name("queue", name)


def _fairness(
    fair_by: FairBy[Any] | None, concurrency: int | None, rate: str | None
) -> Fairness | None:
    if fair_by is None:
        if concurrency is not None or rate is not None:
            raise ValueError("a limit for each tenant needs to know the tenant: give fair_by too")
        return None
    if not callable(fair_by):
        raise TypeError(f"fair_by must be a function of the input, not {fair_by!r}")
    return Fairness(
        fair_by,
        None if concurrency is None else _count("tenant_concurrency", concurrency),
        None if rate is None else _parse_rate(rate),
    )


def _check_read_only(read_only: object, reserve: Reserve | None, approval: str | None) -> None:
    if not isinstance(read_only, bool):
        raise TypeError(f"read_only must be True or False, not {read_only!r}")
    if read_only and (reserve is not None or approval is not None):
        what = "needs approval" if reserve is None else "spends from a budget"
        raise ValueError(f"an agent that {what} cannot be read_only: it could run for nothing")


def _check_id_function(function: object, topic: Topic | None) -> None:
    if function is None:
        return
    if not callable(function):
        raise TypeError(f"id must be a function of the input, not {function!r}")
    if topic is None:
        raise ValueError("id names the records of an input topic: give input=Topic(...) too")
    if topic.repeats == "run":
        raise ValueError("id says which records are repeats, and repeats='run' that none are")


def _parse_rate(rate: str) -> float:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*/\s*([a-z]+)\s*", rate)
    if not match or match[2] not in _SECONDS_IN or float(match[1]) == 0:
        raise ValueError(f"rate must look like '10/s', '400/min' or '1000/hour', not {rate!r}")
    return float(match[1]) / _SECONDS_IN[match[2]]


def _check_signature(handler: Callable[..., Any]) -> None:
    try:
        inspect.signature(handler).bind(None, None)
    except TypeError:
        name = getattr(handler, "__name__", repr(handler))
        raise TypeError(f"handler {name} must take two arguments: a context and an input") from None
