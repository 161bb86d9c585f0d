"""What a test holds of one call, or of one schedule."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from callmesh.call_blobs import CallBlobs
from callmesh.capability import Capability
from callmesh.core import outside
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import (
    Addressed,
    AnswerTo,
    Cancel,
    PauseRun,
    Reply,
    ScheduleAction,
)
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import row_key
from callmesh.views.schedules import ScheduleView, all_schedules

if TYPE_CHECKING:
    from callmesh.testing.mesh import Mesh

Out = TypeVar("Out")

_QUERY_PAUSES = 0, 0, 3  # a run may have to be replayed first, or its worker have just crashed


class Stalled(Exception):
    """The test waits for something that cannot happen. The message says what the runs wait for."""


class MeshHandle(Generic[Out]):
    """A call that `Mesh.start` began."""

    def __init__(
        self,
        mesh: "Mesh",
        capability: Capability[Any, Out],
        call_id: str,
        server: Registration,
        address: ReplyAddress,
    ) -> None:
        self.id = call_id
        self._mesh = mesh
        self._capability = capability
        self._server = server
        self._own_partition = address.partition or 0
        self._replies = mesh._log.partition(address.topic, self._own_partition)

    @property
    def status(self) -> str:
        """As `callmesh runs list` would show it, or `pending` before a worker has read it."""
        if self._replies:
            return Reply.parse(self._replies[0].value or b"").status
        mine = (self._capability.name, self.id)
        return next(
            (w.status for w in self._mesh._work() if (w.capability, w.id) == mine), "pending"
        )

    async def result(self) -> Out:
        """The output, or `CallFailed`. Raises `Stalled` if the call can never end."""
        stalled = f"nothing more can happen to {self.id}"
        reply = await self._mesh._reply_on(self._own_partition, stalled)
        blobs = CallBlobs(self._mesh._log.blobs, None)
        outcome = await outside.load_output(reply, blobs, self._capability._the_output)
        return outside.output_of(self._capability, self.id, outcome)

    async def signal(self, name: str, value: Any = None) -> None:
        await self._signal(name, value, None)

    async def ask(
        self, name: str, value: Any = None, answer_type: Any = Any, *, timeout: float | None = None
    ) -> Any:
        """Sends a signal, and returns the run's answer, or raises `CallFailed`.

        Past `timeout` seconds of the kit's clock, it raises `TimeoutError`.
        """
        mesh, answer_to = self._mesh, self._answer_to()
        await self._signal(name, value, answer_to)
        until = None if timeout is None else mesh._log.now + timeout
        stalled = f"{self.id} does not answer signal {name}"
        try:
            reply = await mesh._reply_on(answer_to.partition, stalled, until)
        except Stalled as error:
            if until is None:
                raise
            await mesh.advance(until - mesh._log.now)
            raise TimeoutError(str(error)) from None
        return outside.answer_in(reply, self._capability.name, self.id, answer_type)

    async def query(self, name: str | None = None, answer_type: Any = Any) -> Any:
        """Runs what is ready, and then asks the run. Raises `Stalled` if it has not begun."""
        mesh, workflow = self._mesh, self._capability.name
        for seconds in _QUERY_PAUSES:
            await mesh.advance(seconds)
            query = outside.new_query(workflow, self.id, name, self._answer_to())
            self._send(query)
            stalled = f"{self.id} does not answer the query"
            reply = await mesh._reply_on(query.answer_to.partition, stalled, mesh._log.now)
            if not (reply.failure and reply.failure.retryable):
                return outside.answer_in(reply, workflow, self.id, answer_type)
        raise Stalled(mesh._why_stalled(stalled))

    def _answer_to(self) -> AnswerTo:
        number = next(self._mesh._numbers)
        return AnswerTo(id=f"ask-{number}", partition=number)

    async def _signal(self, name: str, value: Any, answer_to: AnswerTo | None) -> None:
        blobs, workflow = self._mesh._log.blobs, self._capability.name
        signal = outside.new_signal(workflow, self.id, name, value, has_store=blobs is not None)
        signal.answer_to = answer_to
        await outside.save_value(signal, blobs)
        self._send(signal)

    async def cancel(self, reason: str = "cancelled by the caller") -> None:
        self._send(Cancel(capability=self._capability.name, call_id=self.id, reason=reason))

    async def pause(self) -> None:
        self._send(PauseRun(capability=self._capability.name, call_id=self.id, paused=True))

    async def resume(self) -> None:
        self._send(PauseRun(capability=self._capability.name, call_id=self.id, paused=False))

    def _send(self, message: Addressed) -> None:
        """To where its run is, as a client finds out for a run that has a key."""
        key, service = row_key("run", self._capability.name, self.id), self._server.service
        worker = self._mesh._workers.get(service)
        parts = worker.host.table.partitions if worker else {}
        homes = (number for number, part in parts.items() if part.get(key))
        self._mesh._control(service, next(homes, self._server.partition_for(self.id)), message)


class MeshSchedule:
    """A schedule, as `callmesh schedules` would show it and steer it."""

    def __init__(self, mesh: "Mesh", name: str) -> None:
        self.name = name
        self._mesh = mesh
        self._view()

    @property
    def next_at(self) -> datetime | None:
        """None while it is paused."""
        seconds = self._view().as_json()["next_at"]
        return None if seconds is None else datetime.fromtimestamp(seconds, UTC)

    async def pause(self) -> None:
        await self._command("pause")

    async def resume(self) -> None:
        await self._command("resume")

    async def run(self) -> None:
        """Starts one call now, beside the timetable."""
        await self._command("run")

    async def _command(self, action: ScheduleAction) -> None:
        view = self._view()
        command = outside.new_command(view.row.schedule, action)
        command.call_id = f"command-{next(self._mesh._numbers)}"
        await self._mesh._command(view.service, view.partition, command)

    def _view(self) -> ScheduleView:
        for table in self._mesh._tables():
            for view in all_schedules(*table):
                if view.name == self.name:
                    return view
        raise LookupError(f"no service of this mesh declares a schedule {self.name}")
