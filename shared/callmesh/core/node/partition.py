"""One owned partition: restores it, and takes each message to the part that it concerns."""

from collections.abc import Iterable

from callmesh.core.agents.jobs import Jobs
from callmesh.core.agents.scheduler import Scheduler
from callmesh.core.calling.breakers import Breakers
from callmesh.core.runs.quarantine import Quarantine
from callmesh.core.runs.run import Instances
from callmesh.core.runs.runs import Runs
from callmesh.core.serving.questions import Questions
from callmesh.core.serving.request_log import Arrival, RequestLog
from callmesh.core.state.observations import Census, Notice
from callmesh.core.state.partition_state import PartitionState
from callmesh.core.state.world import World
from callmesh.protocol.headers import ReplyAddress, reply_address, trace_headers, traceparent_of
from callmesh.protocol.messages import (
    Answer,
    Cancel,
    DeadlockProbe,
    Failure,
    Idle,
    Message,
    Outcome,
    PauseRun,
    Release,
    Reply,
    Request,
    RetryRun,
    Signal,
    Source,
    decode_message,
    secret_fields_in,
)
from callmesh.protocol.names import partition_of
from callmesh.protocol.records import Record
from callmesh.protocol.registry import entry_partition
from callmesh.protocol.rows import (
    AccountRow,
    CallRow,
    DetachedRow,
    EarlyRow,
    Expiring,
    JobRow,
    MovedRow,
    OwnerRow,
    QuestionRow,
    Row,
    RunRow,
    SourceRow,
    decode_row,
    row_key,
)
from callmesh.protocol.secrets import field_names
from callmesh.protocol.values import BadValue, check_value

_Steering = Cancel | Signal | RetryRun | PauseRun | DeadlockProbe


