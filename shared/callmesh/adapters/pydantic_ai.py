"""Serves a Pydantic AI agent as it is. Each model request and each tool call is a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, Unpack

from callmesh.capability import Capability
from callmesh.extras import needs_extra
from callmesh.service import Service

with needs_extra("pydantic-ai"):
    from pydantic_ai import Agent, AgentRunResult, CallDeferred, RunContext, Tool, toolsets
    from pydantic_ai.durable_exec import is_non_retryable
    from pydantic_ai.messages import ModelMessagesTypeAdapter
    from pydantic_ai.models import Model
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.models.wrapper import WrapperModel

    from callmesh.adapters._frameworks import serving
    from callmesh.adapters._frameworks.mesh_tools import MeshTool, MeshTools, Named
    from callmesh.adapters._frameworks.pydantic_engine import LEG, MESH_CALL, Durability, Leg
    from callmesh.adapters._frameworks.tool_state import ToolState
    from callmesh.adapters._frameworks.turn import Turn
    from callmesh.adapters._frameworks.waits import Wait

__all__ = ["serve", "tool"]


def serve(
    service: Service,
    name: Capability[Any, Any] | str,
    agent: Agent[Any, Any],
    *,
    tools: Sequence[Named] = (),
    **options: Unpack[serving.ServeOptions],
) -> Capability[Any, Any]:
    """Declares `name`, and returns its capability. A plain name takes text, and gives text.

    `tools` are capabilities of the mesh, or names or patterns of them, for the agent to call.
    `arguments` go to `agent.run`, and `answer` is given its `AgentRunResult`.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"expected a pydantic_ai.Agent, not {agent!r:.80}")
    capability, mesh_tools = serving.capability_for(name, agent.description), MeshTools(tools)
    wanted = serving.type_to_ask_for(capability, options) if agent.output_type is str else None

    async def run(turn: Turn) -> AgentRunResult[Any]:
        arguments: dict[str, Any] = {"output_type": wanted, **turn.arguments}
        model = arguments.pop("model", None) or agent.model
        if given := [_as_tool(each) for each in mesh_tools.find(turn)]:
            arguments["toolsets"] = [
                *arguments.get("toolsets", ()),
                toolsets.FunctionToolset(given),
            ]
        if Durability.from_agent(agent) is None:
            streams = turn.streams and _can_stream(model)
            engine = Durability(name=capability.name, streams=streams)
            arguments["capabilities"] = [*arguments.get("capabilities", ()), engine]
        if turn.conversation and turn.conversation.document:
            history = ModelMessagesTypeAdapter.validate_json(turn.conversation.document)
            arguments["message_history"] = history
        LEG.set(Leg(turn, ToolState(arguments.get("deps") if turn.has_own_arguments else None)))
        is_content = "prompt" in options and isinstance(turn.prompt, list)
        prompt = turn.prompt if is_content else serving.as_text(turn.prompt)
        with _prepared(agent, model, arguments.pop("toolsets", [])):
            result: AgentRunResult[Any] = await agent.run(prompt, infer_name=False, **arguments)
        turn.meter.catch_up(result.usage.total_tokens)
        if turn.conversation:
            turn.conversation.save(result.all_messages_json())
        return result

    framework = serving.Framework(run, lambda result: result.output, is_non_retryable)
    serving.declare(service, capability, framework, options)
    return capability


def tool(capability: Capability[Any, Any]) -> Tool[Any]:
    """A capability of the mesh, for an agent's own list of tools."""
    return _as_tool(MeshTool.of(capability))


def _as_tool(mesh_tool: MeshTool) -> Tool[Any]:
    async def call(ctx: RunContext[Any], /, **arguments: Any) -> str:
        asked = mesh_tool.call((ctx.run_step, ctx.tool_call_id), arguments)
        if isinstance(asked, Wait):
            raise CallDeferred(metadata={MESH_CALL: asked.model_dump()})
        return asked.text

    name, about, parameters = mesh_tool.name, mesh_tool.description, mesh_tool.parameters
    return Tool.from_schema(call, name, about, parameters, takes_ctx=True)


@contextmanager
def _prepared(agent: Agent[Any, Any], model: Any, more: list[Any]) -> Iterator[None]:
    """For this task alone: an engine needs each toolset to have an id, and few scripts give one."""
    with agent.override(toolsets=[]):
        fixed = {id(each) for each in agent.toolsets}
    numbers = count(1)

    def with_id(leaf: toolsets.AbstractToolset[Any]) -> toolsets.AbstractToolset[Any]:
        if isinstance(leaf, toolsets.ExternalToolset) or (leaf.id and _is_known_kind(leaf)):
            return leaf
        name = leaf.id or f"toolset-{next(numbers)}"
        if isinstance(leaf, toolsets.DynamicToolset):
            return toolsets.DynamicToolset(
                leaf.toolset_func, per_run_step=leaf.per_run_step, id=name
            )
        return toolsets.DynamicToolset(lambda _: leaf, per_run_step=False, id=name)

    own = [each for each in agent.toolsets if id(each) not in fixed]
    named = [each.visit_and_replace(with_id) for each in [*own, *more]]
    with agent.override(toolsets=named, **({"model": model} if model is not agent.model else {})):
        yield


def _is_known_kind(leaf: toolsets.AbstractToolset[Any]) -> bool:
    """Whether the engine makes steps of its calls."""
    return isinstance(leaf, toolsets.FunctionToolset | toolsets.DynamicToolset)


def _can_stream(model: Model | str | None) -> bool:
    match model:
        case FunctionModel():
            return model.stream_function is not None
        case FallbackModel():
            return all(map(_can_stream, model.models))
        case WrapperModel():
            return _can_stream(model.wrapped)
        case Model():
            return type(model).request_stream is not Model.request_stream
    return True
