"""Copies of the OpenAI Agents SDK's agents, whose tools and guardrails are steps."""

import copy
import inspect
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import agents
from agents import Agent, FunctionTool, GuardrailFunctionOutput, Handoff, Model, RunContextWrapper
from agents.tool import invoke_function_tool
from agents.tool_context import ToolContext

from callmesh.adapters._frameworks.mesh_tools import MeshTool
from callmesh.adapters._frameworks.openai_models import MODELS, Models
from callmesh.adapters._frameworks.tool_state import ToolState
from callmesh.adapters._frameworks.turn import Turn, current_turn, plain
from callmesh.adapters._frameworks.waits import Answer
from callmesh.errors import TerminalError
from callmesh.protocol.value_types import type_for
from callmesh.step_functions import result_type_of

_CONTENT = agents.ToolOutputText | agents.ToolOutputImage | agents.ToolOutputFileContent


class _Unfinished(Exception):
    """An agent that is used as a tool has paused, so its tool has no result to keep."""


class Copies:
    """One leg's. The user's own objects are never changed."""

    def __init__(self, turn: Turn, models: Models, context: ToolState, output_type: Any) -> None:
        self._turn = turn
        self._models = models
        self._context = context
        self._output_type = output_type
        self._copies: dict[int, Agent[Any]] = {}
        self._originals: list[Agent[Any]] = []  # so that none of their ids is used again

    def of(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) in self._copies:
            return self._copies[id(agent)]
        own_model = isinstance(agent.model, Model) and {"model": self._models.durable(agent.model)}
        copied = self._copies[id(agent)] = agent.clone(**(own_model or {}))
        self._originals.append(agent)
        copied.tools = [self._filtered(each, each.name) for each in agent.tools]
        copied.output_type = agent.output_type or self._output_type
        copied.input_guardrails = [self._guardrail(each) for each in agent.input_guardrails]
        copied.output_guardrails = [self._guardrail(each) for each in agent.output_guardrails]
        copied.handoffs = [
            self._handoff(each) if isinstance(each, Handoff) else self.of(each)
            for each in agent.handoffs
        ]
        list_tools = copied.get_all_tools  # with those of its MCP servers

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[agents.Tool]:
            return [self._tool(each) for each in await list_tools(run_context)]

        vars(copied).update(get_all_tools=get_all_tools)
        return copied

    def check_wait(self, name: str, call_id: str, waiting: set[str]) -> None:
        """Raises if the next leg could not come back to this call without acting again."""
        models = self._models
        if call_id not in models.asked_in:
            raise TerminalError(
                f"{name} must wait, but its agent is a tool with a Model object of its own, "
                "whose calls are not steps: name that agent's model, or hand off to it"
            )
        # The SDK hides the tools of an agent that is itself a tool, so they are not steps.
        outer = models.inside.get(call_id)
        beside = {each for each, step in models.inside.items() if step == outer}
        for each in beside - waiting - models.to_mesh:
            if not self._turn.refusal_at(models.place_of(each)):
                raise TerminalError(
                    f"{name} must wait, but its agent is a tool, and has already used a tool that "
                    "would run again after the wait: hand off to that agent, or serve it by itself"
                )

    def _filtered(self, tool: Any, name: str) -> Any:
        """A filter may read what a later tool changes, so each of its answers is a step."""
        if not callable(is_enabled := getattr(tool, "is_enabled", None)):
            return tool

        async def ask(*given: Any) -> Any:
            async def run() -> bool:
                return bool(await _result_of(is_enabled(*given)))

            return await self._turn.step(f"offer {name}", str(self._models.responses), run)

        copied = copy.copy(tool)
        copied.is_enabled = ask
        return copied

    def _handoff(self, handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def invoke(ctx: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            # Only this call can say which agent is next, so it is made on every replay.
            agent = await handoff.on_invoke_handoff(ctx, arguments)

            async def note() -> int:
                return self._context.save()

            version = await self._turn.step(handoff.tool_name, "", note, shown=lambda _: agent.name)
            self._context.restore(handoff.tool_name, version)
            return self.of(agent)

        copied: Handoff[Any, Any] = self._filtered(copy.copy(handoff), handoff.tool_name)
        copied.on_invoke_handoff = invoke
        return copied

    def _guardrail(self, guardrail: Any) -> Any:
        name = guardrail.get_name()

        async def check(*given: Any) -> GuardrailFunctionOutput:
            async def run() -> Any:
                verdict = await _result_of(guardrail.guardrail_function(*given))
                return [plain(verdict.output_info), verdict.tripwire_triggered]

            return GuardrailFunctionOutput(*await self._turn.step(name, "guardrail", run))

        return replace(guardrail, guardrail_function=check, name=name)

    def _tool_guardrail(self, guardrail: Any) -> Any:
        name = guardrail.get_name()

        async def check(data: Any) -> agents.ToolGuardrailFunctionOutput:
            async def run() -> Any:
                verdict = await _result_of(guardrail.guardrail_function(data))
                return plain([verdict.output_info, verdict.behavior])

            where = self._models.place_of(data.context.tool_call_id)
            return agents.ToolGuardrailFunctionOutput(*await self._turn.step(name, where, run))

        return replace(guardrail, guardrail_function=check, name=name)

    def _approval(self, tool: Any) -> Any:
        """What a call needed when it was first made still holds, whatever has changed since."""
        needs = tool.needs_approval

        async def is_needed(ctx: RunContextWrapper[Any], arguments: Any, call_id: str) -> bool:
            where = self._models.place_of(call_id)
            if self._turn.refusal_at(where):
                return True
            if self._turn.awaits_replay(tool.name, where):
                return False
            return bool(
                await _result_of(needs(ctx, arguments, call_id)) if callable(needs) else needs
            )

        return is_needed if needs or self._turn.has_answers else needs

    def _tool(self, tool: agents.Tool) -> agents.Tool:
        if isinstance(tool, agents.ComputerTool | agents.ApplyPatchTool):
            raise TerminalError(
                f"a {type(tool).__name__} cannot be a step, and would act again on each replay: "
                "give the agent a function tool in its place"
            )
        copied = copy.copy(tool)
        match copied:
            case FunctionTool(on_invoke_tool=_MeshCall()):
                return tool
            case FunctionTool() if isinstance(tool, FunctionTool):
                # Its timeout is inside the step, so that a replay has the same outcome.
                copied.on_invoke_tool, copied.timeout_seconds = self._function(tool), None
                before, after = tool.tool_input_guardrails, tool.tool_output_guardrails
                copied.tool_input_guardrails = before and [*map(self._tool_guardrail, before)]
                copied.tool_output_guardrails = after and [*map(self._tool_guardrail, after)]
            case agents.CustomTool(on_invoke_tool=invoke):
                copied.on_invoke_tool = lambda ctx, text: self._call(
                    tool.name, ctx.tool_call_id, text, lambda: invoke(ctx, text), Any
                )
            case agents.ShellTool() | agents.LocalShellTool() if copied.executor:
                copied.executor = self._shell(tool.name, copied.executor)
            case _:
                return tool  # it runs on the provider's side, as a part of the model's call
        if not isinstance(copied, agents.LocalShellTool):
            copied.needs_approval = self._approval(tool)
        return copied

    def _function(self, tool: FunctionTool) -> Callable[[ToolContext[Any], str], Awaitable[Any]]:
        function = getattr(tool, "__wrapped__", None)

        async def invoke(ctx: ToolContext[Any], arguments: str) -> Any:
            async def run() -> Any:
                requests = ctx.usage.requests
                result = await invoke_function_tool(
                    function_tool=tool, context=ctx, arguments=arguments
                )
                self._turn.meter.catch_up(ctx.usage.total_tokens)
                if result is None and function is None and ctx.usage.requests > requests:
                    raise _Unfinished
                return result

            returns = result_type_of(function) if function else Any
            with suppress(_Unfinished):
                return await self._call(tool.name, ctx.tool_call_id, arguments, run, returns)
            return None

        return invoke

    def _shell(self, name: str, execute: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda request: self._call(
            *(name, request.data.call_id, request.data.action),
            *(lambda: execute(request), str | agents.ShellResult),
        )

    async def _call(
        self, name: str, call_id: str, arguments: Any, run: Callable[[], Any], returns: Any
    ) -> Any:
        live = []

        async def call() -> Any:
            self._turn.show_call(name, arguments_in(arguments))
            live.append(result := await _result_of(run()))
            self._turn.raise_if_stopped()  # the SDK may have turned that into words for the model
            return _stored(result) | {"context": self._context.save()}

        where = self._models.place_of(call_id)
        stored = await self._turn.step(name, where, call, shown=lambda each: each["text"])
        self._context.restore(name, stored["context"])
        return live[0] if live else _restored(stored, returns)


def as_function_tool(mesh_tool: MeshTool) -> FunctionTool:
    """It needs approval while it has no answer, as that is how a run of the SDK pauses."""
    call = _MeshCall(mesh_tool)
    return FunctionTool(
        name=mesh_tool.name,
        description=mesh_tool.description,
        params_json_schema=mesh_tool.parameters,
        on_invoke_tool=call,
        strict_json_schema=False,
        needs_approval=call.is_unanswered,
    )


class _MeshCall:
    def __init__(self, tool: MeshTool) -> None:
        self._tool = tool

    async def is_unanswered(self, _: object, arguments: dict[str, Any], call_id: str) -> bool:
        is_unanswered = self._answer(call_id, arguments) is None
        MODELS.get().to_mesh.add(call_id)
        return is_unanswered

    async def __call__(self, ctx: ToolContext[Any], arguments: str) -> str:
        if (answer := self._answer(ctx.tool_call_id, arguments_in(arguments))) is None:
            raise TerminalError(f"tool {self._tool.name} was run before the mesh had answered")
        return answer.text

    def _answer(self, call_id: str, arguments: Any) -> Answer | None:
        turn = current_turn(self._tool.name)
        return self._tool.answer(turn, MODELS.get().place_of(call_id), arguments)


def arguments_in(text: Any) -> Any:
    """A model's arguments may not be JSON."""
    try:
        return json.loads(text or "{}") if isinstance(text, str) else text
    except ValueError:
        return text


async def _result_of(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


def _stored(result: Any) -> dict[str, Any]:
    """The model is sent the `str` of a result, unless that is text, images or files for it."""
    items = result if isinstance(result, list | tuple) else [result]
    if items and all(isinstance(item, _CONTENT) for item in items):
        return {"text": "", "content": [item.model_dump(exclude_none=True) for item in items]}
    return {"text": str(result)} | ({} if isinstance(result, str) else {"data": plain(result)})


def _restored(stored: dict[str, Any], returns: Any) -> Any:
    """The object itself if it can be had, as hooks and `tool_use_behavior` are given it."""
    if "data" not in stored:
        return stored.get("content", stored["text"])
    for annotation in returns, Any:
        with suppress(Exception):  # a tool may declare any type, and return another
            if str(value := type_for(annotation).decode(stored["data"], "it")) == stored["text"]:
                return value
    return stored["text"]
