"""One run's workflow code in memory: journal entries go in, commands come out.

The same entries always give the same commands. So nothing here may depend on a clock, on chance or
on what else the worker does: a replay would take another path, and its run would be parked.
"""

import asyncio
import copy
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import cached_property, partial
from random import Random
from typing import Any, NoReturn

from pydantic import JsonValue
from pydantic_core import to_json

from callmesh.capability import Capability, as_capability
from callmesh.core.outside import output_of, refusal_of
from callmesh.core.workflow.commands import (
    Ask,
    Awaited,
    Block,
    CancelCall,
    CancelDetached,
    Command,
    Detach,
    Ending,
    Note,
    Publish,
    ReadCatalog,
    StartCall,
    Step,
    Unsent,
    identity_of,
)
from callmesh.core.workflow.endings import explain_failure
from callmesh.core.workflow.loop import PROTECTED, RunLoop
from callmesh.core.workflow.querying import run_query
from callmesh.core.workflow.run_blobs import RunBlobs, as_given
from callmesh.core.workflow.run_values import FIRST_RULES, RULES, RULES_WITH_BLOBS, RunValues
from callmesh.core.workflow.signals import Signals
from callmesh.definitions import Topic, WorkflowDefinition
from callmesh.errors import ContinuesAsNew
from callmesh.protocol import limits
from callmesh.protocol.any_size import write_any_size
from callmesh.protocol.base import Usage, add_usage
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import is_reference
from callmesh.protocol.json_schema import schema_of
from callmesh.protocol.messages import Cancel, Failure, Outcome, Request, Response, response_of
from callmesh.protocol.names import call_id_for, digest
from callmesh.protocol.priority import Priority
from callmesh.protocol.retry import Retry
from callmesh.protocol.rows import (
    CallEnded,
    Delayed,
    EntryRow,
    Interrupted,
    Kept,
    RunRow,
    Signalled,
    Start,
    TimerFired,
)
from callmesh.protocol.secrets import hide, hide_within, hides_all_text
from callmesh.protocol.value_types import ANY, ValueType, export, holds_a_secret
from callmesh.protocol.values import (
    BadValue,
    Json,
    OverLimit,
    canonical,
    canonical_json,
    clip,
    clip_traceback,
    encode_value,
    essence_of,
)
from callmesh.workflow_context import WorkflowContext

_MEMORY = ValueType[dict[str, Any]](dict[str, JsonValue])
_MAX_NOTES_PER_STEP = 1000
_REFERENCE_BYTES = 220
# A step's transaction must hold each input once, in its call's row. Past this, it holds no copy.
_MAX_BYTES_SENT_AT_ONCE = 4_000_000
# A task inherits the budgets that were open where it was made.
_BLOCKS: ContextVar[tuple[Block, ...]] = ContextVar("budgets", default=())


class NoTimerDue(Exception):
    """The journal says that a timer fired, and this code has set none for that time."""


