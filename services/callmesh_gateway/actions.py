"""Takes operators' actions: each is recorded before it is sent, and sent once for each key."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from sqlite3 import Connection
from typing import NoReturn
from weakref import WeakValueDictionary

from callmesh.errors import BrokerUnreachable, SetupError
from callmesh.operator_client import OperatorClient
from callmesh.protocol.audit import OUTCOME, ActionTag, Audit
from callmesh.protocol.records import Record
from callmesh.settings import Settings
from callmesh_gateway.access import User
from callmesh_gateway.index import actions
from callmesh_gateway.index.actions import Verdict
from callmesh_gateway.index.database import Database
from callmesh_gateway.outcomes import Action, Outcomes, verdict_of
from callmesh_gateway.waiting import until

_INDEXING_SECONDS = 2.0
_SETTLE_SECONDS = 2.0
_SETTLED_AT_ONCE = 2000
_NEWEST = 2**62


@dataclass(frozen=True)
class Asker:
    """`key` is the same for each try at one action."""

    user: User
    key: str | None = None


@dataclass
class Attempt:
    """`earlier` is the action that an earlier try with this key has recorded."""

    id: str
    audit: Audit
    earlier: Action | None
    is_recorded: bool = False

    @property
    def is_repeat(self) -> bool:
        """If not, it must be sent. One that never reached a worker goes again, under its id."""
        return self.earlier is not None and self.earlier.state != "unknown"

    @property
    def tag(self) -> ActionTag:
        return ActionTag(id=self.id, capability=self.audit.capability)


class Actions:
    def __init__(
        self, settings: Settings, operator: OperatorClient, database: Database, outcomes: Outcomes
    ) -> None:
        self._settings = settings
        self._operator = operator
        self._database = database
        self._outcomes = outcomes
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def attempt(
        self,
        asker: Asker,
        action: str,
        capability: str | None = None,
        subject: str | None = None,
        detail: str | None = None,
    ) -> AsyncIterator[Attempt]:
        """Tries with one key take turns, and each ends only once the next would find its record."""
        new_id = uuid.uuid4().hex[:24]
        async with self.turn(f"key {asker.key or new_id}"):
            about = {"capability": capability, "subject": subject}
            earlier = self._earlier(asker, action, about)
            action_id = (earlier and earlier.id) or new_id
            audit = Audit(
                **about,
                at=time.time(),
                by=asker.user.name,
                action=action,
                detail=detail,
                id=action_id,
                key=asker.key,
            )
            attempt = Attempt(action_id, audit, earlier)
            try:
                yield attempt
            finally:
                if attempt.is_recorded and asker.key:
                    await until(lambda: self.find(action_id), _INDEXING_SECONDS)

    def turn(self, name: str) -> asyncio.Lock:
        return self._turns.setdefault(name, asyncio.Lock())

    async def record(self, attempt: Attempt, receipts: int | None = None) -> None:
        if attempt.earlier is None:
            attempt.audit.receipts = receipts
            await self._operator.send(self.record_of(attempt.audit))
            attempt.is_recorded = True

    async def settle(self, audit: Audit, verdict: Verdict) -> None:
        changes = {"action": OUTCOME, "at": time.time(), "key": None, "receipts": None}
        changes |= {"refused": verdict.refused, "detail": verdict.reason}
        await self._operator.send(self.record_of(audit.model_copy(update=changes)))

    def record_of(self, audit: Audit) -> Record:
        return Record(self._settings.topics.audit, 0, None, audit.encode())

    def find(self, action_id: str) -> Action | None:
        return next(iter(self._outcomes.newest(self._database.db, 1, id=action_id)), None)

    async def outcome(self, action_id: str, seconds: float) -> Action | None:
        """The action once it is no longer pending, or else as it is after that long."""

        def if_settled() -> Action | None:
            action = self.find(action_id)
            return action if action and action.state != "pending" else None

        return await until(if_settled, seconds) or self.find(action_id)

    async def settle_forever(self, is_current: Callable[[], bool]) -> NoReturn:
        """Copies outcomes to the audit topic, which outlasts the receipts and rows."""
        before = _NEWEST
        while True:
            await asyncio.sleep(_SETTLE_SECONDS)
            if is_current():  # or another gateway may have done it
                found, before = await asyncio.to_thread(self._unrecorded, before)
                with suppress(BrokerUnreachable, SetupError):
                    await asyncio.gather(*(self.settle(*each) for each in found))

    def _unrecorded(self, before: int) -> tuple[list[tuple[Audit, Verdict]], int]:
        """One page of the open actions' outcomes, and where the next page begins."""
        db: Connection = self._database.db
        page = actions.newest(db, _SETTLED_AT_ONCE, before, is_open=1)
        found = [(audit, verdict) for _, audit in page if (verdict := verdict_of(db, audit))]
        return found, page[-1].position if len(page) == _SETTLED_AT_ONCE else _NEWEST

    def _earlier(self, asker: Asker, action: str, about: dict[str, str | None]) -> Action | None:
        if asker.key is None:
            return None
        since = time.time() - self._settings.duplicate_window
        found = self._outcomes.newest(self._database.db, 20, key=asker.key, action=action, **about)
        return next((a for a in found if a.by == asker.user.name and a.at > since), None)
