"""A node on the in-memory log, together with its agents' handlers."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial

from callmesh.core.state.observations import Counted
from callmesh.core.workflow.loop import RunLoop
from callmesh.protocol.events import Draft, event_records
from callmesh.protocol.messages import Outcome
from callmesh.protocol.rows import EntryRow, Row, RunRow, decode_row
from callmesh.protocol.steps import StepRow
from callmesh.runtime.handlers import Handlers
from callmesh.runtime.logs import warn
from callmesh.runtime.resources import Resources
from callmesh.testing.host import MemoryHost


class MemoryWorker:
    """Handlers run on `fake_loop` if there is one, and otherwise on the test's own loop."""

    def __init__(
        self,
        host: MemoryHost,
        resources: Resources,
        fake_loop: RunLoop | None,
        always_crash: bool,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self.host = host
        self.is_due_to_crash = False
        self.counts: Counter[str] = Counter()
        self._always_crash = always_crash
        self._fake_loop = fake_loop
        self._wake = wake
        self._finished: list[tuple[str, list[Outcome]]] = []
        self._handlers = Handlers(
            host.service,
            resources,
            clock=lambda: host.log.now,
            on_event=self._on_event,
            on_finished=lambda *ended: self._finished.append(ended),
            on_relayed=lambda row, events, last: host.node.on_relayed(row, events, last, host.now),
            on_steps=self._on_steps,
            store=host.log.blobs,
        )
        self._events: list[Draft] = []
        host.assign(range(host.log.partitions))
        host.node.serve(host.now)

    @property
    def real_tasks(self) -> list[asyncio.Task[None]]:
        return [] if self._fake_loop else self._handlers.tasks

    def work(self) -> bool:
        """Handles what is waiting, in one transaction. False if nothing was."""
        host, node, now = self.host, self.host.node, self.host.now
        worked = host.follow_registry() | host.poll_all() | bool(self._finished)
        # Handlers' threads add to these lists, so only this thread touches the log and the node.
        while self._events:
            log, secrets = host.log, frozenset[str]()
            log.append(event_records([self._events.pop(0)], log.topics, log.partitions, secrets))
        self._handlers.relay_events(host.log.now)
        while self._finished:
            node.on_finished(*self._finished.pop(0))
        while not self._must_crash() and node.step(now):
            worked = True
        if self._must_crash():
            # As if in good order, or the next owner would suspect the workflow of killing it.
            node.core.release(now)
            self.is_due_to_crash = True
        node.core.dispatch(now)
        effects = host.take_effects()
        for warning in effects.warnings:
            warn(warning)
        self.counts.update(each.what for each in effects.observations if isinstance(each, Counted))
        for begin in effects.begin:
            self._on_handlers_loop(partial(self._handlers.begin, begin))
        for kept in effects.kept:
            self._on_handlers_loop(partial(self._handlers.on_kept, *kept))
        for execution in effects.stop:
            self._on_handlers_loop(partial(self._handlers.stop, execution))
        if node.commit_within is None:
            return worked or bool(effects.begin or effects.transfers)
        host.cut_and_commit()
        return True

    def crash(self) -> list[asyncio.Task[None]]:
        """Returns the real tasks that are still unwinding."""
        self._on_handlers_loop(self._handlers.stop_all)
        self.host.crash()
        return self.real_tasks

    def _must_crash(self) -> bool:
        if self._always_crash:
            self.host.table.write_young()
        changes = self.host.table.changes if self._always_crash else {}
        return any(
            (key.startswith("entry/") and self._is_progress(at, key))
            or (key.startswith("step/") and value is not None)
            for (_, at, key), value in changes.items()
        )

    def _is_progress(self, partition: int, entry_key: str) -> bool:
        """Each new worker tries a parked or suspect run again, so a crash for that never ends."""
        entry = self._row(partition, entry_key)
        run = self._row(partition, "run/" + entry_key.removeprefix("entry/").rpartition("/")[0])
        is_suspect = isinstance(entry, EntryRow) and entry.starts > 0
        return not (is_suspect or (isinstance(run, RunRow) and run.parked))

    def _row(self, partition: int, key: str) -> Row | None:
        value = self.host.table.partitions[partition].get(key)
        return decode_row(key, value) if value else None

    def _on_steps(self, execution: str, steps: list[StepRow]) -> None:
        self.host.node.on_steps(execution, steps)
        self._wake()

    def _on_event(self, event: Draft) -> None:
        self._events.append(event)

    def _on_handlers_loop(self, action: Callable[[], None]) -> None:
        if self._fake_loop is None:
            action()
        else:
            self._fake_loop.turn(action)
