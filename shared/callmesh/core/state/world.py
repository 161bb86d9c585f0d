"""What all parts of one worker's core share."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from callmesh.core.state.ages import Ages
from callmesh.core.state.batch import AT_ONCE, BatchSize
from callmesh.core.state.directory import Directory
from callmesh.core.state.early_jobs import EarlyJobs
from callmesh.core.state.effects import Effects
from callmesh.core.state.observations import Countable, Counted, Notice, Observation
from callmesh.core.state.table import Table
from callmesh.core.state.tenants import Tenants
from callmesh.core.state.timers import TimerId, Timers
from callmesh.core.state.transfers import Transfers
from callmesh.core.state.turns import Holds
from callmesh.protocol.audit import RECEIPT, ActionTag, tag_of
from callmesh.protocol.base import Usage
from callmesh.protocol.erasure import data_key_of
from callmesh.protocol.events import Draft, draft_event, event_records
from callmesh.protocol.letters import DeadLetter, FailedCall
from callmesh.protocol.limits import (
    MAX_ERROR_BYTES,
    MAX_LETTER_BYTES,
    MAX_PREVIEW_BYTES,
    MAX_VALUE_BYTES,
)
from callmesh.protocol.messages import AgentEvent, Attempted, Failure, Request, secret_fields_in
from callmesh.protocol.names import Topics, digest
from callmesh.protocol.records import Record
from callmesh.protocol.registry import entry_partition
from callmesh.protocol.secrets import SecretFields, joined
from callmesh.protocol.values import Json, clip, preview
from callmesh.service import Service
from callmesh.settings import DEFAULT_WINDOW

# Nearly all events. Their size is estimated, so that they can be encoded together later.
_OF_KNOWN_SIZE = "called", "started", "ended"
_EVENT_BYTES = 500
_MAX_ERASED_REMEMBERED = 10_000


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What the host found out about the cluster, and the settings that the core needs."""

    topics: Topics
    partitions: int
    first_partitions: int | None = None  # if the service has been resized
    event_partitions: int
    worker_id: str
    input_topic_ids: Mapping[str, str] = field(default_factory=dict)
    max_letter_bytes: int = MAX_LETTER_BYTES
    duplicate_window: float = DEFAULT_WINDOW
    outside_reply_topics: tuple[str, ...] = ()
    max_runs_in_memory: int = 10_000  # that only wait, and whose code is kept
    # Of one capability's work that waits on a worker's disk: see `node/backpressure.py`.
    overflow_at: int = 50_000
    max_queued: int = 1_000_000
    agent_queue: int = 256  # in memory, for each agent; more if it runs more at once
    max_deferred: int = 10_000
    max_shares: int = 10_000  # that take turns in one line on disk
    max_read_ahead: int = 100_000  # records of one topic: see `node/new_work.py`
    max_ahead_characters: int = 3500  # in an offset's metadata, of which Kafka allows 4,096
    sweep_after: int = 5000  # records of a state topic, at the least
    lease_ticks: int = 5  # see `agents/leases.py`; with 0, a handler ends with its partition
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    # In early requests' digests, so that nobody can test guesses at a secret input against one.
    salt: str = field(default="", repr=False)
    has_store: bool = False  # for blobs
    # With encryption: digests a purpose and a text under the ring.
    ring_digest: Callable[[str, str], str] | None = None
    has_plain_ids: bool = True  # runs may have been named before encryption was turned on

    @property
    def can_erase(self) -> bool:
        return self.has_store and self.ring_digest is not None

    def keyed(self, purpose: str, text: str) -> str:
        """For what is digested from a user's text, and then stays visible."""
        return self.ring_digest(purpose, text) if self.ring_digest else text

    def entry_of(self, keyed_workflow: str) -> int:
        return entry_partition(keyed_workflow, self.first_partitions or self.partitions)

    def may_reply_to(self, topic: str) -> bool:
        return self.topics.is_reply_topic(topic) or any(
            fnmatchcase(topic, pattern) for pattern in self.outside_reply_topics
        )


