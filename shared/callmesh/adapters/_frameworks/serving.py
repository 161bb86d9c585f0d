"""Declares a user's agent as two capabilities: a workflow, and the agent that it calls.

The workflow has the public name. It holds the key, and does all the waiting. The agent does the
framework's I/O, one *leg* at a time: from the start of the turn to its end, or to its next wait.
Its steps belong to the run, so each leg replays the earlier ones' steps, and goes on from there.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from types import GenericAlias
from typing import Any, TypedDict

from pydantic import create_model
from pydantic_core import to_json

from callmesh.adapters._frameworks.conversation import Conversation
from callmesh.adapters._frameworks.metering import Meter
from callmesh.adapters._frameworks.turn import CURRENT, Paused, Turn, plain
from callmesh.adapters._frameworks.waits import Answer, Wait, settle
from callmesh.agent_context import AgentContext
from callmesh.capability import Capability
from callmesh.definitions import DEFAULT_MEMORY_TTL, Topic
from callmesh.errors import TerminalError, Unavailable
from callmesh.protocol.budget import Reserve, check_amount
from callmesh.protocol.names import check_name
from callmesh.protocol.retry import Retry
from callmesh.protocol.steps import CONVERSATION
from callmesh.protocol.values import BadValue, Json, explain
from callmesh.service import Service
from callmesh.workflow_context import DEFAULT_RETRY, WorkflowContext

_ALL_THAT_IS_LEFT = Reserve(tokens=10**15, usd=1e15)


class ServeOptions(TypedDict, total=False):
    """The keywords that every framework's `serve` takes. `docs/own-agents.md` explains them."""

    key: Callable[[Any], str]
    subject: Callable[[Any], str | None]
    prompt: Callable[[Any], Any]
    answer: Callable[[Any], Any]
    arguments: Mapping[str, Any] | Callable[[AgentContext, Any], Mapping[str, Any]]
    queue: str
    price: tuple[float, float]
    stream: bool
    input: Topic
    output: Topic
    memory_ttl: float
    approval: str
    retry: Retry
    concurrency: int
    attempt_timeout: float | None


@dataclass(frozen=True)
class Framework:
    # Raises `Paused`, or returns the framework's own result.
    run: Callable[[Turn], Awaitable[Any]]
    output_in: Callable[[Any], Any]
    is_terminal: Callable[[Exception], bool]


def capability_for(name: Capability[Any, Any] | str, description: object) -> Capability[Any, Any]:
    if isinstance(name, Capability):
        return name
    return Capability(
        name, str, str, description=description if isinstance(description, str) else ""
    )


def type_to_ask_for(capability: Capability[Any, Any], options: ServeOptions) -> Any:
    """What an agent that only gives text must be asked for instead. None if text will do."""
    is_text = capability.output_type in (str, Any) or "answer" in options
    return None if is_text else capability.output_type


