"""callmesh as a durable execution engine of Pydantic AI.

Each leg runs the agent from the start of its turn. A model request or a tool call that has finished
gives its stored result. A step is known by its place in the agent's run, and not by when it began,
so parallel tools cannot get each other's results.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic import JsonValue
from pydantic_ai import (
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolDenied,
)
from pydantic_ai import durable_exec as durable
from pydantic_ai import messages as parts
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from callmesh.adapters._frameworks.tool_state import ToolState
from callmesh.adapters._frameworks.turn import Paused, Turn, id_of
from callmesh.adapters._frameworks.waits import Answer, Wait
from callmesh.errors import TerminalError

MESH_CALL = "callmesh"  # in the metadata of a call that a mesh tool has deferred
_NAMER = durable.JournalOperationNamer("")
_TOOL_CALLS = durable.ToolsetCallToolParams | durable.DynamicToolsetCallToolParams


@dataclass
class Leg:
    turn: Turn
    deps: ToolState


LEG: ContextVar[Leg | None] = ContextVar("callmesh leg", default=None)


class Durability(durable.BaseDurabilityCapability[Any]):
    """Outside a leg, it does nothing."""

    engine_spec = durable.DurabilityEngineSpec(
        engine_name="callmesh",
        durable_unit_noun="step",
        durable_container_noun="call",
        codec=durable.JSON_CODEC,
        serialization_failure=lambda error: TerminalError(f"a result cannot be stored: {error}"),
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        control_flow_error_types=(Paused,),
        nondeterminism_error_types=(TerminalError,),
    )

    def __init__(self, *, name: str | None = None, streams: bool = True) -> None:
        super().__init__(event_stream_handler=_show_stream if streams else None, name=name)
        self._streams = streams

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        if self._streams and not _can_stream(agent.model):
            return Durability(name=self.name, streams=False).for_agent(agent)
        return super().for_agent(agent)

    @property
    def in_durable_context(self) -> bool:
        return LEG.get() is not None

    def get_durable_operation_backend(self) -> durable.DurableOperationBackend[None]:
        return _Backend()

    def external_event_waiter(self) -> durable.ExternalEventWaiter:
        return _Waiter()

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: parts.ToolCallPart, tool_def: Any, args: Any
    ) -> Any:
        if (leg := LEG.get()) and leg.turn.refusal_at(_place_in(ctx.run_step, call.tool_call_id)):
            raise ApprovalRequired
        return args

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Those that none of the agent's own capabilities has handled."""
        if (leg := LEG.get()) is None or leg.turn.ctx._steps.current:
            return None
        turn, results = leg.turn, DeferredToolResults()
        for call in requests.approvals:
            about = requests.metadata.get(call.tool_call_id)
            if (decision := _decision_on(turn, ctx.run_step, call, about)) is not None:
                results.approvals[call.tool_call_id] = decision
        for call in requests.calls:
            about = requests.metadata.get(call.tool_call_id) or {}
            if answer := _result_of(turn, ctx.run_step, call, about):
                results.calls[call.tool_call_id] = answer.text if answer.error else answer.value
        if turn.waits:
            raise Paused
        return results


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


def _decision_on(
    turn: Turn, run_step: int, call: parts.ToolCallPart, about: Any
) -> bool | ToolDenied | None:
    where = _place_in(run_step, call.tool_call_id)
    if refusal := turn.refusal_at(where):
        return ToolDenied(refusal.refusal)
    if turn.awaits_replay(call.tool_name, where):  # it has run, and needed no approval then
        return True
    answer = turn.approval_of(where, call.tool_name, call.args_as_dict(), metadata=about)
    return None if answer is None else answer.value is True or ToolDenied(answer.refusal)


def _result_of(
    turn: Turn, run_step: int, call: parts.ToolCallPart, about: dict[str, Any]
) -> Answer | None:
    if MESH_CALL in about:
        return turn.answer_to(Wait.model_validate(about[MESH_CALL]))
    context = {"tool": call.tool_name, "arguments": call.args_as_dict(), "metadata": about}
    return turn.ask(
        (run_step, call.tool_call_id), f"What is the result of {call.tool_name}?", context
    )


class _Waiter(durable.ExternalEventWaiter):
    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        turn = _leg().turn

        async def begin() -> Any:
            step = turn.ctx.step_id
            return {"token": step, "answer": await ask(step)}

        asked = await turn.step(name, "wait", begin)
        if asked["answer"] is not None:
            return asked["answer"]  # type: ignore[no-any-return]
        seconds = timeout and timeout.total_seconds()
        answer = turn.ask(asked["token"], name, {"token": asked["token"]}, timeout=seconds)
        if answer is None:
            raise Paused
        if answer.error is not None:
            raise durable.ExternalEventError(answer.error)
        return answer.value


class _Backend(durable.DurableOperationBackend[None]):
    def bind(self, operation: durable.DurableOperation[Any, Any, Any]) -> "_Operation":
        return _Operation(operation)

    def config_for_tool(self, operation: object, *, tool: object, tool_name: str) -> None:
        """Every tool is a step, and steps have no settings."""

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        return _leg().turn.ctx.attempt