class World:
    def __init__(
        self, service: Service, layout: Layout, table: Table, directory: Directory, size: BatchSize
    ):
        self.service = service
        self.layout = layout
        self.topics = layout.topics
        self.table = table
        self.directory = directory
        self.timers = Timers()
        # For what is on disk. A million can be due at once, so they take turns with new work.
        self.chores = Timers()
        # For what goes on while the worker has no partition, or its batch is full.
        self.handler_timers = Timers()
        self.holds = Holds()
        # With a capability and a call's id, whose request may be waiting for its turn in Kafka.
        self.on_early_message: Callable[[str, str], None] = lambda *_: None
        self.tenants = Tenants(service, self.timers, self.holds)
        self.effects = Effects()
        self.ages = Ages()
        self.deferring: set[int] = set()  # the partitions that may have deferred requests
        self.is_serving = False
        self.recoveries = 0
        self.now = 0.0
        self.cause = ""  # where the input being handled came from: a topic, timers or a restore
        self.batch = 0
        self._size = size
        self.early_jobs = EarlyJobs()
        self.awaiting_commit: deque[tuple[int, Callable[[], None]]] = deque()
        self.transfers = Transfers(self.timers, lambda each: self.effects.transfers.append(each))
        # The latest. A record under one of them may have been decrypted already.
        self.erased: dict[str, None] = {}
        self._data_keys_made = itertools.count()

    @property
    def is_batch_full(self) -> bool:
        return self._size.is_full(self.effects)

    @property
    def has_leases(self) -> bool:
        """In format 1, a worker may lack the right to send them, and its peers may refuse them."""
        return self.table.has_history and self.layout.lease_ticks > 0

    @property
    def owned_part(self) -> float:
        """Of the service's partitions, and so of each of its rates."""
        return len(self.table.partitions) / self.layout.partitions

    @property
    def life(self) -> str:
        """Names this worker from its last recovery to its next."""
        return f"{self.layout.worker_id}.{self.recoveries}"

    def is_own(self, life: str) -> bool:
        return life.rpartition(".")[0] == self.layout.worker_id

    def was_outlived(self, life: str) -> bool:
        """Whether that life is known to have ended in a recovery, and not in a death."""
        return life in self.directory.outlived or (self.is_own(life) and life != self.life)

    def pace(self, timer: TimerId, action: Callable[[], object]) -> None:
        """Runs `action` now, or first thing in the next batch if this one is full."""
        if self.is_batch_full:
            self.timers.set(timer, AT_ONCE, action)
        else:
            action()

    def after_commit(self, action: Callable[[], None]) -> None:
        """Runs `action` once everything written so far is committed."""
        self.awaiting_commit.append((self.batch, action))
        self.effects.commit_soon = True

    def hold_until_commit(self, value: Json) -> None:
        """Counts it towards the batch, as it would if a record held it.

        A bigger one is counted by `called` or `ended`.
        """
        self._size.record_bytes += min(len(value.text), MAX_PREVIEW_BYTES)

    def new_data_key(self) -> str:
        return digest(self.layout.salt, self.layout.worker_id, next(self._data_keys_made))

    def note_erased(self, data_key: str) -> None:
        if data_key not in self.erased:
            self.erased[data_key] = None
            self.effects.erased.append(data_key)
        if len(self.erased) > _MAX_ERASED_REMEMBERED:
            del self.erased[next(iter(self.erased))]

    def count(self, what: Countable, capability: str | None) -> None:
        self.observe(Counted(what, capability))

    def observe(self, observation: Observation) -> None:
        self.effects.observations.append(observation)

    def secret_fields_of(self, capability: str, known: SecretFields | None) -> SecretFields | None:
        """Whoever sent a value may have had no type for it. The service that takes it has one."""
        if own := self.service._definition(capability):
            served = own.capability._secrets
        else:
            served = server.secrets if (server := self.directory.find(capability)) else None
        return known if served is None else joined(known, served)

    def event(self, kind: str, request: Request, *, eager: bool = False, **details: Any) -> None:
        event = draft_event(request, kind, self.service.name, self.now, **details)
        if eager:
            self.effects.eager_drafts.append(event)
        elif kind in _OF_KNOWN_SIZE and "failure" not in event:
            self.effects.drafts.append(event)
            shown = event.get("input") or event.get("output") or ""
            # A quote in the preview is escaped again, and so doubled.
            self._size.record_bytes += _EVENT_BYTES + 2 * len(shown)
        else:
            self.write_events()
            (record,) = self._records_of([event])
            self.effects.events.append(record)
            self._size.record_bytes += record.size

    def called(
        self,
        request: Request,
        value: Json,
        *,
        eager: bool = False,
        previewed: bool = True,
        whole: bool = True,
    ) -> None:
        self.event("called", request, eager=eager, input=preview(value) if previewed else None)
        if len(value.text) > MAX_PREVIEW_BYTES:
            self._size.record_bytes += _EVENT_BYTES + len(value.text)
            if previewed and whole:
                self._show_whole("input", request, value, eager)

    def ended(
        self,
        request: Request,
        output: Json | None,
        failure: Failure | None,
        usage: Usage,
        *,
        eager: bool = False,
    ) -> None:
        if output and len(output.text) > MAX_PREVIEW_BYTES:
            self._size.record_bytes += _EVENT_BYTES + len(output.text)
            self._show_whole("output", request, output, eager)
        shown = output and preview(output)
        self.event(
            "ended", request, eager=eager, output=shown, failure=failure, usage=usage or None
        )

    def _show_whole(self, kind: str, request: Request, value: Json, eager: bool) -> None:
        """In an event of its own, so that a viewer can leave it in Kafka until someone asks."""
        if len(value.text) <= MAX_VALUE_BYTES:  # redaction can lengthen it
            event = draft_event(request, kind, self.service.name, self.now, data=value.data)
            (self.effects.eager_drafts if eager else self.effects.drafts).append(event)

    def acknowledge(
        self,
        tag: ActionTag | None,
        refusal: str | None = None,
        letter_id: str | None = None,
        data_key: str | None = None,
    ) -> None:
        """Says that an operator's message was taken, or why not. It is in no run's tree."""
        if tag is not None:
            about = Request(capability=tag.capability or RECEIPT, call_id=tag.id, data_key=data_key)
            text = refusal and clip(refusal, MAX_ERROR_BYTES)
            self.event(RECEIPT, about, text=text, data={"part": tag.part, "letter": letter_id})
            self.effects.commit_soon = True

    def relay(
        self, request: Request, attempt: Attempted, service: str, events: list[AgentEvent]
    ) -> None:
        """Writes the events of a handler that began early, in the transaction."""
        for each in events:
            event = _draft_of(each, request, service)
            event["capability"], event["attempt"] = attempt.capability, attempt.attempt
            self.effects.drafts.append(event)
            self._size.record_bytes += _EVENT_BYTES + 4 * len(each.text or "")

    def publish(self, request: Request, events: list[AgentEvent]) -> None:
        """Sends them at once instead."""
        self.effects.eager_drafts += [_draft_of(e, request, self.service.name) for e in events]

    def write_events(self) -> None:
        effects = self.effects
        if effects.drafts:
            effects.events += self._records_of(effects.drafts)
            effects.drafts = []
        if effects.eager_drafts:
            effects.eager_events += self._records_of(effects.eager_drafts)
            effects.eager_drafts = []

    def _records_of(self, events: list[Draft]) -> list[Record]:
        return event_records(events, self.topics, self.layout.event_partitions, self.layout.secrets)

    def reject_record(
        self, record: Record, failure: Failure, capability: str | None, secret_fields: list[str]
    ) -> None:
        """Dead-letters a record that cannot be acted on."""
        letter = DeadLetter(
            id=digest(
                self.service.name,
                capability,
                *(record.topic, record.partition, record.offset, record.timestamp),
                *([record.key] if record.offset < 0 else []),
            ),
            at=self.now,
            service=self.service.name,
            capability=capability,
            failure=failure.without(self.layout.secrets),
            secret_fields=secret_fields or None,
            topic=record.topic,
            partition=record.partition,
            offset=record.offset if record.offset >= 0 else None,
        )
        self._post(letter, record, None)
        data_key = data_key_of(record.value)
        self.acknowledge(tag_of(record), letter.failure.message, letter.id, data_key)

    def give_up(
        self,
        request: Request,
        failure: Failure,
        call: FailedCall,
        sent: Record,
        traceback: str | None = None,
    ) -> str:
        """Dead-letters a call that has failed for good, and returns the letter's id."""
        letter = DeadLetter(
            id=digest(request.capability, request.call_id, request.turn, self.now),
            at=self.now,
            service=self.service.name,
            capability=request.capability,
            failure=failure,
            traceback=traceback,
            secret_fields=secret_fields_in(request) or None,
            topic=sent.topic or None,
            partition=sent.partition,
            call=call,
        )
        self._post(letter, sent, request)
        return letter.id

    def _post(self, letter: DeadLetter, original: Record, about: Request | None) -> None:
        self.count("dead_letters", letter.capability)
        self.effects.warnings.append(notice_of(letter, about))
        record = letter.record(self.topics.dlq, original, self.layout.max_letter_bytes)
        self.effects.records.append(record)


def notice_of(letter: DeadLetter, about: Request | None = None) -> Notice:
    return Notice(f"dead letter {letter.id}", about, quoting=f": {letter.failure.message}")


def _draft_of(event: AgentEvent, request: Request, service: str) -> Draft:
    details = {"execution": event.execution, "sequence": event.sequence, "text": event.text}
    return draft_event(request, event.kind, service, event.at, **details)
