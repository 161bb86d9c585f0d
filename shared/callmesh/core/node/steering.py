"""Takes a cancellation, a signal or an operator's command to the work that it names.

It may come before that work, or to another partition, and must be lost in neither case. So it is
kept until the work begins, or passed on, at most once for each count of partitions.
"""

from collections.abc import Sequence

from callmesh.core.agents.jobs import Jobs
from callmesh.core.outside import control_record
from callmesh.core.runs.runs import Runs
from callmesh.core.serving.asks import refuse
from callmesh.core.serving.early import Early, why_needless
from callmesh.core.state.partition_state import PartitionState
from callmesh.protocol.audit import ActionTag, with_tag
from callmesh.protocol.base import NEEDS_FORMAT_2
from callmesh.protocol.erasure import erased_failure
from callmesh.protocol.messages import (
    AnySteering,
    Cancel,
    DeadlockProbe,
    Failure,
    PauseRun,
    QueryRun,
    RetryRun,
    Signal,
)
from callmesh.protocol.names import partition_of
from callmesh.protocol.rows import JobRow, MovedRow, RunRow, row_key
from callmesh.protocol.values import BadValue, check_value


class Steerer:
    def __init__(self, state: PartitionState, early: Early, runs: Runs, jobs: Jobs) -> None:
        self._state = state
        self._world = state.world
        self._early = early
        self._runs = runs
        self._jobs = jobs

    def steer(self, message: AnySteering, tag: ActionTag | None) -> None:
        if isinstance(message, Signal):
            check_value(message.value, f"signal {message.name}")
        row = self._runs.find(message) or self._jobs.find(message)
        if row is None and self._relay(message, tag):
            return
        is_for_an_agent = message.capability in self._world.service._agents
        if isinstance(message, QueryRun):
            self._query(message, row, is_for_an_agent=is_for_an_agent)
            return
        if isinstance(message, Signal) and message.answer_to:
            message.copied = None if row else message.copied
            if not self._world.table.has_history:
                raise BadValue(f"an answer to a signal {NEEDS_FORMAT_2}")
        if isinstance(message, Signal | PauseRun) and is_for_an_agent:
            raise BadValue(f"{message.capability} is an agent, and takes no signals or pauses")
        if row is None and isinstance(message, Signal):
            self._runs.mailboxes.keep_early(message, tag, is_accepted=False)
            return
        if row is None and isinstance(message, Cancel | PauseRun):
            self._early.keep(message, tag)
            return
        refusal = _why_needless(message, row) if tag else None
        self._carry_out(message, row)
        if tag and isinstance(message, RetryRun):
            refusal = refusal or _if_failed_again(self._runs.find(message))
        # A retry's refusal quotes the run's error.
        self._world.acknowledge(tag, refusal, data_key=refusal and message.data_key)

    def _query(
        self, query: QueryRun, row: RunRow | JobRow | None, *, is_for_an_agent: bool
    ) -> None:
        if isinstance(row, RunRow):
            self._runs.query(query)
        elif is_for_an_agent:
            message = f"{query.capability} is an agent, and takes no queries"
            refuse(self._world, query, Failure(kind="invalid", message=message))
        else:
            unread = Failure(
                kind="timeout", message="no worker has read its request", retryable=True
            )
            refuse(self._world, query, unread)

    def _carry_out(self, message: AnySteering, row: RunRow | JobRow | None) -> None:
        match message:
            case Cancel():
                if row and message.up_to and message.up_to > row.request.turn:
                    self._early.keep(message)
                (self._runs if isinstance(row, RunRow) else self._jobs).cancel(message)
            case Signal() | PauseRun() if not isinstance(row, RunRow):
                self._early.keep(message)
            case Signal():
                self._runs.signal(message)
            case PauseRun():
                self._runs.pause(message)
            case DeadlockProbe():
                self._runs.probe(message)
            case RetryRun():
                self._runs.retry(message)

    def _relay(self, message: AnySteering, tag: ActionTag | None) -> bool:
        """Sends a message after its work. Returns whether this partition is no place for it."""
        workflow = self._world.service._newest(message.capability)
        partitions = self._world.layout.partitions
        targets: Sequence[int]
        if message.relayed and (message.relayed_among or partitions) >= partitions:
            return False
        if workflow and workflow.key:
            moved = self._state.get(row_key("moved", message.capability, message.call_id), MovedRow)
            targets = [partition_of(moved.key, partitions)] if moved else range(partitions)
        elif self._world.table.has_history:  # its sender may not know of a resize
            targets = [partition_of(message.call_id, partitions)]
        else:
            return False
        if isinstance(message, Signal | QueryRun) and len(targets) > 1:
            message.copied = True
        world, here = self._world, self._state.partition
        record = control_record(
            world.topics, world.service.name, here, message.as_relayed(partitions)
        )
        record = with_tag(record, tag)
        world.effects.records += [record._replace(partition=n) for n in targets if n != here]
        return here not in targets


def _why_needless(message: AnySteering, row: RunRow | JobRow | None) -> str | None:
    """Why an operator's command will change nothing, if that is so."""
    if isinstance(message, RetryRun):
        if not isinstance(row, RunRow):
            return "the run is past the duplicate window"
        if row.request.erased:
            return erased_failure().message
        return None if row.revision == message.revision else "the run has already been retried"
    if row and row.outcome:
        return f"the run had already ended, as {row.outcome.status}"
    if isinstance(row, RunRow):
        return why_needless(message, is_paused=row.paused, is_cancelling=bool(row.cancelling))
    return None


def _if_failed_again(retried: RunRow | None) -> str | None:
    if retried and retried.outcome and (failure := retried.outcome.failure):
        return f"the run ended again at once: {failure.message}"
    return None
