"""The steps that belong to a run, and the conversation that it leaves for its key's next run.

An agent that is part of a run (`AgentDefinition.is_part_of_run`) is called again after each wait,
so its steps last as long as the run's journal. If the run completes, its last steps can become
rows of the key's conversation. That happens in the transaction that ends the run, so a turn is in
the conversation if, and only if, its run completed. A turn writes only what it has added.
"""

from callmesh.core.runs.run import Run
from callmesh.core.state.numbered import conversation_of, delete_all, read_all, steps_of_run
from callmesh.core.state.partition_state import PartitionState, decode_as
from callmesh.protocol.names import Changelog
from callmesh.protocol.rows import MemoryRow, row_key
from callmesh.protocol.steps import CONVERSATION, ConversationRow, StepRow

_MAX_MOVED_BYTES = 1_000_000


def move_steps(state: PartitionState, run: Run, changelog: Changelog) -> None:
    """A failed run keeps them for a retry. Many stay with the open work, as a move is one step."""
    prefix = steps_of_run(*run.id)
    sizes = [*map(len, read_all(state.table, prefix))]
    if changelog == "state" or sum(sizes) <= _MAX_MOVED_BYTES:
        for number in range(len(sizes)):
            state.table.move_entry(f"{prefix}/{number}", changelog)


def end_steps(state: PartitionState, run: Run) -> None:
    """For a run that has completed."""
    prefix, key = steps_of_run(*run.id), run.row.request.key
    if key is not None and (parts := _last_parts(state, prefix)):
        _add_turn(state, run.id[0], key, parts, run.data_key_of_memory)
    delete_all(state.table, prefix)


def _last_parts(state: PartitionState, prefix: str) -> list[StepRow]:
    parts: list[StepRow] = []
    for value in reversed([*read_all(state.table, prefix)]):
        parts.insert(0, step := decode_as(prefix, value, StepRow))
        if step.conversation != "continues":
            return parts if step.conversation else []
    return []


def _add_turn(
    state: PartitionState, workflow: str, key: str, parts: list[StepRow], data_key: str | None
) -> None:
    memory_key, prefix = row_key("memory", workflow, key), conversation_of(workflow, key)
    row = state.get(memory_key, MemoryRow)
    memory = row.memory if row else {}
    so_far = memory.get(CONVERSATION, {"turns": 0, "rows": 0})
    # An operator's retry can complete a run after later turns, which its parts would not fit.
    if parts[0].given != str(so_far["turns"]):
        return
    first = 0 if parts[0].conversation == "replaces" else so_far["rows"]
    for number, part in enumerate(parts, first):
        state.put(f"{prefix}/{number}", ConversationRow(text=part.value, data_key=data_key))
    delete_all(state.table, prefix, first + len(parts))
    now = {"turns": so_far["turns"] + 1, "rows": first + len(parts)}
    state.put(memory_key, MemoryRow(memory=memory | {CONVERSATION: now}, data_key=data_key))
