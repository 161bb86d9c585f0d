"""The test kit's front: some services, a fake clock, and what they wrote."""

import asyncio
import inspect
import itertools
import json
import os
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import Any, Self, TypeVar

from pydantic_core import to_json

from callmesh.agent_context import AgentContext
from callmesh.capability import Capability, as_capability
from callmesh.core import outside
from callmesh.core.state.directory import Directory
from callmesh.core.workflow.loop import RunLoop
from callmesh.definitions import AgentDefinition, Resource, Topic
from callmesh.errors import AnswerRefused
from callmesh.protocol.blobs import is_reference, reference_in
from callmesh.protocol.budget import Reserve
from callmesh.protocol.events import SIDE_KINDS, Event
from callmesh.protocol.framing import frame_in
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.letters import DEAD_LETTER_HEADER, DeadLetter
from callmesh.protocol.messages import (
    Addressed,
    Release,
    Reply,
    Request,
    decode_message,
)
from callmesh.protocol.priority import Priority
from callmesh.protocol.records import Record
from callmesh.protocol.registry import Registration
from callmesh.protocol.retry import Retry
from callmesh.protocol.values import BadValue
from callmesh.runtime.resources import Resources, open_resources
from callmesh.service import Service
from callmesh.testing.blobs import MemoryBlobs
from callmesh.testing.handles import MeshHandle, MeshSchedule, Stalled
from callmesh.testing.host import MemoryHost
from callmesh.testing.log import MemoryLog
from callmesh.testing.worker import MemoryWorker
from callmesh.views.questions import Question, all_questions
from callmesh.views.runs import RunView, open_work

In = TypeVar("In")
Out = TypeVar("Out")

_NAMESPACE = "callmesh"
_PARTITIONS = 2
_REAL_TICK_SECONDS = 0.05
_MAX_CLOCK_JUMPS = 200_000
_UNWIND_SECONDS = 5.0


