"""Follows a graph through LangChain's callbacks: its nodes, its models and its tools."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import START, TAG_NOSTREAM

from callmesh.adapters._frameworks.langgraph_saver import Record, Saver
from callmesh.adapters._frameworks.turn import Turn
from callmesh.errors import TerminalError
from callmesh.protocol.limits import MAX_ID_LENGTH
from callmesh.protocol.values import Json, clip
from callmesh.steps import Said

MESH_TOOL = "callmesh"  # a tag
_SHOWN: dict[str, Literal["token", "thinking"]] = {"text": "token", "reasoning": "thinking"}
_UNFINISHED = {WRITES_IDX_MAP["__error__"], WRITES_IDX_MAP["__interrupt__"]}
_RECORD = "graph"  # the name of each of the saver's steps


@dataclass
class _Task:
    name: str
    began_at: float
    said: Said = field(default_factory=Said)


class Tasks:
    """Keeps the saver's records as steps. A task's writes are the step that viewers see."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.is_loop_blocked = False  # an `async` node has called `invoke`, so nothing may wait
        self._steps = turn.ctx._steps
        self._open: dict[str, _Task] = {}

    def replay(self) -> list[Record]:
        rows = [row for row in self._steps.log.rows if row.name == _RECORD]
        for row in rows:
            self._steps.retell(row, row.value.get("node"), None)
        return [row.value for row in rows]

    def keep(self, record: Record) -> None:
        task = self._open.pop(record.get("task", ""), None)
        what = f"what node {task.name} has added" if task else "the graph's new state"
        done = task if task and _UNFINISHED.isdisjoint(record["slots"]) else None
        value = Json.of(record | {"node": done.name} if done else record)
        try:
            self._steps.append(_RECORD, value, what, said=done and done.said.as_stored())
        except TerminalError as error:
            self.turn.stop(error)
            raise
        if done:
            self._steps.show(done.name, done.began_at, None)

    def begin(self, metadata: dict[str, Any] | None) -> _Task | None:
        """Returns the task that a callback comes from, if that is its first."""
        name, task_id = _task_in(metadata)
        if not task_id or name == START or task_id in self._open:
            return None
        task = self._open[task_id] = _Task(clip(name, MAX_ID_LENGTH), self._steps.log.loop.time())
        return task

    def note_said(self, task_id: str, kind: str, text: str) -> None:
        if task := self._open.get(task_id):
            task.said.add(kind, text)


class StepSaver(Saver):
    """One leg's saver."""

    def __init__(self, tasks: Tasks, serde: SerializerProtocol | None) -> None:
        conversation, records = tasks.turn.conversation, tasks.replay()
        super().__init__(tasks.keep, records, conversation.document if conversation else b"", serde)
        self.has_begun = any(record["kind"] == "checkpoint" for record in records)
        self._tasks = tasks

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        self._tasks.is_loop_blocked |= self._tasks.turn.ctx._steps.log.is_on_loop
        return super().get_tuple(config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return super().get_tuple(config)


class Gate(AsyncCallbackHandler):
    """Holds each node and task until all that has finished before it is committed."""

    raise_error = run_inline = True
    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = True

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._log = tasks.turn.ctx._steps.log

    @property
    def ignore_chain(self) -> bool:
        """Under `invoke`, a callback cannot await."""
        return not self._log.is_on_loop or self._tasks.is_loop_blocked

    async def on_chain_start(
        self, *_: Any, metadata: dict[str, Any] | None = None, **__: Any
    ) -> None:
        if task := self._tasks.begin(metadata):
            self._tasks.turn.raise_if_stopped()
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

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._turn = tasks.turn
        self._calls: dict[UUID, _ModelCall] = {}

    def on_chain_start(self, *_: Any, metadata: dict[str, Any] | None = None, **__: Any) -> None:
        """The gate, for a graph that a node runs in its thread."""
        log = self._turn.ctx._steps.log
        if self._tasks.begin(metadata) and not self._tasks.is_loop_blocked:
            log.wait_in_thread()

    @property
    def ignore_chain(self) -> bool:
        return self._turn.ctx._steps.log.is_on_loop and not self._tasks.is_loop_blocked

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
        self._calls[run_id] = _ModelCall(_task_in(metadata)[1], model, sent, is_shown)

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
            self._tasks.note_said(_task_in(details.get("metadata"))[1], "progress", text)

    def _show(self, call: _ModelCall, message: BaseMessage) -> None:
        for block in message.content_blocks if call.is_shown else ():
            if (kind := _SHOWN.get(block["type"])) and (text := block.get(block["type"])):
                self._turn.say(kind, str(text))
                self._tasks.note_said(call.task_id, kind, str(text))


def _task_in(metadata: dict[str, Any] | None) -> tuple[str, str]:
    """Its node's name, and its id."""
    namespace: str = (metadata or {}).get("langgraph_checkpoint_ns", "")
    name, _, task_id = namespace.rpartition("|")[2].rpartition(":")
    return name, task_id
