"""Durable calls between agents, over Kafka."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from callmesh.errors import (
    AnswerRefused,
    BrokerUnreachable,
    CallFailed,
    OverBudget,
    SetupError,
    TerminalError,
    Unavailable,
)

if TYPE_CHECKING:
    from callmesh.agent_context import AgentContext, BatchContext
    from callmesh.blocking_client import BlockingClient, BlockingHandle
    from callmesh.capability import Capability, Offer
    from callmesh.client import Client
    from callmesh.definitions import Resource, Topic
    from callmesh.handle import Handle
    from callmesh.protocol.budget import Allowance, Reserve
    from callmesh.protocol.events import Event
    from callmesh.protocol.retry import Retry
    from callmesh.service import Service
    from callmesh.views.questions import Question
    from callmesh.workflow_context import Answered, CallOptions, Delay, Received, WorkflowContext

__all__ = [
    "AgentContext",
    "Allowance",
    "AnswerRefused",
    "Answered",
    "BatchContext",
    "BlockingClient",
    "BlockingHandle",
    "BrokerUnreachable",
    "CallFailed",
    "CallOptions",
    "Capability",
    "Client",
    "Delay",
    "Event",
    "Handle",
    "Offer",
    "OverBudget",
    "Question",
    "Received",
    "Reserve",
    "Resource",
    "Retry",
    "Service",
    "SetupError",
    "TerminalError",
    "Topic",
    "Unavailable",
    "WorkflowContext",
]

# Loaded on first use, so that the command line starts without pydantic or Kafka.
_HOMES = {
    "AgentContext": "agent_context",
    "Allowance": "protocol.budget",
    "Answered": "workflow_context",
    "BatchContext": "agent_context",
    "BlockingClient": "blocking_client",
    "BlockingHandle": "blocking_client",
    "CallOptions": "workflow_context",
    "Capability": "capability",
    "Client": "client",
    "Delay": "workflow_context",
    "Event": "protocol.events",
    "Handle": "handle",
    "Offer": "capability",
    "Question": "views.questions",
    "Received": "workflow_context",
    "Reserve": "protocol.budget",
    "Resource": "definitions",
    "Retry": "protocol.retry",
    "Service": "service",
    "Topic": "definitions",
    "WorkflowContext": "workflow_context",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'callmesh' has no attribute {name!r}")
        return getattr(import_module(f"callmesh.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
