"""One worker's partitions, and what each kind of input does to them.

`node.py` chooses the order of the inputs. It gives none while the batch is full, and only timers
while there is a backlog.
"""

import itertools
from collections.abc import Mapping, Sequence

from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.calling.breakers import Breakers
from callmesh.core.node.intake import take_in
from callmesh.core.node.partition import Partition
from callmesh.core.runs.quarantine import Quarantine
from callmesh.core.runs.run import Instances
from callmesh.core.state.batch import AT_ONCE, BatchSize
from callmesh.core.state.directory import Directory
from callmesh.core.state.effects import Effects
from callmesh.core.state.observations import Census
from callmesh.core.state.table import Table
from callmesh.core.state.world import Layout, World
from callmesh.core.workflow.guard import install_io_guard
from callmesh.definitions import WorkflowDefinition
from callmesh.protocol.messages import Outcome
from callmesh.protocol.records import Record
from callmesh.service import Service


class Core:
    def __init__(
        self, service: Service, layout: Layout, table: Table, directory: Directory, size: BatchSize
    ):
        if service._workflows:
            install_io_guard()
        self._world = world = World(service, layout, table, directory, size)
        self._size = size
        self._numbers = itertools.count()
        self._scheduler = Scheduler(world)
        self._breakers = Breakers(world)
        self._instances = Instances(layout.max_runs_in_memory)
        self._quarantine = Quarantine(world)
        self._partitions: dict[int, Partition] = {}
        self._requests_topic = layout.topics.of(service.name, "requests")
        self._readers: dict[str, list[WorkflowDefinition]] = {}
        for workflow in service._newest_workflows():
            if workflow.input is not None:
                topic = workflow.input._resolve(layout.topics.namespace)
                self._readers.setdefault(topic, []).append(workflow)
        self.draining = False

    # What a host may ask.

    def census(self, now: float) -> Census:
        self._at(now)
        census = Census(open_breakers=self.open_breakers, partitions=len(self._partitions))
        for partition in self._partitions.values():
            partition.count_into(census)
        return census

    @property
    def is_busy(self) -> bool:
        """Whether any handler is running whose answer is wanted, or an input is half done."""
        return self._scheduler.is_busy or self.has_backlog

    @property
    def is_batch_full(self) -> bool:
        return self._world.is_batch_full

    @property
    def has_backlog(self) -> bool:
        """Whether an earlier input has left steps to take, by `fire_timer`."""
        due = self.next_due()
        return due is not None and due <= AT_ONCE

    @property
    def open_breakers(self) -> list[str]:
        return self._breakers.open

    def is_new_work(self, topic: str) -> bool:
        """Whether the topic's records must wait while the worker is full."""
        return topic == self._requests_topic or topic in self._readers

    @property
    def is_full(self) -> bool:
        active = sum(partition.runs.load.runs for partition in self._partitions.values())
        full = active >= self._world.service.max_active_runs or self._scheduler.is_full
        return full or self.draining

    def next_due(self) -> float | None:
        return self._world.timers.next_due()

    # Ownership.

    def adopt(self, number: int, rows: Mapping[str, bytes], now: float) -> None:
        """Takes over a partition whose rows the host has restored into the table."""
        self._at(now, "restore")
        partition = self._partitions[number] = Partition(
            self._world, number, self._scheduler, self._breakers, self._instances, self._quarantine
        )
        partition.restore(list(rows.items()))

    def claim(self, now: float) -> None:
        """Commit this before serving: it is how the next owner can tell that we died."""
        self._at(now)
        for partition in self._partitions.values():
            partition.mark(released=False)

    def release(self, now: float) -> None:
        """Commit this last. A partition can then be dropped, or claimed again."""
        self._at(now)
        self._scheduler.absolve()
        for partition in self._partitions.values():
            partition.mark(released=True)

    def drop(self, number: int) -> None:
        if partition := self._partitions.pop(number, None):
            partition.drop()

    # Inputs.

    def on_record(self, record: Record, now: float) -> None:
        self._at(now, record.topic)
        self._size.steps += 1
        if record.topic in self._readers:
            for workflow in self._readers[record.topic]:
                take_in(self._world, workflow, record)
        else:
            self._partitions[record.partition or 0].on_record(record)

    def fire_timer(self, now: float) -> bool:
        """Fires the earliest timer. False if none was due, or the batch is full."""
        self._at(now, "backlog" if self.has_backlog else "timers")
        fired = not self.is_batch_full and self._world.timers.fire_next(now)
        self._size.steps += fired
        return fired

    def on_finished(self, execution: str, outcomes: Sequence[Outcome], now: float) -> None:
        self._at(now)
        self._size.steps += 1
        self._scheduler.on_finished(execution, outcomes)

    def on_directory_change(self, now: float) -> None:
        self._at(now, "registry")
        for partition in self._partitions.values():
            partition.runs.on_directory_change()

    def end_batch(self) -> int:
        """Call when cutting a transaction, and pass the number to `on_committed` after it."""
        self._instances.shrink_resting()
        self._size.reset()
        self._world.batch += 1
        return self._world.batch - 1

    def on_committed(self, batch: int, now: float) -> None:
        self._at(now)
        waiting = self._world.awaiting_commit
        while waiting and waiting[0][0] <= batch:
            timer = None, "committed", next(self._numbers)
            self._world.timers.set(timer, AT_ONCE, waiting.popleft()[1])

    # Outputs.

    def dispatch(self, now: float) -> None:
        """Starts agents. Call it after a whole poll's records, so that batches can form."""
        self._at(now)
        if self._partitions and not self.draining and not self.is_batch_full:
            self._scheduler.dispatch(len(self._partitions) / self._world.layout.partitions)

    def take_effects(self) -> Effects:
        self._size.count(self._world.effects)
        effects, self._world.effects = self._world.effects, Effects()
        return effects

    def _at(self, now: float, cause: str = "") -> None:
        self._world.now, self._world.cause = now, cause