class _Operation(durable.BoundDurableOperation[Any, Any, Any]):
    def __init__(self, operation: durable.DurableOperation[Any, Any, Any]) -> None:
        self._operation = operation

    @property
    def operation(self) -> durable.DurableOperation[Any, Any, Any]:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        kind = self._operation.operation_id
        if isinstance(kind, durable.EventStreamHandlerId):
            return None  # only a model's stream is shown, and that is inside its step
        if isinstance(kind, durable.ModelRequestId):
            stored = await self._request(_leg(), params, kind.streaming)
        elif isinstance(kind, durable.ToolsetCallToolId):
            stored = await self._call_tool(_leg(), params)
        else:
            label = _NAMER.operation_name(kind).removeprefix("__")
            stored = await _leg().turn.step(label, _place_of(params), lambda: self._stored(params))
        return self._operation.result_codec.load(stored)

    async def _run(self, params: Any) -> Any:
        with durable.durable_unit_scope():
            return await self._operation.handler(params)

    async def _stored(self, params: Any) -> Any:
        return self._operation.result_codec.dump(await self._run(params))

    async def _request(self, leg: Leg, params: durable.ModelRequestParams, streams: bool) -> Any:
        turn, meter = leg.turn, leg.turn.meter

        async def request() -> Any:
            turn.keep_failures()
            meter.check()
            result = await self._run(params)
            response: parts.ModelResponse = getattr(result, "response", result)
            for part in () if streams else response.parts:
                _show_part(turn, part)
            _charge(turn, params, response)
            dumped = self._operation.result_codec.dump(result)
            return {"result": dumped, "tokens": response.usage.total_tokens}

        # Not the instructions or the settings, which a deploy may improve while a person thinks.
        answered = sorted(
            (part.tool_call_id, getattr(part, "outcome", "retried"))
            for part in params.messages[-1].parts
            if isinstance(part, parts.ToolReturnPart | parts.RetryPromptPart) and part.tool_name
            if params.run_context.run_step > 1
        )
        stored = await turn.step(
            "model", _place_of(params), request, given=id_of(answered), shown=_parts_in
        )
        meter.note_known(stored["tokens"])
        return stored["result"]

    async def _call_tool(self, leg: Leg, params: _TOOL_CALLS) -> Any:
        async def call() -> Any:
            leg.turn.show_call(params.name, params.tool_args)
            result = await self._stored(params)
            leg.turn.meter.catch_up(params.ctx.usage.total_tokens)
            return {"result": result, "deps": leg.deps.save()}

        stored = await leg.turn.step(
            params.name,
            _place_in(params.ctx.run_step, params.ctx.tool_call_id),
            call,
            shown=lambda stored: stored["result"],
            is_tool=True,
        )
        leg.deps.restore(params.name, stored["deps"])
        return stored["result"]


def _leg() -> Leg:
    if (leg := LEG.get()) is None:
        raise RuntimeError("this agent's run has outlived its call")
    return leg


def _place_in(run_step: int, tool_call_id: str | None) -> str:
    return f"{run_step} {tool_call_id}"


def _place_of(params: Any) -> str:
    ctx: RunContext[Any] | None = getattr(params, "ctx", None) or getattr(
        params, "run_context", None
    )
    # Richer arguments can hold the time of day, which a replay would not repeat.
    arguments = params.arguments if isinstance(params, durable.CapabilityOperationParams) else {}
    simple = {name: each for name, each in arguments.items() if isinstance(each, str | int)}
    return id_of(ctx and (ctx.run_step, ctx.tool_call_id), simple)


def _parts_in(stored: Any) -> Any:
    response = stored["result"].get("response", stored["result"])
    shown = "content", "tool_name", "args"
    return [{key: part[key] for key in shown if key in part} for part in response["parts"]]


def _charge(turn: Turn, params: durable.ModelRequestParams, response: parts.ModelResponse) -> None:
    usage, model = response.usage, response.model_name
    if usage.total_tokens:
        cached = usage.cache_read_tokens
        turn.meter.charge(model, usage.input_tokens, usage.output_tokens, cached=cached)
    else:
        sent = [getattr(part, "content", "") for each in params.messages for part in each.parts]
        turn.meter.charge_unreported(model, sent, response.parts)


async def _show_stream(_: RunContext[Any], events: AsyncIterable[parts.AgentStreamEvent]) -> None:
    leg = LEG.get()
    async for event in events:
        match event:
            case parts.PartStartEvent() if leg:
                _show_part(leg.turn, event.part)
            case parts.PartDeltaEvent(delta=parts.TextPartDelta(content_delta=text)) if leg:
                leg.turn.ctx.token(text)
            case parts.PartDeltaEvent(delta=parts.ThinkingPartDelta(content_delta=str(text))) if (
                leg
            ):
                leg.turn.ctx.thinking(text)


def _show_part(turn: Turn, part: parts.ModelResponsePart) -> None:
    if isinstance(part, parts.TextPart):
        turn.say("token", part.content)
    elif isinstance(part, parts.ThinkingPart):
        turn.say("thinking", part.content)
