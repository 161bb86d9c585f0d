"""Calls capabilities from any asyncio program."""

import asyncio
import logging
import random
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeVar, overload

from callmesh.capability import Capability, as_capability
from callmesh.core import outside
from callmesh.core.state.directory import Directory
from callmesh.errors import AnswerRefused, CallFailed, SetupError
from callmesh.handle import Handle
from callmesh.kafka import provision
from callmesh.kafka.clients import Clients
from callmesh.kafka.cluster import Cluster
from callmesh.kafka.encryption import check_as_client, check_ring, check_store
from callmesh.kafka.inspector import Inspector, Located
from callmesh.kafka.reader import BEGINNING, Follower, Reader, read_all
from callmesh.kafka.sender import Sender
from callmesh.protocol.base import NEEDS_FORMAT_2
from callmesh.protocol.big import Big
from callmesh.protocol.headers import ReplyAddress, trace_headers
from callmesh.protocol.messages import (
    Addressed,
    Outcome,
    Reply,
    Request,
    decode_message,
)
from callmesh.protocol.priority import Priority
from callmesh.protocol.records import Headers, Place, Record
from callmesh.protocol.registry import Registration
from callmesh.protocol.retry import Retry
from callmesh.protocol.values import BadValue, check_id
from callmesh.settings import Settings
from callmesh.storage.cipher import sealing_data_key
from callmesh.storage.outage import patiently
from callmesh.views.questions import Question, QuestionView, find_question
from callmesh.workflow_context import DEFAULT_TIMEOUT

log = logging.getLogger("callmesh.client")

In = TypeVar("In")
Out = TypeVar("Out")

_QUEUE_WAIT_SECONDS = 0.05


