"""One owned partition: restores it, and takes each message to the part that it concerns.

Work has one home: the partition of its key, or else of its id. A message that arrives elsewhere is
passed on, and never acted on, or two partitions could each run the same id.
"""

from collections.abc import Callable
from functools import partial

from callmesh.core.agents.away import Away
from callmesh.core.agents.jobs import Jobs
from callmesh.core.agents.local import LocalJobs
from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.calling.routes import misrouted
from callmesh.core.node.census import count_dormant
from callmesh.core.node.deferral import Deferral, deferred_row
from callmesh.core.node.erasing import Erasing
from callmesh.core.node.homing import Homing, ReadInput, read_input
from callmesh.core.node.intake import record_key_of
from callmesh.core.node.locating import Locator
from callmesh.core.node.queries import reports_for
from callmesh.core.node.steering import Steerer
from callmesh.core.node.unopened import Unopened
from callmesh.core.node.upkeep import Upkeep
from callmesh.core.runs.runs import Runs, WorkerRuns
from callmesh.core.serving.asks import refuse
from callmesh.core.serving.questions import Questions
from callmesh.core.serving.request_log import Arrival, RequestLog
from callmesh.core.serving.schedules import Schedules
from callmesh.core.state.ages import Age
from callmesh.core.state.carriers import carried_for, sent_on
from callmesh.core.state.observations import Census
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.sweep import Sweep
from callmesh.core.state.timers import CATCH_UP_SECONDS
from callmesh.core.state.world import World
from callmesh.protocol.audit import tag_of
from callmesh.protocol.base import NEEDS_FORMAT_2
from callmesh.protocol.erasure import ERASED_HEADER, erased_failure, erased_request
from callmesh.protocol.headers import ReplyAddress, reply_address, trace_headers, traceparent_of
from callmesh.protocol.messages import (
    Addressed,
    Answer,
    AnySteering,
    CallClosed,
    Deferrable,
    Erase,
    Failure,
    Handback,
    Idle,
    Lease,
    Locate,
    Message,
    Outcome,
    Progress,
    Query,
    Release,
    Reply,
    Request,
    ScheduleCommand,
    Signal,
    Steering,
    StepsTaken,
    Tick,
    decode_message,
    secret_fields_in,
)
from callmesh.protocol.names import partition_of
from callmesh.protocol.records import Record
from callmesh.protocol.reports import Standing
from callmesh.protocol.rows import (
    DetachedRow,
    ForwardRow,
    JobRow,
    QuestionRow,
    RunRow,
    WorkRow,
    decode_row,
    row_key,
)
from callmesh.protocol.secrets import field_names
from callmesh.protocol.values import BadValue, check_json, check_value


