"""Holds workers to two promises that read-only agents put at risk.

A run takes no answer that was given to another input. And nothing that the world can see rests on a
step that was not committed: no effect, no spending, no question and no result.

A run's `called` event is in the transaction of the step that made the call, so the log tells which
steps were committed.
"""

from pydantic_core import from_json

from simulation.plans import answer, stamp_in
from simulation.services import AGENTS, READ_ONLY
from simulation.violation import require


class Commitment:
    def __init__(self):
        self._input_of = {}  # of each call to an agent, as it was last made
        self._made = set()  # each call's id and input
        self._outputs = {}  # of each run's last result
        self._replies = []  # that may be in one transaction with their result

    def on_event(self, event):
        call_id = event["call_id"]
        if "parent" not in event or event["capability"] not in AGENTS:
            return
        if event["kind"] == "called":
            self._input_of[call_id] = from_json(event["input"])
            self._made.add((call_id, self._input_of[call_id]))
        elif event["kind"] == "ended" and "failure" not in event:
            value, given = self._input_of[call_id], from_json(event["output"])
            answered = given.removesuffix(stamp_in(given))
            require(
                answered in {answer(name, value) for name in AGENTS},
                *("call", call_id, "has the input", value, "and took another's reply:", given),
            )

    def on_handler_begun(self, request):
        """Whether it is ahead of its caller's commit."""
        if request.parent is None or (request.call_id, request.input) in self._made:
            return False
        require(request.capability in READ_ONLY, "an effect rests on no commit:", request.call_id)
        require(request.budget is None, "spending rests on no commit:", request.call_id)
        return True

    def on_question(self, question):
        asker = question.asker
        if question.approval and asker.parent is not None:
            require(asker.call_id in self._input_of, "a question rests on no commit:", question.id)

    def on_result(self, run_id, output):
        self._outputs[run_id] = output

    def on_reply_of_run(self, run_id, output):
        self._replies.append((run_id, output))

    def on_transaction_read(self):
        for run_id, output in self._replies:
            is_committed = run_id in self._outputs and output in (None, self._outputs[run_id])
            require(is_committed, "a result rests on no commit:", run_id)
        self._replies.clear()
