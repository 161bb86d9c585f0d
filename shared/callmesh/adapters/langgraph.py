"""Serves a LangGraph graph, or a LangChain agent, as it is. Each node or task is a step."""

import copy
from collections.abc import Collection
from contextlib import aclosing
from typing import Any, Unpack

from pydantic import BaseModel

from callmesh.capability import Capability
from callmesh.errors import TerminalError
from callmesh.extras import needs_extra
from callmesh.service import Service

with needs_extra("langgraph"):
    from langchain_core.messages import HumanMessage, convert_to_messages
    from langchain_core.runnables import RunnableConfig
    from langchain_core.runnables.config import merge_configs
    from langchain_core.tools import BaseTool, StructuredTool
    from langgraph.config import get_config
    from langgraph.errors import GraphRecursionError, InvalidUpdateError
    from langgraph.graph.state import CompiledStateGraph
    from langgraph.pregel import Pregel
    from langgraph.types import Command, interrupt

    from callmesh.adapters._frameworks import langgraph_pauses as pauses
    from callmesh.adapters._frameworks import serving
    from callmesh.adapters._frameworks.langgraph_pauses import MESH_CALL, Graph
    from callmesh.adapters._frameworks.langgraph_steps import StepSaver
    from callmesh.adapters._frameworks.langgraph_watching import (
        MESH_TOOL,
        Gate,
        Watcher,
    )
    from callmesh.adapters._frameworks.mesh_tools import MeshTool
    from callmesh.adapters._frameworks.turn import Paused, Turn, current_turn
    from callmesh.adapters._frameworks.waits import Answer, Wait

__all__ = ["serve", "tool"]


def serve(
    service: Service,
    name: Capability[Any, Any] | str,
    agent: Graph,
    **options: Unpack[serving.ServeOptions],
) -> Capability[Any, Any]:
    """Declares `name`, and returns its capability. A plain name takes text, and gives text.

    `agent` is a compiled graph, or an `@entrypoint`. Its own checkpointer, if any, is not used.
    `arguments` are `config` and `context`, and `answer` is given what `invoke` would return.
    """
    if not isinstance(agent, Pregel):
        raise TypeError(f"expected a compiled graph, as from graph.compile(), not {agent!r:.80}")
    if any(type(each).__name__ == "TranscriptChannel" for each in agent.channels.values()):
        raise TypeError("a TranscriptChannel needs LangGraph's own savers: use add_messages")
    if "tools" in options:
        raise TypeError("a compiled graph takes no more tools: build it with tool(capability)")
    capability, fields = serving.capability_for(name, None), _input_fields(agent)
    if capability.input_type is str and "prompt" not in options:
        _as_input("", fields, ValueError)

    async def run(turn: Turn) -> Any:
        return await _run(turn, agent, fields, is_prompted="prompt" in options)

    def output_in(state: Any) -> Any:
        return _output_in(state, capability.output_type)

    serving.declare(service, capability, serving.Framework(run, output_in, _is_terminal), options)
    return capability


def tool(capability: Capability[Any, Any]) -> BaseTool:
    """A capability of the mesh, to build an agent with. Like `interrupt`, it pauses its node."""
    mesh_tool = MeshTool.of(capability)

    def call(**arguments: Any) -> str:
        turn = current_turn(mesh_tool.name)
        task = get_config()["metadata"]["langgraph_checkpoint_ns"]
        asked = mesh_tool.call(task, arguments, turn.count(task, mesh_tool.name, arguments))
        answer = turn.answer_to(asked) if isinstance(asked, Wait) else asked
        while not isinstance(answer, Answer):
            interrupt({MESH_CALL: asked.model_dump(), "task": task})
        return answer.text

    async def call_on_loop(**arguments: Any) -> str:
        return call(**arguments)

    return StructuredTool(
        name=mesh_tool.name,
        description=mesh_tool.description,
        args_schema=mesh_tool.parameters,
        func=call,
        coroutine=call_on_loop,
        tags=[MESH_TOOL],
    )