class Partition:
    def __init__(
        self,
        world: World,
        number: int,
        scheduler: Scheduler,
        away: Away,
        shared: WorkerRuns,
        standing: Callable[[], Standing],
    ) -> None:
        self._world = world
        self._number = number
        self._standing = standing
        self._state = state = PartitionState(world, number)
        self._requests = requests = RequestLog(state)
        self._questions = questions = Questions(state, self._on_question_closed)
        self.deferral = Deferral(state, self.on_record, self._must_wait)
        self.jobs = Jobs(state, requests, scheduler, away, questions, shared.lines)
        local = LocalJobs(state, self.jobs, scheduler, shared.lines)
        self.runs = Runs(state, requests, questions, local, shared)
        local.calls, local.key_of = self.runs.calls, self.runs.key_of
        self.sweep = Sweep(state)
        self._steerer = Steerer(state, requests.early, self.runs, self.jobs)
        self._locator = Locator(state, self.runs)
        self._schedules = Schedules(state)
        self._upkeep = Upkeep(
            state, shared.lines, self.runs, self.jobs, questions, requests.early, self._schedules
        )
        self._homing = Homing(state, self.runs)
        self._unopened = Unopened(state, self.deferral, self._homing, self.on_record)
        self._erasing = Erasing(state, self.runs, self.jobs)

    def restore(self) -> None:
        """Brings into memory what the last owner had there. The rest stays on disk."""
        self._requests.ownership.restore()
        world = self._world
        if world.table.has_history and not world.table.partitions.keys() >= {*range(self._number)}:
            self._state.late_replies_until = world.now + CATCH_UP_SECONDS
        self._erasing.resume()
        self._upkeep.begin()
        for key in self._state.keys_in("resident"):
            value = self._state.table.get(key) or b""
            match row := decode_row(key, value):
                case RunRow():
                    self.runs.restore(key, row, len(value))
                case JobRow():
                    self.jobs.restore(key, row, len(value))
                case DetachedRow():
                    self.runs.detached.restore(row)
            if isinstance(row, WorkRow):  # 0.1.0 set no numbers aside
                self._requests.ownership.note_order(row.order)
        if self._state.table.is_reading("history"):
            self.deferral.resume()
        else:
            self.on_history_read()

    def on_history_read(self) -> None:
        self._erasing.resume()
        self._unopened.resume()
        self.jobs.on_history_read()
        self._upkeep.on_history_read()
        self.deferral.resume()

    def count_into(self, census: Census) -> None:
        self.runs.count_into(census)
        self.jobs.count_into(census)
        census.questions += len(self._questions)
        census.reading_history += self._state.table.is_reading("history")
        count_dormant(self._state, census)

    def claim(self) -> None:
        self._requests.ownership.mark(released=False)

    def release(self) -> None:
        self._requests.ownership.mark(released=True, unmarked_leases=not self.jobs.release())

    def drop(self) -> None:
        self.jobs.drop()
        self.runs.drop()
        self._upkeep.drop()
        self._unopened.drop()
        self._world.ages.drop(self._number)
        self._world.deferring.discard(self._number)
        self._world.timers.drop(self._number)
        self._world.chores.drop(self._number)

    def on_record(
        self, record: Record, read: ReadInput | None = None, *, is_ahead: bool = False
    ) -> None:
        if self._world.layout.can_erase and (erased := record.header(ERASED_HEADER)):
            self._erasing.begin([erased.decode()])  # first, so that no run of theirs acts on it
            if record.value is None:
                return
        message = None
        try:
            message = decode_message(record.value)
            if is_ahead and isinstance(message, Request) and message.source:
                message.source.overtook = 0  # nobody knows how old those that it overtook are
            self._route(message, record, read)
        except BadValue as error:
            capability = message.capability if isinstance(message, Addressed | Query) else None
            secret_fields = self._secret_fields_in(message)
            self._world.reject_record(record, _refusal(error), capability, secret_fields)
            if isinstance(message, Signal):
                refuse(self._world, message, _refusal(error))

    def _route(self, message: Message, record: Record, read: ReadInput | None) -> None:
        match message:
            case Request() if not self._must_wait(message):
                self._on_request(message, record, read)
            case Reply() | Progress() | Idle() | Release():
                self._on_word_of_call(message, record)
            case CallClosed():
                self._on_call_closed(message, record)
            case Locate():
                self._locator.on_locate(message)
            case Lease() | Handback() | StepsTaken() | Tick():
                self.jobs.leasing.on_message(message, record)
            case Erase():
                self._erasing.begin(message.data_keys)
            case Query():
                self._on_query(message, record)
            case ScheduleCommand():
                self._on_schedule_command(message, record)
            case _:
                self._on_deferrable(message, record)

    def _on_deferrable(self, message: Deferrable, record: Record) -> None:
        if isinstance(message, Answer) and self._forward(message.question_id, record):
            return
        if isinstance(message, Request) or self._must_wait(message):
            self._defer(message, record)
        elif isinstance(message, Answer):
            self._on_answer(message, record)
        else:
            self._steerer.steer(message, tag_of(record))

    def _secret_fields_in(self, message: Message | None) -> list[str]:
        if message is None:  # it may have been meant as a request to any of ours
            served = [*self._world.service._agents, *self._world.service._workflows]
            found = filter(None, (self._world.secret_fields_of(name, None) for name in served))
            return field_names(name for secrets in found for name in secrets.input)
        if isinstance(message, Answer):
            return self._questions.secret_fields_of(message)
        return secret_fields_in(message)

    # The caller's side.

    def _on_word_of_call(self, message: Reply | Progress | Idle | Release, record: Record) -> None:
        runs = self.runs
        is_here = runs.calls.open.get(message.call_id) or runs.load_caller(message.call_id)
        if not is_here and self._forward(message.call_id, record):
            return
        refusal = None
        match message:
            case Reply():
                self.runs.calls.on_reply(_storable(message))
            case Progress():
                self.runs.calls.on_events(message, message.events)
            case Idle():
                self.runs.calls.on_idle(message)
            case Release():
                if not self.runs.release(message):
                    refusal = "its run no longer waits for this call"
        if tag := tag_of(record):
            self._world.acknowledge(tag, refusal)

    def _on_call_closed(self, message: CallClosed, record: Record) -> None:
        self._state.delete(row_key("forward", message.call_id))
        home = partition_of(message.call_id, self._world.layout.partitions)
        if home == self._number:
            self.jobs.on_call_closed(message)
        elif message.capability in self._world.service._agents:  # a resize may have moved its steps
            self._world.effects.records.append(sent_on(record, home))

    def _forward(self, name: str, record: Record) -> bool:
        """Passes on a message for a call or a question that a resize has moved."""
        if row := self._state.get(row_key("forward", name), ForwardRow):
            self._world.effects.records.append(sent_on(record, row.partition))
        return row is not None

    # Before the history is read.

    def _must_wait(self, message: Deferrable) -> bool:
        if not self._state.table.is_reading("history"):
            return False
        if isinstance(message, Answer):
            return not self._questions.is_open(message.question_id)
        if not isinstance(message, Request):
            row = self.runs.find(message) or self.jobs.find(message)
            return row is None or row.outcome is not None
        # Or a new owner of agents would stall every run that calls them. A run sends each try
        # once, and an agent may run twice, so long as it needs no approval and spends no budget.
        agent, budget = self._world.service._agents.get(message.capability), message.budget
        is_free = agent and agent.approval is None and not (budget and budget.can_be_spent)
        return not (is_free and message.parent is not None and message.turn == (0, 1, 0))

    def _defer(self, message: Deferrable, record: Record) -> None:
        address = None if isinstance(message, Steering) else self._address_of(record)
        if isinstance(message, Request):
            self._check(Arrival(message, address, traceparent_of(record)), None)
        if isinstance(message, Signal | Answer):
            check_value(message.value, "the value")
        row = deferred_row(message, record, address)
        key = self.deferral.keep(row, self._requests.ownership.next_order())
        if isinstance(message, AnySteering):
            self._locator.ask_about(message, key)

    # Queries.

    def _on_query(self, query: Query, record: Record) -> None:
        address = reply_address(record)
        if address is None or address.topic != self._world.topics.client_replies:
            raise BadValue(f"a query is answered only on {self._world.topics.client_replies}")
        reports = reports_for(query, self._world.service.name, self._state.table)
        reports[-1].standing = self._standing() if query.census else None
        key = query.call_id.encode()
        self._world.effects.records += [
            Record(address.topic, address.partition, key, report.encode()) for report in reports
        ]

    # Requests.

    def _address_of(self, record: Record) -> ReplyAddress | None:
        address = reply_address(record)
        if address and not self._world.layout.may_reply_to(address.topic):
            raise BadValue(
                f"replies to topic {address.topic} are not allowed: add it to --reply-topics"
            )
        return address

    def _on_request(self, request: Request, record: Record, read: ReadInput | None) -> None:
        """With `read`, it has waited for its input already."""
        if request.erased or request.data_key in self._world.erased:
            request = erased_request(request)
        address = self._address_of(record)
        arrival = Arrival(request, address, traceparent_of(record), self._age_of(record))
        if request.erased and request.source is None:  # a record's run is still owed its result
            self._requests.refuse(arrival, erased_failure())
        elif request.is_early and self._is_for_a_workflow(request):
            self._requests.refuse(arrival, misrouted(may_have_happened=False))
        elif read is None and self._unopened.must_wait(request):
            self._check(arrival, None)
            self._unopened.keep(request, record, address, self._requests.ownership.next_order())
        else:
            self._take_home(arrival, record, read or read_input)

    def _take_home(self, arrival: Arrival, record: Record, read: ReadInput) -> None:
        request, came_under = arrival.request, arrival.request.data_key
        home = self._check(arrival, read)
        if tag := tag_of(record):
            self._world.acknowledge(tag)
        if home == self._number and request.source:
            home_of_run = self._homing.home_of_record(request, request.source)
            if home_of_run in (None, self._number):
                self._erasing.on_record_of(request)
            if home_of_run is None:
                self._world.count("repeated_requests", request.capability)
                return
            home = home_of_run
        # A new data key is stored only with the transaction, and the run might act before that.
        if home != self._number or request.data_key != came_under:
            headers = [*(arrival.address.request_headers() if arrival.address else [])]
            headers += trace_headers(arrival.traceparent)
            key = record_key_of(self._world, request)
            self._world.effects.records.append(
                Record(record.topic, home, key, request.encode(), headers)
            )
        elif self._is_for_a_workflow(request):
            self.runs.accept(arrival)
        else:
            self.jobs.accept(arrival)

    def _age_of(self, record: Record) -> Age:
        """The last owner may have read a request on its carrier, from which it was passed on."""
        if self._state.has_unmarked_leases and record.partition == self._number:
            partitions = self._world.layout.partitions
            if carried_for(record, partitions) is not None:
                return "oldest"
        return self._world.ages.of(record)

    def _check(self, arrival: Arrival, read: ReadInput | None) -> int:
        """With `read`, returns the partition that should handle the request next.

        Tells the caller of any `BadValue`, which then goes on to become a dead letter.
        """
        request = arrival.request
        request.secrets = self._world.secret_fields_of(request.capability, request.secrets)
        try:
            check_json(request.input_json, f"the input of {request.capability}")
            if request.not_before is not None and not self._world.table.has_history:
                raise BadValue(f"a call that is put off {NEEDS_FORMAT_2}")
            return self._homing.home_of(request, read) if read else self._number
        except BadValue as error:
            failure = _refusal(error).without(request.carried_secrets())
            failure.dead_lettered = True
            self._requests.refuse(arrival, failure)
            if request.parent is None:  # it gets no row, so this is all that a viewer can see
                self._world.event("ended", request, failure=failure)
            raise type(error)(failure.message) from None

    def _is_for_a_workflow(self, request: Request) -> bool:
        # A ticket whose workflow has been removed is parked, not failed.
        return request.source is not None or request.capability in self._world.service._workflows

    # People and operators.

    def _on_answer(self, answer: Answer, record: Record) -> None:
        self._obey(answer, record, partial(self._questions.answer, answer, self.runs.answer_type))

    def _on_schedule_command(self, command: ScheduleCommand, record: Record) -> None:
        if (home := self._schedules.home_of(command.name)) != self._number:
            self._world.effects.records.append(sent_on(record, home))
        else:
            self._obey(command, record, partial(self._schedules.carry_out, command))

    def _obey(self, message: Addressed, record: Record, act: Callable[[], object]) -> None:
        """A refusal goes to the sender if it has left an address, and else is a dead letter."""
        address, outcome = self._address_of(record), Outcome()
        try:
            outcome.output = act()
        except BadValue as error:
            if address is None:
                raise
            outcome.failure = _refusal(error)
        refusal, data_key = outcome.failure.message if outcome.failure else None, message.data_key
        self._world.acknowledge(tag_of(record), refusal, data_key=refusal and data_key)
        request = Request(capability=message.capability, call_id=message.call_id, data_key=data_key)
        self._requests.reply(request, outcome, [address] if address else [], None)

    def _on_question_closed(self, question: QuestionRow) -> None:
        if not (question.approval and self.jobs.on_decision(question)):
            self.runs.on_question_closed(question)


def _refusal(error: BadValue) -> Failure:
    return Failure(kind=error.kind, message=str(error), may_have_happened=False)


def _storable(reply: Reply) -> Reply:
    try:
        check_json(reply.output_json, f"the output of {reply.capability}")
    except BadValue as error:
        reply.output, reply.failure = None, Failure(kind=error.kind, message=str(error))
    return reply
