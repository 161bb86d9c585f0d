"""Continues a run as new: the same row, id and key, with a new input and an empty journal.

The old journal goes, and the new one is written, in one step. The new one begins with every signal
that the old code had not received, so no signal can fall between the two.
"""

import math
from dataclasses import replace
from itertools import accumulate

from pydantic_core import to_json

from callmesh.core.runs.kept_steps import end_steps
from callmesh.core.runs.parts import RunParts
from callmesh.core.runs.run import Run
from callmesh.core.workflow.commands import Ending
from callmesh.protocol import limits
from callmesh.protocol.messages import Failure, Signal
from callmesh.protocol.rows import Interrupted, Signalled, Start


def signals_to_carry(run: Run, unreceived: list[int]) -> list[Signalled]:
    journal = run.journal
    causes = (journal[n].cause for n in (*unreceived, *range(journal.delivered, journal.length)))
    return [cause for cause in causes if isinstance(cause, Signalled)]


def why_not_continue(run: Run, carried: list[Signalled], now: float) -> Failure | None:
    if run.row.cancelling or (run.row.request.deadline or math.inf) <= now:
        causes = (entry.cause for entry in run.journal.read(0, run.journal.length))
        if failure := next((c.failure for c in causes if isinstance(c, Interrupted)), None):
            return failure
    limit = limits.MAX_CARRIED_BYTES + limits.MAX_STEP_BYTES  # with those that it would leave
    if (size := sum(map(_size_of, carried))) > limit:
        message = f"its unreceived signals are {size:,} bytes; the limit is {limit:,}"
        return Failure(kind="limit", message=f"the run cannot continue as new: {message}")
    return None


def continue_as_new(parts: RunParts, run: Run, ending: Ending, carried: list[Signalled]) -> None:
    """Leaves the new entries undelivered. The run's code must have ended."""
    row, world = run.row, parts.state.world
    carried = _drop_excess(parts, run, carried)
    parts.calls.cancel_all(run.id)
    parts.calls.budgets.close_blocks(run.id)
    parts.questions.withdraw_all(row.request)
    still_open = frozenset(signal.ask_id for signal in carried if signal.ask_id)
    unanswered = Failure(kind="ended", message="the run continued as new without answering")
    parts.asks.give_up(row.request, unanswered, still_open)
    definition = world.service._newest(run.id[0])
    assert definition is not None  # one of its versions has just run
    if definition.has_steps:
        end_steps(parts.state, run)
    row.request = replace(row.request)
    row.request.input_json = ending.outcome.output_json
    row.continued = (row.continued or 0) + 1
    run.journal.truncate(0)
    memory, usage = parts.keys.load_memory(run), ending.outcome.usage or None
    run.journal.append(Start(version=definition.version, memory=memory, usage=usage))
    for signal in carried:
        run.journal.append(signal)
    row.carried = (len(carried), run.journal.size) if carried else None
    run.save()
    world.event("continued", row.request, data={"times": row.continued})


def _drop_excess(parts: RunParts, run: Run, signals: list[Signalled]) -> list[Signalled]:
    """Or signals that no code ever receives would in the end fill the journal."""
    sizes = accumulate(map(_size_of, reversed(signals)))
    fitting = sum(size <= limits.MAX_CARRIED_BYTES for size in sizes)
    excess, request = len(signals) - min(fitting, limits.MAX_CARRIED_SIGNALS), run.row.request
    dropped = [
        Signal(
            capability=request.capability,
            call_id=request.call_id,
            data_key=request.data_key,
            name=signal.name,
            value=signal.value,
            secret=True,  # the journal does not say
        )
        for signal in signals[:excess]
    ]
    parts.requests.early.dead_letter(
        dropped, "continued as new with too many that it had not received"
    )
    return signals[excess:]


def _size_of(signal: Signalled) -> int:
    return len(to_json(signal.value))
