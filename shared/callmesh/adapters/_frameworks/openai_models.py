"""A model of the OpenAI Agents SDK whose calls are steps."""

import copy
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from agents import Model, ModelProvider, ModelResponse, ModelSettings, Usage
from openai.types import responses

from callmesh.adapters._frameworks.turn import Turn, id_of

_THINKING = (
    responses.ResponseReasoningSummaryTextDeltaEvent | responses.ResponseReasoningTextDeltaEvent
)


_PARAMETERS = (
    *("system_instructions", "input", "model_settings", "tools"),
    *("output_schema", "handoffs", "tracing"),
)
_COUNTS = (
    *("input_tokens", "output_tokens", "total_tokens"),
    *("input_tokens_details", "output_tokens_details"),
)

MODELS: ContextVar["Models"] = ContextVar("callmesh models")


class Models(ModelProvider):
    """One leg's. As a provider, it also reaches the agents that are used as tools."""

    def __init__(self, turn: Turn, provider: ModelProvider) -> None:
        # For each call that a response has asked for: that response, as some servers reuse ids.
        self.asked_in: dict[str, str] = {}
        self._asked_here: set[str] = set()  # and not by an agent that is used as a tool
        self.to_mesh: set[str] = set()  # calls of mesh tools, which need no person
        # Of the agents that are used as tools: the step that each of their calls is inside.
        self.inside: dict[str, str] = {}
        self.responses = 0
        self._turn = turn
        self._provider = provider

    def place_of(self, call_id: str) -> str:
        return f"{self.asked_in.get(call_id)} {call_id}"

    def get_model(self, model_name: str | None) -> Model:
        return self.durable(self._provider.get_model(model_name))

    def durable(self, model: Model) -> Model:
        """A copy, and not a wrapper, so that the SDK finds all else that it asks of a model."""

        async def get_response(*values: Any, **named: Any) -> ModelResponse:
            return await self._respond(model, dict(zip(_PARAMETERS, values, strict=False)) | named)

        async def stream_response(*values: Any, **named: Any) -> AsyncIterator[Any]:
            yield _completed(await get_response(*values, **named))

        copied = copy.copy(model)
        vars(copied).update(get_response=get_response, stream_response=stream_response)
        return copied

    async def _respond(self, model: Model, request: dict[str, Any]) -> ModelResponse:
        turn, live = self._turn, []

        async def ask() -> Any:
            turn.meter.check()
            response, name = await self._stream(model, request) or await self._get(model, request)
            _charge(turn, name, request, response)
            live.append(response)
            return _stored(response) | {"step": turn.ctx.step_id}

        outer = turn.ctx._steps.current
        # Not the instructions or the settings, which a deploy may improve while a person thinks.
        items = request["input"] if isinstance(request["input"], list) else []
        answered = {_field(item, "call_id") for item in items if _field(item, "output") is not None}
        given = id_of(sorted(answered & self._asked_here)) if outer is None else None
        stored = await turn.step("model", "", ask, given=given, shown=lambda each: each["output"])
        asked = {item.get("call_id") or item.get("id") or "" for item in stored["output"]}
        self.asked_in |= dict.fromkeys(asked, stored["step"])
        if outer is None:
            self._asked_here |= asked
            self.responses += 1
        else:
            calls = (item["call_id"] for item in stored["output"] if "call_id" in item)
            self.inside |= dict.fromkeys(calls, outer.name)
        turn.meter.note_known(stored["usage"]["total_tokens"])
        return live[0] if live else _restored(stored)

    async def _stream(
        self, model: Model, request: dict[str, Any]
    ) -> tuple[ModelResponse, str] | None:
        """None if the model cannot stream."""
        if not self._turn.streams:
            return None
        settings: ModelSettings = request["model_settings"]
        if settings.include_usage is None:
            request = request | {"model_settings": replace(settings, include_usage=True)}
        last, done = None, None
        try:
            async for last in model.stream_response(**request):
                _show(self._turn, last)
                done = last.response if isinstance(last, responses.ResponseCompletedEvent) else done
        except NotImplementedError:
            if last is not None:
                raise
        if last is None:
            return None
        if done is None:
            raise ConnectionError(f"the model's stream ended early, with {last.type}")
        usage = _usage_of(done.usage.model_dump()) if done.usage else Usage(requests=1)
        return ModelResponse(output=done.output, usage=usage, response_id=done.id), done.model

    async def _get(self, model: Model, request: dict[str, Any]) -> tuple[ModelResponse, str]:
        response = await model.get_response(**request)
        for item in response.output:
            if isinstance(item, responses.ResponseReasoningItem):
                for part in *item.summary, *(item.content or ()):
                    self._turn.say("thinking", part.text)
            elif isinstance(item, responses.ResponseOutputMessage):
                self._turn.say("token", "".join(getattr(each, "text", "") for each in item.content))
        return response, str(getattr(model, "model", ""))


def _show(turn: Turn, event: object) -> None:
    if isinstance(event, responses.ResponseTextDeltaEvent):
        turn.say("token", event.delta)
    elif isinstance(event, _THINKING):
        turn.say("thinking", event.delta)


def _field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, dict) else getattr(item, name, None)


def _charge(turn: Turn, name: str, request: dict[str, Any], response: ModelResponse) -> None:
    if (usage := response.usage).input_tokens or usage.output_tokens:
        cached = usage.input_tokens_details.cached_tokens
        turn.meter.charge(name, usage.input_tokens, usage.output_tokens, cached=cached)
    else:
        sent = request["system_instructions"], request["input"]
        turn.meter.charge_unreported(name, sent, response.to_input_items())


def _usage_of(counts: dict[str, Any]) -> Usage:
    known = {name: each for name, each in counts.items() if name in _COUNTS and each is not None}
    return Usage(requests=1, **known)


def _stored(response: ModelResponse) -> dict[str, Any]:
    usage = {name: getattr(response.usage, name) for name in _COUNTS}
    return {
        "output": [item.to_dict(mode="json", warnings=False) for item in response.output],
        "usage": {k: v if isinstance(v, int) else v.to_dict(mode="json") for k, v in usage.items()},
        "id": response.response_id,
    }


def _restored(stored: dict[str, Any]) -> ModelResponse:
    # As leniently as the client read it from the server.
    output = responses.Response.model_construct(**stored).output
    response = ModelResponse(output=[], usage=_usage_of(stored["usage"]), response_id=stored["id"])
    response.output = output
    return response


def _completed(response: ModelResponse) -> responses.ResponseCompletedEvent:
    stored = _stored(response)
    whole = responses.Response.model_construct(**stored, object="response", status="completed")
    return responses.ResponseCompletedEvent(
        type="response.completed", sequence_number=0, response=whole
    )