class Partition:
    def __init__(
        self,
        world: World,
        number: int,
        scheduler: Scheduler,
        breakers: Breakers,
        instances: Instances,
        quarantine: Quarantine,
    ) -> None:
        self._world = world
        self._number = number
        self._state = PartitionState(world, number)
        self._requests = RequestLog(self._state)
        self._questions = questions = Questions(self._state, self._on_question_closed)
        self.jobs = Jobs(self._state, self._requests, scheduler, questions)
        self.runs = Runs(self._state, self._requests, breakers, instances, quarantine, questions)

    def restore(self, rows: Iterable[tuple[str, bytes]]) -> None:
        work: list[tuple[str, JobRow | RunRow]] = []
        calls: list[CallRow] = []
        for key, value in rows:
            match row := decode_row(key, value):
                case EarlyRow(expires_at=float(when)):
                    self._requests.early.restore(key, when)
                case Expiring(expires_at=float(when)):
                    self._state.expire(key, when)
                case JobRow() | RunRow():
                    self._requests.restore(row)
                    work.append((key, row))
                case CallRow():
                    calls.append(row)
                case _:
                    self._restore_other(row)
        work.sort(key=lambda item: item[1].order)
        self.runs.restore([(key, row) for key, row in work if isinstance(row, RunRow)], calls)
        for key, row in work:
            if isinstance(row, JobRow):
                self.jobs.restore(key, row)

    def _restore_other(self, row: Row) -> None:
        match row:
            case QuestionRow():
                self._questions.restore(row)
            case DetachedRow():
                self.runs.detached.restore(row)
            case AccountRow():
                self.runs.calls.budgets.restore(row)
            case OwnerRow():
                self._state.after_crash = not row.released

    def count_into(self, census: Census) -> None:
        self.runs.count_into(census)
        self.jobs.count_into(census)
        census.questions += len(self._questions)

    def mark(self, *, released: bool) -> None:
        self._state.put("owner", OwnerRow(released=released))

    def drop(self) -> None:
        self.jobs.drop()
        self.runs.drop()
        self._world.timers.drop(self._number)

    def on_record(self, record: Record) -> None:
        message = None
        try:
            message = decode_message(record.value)
            match message:
                case Request():
                    self._on_request(message, record)
                case Reply():
                    self.runs.calls.on_reply(_storable(message))
                case Idle():
                    self.runs.calls.on_idle(message)
                case Answer():
                    self._on_answer(message, record)
                case Release():
                    self.runs.calls.on_release(message)
                case _:
                    self._steer(message)
        except BadValue as error:
            capability = message.capability if message else None
            secret_fields = self._secret_fields_in(message)
            self._world.reject_record(record, _refusal(error), capability, secret_fields)

    def _secret_fields_in(self, message: Message | None) -> list[str]:
        if message is None:  # it may have been meant as a request to any of ours
            served = [*self._world.service._agents, *self._world.service._workflows]
            found = filter(None, (self._world.secret_fields_of(name, None) for name in served))
            return field_names(name for secrets in found for name in secrets.input)
        if isinstance(message, Answer):
            return self._questions.secret_fields_of(message)
        return secret_fields_in(message)

    # Requests.

    def _address_of(self, record: Record) -> ReplyAddress | None:
        address = reply_address(record)
        if address and not self._world.layout.may_reply_to(address.topic):
            raise BadValue(
                f"replies to topic {address.topic} are not allowed: add it to --reply-topics"
            )
        return address

    def _on_request(self, request: Request, record: Record) -> None:
        request.secrets = self._world.secret_fields_of(request.capability, request.secrets)
        address = self._address_of(record)
        arrival = Arrival(request, address, traceparent_of(record))
        try:
            check_value(request.input, f"the input of {request.capability}")
            home = self._home_of(request)
        except BadValue as error:
            failure = _refusal(error).without(request.carried_secrets())
            failure.dead_lettered = True
            self._requests.refuse(arrival, failure)
            if request.parent is None:  # it gets no row, so this is all that a viewer can see
                self._world.event("ended", request, failure=failure)
            raise type(error)(failure.message) from None
        if home == self._number and request.source and not request.source.counted:
            if self._was_taken_in(request, request.source):
                self._world.count("repeated_requests", request.capability)
                return
            home = self._name_run(request, request.source)
        if home != self._number:
            headers = [*(address.request_headers() if address else [])]
            headers += trace_headers(arrival.traceparent)
            self._world.effects.records.append(
                Record(record.topic, home, request.call_id.encode(), request.encode(), headers)
            )
        elif self._is_for_a_workflow(request):
            self.runs.accept(arrival)
        else:
            self.jobs.accept(arrival)

    def _home_of(self, request: Request) -> int:
        """The partition that should handle the request next. Fills in a keyed run's key."""
        partitions = self._world.layout.partitions
        workflow = self._world.service._newest(request.capability)
        if request.key is None and workflow and workflow.key:
            entry = entry_partition(request.capability, request.call_id, True, partitions)
            if entry != self._number:
                return entry
            moved_key = row_key("moved", request.capability, request.call_id)
            if moved := self._state.get(moved_key, MovedRow):
                request.key = moved.key
            else:
                request.key = workflow.key_of(workflow.capability._decode_input(request.input))
            expires_at = self._world.now + self._world.layout.duplicate_window
            self._state.put(moved_key, MovedRow(key=request.key or "", expires_at=expires_at))
        return partition_of(request.call_id if request.key is None else request.key, partitions)

    def _name_run(self, request: Request, source: Source) -> int:
        """Gives a record's request its own id, and returns the partition that owns it.

        It keeps the id that it came under if the first release accepted a run with that id.
        """
        if source.run_id in (None, request.call_id):
            return self._number
        stored = self.runs.find(request)
        if stored and stored.request.source and stored.request.source.run_id is None:
            text = (
                f"skipped {source.topic}[{source.partition}]@{source.offset}: it parses to the "
                f"same value as run {request.call_id}, which an earlier release accepted"
            )
            self._world.effects.warnings.append(Notice(text, request, is_run=True))
            return self._number
        request.call_id, source.counted = source.run_id or "", True
        # Offsets rise only along one path, and in a rolling upgrade an older worker compares them.
        source.topic_id = f"{source.topic_id[:200]}/{self._number}"
        return self._home_of(request)

    def _was_taken_in(self, request: Request, source: Source) -> bool:
        """True when the group's offsets have expired, and intake is reading old records again."""
        key = row_key("source", request.capability, source.topic_id, source.partition)
        highest = self._state.get(key, SourceRow)
        if highest is not None and source.offset <= highest.offset:
            return True
        self._state.put(key, SourceRow(offset=source.offset))
        return False

    def _is_for_a_workflow(self, request: Request) -> bool:
        # A ticket whose workflow has been removed is parked, not failed.
        return request.source is not None or request.capability in self._world.service._workflows

    # People.

    def _on_answer(self, answer: Answer, record: Record) -> None:
        address, outcome = self._address_of(record), Outcome()
        try:
            self._questions.answer(answer, self.runs.answer_type)
        except BadValue as error:
            if address is None:
                raise
            outcome.failure = _refusal(error)
        request = Request(capability=answer.capability, call_id=answer.call_id)
        self._requests.reply(request, outcome, [address] if address else [], None)

    def _on_question_closed(self, question: QuestionRow) -> None:
        if not (question.approval and self.jobs.on_decision(question)):
            self.runs.on_question_closed(question)

    # Steering.

    def _steer(self, message: _Steering) -> None:
        if isinstance(message, Signal):
            check_value(message.value, f"signal {message.name}")
        run = self.runs.find(message)
        row = run or self.jobs.find(message)
        if row is None and self._relay(message):
            return
        if not isinstance(message, Cancel):
            self._steer_run(message, run)
            return
        if row is None or (message.up_to and message.up_to > row.request.turn):
            self._requests.early.keep(message)
            if run is not None and run.outcome is None:
                self._requests.early.hold(message)
        (self.runs if run else self.jobs).cancel(message)

    def _steer_run(
        self, message: Signal | RetryRun | PauseRun | DeadlockProbe, run: RunRow | None
    ) -> None:
        match message:
            case Signal() | PauseRun() if message.capability in self._world.service._agents:
                raise BadValue(f"{message.capability} is an agent, and takes no signals or pauses")
            case Signal() | PauseRun() if run is None:
                self._requests.early.keep(message)
            case Signal():
                self.runs.signal(message)
            case PauseRun():
                self.runs.pause(message)
            case DeadlockProbe():
                self.runs.probe(message)
            case RetryRun():
                self.runs.retry(message)

    def _relay(self, message: _Steering) -> bool:
        """Sends a message after a keyed run; to every partition, if its key is not known here."""
        workflow = self._world.service._newest(message.capability)
        if message.relayed or workflow is None or workflow.key is None:
            return False
        partitions = self._world.layout.partitions
        moved = self._state.get(row_key("moved", message.capability, message.call_id), MovedRow)
        targets = [partition_of(moved.key, partitions)] if moved else range(partitions)
        if isinstance(message, Signal) and len(targets) > 1:
            message.copied = True
        topic = self._world.topics.of(self._world.service.name, "control")
        key, value = message.call_id.encode(), message.model_copy(update={"relayed": True}).encode()
        others = [target for target in targets if target != self._number]
        self._world.effects.records += [Record(topic, target, key, value) for target in others]
        return len(others) == len(targets)


def _refusal(error: BadValue) -> Failure:
    return Failure(kind=error.kind, message=str(error), may_have_happened=False)


def _storable(reply: Reply) -> Reply:
    try:
        check_value(reply.output, f"the output of {reply.capability}")
    except BadValue as error:
        reply.output, reply.failure = None, Failure(kind=error.kind, message=str(error))
    return reply
