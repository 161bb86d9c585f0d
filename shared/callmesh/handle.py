"""Follows and steers one call, for a `Client`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from callmesh.call_blobs import CallBlobs
from callmesh.capability import Capability, as_capability
from callmesh.core import outside
from callmesh.kafka.inspector import Located, events_of
from callmesh.protocol.events import Event
from callmesh.protocol.messages import (
    AnswerTo,
    Cancel,
    Failure,
    Outcome,
    PauseRun,
    QueryRun,
    Signal,
    Steering,
)

if TYPE_CHECKING:
    from callmesh.client import Client

Out = TypeVar("Out")
T = TypeVar("T")

# The service enforces a deadline, and says more about it than we can. This is for when it is down.
_DEADLINE_MARGIN_SECONDS = 2.0
# How long to look for an ended call's last event, which retention may have taken.
_LAST_EVENT_SECONDS = 15.0
# After this, a sweep may have taken a request's data key, so its run's own must be looked up.
# And a keyed workflow's entry forgets in the end where it has sent a run.
_PLACE_KNOWN_SECONDS = 3600.0
# Between two askings of a query: at first, and at most.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 2.0


class Handle(Generic[Out]):
    """A call in the mesh. Get one from `Client.start` or `Client.handle`."""

    def __init__(self, client: "Client", call_id: str, capability: Capability[Any, Out] | None):
        self.id = call_id
        self._client = client
        self._capability = capability
        self._place: Located | None = None
        self._reply: asyncio.Future[Outcome] | None = None
        self._deadline: float | None = None
        self._began: float | None = None
        self._located_at = time.time()
        self._locating = asyncio.Lock()

    async def result(self, *, timeout: float | None = None) -> Out:
        """The output, or `CallFailed`. Past `timeout` seconds, `TimeoutError`: the call goes on."""
        async with nullcontext() if timeout is None else asyncio.timeout(timeout):
            outcome = await self._outcome()
            capability = self._capability or as_capability((await self._locate()).capability)
            blobs = CallBlobs(self._client._storage.blobs, None)
            outcome = await outside.load_output(outcome, blobs, capability._the_output)
        return outside.output_of(capability, self.id, outcome)

    async def events(self) -> AsyncIterator[Event]:
        """What happens in the call's whole tree, from its start until the call ends."""
        place = await self._locate()
        root = place.view.row.request.root_id if place.view else self.id
        is_root = place.view and place.view.row.request.parent is None
        began = place.view.row.accepted_at if place.view and is_root else self._began
        reader = await asyncio.to_thread(self._client._inspector.event_reader, root, began)
        tree, quiet_since = {self.id}, time.monotonic()
        # It is given last, since an agent's events travel apart and can be written after it.
        end: Event | None = None
        try:
            while not (end and reader.caught_up):
                for event in events_of(root, await asyncio.to_thread(reader.poll)):
                    if event.call_id == self.id and event.kind in ("called", "ended"):
                        if end:  # a retried run is called again
                            yield end
                        end = event if event.kind == "ended" else None
                    if event is not end and (event.call_id in tree or event.parent in tree):
                        tree.add(event.call_id)
                        yield event
                self._client._check_open()
                if not (self._has_ended and reader.caught_up):
                    quiet_since = time.monotonic()
                elif time.monotonic() - quiet_since > _LAST_EVENT_SECONDS:
                    break
            if end:
                yield end
        finally:
            await asyncio.to_thread(reader.close)

    async def signal(self, name: str, value: Any = None) -> None:
        """Sends a value to the run's `ctx.receive(name, ...)`."""
        place = await self._locate()
        await self._steer(self._new_signal(place, name, value))

    @overload
    async def ask(
        self, name: str, value: Any, answer_type: type[T], *, timeout: float | None = ...
    ) -> T: ...

    @overload
    async def ask(
        self, name: str, value: Any = ..., answer_type: Any = ..., *, timeout: float | None = ...
    ) -> Any: ...

    async def ask(
        self, name: str, value: Any = None, answer_type: Any = Any, *, timeout: float | None = None
    ) -> Any:
        """Sends a signal, and returns the run's answer to it, or raises `CallFailed`.

        Past `timeout` seconds it raises `TimeoutError`, and the signal still reaches the run.
        """
        async with asyncio.timeout(timeout):
            place = await self._locate()
            signal = self._new_signal(place, name, value)
            signal.answer_to = self._answer_to(place, "an answer to a signal")
            reply = self._client._expect(place.capability, signal.answer_to.id)
            await self._steer(signal)
            outcome = await asyncio.shield(reply)
        return outside.answer_in(outcome, place.capability, self.id, answer_type)

    @overload
    async def query(
        self, name: str | None, answer_type: type[T], *, timeout: float | None = ...
    ) -> T: ...

    @overload
    async def query(
        self, name: str | None = ..., answer_type: Any = ..., *, timeout: float | None = ...
    ) -> Any: ...

    async def query(
        self, name: str | None = None, answer_type: Any = Any, *, timeout: float | None = 30.0
    ) -> Any:
        """What the run's `ctx.on_query(name, ...)` gives now. With no name, a dict of them all.

        It waits for a run that has yet to begin, and past `timeout` raises `TimeoutError`.
        """
        why, pause = "no worker has answered", _FIRST_PAUSE_SECONDS
        try:
            async with asyncio.timeout(timeout):
                place = await self._locate()
                answer_to = self._answer_to(place, "a query")
                query = outside.new_query(place.capability, self.id, name, answer_to)
                while (failure := (reply := await self._put(query)).failure) and failure.retryable:
                    why, pause = failure.message, min(2 * pause, _LONGEST_PAUSE_SECONDS)
                    await asyncio.sleep(pause)
        except TimeoutError:
            raise TimeoutError(f"run {self.id} gave no answer in {timeout:g} s: {why}") from None
        return outside.answer_in(reply, place.capability, self.id, answer_type)

    async def _put(self, query: QueryRun) -> Outcome:
        """Until some reply comes. No partition answers for a keyed run that none has read yet."""
        reply = self._client._expect(query.capability, query.answer_to.id)
        while not reply.done():
            await self._steer(query)
            await asyncio.wait([reply], timeout=_LONGEST_PAUSE_SECONDS)
        return reply.result()

    def _new_signal(self, place: Located, name: str, value: Any) -> Signal:
        has_store = self._client._storage.blobs is not None
        return outside.new_signal(place.capability, self.id, name, value, has_store=has_store)

    def _answer_to(self, place: Located, what: str) -> AnswerTo:
        self._client._check_format(place.capability, what)
        return AnswerTo(id=outside.new_id(), partition=self._client._replies.partition)

    async def cancel(self, reason: str = "cancelled by the caller") -> None:
        """Cancels the call and all below it. A workflow's `finally` blocks still run."""
        place = await self._locate()
        await self._steer(Cancel(capability=place.capability, call_id=self.id, reason=reason))

    async def pause(self) -> None:
        """Stops the run and the runs below it from going on. Calls that are out still end."""
        await self._set_paused(True)

    async def resume(self) -> None:
        await self._set_paused(False)

    async def _set_paused(self, paused: bool) -> None:
        place = await self._locate()
        message = PauseRun(capability=place.capability, call_id=self.id, paused=paused)
        await self._steer(message)

    @property
    def _has_ended(self) -> bool:
        view = self._place.view if self._place else None
        return bool((self._reply and self._reply.done()) or (view and view.row.outcome))

    async def _steer(self, message: Steering) -> None:
        self._client._check_open()
        place = await self._locate(to_steer=True)
        topics, message.data_key = self._client._settings.topics, place.data_key
        await outside.save_value(message, self._client._storage.blobs)
        await self._client._send(
            outside.control_record(topics, place.service, place.partition, message)
        )

    async def _locate(self, *, to_steer: bool = False) -> Located:
        """One at a time, or signals that are sent together could overtake each other."""
        async with self._locating:
            is_old = to_steer and time.time() - self._located_at > _PLACE_KNOWN_SECONDS
            if self._place is None or is_old:
                self._client._check_open()
                self._place, self._located_at = await self._look_up(self._place), time.time()
            return self._place

    async def _look_up(self, known: Located | None) -> Located:
        name = self._capability.name if self._capability else None
        name = known.capability if known else name
        try:
            return await asyncio.to_thread(self._client._inspector.locate, self.id, name)
        except LookupError:
            if known is None or known.data_key:
                raise
            return known  # its workers may be down, and this login unable to read their topics

    async def _outcome(self) -> Outcome:
        if self._reply is None:
            return await self._stored_outcome()
        deadline = self._deadline
        seconds = None if deadline is None else deadline + _DEADLINE_MARGIN_SECONDS - time.time()
        await asyncio.wait([self._reply], timeout=seconds)
        if self._reply.done():
            return self._reply.result()
        return Outcome(
            failure=Failure(kind="timeout", message="no answer came before the deadline")
        )

    async def _stored_outcome(self) -> Outcome:
        was_located, place = self._place is not None, await self._locate()
        view = None if was_located else place.view
        if view and view.row.outcome and not view.is_masked:
            return view.row.outcome
        rows = self._client._inspector.watch(place)
        while True:
            row = await asyncio.to_thread(next, rows)
            if row is not None and row.outcome is not None:
                await asyncio.to_thread(rows.close)
                return row.outcome
            self._client._check_open()
