"""Serves an agent of the OpenAI Agents SDK as it is. Each model call and tool call is a step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from pydantic_core import from_json, to_json

from callmesh.capability import Capability
from callmesh.errors import TerminalError
from callmesh.extras import needs_extra
from callmesh.service import Service

with needs_extra("openai-agents"):
    from agents import (
        Agent,
        AgentsException,
        FunctionTool,
        ItemHelpers,
        Model,
        RunConfig,
        Runner,
        RunResult,
        RunState,
        ToolTimeoutError,
        UserError,
    )

    from callmesh.adapters._frameworks import serving
    from callmesh.adapters._frameworks.mesh_tools import MeshTool, MeshTools, Named
    from callmesh.adapters._frameworks.openai_models import MODELS, Models
    from callmesh.adapters._frameworks.openai_tools import Copies, arguments_in, as_function_tool
    from callmesh.adapters._frameworks.tool_state import ToolState
    from callmesh.adapters._frameworks.turn import Paused, Turn

__all__ = ["serve", "tool"]

# Each keeps a history of its own, which a replay would add to again.
_REFUSED_ARGUMENTS = (
    "session",
    "conversation_id",
    "previous_response_id",
    "auto_previous_response_id",
)


def serve(
    service: Service,
    name: Capability[Any, Any] | str,
    agent: Agent[Any],
    *,
    tools: Sequence[Named] = (),
    **options: Unpack[serving.ServeOptions],
) -> Capability[Any, Any]:
    """Declares `name`, and returns its capability. A plain name takes text, and gives text.

    `tools` are capabilities of the mesh, or names or patterns of them, for the agent to call.
    `arguments` go to `Runner.run`, and `answer` is given its `RunResult`.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"expected an agents.Agent, not {agent!r:.80}")
    capability = serving.capability_for(name, agent.handoff_description)
    mesh_tools, wanted = MeshTools(tools), serving.type_to_ask_for(capability, options)
    default_config = RunConfig()  # its provider keeps one client for all calls

    async def run(turn: Turn) -> RunResult:
        arguments = dict(turn.arguments)
        if refused := [each for each in _REFUSED_ARGUMENTS if arguments.get(each)]:
            raise TerminalError(f"{refused[0]} cannot be replayed: give serve() key= in its place")
        config = arguments.pop("run_config", None) or default_config
        config = RunConfig(**config) if isinstance(config, dict) else config
        MODELS.set(models := Models(turn, config.model_provider))
        model = models.durable(config.model) if isinstance(config.model, Model) else config.model
        arguments["run_config"] = replace(config, model_provider=models, model=model)
        context = arguments.pop("context", None)
        state = ToolState(turn.ctx._steps, context if turn.has_own_arguments else None)
        copies = Copies(turn, models, state, wanted)
        first = copies.of(agent)
        first.tools = [*first.tools, *map(as_function_tool, mesh_tools.find(turn))]
        items = _input_of(turn, is_prompted="prompt" in options)
        result = await Runner.run(first, items, context=context, **arguments)
        while result.interruptions:
            result = await Runner.run(first, _decided(turn, models, copies, result), **arguments)
        if turn.conversation:
            turn.conversation.save(to_json(result.to_input_list()))
        return result

    framework = serving.Framework(run, lambda result: result.final_output, _is_terminal)
    serving.declare(service, capability, framework, options)
    return capability


def tool(capability: Capability[Any, Any]) -> FunctionTool:
    """A capability of the mesh, for an agent's own list of tools."""
    return as_function_tool(MeshTool.of(capability))


def _input_of(turn: Turn, *, is_prompted: bool) -> Any:
    is_items = is_prompted and isinstance(turn.prompt, list)
    given = turn.prompt if is_items else serving.as_text(turn.prompt)
    if turn.conversation and turn.conversation.document:
        return [*from_json(turn.conversation.document), *ItemHelpers.input_to_new_input_list(given)]
    return given


def _decided(turn: Turn, models: Models, copies: Copies, result: RunResult) -> RunState[Any]:
    """The run's state with every approval made or refused. Raises `Paused` while any is open."""
    state = result.to_state()
    waiting = {item.call_id or "" for item in result.interruptions}
    for item in result.interruptions:
        name, call_id = item.name or "", item.call_id or ""
        copies.check_wait(name, call_id, waiting)
        if call_id in models.to_mesh:
            continue
        where, arguments = models.place_of(call_id), arguments_in(item.arguments)
        answer = turn.refusal_at(where) or turn.approval_of(where, name, arguments)
        if answer and answer.value is True:
            state.approve(item)
        elif answer:
            state.reject(item, rejection_message=answer.refusal)
    if turn.waits:
        raise Paused
    return state


def _is_terminal(error: Exception) -> bool:
    """The rest would meet the same stored steps, and so end in the same way."""
    is_of_a_tool = isinstance(error, UserError) and error.__cause__ is not None
    return isinstance(error, AgentsException) and not (
        is_of_a_tool or isinstance(error, ToolTimeoutError)
    )
