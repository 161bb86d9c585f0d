"""What a workflow's context needs of the core, which this keeps it from having to import."""

from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from random import Random
from typing import Any, NoReturn, Protocol

from callmesh.capability import Capability
from callmesh.definitions import Topic
from callmesh.protocol.base import Usage
from callmesh.protocol.messages import Request
from callmesh.protocol.priority import Priority
from callmesh.protocol.retry import Retry
from callmesh.protocol.rows import Delayed
from callmesh.protocol.value_types import ValueType


class RunningWorkflow(Protocol):
    request: Request
    memory: dict[str, Any]
    usage: Usage
    is_long: bool
    queries: dict[str, Callable[[], Any]]

    @property
    def random(self) -> Random: ...

    @property
    def now(self) -> float: ...

    @property
    def is_under_first_rules(self) -> bool: ...

    async def call(
        self,
        capability: Capability[Any, Any],
        value: Any,
        timeout: float | None,
        retry: Retry,
        fallbacks: list[str],
        on_delay: Callable[[Delayed], object] | None,
        priority: Priority | None,
    ) -> Any: ...

    def detach(
        self,
        capability: Capability[Any, Any],
        value: Any,
        call_id: str | None,
        retry: Retry,
        priority: Priority | None,
        not_before: float | None,
    ) -> str: ...

    def cancel_detached(self, capability: str, call_id: str, reason: str) -> None: ...

    def publish(self, topic: Topic, value: Any, key: str | None) -> None: ...

    async def ask(
        self, text: str, wanted: ValueType[Any], queue: str, context: Any, timeout: float | None
    ) -> tuple[Any, str, str | None]: ...

    async def catalog(self, allow: list[str]) -> Any: ...

    def budget(
        self, amounts: Usage, seconds: float | None, share: float | None, *, lifts: bool = False
    ) -> AbstractContextManager[None]: ...

    async def receive(self, name: str, wanted: ValueType[Any]) -> tuple[Any, str | None]: ...

    def answer(self, ask_id: str | None, value: Any) -> None: ...

    def refuse(self, ask_id: str | None, kind: str, why: str) -> None: ...

    def continue_as_new(self, value: Any) -> NoReturn: ...

    async def uninterrupted(self, work: Coroutine[Any, Any, Any]) -> Any: ...

    def seal(self) -> None: ...

    def note(self, text: str, data: Any = None) -> None: ...
