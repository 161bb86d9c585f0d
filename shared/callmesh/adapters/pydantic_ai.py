"""Serves a Pydantic AI agent as it is. Each model request and each tool call is a step."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any, Unpack

from callmesh.capability import Capability
from callmesh.errors import TerminalError
from callmesh.extras import needs_extra
from callmesh.service import Service

with needs_extra("pydantic-ai"):
    from pydantic_ai import Agent, AgentRunResult, CallDeferred, RunContext, Tool, toolsets
    from pydantic_ai.durable_exec import is_non_retryable
    from pydantic_ai.messages import ModelMessagesTypeAdapter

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
        served = copy.copy(agent)  # an engine takes its model from the agent alone
        served.model = arguments.pop("model", None) or agent.model
        more = arguments.pop("toolsets", None) or []
        if given := [_as_tool(each) for each in mesh_tools.find(turn)]:
            more = [*more, toolsets.FunctionToolset(given, id="callmesh")]
        if Durability.from_agent(agent) is None:
            engine = Durability(name=capability.name, streams=turn.streams)
            arguments["capabilities"] = [*arguments.get("capabilities", ()), engine]
        if turn.conversation and turn.conversation.document:
            history = ModelMessagesTypeAdapter.validate_json(turn.conversation.document)
            arguments["message_history"] = history
        LEG.set(
            Leg(
                turn,
                ToolState(
                    turn.ctx._steps, arguments.get("deps") if turn.has_own_arguments else None
                ),
            )
        )
        is_content = "prompt" in options and isinstance(turn.prompt, list)
        prompt = turn.prompt if is_content else serving.as_text(turn.prompt)
        with _with_toolset_ids(served, more):
            result: AgentRunResult[Any] = await served.run(prompt, infer_name=False, **arguments)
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
        if Durability.from_run_context(ctx) is None:
            raise TerminalError(
                f"tool {mesh_tool.name} calls the mesh, so its agent must be served, and not run "
                "by itself or inside a tool"
            )
        asked = mesh_tool.call((ctx.run_step, ctx.tool_call_id), arguments)
        if isinstance(asked, Wait):
            raise CallDeferred(metadata={MESH_CALL: asked.model_dump()})
        return asked.text

    name, about, parameters = mesh_tool.name, mesh_tool.description, mesh_tool.parameters
    return Tool.from_schema(call, name, about, parameters, takes_ctx=True)


def _with_toolset_ids(agent: Agent[Any, Any], more: list[Any]) -> AbstractContextManager[None]:
    """For this task alone: an engine needs each toolset to have an id, and few scripts give one."""
    numbers = count()

    def with_id(leaf: toolsets.AbstractToolset[Any]) -> toolsets.AbstractToolset[Any]:
        if isinstance(leaf, toolsets.ExternalToolset) or (leaf.id and _is_known_kind(leaf)):
            return leaf
        name = f"callmesh-{next(numbers)}"
        if isinstance(leaf, toolsets.DynamicToolset):
            return toolsets.DynamicToolset(
                leaf.toolset_func, per_run_step=leaf.per_run_step, id=name
            )
        return toolsets.DynamicToolset(lambda _: leaf, per_run_step=False, id=name)

    _, *others = agent.toolsets  # the first has the agent's own tools
    named = [each.visit_and_replace(with_id) for each in [*others, *more]]
    has_renamed = next(numbers) > 0
    return agent.override(toolsets=named) if more or has_renamed else nullcontext()


def _is_known_kind(leaf: toolsets.AbstractToolset[Any]) -> bool:
    """Whether an engine makes steps of its calls. By name, as MCP's needs a package of its own."""
    kinds = {"FunctionToolset", "DynamicToolset", "MCPToolset"}
    return any(each.__name__ in kinds for each in type(leaf).__mro__)
