"""Places calls and work in a W3C trace. Ids follow from the rows, so any owner finds the same."""

from functools import lru_cache
from typing import NamedTuple

from callmesh.protocol.names import digest
from callmesh.protocol.rows import CallRow, RunRow, WorkRow

_SAMPLED = "01"
_REMEMBERED = 4096  # each span is asked for several times while its work is open


class Span(NamedTuple):
    trace_id: str
    id: str
    parent_id: str | None
    flags: str

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.id}-{self.flags}"


def span_of_work(row: WorkRow) -> Span:
    """One for each revision of a run, and for each request that an agent accepts."""
    request, is_run = row.request, isinstance(row, RunRow)
    again = row.revision if isinstance(row, RunRow) else row.order
    name = request.capability, request.call_id, row.accepted_at
    return _of_work(name, again, is_run, row.traceparent)


def span_of_call(call: CallRow) -> Span:
    """From the call's start to its end, over all its attempts."""
    return _below(call.traceparent, _id_of_call(call))


def traceparent_of_call(call: CallRow) -> str:
    """As `span_of_call(call).traceparent`, which every request needs."""
    above = call.traceparent
    return f"{above[:36]}{_id_of_call(call)}{above[52:]}"


@lru_cache(_REMEMBERED)
def _of_work(work: tuple[str, str, float], again: int, is_run: bool, parent: str | None) -> Span:
    name = digest(*work)
    own_id = digest(name, again)[:16]
    if parent is not None:
        return _below(parent, own_id)
    first_revision = digest(name, 0)[:16] if is_run and again else None
    # Samplers read the end of a trace id, so all of it must look random.
    return Span((name + digest(name))[:32], own_id, first_revision, _SAMPLED)


def _id_of_call(call: CallRow) -> str:
    """A call's id is a digest already. With the time, a retried run's call gets another span."""
    return f"{int(call.request.call_id[:16], 16) ^ int(call.started_at * 1e6):016x}"


def _below(traceparent: str, own_id: str) -> Span:
    _, trace_id, parent_id, flags = traceparent.split("-")
    return Span(trace_id, own_id, parent_id, flags)
