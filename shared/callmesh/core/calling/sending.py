"""Puts one attempt of a call on its path, and takes it back.

An attempt stays in the worker or crosses Kafka. Either way it waits for its caller's commit, unless
it is early: the first try at a read-only agent. If that step is then rolled back, the run may use
the same id for another input. So an early request carries a digest, and a reply counts only if it
has the call's own. Without that, a run could take the answer to a question that it never asked.
"""

from collections.abc import Callable
from dataclasses import replace

from callmesh.core.calling.routes import LocalAgents, request_record
from callmesh.core.outside import control_record
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.workflow.commands import RunId, run_of
from callmesh.protocol.messages import (
    Addressed,
    CallClosed,
    Cancel,
    PauseRun,
    Reply,
    Request,
    Steering,
)
from callmesh.protocol.names import digest
from callmesh.protocol.registry import Registration
from callmesh.protocol.rows import CallRow, Route


class Sending:
    def __init__(
        self, state: PartitionState, local: LocalAgents, is_paused: Callable[[RunId], bool]
    ) -> None:
        self._state = state
        self._world = state.world
        self._local = local
        self._is_paused = is_paused

    def make_early(self, request: Request) -> None:
        """The digest has the worker's life, so that a run reads afresh after a rollback."""
        # In format 1, a worker of 0.1.0 may take the call over, and would not compare digests.
        if (world := self._world).table.has_history:
            life = world.layout.salt + world.life
            request.early_digest = digest(life, request.capability, request.input_json.text)

    def send(self, call: CallRow, server: Registration) -> None:
        # Any other callee must know the work by its id alone, for cancellations and retries.
        if call.request.early_digest and not server.read_only:
            call.former_digest = call.request.early_digest
            call.request = replace(call.request, early_digest=None)
        request, effects = call.request, self._world.effects
        route = call.route = Route(
            service=server.service,
            lane=server.lane_for_runs,
            partition=server.partition_for(request.call_id),
            workflow=server.kind == "workflow",
        )
        if agent := self._local.agent_for(call, server):
            self._local.start(call, early=agent.read_only and request.is_early)
            return
        if route.workflow and self._is_paused(run_of(call)):  # first, so that it takes no step
            pause = PauseRun(capability=request.capability, call_id=request.call_id, paused=True)
            self._steer(route, pause)
        record = request_record(self._state, call)
        (effects.eager if request.is_early else effects.records).append(record)

    def cancel(self, call: CallRow, route: Route, reason: str) -> None:
        if call.local:
            self._local.cancel(call, reason)
            return
        request = call.request
        cancel = Cancel(
            capability=request.capability,
            call_id=request.call_id,
            reason=reason,
            up_to=request.turn,
            early_digest=request.early_digest,
        )
        self._steer(route, cancel)

    def tell_child(self, call: CallRow, message: Steering) -> None:
        """Sends it a copy, if it is a workflow that has been called."""
        if call.state == "sent" and call.route and call.route.workflow:
            name, call_id = call.request.capability, call.request.call_id
            copy = replace(message, capability=name, call_id=call_id, relayed=False)
            self._steer(call.route, copy)

    def tell_former_homes(self, request: Request, partitions: list[int]) -> None:
        """That a call which a resize has moved is over."""
        closed = CallClosed(capability=request.capability, call_id=request.call_id)
        for partition in partitions:
            own = Route(service=self._world.service.name, lane="control", partition=partition)
            self._steer(own, closed)

    def drop_steps(self, call: CallRow) -> None:
        """Those that its failed attempts have left."""
        request = call.request
        for capability, where in (call.steps or {}).items():
            if where == "here":
                self._local.drop_steps(call, capability)
            else:
                for early_digest in [request.early_digest, *filter(None, [call.former_digest])]:
                    self.tell_callee(capability, request.call_id, early_digest)

    def tell_callee(self, capability: str, call_id: str, early_digest: str | None) -> None:
        """That no later try will come for the steps that it keeps."""
        if server := self._world.directory.find(capability):
            closed = CallClosed(capability=capability, call_id=call_id, early_digest=early_digest)
            partition = server.partition_for(call_id)
            self._steer(Route(service=server.service, lane="control", partition=partition), closed)

    def _steer(self, route: Route, message: Addressed) -> None:
        record = control_record(self._world.topics, route.service, route.partition, message)
        self._world.effects.records.append(record)


def answers(reply: Reply, call: CallRow) -> bool:
    return reply.early_digest == call.request.early_digest or (
        reply.early_digest is not None and reply.early_digest == call.former_digest
    )
