"""Gives a stopped service more partitions. `core/resizing/` decides what goes where. Blocks.

No worker may serve a table that is half moved: it would take work that it cannot find for new. So
the first step marks every partition's `owner` row, which stops any worker that reads it, and the
last step takes all the marks off at once. Between them, any step can be done again.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import get_args

from callmesh.core.resizing import messages, rows
from callmesh.core.resizing.homes import Homes
from callmesh.core.resizing.rows import Change
from callmesh.core.state.position import Position
from callmesh.core.state.table import Table
from callmesh.errors import SetupError
from callmesh.kafka.clients import Clients
from callmesh.kafka.encryption import check_as_client
from callmesh.kafka.inspector import Inspector
from callmesh.kafka.operations import Group, write_in_groups
from callmesh.kafka.reader import from_beginning, read_all
from callmesh.kafka.replica import Replica
from callmesh.kafka.sender import send_once
from callmesh.kafka.topic_ids import ahead_in, label_for
from callmesh.protocol.names import Lane
from callmesh.protocol.records import Place, Record
from callmesh.protocol.rows import OwnerRow, Resize


@dataclass
class Resized:
    service: str
    before: int
    after: int
    rows: int = 0
    messages: int = 0
    workers: int = 0


class Resizer:
    def __init__(self, mesh: Inspector, service: str, partitions: int) -> None:
        self._cluster, self._topics = mesh.cluster, mesh.topics
        self._service = service
        self._clients = Clients(mesh.cluster.settings, service, mesh.cluster.clients.storage)
        self._names = [self._topics.of(service, lane) for lane in get_args(Lane)]
        self._found = self._cluster.describe(self._names)
        if self._topics.of(service, "state") not in self._found:
            raise SetupError(f"there is no service {service} in namespace {self._topics.namespace}")
        if missing := [name for name in self._names if name not in self._found]:
            raise SetupError(
                f"{missing[0]} does not exist: run `callmesh topics provision --upgrade`"
            )
        self._directory = directory = mesh.directory()
        check_as_client(directory, self._clients.storage)
        self._offers = [e for e in directory.registrations.values() if e.service == service]
        self._after = partitions

    def run(self, *, dry_run: bool) -> Resized:
        with closing(Replica(self._cluster, self._service)) as replica:
            resize = self._plan(rows.owners_of(replica.table))
            resized = Resized(self._service, resize.before, resize.after, workers=self._workers())
            if resize.before == resize.after:
                return resized
            rows.check_open_runs(self._homes(replica.table, resize))
            if dry_run:
                return self._count(replica, resize, resized)
            mark = replace(rows.owner_for_all(replica.table), resize=resize)
        self._check_stopped()
        self._mark(mark, self._found[self._topics.of(self._service, "state")].partitions)
        self._check_stopped()  # one that joins from now on reads the marks
        self._cluster.grow(self._names, resize.after)
        self._mark(mark, resize.after)
        self._tell_callers(resize)
        with closing(Replica(self._cluster, self._service)) as replica:
            replica.read_history()
            homes = self._homes(replica.table, resize)
            resized.rows = self._write(self._row_groups(self._row_moves(homes)))
            resized.messages = self._write(self._unread_groups(homes))
            self._write(self._row_groups(rows.source_marks(homes)))
        self._mark(replace(mark, resize=None), resize.after)
        return resized

    def _plan(self, owners: list[OwnerRow]) -> Resize:
        for begun in filter(None, (owner.resize for owner in owners)):
            if begun.after != self._after:
                raise SetupError(f"a resize to {begun.after} has begun: run that again first")
            return begun
        counts = [info.partitions for info in self._found.values()]
        if self._after < max(counts):
            raise SetupError(
                f"service {self._service} has {max(counts)} partitions, and Kafka cannot remove any"
            )
        # Its topics may have been grown by hand, which moved no rows.
        before = min(counts + [offer.partitions for offer in self._offers])
        return Resize(before=before, after=self._after)

    def _count(self, replica: Replica, resize: Resize, resized: Resized) -> Resized:
        replica.read_history()
        homes = self._homes(replica.table, resize)
        resized.rows = sum(1 for _ in self._row_moves(homes))
        resized.messages = sum(1 for _ in self._unread_groups(homes))
        return resized

    def _homes(self, table: Table, resize: Resize) -> Homes:
        for number in range(resize.after):
            table.open(number)
        keyed = {offer.capability for offer in self._offers if offer.keyed}
        return Homes(table, resize.before, resize.after, keyed, self._first_count(resize))

    def _first_count(self, resize: Resize) -> int:
        return next(filter(None, (offer.first_partitions for offer in self._offers)), resize.before)

    def _workers(self) -> int:
        return self._cluster.members([self._clients.prefix])[self._clients.prefix]

    def _check_stopped(self) -> None:
        if count := self._workers():
            raise SetupError(
                f"service {self._service} has {count} of its workers up: stop them, and run this "
                "again. Calls to it wait meanwhile, and a killed worker counts for a few seconds"
            )

    def _mark(self, owner: OwnerRow, partitions: int) -> None:
        marks = [Change("state", number, "owner", owner.encode()) for number in range(partitions)]
        self._write(self._row_groups([marks]))

    def _tell_callers(self, resize: Resize) -> None:
        counts = {"partitions": resize.after, "first_partitions": self._first_count(resize)}
        ours = [offer.model_copy(update=counts) for offer in self._offers]
        # Calls go to the latest to register, so another service that has them now must keep them.
        winners = (self._directory.find(offer.capability) for offer in ours)
        entries = ours + [entry for entry in winners if entry and entry.service != self._service]
        registry = self._topics.registry
        send_once(self._clients, [Record(registry, 0, e.key.encode(), e.encode()) for e in entries])

    def _row_moves(self, homes: Homes) -> Iterator[list[Change]]:
        forward_until = time.time() + self._cluster.settings.duplicate_window
        return chain(rows.row_moves(homes, forward_until), messages.deferred_moves(homes))

    def _row_groups(self, moves: Iterable[list[Change]]) -> Iterator[Group]:
        return (Group(self._records_of(move)) for move in moves)

    def _unread_groups(self, homes: Homes) -> Iterator[Group]:
        lanes: list[Lane] = ["requests", "control"]
        starts = from_beginning(self._cluster, *(self._topics.of(self._service, x) for x in lanes))
        commits = self._cluster.commits(self._clients.prefix, list(starts))
        starts |= {place: offset for place, (offset, _) in commits.items()}
        positions = {place: Position(0) for place in starts}
        positions |= {
            place: Position(at, ahead_in(label)) for place, (at, label) in commits.items()
        }
        ends: dict[Place, int] = self._cluster.ends(starts)
        for record in read_all(self._cluster, starts):
            position = positions[record.place]
            # One past the end may be one that we have written again.
            if record.offset < ends[record.place] and not position.has_taken(record.offset):
                changes = messages.take_unread(homes, record)
                records = [record] if changes is None else self._records_of(changes)
                position.move_to(record.offset + 1)
                label = label_for(self._found[record.topic].id, position.ahead)
                yield Group(records, {record.place: (position.offset, label)})

    def _records_of(self, changes: Sequence[Change]) -> list[Record]:
        return [
            Record(self._topics.of(self._service, changelog), partition, key.encode(), value)
            for changelog, partition, key, value in changes
        ]

    def _write(self, groups: Iterable[Group]) -> int:
        # Under one id, so that a second resize ends the first, and its open transaction.
        return write_in_groups(self._clients, groups, f"{self._clients.prefix}.resize")
