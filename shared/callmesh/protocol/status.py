"""How a run or an agent's call stands, in an operator's words."""

from callmesh.protocol.lifecycles import CALL, RUN
from callmesh.protocol.messages import RunStatus
from callmesh.protocol.rows import CallRow, JobRow, QuestionRow, RunRow
from callmesh.protocol.schedule import time_text


def status_of(
    row: RunRow | JobRow, calls: list[CallRow], question: QuestionRow | None, begun: bool
) -> tuple[RunStatus, str]:
    if row.outcome is not None:
        return row.outcome.status, row.outcome.failure.message if row.outcome.failure else ""
    if row.request.erased:
        return "waiting", "for a worker to end it, as its subject's data has been erased"
    status, detail = _status_of_open(row, calls, question, begun)
    if isinstance(row, RunRow) and row.cancelling:
        detail = f"being cancelled, and cleaning up: {detail}".removesuffix(": ")
    return status, detail


def _status_of_open(
    row: RunRow | JobRow, calls: list[CallRow], question: QuestionRow | None, begun: bool
) -> tuple[RunStatus, str]:
    if isinstance(row, RunRow) and (row.parked is not None or row.paused):
        return ("paused", "") if row.parked is None else ("parked", row.parked)
    if row.request.not_before is not None:
        return "waiting", f"to begin at {time_text(round(row.request.not_before))}"
    if row.dormant and row.dormant.is_in_line:
        return "waiting", f"for its turn: {row.request.capability} is full, or paused"
    if held := [call for call in calls if call.state in ("held", "unavailable")]:
        return "held", describe_call(min(held, key=lambda call: call.state != "held"))
    if busy := [call for call in calls if not call.idle]:
        more = f", and {len(busy) - 1} more" if len(busy) > 1 else ""
        return "running", describe_call(busy[0]) + more
    if question is not None:
        return "waiting", f"for an answer to question {question.id}, in queue {question.queue}"
    if isinstance(row, JobRow):
        return _status_of_job(row)
    if calls:
        return "waiting", f"for {calls[0].request.capability}, which is itself waiting"
    return "waiting", RUN.states["begun" if begun and row.failed_at is None else "queued"]


def _status_of_job(row: JobRow) -> tuple[RunStatus, str]:
    last = row.tries.failures[-1] if row.tries and row.tries.failures else None
    if last and last.retry_after is not None:
        return "held", f"until {row.request.capability} is back: {last.message}"
    if row.trial and row.trial.verdict_at:
        return "running", f"suspected of killing {row.starts} workers, and about to fail"
    return "running", f"attempt {row.request.attempt}"


def describe_call(call: CallRow) -> str:
    return CALL.states[call.state].format(
        callee=call.request.capability,
        failure=call.tries.failures[-1].message if call.tries.failures else "",
        letter=call.letter_id,
    )


def held_letters(calls: list[CallRow]) -> list[str]:
    held = (call for call in calls if call.state == "held" and not call.redriven)
    return [call.letter_id for call in held if call.letter_id]
