"""Keeps a graph's checkpoints and writes as the steps of its run.

Only a finished task's writes must be committed before the graph goes on. A checkpoint follows from
the one before it and those writes, so it waits, and is committed with the next task's writes. That
costs one commit for each node. It also means that a graph never resumes at a checkpoint where
nothing has happened yet, at which LangGraph would skip a subgraph that has its own memory.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.constants import START

from callmesh.adapters._frameworks.langgraph_saver import Record, Saver
from callmesh.adapters._frameworks.turn import Turn
from callmesh.errors import TerminalError
from callmesh.protocol.limits import MAX_ID_LENGTH
from callmesh.protocol.values import Json, clip
from callmesh.steps import Said

_ERROR, _HANDLED_ERROR = "__error__", "__error_source_node__"
_RESUME_SLOT = WRITES_IDX_MAP["__resume__"]
_WRITES_SECONDS = 1.0
_SHARED_STEP_BYTES = 100_000  # bigger records are a step each, so that the limit is on one alone
_UNHEARD = "a person has answered a question that its node no longer asks, so the agent is stopped"
_RECORD = "graph"  # the name of each of these steps


@dataclass
class Task:
    name: str
    began_at: float
    graph: str  # the namespace of the graph that it is in
    superstep: int
    has_written: threading.Event = field(default_factory=threading.Event)
    said: Said = field(default_factory=Said)


class StepSaver(Saver):
    """One leg's."""

    def __init__(self, turn: Turn, serde: SerializerProtocol | None) -> None:
        self.turn = turn
        self.is_loop_blocked = False  # an `async` node has called `invoke`, so nothing may wait
        self._steps = turn.ctx._steps
        self._tasks: dict[str, Task] = {}  # that are running
        self._held: list[Record] = []
        self._interrupts: dict[str, list[str]] = {}  # each task's latest
        # LangGraph would give the answer to one of these to its task's next interrupt as well.
        self.resumed: set[str] = set()
        self.must_be_heard: set[str] = set()  # interrupts whose answers may be refusals
        self.supersteps = 0  # of the outermost graph, since a person last answered
        rows = [row for row in self._steps.log.rows if row.name == _RECORD]
        records = [record for row in rows for record in row.value["records"]]
        for row in rows:
            self._steps.retell(row, row.value.get("node"), None)
        for record in records:
            self._note_interrupts(record)
        self.has_begun = bool(rows)
        conversation = turn.conversation.document if turn.conversation else b""
        super().__init__(self._take, records, conversation, serde)

    def begin(self, metadata: dict[str, Any] | None) -> Task | None:
        """Returns the task that a callback comes from, if that is its first."""
        name, task_id = task_in(metadata)
        if not (metadata and task_id) or name == START or task_id in self._tasks:
            return None
        graph = metadata["langgraph_checkpoint_ns"].rpartition("|")[0]
        now, superstep = self._steps.log.loop.time(), metadata.get("langgraph_step", 0)
        task = self._tasks[task_id] = Task(clip(name, MAX_ID_LENGTH), now, graph, superstep)
        return task

    def wait_in_thread(self, task: Task) -> None:
        """Under `invoke`, the writes of the tasks before it may still be in another thread."""
        for other in list(self._tasks.values()):
            if other.graph == task.graph and other.superstep < task.superstep:
                other.has_written.wait(_WRITES_SECONDS)
        self._steps.log.wait_in_thread()

    def note_said(self, task_id: str, kind: str, text: str) -> None:
        if task := self._tasks.get(task_id):
            task.said.add(kind, text)

    def flush(self, task: Task | None = None) -> None:
        """Makes a step of what is held, which ends with that task's writes. Or before a pause."""
        with self._lock:
            held, self._held = self._held, []
            while len(held) > 1 and sum(record["size"] for record in held) > _SHARED_STEP_BYTES:
                self._append({"records": [held.pop(0)]}, "the graph's new state")
            if task is not None:
                value, what = (
                    {"records": held, "node": task.name},
                    f"what node {task.name} has added",
                )
                self._append(value, what, said=task.said.as_stored())
                self._steps.show(task.name, task.began_at, None)
            elif held:
                self._append({"records": held}, "the graph's new state")

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        names = {name for name, _ in writes}
        if _ERROR not in names or _HANDLED_ERROR in names:  # a task that failed just runs again
            super().put_writes(config, writes, task_id, task_path)
        if task := self._tasks.pop(task_id, None):
            task.has_written.set()

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        self.is_loop_blocked |= self._steps.log.is_on_loop
        return super().get_tuple(config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return super().get_tuple(config)

    def _take(self, record: Record) -> None:
        if (self._note_interrupts(record) & self.must_be_heard) - self.resumed:
            self.turn.stop(error := TerminalError(_UNHEARD))
            raise error
        self._held.append(record)
        is_writes = record["kind"] == "writes"
        if is_writes and not (record["interrupts"] or record["path"].endswith(START)):
            self.flush(self._tasks.get(record["task"]))

    def _append(self, value: dict[str, Any], what: str, **details: Any) -> None:
        try:
            self._steps.append(_RECORD, Json.of(value), what, **details)
        except TerminalError as error:
            self.turn.stop(error)
            raise

    def _note_interrupts(self, record: Record) -> set[str]:
        """Returns those that the record's task has left behind."""
        if record["kind"] != "writes":
            self.supersteps += not record["space"][1]
            return set()
        left = {*self._interrupts.pop(record["task"], ())} - {*record["interrupts"]}
        if _RESUME_SLOT in record["slots"]:
            self.resumed |= left
            self.supersteps = 0
        if record["interrupts"]:
            self._interrupts[record["task"]] = record["interrupts"]
        return set() if record["interrupts"] else left


def task_in(metadata: dict[str, Any] | None) -> tuple[str, str]:
    """Its node's name, and its id."""
    namespace: str = (metadata or {}).get("langgraph_checkpoint_ns", "")
    name, _, task_id = namespace.rpartition("|")[2].rpartition(":")
    return name, task_id