class Mesh:
    """One worker for each service, in this process.

    While a test waits for a result, the clock jumps to the next timer whenever everything is
    waiting. Workflows and stand-ins live on that clock. A service's own agents do real I/O, so
    they take real time, and the clock keeps pace with them.

    `resources` replaces what lifespans would yield. With `always_replay`, a run is rebuilt from
    its journal at every step, so code that is not deterministic parks it at once. With
    `always_crash`, a worker loses its memory after every journal entry and every step of an agent,
    and starts from its table. If `CALLMESH_BLOBS` is set, to anything, values can be big, and are
    kept in memory.
    """

    def __init__(
        self,
        *services: Service,
        resources: Mapping[Resource[Any], Any] | None = None,
        always_replay: bool = False,
        always_crash: bool = False,
    ) -> None:
        self._services = {service.name: service for service in services}
        if len(self._services) != len(services):
            raise ValueError("two of these services have the same name")
        self._given = resources or {}
        # A worker that the kit has crashed is known to be dead, so nobody waits for its leases.
        self._options: dict[str, Any] = {"lease_ticks": 0}
        self._options |= {"max_runs_in_memory": 0} if always_replay else {}
        self._always_crash = always_crash
        self._log = MemoryLog(_NAMESPACE, _PARTITIONS)
        self._log.blobs = MemoryBlobs() if os.environ.get("CALLMESH_BLOBS") else None
        self._fake_loop = RunLoop()
        self._stand_ins: dict[str, Service] = {}
        self._resources: dict[str, Resources] = {}
        self._workers: dict[str, MemoryWorker] = {}
        self._unwinding: list[asyncio.Task[Any]] = []
        self._numbers = itertools.count(1)
        self._news: asyncio.Future[None] | None = None  # that a handler waits for its worker
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            for service in self._services.values():
                await self._open(stack, service)
                self._launch(service)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        for name in list(self._workers):
            self._crash(name)
        self._fake_loop.close()
        if self._unwinding:
            await asyncio.wait(self._unwinding, timeout=_UNWIND_SECONDS)
        await self._stack.aclose()

    # Arranging.

    def replace(
        self,
        capability: Capability[In, Out],
        handler: Callable[[AgentContext, In], Any],
        *,
        attempt_timeout: float | None = None,
        reserve: Reserve | None = None,
    ) -> None:
        """From now on, `handler` serves the capability. It can be `async`, and can raise.

        It keeps the `approval` of the handler that it replaces, and its `reserve` unless given one.
        """
        definitions = (each._definition(capability.name) for each in self._services.values())
        real = next(filter(None, definitions), None)
        if reserve is None and isinstance(real, AgentDefinition):
            reserve = real.reserve

        async def stand_in(ctx: AgentContext, value: In) -> Any:
            result = handler(ctx, value)
            return await result if inspect.isawaitable(result) else result

        service = Service(f"stand-in-{next(self._numbers)}")
        service.agent(
            capability,
            concurrency=10_000,
            attempt_timeout=attempt_timeout,
            reserve=reserve,
            approval=real.approval if real else None,
        )(stand_in)
        self._stand_ins[capability.name] = service
        self._launch(service, self._fake_loop)

    async def restart(self, service: Service) -> None:
        """Kills the worker of that name, and starts `service`, which may be newer code."""
        self._crash(service.name)
        await self._open(self._stack, service)
        self._services[service.name] = service
        self._launch(service)

    # Acting.

    async def call(
        self,
        capability: Capability[In, Out],
        value: In,
        *,
        id: str | None = None,  # noqa: A002
        timeout: float | None = None,
        retry: Retry | None = None,
        priority: Priority | None = None,
        delay: float | None = None,
        at: datetime | None = None,
    ) -> Out:
        handle = await self.start(
            capability,
            value,
            id=id,
            timeout=timeout,
            retry=retry,
            priority=priority,
            delay=delay,
            at=at,
        )
        return await handle.result()

    async def start(
        self,
        capability: Capability[In, Out],
        value: In,
        *,
        id: str | None = None,  # noqa: A002
        timeout: float | None = None,
        retry: Retry | None = None,
        priority: Priority | None = None,
        delay: float | None = None,
        at: datetime | None = None,
    ) -> MeshHandle[Out]:
        """Sends the call. Nothing runs until the test waits for a result, or advances."""
        capability = as_capability(capability)
        call_id = f"call-{next(self._numbers)}" if id is None else id
        now, blobs = self._log.now, self._log.blobs
        request = outside.new_request(
            capability,
            value,
            call_id,
            timeout,
            retry,
            now,
            has_store=blobs is not None,
            priority=priority,
            delay=delay,
            at=at,
        )
        await outside.save_value(request, blobs)
        server = self._server(capability.name)
        # A partition of its own, where only this handle's replies arrive.
        address = ReplyAddress(topic=self._log.topics.client_replies, partition=next(self._numbers))
        self._log.append([outside.request_record(self._log.topics, server, request, address)])
        return MeshHandle(self, capability, call_id, server, address)

    def produce(
        self,
        topic: Topic | str,
        value: Any,
        *,
        key: bytes | None = None,
        headers: Mapping[str, bytes] | None = None,
    ) -> None:
        """Puts a record on an input topic: bytes as they are, and anything else as JSON."""
        encoded = value if isinstance(value, bytes) else to_json(value)
        if isinstance(topic, Topic) and topic.format and frame_in(encoded):
            raise ValueError("the test kit has no Schema Registry: produce the value itself")
        self._log.append([Record(_resolve(topic), None, key, encoded, [*(headers or {}).items()])])

    def redrive(self, letter: DeadLetter) -> None:
        """Resumes the held call that left this letter."""
        call = letter.call
        if call is None or not call.held or call.run_partition is None or not letter.capability:
            raise ValueError(f"dead letter {letter.id} is not about a held call")
        release = Release(
            capability=letter.capability,
            call_id=call.call_id,
            letter_id=letter.id,
            action="redrive",
        )
        self._control(letter.service, call.run_partition, release)

    async def answer(
        self, question: Question, value: Any, *, by: str = "tester", comment: str | None = None
    ) -> None:
        """Raises `AnswerRefused`, as a client would."""
        view = question._view
        answer = outside.new_answer(view.row, value, by, comment)
        if failure := (await self._command(view.service, view.partition, answer)).failure:
            raise AnswerRefused(failure.message)

    async def advance(self, seconds: float = 0.0) -> None:
        """Lets that much time pass, with all that happens in it."""
        until = self._log.now + seconds
        await self._run(lambda: False, until)
        self._log.now = max(self._log.now, until)

    # Observing.

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._log.now, UTC)

    def read(self, topic: Topic | str) -> list[Any]:
        """The JSON values on a topic, such as a workflow's results, oldest first."""
        return [json.loads(record.value or b"null") for record in self._log.read(_resolve(topic))]

    async def questions(self, queue: str | None = None) -> list[Question]:
        """Runs what is ready, and then gives the open questions, oldest first."""
        await self.advance()
        views = [view for table in self._tables() for view in all_questions(*table)]
        views.sort(key=lambda view: view.row.asked_at)
        return [v.question for v in views if v.row.state == "open" and queue in (None, v.row.queue)]

    async def schedule(self, name: str) -> MeshSchedule:
        """One that a service has declared. It fires as the clock advances."""
        await self.advance()
        return MeshSchedule(self, name)

    def requests(self, capability: Capability[In, Any]) -> list[In]:
        """The input of each request for the capability, retries included."""
        made = [(place - 0.5, request) for place, request in self._log.stayed]
        for place, record in enumerate(self._log.in_order):
            _, lane = self._log.topics.split(record.topic) or (None, None)
            if lane in ("requests", "control") and isinstance(sent := _message(record), Request):
                made.append((place, sent))
        inputs = {  # by attempt, because a request may be passed on
            (request.call_id, request.turn): request.input_json
            for _, request in sorted(made, key=lambda each: each[0])
            if request.capability == capability.name
        }
        blobs = self._log.blobs
        return [
            capability._decode_input(
                blobs.read(reference_in(each.data)) if blobs and is_reference(each.data) else each
            )
            for each in inputs.values()
        ]

    @property
    def dead_letters(self) -> list[DeadLetter]:
        headers = (r.header(DEAD_LETTER_HEADER) for r in self._log.read(self._log.topics.dlq))
        return [DeadLetter.model_validate_json(header) for header in headers if header]

    @property
    def events(self) -> list[Event]:
        records = self._log.read(self._log.topics.events)
        events = (Event.model_validate_json(record.value or b"") for record in records)
        return [event for event in events if event.kind not in SIDE_KINDS]

    # Workers.

    async def _open(self, stack: AsyncExitStack, service: Service) -> None:
        opened = open_resources(service, self._given)
        self._resources[service.name] = await stack.enter_async_context(opened)

    def _launch(
        self, service: Service, fake_loop: RunLoop | None = None, *, register: bool = True
    ) -> None:
        host = MemoryHost(service, self._log, f"worker-{next(self._numbers)}", **self._options)
        if register:
            host.register()
            for stand_in in self._stand_ins.values():  # calls go to whoever registered last
                if stand_in is not service:
                    self._workers[stand_in.name].host.register()
        resources = self._resources.get(service.name, {})
        self._workers[service.name] = MemoryWorker(
            host, resources, fake_loop, self._always_crash, self._wake
        )

    def _crash(self, name: str) -> None:
        if worker := self._workers.pop(name, None):
            self._unwinding += worker.crash()

    def _server(self, capability: str) -> Registration:
        directory = Directory()
        for record in self._log.partition(self._log.topics.registry, 0):
            directory.apply(record)
        if server := directory.find(capability):
            return server
        raise Stalled(
            f"nobody serves {capability}{directory.suggestion(capability)}: "
            "enter `async with Mesh(...)` with its service, or use mesh.replace"
        )

    def _control(self, service: str, partition: int, message: Addressed) -> None:
        self._log.append([outside.control_record(self._log.topics, service, partition, message)])

    async def _command(self, service: str, partition: int, message: Addressed) -> Reply:
        topics, own = self._log.topics, next(self._numbers)
        address = ReplyAddress(topic=topics.client_replies, partition=own)
        self._log.append([outside.control_record(topics, service, partition, message, address)])
        return await self._reply_on(own, f"{message.call_id} gets no reply", self._log.now)

    async def _reply_on(self, partition: int, if_none: str, until: float | None = None) -> Reply:
        replies = self._log.partition(self._log.topics.client_replies, partition)
        await self._run(lambda: bool(replies), until)
        if not replies:
            raise Stalled(self._why_stalled(if_none))
        return Reply.parse(replies[0].value or b"")

    def _tables(self) -> list[tuple[str, int, dict[str, bytes]]]:
        return [
            (name, number, worker.host.rows(number))
            for name, worker in self._workers.items()
            for number in worker.host.table.partitions
        ]

    def _work(self) -> list[RunView]:
        return [view for table in self._tables() for view in open_work(*table)]

    # Time.

    async def _run(self, done: Callable[[], bool], until: float | None) -> None:
        for _ in range(_MAX_CLOCK_JUMPS):
            while self._work_once():
                pass
            if done():
                return
            if tasks := [task for worker in self._workers.values() for task in worker.real_tasks]:
                self._news = asyncio.get_running_loop().create_future()
                finished, _ = await asyncio.wait(
                    [*tasks, self._news],
                    timeout=_REAL_TICK_SECONDS,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                self._log.now += 0 if finished else _REAL_TICK_SECONDS
                continue
            dues = [worker.host.node.next_due() for worker in self._workers.values()]
            due = min(filter(None, [*dues, self._fake_loop.next_timer()]), default=None)
            if due is None or (until is not None and due > until):
                return
            self._log.now = max(self._log.now, due)
        raise Stalled(self._why_stalled(f"the clock jumped {_MAX_CLOCK_JUMPS:,} times"))

    def _wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    def _work_once(self) -> bool:
        loop = self._fake_loop
        loop.now = self._log.now
        worked = loop.has_work or loop.release_timer(loop.now)
        if worked:
            loop.turn()
        for name, worker in list(self._workers.items()):
            worked |= worker.work()
            if worker.is_due_to_crash:
                self._crash(name)
                self._launch(self._services[name], register=False)
        return worked

    def _why_stalled(self, what: str) -> str:
        states = [f"\n  {w.capability} {w.id} is {w.status}: {w.detail}" for w in self._work()]
        return what + "".join(states[:20])


def _resolve(topic: Topic | str) -> str:
    return (topic if isinstance(topic, Topic) else Topic(topic))._resolve(_NAMESPACE)


def _message(record: Record) -> object:
    try:
        return decode_message(record.value)
    except BadValue:
        return None
