"""Turns what a graph has stopped for into waits, and their answers into the way to go on.

It all follows from the graph's checkpoints. So after a crash, a breakpoint that nobody has passed
is found again, although LangGraph itself takes any resumption for leave to pass it.
"""

from collections.abc import Iterator
from typing import Any

from langgraph.pregel import Pregel
from langgraph.types import Interrupt, Send, StateSnapshot

from callmesh.adapters._frameworks.langgraph_steps import StepSaver
from callmesh.adapters._frameworks.serving import as_text
from callmesh.adapters._frameworks.turn import Turn
from callmesh.adapters._frameworks.waits import Wait
from callmesh.errors import TerminalError
from callmesh.steps import changed_code

Graph = Pregel[Any, Any, Any, Any]
MESH_CALL = "callmesh call"  # the key of an interrupt that a mesh tool has raised
_DECISIONS = {
    "type": "object",
    "properties": {
        "decisions": {"type": "array", "items": {"type": "object", "required": ["type"]}}
    },
    "required": ["decisions"],
}
_WORDED_IN = "question", "message", "prompt", "instruction", "description"


async def resume_values(
    turn: Turn, graph: Graph, state: StateSnapshot, saver: StepSaver
) -> dict[str, Any]:
    """By interrupt. Whatever has no answer yet is left in `turn.waits`."""
    for each_graph, each_state in _with_subgraphs(graph, state):
        await _pass_breakpoint(turn, each_graph, each_state, saver)
    values = {}
    for interrupt in (each for each in state.interrupts if each.id not in saver.resumed):
        if _is_mesh_call(interrupt.value):
            turn.await_answer(Wait.model_validate(interrupt.value[MESH_CALL]))  # for its tool
        elif _is_review(interrupt.value) and _takes_yes_or_no(interrupt.value):
            values[interrupt.id] = _decisions(turn, interrupt)
            if turn.refusal_at(interrupt.id):
                saver.must_be_heard.add(interrupt.id)
        elif answer := _ask(turn, interrupt):
            values[interrupt.id] = answer.value
            if answer.value is not True:
                saver.must_be_heard.add(interrupt.id)
    return values


async def check_unchanged(graph: Graph, state: StateSnapshot, saver: StepSaver) -> None:
    """LangGraph passes over a node that it no longer has, and would end as if all were done."""
    for each_graph, each_state in _with_subgraphs(graph, state):
        if (saved := await saver.aget_tuple(each_state.config)) is None:
            continue
        values = saved.checkpoint["channel_values"]
        due = [name for name in saved.checkpoint["updated_channels"] or () if name in values]
        due += [name for _, name, _ in saved.pending_writes or () if not name.startswith("__")]
        gone = [name for name in due if name not in each_graph.channels]
        sends = [each for value in values.values() if isinstance(value, list) for each in value]
        gone += [s.node for s in sends if isinstance(s, Send) and s.node not in each_graph.nodes]
        if gone:
            raise changed_code("graph", f"leads to {gone[0].rpartition(':')[2]}, which has gone")


def check_repeatable(turn: Turn, state: StateSnapshot) -> None:
    """A node runs again after each mesh call. One that then makes another would never end."""
    for value in (each.value for each in state.interrupts if _is_mesh_call(each.value)):
        if turn.has_unclaimed_at(value["task"]):
            raise TerminalError(
                f"a node calls {value[MESH_CALL]['text']} with other arguments each time that it "
                "runs: work those out in an earlier node, or in a @task"
            )


def _is_mesh_call(value: Any) -> bool:
    return isinstance(value, dict) and MESH_CALL in value


def _with_subgraphs(graph: Graph, state: StateSnapshot) -> Iterator[tuple[Graph, StateSnapshot]]:
    yield graph, state
    for task in state.tasks:
        if isinstance(task.state, StateSnapshot):
            inner = dict(graph.get_subgraphs()).get(task.name)
            if isinstance(inner, Pregel):
                yield from _with_subgraphs(inner, task.state)


async def _pass_breakpoint(
    turn: Turn, graph: Graph, state: StateSnapshot, saver: StepSaver
) -> None:
    due = [task.name for task in state.tasks]
    stops = [f"before {name}" for name in _among(due, graph.interrupt_before_nodes)]
    if graph.interrupt_after_nodes and state.parent_config and due:
        before = await saver.aget_tuple(state.parent_config)
        now = await saver.aget_tuple(state.config)
        seen = [each.checkpoint["versions_seen"] if each else {} for each in (before, now)]
        done = [name for name, versions in seen[1].items() if versions != seen[0].get(name)]
        stops += [f"after {name}" for name in _among(done, graph.interrupt_after_nodes)]
    where, text = (
        state.config["configurable"].get("checkpoint_id"),
        " and ".join(dict.fromkeys(stops)),
    )
    if stops:
        context = {"next": due, "state": _latest(state.values)}
        turn.ask(where, f"The agent has stopped {text}. May it go on?", context, kind="approval")
    if answer := turn.refusal_at(where):
        raise TerminalError(f"the agent was stopped at a breakpoint. {answer.refusal}")


def _among(names: list[str], breakpoints: Any) -> list[str]:
    shown = (name for name in names if not name.startswith("__"))
    return [name for name in shown if breakpoints == "*" or name in breakpoints]


def _latest(values: Any) -> Any:
    """A question need not hold the whole conversation."""
    if isinstance(values, dict) and isinstance(values.get("messages"), list):
        return values | {"messages": values["messages"][-1:]}
    return values


def _ask(turn: Turn, interrupt: Interrupt) -> Any:
    value = interrupt.value
    schema = interrupt.response_schema or (_DECISIONS if _is_review(value) else None)
    worded = (value.get(key) for key in _WORDED_IN) if isinstance(value, dict) else ()
    text = next((each for each in worded if isinstance(each, str)), None) or as_text(value)
    context = None if isinstance(value, str) else value
    return turn.ask(interrupt.id, text, context, answer_schema=schema)


def _is_review(value: Any) -> bool:
    """Whether it is from LangChain's `HumanInTheLoopMiddleware`."""
    return isinstance(value, dict) and {"action_requests", "review_configs"} <= value.keys()


def _takes_yes_or_no(value: Any) -> bool:
    return all(
        {"approve", "reject"} <= {*each["allowed_decisions"]} for each in value["review_configs"]
    )


def _decisions(turn: Turn, interrupt: Interrupt) -> dict[str, Any]:
    decisions = []
    for number, action in enumerate(interrupt.value["action_requests"]):
        if answer := turn.approval_of(interrupt.id, action["name"], action["args"], number=number):
            refusal = {"type": "reject", "message": answer.refusal}
            decisions.append({"type": "approve"} if answer.value is True else refusal)
    return {"decisions": decisions}
