"""Calls that outlive the run that made them. Each begins a tree of its own."""

from functools import partial

from callmesh.core.calling.routes import report_unserved
from callmesh.core.outside import control_record, request_record
from callmesh.core.state.batch import AT_ONCE
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.traces import span_of_work
from callmesh.protocol.headers import trace_headers
from callmesh.protocol.letters import FailedCall
from callmesh.protocol.messages import Cancel, Failure, Request
from callmesh.protocol.records import Record
from callmesh.protocol.rows import DetachedRow, RunRow, row_key


class Detached:
    """A call has a row only while nobody offers its capability."""

    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._world = state.world
        self._waiting: dict[str, DetachedRow] = {}

    def start(self, run: RunRow, request: Request) -> None:
        data = {"started": {"capability": request.capability, "run_id": request.call_id}}
        text = f"started {request.capability} as {request.call_id}"
        self._world.event("progress", run.request, text=text, data=data)
        give_up_at = self._world.now + self._world.layout.duplicate_window
        traceparent = span_of_work(run).traceparent
        row = DetachedRow(request=request, traceparent=traceparent, give_up_at=give_up_at)
        row.data_key = request.data_key = run.request.data_key
        request.shares_key = True if request.data_key else None
        if _key(row) not in self._waiting and not self._send(row):
            self._state.put(_key(row), row)
            self._wait(row)
            report_unserved(self._world, request, event=False)
            # In the calling run's tree: the call's own has not begun.
            waiting = (
                f"{request.call_id} is waiting: {self._world.directory.hint(request.capability)}"
            )
            self._world.event("progress", run.request, text=waiting)

    def cancel(self, cancel: Cancel) -> None:
        if row := self._waiting.get(row_key("detached", cancel.capability, cancel.call_id)):
            self._forget(row)
        elif server := self._world.directory.find(cancel.capability):
            partition = server.partition_for(cancel.call_id)
            record = control_record(self._world.topics, server.service, partition, cancel)
            self._world.effects.records.append(record)

    def restore(self, row: DetachedRow) -> None:
        self._wait(row)
        self._send_soon(row)  # its service may have come while the partition had no owner

    def on_directory_change(self) -> None:
        for row in self._waiting.values():
            if self._world.directory.find(row.request.capability):
                self._send_soon(row)

    def _wait(self, row: DetachedRow) -> None:
        self._waiting[_key(row)] = row
        self._state.set_timer("detached", _key(row), row.give_up_at, partial(self._give_up, row))

    def _send_soon(self, row: DetachedRow) -> None:
        self._state.set_timer("send detached", _key(row), AT_ONCE, partial(self._try_again, row))

    def _try_again(self, row: DetachedRow) -> None:
        if self._send(row):
            self._forget(row)
        else:
            report_unserved(self._world, row.request, event=False)

    def _send(self, row: DetachedRow) -> bool:
        server = self._world.directory.find(row.request.capability)
        if server is not None:
            record = request_record(self._world.topics, server, row.request, None)
            headers = trace_headers(row.traceparent)
            self._world.effects.records.append(record._replace(headers=headers))
        return server is not None

    def _give_up(self, row: DetachedRow) -> None:
        request = row.request
        message = f"no service offered {request.capability} within the duplicate window"
        message += self._world.directory.suggestion(request.capability)
        failure = Failure(kind="timeout", message=message, may_have_happened=False)
        about = FailedCall(call_id=request.call_id, root=request.call_id)
        record = Record("", None, request.call_id.encode(), request.encode())
        self._world.give_up(request, failure, about, record)
        self._forget(row)

    def _forget(self, row: DetachedRow) -> None:
        del self._waiting[_key(row)]
        self._state.clear_timer("detached", _key(row))
        self._state.clear_timer("send detached", _key(row))
        self._state.delete(_key(row))


def _key(row: DetachedRow) -> str:
    return row_key("detached", row.request.capability, row.request.call_id)
