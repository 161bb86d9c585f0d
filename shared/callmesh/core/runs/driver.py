"""Moves a run along its journal: delivers entries, and acts on the commands that come back."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from callmesh.core.calling.calls import Calls
from callmesh.core.calling.detached import Detached
from callmesh.core.runs.instances import Instances
from callmesh.core.runs.run import Run
from callmesh.core.serving import blame
from callmesh.core.serving.asks import Asks
from callmesh.core.serving.questions import Questions
from callmesh.core.state.world import World
from callmesh.core.workflow.catalog import read_catalog
from callmesh.core.workflow.commands import (
    Ask,
    CancelCall,
    CancelDetached,
    Command,
    Detach,
    Ending,
    Publish,
    ReadCatalog,
    StartCall,
    Step,
    Unsent,
    values_of,
)
from callmesh.core.workflow.instance import Instance
from callmesh.core.workflow.replay import (
    CannotContinue,
    deliver,
    new_instance,
    replay,
    work_done_in,
)
from callmesh.core.workflow.run_blobs import NeedsBlob
from callmesh.protocol.blobs import BlobLost, without_store
from callmesh.protocol.erasure import data_key_headers
from callmesh.protocol.headers import trace_headers
from callmesh.protocol.messages import Failure, Response
from callmesh.protocol.records import Record
from callmesh.protocol.rows import (
    CallEnded,
    Cause,
    EntryRow,
    Interrupted,
    Kept,
    Signalled,
    Start,
    TimerFired,
)
from callmesh.protocol.value_types import ValueType


class Driver:
    """Its methods raise `CannotContinue` when the deployed code does not fit the journal.

    They raise `NeedsBlob` to be called again with that on the run's shelf, and `BlobLost` if the
    run's own input or past is gone.
    """

    def __init__(
        self,
        world: World,
        calls: Calls,
        questions: Questions,
        asks: Asks,
        detached: Detached,
        instances: Instances,
        is_above_suspicion: Callable[[Run], bool],
    ) -> None:
        self._is_above_suspicion = is_above_suspicion
        self._world = world
        self._calls = calls
        self._questions = questions
        self._asks = asks
        self._detached = detached
        self._instances = instances

    def advance(
        self, run: Run, cause: Cause | None, must_stop: Callable[[], bool], not_before: float
    ) -> Ending | None:
        """Delivers the entries that wait, or else `cause` as a new one.

        An entry is moved to `not_before`, so that the timers it sets lose no time to its wait.
        """
        journal = run.journal
        # Written once, with its reaction, unless the delivery fails.
        new = None if cause is None else journal.next_entry(cause)
        instance = self._instances.take(run)
        try:
            if instance is None:
                first = new if new and not journal.length else journal[0]
                instance = self._new_instance(run, first)
            self._catch_up(run, instance)
            ending = None
            while ending is None and (new or journal.has_undelivered):
                ending = self._step(run, instance, new or journal[journal.delivered], not_before)
                new = None
                if journal.has_undelivered and (self._world.is_batch_full or must_stop()):
                    break
        except (CannotContinue, BlobLost, NeedsBlob) as error:
            if new is not None:
                journal.write(journal.length, new)
            if instance is not None:
                self._put_down(run, instance, error)
            raise
        run.shelf = instance.blobs.shelf = None
        if ending is None:
            journal.wake_at = instance.loop.next_timer()
            self._instances.keep(run, instance)
        else:
            instance.close()
        return ending

    def answer_type(self, run: Run, question_id: str) -> ValueType[Any] | None:
        """The workflow's own type, whose validators may say more than its schema."""
        instance = self._caught_up(run)
        command, _ = instance.open_calls.get(question_id, (None, None))
        self._instances.keep(run, instance)
        return command.answer_type if isinstance(command, Ask) else None

    def query(self, run: Run, name: str | None) -> Response | Failure:
        instance = self._caught_up(run)
        response = instance.query(name)
        if instance.loop.has_work:  # the query has woken a task, which no replay would
            instance.close()
        else:
            self._instances.keep(run, instance)
        return response

    def _caught_up(self, run: Run) -> Instance:
        instance = self._instances.take(run) or self._new_instance(run, run.journal[0])
        try:
            self._catch_up(run, instance)
        except (CannotContinue, BlobLost, NeedsBlob) as error:
            self._put_down(run, instance, error)
            raise
        return instance

    def rewind(self, run: Run, failed_at: int) -> None:
        """Takes a failed run back to just before its failure, keeping what still holds."""
        journal = run.journal
        with closing(self._new_instance(run, journal[0])) as instance, self._replaying():
            instance.blobs.shelf = run.shelf
            replay(instance, journal.read(0, failed_at))
            reopen = {call_id: command for call_id, (command, _) in instance.open_calls.items()}
            later = list(journal.read(failed_at, journal.length))
            done_later = work_done_in(instance, later)
            instance.blobs.refer(values_of(reopen.values()), self._world.now)
        starts: list[Cause] = []
        again: list[Cause] = []
        kept = [*done_later]
        for number, cause in enumerate((entry.cause for entry in later), failed_at):
            sealed = number == instance.sealed_at  # what led to a seal must lead to it again
            match cause:
                case Start():
                    starts.append(cause)
                case Kept():
                    kept.append(cause)
                case Signalled():
                    again.append(cause)
                case Interrupted() if sealed:
                    again.append(cause)
                case CallEnded() if sealed or cause.failure is None:
                    if reopen.pop(cause.call_id, None):
                        again.append(cause)
        journal.truncate(failed_at)
        for cause in (*starts, *kept, *again):
            journal.append(cause)
        for command in reopen.values():
            repeat = replace(command, again=True) if isinstance(command, StartCall) else command
            self._carry_out(run, repeat)

    def _new_instance(self, run: Run, first: EntryRow) -> Instance:
        has_store = self._world.layout.has_store
        return new_instance(self._world.service, run.row, first, has_store=has_store)

    def _catch_up(self, run: Run, instance: Instance) -> None:
        """An entry at a time, so that only its own big values need be in memory."""
        instance.blobs.shelf = run.shelf
        while (number := instance.entries) < run.journal.delivered:
            with self._replaying():
                replay(instance, [run.journal[number]])
            instance.blobs.drop_used()

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        try:
            yield
        except NeedsBlob:
            if not self._world.layout.has_store:
                raise CannotContinue(str(without_store("its past"))) from None
            raise

    def _put_down(self, run: Run, instance: Instance, error: Exception) -> None:
        if isinstance(error, NeedsBlob):
            self._instances.keep_for_blob(run, instance)
        else:
            instance.close()

    def _step(
        self, run: Run, instance: Instance, entry: EntryRow, not_before: float
    ) -> Ending | None:
        unsent = instance.unsent = instance.unsent or self._deliver(
            run, instance, entry, not_before
        )
        if unsent is None:
            return None
        if instance.blobs.bytes:
            instance.blobs.refer(unsent.step.values, self._world.now)
            if ending := unsent.step.ending:
                instance.blobs.refer_to_memory(ending.memory, ending.memory_before)
        instance.unsent, entry.at, entry.cause = None, unsent.at, unsent.cause
        entry.is_long = instance.is_long or None
        return self._act_on(run, entry, unsent.step)

    def _deliver(
        self, run: Run, instance: Instance, entry: EntryRow, not_before: float
    ) -> Unsent | None:
        """None if the journal had to change first."""
        number = run.journal.delivered
        # By its own time, or it could fire a later timer ahead of what came in time for that.
        due = instance.loop.next_timer()
        if isinstance(entry.cause, TimerFired) and (due is None or due > entry.at):
            self._forget_timer(run, number)
            return None
        # A run that waits for the CPU journals only one timer. Load must not excuse the others.
        is_late = due is not None and due < entry.at and not isinstance(entry.cause, TimerFired)
        if is_late and not_before:
            later = [entry, *run.journal.read(number + 1, run.journal.length)]
            timer = EntryRow(at=entry.at, cause=TimerFired(), data_key=entry.data_key)
            run.journal.replace_from(number, [timer, *later])
            return None
        entry.at = max(entry.at, instance.loop.now, not_before)
        entry.is_long = run.is_long or None
        try:
            step = self._apply(instance, entry, run.row.revision)
        except BlobLost as error:
            if not isinstance(ended := entry.cause, CallEnded):
                raise
            failure = Failure(kind=error.kind, message=str(error))
            entry.cause = CallEnded(call_id=ended.call_id, failure=failure, usage=ended.usage)
            step = deliver(instance, entry, run.row.revision)
        instance.blobs.drop_used()
        return Unsent(entry.at, entry.cause, step)

    def _apply(self, instance: Instance, entry: EntryRow, revision: int) -> Step:
        try:
            return deliver(instance, entry, revision)
        except NeedsBlob:
            if not self._world.layout.has_store:
                raise without_store("a value") from None
            raise

    def _act_on(self, run: Run, entry: EntryRow, step: Step) -> Ending | None:
        row = run.row
        may_hurry = not entry.starts and self._is_above_suspicion(run)
        blame.clear(entry)
        run.journal.write_delivered(entry, step, row.revision)
        for note in step.notes:
            self._world.event("progress", row.request, text=note.text, data=note.data)
        for answer in step.answers:
            self._asks.answer(row.request, *answer)
        for command in step.commands:
            self._carry_out(run, command, may_hurry=may_hurry)
        return step.ending

    def _forget_timer(self, run: Run, number: int) -> None:
        """An earlier entry, or new code, has moved or removed the timer that this one was for."""
        later = run.journal.read(number + 1, run.journal.length)
        run.journal.replace_from(number, [e for e in later if not isinstance(e.cause, TimerFired)])

    def _carry_out(self, run: Run, command: Command, *, may_hurry: bool = False) -> None:
        match command:
            case StartCall():
                self._calls.start(run.row, run.traceparent, command, may_hurry=may_hurry)
            case CancelCall():
                self._calls.cancel(command.call_id, "the calling run stopped waiting")
                self._questions.withdraw(command.call_id)
            case Ask():
                self._questions.ask(run.row, command)
            case Detach():
                self._detached.start(run.row, command.request)
            case CancelDetached():
                self._detached.cancel(command.cancel)
            case Publish():
                topic = command.topic._resolve(self._world.topics.namespace)
                data_key = run.row.request.data_key
                headers = [*trace_headers(run.traceparent), *data_key_headers(data_key)]
                record = Record(topic, None, command.key.encode(), command.value, headers)
                self._world.effects.records.append(record)
            case ReadCatalog():
                run.journal.append(read_catalog(self._world.directory, command))