class Instance:
    def __init__(self, definition: WorkflowDefinition, row: RunRow, *, has_store: bool) -> None:
        self.request = row.request
        # With the time, so that an id used again after its window gets new child ids.
        self.seed = digest(row.request.capability, row.request.call_id, row.accepted_at)
        if row.continued:
            self.seed = digest(self.seed, row.continued)
        self.loop = RunLoop()
        self.loop.run = row
        self._values = RunValues()
        self.loop.secrets = self._values.secrets
        self.memory: dict[str, Any] = {}
        self.usage: Usage = {}
        self.sealed_at = 0
        self.is_long = False
        self.queries: dict[str, Callable[[], Any]] = {}
        self.open_calls: dict[str, tuple[Awaited, asyncio.Future[CallEnded]]] = {}
        self.compares_inputs = definition.compare_inputs
        self.blobs = RunBlobs()
        self.unsent: Unsent | None = None  # it waits for its big values to be saved
        self._rules = RULES_WITH_BLOBS if has_store else RULES
        self._definition = definition
        self._big_start: tuple[Any, Any] | None = None  # its input and memory, until they are read
        self._memory_before: dict[str, Any] = {}
        self._main: asyncio.Task[Any] | None = None
        self._entry = -1
        self._revision = 0
        self._calls_made = 0
        self._blocks_opened = 0
        self._commands: dict[str, Command] = {}
        self._step_bytes = self._event_bytes = 0
        self._notes: list[Note] = []
        self._delays: dict[str, asyncio.Future[Delayed]] = {}
        self._signals = Signals()
        self._answers: list[tuple[str, Response | Failure]] = []
        self._next_input: Json | None = None
        self._continuer: asyncio.Task[Any] | None = None
        self._continues = self._is_queried = False
        self._kept: defaultdict[str, deque[Kept]] = defaultdict(deque)
        self._interruption: tuple[int, Failure] | None = None
        self._failed_calls: dict[str, tuple[int, Failure]] = {}
        self._main_ended_at: int | None = None

    def apply(self, entry: EntryRow, revision: int) -> Step:
        """Delivers the next entry, and runs until everything is blocked."""
        cause = self.blobs.opened(entry.cause)
        if type(cause) is Start and any(map(is_reference, (self.request.input, cause.memory))):
            value_of = self.blobs.value_of
            self._big_start = value_of(self.request.input), value_of(cause.memory)
        if isinstance(cause, TimerFired) and not self.loop.release_timer(entry.at):
            raise NoTimerDue
        self._entry += 1
        self._revision, self._step_bytes, self._event_bytes = revision, 0, 0
        self._values.rules = entry.reaction.rules if entry.reaction else self._rules
        self.is_long = bool(entry.is_long)
        self.loop.now, self.loop.replaying = entry.at, entry.reaction is not None
        if isinstance(cause, TimerFired):
            self.loop.turn()
        else:
            self.loop.turn(self._deliver, cause)
        ending = self._wind_up()
        commands, self._commands = list(self._commands.values()), {}
        notes, self._notes = self._notes, []
        misreadings, secrets = self._values.take_misreadings(), self._values.secrets
        self.blobs.end_step()
        answers, self._answers = self._answers, []
        wake_at, crowded = self.loop.next_timer(), [*self._signals.crowded]
        return Step(
            commands, notes, wake_at, ending, misreadings, secrets, self._rules, answers, crowded
        )

    def query(self, name: str | None) -> Response | Failure:
        self._is_queried, chance = True, self.random.getstate()
        try:
            return run_query(self.queries, name, self._values.secrets)
        finally:
            self._is_queried = False
            self.random.setstate(chance)

    @cached_property
    def random(self) -> Random:
        return Random(self.seed)

    @property
    def entries(self) -> int:
        """How many it has been given."""
        return self._entry + 1

    @property
    def now(self) -> float:
        return self.loop.time()

    @property
    def is_under_first_rules(self) -> bool:
        return self._values.rules == FIRST_RULES

    def close(self) -> None:
        self.loop.close()

    # What the context offers.

    async def call(
        self,
        capability: Capability[Any, Any],
        value: Any,
        timeout: float | None,
        retry: Retry,
        fallbacks: list[str],
        on_delay: Callable[[Delayed], object] | None,
        priority: Priority | None,
    ) -> Any:
        call_id = self._next_id()
        written, essence = self._prepare(capability, value, call_id)
        command = StartCall(
            call_id,
            list(dict.fromkeys([capability.name, *fallbacks])) if fallbacks else [capability.name],
            written,
            timeout,
            retry,
            _BLOCKS.get(),
            self._spent() if self.usage or self.request.spent else {},
            on_delay is not None,
            essence,
            capability._secrets,
            self._has_room_for_event(min(len(written.text), limits.MAX_PREVIEW_BYTES)),
            self._step_bytes <= limits.MAX_STEP_EVENT_BYTES,
            self._step_bytes > _MAX_BYTES_SENT_AT_ONCE,
            priority,
        )
        kept = self._done_before(command) if self._kept else None
        if kept:  # under its old id, which is the agent's idempotency key
            command = replace(command, call_id=kept.call_id, again=True)
        ended = (kept and kept.outcome) or await self._send(
            command, f"to {capability.name}", on_delay
        )
        return output_of(capability, command.call_id, ended, self._values.decode)

    def detach(
        self,
        capability: Capability[Any, Any],
        value: Any,
        call_id: str | None,
        retry: Retry,
        priority: Priority | None,
        not_before: float | None,
    ) -> str:
        own_id = self._next_id()
        written, essence = self._prepare(capability, value, own_id)
        request = Request(
            capability=capability.name,
            call_id=call_id or own_id,
            retry=retry,
            secrets=capability._secrets,
            priority=priority or self.request.inherited_priority,
            not_before=not_before,
        )
        request.input_json = written
        command = Detach(request, f"start {capability.name} {canonical_json(essence)}")
        if kept := self._done_before(command):
            return kept.call_id
        self._commands[own_id] = command
        return request.call_id

    def cancel_detached(self, capability: str, call_id: str, reason: str) -> None:
        own_id = self._next_id()
        self._make_room(0, by_first_rules=0)
        cancel = Cancel(capability=capability, call_id=call_id, reason=reason)
        cancel.data_key = self.request.data_key
        self._commands[own_id] = CancelDetached(cancel, f"stop {capability} {call_id}")

    def publish(self, topic: Topic, value: Any, key: str | None) -> None:
        if topic.name not in [declared.name for declared in self._definition.publishes]:
            raise BadValue(
                f"workflow {self.request.capability} may not publish to {topic.name}: "
                "list it in the workflow's publishes=[...]"
            )
        own_id, what = self._next_id(), f"the value for {topic.name}"
        encoded = self._values.encode(lambda: Json.of(export(value, what))).text
        if holds_a_secret(value):
            warnings.warn(f"a value on {topic.name} holds a secret in clear", stacklevel=3)
        key = key or self.request.key or self.request.call_id
        self._make_room(len(encoded) + len(key.encode()), by_first_rules=len(encoded))
        text = f"publish {topic.name} {canonical(ANY.adapter, value)}"
        command = Publish(topic, key, encoded, text)
        if not self._done_before(command):
            self._commands[own_id] = command

    async def ask(
        self, text: str, wanted: ValueType[Any], queue: str, context: Any, timeout: float | None
    ) -> tuple[Any, str, str | None]:
        """The answer, who gave it, and their comment."""
        call_id, schema = self._next_id(), schema_of(wanted.adapter, "validation")
        # Only people read it, so a secret in it stays stars.
        data = encode_value(ANY.adapter, context, "a question's context")
        if (size := len(to_json(schema))) > limits.MAX_ANSWER_SCHEMA_BYTES:
            limit = limits.MAX_ANSWER_SCHEMA_BYTES
            raise OverLimit(f"the answer's schema is {size:,} bytes; the limit is {limit:,}")
        data = hide_within(data, self._values.secrets, shortest=0)
        text = clip(hide(text, self._values.secrets), limits.MAX_QUESTION_BYTES)
        if hides_all_text(self._values.secrets):
            text = "This question is hidden: its run holds too many secrets to look for in it."
        context_size = len(to_json(data))
        # The text is written to the question's row, and to two events.
        self._make_room(context_size + size + 3 * len(to_json(text)), by_first_rules=context_size)
        # The wording is left out of the fingerprint, so it can be improved under open runs.
        command = Ask(
            *(call_id, queue, text, data, wanted, schema, timeout),
            *(_BLOCKS.get(), self._spent(), f"ask {queue}"),
        )
        kept = self._done_before(command)
        ended = (kept and kept.outcome) or await self._send(command, f"to queue {queue}")
        given = output_of(as_capability(f"ask:{queue}"), call_id, ended)
        value = self._values.decode(wanted, Json.of(given["value"]), "the answer")
        return value, given["by"], given["comment"]

    async def catalog(self, allow: list[str]) -> Any:
        # The patterns are left out of the fingerprint, so they can change under open runs.
        ended = await self._send(ReadCatalog(self._next_id(), allow, "catalog"), "to the catalog")
        if ended.failure:
            raise OverLimit(ended.failure.message)
        return ended.output

    @contextmanager
    def budget(
        self, amounts: Usage, seconds: float | None, share: float | None, *, lifts: bool = False
    ) -> Iterator[None]:
        outer = _BLOCKS.get()
        if len(outer) >= limits.MAX_NESTED_BUDGETS:
            raise OverLimit(f"budgets can be nested only {limits.MAX_NESTED_BUDGETS} deep")
        self._blocks_opened += 1
        block = Block(self._blocks_opened, amounts, self.loop.time(), seconds, share, lifts)
        _BLOCKS.set((*outer, block))
        try:
            yield
        finally:
            _BLOCKS.set(outer)  # not reset: a run that leaves memory is closed in another context

    async def receive(self, name: str, wanted: ValueType[Any]) -> tuple[Any, str | None]:
        """The value, and the id of any ask that came with it."""
        while True:
            self._check_alive()
            while signal := self._signals.take(name):
                try:
                    value = self._values.decode(wanted, as_given(signal.value), f"signal {name}")
                    return value, signal.ask_id
                except BadValue as error:
                    self.note(f"passed over: {error}")
                    self.refuse(signal.ask_id, error.kind, str(error))
            await self._signals.wait(name, self.loop.create_future())

    def answer(self, ask_id: str | None, value: Any) -> None:
        """It is checked even if nobody has asked, so that the run goes the same way."""
        self._check_alive()
        response = response_of(value, "the answer to a signal")
        self._count_bytes(len(to_json(response.data)))
        if ask_id:
            self._answers.append((ask_id, response))

    def refuse(self, ask_id: str | None, kind: str, why: str) -> None:
        self._check_alive()
        if ask_id:
            failure = Failure(kind=kind, message=hide(why, self._values.secrets))
            self._answers.append((ask_id, failure))

    def continue_as_new(self, value: Any) -> NoReturn:
        self._check_alive()
        takes, what = self._definition.capability._input, self._definition.capability._the_input
        valid = takes.validate(value, what)
        written = self._values.write(takes, valid, what, partial(takes.write, valid, what, value))
        self._next_input, self._continuer = self._for_journal(written), asyncio.current_task()
        raise ContinuesAsNew

    async def uninterrupted(self, work: Coroutine[Any, Any, Any]) -> Any:
        context = copy_context()
        context.run(PROTECTED.set, True)
        task, cancellation = context.run(self.loop.create_task, work), None
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation is not None:
            raise cancellation
        return task.result()

    def seal(self) -> None:
        self.sealed_at = self._entry

    def note(self, text: str, data: Any = None) -> None:
        if len(self._notes) >= _MAX_NOTES_PER_STEP or self._is_queried:
            return
        secrets = self._values.secrets
        note = Note(
            clip(hide(str(text), secrets), limits.MAX_EVENT_TEXT_BYTES), _shown(data, secrets)
        )
        if self._has_room_for_event(len(to_json(note))):
            self._notes.append(note)

    def _has_room_for_event(self, size: int) -> bool:
        has_room = self._event_bytes + size <= limits.MAX_STEP_EVENT_BYTES
        self._event_bytes += size * has_room
        return has_room

    # Calls.

    def _check_alive(self) -> None:
        if self.loop.dead:
            raise GeneratorExit
        if self._is_queried:
            raise RuntimeError("a query can only read the run's state")

    def _next_id(self) -> str:
        self._check_alive()
        self._calls_made += 1
        return call_id_for(self.seed, self._calls_made, self._revision)

    def _done_before(self, command: Command) -> Kept | None:
        """By an earlier revision of this run."""
        earlier = self._kept.get(identity_of(command)) if self._kept else None
        return earlier.popleft() if earlier else None

    def _spent(self) -> Usage:
        return add_usage(self.request.spent or {}, self.usage)

    def _prepare(
        self, capability: Capability[Any, Any], value: Any, call_id: str
    ) -> tuple[Json, Any]:
        """The input, and what a replay must give again."""
        what, takes = capability._the_input, capability._input
        try:
            valid = takes.validate(value, what)
            whole = self._values.write(takes, valid, what, partial(takes.write, valid, what, value))
            written = self._for_journal(whole)
            is_big, size = isinstance(whole, Big), len(written.text) or _REFERENCE_BYTES
            essence = whole.digest() if isinstance(whole, Big) else essence_of(takes.adapter, valid)
            is_old = self._values.rules == FIRST_RULES
            self._make_room(size, by_first_rules=len(canonical_json(essence)) if is_old else 0)
        except BadValue as error:
            raise refusal_of(capability, call_id, error) from None
        if capability._secrets:
            self._values.note_secrets(whole if is_big else written.data, takes.shape.secret_fields)
        return written, essence

    def _for_journal(self, written: Json | Big) -> Json:
        return self.blobs.stand_in_for(written) if isinstance(written, Big) else written

    def _make_room(self, size: int, *, by_first_rules: int) -> None:
        if self._values.rules == FIRST_RULES:
            size = by_first_rules
        if (depth := self.request.depth + 1) > limits.MAX_CALL_DEPTH:
            raise _too_many(depth, "calls deep", limits.MAX_CALL_DEPTH)
        if (count := len(self.open_calls) + 1) > limits.MAX_OPEN_CALLS:
            raise _too_many(count, "open calls in one run", limits.MAX_OPEN_CALLS)
        if self._calls_made > limits.MAX_CALLS_PER_RUN:
            raise _too_many(self._calls_made, "calls in one run", limits.MAX_CALLS_PER_RUN)
        self._count_bytes(size)
        self.loop.headway += 1

    def _count_bytes(self, size: int) -> None:
        if (total := self._step_bytes + size) > limits.MAX_STEP_BYTES:
            raise _too_many(total, "bytes of input at once", limits.MAX_STEP_BYTES)
        self._step_bytes += size

    async def _send(
        self, command: Awaited, whither: str, on_delay: Callable[[Delayed], object] | None = None
    ) -> CallEnded:
        call_id, number = command.call_id, self._calls_made
        ended: asyncio.Future[CallEnded] = self.loop.create_future()
        self.open_calls[call_id] = command, ended
        self._commands[call_id] = command
        try:
            if on_delay is not None:
                delayed = self._delays[call_id] = self.loop.create_future()
                await asyncio.wait([ended, delayed], return_when=asyncio.FIRST_COMPLETED)
                if delayed.done():
                    on_delay(delayed.result())
            return await ended
        except BaseException:
            # A call that is dropped in the step that made it is never sent.
            if self.open_calls.pop(call_id, None) and not self._commands.pop(call_id, None):
                text = f"cancel call {number}, {whither}"
                self._commands[call_id] = CancelCall(call_id, text)
            raise
        finally:
            self._delays.pop(call_id, None)

    # Entries.

    def _deliver(self, cause: Start | CallEnded | Delayed | Kept | Signalled | Interrupted) -> None:
        match cause:
            case CallEnded():
                self._end_call(cause)
            case Start():
                self._memory_before = cause.memory
                self.usage = add_usage(self.usage, cause.usage or {})
                if self._big_start and isinstance(big := self._big_start[1], Big):
                    self.memory = big.data()
                else:
                    self.memory = copy.deepcopy(cause.memory) if cause.memory else {}
                self._main = self.loop.create_task(self._run())
            case Delayed():
                if delayed := self._delays.pop(cause.call_id, None):
                    delayed.set_result(cause)
            case Kept():
                self._keep(cause)
            case Signalled():
                self._signals.add(self._entry, cause)
            case Interrupted():
                # Only once, so that a repeated cancellation does not cut a clean-up short.
                if self._main and self._interruption is None and self._main.cancel():
                    self._interruption = self._entry, cause.failure

    def _keep(self, kept: Kept) -> None:
        """A second retry can know more of a call than the first did."""
        queue = self._kept[kept.digest]
        same = (n for n, each in enumerate(queue) if kept.call_id and each.call_id == kept.call_id)
        if (place := next(same, None)) is None:
            queue.append(kept)
        elif queue[place].outcome is None:
            queue[place] = kept
        else:
            return
        self.usage = add_usage(self.usage, kept.outcome.usage if kept.outcome else {})

    def _end_call(self, ended: CallEnded) -> None:
        if ended.usage:
            self.usage = add_usage(self.usage, ended.usage)
        if waiting := self.open_calls.pop(ended.call_id, None):
            if ended.failure:
                self._failed_calls[ended.call_id] = self._entry, ended.failure
            if not waiting[1].done():
                waiting[1].set_result(ended)

    async def _run(self) -> Json:
        capability = self._definition.capability
        try:
            output = await self._handle()
        except* ContinuesAsNew:  # a task group may have wrapped it
            self._continues = True
        if self._continues and self._next_input:
            return self._next_input
        gives, what = capability._output, capability._the_output
        valid = gives.validate(output, what)
        # A record's run has no caller with the type: its output is for whoever reads the topic.
        if self.request.source:
            write = partial(gives.write_for_anyone, valid, what)
        else:
            write = partial(gives.write, valid, what, output)
        return self._for_journal(self._values.write(gives, valid, what, write))

    async def _handle(self) -> Any:
        try:
            return await self._definition.handler(WorkflowContext(self), self._take_input())
        except asyncio.CancelledError:
            if not self._continues:
                raise

    def _take_input(self) -> Any:
        capability, big_start, self._big_start = self._definition.capability, self._big_start, None
        given = as_given(big_start[0]) if big_start else self.request.input_json
        return self._values.decode(capability._input, given, capability._the_input)

    # The end.

    def _continue_for(self, task: asyncio.Task[Any]) -> None:
        """If nothing has awaited the task, its wish would otherwise go unheard."""
        self._continuer = None
        main, is_unheard = self._main, task._log_traceback
        if main and not main.done() and is_unheard and isinstance(task.exception(), ContinuesAsNew):
            self._continues = True
            self.loop.turn(main.cancel)

    def _wind_up(self) -> Ending | None:
        if self._continuer and self._continuer.done():
            self._continue_for(self._continuer)
        if self._main is None or not self._main.done():
            return None
        if self._main_ended_at is None:
            self._main_ended_at = self._entry
            if self.loop.tasks:
                self.loop.turn(self._cancel_leftovers)
        # As in asyncio.run, the tasks left behind get to finish their `finally` blocks.
        if self.loop.tasks:
            return None
        if self._main.cancelled():
            cancelled = Failure(kind="cancelled", message="the workflow cancelled itself")
            return self._failed(*(self._interruption or (self._main_ended_at, cancelled)))
        if error := self._main.exception():
            return self._raised(error, self._main_ended_at)
        try:
            memory = self._encode_memory()
        except BadValue as bad:
            return self._raised(bad, self._main_ended_at)
        outcome = Outcome(usage=self.usage)
        outcome.output_json = self._main.result()
        unreceived = self._signals.entries if self._continues else None
        return Ending(outcome, None, self._memory_before, memory, unreceived)

    def _cancel_leftovers(self) -> None:
        for task, protected in list(self.loop.tasks.items()):
            if not (protected or task.cancelling()):
                task.cancel()

    def _encode_memory(self) -> Json | None:
        if not self.memory:
            return None
        valid, what = _MEMORY.validate(self.memory, "ctx.memory"), "ctx.memory"
        write = partial(_MEMORY.write_for_anyone, valid, what)
        has_store = self._values.rules >= RULES_WITH_BLOBS
        return self._for_journal(write_any_size(_MEMORY, valid, what, write, has_store=has_store))

    def _raised(self, error: BaseException, entry: int) -> Ending:
        return self._failed(
            *explain_failure(error, entry, self._failed_calls, self._values.secrets)
        )

    def _failed(self, entry: int, failure: Failure, trace: str | None = None) -> Ending:
        outcome = Outcome(
            failure=failure, usage=self.usage, traceback=trace and clip_traceback(trace)
        )
        return Ending(outcome, max(entry, self.sealed_at))


def _too_many(count: int, what: str, limit: int) -> OverLimit:
    return OverLimit(f"this would be {count:,} {what}; the limit is {limit:,}")


def _shown(data: Any, secrets: Set[str]) -> Any:
    """Progress must never fail a run, so data that cannot be sent is left out."""
    if data is None:
        return None
    try:
        plain = encode_value(ANY.adapter, data, "progress")
    except BadValue:
        return None
    fits = len(to_json(plain)) <= limits.MAX_EVENT_DATA_BYTES
    return hide_within(plain, secrets, shortest=0) if fits else None
