"""Holds the log to the promises, record by record. It never looks inside a worker.

Kafka keeps no order between topics, so a transaction's events are read before its other records.
"""

from collections import Counter, defaultdict

from pydantic_core import from_json

from callmesh.protocol.headers import FOR_PARTITION
from callmesh.protocol.letters import DEAD_LETTER_HEADER, DeadLetter
from simulation.delays import LONG_DELAY_SECONDS
from simulation.plans import endings
from simulation.services import NOTICES, NUMBERS, WORKFLOWS, output_of
from simulation.violation import require


class Auditor:
    def __init__(self, simulation):
        self._simulation, self._roots = simulation, simulation.people.roots
        self._opened = simulation.blobs.opened
        topics = simulation.log.topics
        self._readers = {
            topics.events: self._on_event,
            topics.dlq: self._on_letter,
            topics.client_replies: self._on_client_reply,
            NOTICES.name: self._on_notice,
            **{output_of(workflow): self._on_result for workflow in WORKFLOWS},
        }
        self._commitment, self._delays = simulation.commitment, simulation.delays
        self._timetables, self._collectors = simulation.timetables, simulation.collectors
        self._calls = {}  # "open", "succeeded" or "failed", by id
        self._just_ended = set()  # in the transaction that is being read
        self._just_started = defaultdict(list)  # runs, by key
        self._just_retried = set()  # runs that first began in it, on a later try
        self._times_called = Counter()
        self._call_ids = {}  # by run, revision and input
        self._sent_to = {}  # each attempt's partition
        self._results = defaultdict(list)
        self._answered = set()
        self._letters = defaultdict(list)  # by id
        self._started = set()
        self._started_since_called = set()  # a retried run is called again
        self._notices = set()
        self._approved = set()
        self._key_of = {}
        self._holders = {}  # the run that each key's turn is with
        self._completed = defaultdict(list)  # by key
        self._should_remember = {}
        self._told_to_schedules = []  # in the transaction that is being read
        self._recalled = set()  # calls that their run has cancelled
        self._clean_ups = set()  # calls made by a run that had been cancelled
        self._half_cleaned = set()  # trees in which a cancelled run's clean-up has failed

    def read(self, record):
        if reader := self._readers.get(record.topic):
            reader(record)
        elif record.topic.endswith((".requests", ".control")):
            message = from_json(record.value)
            if message["type"] == "request":
                self._on_request(message, record)
            elif message["type"] == "cancel" and "up_to" in message:
                self._recalled.add(message["call_id"])
            elif message["type"] == "schedule_command" and message["action"] == "ended":
                self._told_to_schedules.append(message)

    def on_transaction_read(self):
        for key, runs in self._just_started.items():
            for run_id in runs:
                self._begin_turn(key, run_id)
        for command in self._told_to_schedules:
            self._timetables.on_ended(command, has_result=bool(self._results[command["call_id"]]))
        self._told_to_schedules.clear()
        self._just_started.clear()
        self._just_ended.clear()
        self._just_retried.clear()
        self._commitment.on_transaction_read()

    # Calls.

    def _on_request(self, request, record):
        call_id, value = request["call_id"], self._opened(request["input"])
        if request["capability"] == "keyed":
            self._key_of[call_id] = value["key"]
        self._delays.on_request(request)
        if "schedule" in request:
            self._timetables.on_request(request, record)
        if "parent" not in request or "key" in request:  # from outside, or only passed on
            return
        attempt = (
            request["capability"],
            call_id,
            *(request[n] for n in ("revision", "attempt", "waits")),
        )
        if "early_digest" in request and attempt[3:] == (1, 0):  # early: see commitment.py
            return
        is_known, is_carried = attempt in self._sent_to, record.header(FOR_PARTITION) is not None
        sent_to = self._sent_to.setdefault(attempt, record.partition)
        is_passed_on = self._simulation.log.resized or is_carried
        if is_known and sent_to != record.partition and is_passed_on:
            return
        state = "open" if call_id in self._just_ended else self._calls.get(call_id)
        require(state == "open", "call", call_id, "is requested, and it is not open but", state)
        step = request["parent"], request["revision"], str(value)
        first = self._call_ids.setdefault(step, call_id)
        require(first == call_id, "one step of a run made two calls:", first, "and", call_id)

    def _on_event(self, record):
        event = from_json(record.value)
        kind, call_id = event["kind"], event["call_id"]
        self._commitment.on_event(event)
        require(kind != "parked", "run", call_id, "is parked:", event.get("text"))
        if kind == "called":
            self._started_since_called.discard(call_id)
            self._times_called[call_id] += 1
        if kind == "started":
            self._on_started(call_id, event["attempt"])
        elif kind == "continued":
            self._simulation.seen[f"{event['capability']} runs continued"] += 1
        elif kind == "answered":
            self._approved.add(call_id)
        elif kind == "called" and "parent" in event:
            state = self._calls.get(call_id)
            require(state in (None, "failed"), "call", call_id, "is made again, and it is", state)
            self._calls[call_id] = "open"
            if event["parent"] in self._recalled:
                self._clean_ups.add(call_id)
        elif kind == "ended" and "parent" in event:
            require(self._calls.get(call_id) == "open", "call", call_id, "ends twice")
            self._calls[call_id] = "failed" if "failure" in event else "succeeded"
            self._just_ended.add(call_id)
            self._check_failure(call_id, event.get("failure"))
            # A plan's clean-up calls a sound agent, so only a budget or a person can refuse it.
            refused = event.get("failure", {}).get("kind") in ("budget", "denied")
            if refused and call_id in self._clean_ups:
                self._half_cleaned.add(event["root"])

    def _check_failure(self, call_id, failure):
        if failure and not failure["may_have_happened"]:
            began = call_id in self._started and call_id not in self._just_retried
            ran = began or call_id in self._simulation.agents.worked_on
            require(not ran, "call", call_id, "is said not to have happened, but its handler ran")

    # Runs.

    def _on_started(self, run_id, attempt):
        if run_id not in self._started and max(attempt, self._times_called[run_id]) > 1:
            self._just_retried.add(run_id)
        self._delays.on_begun(run_id)
        self._started.add(run_id)
        self._started_since_called.add(run_id)
        if (key := self._key_of.get(run_id)) is not None:
            self._just_started[key].append(run_id)

    def _begin_turn(self, key, run_id):
        holder = self._holders.setdefault(key, run_id)
        require(holder == run_id, "run", run_id, "starts while", holder, "has key", key)
        self._should_remember.setdefault(run_id, sorted(self._completed[key]))
        if run_id in self._roots and not self._results[run_id]:
            self._check_order(self._roots[run_id])

    def _check_order(self, root):
        for earlier in self._roots.values():
            if earlier is root:
                return
            # A run that is put off joins its key's queue only when its time has come.
            if (earlier.key, earlier.by_client) == (root.key, root.by_client) and not earlier.delay:
                require(self._results[earlier.id], "run", root.id, "overtakes", earlier.id)

    def check_key_moves(self, key):
        """For just before the end of a long delay: no run may have been waiting for that."""
        self._simulation.seen["keys with a long delay"] += 1
        for root in self._roots.values():
            if root.key == key and root.delay != LONG_DELAY_SECONDS and key not in self._holders:
                require(self._results[root.id], "run", root.id, "waits for one that is put off")

    def _on_result(self, record):
        result = from_json(record.value)
        result["output"] = self._opened(result["output"])
        run_id, revision = result["run_id"], result["revision"]
        key, error = self._key_of.get(run_id), result["error"]
        while run_id in self._just_started[key] and (not error or error["may_have_happened"]):
            self._begin_turn(key, self._just_started[key].pop(0))
        earlier = self._results[run_id]
        require(revision == len(earlier), "run", run_id, "has a second result", revision)
        require("completed" not in earlier, "run", run_id, "had completed, and ran again")
        earlier.append(result["status"])
        self._commitment.on_result(run_id, result["output"])
        self._collectors.on_result(run_id, result["output"])
        self._simulation.seen[f"{result['status']} runs"] += 1
        self._check_failure(run_id, result["error"])
        if key is not None:
            self._end_turn(key, run_id, result["output"])
        if root := self._roots.get(run_id):
            require(revision <= root.retries, "run", run_id, "has a revision that nobody asked for")
            self._check_ending(root, result["output"], result["error"])
            if result["error"]:
                self._simulation.people.on_failed(root, revision)

    def _on_notice(self, record):
        run_id = record.key.decode()
        notice = run_id, len(self._results[run_id]), record.value
        require(notice not in self._notices, "this is published twice:", notice)
        self._notices.add(notice)

    def _end_turn(self, key, run_id, output):
        if self._holders.get(key) == run_id:
            del self._holders[key]
        if output:
            expected = self._should_remember[run_id]
            require(output["remembered"] == expected, "run", run_id, "should remember", expected)
            self._completed[key].append(run_id)

    def _on_client_reply(self, record):
        reply = from_json(record.value)
        reply["output"] = self._opened(reply.get("output"))
        if self._timetables.on_reply(reply) or self._collectors.on_reply(reply):
            return
        self._answered.add(reply["call_id"])
        if reply["capability"] in WORKFLOWS:
            self._commitment.on_reply_of_run(reply["call_id"], reply.get("output"))
        self._check_ending(self._roots[reply["call_id"]], reply.get("output"), reply.get("failure"))
        self._check_failure(reply["call_id"], reply.get("failure"))

    def _check_ending(self, root, output, failure):
        may_crash = self._simulation.may_blame_the_innocent
        outputs, kinds = endings(root.plan, may_crash)
        if failure:
            excuses = {"cancelled": root.cancelled, "timeout": root.has_deadline}
            excused = (excuses | {"crashed": may_crash}).get(failure["kind"])
            # A retry finishes that clean-up, and the run stays cancelled: see docs/operations.md.
            excused = excused or (
                root.id in self._half_cleaned and "failed (cancelled)" in failure["message"]
            )
            require(excused or failure["kind"] in kinds, root, "should not fail with", failure)
        else:
            text = output["text"] if root.capability in WORKFLOWS else output
            require(text in outputs, root, "gave", repr(text), "and not one of", sorted(outputs))

    # Dead letters.

    def _on_letter(self, record):
        letter = DeadLetter.model_validate_json(record.header(DEAD_LETTER_HEADER))
        self._letters[letter.id].append(letter)
        # Intake has no state, so it writes a letter again when its offsets expire. The id is the
        # same, and readers fold by id.
        reread = letter.topic.endswith(".in") if letter.topic else False
        reread = reread and self._simulation.seen["expired offsets"]
        require(reread or len(self._letters[letter.id]) == 1, "letter", letter.id, "is doubled")
        if letter.call is None and f'"name":"{NUMBERS}"'.encode() in (record.value or b""):
            self._collectors.on_letter(from_json(record.value), letter.failure.message)
        elif letter.call is None:
            refusals = "ended before signal", "question ", "the answer is not valid"
            refusals += ("ended before it had room",) * self._simulation.features.lasting
            refused = any(words in letter.failure.message for words in refusals)
            expected = letter.topic.endswith(".in") or refused or self._never_began(letter, record)
            require(expected, "a good record is dead-lettered:", letter.failure.message)
        elif letter.call.held:
            self._simulation.people.on_held(letter)

    def _never_began(self, letter, record):
        """Whether it is a signal to a run, or its last retry, that ended without beginning."""
        if "did not begin" not in letter.failure.message:
            return False
        run_id = from_json(record.value)["call_id"]
        return bool(self._results[run_id]) and run_id not in self._started_since_called

    # At the end.

    def check_all_ended(self):
        self._delays.check_all_begun()
        self._timetables.check_all_ended()
        for root in self._roots.values():
            require(not root.by_client or root.id in self._answered, root, "has no reply")
            if root.capability in WORKFLOWS:
                results = self._results[root.id]
                require(len(results) == root.retries + 1, root, "has these results:", results)
        unapproved = self._simulation.agents.guarded - self._approved
        require(not unapproved, "these calls ran before anyone was asked:", unapproved)
        for call_id, state in self._calls.items():
            require(state != "open", "call", call_id, "never ends")
        places = [(a.topic, a.partition, a.offset) for a, *_ in self._letters.values()]
        tickets = [
            (r.topic, r.partition, r.offset) for r in self._simulation.people.invalid_tickets
        ]
        lettered = [place for place in places if (place[0] or "").endswith(".in")]
        require(sorted(lettered) == sorted(tickets), "invalid:", tickets, "letters:", lettered)
