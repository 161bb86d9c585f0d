"""Gets a signal or a command to an open keyed run while its entry partition lacks the history.

Callers send those to the entry partition, which has each run's key in the history. Until that is
read, it defers the message and asks the other partitions who has the run open. An answer sends on
that message, behind any older ones for its run. A partition answers in the order of the questions,
so one key's messages keep their order. With no answer, a message waits for the history.
"""

from dataclasses import replace
from functools import partial

from callmesh.core.outside import control_record
from callmesh.core.runs.runs import Runs
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.indexes import deferred_for
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.audit import ActionTag, with_tag
from callmesh.protocol.messages import Addressed, AnySteering, Locate
from callmesh.protocol.names import partition_of
from callmesh.protocol.rows import DeferredRow


class Locator:
    def __init__(self, state: PartitionState, runs: Runs) -> None:
        self._state = state
        self._world = state.world
        self._runs = runs

    def ask_about(self, deferred: AnySteering, row_key: str) -> None:
        layout, here = self._world.layout, self._state.partition
        workflow = self._world.service._newest(deferred.capability)
        is_entry = workflow and workflow.key and layout.entry_of(deferred.capability) == here
        if is_entry and not deferred.relayed and self._runs.find(deferred) is None:
            question = Locate(
                capability=deferred.capability, call_id=deferred.call_id, up_to=row_key
            )
            for partition in range(layout.partitions):
                if partition != here:
                    self._send(partition, question)

    def on_locate(self, message: Locate) -> None:
        if message.home is None:
            self._answer(message)
        elif (home := partition_of(message.home, self._partitions)) != self._state.partition:
            self._send_on(message, home)

    @property
    def _partitions(self) -> int:
        return self._world.layout.partitions

    def _answer(self, question: Locate) -> None:
        if (run := self._runs.find(question)) and run.outcome is None:
            answer = replace(question, home=run.request.home)
            self._send(self._world.layout.entry_of(question.capability), answer)

    def _send_on(self, answer: Locate, home: int) -> None:
        """One to a step, so that many fill several transactions and not one."""
        index = deferred_for(answer)
        entry = next(self._state.table.state.scan(index), None)
        if entry and entry.key <= answer.up_to:
            row = self._state.read(entry.key, DeferredRow)
            self._state.delete(entry.key)
            assert isinstance(row.message, AnySteering)  # the index holds no other kind
            self._send(home, row.message.as_relayed(self._partitions), row.action)
            self._state.set_timer("located", index, AT_ONCE, partial(self._send_on, answer, home))

    def _send(self, partition: int, message: Addressed, tag: ActionTag | None = None) -> None:
        world = self._world
        record = control_record(world.topics, world.service.name, partition, message)
        world.effects.records.append(with_tag(record, tag))