async def _run(
    turn: Turn, agent: Graph, fields: Collection[str] | None, *, is_prompted: bool
) -> Any:
    graph = copy.copy(agent)
    saver = graph.checkpointer = StepSaver(turn, getattr(agent.checkpointer, "serde", None))
    arguments = dict(turn.arguments)
    if unknown := arguments.keys() - {"config", "context"}:
        raise TerminalError(f"a graph's arguments are config and context, not {min(unknown)}")
    thread: RunnableConfig = {"configurable": {"thread_id": turn.thread}}
    watched = thread | {"callbacks": [Gate(saver), Watcher(saver)]}
    config = merge_configs(arguments.pop("config", None), watched)
    limit = config.get("recursion_limit") or (graph.config or {}).get("recursion_limit")
    given: Any
    if saver.has_begun:
        state = await graph.aget_state(thread, subgraphs=True)
        await pauses.check_unchanged(graph, state, saver)
        values = await pauses.resume_values(turn, graph, state, saver)
        if turn.waits:
            raise Paused
        given = Command(resume=values) if values else None
        config |= _limit_left(limit, saver.supersteps)
    elif is_prompted and not isinstance(turn.prompt, str):
        given = turn.prompt
    else:
        given = _as_input(turn.prompt, fields, TerminalError)
    output = await _stream(turn, graph, given, config, arguments)
    if (state := await graph.aget_state(thread, subgraphs=True)).tasks:
        _limit_left(limit, saver.supersteps)
        pauses.check_repeatable(turn, state)
        saver.flush()
        await pauses.resume_values(turn, graph, state, saver)
        if turn.waits:
            raise Paused
        raise TerminalError(
            "the graph stopped at a breakpoint of a hidden subgraph: use interrupt()"
        )
    if turn.conversation:
        turn.conversation.save(saver.summary())
    return output


def _limit_left(limit: int | None, checkpoints: int) -> RunnableConfig:
    """LangGraph counts afresh when it resumes, so a crash or a mesh tool would lift its limit."""
    if limit is None:
        return {}
    if checkpoints - 1 > limit:  # the number of the next superstep, as the input has a checkpoint
        raise GraphRecursionError(f"Recursion limit of {limit} reached")
    return {"recursion_limit": max(limit - checkpoints, 1)}


async def _stream(
    turn: Turn, graph: Graph, given: Any, config: RunnableConfig, arguments: dict[str, Any]
) -> Any:
    """Returns the last output. Models stream only while the graph's `messages` are read."""
    modes, output = ["values", "messages"] if turn.streams else ["values"], None
    arguments |= {"stream_mode": modes, "durability": "sync", "output_keys": graph.output_channels}
    parts: Any = graph.astream(given, config, **arguments)
    async with aclosing(parts):
        async for mode, part in parts:
            output = part if mode == "values" else output
    return output


def _input_fields(agent: Graph) -> Collection[str] | None:
    """None if it takes any value, as an `@entrypoint` does."""
    if not isinstance(agent, CompiledStateGraph):
        return None
    fields = agent.builder.schemas[agent.builder.input_schema]
    return None if "__root__" in fields else list(fields)


def _as_input(value: Any, fields: Collection[str] | None, refusal: type[Exception]) -> Any:
    if fields is None:
        return value
    named = dict(value) if isinstance(value, BaseModel | dict) else getattr(value, "__dict__", {})
    given = {name: each for name, each in named.items() if name in fields}
    if "messages" in fields and "messages" not in given:
        given["messages"] = [HumanMessage(serving.as_text(value))]
    elif not given and len(fields) == 1:
        given = dict.fromkeys(fields, value)
    if not given:
        raise refusal(
            f"the graph takes {', '.join(fields)}, and the input has none of them: "
            "give serve() a Capability with such fields, or prompt= to convert it"
        )
    return given


def _output_in(state: Any, wanted: Any) -> Any:
    if not isinstance(state, dict):
        return state
    if state.get("structured_response") is not None:
        return state["structured_response"]
    has_fields = any(name in state for name in getattr(wanted, "__annotations__", ()))
    if state.get("messages") and not has_fields:
        return str(convert_to_messages(state["messages"][-1:])[0].text)
    return next(iter(state.values())) if len(state) == 1 and not has_fields else state


def _is_terminal(error: Exception) -> bool:
    return isinstance(error, GraphRecursionError | InvalidUpdateError)
