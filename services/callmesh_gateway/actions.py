"""Takes operators' actions, and records them and their outcomes.

An action with an idempotency key is recorded in the transaction that sends its message. So a second
try that finds the record knows that the message is in Kafka, and one that finds none can send it.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from sqlite3 import Connection
from typing import NoReturn
from weakref import WeakValueDictionary

from callmesh.core.state.directory import Directory
from callmesh.kafka.encryption import check_as_client
from callmesh.kafka.operations import send_atomically
from callmesh.operator_client import OperatorClient
from callmesh.protocol.audit import OUTCOME, ActionTag, Audit, with_tag
from callmesh.protocol.records import Record
from callmesh.settings import Settings
from callmesh_gateway.access import User
from callmesh_gateway.index import actions
from callmesh_gateway.index.actions import Verdict
from callmesh_gateway.index.database import Database
from callmesh_gateway.outcomes import REASON_NOT_KEPT, Action, Outcomes, verdict_of
from callmesh_gateway.waiting import on_kafka, until

log = logging.getLogger("callmesh.gateway")

_INDEXING_SECONDS = 2.0
_MAX_USES = 100  # of one key for one thing, by different tokens
_SETTLE_SECONDS = 2.0
_SETTLED_AT_ONCE = 2000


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
    def recorded_id(self) -> str:
        """Under which the outcome will be found."""
        return self.id if self.is_recorded or self.earlier is None else self.earlier.id or self.id


class Actions:
    def __init__(
        self,
        settings: Settings,
        operator: OperatorClient,
        database: Database,
        outcomes: Outcomes,
        directory: Directory,
    ) -> None:
        self._settings = settings
        self._operator = operator
        self._database = database
        self._outcomes = outcomes
        self._directory = directory
        self._storage = operator.inspector.cluster.clients.storage
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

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
        check_as_client(self._directory, self._storage)
        action_id = uuid.uuid4().hex[:24]
        async with self.lock(f"key {asker.key or action_id}"):
            about = {"capability": capability, "subject": subject}
            earlier = self._earlier(asker, action, capability, subject)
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

    def lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def record(self, attempt: Attempt) -> None:
        """For an action that is sent at every try, as that does no harm."""
        if attempt.earlier is None:
            await self._operator.send(self.record_of(attempt.audit))
            attempt.is_recorded = True

    async def send(self, attempt: Attempt, message: Record) -> None:
        """Records the action, and sends its message with a request for a receipt."""
        # Now, so that a store that is down refuses the action before it is recorded.
        if lacking := self._storage.cipher.keys_to_seal([message.value]):
            await on_kafka(self._storage.cipher.fetch, lacking)
        attempt.audit.receipts = 1
        tag = ActionTag(id=attempt.id, capability=attempt.audit.capability)
        records = [self.record_of(attempt.audit), with_tag(message, tag)]
        if attempt.audit.key is None:  # nobody can try it again, and a transaction is slower
            for record in records:
                await self._operator.send(record)
        else:
            await on_kafka(send_atomically, self._operator.inspector.cluster.clients, [records])
        attempt.is_recorded = True

    async def settle(self, audit: Audit, verdict: Verdict) -> None:
        about = audit.model_dump(include={"id", "by", "capability", "subject"})
        refused, reason = (
            verdict.refused,
            REASON_NOT_KEPT if verdict.is_erasable else verdict.reason,
        )
        outcome = Audit(**about, action=OUTCOME, at=time.time(), refused=refused, detail=reason)
        await self._operator.send(self.record_of(outcome))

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
        before = actions.NEWEST
        while True:
            await asyncio.sleep(_SETTLE_SECONDS)
            if not is_current():  # it may not have read the outcomes that are already there
                continue
            try:
                found, before = await asyncio.to_thread(self._unrecorded, before)
                await asyncio.gather(*(self.settle(*each) for each in found))
            except Exception as error:
                log.warning("outcomes are not being recorded: %s", error)

    def _unrecorded(self, before: int) -> tuple[list[tuple[Audit, Verdict]], int]:
        """One page of the open actions' outcomes, and where the next page begins."""
        db: Connection = self._database.db
        page = actions.newest(db, _SETTLED_AT_ONCE, before, is_open=1)
        found = [(audit, verdict) for _, audit in page if (verdict := verdict_of(db, audit))]
        return found, page[-1].position if len(page) == _SETTLED_AT_ONCE else actions.NEWEST

    def _earlier(
        self, asker: Asker, action: str, capability: str | None, subject: str | None
    ) -> Action | None:
        if asker.key is None:
            return None
        since = time.time() - self._settings.duplicate_window
        db, wanted = self._database.db, {"capability": capability, "subject": subject}
        for each in self._outcomes.newest(db, _MAX_USES, key=asker.key, action=action, **wanted):
            # A request about dead letters names neither, until they have been counted.
            is_same = capability is None or each.subject == subject
            if is_same and each.by == asker.user.name and each.at > since:
                return each
        return None
