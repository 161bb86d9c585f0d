"""A LangGraph checkpoint saver whose storage is a list of records that only grows.

Each record is a small header and a payload. A payload is stored as a patch against the conversation
and the last big payload, since most repeat one of those: a list of messages with one more at its
end, or a subgraph's copy of it. Only the last few payloads are held whole in memory.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import ormsgpack
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    writes_sort_key,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Interrupt

from callmesh.adapters._frameworks.patches import LEAST_PATCHED_BYTES, Patch, apply, patch_between

Record = dict[str, Any]
_Space = tuple[str, str]  # a thread, and a namespace in it
_PAYLOADS_IN_MEMORY = 8
_DELTAS = "counters_since_delta_snapshot"  # names the channels that are rebuilt from their writes


class _Payloads:
    def __init__(self, conversation: bytes) -> None:
        self._conversation = conversation
        self._stored: list[tuple[int | None, Patch]] = []  # each with its base
        self._whole: OrderedDict[int, bytes] = OrderedDict()
        self._base: int | None = None
        self._base_bytes = 0

    def new(self, payload: bytes) -> Patch:
        old = b""
        if len(payload) >= LEAST_PATCHED_BYTES:
            old = self._conversation + (b"" if self._base is None else self.get(self._base))
        self._remember(len(self._stored), payload)
        return patch_between(old, payload)

    def add(self, patch: Patch, size: int) -> int:
        number = len(self._stored)
        is_alone = size < LEAST_PATCHED_BYTES
        self._stored.append((None if is_alone else self._base, patch))
        if 2 * size >= self._base_bytes:
            self._base, self._base_bytes = number, size
        return number

    def get(self, number: int) -> bytes:
        chain, at = [], number
        while at not in self._whole:
            base, patch = self._stored[at]
            chain.append(patch)
            if base is None:
                break
            at = base
        payload = self._whole.get(at, b"")
        for patch in reversed(chain):
            apply(patch, document := bytearray(self._conversation + payload))
            payload = bytes(document)
        self._remember(number, payload)
        return payload

    def _remember(self, number: int, payload: bytes) -> None:
        self._whole[number] = payload
        self._whole.move_to_end(number)
        if len(self._whole) > _PAYLOADS_IN_MEMORY:
            self._whole.popitem(last=False)


class Saver(BaseCheckpointSaver[int]):
    """`keep` is given each new record, in order. `conversation` is from `summary`.

    It does not wait for a record's commit: the graph does, before it begins its next node.
    """

    def __init__(
        self,
        keep: Callable[[Record], None],
        records: Iterable[Record] = (),
        conversation: bytes = b"",
        serde: SerializerProtocol | None = None,
    ) -> None:
        super().__init__(serde=serde)
        self._keep = keep
        self._lock = threading.RLock()
        self._payloads = _Payloads(conversation)
        # Each of these gives a function that reads a payload.
        self._checkpoints: dict[_Space, dict[str, tuple[str | None, Callable[[], Any]]]] = {}
        self._values: dict[_Space, dict[tuple[str, Any], Callable[[], Any]]] = {}
        self._writes: dict[_Space, dict[str, dict[Any, tuple[str, int, Callable[[], Any]]]]] = {}
        for header, payload in ormsgpack.unpackb(conversation) if conversation else ():
            self._index(header, payload.copy)
        for record in records:
            self._add(record)

    # Writing.

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        space, values, dump = (
            _space_of(config),
            checkpoint["channel_values"],
            self.serde.dumps_typed,
        )
        header = {
            "kind": "checkpoint",
            "space": space,
            "id": checkpoint["id"],
            "parent": get_checkpoint_id(config),
            "versions": new_versions,
        }
        payload = {
            "values": {name: dump(values[name]) for name in new_versions if name in values},
            "checkpoint": dump({**checkpoint, "channel_values": {}}),
            "metadata": dump(metadata),  # without the config's values, which may be keys
        }
        self._write(header, payload)
        return _config_of(space, checkpoint["id"])

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        header = {
            "kind": "writes",
            "space": _space_of(config),
            "id": config["configurable"]["checkpoint_id"],
            "task": task_id,
            "path": task_path,
            "slots": [WRITES_IDX_MAP.get(name, at) for at, (name, _) in enumerate(writes)],
            "interrupts": _interrupts_in(writes),
        }
        self._write(header, [(name, self.serde.dumps_typed(value)) for name, value in writes])

    def delete_thread(self, thread_id: str) -> None:
        self._write({"kind": "deletion", "space": (str(thread_id), "")}, None)

    def _write(self, header: Record, payload: Any) -> None:
        packed = ormsgpack.packb(payload)
        with self._lock:
            record = header | {"size": len(packed), "patch": self._payloads.new(packed)}
            self._keep(record)
            self._add(record)

    def _add(self, record: Record) -> None:
        number = self._payloads.add(record["patch"], record["size"])
        self._index(record, lambda: ormsgpack.unpackb(self._payloads.get(number)))

    def _index(self, header: Record, read: Callable[[], Any]) -> None:
        space: _Space = tuple(header["space"])
        if header["kind"] == "checkpoint":
            self._checkpoints.setdefault(space, {})[header["id"]] = header["parent"], read
            self._values.setdefault(space, {}).update(
                dict.fromkeys(header["versions"].items(), read)
            )
        elif header["kind"] == "writes":
            writes = self._writes.setdefault(space, {}).setdefault(header["id"], {})
            for at, slot in enumerate(header["slots"]):
                if slot < 0 or (header["task"], slot) not in writes:
                    writes[header["task"], slot] = header["path"], at, read
        else:
            for index in self._checkpoints, self._values, self._writes:
                for gone in [each for each in index if each[0] == space[0]]:
                    del index[gone]

    # Reading.

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        space = _space_of(config)
        with self._lock:
            known = self._checkpoints.get(space, {})
            wanted = get_checkpoint_id(config) or max(known, default=None)
            return self._tuple(space, wanted) if wanted and wanted in known else None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,  # noqa: A002
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        given = (config or {}).get("configurable", {})
        end = get_checkpoint_id(before) if before else None
        with self._lock:
            found = [
                (checkpoint_id, space)
                for space, known in self._checkpoints.items()
                if str(given.get("thread_id", space[0])) == space[0]
                and given.get("checkpoint_ns") in (None, space[1])
                for checkpoint_id in known
                if given.get("checkpoint_id") in (None, checkpoint_id)
                and not (end and checkpoint_id >= end)
            ]
        tuples = (self._tuple(space, each) for each, space in sorted(found, reverse=True))
        wanted = (filter or {}).items()
        matching = (t for t in tuples if all(t.metadata.get(key) == v for key, v in wanted))
        return islice(matching, limit)

    def _tuple(self, space: _Space, checkpoint_id: str) -> CheckpointTuple:
        with self._lock:
            parent, read = self._checkpoints[space][checkpoint_id]
            checkpoint, metadata = (self._load(read()[part]) for part in ("checkpoint", "metadata"))
            values = self._stored_values(space, checkpoint["channel_versions"])
            checkpoint["channel_values"] = {name: self._load(each) for name, each in values.items()}
            writes = [
                (task, name, self._load(value))
                for task, _, _, (name, value) in self._stored_writes(space, checkpoint_id)
            ]
        parent_config = _config_of(space, parent) if parent else None
        return CheckpointTuple(
            _config_of(space, checkpoint_id), checkpoint, metadata, parent_config, writes
        )

    def _stored_values(self, space: _Space, versions: ChannelVersions) -> dict[str, Any]:
        readers = {name: self._values[space].get((name, at)) for name, at in versions.items()}
        held = {read: read()["values"] for read in {*readers.values()} if read}
        return {
            name: held[read][name] for name, read in readers.items() if read and name in held[read]
        }

    def _stored_writes(
        self, space: _Space, checkpoint_id: str
    ) -> Sequence[tuple[str, int, str, Any]]:
        """Each with its task, its slot and its task's path."""
        writes = self._writes.get(space, {}).get(checkpoint_id, {})
        held = {read: read() for read in {read for _, _, read in writes.values()}}
        found = [
            (task, slot, path, held[read][at]) for (task, slot), (path, at, read) in writes.items()
        ]
        return sorted(found, key=lambda each: writes_sort_key(each[2], each[0], each[1]))

    def _load(self, typed: Sequence[Any]) -> Any:
        return self.serde.loads_typed((typed[0], typed[1]))

    # The next turn.

    def summary(self) -> bytes:
        """The latest state of each graph that outlasts a turn. A subgraph's lasts for its task."""
        with self._lock:
            lasting = [space for space in self._checkpoints if ":" not in space[1]]
            return ormsgpack.packb([each for space in lasting for each in self._summary_of(space)])

    def _summary_of(self, space: _Space) -> Iterable[tuple[Record, Any]]:
        known = self._checkpoints[space]
        records: deque[tuple[Record, Any]] = deque()
        checkpoint_id: str | None = max(known)
        deltas: set[str] | None = None  # their values are in earlier checkpoints and writes
        while checkpoint_id in known and (deltas is None or deltas):
            parent, read = known[checkpoint_id]
            payload, header = read(), {"space": space, "id": checkpoint_id}
            versions = self._load(payload["checkpoint"])["channel_versions"]
            if deltas is not None:
                versions = {name: at for name, at in versions.items() if name in deltas}
                for task, slot, path, write in self._stored_writes(space, checkpoint_id):
                    about: Record = {"kind": "writes", "task": task, "path": path, "slots": [slot]}
                    if write[0] in deltas:
                        records.appendleft((header | about, [write]))
            values = self._stored_values(space, versions)
            about = {"kind": "checkpoint", "parent": parent, "versions": versions}
            records.appendleft((header | about, payload | {"values": values}))
            wanted = self._load(payload["metadata"]).get(_DELTAS, ()) if deltas is None else deltas
            checkpoint_id, deltas = parent, {*wanted} - values.keys()
        return records

    # None of it does I/O.

    async def aput(self, *given: Any, **named: Any) -> RunnableConfig:
        return self.put(*given, **named)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        self.delete_thread(thread_id)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def alist(self, *given: Any, **named: Any) -> AsyncIterator[CheckpointTuple]:
        for each in self.list(*given, **named):
            yield each


def _interrupts_in(writes: Sequence[tuple[str, Any]]) -> list[str]:
    raised = (
        value
        for name, value in writes
        if name == "__interrupt__" and isinstance(value, list | tuple)
    )
    return [each.id for value in raised for each in value if isinstance(each, Interrupt)]


def _space_of(config: RunnableConfig) -> _Space:
    given = config["configurable"]
    return str(given["thread_id"]), given.get("checkpoint_ns", "")


def _config_of(space: _Space, checkpoint_id: str) -> RunnableConfig:
    named = {"thread_id": space[0], "checkpoint_ns": space[1], "checkpoint_id": checkpoint_id}
    return {"configurable": named}
