"""One workflow and whichever worker owns it now, for tests that choose what a new owner reads."""

import json

from callmesh import Service
from callmesh.core import outside
from callmesh.core.node.queries import reports_for
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import Query
from callmesh.testing.host import MemoryHost
from callmesh.testing.log import MemoryLog
from kit.parts import flow


class Desk:
    def __init__(self, workflow, *, capability=flow, key=None, partitions=1, room=2000, **options):
        self.log, self.partitions = MemoryLog("test", partitions), partitions
        self.service, self.options = Service("desk", max_active_runs=room), options
        self.service.workflow(capability, key=key)(workflow)
        self.take_over()
        self.host.register()
        self.work()

    def take_over(self, store=None, *, with_history=True, **options):
        """Returns how many records of each changelog it had to read, on the last partition."""
        self.host = host = MemoryHost(
            self.service, self.log, "w", store=store, **self.options | options
        )
        host.begin_reading(range(self.partitions))
        unread = {
            c: len([r for r in self.changelog(c, n) if r.offset >= at])
            for (c, n), at in host.unread.items()
        }
        for part in [part for part in host.unread if with_history or part[0] != "history"]:
            host.read(part)
        host.claim()
        host.cut_and_commit()
        host.node.serve(host.now)
        return unread

    def stop(self):
        self.host.core.release(self.log.now)
        self.host.take_effects()
        self.host.cut_and_commit()

    def changelog(self, name, partition=0):
        return self.log.partition(f"test.desk.{name}", partition)

    def turn(self):
        """Returns whether there may be more to do."""
        host = self.host
        worked = host.follow_registry() | host.poll_all() | host.node.take_turn(host.now, 100)
        host.take_effects()
        if host.node.commit_within is None:
            return worked
        host.cut_and_commit()
        return True

    def work(self):
        while self.turn():
            pass

    def start(self, text, run_id=None, *, key=None, work=True):
        request = outside.new_request(flow, text, run_id or text, None, None, self.log.now)
        request.key = key
        address = ReplyAddress(topic="test.replies", partition=0)
        server = self.host.directory.find(flow.name)
        self._send(outside.request_record(self.log.topics, server, request, address), work)

    def steer(self, message, partition=0, *, work=True):
        self._send(outside.control_record(self.log.topics, "desk", partition, message), work)

    def signal(self, run_id, value="gone", partition=0, *, work=True):
        self.steer(outside.new_signal(flow.name, run_id, "go", value), partition, work=work)

    def _send(self, record, work):
        self.log.append([record])
        if work:
            self.work()

    def replies(self):
        return [json.loads(record.value).get("output") for record in self.log.read("test.replies")]

    def ask(self, **query):
        return reports_for(Query(call_id="q", **query), "desk", self.host.table.partitions[0])
