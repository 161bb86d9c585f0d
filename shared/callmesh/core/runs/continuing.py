"""Continues a run as new: the same row, id and key, with a new input and an empty journal.

The old journal goes, and the new one is written, in one step. The new one begins with every signal
that the old code had not received, so no signal can fall between the two.
"""

from dataclasses import replace

from pydantic_core import to_json

from callmesh.core.runs.kept_steps import end_steps
from callmesh.core.runs.parts import RunParts
from callmesh.core.runs.run import Run
from callmesh.core.workflow.commands import Ending
from callmesh.protocol.limits import MAX_STEP_BYTES
from callmesh.protocol.messages import Failure
from callmesh.protocol.rows import Interrupted, Signalled, Start


def signals_to_carry(run: Run, unreceived: list[int]) -> list[Signalled]:
    journal = run.journal
    causes = (journal[n].cause for n in (*unreceived, *range(journal.delivered, journal.length)))
    return [cause for cause in causes if isinstance(cause, Signalled)]


def why_not_continue(run: Run, carried: list[Signalled]) -> Failure | None:
    if run.row.cancelling:
        causes = (entry.cause for entry in run.journal.read(0, run.journal.length))
        failures = (cause.failure for cause in causes if isinstance(cause, Interrupted))
        return next(failures, Failure(kind="cancelled", message="cancelled"))
    if (size := sum(len(to_json(signal.value)) for signal in carried)) > MAX_STEP_BYTES:
        message = f"its unreceived signals are {size:,} bytes; the limit is {MAX_STEP_BYTES:,}"
        return Failure(kind="limit", message=f"the run cannot continue as new: {message}")
    return None


def continue_as_new(parts: RunParts, run: Run, ending: Ending, carried: list[Signalled]) -> None:
    """Leaves the new entries undelivered. The run's code must have ended."""
    row, world = run.row, parts.state.world
    parts.calls.cancel_all(run.id)
    parts.calls.budgets.close_blocks(run.id)
    parts.questions.withdraw_all(row.request)
    still_open = frozenset(signal.ask_id for signal in carried if signal.ask_id)
    parts.asks.give_up(row.request, "the run continued as new without answering", still_open)
    definition = world.service._newest(run.id[0])
    assert definition is not None  # one of its versions has just run
    if definition.has_steps:
        end_steps(parts.state, run)
    row.request = replace(row.request)
    row.request.input_json = ending.outcome.output_json
    row.continued = (row.continued or 0) + 1
    run.save()
    run.journal.truncate(0)
    memory, usage = parts.keys.load_memory(run), ending.outcome.usage or None
    run.journal.append(Start(version=definition.version, memory=memory, usage=usage))
    for signal in carried:
        run.journal.append(signal)
    world.event("continued", row.request, data={"times": row.continued})
