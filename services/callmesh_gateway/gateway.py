"""What the routes share: the index, the client, and the actions that several of them take."""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Literal, NamedTuple, Self, TypeVar

from starlette.exceptions import HTTPException

from callmesh.core.outside import control_record
from callmesh.core.serving.questions import why_closed
from callmesh.errors import SetupError, StoreDown
from callmesh.kafka.encryption import check_ring, check_store
from callmesh.kafka.inspector import CLOCK_MARGIN_SECONDS
from callmesh.operator_client import OperatorClient
from callmesh.protocol.base import NEEDS_FORMAT_2
from callmesh.protocol.big import Big
from callmesh.protocol.json_schema import check_against
from callmesh.protocol.messages import Cancel, Failure, Outcome, Result, Signal, Steering
from callmesh.protocol.priority import Priority
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import RunRow
from callmesh.protocol.secrets import SecretFields
from callmesh.protocol.values import check_id
from callmesh.settings import Settings
from callmesh.views.questions import QuestionView
from callmesh.views.runs import RunView
from callmesh.workflow_context import start_time
from callmesh_gateway.access import User
from callmesh_gateway.actions import Actions, Asker
from callmesh_gateway.backlog import Sampler
from callmesh_gateway.big_values import BigValues
from callmesh_gateway.census import CensusTaker
from callmesh_gateway.feed import Feed, Registry
from callmesh_gateway.index import gaps
from callmesh_gateway.index.database import Database
from callmesh_gateway.index.events import (
    Frame,
    first_event_at,
    is_marked,
    position_before_latest,
    refusal_of,
)
from callmesh_gateway.index.runs import question_of, view_of
from callmesh_gateway.outcomes import SKEW_SECONDS, Outcomes
from callmesh_gateway.sweeper import Sweeper
from callmesh_gateway.viewers import MAX_VIEWERS, Subtree, Viewers
from callmesh_gateway.waiting import on_kafka, until

T = TypeVar("T")

INDEX_KEY_PURPOSE = "gateway index"

_INDEXING_SECONDS = 5.0
_STORING_SECONDS = 60.0
# An agent's events are sent at once, so they can be written before its call's first event is.
_EARLY_EVENT_SECONDS = 5.0
RECENT_EVENTS = 2000


class Terms(NamedTuple):
    """What a call may have besides its input, as in `Client.start`."""

    timeout: float | None = None
    priority: Priority | None = None
    delay: float | None = None
    at: datetime | None = None


_NO_TERMS = Terms()


@dataclass(frozen=True)
class Run:
    """Without a view, its request has been sent, and no worker has accepted it."""

    id: str
    capability: str
    view: RunView | None
    began: float
    refusal: Failure | None = None

    @property
    def root(self) -> str:
        return self.view.row.request.root_id if self.view else self.id

    @property
    def kind(self) -> Literal["agent", "workflow"] | None:
        if self.view is None:
            return None
        return "workflow" if isinstance(self.view.row, RunRow) else "agent"

    @property
    def result(self) -> Result | None:
        if self.refusal:
            return Result.of(self.id, Outcome(failure=self.refusal), 0)
        return self.view.result if self.view else None

    @property
    def has_ended(self) -> bool:
        return self.result is not None

    @property
    def data_key(self) -> str | None:
        return self.view.row.request.data_key if self.view else None

    @property
    def is_erased(self) -> bool:
        return bool(self.view and self.view.row.request.erased)

    @property
    def secrets(self) -> SecretFields:
        return (self.view and self.view.row.request.secrets) or SecretFields()