class Client:
    """Use it as `async with Client() as client`. What is not given comes from `CALLMESH_*`.

    `properties` are librdkafka's, and `oauth_cb`: a function that gives a token, its
    MODULE:FUNCTION, or "msk". A call belongs to the mesh once it is sent: it goes on, retries
    included, if this process stops waiting or dies.
    """

    def __init__(
        self,
        *,
        brokers: str | None = None,
        namespace: str | None = None,
        properties: Mapping[str, object] | None = None,
    ) -> None:
        self._settings = Settings.load(brokers=brokers, namespace=namespace, properties=properties)
        self._directory = Directory()
        self._directory_changed = asyncio.Event()
        # Weak, so that a call whose handle was dropped costs nothing.
        self._waiting: weakref.WeakValueDictionary[tuple[str, str], asyncio.Future[Outcome]] = (
            weakref.WeakValueDictionary()
        )
        self._resources: ExitStack | None = None
        self._broken: Exception | None = None
        self._is_store_checked = False
        self._called: set[str] = set()  # capabilities

    @classmethod
    def _from(cls, settings: Settings) -> Self:
        client = cls(brokers=settings.brokers, namespace=settings.namespace)
        client._settings = settings
        return client

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._broken = None
        abandoned = threading.Event()
        try:
            self._resources = await asyncio.to_thread(self._connect, abandoned)
        except asyncio.CancelledError:
            abandoned.set()  # or Ctrl-C would wait for the thread's last try
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        resources, self._resources = self._resources, None
        self._break(RuntimeError("the client was closed; get the call again with client.handle"))
        if resources is not None:
            await asyncio.to_thread(resources.close)

    @overload
    async def call(
        self,
        capability: Capability[In, Out],
        value: In,
        *,
        id: str | None = ...,
        timeout: float | None = ...,
        retry: Retry | None = ...,
        priority: Priority | None = ...,
        delay: float | None = ...,
        at: datetime | None = ...,
    ) -> Out: ...

    @overload
    async def call(
        self,
        capability: str,
        value: Any,
        *,
        id: str | None = ...,
        timeout: float | None = ...,
        retry: Retry | None = ...,
        priority: Priority | None = ...,
        delay: float | None = ...,
        at: datetime | None = ...,
    ) -> Any: ...

    async def call(
        self,
        capability: Capability[Any, Any] | str,
        value: Any,
        *,
        id: str | None = None,  # noqa: A002
        timeout: float | None = DEFAULT_TIMEOUT,
        retry: Retry | None = None,
        priority: Priority | None = None,
        delay: float | None = None,
        at: datetime | None = None,
    ) -> Any:
        """Starts a call, and returns its output or raises `CallFailed`."""
        typed = as_capability(capability)
        handle = await self.start(
            typed, value, id=id, timeout=timeout, retry=retry, priority=priority, delay=delay, at=at
        )
        return await handle.result()

    @overload
    async def start(
        self,
        capability: Capability[In, Out],
        value: In,
        *,
        id: str | None = ...,
        timeout: float | None = ...,
        retry: Retry | None = ...,
        priority: Priority | None = ...,
        delay: float | None = ...,
        at: datetime | None = ...,
    ) -> Handle[Out]: ...

    @overload
    async def start(
        self,
        capability: str,
        value: Any,
        *,
        id: str | None = ...,
        timeout: float | None = ...,
        retry: Retry | None = ...,
        priority: Priority | None = ...,
        delay: float | None = ...,
        at: datetime | None = ...,
    ) -> Handle[Any]: ...

    async def start(
        self,
        capability: Capability[Any, Any] | str,
        value: Any,
        *,
        id: str | None = None,  # noqa: A002
        timeout: float | None = None,
        retry: Retry | None = None,
        priority: Priority | None = None,
        delay: float | None = None,
        at: datetime | None = None,
    ) -> Handle[Any]:
        """Returns once Kafka has the request. It waits for a capability that nobody offers yet.

        Within the duplicate window, the same `id` gives the first call's outcome, whatever the
        input. `timeout` bounds the whole call, in seconds. `retry` applies to an agent. With
        `delay`, in seconds, or `at`, it begins later, and `timeout` counts from then.
        """
        self._check_open()
        typed, now = as_capability(capability), time.time()
        has_store = self._storage.blobs is not None
        request = outside.new_request(
            typed,
            value,
            id,
            timeout,
            retry,
            now,
            has_store=has_store,
            priority=priority,
            delay=delay,
            at=at,
        )
        server = await self._server_of(request)
        check_as_client(self._directory, self._storage)
        if request.not_before is not None:
            self._check_format(typed.name, "a call that is put off")
        if (server.has_subject and self._has_data_keys) or isinstance(request.input, Big):
            await self._store_for(request, server)
        reply = self._expect(typed.name, request.call_id)
        address = ReplyAddress(
            topic=self._replies.topic,
            partition=self._replies.partition,
            correlation=request.call_id.encode()[:256].hex(),
        )
        record = outside.request_record(self._settings.topics, server, request, address)
        await self._send(record._replace(headers=[*record.headers, *_trace_headers()]))
        handle = Handle(self, request.call_id, typed)
        partition = server.partition_for(request.call_id)
        handle._place = Located(
            server.service, partition, typed.name, request.call_id, data_key=request.data_key
        )
        handle._located_at = now
        handle._reply, handle._deadline = reply, request.deadline
        handle._began = now if id is None else None
        return handle

    @overload
    def handle(self, id: str, capability: Capability[Any, Out]) -> Handle[Out]: ...

    @overload
    def handle(self, id: str, capability: str | None = ...) -> Handle[Any]: ...

    def handle(
        self,
        id: str,  # noqa: A002
        capability: Capability[Any, Any] | str | None = None,
    ) -> Handle[Any]:
        """A call that any process started. Without its capability, the result is plain JSON data.

        The handle's methods raise `LookupError` if there is no such call.
        """
        typed = None if capability is None else as_capability(capability)
        return Handle(self, check_id("an id", id), typed)

    async def questions(self, queue: str | None = None) -> list[Question]:
        """The open questions, oldest first. It reads the services' state topics."""
        self._check_open()
        views = await asyncio.to_thread(self._inspector.questions)
        return [v.question for v in views if v.row.state == "open" and queue in (None, v.row.queue)]

    async def answer(
        self, question: Question | str, value: Any, *, by: str, comment: str | None = None
    ) -> None:
        """Returns once a worker has taken the answer, or raises `AnswerRefused` with the reason.

        An answer that is sent while the workers are down waits for them, even if this does not.
        """
        self._check_open()
        if isinstance(question, str):
            view = await asyncio.to_thread(self._find_question, question)
        else:
            view = question._view
        answer = outside.new_answer(view.row, value, by, comment)
        record, reply = self._prepare_command(view.service, view.partition, answer)
        await self._send(record)
        if failure := (await asyncio.shield(reply)).failure:
            raise AnswerRefused(failure.message)

    @property
    def _has_data_keys(self) -> bool:
        return bool(self._directory.encryption and self._directory.encryption.has_data_keys)

    async def _store_for(self, request: Request, server: Registration) -> None:
        """Its data key and its big input. Until its deadline, it waits for a store that is down."""
        storage, deadline = self._storage, request.deadline
        try:
            async with asyncio.timeout(None if deadline is None else deadline - time.time()):
                if self._has_data_keys and not self._is_store_checked:
                    await patiently(
                        partial(asyncio.to_thread, check_store, self._directory, storage)
                    )
                    self._is_store_checked = True
                if server.has_subject and self._has_data_keys:
                    request.data_key = await storage.new_data_key()
                await outside.save_value(request, storage.blobs)
        except TimeoutError:
            raise CallFailed(
                f"the blob store {self._settings.blobs} did not take it before its deadline",
                capability=request.capability,
                call_id=request.call_id,
                kind="timeout",
                may_have_happened=False,
            ) from None

    def _prepare_command(
        self, service: str, partition: int, message: Addressed
    ) -> tuple[Record, asyncio.Future[Outcome]]:
        address = ReplyAddress(topic=self._replies.topic, partition=self._replies.partition)
        record = outside.control_record(self._settings.topics, service, partition, message, address)
        return record, self._expect(message.capability, message.call_id)

    def _expect(self, capability: str, reply_id: str) -> asyncio.Future[Outcome]:
        self._called.add(capability)
        return self._waiting.setdefault((capability, reply_id), self._loop.create_future())

    def _check_format(self, capability: str, what: str) -> None:
        """A worker of the first release would pass over what it does not know."""
        if (server := self._directory.find(capability)) and not server.has_history:
            raise SetupError(f"service {server.service}: {what} {NEEDS_FORMAT_2}")

    def _find_question(self, question_id: str) -> QuestionView:
        with suppress(AnswerRefused):
            return find_question(self._inspector.questions(), question_id)
        return find_question(self._inspector.questions(closed_too=True), question_id)

    def _connect(self, abandoned: threading.Event) -> ExitStack:
        topics, clients = self._settings.topics, Clients(self._settings)
        cluster, self._storage = Cluster(clients, abandoned), clients.storage
        used = topics.registry, topics.events, topics.client_replies
        found = provision.ensure(cluster, provision.plans_of(self._settings, *used))
        self._inspector = Inspector(cluster)
        # Clients share the topic. Each listens to one partition, from before it sends anything.
        self._replies = random.choice(found[topics.client_replies].places)
        registry = Place(topics.registry, 0)
        starts = cluster.ends([self._replies]) | {registry: BEGINNING}
        for record in read_all(cluster, {registry: BEGINNING}):
            self._directory.apply(record)
            starts[registry] = record.offset + 1
        check_ring(self._directory, self._storage)
        reader = Reader(cluster, starts, wanted=self._is_wanted)
        with ExitStack() as resources:
            follower = Follower(reader, self._on_loop(self._on_records), self._on_loop(self._break))
            resources.callback(follower.close)
            self._sender = resources.enter_context(closing(Sender(clients, linger_ms=0)))
            return resources.pop_all()

    def _is_wanted(self, record: Record) -> bool:
        """Other clients' replies may be under data keys, each of which would have to be fetched."""
        if record.topic != self._replies.topic or sealing_data_key(record.value) is None:
            return True
        call_id = (record.key or b"").decode(errors="replace")
        return any((name, call_id) in self._waiting for name in list(self._called))

    def _on_loop(self, function: Callable[[Any], None]) -> Callable[[Any], None]:
        def from_thread(argument: Any) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(function, argument)

        return from_thread

    def _on_records(self, records: list[Record]) -> None:
        for record in records:
            if record.topic != self._replies.topic:
                if self._directory.apply(record):
                    self._directory_changed.set()
                continue
            with suppress(BadValue):
                reply = decode_message(record.value)
                if isinstance(reply, Reply) and (
                    waiting := self._waiting.pop((reply.capability, reply.call_id), None)
                ):
                    waiting.set_result(reply)

    def _break(self, error: Exception) -> None:
        self._broken = error
        self._directory_changed.set()
        for waiting in list(self._waiting.values()):
            waiting.set_exception(error)
            waiting.exception()  # nobody may be waiting, and that is no fault
        self._waiting.clear()

    def _check_open(self) -> None:
        if self._broken is not None:
            raise self._broken
        if self._resources is None:
            raise RuntimeError("use the client inside `async with Client() as client:`")

    async def _server_of(self, request: Request) -> Registration:
        if server := self._directory.find(request.capability):
            return server
        seconds = None if request.deadline is None else request.deadline - time.time()
        try:
            async with asyncio.timeout(seconds):
                while (server := self._directory.find(request.capability)) is None:
                    if self._directory.note_unserved(request.capability):
                        log.warning("waiting: %s", self._directory.hint(request.capability))
                    self._directory_changed.clear()
                    await self._directory_changed.wait()
                    self._check_open()
        except TimeoutError:
            raise CallFailed(
                f"no service offers it in namespace {self._settings.namespace}"
                + self._directory.suggestion(request.capability),
                capability=request.capability,
                call_id=request.call_id,
                kind="timeout",
                may_have_happened=False,
            ) from None
        return server

    async def _send(self, record: Record) -> None:
        await self._storage.fetch_keys(self._storage.cipher.keys_to_seal([record.value]))
        report: asyncio.Future[Exception | None] = self._loop.create_future()
        # A full queue empties within the producer's timeout.
        while not self._sender.send(record, self._on_loop(partial(_settle, report))):  # noqa: ASYNC110
            await asyncio.sleep(_QUEUE_WAIT_SECONDS)
        if error := await report:
            raise error


def _settle(future: asyncio.Future[Any], result: object) -> None:
    if not future.done():
        future.set_result(result)


def _trace_headers() -> Headers:
    """Continues the program's own trace, if it uses OpenTelemetry."""
    trace = sys.modules.get("opentelemetry.trace")
    span = trace and trace.get_current_span().get_span_context()
    if not (span and span.is_valid):
        return []
    return trace_headers(f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}")
