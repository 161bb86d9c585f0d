"""Where the events of an agent's handlers go.

An early request may come from a step that is never committed, and a timeline must not show that. So
its handler's events go to the calling run, which writes them in its own transaction. Most go with
the outcome. A handler that takes longer has them sent on as it works. Those of a local call
that has been committed meanwhile go straight to the topic.
"""

from collections import deque
from collections.abc import Callable, Set
from typing import Any

from callmesh.protocol.events import Draft, draft_event
from callmesh.protocol.messages import AgentEvent, Request
from callmesh.protocol.secrets import hide


class Reporter:
    """For one request of one execution. Any thread may call `report`."""

    __slots__ = ("_clock", "_execution", "_held", "_publish", "_secrets", "_service")

    def __init__(
        self,
        service: str,
        execution: str,
        secrets: Set[str],
        clock: Callable[[], float],
        publish: Callable[[Draft], None] | None,
    ) -> None:
        """Without `publish`, the events are held until they are taken."""
        self._service = service
        self._execution = execution
        self._secrets = secrets
        self._clock = clock
        self._publish = publish
        self._held: deque[AgentEvent] = deque()  # up to MAX_EVENTS_PER_EXECUTION

    def report(
        self, request: Request, kind: str, sequence: int, text: str | None, more: dict[str, Any]
    ) -> None:
        """An event that is held goes without `more`."""
        execution, now, shown = self._execution, self._clock(), text and hide(text, self._secrets)
        if self._publish:
            details = {"execution": execution, "sequence": sequence, "text": shown, **more}
            self._publish(draft_event(request, kind, self._service, now, **details))
        else:
            self._held.append(
                AgentEvent(kind=kind, at=now, execution=execution, sequence=sequence, text=shown)
            )

    @property
    def oldest_at(self) -> float | None:
        return self._held[0].at if self._held else None

    def take(self) -> list[AgentEvent]:
        held = self._held
        return [held.popleft() for _ in range(len(held))]
