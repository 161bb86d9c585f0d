"""The finished steps of one partition's jobs.

A job's steps form one line. A step joins it only at the end, and only behind the step that its own
handler saw there. So when two executions of a job overlap, the line is one of their histories, and
never a mix. Otherwise a replay could give a result that followed from a value which it never saw.
"""

from collections.abc import Iterable
from dataclasses import replace

from callmesh.core.agents.job import Job, Tail
from callmesh.core.state.numbered import delete_all, read_all
from callmesh.core.state.partition_state import PartitionState, decode_as
from callmesh.protocol.messages import Outcome
from callmesh.protocol.steps import StepRow

# After these, the handler has not said what it spent.
_UNREPORTED = "attempt_timeout", "crashed", "lost"
# Or a job that takes one step, and then kills its worker, could do so thousands of times.
_MAX_PARDONS = 8


class StepRows:
    def __init__(self, state: PartitionState) -> None:
        self._state = state

    def read(self, job: Job) -> list[bytes]:
        prefix = job.owner.steps_key(job)
        rows = list(read_all(self._state.table, prefix))
        job.tail = Tail(len(rows), decode_as(prefix, rows[-1], StepRow) if rows else None)
        return rows

    def append(self, job: Job, steps: Iterable[StepRow]) -> int | None:
        """Returns how many of the line's steps their execution may count on, once committed.

        None if the line has gone another way. It writes no more than the batch has room for.
        """
        prefix, tail, count = job.owner.steps_key(job), self._tail_of(job), 0
        job.may_have_steps = True
        for step in steps:
            last = tail.last and tail.last.execution
            if step.place < tail.count:
                if last != step.execution != self._writer_of(prefix, step.place):
                    return None
            elif step.place > tail.count or step.after != last:
                return None
            elif count and self._state.world.is_batch_full:
                break
            else:
                step.pardons = tail.last.pardons if tail.last else None
                self._state.table.add(f"{prefix}/{step.place}", step, step.size)
                tail.count, tail.last = tail.count + 1, step
            count = step.place + 1
        return count

    def pardon(self, job: Job) -> bool:
        """For a job that has just added a step. False once that has excused it too often."""
        last = self._tail_of(job).last
        if last is None or (last.pardons or 0) >= _MAX_PARDONS:
            return False
        last.pardons = (last.pardons or 0) + 1
        return True

    def has_any(self, job: Job) -> bool:
        return job.may_have_steps and self.count(job) > 0

    def count(self, job: Job) -> int:
        return self._tail_of(job).count

    def with_usage(self, job: Job, outcome: Outcome) -> Outcome:
        """Adds what the attempt's steps are known to have spent, if its handler could not say."""
        failure, request = outcome.failure, job.row.request
        if failure and failure.kind in _UNREPORTED and self.has_any(job):
            last = self._tail_of(job).last
            if last and last.usage and (last.call_id, last.turn) == (request.call_id, request.turn):
                return replace(outcome, usage=last.usage)
        return outcome

    def delete(self, job: Job) -> None:
        if job.may_have_steps:
            delete_all(self._state.table, job.owner.steps_key(job))

    def _tail_of(self, job: Job) -> Tail:
        if job.tail is None:
            self.read(job)
        return job.tail or Tail(0, None)

    def _writer_of(self, prefix: str, place: int) -> str:
        return self._state.read(f"{prefix}/{place}", StepRow).execution
