"""Sends numbered signals, asks and queries to runs that continue as new, and checks what they got.

Such a run follows a `collect` plan: see `services.py`.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from urllib.parse import unquote

from callmesh.core import outside
from callmesh.protocol.messages import AnswerTo
from simulation.services import LAST_NUMBER, NUMBERS, treatment_of
from simulation.violation import require

# By then a run that lingers has nothing to do but wait, so only a query could change its journal.
_AT_REST_SECONDS = 500
_QUERY_SECONDS = 20


@dataclass
class _Collector:
    root: object
    count: int
    is_all_sent: bool = False
    received: list | None = None  # by the time that it completed
    has_ended: bool = False
    is_at_rest: bool = False
    lettered: set = field(default_factory=set)
    accepted: set = field(default_factory=set)  # numbers that the run has answered


class Collectors:
    def __init__(self, simulation):
        self._simulation, self._clock, self._rng = simulation, simulation.clock, simulation.rng
        self._collectors = {}  # by run id
        self._asks, self._queries = {}, {}  # by id
        self._answers = Counter()
        self._journals = defaultdict(dict)  # by run id

    # Sending.

    def begin(self, root):
        rng, seconds = self._rng, self._rng.choice([0, 0, 1, 4])
        collector = self._collectors[root.id] = _Collector(root, rng.randint(4, 12))
        for number in range(collector.count):
            seconds += rng.choice([0, 0, 0, 0.1, 2])
            self._clock.after(seconds, self._signal, collector, number)
            if rng.random() < 0.2:
                self._clock.after(seconds, self._query, collector)
        if rng.random() < 0.3:
            self._clock.after(_AT_REST_SECONDS, self._query_at_rest, collector)
        else:
            self._clock.after(seconds, self._send_last, collector)

    def on_retried(self, root):
        """The last signal may have come while the run was over."""
        if (collector := self._collectors.get(root.id)) and collector.is_all_sent:
            self._send_last(collector)

    def _send_last(self, collector):
        collector.is_all_sent = True
        self._signal(collector, LAST_NUMBER)

    def _signal(self, collector, number):
        root, blobs = collector.root, self._simulation.blobs
        mark = blobs.mark_for(f"signal {number} {root.id}")
        value = mark | {"number": number}
        signal = outside.new_signal(root.capability, root.id, NUMBERS, value, has_store=bool(mark))
        signal.value = blobs.saved(signal.value)
        if self._simulation.group_of(root.capability).is_upgraded and self._rng.random() < 0.5:
            signal.answer_to = AnswerTo(id=f"ask-{len(self._asks)}", partition=0)
            self._asks[signal.answer_to.id] = collector, number
        self._simulation.people.steer(root, signal)

    def _query(self, collector):
        root, answer_to = collector.root, AnswerTo(id=f"query-{len(self._queries)}", partition=0)
        self._queries[answer_to.id] = collector
        query = outside.new_query(root.capability, root.id, "state", answer_to)
        self._simulation.people.steer(root, query)
        return answer_to.id

    def _query_at_rest(self, collector):
        journal, query_id = dict(self._journals[collector.root.id]), self._query(collector)
        self._clock.after(_QUERY_SECONDS, self._check_at_rest, collector, journal, query_id)

    # Auditing.

    def _check_at_rest(self, collector, journal, query_id):
        run_id = collector.root.id
        if collector.is_at_rest:
            self._simulation.seen["queries of runs at rest"] += 1
            require(journal == self._journals[run_id], "a query changed the journal of", run_id)
        require(self._answers[query_id] or not journal, query_id, "is not answered")
        self._send_last(collector)

    def on_entry(self, record):
        run_id = unquote(record.key.decode().split("/")[2])
        if run_id in self._collectors and record.value:
            self._journals[run_id][record.key] = record.value

    def on_reply(self, reply):
        """False if it is not to an ask or a query."""
        name, failure = reply["call_id"], reply.get("failure")
        if name in self._asks:
            require(not self._answers[name], name, "is answered twice")
            self._on_answer(*self._asks[name], reply.get("output"), failure)
        elif name in self._queries:
            self._on_state(self._queries[name], reply.get("output"), failure)
        else:
            return False
        self._answers[name] += 1
        return True

    def _on_answer(self, collector, number, output, failure):
        how = "reply" if failure is None else "refuse" if failure["kind"] == "terminal" else "leave"
        self._simulation.seen[f"asks that runs {how}"] += 1
        if how == treatment_of(number):
            require(failure or output == number, "ask", number, "gets the answer", output)
            collector.accepted |= set() if how == "leave" else {number} - {LAST_NUMBER}
        else:
            require(how == "leave", "ask", number, "gets", output, failure)
            self._require_ended(collector, "ask", number, "is turned away:", failure)

    def _on_state(self, collector, state, failure):
        if failure is None:
            self._simulation.seen["queries answered"] += 1
            self._check_numbers(collector, state["received"])
            collector.is_at_rest = state["is_waiting"] and self._clock.elapsed > _AT_REST_SECONDS
        elif not failure.get("retryable"):
            self._require_ended(collector, "a query is turned away:", failure)

    def on_letter(self, signal, message):
        collector = self._collectors[signal["call_id"]]
        number = self._simulation.blobs.opened(signal["value"])["number"]
        self._require_ended(collector, "a good signal is dead-lettered:", message)
        require(number not in collector.lettered, "signal", number, "is dead-lettered twice")
        collector.lettered |= {number} - {LAST_NUMBER}

    def _require_ended(self, collector, *words):
        """Its result may be later in this transaction."""
        self._clock.after(0, lambda: require(collector.has_ended, collector.root.id, *words))

    def on_result(self, run_id, output):
        if collector := self._collectors.get(run_id):
            if output:
                collector.received = output["received"]
                self._check_numbers(collector, collector.received)
            collector.has_ended = True

    def _check_numbers(self, collector, numbers):
        """Only a run that has ended, and been retried, can have missed any."""
        expected = sorted(set(numbers)) if collector.has_ended else [*range(len(numbers))]
        require(numbers == expected, "run", collector.root.id, "has got the signals", numbers)

    def check_all_expired(self):
        """Signals are kept for a retry, so some are given up only after the duplicate window."""
        unanswered = self._asks.keys() - self._answers.keys()
        require(not unanswered, "these are never answered:", sorted(unanswered))
        for run_id, collector in self._collectors.items():
            if collector.received is not None:
                received, lettered = set(collector.received), collector.lettered
                lost = (set(range(collector.count)) - lettered | collector.accepted) - received
                require(not lost, "run", run_id, "has lost the signals", lost)
                require(not received & lettered, "run", run_id, "got dead letters:", lettered)
