"""Runs an agent's steps, and replays those that an earlier execution finished.

A step is known by its name, by how often that name has been used before, and by the step that it
is inside. Every execution must therefore use a repeated name in the same order. Two tasks cannot
promise that, so they may not share a name, and the arguments of a repeated name are compared. Those
of a name that is used once are not, since they can hold a fresh token or the time of day.

Replayed steps that wait together end in the order in which they first ended, so that code which
handles results as they come mostly sees the same order again.
"""

import asyncio
import heapq
import inspect
import itertools
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, Protocol, TypeVar

from pydantic import PydanticUserError

from callmesh.call_blobs import CallBlobs
from callmesh.errors import LimitPassed, StepLost, TerminalError
from callmesh.protocol.any_size import encode_any_size, read_any_size, write_any_size
from callmesh.protocol.base import Usage
from callmesh.protocol.big import Big
from callmesh.protocol.blobs import BlobLost, is_reference
from callmesh.protocol.limits import MAX_EVENT_TEXT_BYTES, MAX_ID_LENGTH, MAX_SAID_BYTES
from callmesh.protocol.messages import Request
from callmesh.protocol.names import digest
from callmesh.protocol.plain import walk
from callmesh.protocol.secrets import WHOLE_VALUE, add_secrets, field_names, hide, masked
from callmesh.protocol.steps import StepRow
from callmesh.protocol.value_types import ANY, ValueType, type_for
from callmesh.protocol.values import BadValue, Json, OverLimit, check_json, clip, explain, preview
from callmesh.step_functions import arguments_of, identity_of, read_changed, shape_of
from callmesh.step_log import StepLog

T = TypeVar("T")

_OTHER_RESULTS = "followed other tool results, so a tool has gone, or is now hidden by its filter"
_JSON_TYPES = dict, list, str, int, float, bool, NoneType
EVENT_CHARACTERS = MAX_EVENT_TEXT_BYTES // 4


class Attempt(Protocol):
    """What steps need of their handler's context."""

    _blobs: CallBlobs
    _request: Request
    _usage: Usage
    _secrets: set[str]
    _thread: threading.Thread | None

    def _emit(self, kind: str, text: str | None = None, **details: Any) -> None: ...


@dataclass(slots=True, eq=False)
class Said:
    """What a step told viewers. They drop that with its execution, so a replay says it again."""

    passages: list[tuple[str, list[str]]] = field(default_factory=list)
    size: int = 0

    def add(self, kind: str, text: str) -> None:
        is_new = kind == "progress" or not self.passages or self.passages[-1][0] != kind
        self.size += len(text.encode()) + 20 * is_new
        if self.size <= MAX_SAID_BYTES:
            if is_new:
                self.passages.append((kind, []))
            self.passages[-1][1].append(text)

    def as_stored(self) -> list[tuple[str, str]] | None:
        return [(kind, "".join(texts)) for kind, texts in self.passages] or None


@dataclass(slots=True, eq=False)
class Step:
    steps: "Steps"
    label: str  # for people
    name: str  # unique in its call
    given: str | None
    outer: "Step | None"
    arguments: str | None = None
    began_at: float = 0.0
    said: Said = field(default_factory=Said)


_CURRENT: ContextVar[Step | None] = ContextVar("callmesh step", default=None)


