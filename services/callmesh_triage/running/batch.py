"""Sends a file's tickets through the input topic, and collects their results in order."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice

from callmesh.cli.output import counted, say
from callmesh.core.node.intake import run_id_of
from callmesh.errors import SetupError
from callmesh.kafka.inspector import Inspector
from callmesh.kafka.reader import Reader, from_beginning
from callmesh.kafka.sender import Sender
from callmesh.launch import Launcher
from callmesh.protocol.messages import Result
from callmesh.protocol.records import Record
from callmesh.protocol.values import BadValue, check_size
from callmesh.storage.ring import Ring
from callmesh.views.runs import RunView
from callmesh_triage.capabilities import Ticket, triage
from callmesh_triage.files import BadRow, Columns, File, read_tickets
from callmesh_triage.running.report import Report
from callmesh_triage.supervisor.service import service as supervisor

# Results are printed in order, so this many may have to be kept until a slow one comes.
MAX_IN_FLIGHT = 512
_SILENCE_SECONDS = 30.0

_WORKFLOW = supervisor._workflows[triage.name][max(supervisor._workflows[triage.name])]


@dataclass(frozen=True, slots=True)
class _Sendable:
    ticket: Ticket
    run_id: str
    value: bytes

    def record(self, topic: str) -> Record:
        return Record(topic, None, self.ticket.id.encode(), self.value)


class TicketFile:
    """Reads the file through once at the start, so that its faults show before the slow steps."""

    def __init__(self, path: File, columns: Columns) -> None:
        self._path, self._columns = path, columns
        self.count = 0
        self._uses: Counter[str] = Counter()  # of each run, since a file may repeat a ticket
        first_bad = None
        for row in self._rows(say):
            if isinstance(row, str):
                first_bad = first_bad or row
            else:
                self.count += 1
                self._uses[row.run_id] += 1
        if not self.count:
            raise SetupError(f"{path} has no valid ticket: {first_bad}")

    def triage(self, launcher: Launcher, report: Report) -> None:
        mesh = Inspector(launcher.connect())
        tickets, results = _topics_of(mesh)
        starts = mesh.cluster.ends(from_beginning(mesh.cluster, results))
        pending, rows = _Pending(self._uses, mesh.cluster.clients.storage.ring), self._rows()
        with (
            closing(Reader(mesh.cluster, starts)) as reader,
            closing(Sender(mesh.cluster.clients)) as sender,
        ):
            # A repeated ticket starts nothing, so its result is the one that is stored.
            pending.recall(mesh.find(pending.stored_ids(self._uses)))
            heard_at = time.monotonic()
            while (new := _take(rows, pending, report)) or pending:
                sender.send_and_wait(each.record(tickets) for each in new)
                launcher.check()
                for record in reader.poll():
                    pending.note(record)
                for sent, result in pending.ready():
                    heard_at = time.monotonic()
                    report.add(sent.ticket, result)
                if pending and time.monotonic() - heard_at > _SILENCE_SECONDS:
                    heard_at = time.monotonic()
                    _look_into(mesh.find(pending.waiting_for), pending, report, launcher)

    def print_results(self, launcher: Launcher, output: str) -> int:
        """Returns how many rows were skipped or failed."""
        with Report(output, self.count) as report:
            self.triage(launcher, report)
        report.summarise(launcher)
        return report.troubles

    def submit(self, mesh: Inspector) -> int:
        """Returns, once Kafka has every ticket, how many rows were skipped."""
        (topic, results), rows, skipped = _topics_of(mesh), self._rows(), 0
        with closing(Sender(mesh.cluster.clients)) as sender:
            while some := list(islice(rows, MAX_IN_FLIGHT)):
                sender.send_and_wait(r.record(topic) for r in some if isinstance(r, _Sendable))
                for why in (row for row in some if isinstance(row, str)):
                    skipped += 1
                    say(f"Skipped {why}")
        flags = mesh.cluster.settings.as_flags()
        say(f"Sent {counted(self.count, 'ticket')} to {topic}.")
        say(f"For the results: callmesh topics tail {results} --follow{flags}")
        return skipped

    def _rows(self, on_export: Callable[[str], None] = lambda _: None) -> Iterator[_Sendable | str]:
        """Each ticket, or what is wrong with its row."""
        for row in read_tickets(self._path, self._columns, on_export):
            if isinstance(row, BadRow):
                yield f"line {row.line}: {row.reason}"
                continue
            value = row.model_dump_json(exclude_none=True).encode()
            try:
                check_size(len(value), "it")  # it goes whole through the input topic
                yield _Sendable(row, run_id_of(_WORKFLOW, value), value)
            except BadValue as error:
                yield f"ticket {row.id}: {error}"


def _topics_of(mesh: Inspector) -> tuple[str, str]:
    offer, namespace = mesh.directory().find(triage.name), mesh.topics.namespace
    if not (offer and offer.input_topic and offer.output_topic):
        raise SetupError(
            f"triage has not run in namespace {namespace}: start `callmesh triage up`, or check -n"
        )
    return offer.input_topic, offer.output_topic


class _Pending:
    """Tickets that are sent and not yet reported, in the file's order."""

    def __init__(self, uses: Counter[str], ring: Ring | None) -> None:
        # With encryption a run's id is keyed, unless the run is older than that.
        self._keyed = {each: ring.digest("run", each) for each in uses} if ring else {}
        self._plain = {keyed: plain for plain, keyed in self._keyed.items()}
        self._order: deque[_Sendable] = deque()
        self._uses = uses
        self._results: dict[str, Result] = {}

    def __len__(self) -> int:
        return len(self._order)

    @property
    def waiting_for(self) -> set[str]:
        return self.stored_ids(sent.run_id for sent in self._order)

    def stored_ids(self, run_ids: Iterable[str]) -> set[str]:
        return {each for plain in run_ids for each in (plain, self._keyed.get(plain, plain))}

    def plain_id(self, stored_id: str) -> str:
        return self._plain.get(stored_id, stored_id)

    def add(self, sent: _Sendable) -> None:
        if not self._uses[sent.run_id]:
            raise SetupError("the file changed while it was being read")
        self._order.append(sent)

    def recall(self, runs: list[RunView]) -> None:
        for result in filter(None, (run.result for run in runs)):
            self._keep(result)

    def note(self, record: Record) -> None:
        with suppress(ValueError):  # someone else's record
            self._keep(Result.parse(record.value or b""))

    def _keep(self, result: Result) -> None:
        if self._uses[run_id := self.plain_id(result.run_id)]:
            self._results[run_id] = result

    def ready(self) -> Iterator[tuple[_Sendable, Result]]:
        while self._order and self._order[0].run_id in self._results:
            sent = self._order.popleft()
            yield sent, self._results[sent.run_id]
            self._uses[sent.run_id] -= 1
            if not self._uses[sent.run_id]:
                del self._results[sent.run_id], self._uses[sent.run_id]

    def oldest(self) -> _Sendable:
        return self._order[0]

    def give_up_oldest(self) -> None:
        self._order.popleft()


def _look_into(runs: list[RunView], pending: _Pending, report: Report, launcher: Launcher) -> None:
    """Says why nothing is coming, and stops waiting for runs that only an operator can move."""
    by_id = {pending.plain_id(run.id): run for run in runs}
    while pending:
        sent = pending.oldest()
        run = by_id.get(sent.run_id)
        if not run or (run.status != "parked" and not run.held_letters):
            report.still_waiting(run, launcher)
            return
        report.skip(f"ticket {sent.ticket.id}, which is {run.status}: {run.detail}")
        pending.give_up_oldest()


def _take(rows: Iterator[_Sendable | str], pending: _Pending, report: Report) -> list[_Sendable]:
    taken: list[_Sendable] = []
    while len(pending) < MAX_IN_FLIGHT and (row := next(rows, None)) is not None:
        if isinstance(row, str):
            report.skip(row)
        else:
            pending.add(row)
            taken.append(row)
    return taken