def as_text(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else to_json(plain(prompt)).decode()


def declare(
    service: Service, capability: Capability[Any, Any], framework: Framework, options: ServeOptions
) -> None:
    _check(options)
    leg_type = create_model(
        "Leg", input=(capability.input_type, ...), turn=(int, 0), answers=(dict[str, Answer], {})
    )
    outputs: Any = GenericAlias(
        list, capability.output_type
    )  # with one item, once the turn is over
    end_type = create_model("LegEnd", outputs=(outputs, []), waits=(list[Wait], []))
    about = f"The steps of {capability.name}, which alone can call it"
    legs = Capability(f"{capability.name}.agent", leg_type, end_type, description=about)
    retry, key = options.get("retry", DEFAULT_RETRY), options.get("key")

    async def converse(ctx: WorkflowContext, value: Any) -> Any:
        turn = ctx.memory.get(CONVERSATION, {}).get("turns", 0) if ctx._key is not None else 0
        answers: dict[str, Answer] = {}
        while True:
            leg = leg_type(input=value, turn=turn, answers=answers)
            end: Any = await ctx.call(legs, leg, timeout=None, retry=retry)
            if not end.waits:
                return end.outputs[0]
            answers = await settle(ctx, end.waits)

    async def take_leg(ctx: AgentContext, leg: Any) -> Any:
        turn = _begin(ctx, leg, capability.name, options)
        await turn.keep(leg.answers)
        try:
            result = await _run(framework, turn)
        except Paused:
            turn.keep_failures()
            return end_type(waits=list(turn.waits.values()))
        output = options.get("answer", framework.output_in)(result)
        return end_type(outputs=[_as_output(capability, output)])

    service.workflow(
        capability,
        key=key,
        subject=options.get("subject"),
        input=options.get("input"),
        output=options.get("output"),
        memory_ttl=options.get("memory_ttl", DEFAULT_MEMORY_TTL),
        approval=options.get("approval"),
        compare_inputs=False,
    )(converse)
    service.agent(
        legs,
        concurrency=options.get("concurrency", 256),
        attempt_timeout=options.get("attempt_timeout", 300.0),
        reserve=_ALL_THAT_IS_LEFT,
    )(take_leg)
    service._join(capability.name, legs.name)


def _check(options: ServeOptions) -> None:
    if unknown := options.keys() - ServeOptions.__annotations__.keys():
        known = ", ".join(ServeOptions.__annotations__)
        raise TypeError(f"serve() has no option {', '.join(sorted(unknown))}: it takes {known}")
    given: Mapping[str, Any] = options
    for name in "key", "prompt", "answer":
        if name in given and not callable(given[name]):
            raise TypeError(f"{name} must be a function, not {given[name]!r}")
    check_name("queue", options.get("queue", "default"))
    if not isinstance(price := options.get("price", (0, 0)), tuple) or len(price) != 2:
        raise TypeError(f"price must be such as (2.5, 10), for tokens in and out, not {price!r}")
    for amount in price:
        check_amount("price", amount)


def _begin(ctx: AgentContext, leg: Any, name: str, options: ServeOptions) -> Turn:
    steps = ctx._steps
    if not steps.log.earlier.is_of_run:
        raise TerminalError(f"this is only a part of {name}: call that")
    key = steps.log.earlier.key
    conversation = None if key is None else Conversation(steps)
    if conversation and conversation.turns != leg.turn:
        raise TerminalError("the conversation has gone on since this turn began: send it again")
    arguments = options.get("arguments", {})
    return Turn(
        ctx=ctx,
        prompt=options["prompt"](leg.input) if "prompt" in options else leg.input,
        arguments=arguments(ctx, leg.input) if callable(arguments) else arguments,
        has_own_arguments=callable(arguments),
        thread=ctx._request.parent or "" if key is None else key,
        conversation=conversation,
        meter=Meter(ctx, options.get("price")),
        queue=options.get("queue", "default"),
        streams=options.get("stream", True),
    )


async def _run(framework: Framework, turn: Turn) -> Any:
    CURRENT.set(turn)  # each leg has a context of its own
    try:
        result = await framework.run(turn)
    except Exception as error:
        turn.raise_if_stopped()
        for cause in _causes(error):
            if isinstance(cause, Paused | TerminalError | Unavailable):
                raise cause from None
        if framework.is_terminal(error):
            raise TerminalError(explain(error)) from error
        raise
    turn.raise_if_stopped()
    return result


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__


def _as_output(capability: Capability[Any, Any], output: Any) -> Any:
    if capability.output_type is str:
        return as_text(output)
    if capability.output_type is Any:
        return plain(output)
    what = "the agent's answer"
    try:
        return capability._output.validate(output, what)
    except BadValue:
        pass  # it may be JSON text, or have a class of its own with the same fields
    try:
        return capability._output.read(Json(None, as_text(output).encode()), what)
    except BadValue as error:
        raise TerminalError(f"{error}. Give serve() answer= to convert it") from None