class Steps:
    """One execution's."""

    def __init__(self, attempt: Attempt, log: StepLog) -> None:
        self.log = log
        self.finished = {row.name: row for row in log.rows}  # by earlier executions
        self._attempt = attempt
        self._lock = threading.Lock()
        self._uses: dict[tuple[Step | None, str], tuple[int, object]] = {}
        self._doubted: set[tuple[Step | None, str]] = set()  # replayed with other arguments
        self._replays: list[tuple[int, int, asyncio.Future[None]]] = []  # a heap
        self._numbers = itertools.count()
        self._running: set[asyncio.Future[None]] = set()
        self._is_winding_up = False

    def carry_usage(self) -> None:
        """Takes on what this same attempt had spent in a worker that died."""
        request, last = self._attempt._request, self.log.rows[-1]
        if (last.call_id, last.turn) == (request.call_id, request.turn):
            self._attempt._usage = last.usage or {}

    @property
    def current(self) -> Step | None:
        step = _CURRENT.get()
        return step if step and step.steps is self else None

    def note_said(self, kind: str, text: str) -> None:
        step = self.current
        while step is not None:
            step.said.add(kind, text)
            step = step.outer

    # `ctx.step`.

    def take(
        self, name: str, function: Callable[[], Any], returns: Any
    ) -> Coroutine[Any, Any, Any]:
        """It gets its number now, and not when it is awaited."""
        step, value_type = self._declare(name, function, returns, asyncio.current_task())
        return self._take(step, function, value_type)

    def take_in_thread(self, name: str, function: Callable[[], Any], returns: Any) -> Any:
        thread = threading.current_thread()
        # A pool's thread may have been given its work from anywhere, and by any step.
        is_known = thread is self._attempt._thread or self.current is not None
        step, value_type = self._declare(name, function, returns, thread if is_known else object())
        if row := self._find(step):
            stored: Json | Big = row.value_json
            if is_reference(row.value):
                stored = self._on_loop(self._load(step, row))
            return self._replay(step, row, stored, value_type)
        self.log.check_open()
        with self._inside(step):
            if inspect.isawaitable(result := function()):
                result = self._on_loop(_await(result))
        whole, value = self._write(step, result, value_type)
        written = (
            self._on_loop(self._attempt._blobs.saved(whole)) if isinstance(whole, Big) else whole
        )
        self._append(step, written, shape=shape_of(value_type), arguments=step.arguments)
        self.log.wait_in_thread()
        self._show(step, written, value_type)
        return value

    async def _take(
        self, step: Step, function: Callable[[], Any], value_type: ValueType[Any]
    ) -> Any:
        if row := self._find(step):
            await self._wait_for_turn(row)
            return self._replay(step, row, await self._load(step, row), value_type)
        with self._counted(step):
            with self._inside(step):
                if inspect.isawaitable(result := function()):
                    result = await result
            whole, value = self._write(step, result, value_type)
            written = await self._attempt._blobs.saved(whole)
            self._append(step, written, shape=shape_of(value_type), arguments=step.arguments)
            await self.log.wait()
        self._show(step, written, value_type)
        return value

    def _declare(
        self, name: str, function: Callable[[], Any], returns: Any, user: object
    ) -> tuple[Step, ValueType[Any]]:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_ID_LENGTH):
            raise TerminalError(
                f"a step's name must be text of 1 to {MAX_ID_LENGTH} characters, not {name!r:.80}"
            )
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise TerminalError(f"step {name!r} needs a function, such as `lambda: fetch(url)`")
        try:
            shape_of(value_type := type_for(returns))
        except (PydanticUserError, TypeError) as error:
            why = explain(error).partition(". ")[0]
            raise TerminalError(f"the type of step {name!r} cannot be stored: {why}") from None
        with self._lock:
            count, first_user = self._uses.get((self.current, name), (0, user))
            if first_user is not user:
                raise TerminalError(
                    f"two tasks or threads take a step named {name!r}, and after a crash each "
                    f"could get the other's result: give each its own name, such as '{name} 1'"
                )
            self._uses[self.current, name] = count + 1, user
        step = self._new(name, f"{count}", identity_of(function))
        step.arguments = arguments_of(function)
        self._compare_arguments(step, name, is_repeated=count > 0)
        return step, value_type

    def _compare_arguments(self, step: Step, name: str, *, is_repeated: bool) -> None:
        if (row := self.finished.get(step.name)) and row.arguments != step.arguments:
            self._doubted.add((step.outer, name))
            is_repeated |= self._new(name, "1", None).name in self.finished
        if is_repeated and (step.outer, name) in self._doubted:
            raise TerminalError(
                f"the steps named {step.label!r} now come with other arguments than when they "
                "finished, so the code or their order has changed: give each a name of its own"
            )

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self.log.loop).result()

    async def _load(self, step: Step, row: StepRow) -> Json | Big:
        try:
            return await self._attempt._blobs.loaded(row.value_json, f"step {step.label!r}")
        except BlobLost as error:
            raise StepLost(f"the result of step {step.label!r} is lost: {error}") from None

    def _write(self, step: Step, result: Any, value_type: ValueType[Any]) -> tuple[Json | Big, Any]:
        """Also returns the value as a replay would give it."""
        what = f"the result of step {step.label!r}"
        try:
            has_store = self._attempt._blobs.has_store
            written = encode_any_size(value_type, result, what, has_store=has_store)
            value = read_any_size(value_type, written, what)
            if _is_any(value_type) and not _is_plain(result):
                raise BadValue(f"{what} is not plain JSON data, and would come back as that")
        except OverLimit as error:
            raise LimitPassed(str(error)) from None
        except BadValue as error:
            hint = (
                ". Annotate its function's result, or give returns=" if _is_any(value_type) else ""
            )
            raise TerminalError(f"{error}{hint}") from None
        self._note_secrets(written, value_type)
        return written, value

    def _replay(
        self, step: Step, row: StepRow, stored: Json | Big, value_type: ValueType[Any]
    ) -> Any:
        what = "its stored result"
        try:
            if row.shape == shape_of(value_type):
                value = read_any_size(value_type, stored, what)
            else:
                value = read_changed(value_type, Json.of(_data_of(stored)), what)
        except BadValue as error:
            raise changed_code(step.label, f"now has another type, and {error}") from None
        self._note_secrets(stored, value_type)
        self.retell(row, step.label, _masked(row.value_json, value_type))
        return value

    def _note_secrets(self, value: Json | Big, value_type: ValueType[Any]) -> None:
        if fields := value_type.shape.secret_fields:
            add_secrets(self._attempt._secrets, _data_of(value), field_names(fields))

    # For adapters, which name each step themselves, and whose values are plain JSON.

    async def once(
        self,
        label: str,
        name: str,
        given: str | None,
        work: Callable[[], Awaitable[Any]],
        shown: Callable[[Any], Any],
    ) -> Any:
        """`shown` picks the part of the value that viewers get."""
        step = self._new(label, name, given)
        if row := self._find(step):
            value = _data_of(await self._load(step, row))
            self.retell(row, label, Json.of(shown(value)))
            return value
        with self._counted(step):
            with self._inside(step):
                value = await work()
            self._append(step, await self._saved(Json.of(value), step))
            await self.log.wait()
        self.show(label, step.began_at, Json.of(shown(value)))
        return value

    async def _saved(self, value: Json, step: Step) -> Json:
        blobs, what = self._attempt._blobs, f"the result of step {step.label!r}"

        def as_it_is() -> Json:
            check_json(value, what)
            return value

        with _refusing():
            whole = write_any_size(ANY, value.data, what, as_it_is, has_store=blobs.has_store)
        return await blobs.saved(whole)

    def has_finished(self, label: str, name: str) -> bool:
        return self._new(label, name, None).name in self.finished

    def append(self, name: str, value: Json, what: str, **details: Any) -> None:
        """It does not wait for the commit."""
        with _refusing():
            check_json(value, what)
        self.log.append(name, value, usage=self._attempt._usage or None, **details)

    def retell(self, row: StepRow, label: str | None, shown: Json | None) -> None:
        """An earlier call of the same run keeps its own events, so its steps are left out."""
        if row.call_id != self._attempt._request.call_id:
            return
        for kind, text in row.said or ():
            for at in range(0, len(text), EVENT_CHARACTERS):
                self._attempt._emit(kind, text[at : at + EVENT_CHARACTERS])
        if label is not None:
            output = shown and self._preview(shown)
            self._attempt._emit("step", label, output=output, data={"replayed": True})

    def show(self, label: str, began_at: float, shown: Json | None) -> None:
        seconds = round(self.log.loop.time() - began_at, 4)
        self._attempt._emit(
            "step", label, output=shown and self._preview(shown), data={"seconds": seconds}
        )

    def _preview(self, value: Json) -> str:
        """Secrets are hidden before it is cut, as half of one could not be found."""
        if fields := self._attempt._request.secrets:
            value = Json.of(masked(value.data, {*fields.input, *fields.output} - {WHOLE_VALUE}))
        if secrets := self._attempt._secrets:
            value = Json(None, hide(value.text.decode(), secrets).encode())
        return preview(value)

    # The end.

    async def wind_up(self, patience: float) -> None:
        """Steps that run beside one that failed get that long, or the retry would repeat them."""
        self._is_winding_up = True
        if patience and self._running:
            await asyncio.wait(self._running, timeout=patience)
        await self.log.wait()

    # What all steps share.

    def _new(self, label: str, name: str, given: str | None) -> Step:
        outer = self.current
        path = digest(outer.name if outer else "", label.encode(errors="backslashreplace"), name)
        label = clip(label, MAX_ID_LENGTH)
        return Step(self, label, f"{label}/{path}", given, outer)

    def _find(self, step: Step) -> StepRow | None:
        row = self.finished.get(step.name)
        if row is not None and row.given != step.given:
            how = "had another function" if step.arguments else _OTHER_RESULTS
            raise changed_code(step.label, how)
        return row

    @contextmanager
    def _counted(self, step: Step) -> Iterator[None]:
        if self.log.is_closed or (self._is_winding_up and step.outer is None):
            raise asyncio.CancelledError
        ended: asyncio.Future[None] = self.log.loop.create_future()
        self._running.add(ended)
        try:
            yield
        finally:
            self._running.discard(ended)
            ended.set_result(None)

    @contextmanager
    def _inside(self, step: Step) -> Iterator[None]:
        self.log.check_room()
        step.began_at = self.log.loop.time()
        token = _CURRENT.set(step)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def _append(self, step: Step, value: Json, **details: Any) -> None:
        what = f"the result of step {step.label!r}"
        self.append(step.name, value, what, given=step.given, said=step.said.as_stored(), **details)

    def _show(self, step: Step, written: Json, value_type: ValueType[Any]) -> None:
        self.show(step.label, step.began_at, _masked(written, value_type))

    async def _wait_for_turn(self, row: StepRow) -> None:
        turn: asyncio.Future[None] = self.log.loop.create_future()
        if not self._replays:
            self.log.loop.call_soon(self._release_replays)
        heapq.heappush(self._replays, (row.place, next(self._numbers), turn))
        await turn

    def _release_replays(self) -> None:
        if not (turn := heapq.heappop(self._replays)[2]).done():
            turn.set_result(None)
        if self._replays:
            self.log.loop.call_soon(self._release_replays)


def changed_code(label: str, how: str) -> TerminalError:
    return TerminalError(
        f"the code has changed since this call began: its finished step {label!r} {how}. "
        "Start the call afresh, or give a changed step a new name"
    )


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        refusal = LimitPassed if isinstance(error, OverLimit) else TerminalError
        raise refusal(str(error)) from None


def _data_of(value: Json | Big) -> Any:
    return value.data() if isinstance(value, Big) else value.data


def _masked(value: Json, value_type: ValueType[Any]) -> Json:
    secret = value_type.shape.secret_fields
    return Json.of(masked(value.data, field_names(secret))) if secret else value


def _is_any(value_type: ValueType[Any]) -> bool:
    return value_type is type_for(Any)


def _is_plain(value: Any) -> bool:
    return all(type(each) in _JSON_TYPES for each in walk(value))


async def _await(result: Awaitable[Any]) -> Any:
    return await result
