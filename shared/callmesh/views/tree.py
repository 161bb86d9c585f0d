"""A call tree, folded from its events."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from callmesh.protocol.events import Event
from callmesh.protocol.messages import Failure

_MAX_NOTES = 20
_MAX_STEPS = 200
_MAX_STREAMED = 160
# A run that continues as new makes calls without end, so only its latest are kept.
_MAX_EARLIER_CALLS = 50


@dataclass(slots=True)
class CallNode:
    call_id: str
    capability: str
    called_at: float
    status: str = "queued"
    service: str | None = None
    attempts: int = 1
    ended_at: float | None = None
    input: str | None = None
    output: str | None = None
    failure: Failure | None = None
    execution: str | None = None
    streamed: str = ""  # the end of what that execution has said or thought
    notes: list[str] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    uses: Counter[tuple[str | None, str | None]] = field(default_factory=Counter)  # of step names
    children: list["CallNode"] = field(default_factory=list)
    continued: int = 0  # how often it has continued as new
    round: int = 0  # how often its caller had, when it made this call
    calls_left_out: int = 0

    def as_json(self) -> dict[str, Any]:
        plain = ("call_id", "capability", "service", "status", "attempts", "called_at", "ended_at")
        return {
            **{name: getattr(self, name) for name in (*plain, "input", "output", "notes", "steps")},
            "error": self.failure.model_dump(mode="json") if self.failure else None,
            "continued": self.continued,
            "calls_left_out": self.calls_left_out,
            "calls": [child.as_json() for child in self.children],
        }


class GrowingTree:
    def __init__(self, call_id: str) -> None:
        self._call_id = call_id
        self._nodes: dict[str, CallNode] = {}
        self._orphans: dict[str | None, list[CallNode]] = {}

    @property
    def root(self) -> CallNode | None:
        return self._nodes.get(self._call_id)

    def add(self, event: Event) -> None:
        if (node := self._nodes.get(event.call_id)) is None:
            node = self._nodes[event.call_id] = CallNode(event.call_id, event.capability, event.at)
            node.children = self._orphans.pop(event.call_id, [])
            if event.call_id != self._call_id:
                parent = self._nodes.get(event.parent or "")
                node.round = parent.continued if parent else 0
                (parent.children if parent else self._orphans.setdefault(event.parent, [])).append(
                    node
                )
        _apply(node, event)
        if event.kind == "step" and len(node.steps) < _MAX_STEPS:
            _add_step(node, event)
        elif event.kind in ("token", "thinking"):
            before = node.streamed if event.execution == node.execution else ""
            node.execution = event.execution
            node.streamed = (before + (event.text or ""))[-_MAX_STREAMED:]
        elif event.kind == "continued":
            self._continue(node, event)

    def _continue(self, node: CallNode, event: Event) -> None:
        times = event.data.get("times") if isinstance(event.data, dict) else None
        node.continued = times if isinstance(times, int) else node.continued + 1
        node.notes.clear()
        node.steps.clear()
        node.uses.clear()
        dropped = node.children[:-_MAX_EARLIER_CALLS]
        del node.children[:-_MAX_EARLIER_CALLS]
        node.calls_left_out += len(dropped)
        while dropped:
            call = dropped.pop()
            self._nodes.pop(call.call_id, None)
            dropped += call.children


def call_tree(call_id: str, events: Iterable[Event]) -> CallNode | None:
    """The tree below one call, or None if its events are gone."""
    tree = GrowingTree(call_id)
    for event in events:
        tree.add(event)
    return tree.root


def _add_step(node: CallNode, event: Event) -> None:
    """A later execution replays the steps so far, and those are listed already."""
    node.uses[event.execution, event.text] += 1
    is_listed = node.steps.count(event.text or "") >= node.uses[event.execution, event.text]
    if not is_listed:
        node.steps.append(event.text or "")


def _apply(node: CallNode, event: Event) -> None:
    node.attempts = max(node.attempts, event.attempt)
    if (
        event.text
        and event.kind not in ("token", "thinking", "step")
        and len(node.notes) < _MAX_NOTES
    ):
        node.notes.append(event.text)
    if event.kind == "started":
        node.capability, node.service = event.capability, event.service
    if event.kind == "called":  # again, when an operator retries the run
        node.status, node.input, node.ended_at, node.failure = "queued", event.input, None, None
    elif node.ended_at is not None:
        return  # an agent's events travel apart from its caller's, and can come after the end
    elif event.kind == "ended":
        failure = event.failure
        node.ended_at, node.output, node.failure = event.at, event.output, failure
        cancelled = failure is not None and failure.kind == "cancelled"
        node.status = "cancelled" if cancelled else "failed" if failure else "completed"
    elif event.kind == "asked":
        node.status = "waiting"
    elif event.kind in ("retrying", "held", "parked", "paused"):
        node.status, node.failure = event.kind, event.failure or node.failure
    elif event.kind in ("started", "resumed", "answered", "continued"):
        node.status = "running"
