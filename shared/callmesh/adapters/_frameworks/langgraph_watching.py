"""Follows a graph through LangChain's callbacks: its nodes, its models and its tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult
from langgraph.constants import TAG_NOSTREAM

from callmesh.adapters._frameworks.langgraph_steps import StepSaver, task_in

MESH_TOOL = "callmesh"  # a tag
_SHOWN: dict[str, Literal["token", "thinking"]] = {"text": "token", "reasoning": "thinking"}


class Gate(AsyncCallbackHandler):
    """Holds each node and task until all that has finished before it is committed."""

    raise_error = run_inline = True
    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = True

    def __init__(self, saver: StepSaver) -> None:
        self._saver = saver
        self._log = saver.turn.ctx._steps.log

    @property
    def ignore_chain(self) -> bool:
        """Under `invoke`, a callback cannot await."""
        return not self._log.is_on_loop or self._saver.is_loop_blocked

    async def on_chain_start(
        self, *_: Any, metadata: dict[str, Any] | None = None, **__: Any
    ) -> None:
        if task := self._saver.begin(metadata):
            self._saver.turn.raise_if_stopped()
            await self._log.wait()
            task.began_at = self._log.loop.time()


@dataclass
class _ModelCall:
    task_id: str
    model: str | None
    sent: Any
    is_shown: bool
    has_streamed: bool = False


class Watcher(BaseCallbackHandler):
    """Shows models and tools to viewers, and meters the models. Any thread may call it."""

    raise_error = run_inline = True
    ignore_retriever = True

    def __init__(self, saver: StepSaver) -> None:
        self._saver = saver
        self._turn = saver.turn
        self._calls: dict[UUID, _ModelCall] = {}

    def on_chain_start(self, *_: Any, metadata: dict[str, Any] | None = None, **__: Any) -> None:
        """The gate, for a graph that a node runs in its thread."""
        if (task := self._saver.begin(metadata)) and not self._saver.is_loop_blocked:
            self._saver.wait_in_thread(task)

    @property
    def ignore_chain(self) -> bool:
        return self._turn.ctx._steps.log.is_on_loop and not self._saver.is_loop_blocked

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], **details: Any
    ) -> None:
        self._on_start(messages[0], **details)

    def on_llm_start(self, serialized: Any, prompts: list[str], **details: Any) -> None:
        self._on_start(prompts, **details)

    def _on_start(self, sent: Sequence[Any], *, run_id: UUID, **details: Any) -> None:
        with self._turn.stopping():
            self._turn.meter.check()
        metadata, is_shown = (
            details.get("metadata") or {},
            TAG_NOSTREAM not in (details.get("tags") or ()),
        )
        model = metadata.get("ls_model_name")
        self._calls[run_id] = _ModelCall(task_in(metadata)[1], model, sent, is_shown)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **details: Any) -> None:
        if call := self._calls.get(run_id):
            call.has_streamed = True
            self._show(call, getattr(details.get("chunk"), "message", None) or AIMessage(token))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        call = self._calls.pop(run_id, None)
        if call is None or not (response.generations and response.generations[0]):
            return
        first, meter = response.generations[0][0], self._turn.meter
        message = getattr(first, "message", None) or AIMessage(first.text)
        if not call.has_streamed:
            self._show(call, message)
        model = message.response_metadata.get("model_name") or call.model
        if (usage := getattr(message, "usage_metadata", None)) and usage["total_tokens"]:
            cached = usage.get("input_token_details", {}).get("cache_read") or 0
            meter.charge(model, usage["input_tokens"], usage["output_tokens"], cached=cached)
        else:
            sent = [getattr(each, "content", each) for each in call.sent]
            meter.charge_unreported(
                model, sent, (message.content, getattr(message, "tool_calls", ()))
            )

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._calls.pop(run_id, None)

    def on_tool_start(self, serialized: Any, input_str: str, **details: Any) -> None:
        name = details.get("name") or (serialized or {}).get("name", "tool")
        if MESH_TOOL not in (details.get("tags") or ()):  # its call is in the tree already
            text = self._turn.show_call(name, details.get("inputs") or input_str)
            self._saver.note_said(task_in(details.get("metadata"))[1], "progress", text)

    def _show(self, call: _ModelCall, message: BaseMessage) -> None:
        for block in message.content_blocks if call.is_shown else ():
            if (kind := _SHOWN.get(block["type"])) and (text := block.get(block["type"])):
                self._turn.say(kind, str(text))
                self._saver.note_said(call.task_id, kind, str(text))
