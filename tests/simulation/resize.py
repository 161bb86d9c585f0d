"""`callmesh topics resize` on the in-memory log, which can be killed after any of its writes."""

from itertools import islice

from callmesh.core.resizing import messages, rows
from callmesh.core.resizing.homes import Homes
from callmesh.core.state.position import Position
from callmesh.protocol.records import Record
from callmesh.testing.host import MemoryHost
from simulation.clock import COPY_HEADER


class Resize:
    def __init__(self, log, service, before, after):
        self._log, self._service, self._before, self._after = log, service, before, after

    def run(self, most_writes=None):
        """Returns how many it made."""
        self._log.resized[self._service.name] = self._after
        host = MemoryHost(self._service, self._log, "resize")
        host.register()
        host.begin_reading(range(self._after))
        for part in list(host.unread):
            host.read(part)
        keyed = {w.capability.name for w in self._service._newest_workflows() if w.key}
        homes = Homes(host.table, self._before, self._after, keyed, self._log.partitions)
        rows.check_open_runs(homes)
        writes = 0
        for records, offsets in islice(self._groups(homes), most_writes):
            writes += 1
            self._log.append(records)
            self._log.committed |= {place: offset for place, (offset, _) in offsets.items()}
            self._log.ahead |= offsets
        return writes

    def _groups(self, homes):
        owner = rows.owner_for_all(homes.table).encode()
        yield self._group([rows.Change("state", n, "owner", owner) for n in range(self._after)])
        yield from map(self._group, rows.row_moves(homes, self._log.now + 86_400))
        yield from map(self._group, messages.deferred_moves(homes))
        name = self._service.name
        for lane in "requests", "control":
            for number in range(self._after):
                place = self._log.topics.of(name, lane), number
                start = self._log.committed.get((name, *place), 0)
                position = Position(start, self._log.ahead_of(name, place))
                for record in self._log.partition(*place)[start:]:
                    if position.has_taken(record.offset):
                        continue
                    changes = messages.take_unread(homes, record)
                    again = [record._replace(headers=[*record.headers, COPY_HEADER])]
                    records = again if changes is None else self._group(changes)[0]
                    position.move_to(record.offset + 1)
                    yield records, {(name, *place): (position.offset, position.ahead)}
        yield from map(self._group, rows.source_marks(homes))

    def _group(self, changes):
        topics, name = self._log.topics, self._service.name
        return [
            Record(topics.of(name, c), n, key.encode(), value) for c, n, key, value in changes
        ], {}
