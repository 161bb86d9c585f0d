"""Works out which partition a request belongs on, and a record's run's id."""

from collections.abc import Callable
from typing import Any

from callmesh.core.node.intake import is_named_by_digest
from callmesh.core.node.subjects import file_under_subject, needs_filing
from callmesh.core.runs.runs import Runs
from callmesh.core.serving.shares import fill_in_share, lacks_share
from callmesh.core.state.observations import Notice
from callmesh.core.state.partition_state import PartitionState
from callmesh.definitions import Definition, WorkflowDefinition
from callmesh.protocol.messages import Request, Source
from callmesh.protocol.names import partition_of
from callmesh.protocol.rows import MovedRow, SourceRow, row_key

# Gives a request's input as its capability's type, or raises `BadValue`.
ReadInput = Callable[[Definition, Request], Any]

_MAX_AHEAD_REMEMBERED = 256


def read_input(definition: Definition, request: Request) -> Any:
    return definition.capability._decode_input(request.input_json)


class Homing:
    def __init__(self, state: PartitionState, runs: Runs) -> None:
        self._state = state
        self._world = state.world
        self._number = state.partition
        self._runs = runs

    def needs_input(self, request: Request) -> bool:
        """Whether `home_of` may read it."""
        workflow = self._world.service._newest(request.capability)
        if workflow and workflow.key and request.key is None:
            return self._world.layout.entry_of(request.capability) == self._number
        if workflow and needs_filing(self._world, workflow, request):
            return True
        definition = self._world.service._definition(request.capability)
        return definition is not None and lacks_share(definition, request)

    def home_of(self, request: Request, read: ReadInput = read_input) -> int:
        """The partition that should handle it next. Fills in its key, data key and share."""
        layout = self._world.layout
        if workflow := self._world.service._newest(request.capability):
            if request.key is None and workflow.key:
                if (entry := layout.entry_of(request.capability)) != self._number:
                    return entry
                self._fill_in_key(workflow, request, read)
            if needs_filing(self._world, workflow, request):
                file_under_subject(self._world, workflow, request, read(workflow, request))
        definition = self._world.service._definition(request.capability)
        if definition and lacks_share(definition, request) and not request.erased:
            fill_in_share(self._world, definition, request, read(definition, request))
        return partition_of(request.home, layout.partitions)

    def _fill_in_key(self, workflow: WorkflowDefinition, request: Request, read: ReadInput) -> None:
        moved_key = row_key("moved", request.capability, request.call_id)
        moved = self._state.get(moved_key, MovedRow)
        request.key = moved.key if moved else workflow.key_of(read(workflow, request))
        expires_at = self._world.now + self._world.layout.duplicate_window
        self._state.put(moved_key, MovedRow(key=request.key or "", expires_at=expires_at))

    def home_of_record(self, request: Request, source: Source) -> int | None:
        """For a request that is at home under the id that it has. None if it is not new."""
        home = self._number
        if not source.counted:
            if self._was_taken_in(request, source):
                return None
            home = self._name_run(request, source)
        return self._key_id(request, source) if home == self._number else home

    def _was_taken_in(self, request: Request, source: Source) -> bool:
        """True when the group's offsets have expired, and intake is reading old records again."""
        key = row_key("source", request.capability, source.topic_id, source.partition)
        row = self._state.get(key, SourceRow) or SourceRow(offset=-1)
        if source.offset <= row.offset or source.offset in (row.ahead or ()):
            return True
        mark = max(row.offset, source.offset if source.overtook is None else source.overtook - 1)
        ahead = [offset for offset in (*(row.ahead or ()), source.offset) if offset > mark]
        self._state.put(key, SourceRow(offset=mark, ahead=ahead[-_MAX_AHEAD_REMEMBERED:] or None))
        return False

    def _name_run(self, request: Request, source: Source) -> int:
        """Gives a record's request its own id, and returns the partition that owns it.

        It keeps the id that it came under if the first release accepted a run with that id.
        """
        if source.run_id in (None, request.call_id):
            return self._number
        stored = self._runs.find(request)
        if stored and stored.request.source and stored.request.source.run_id is None:
            text = (
                f"skipped {source.topic}[{source.partition}]@{source.offset}: it parses to the "
                f"same value as run {request.call_id}, which an earlier release accepted"
            )
            self._world.effects.warnings.append(Notice(text, request, is_run=True))
            return self._number
        request.call_id, source.counted = source.run_id or "", True
        # Offsets rise only along one path, and in a rolling upgrade an older worker compares them.
        source.topic_id = f"{source.topic_id[:200]}/{self._number}"
        return self.home_of(request)

    def _key_id(self, request: Request, source: Source) -> int:
        """The same for its keyed id, unless a run from before encryption has the plain one."""
        layout, workflow = self._world.layout, self._world.service._newest(request.capability)
        if source.keyed or layout.ring_digest is None:
            return self._number
        if (workflow and not is_named_by_digest(workflow)) or self._runs.find(request):
            return self._number
        request.call_id = source.run_id = layout.keyed("run", request.call_id)
        source.keyed = source.counted = True
        return self.home_of(request)
