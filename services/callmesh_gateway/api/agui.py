"""A run's events as AG-UI, for chat front ends."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, suppress
from typing import Any

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, HTTPException, Request
from pydantic_core import from_json

from callmesh.protocol.json_numbers import from_text
from callmesh_gateway.api.common import EventStream, Id, Mesh, Who
from callmesh_gateway.conversation import input_for, text_of
from callmesh_gateway.gateway import Gateway, Run
from callmesh_gateway.index.events import Frame
from callmesh_gateway.viewers import FellBehind

router = APIRouter(tags=["runs"])

_RESULT_SECONDS = 10.0


@router.post("/capabilities/{name}/agui", response_class=EventStream)
async def chat_with(
    mesh: Mesh, user: Who, name: Id, asked: ui.RunAgentInput, request: Request
) -> EventStream:
    """The input is `forwardedProps.input`, or else is made from the user's last message.

    `runId` is the idempotency key, so the same request again replays the run from its start.
    """
    body, schema = request.scope["json"], mesh.offer(name).input_schema
    given = body.get("forwardedProps", body.get("forwarded_props"))  # `asked` has lost digits
    if isinstance(given, dict) and "input" in given:
        value = await asyncio.to_thread(from_text, given["input"], schema, "the input")
    else:
        value = await asyncio.to_thread(input_for, schema, _last_said(asked), asked.thread_id)
    run = await mesh.start(user, name, value, asked.run_id)
    events = _events(mesh, run, mesh.events(run), asked.thread_id)
    return EventStream(_encoded(events))


def _last_said(asked: ui.RunAgentInput) -> str:
    for message in reversed(asked.messages):
        if isinstance(message, ui.UserMessage):
            if isinstance(message.content, str):
                return message.content
            return "\n".join(getattr(part, "text", "") for part in message.content)
    raise HTTPException(422, "there is no message from the user")


async def _encoded(events: AsyncGenerator[ui.BaseEvent | None, None]) -> AsyncIterator[str]:
    encoder = EventEncoder()
    async with aclosing(events):
        async for event in events:
            yield ":\n\n" if event is None else encoder.encode(event)


async def _events(
    mesh: Gateway, run: Run, batches: AsyncGenerator[list[Frame], None], thread: str
) -> AsyncGenerator[ui.BaseEvent | None, None]:
    yield ui.RunStartedEvent(thread_id=thread, run_id=run.id)
    story, result = Story(run.id), None
    with suppress(FellBehind):
        async with aclosing(batches):
            async for batch in batches:
                for frame in batch:
                    for event in story.tell(from_json(frame.body)):
                        yield event
                if not batch:
                    yield None
        ended = await mesh.ended(run, _RESULT_SECONDS)
        result = ended.result and await mesh.big_values.whole(ended.result, ended.secrets.output)
    if result is None:
        yield ui.RunErrorEvent(
            message="the stream broke off: ask again with this runId", code="lost"
        )
    elif result.error:
        yield ui.RunErrorEvent(message=result.error.message, code=result.error.kind)
    else:
        for event in story.conclude(text_of(result.output)):
            yield event
        yield ui.RunFinishedEvent(thread_id=thread, run_id=run.id, result=result.output)


class Story:
    """Every call below the run is a sub-agent, so only the run's own text is the assistant's."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._open_calls: dict[str, None] = {}
        self._writing: dict[str, tuple[str, str]] = {}  # by call: the kind, and the message's id
        self._messages: dict[str, list[str]] = {}  # by call and execution
        self._has_spoken = False

    def tell(self, event: dict[str, Any]) -> Iterator[ui.BaseEvent]:
        call, kind = event["call_id"], event["kind"]
        if kind == "called" and call != self._run_id and call not in self._open_calls:
            self._open_calls[call] = None
            yield ui.SubagentStartedEvent(
                subagent_run_id=call,
                name=event["capability"],
                parent_subagent_run_id=self._speaker(event.get("parent")),
            )
        if event.get("superseded") or not (call == self._run_id or call in self._open_calls):
            return
        yield from self._take_back(call, event.get("supersedes", []))
        if kind in ("token", "thinking") and event.get("text"):
            yield from self._write(call, event)
        elif kind == "ended":
            yield from self._end(call, event.get("failure"))
        elif kind not in ("called", "started"):
            yield ui.CustomEvent(name=kind, value=event, subagent_run_id=self._speaker(call))

    def conclude(self, answer: str) -> Iterator[ui.BaseEvent]:
        for call in [*reversed(self._open_calls), self._run_id]:
            yield from self._end(call, None)
        if answer and not self._has_spoken:
            yield from self._write(self._run_id, {"kind": "token", "text": answer})
            yield from self._stop_writing(self._run_id)

    def _speaker(self, call: str | None) -> str | None:
        return call if call in self._open_calls else None

    def _write(self, call: str, event: dict[str, Any]) -> Iterator[ui.BaseEvent]:
        kind, by = event["kind"], self._speaker(call)
        if self._writing.get(call, ("",))[0] != kind:
            yield from self._stop_writing(call)
            source = f"{call}/{event.get('execution', 'answer')}"
            earlier = self._messages.setdefault(source, [])
            earlier.append(new := f"{source}/{len(earlier)}")
            self._writing[call] = kind, new
            if kind == "token":
                yield ui.TextMessageStartEvent(message_id=new, role="assistant", subagent_run_id=by)
            else:
                yield ui.ReasoningStartEvent(message_id=new, subagent_run_id=by)
                yield ui.ReasoningMessageStartEvent(message_id=new, subagent_run_id=by)
        self._has_spoken |= kind == "token" and by is None
        content = ui.TextMessageContentEvent if kind == "token" else ui.ReasoningMessageContentEvent
        yield content(message_id=self._writing[call][1], delta=event["text"], subagent_run_id=by)

    def _stop_writing(self, call: str) -> Iterator[ui.BaseEvent]:
        kind, message = self._writing.pop(call, ("", ""))
        if kind == "token":
            yield ui.TextMessageEndEvent(message_id=message, subagent_run_id=self._speaker(call))
        elif kind:
            yield ui.ReasoningMessageEndEvent(
                message_id=message, subagent_run_id=self._speaker(call)
            )
            yield ui.ReasoningEndEvent(message_id=message, subagent_run_id=self._speaker(call))

    def _take_back(self, call: str, executions: list[str]) -> Iterator[ui.BaseEvent]:
        if messages := [m for each in executions for m in self._messages.pop(f"{call}/{each}", [])]:
            yield from self._stop_writing(call)
            self._has_spoken &= call != self._run_id
            yield ui.CustomEvent(name="superseded", value={"messageIds": messages})

    def _end(self, call: str, failure: dict[str, Any] | None) -> Iterator[ui.BaseEvent]:
        yield from self._stop_writing(call)
        if call in self._open_calls:
            del self._open_calls[call]
            if failure is None:
                yield ui.SubagentFinishedEvent(subagent_run_id=call)
            else:
                message, code = failure["message"], failure["kind"]
                yield ui.SubagentErrorEvent(subagent_run_id=call, message=message, code=code)