class Gateway:
    feed: Feed

    def __init__(self, settings: Settings, operator: OperatorClient, database: Database) -> None:
        self.settings = settings
        self.operator = operator
        self.client = operator.client
        self.database = database
        self.inspector = operator.inspector
        self.storage = self.inspector.cluster.clients.storage
        self.big_values = BigValues(self.storage)
        self.registry = Registry()
        self._opened_at = time.time()
        self._loop = asyncio.get_running_loop()
        # Set if the namespace turns out to be encrypted with a ring that this gateway lacks.
        self.fault: asyncio.Future[SetupError] = self._loop.create_future()
        self.viewers = Viewers(database, lambda: self.feed.current_at)
        self.sampler = Sampler(self.inspector.cluster, database, self.registry)
        self.census = CensusTaker(self.inspector)
        self.outcomes = Outcomes(lambda: self.sampler.latest, lambda: self.feed.current_at)
        self.actions = Actions(settings, operator, database, self.outcomes, self.registry.directory)

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings, index: Path) -> AsyncIterator[Self]:
        # The client first, so that a gateway with the wrong ring stops before it deletes the index.
        async with OperatorClient.open(settings) as operator:
            storage = operator.inspector.cluster.clients.storage
            if storage.data_keys:
                with suppress(StoreDown):  # the feed waits for it
                    await on_kafka(lambda: check_store(operator.inspector.directory(), storage))
            key = storage.ring.derive(INDEX_KEY_PURPOSE) if storage.ring else None
            self = cls(settings, operator, Database(index, key))
            self.feed = Feed(self.inspector.cluster, self.database, self._hand_over)
            chores = asyncio.gather(
                self._sample_once_current(),
                self.actions.settle_forever(lambda: self.feed.is_current),
            )
            with closing(self.feed), ExitStack() as stack:
                if storage.bucket:
                    stack.callback(Sweeper(self.inspector).close)
                try:
                    yield self
                finally:
                    chores.cancel()
                    with suppress(asyncio.CancelledError):
                        await chores

    async def _sample_once_current(self) -> None:
        """Before the registry is read, there would seem to be no backlog."""
        await until(lambda: self.feed.is_current, None)
        await self.sampler.sample_forever()

    def _hand_over(self, frames: list[Frame], registry: list[Record]) -> None:
        self._loop.call_soon_threadsafe(self._on_news, frames, registry)

    def _on_news(self, frames: list[Frame], registry: list[Record]) -> None:
        self.viewers.publish(frames)
        self.registry.apply(registry)
        try:
            check_ring(self.registry.directory, self.storage)
        except SetupError as error:
            if not self.fault.done():
                self.fault.set_result(error)

    # Reading.

    async def read(self, query: Callable[[Connection], T]) -> T:
        """In a thread, for what may be slow enough to hold up the streams."""
        return await asyncio.to_thread(lambda: query(self.database.db))

    def offer(self, capability: str) -> Registration:
        if (found := self.registry.directory.find(capability)) is None:
            raise HTTPException(404, f"no service offers {capability}")
        return found

    def progress(self) -> gaps.Progress | None:
        """None unless older records are being indexed."""
        return gaps.progress(self.database.db)

    def why_it_may_lack(self, what: str) -> HTTPException | None:
        """The answer to give in place of 404, if Kafka may have a row that the index does not."""
        if not self.feed.is_current:
            return HTTPException(
                503, f"the index is behind Kafka, and does not have that {what} yet"
            )
        db, events = self.database.db, self.settings.topics.events
        if (progress := self.progress()) and any(g.place.topic != events for g in gaps.every(db)):
            return _still_indexing(progress, what)
        return None

    def knows_every_key(self) -> bool:
        """Whether the index has all the actions of the duplicate window."""
        since, audit = time.time() - self.settings.duplicate_window, self.settings.topics.audit
        unread = (gap for gap in gaps.every(self.database.db) if gap.place.topic == audit)
        return self.feed.is_current and all(gap.time and gap.time < since for gap in unread)

    def run(self, run_id: str, capability: str | None = None) -> Run:
        # Asked first, since the index may become complete just after a look-up has failed.
        progress, doubt = self.progress(), self.why_it_may_lack("run")
        run = self._find(run_id, capability)
        if run and not run.view and progress and run.began < self._opened_at:
            # Only its audit record is indexed. It may have ended long ago, so it is not `pending`.
            raise _still_indexing(progress, "run")
        if run:
            return run
        if doubt:
            raise doubt
        raise HTTPException(404, f"there is no run {run_id}; an ended one is kept for the window")

    def question(self, question_id: str) -> QuestionView:
        doubt = self.why_it_may_lack("question")
        if (view := question_of(self.database.db, question_id)) is None:
            raise doubt or HTTPException(404, why_closed(question_id, None))
        return view

    async def ended(self, run: Run, seconds: float) -> Run:
        """The run once it has ended, or else as it is after that long."""

        def if_ended() -> Run | None:
            latest = self._find(run.id, run.capability)
            return latest if latest and latest.has_ended else None

        return await until(if_ended, seconds) or self._find(run.id, run.capability) or run

    def events(
        self, run: Run, after: int = -1, *, recent: bool = False
    ) -> AsyncGenerator[list[Frame], None]:
        """`recent` bounds the past of a run that continues as new, which nothing else does."""
        if self.viewers.count >= MAX_VIEWERS:
            raise HTTPException(429, f"{MAX_VIEWERS:,} viewers are connected", {"Retry-After": "5"})

        def if_indexed() -> tuple[Subtree, bool] | None:
            is_complete = self.feed.has_begun and self.progress() is None
            # A run that seemed to be pending can turn out to be an old one, of the same key.
            now = run if run.view else self._find(run.id, run.capability) or run
            if not (is_complete or self._has_events_of(now)):
                return None
            since = now.began - CLOCK_MARGIN_SECONDS
            tree = Subtree(now.root, now.id, now.capability, since)
            if recent and now.view and now.view.continued:
                tree.position = position_before_latest(self.database.db, now.root, RECENT_EVENTS)
            return tree, now.has_ended

        return self.viewers.follow_once_indexed(if_indexed, after)

    def _has_events_of(self, run: Run) -> bool:
        """Whether they are all indexed and marked. If not, it asks the feed to do those first."""
        db = self.database.db
        # Without a row, only an event that follows the request shows that the run is a new one.
        since = run.began - (CLOCK_MARGIN_SECONDS if run.view else SKEW_SECONDS)
        latest = run.began + SKEW_SECONDS if run.view else math.inf
        first_at = first_event_at(db, run.root, run.id, since, latest)
        if not self.feed.has_begun or (first_at is None and not run.view):
            return False
        start = since if first_at is None else first_at - _EARLY_EVENT_SECONDS
        if gap := gaps.hiding_events(db, self.settings.topics.events, run.root, start):
            self.feed.wishes.partitions.append(gap.place)
            return False
        if not is_marked(db, run.root):
            self.feed.wishes.trees.append(run.root)
            return False
        return True

    def _began(self, run_id: str) -> dict[str, float]:
        """When each capability's run of that id was accepted, or else asked for."""
        known = self.database.db.execute(
            "SELECT capability, at FROM audit WHERE subject = ?1 AND action = 'start' AND at > ?2 "
            "UNION ALL SELECT capability, started_at FROM runs WHERE id = ?1",
            (run_id, time.time() - self.settings.duplicate_window),
        )
        unread = self.sampler.latest.requests_for(run_id) if self.sampler.latest else []
        return {each.capability: each.sent_at for each in unread} | dict(map(tuple, known))

    def _find(self, run_id: str, capability: str | None) -> Run | None:
        db, began = self.database.db, self._began(run_id)
        names = [name for name in began if capability in (None, name)]
        if len(names) > 1:
            raise HTTPException(409, f"{' and '.join(names)} both have a run {run_id}: name one")
        if not names:
            return None
        name, view = names[0], view_of(db, run_id, names[0])
        refusal = None if view else refusal_of(db, run_id, name, began[name] - SKEW_SECONDS)
        return Run(run_id, name, view, began[name], refusal)

    # Acting.

    async def start(
        self, user: User, capability: str, value: Any, key: str | None, terms: Terms = _NO_TERMS
    ) -> Run:
        offer = self.offer(capability)
        try:
            run_id = uuid.uuid4().hex[:24] if key is None else check_id("an idempotency key", key)
            if run_id in (".", ".."):
                raise ValueError("an idempotency key cannot be only dots, which no URL can hold")
            if start_time(terms.delay, terms.at, time.time()):
                check_format(offer, "a call that is put off")
            is_big = await asyncio.to_thread(self._check_input, offer, value)
        except ValueError as error:
            raise HTTPException(422, str(error)) from None
        # Only among the runs that are indexed. Workers make a key idempotent, and this check only
        # spares callers an ambiguous id, which is no reason to refuse work while the index fills.
        if other := self._began(run_id).keys() - {capability}:
            raise HTTPException(409, f"that key is in use for {min(other)}: choose another")
        needs_store = is_big or self._has_data_keys(offer)
        if needs_store:  # or the run would be recorded, and seem to be pending
            await self.big_values.check_store()
        async with self.actions.attempt(Asker(user, key), "start", capability, run_id) as attempt:
            await self.actions.record(attempt)
            try:
                async with asyncio.timeout(_STORING_SECONDS if needs_store else None):
                    await self.client.start(capability, value, id=run_id, **terms._asdict())
            except TimeoutError:
                why = f"the blob store did not take the input within {_STORING_SECONDS:g} s"
                raise HTTPException(503, why) from None
        # So that whoever is given the id can use it at once.
        found = await until(lambda: self._find(run_id, capability), _INDEXING_SECONDS)
        return found or Run(run_id, capability, None, time.time())

    def _check_input(self, offer: Registration, value: Any) -> bool:
        """Whether it goes to the blob store."""
        written = self.big_values.written(value, "the input")
        check_against(offer.input_schema, value, "the input")
        return isinstance(written, Big)

    def _has_data_keys(self, offer: Registration) -> bool:
        return bool(offer.has_subject and self.storage.data_keys)

    async def steer(
        self,
        asker: Asker,
        action: str,
        run: Run,
        message_for: Callable[[], Steering],
        detail: str | None = None,
    ) -> None:
        """`message_for` may refuse, and so is not asked for a repeat, whose work may be done."""
        async with self.actions.attempt(asker, action, run.capability, run.id, detail) as attempt:
            if attempt.earlier is None:
                if run.is_erased:
                    raise HTTPException(409, f"run {run.id} has been erased")
                message = message_for()
                message.data_key = await self._data_key_of(run)
                if isinstance(message, Signal) and isinstance(message.value, Big):
                    message.value = await self.big_values.saved(message.value, message.data_key)
                record = control_record(self.settings.topics, *self._home_of(run), message)
                await self.actions.send(attempt, record)

    async def _data_key_of(self, run: Run) -> str | None:
        """A message under any other would outlast the run's erasure."""
        if run.view or not (self.storage.data_keys and self.offer(run.capability).has_subject):
            return run.data_key
        await self.big_values.check_store()  # a reader of requests would wait for it
        try:
            return (await on_kafka(self.inspector.locate, run.id, run.capability)).data_key
        except LookupError:
            why = f"the request for run {run.id} is not in Kafka: try again, or start it again"
            raise HTTPException(503, why, {"Retry-After": "5"}) from None

    def _home_of(self, run: Run) -> tuple[str, int]:
        if run.view is not None:
            return run.view.service, run.view.partition
        offer = self.offer(run.capability)
        return offer.service, offer.partition_for(run.id)


def check_format(offer: Registration, what: str) -> None:
    """Before the action is recorded. A worker of the first release would pass over it."""
    if not offer.has_history:
        raise HTTPException(409, f"service {offer.service}: {what} {NEEDS_FORMAT_2}")


def cancellation(run: Run, asker: Asker, reason: str | None = None) -> Cancel:
    why = f"cancelled by {asker.user.name}" + (f": {reason}" if reason else "")
    return Cancel(capability=run.capability, call_id=run.id, reason=why)


def _still_indexing(progress: gaps.Progress, what: str) -> HTTPException:
    return HTTPException(
        503,
        f"older records are still being indexed ({math.floor(progress.done * 100)}% done), "
        f"and that {what} may be among them: try again later",
        {"Retry-After": "5"},
    )
