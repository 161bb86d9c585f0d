"""Callers who wait for a run's answer to their signal or their query.

An open ask is a row, so that its caller hears once, even if the run ends without its code.
"""

from callmesh.core.state.indexes import asks_of
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.world import World
from callmesh.protocol.messages import AnswerTo, Failure, QueryRun, Reply, Request, Response, Signal
from callmesh.protocol.records import Record
from callmesh.protocol.rows import AskRow, row_key


class Asks:
    def __init__(self, state: PartitionState) -> None:
        self._state = state

    def open(self, run: Request, answer_to: AnswerTo) -> None:
        row = AskRow(workflow=run.capability, run_id=run.call_id, answer_to=answer_to)
        self._state.put(_key(run, answer_to.id), row)

    def answer(self, run: Request, ask_id: str, response: Response | Failure) -> None:
        """Only the first answer is sent."""
        if row := self._state.get(_key(run, ask_id), AskRow):
            self._state.delete(_key(run, ask_id))
            respond(self._state.world, run.capability, run.data_key, row.answer_to, response)

    def give_up(self, run: Request, why: Failure, but_for: frozenset[str] = frozenset()) -> None:
        is_any_open = "asks" in self._state.table.state.tallies
        for key in self._state.keys_in(asks_of(run.capability, run.call_id)) if is_any_open else ():
            if (ask_id := self._state.read(key, AskRow).answer_to.id) not in but_for:
                self.answer(run, ask_id, why)


def refuse(world: World, message: Signal | QueryRun, failure: Failure) -> None:
    """A copy stays silent, since the partition that has the run may yet answer."""
    if message.answer_to and not message.copied:
        respond(world, message.capability, message.data_key, message.answer_to, failure)


def respond(
    world: World,
    capability: str,
    data_key: str | None,
    answer_to: AnswerTo,
    response: Response | Failure,
) -> None:
    reply = Reply(data_key=data_key, capability=capability, call_id=answer_to.id)
    if isinstance(response, Failure):
        reply.failure = response.without(world.layout.secrets)
    else:
        reply.output, reply.secret = response.data, response.is_secret or None
    topic, key = world.topics.client_replies, answer_to.id.encode()
    world.effects.records.append(Record(topic, answer_to.partition, key, reply.encode()))


def _key(run: Request, ask_id: str) -> str:
    return row_key("ask", run.capability, run.call_id, ask_id)
