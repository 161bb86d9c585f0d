"""One seed: some work, a spell of faults, and then a calm in which everything must end."""

import random
import re
import traceback
from collections import Counter
from functools import cache

from callmesh.core.node.announce import registrations
from callmesh.core.state.directory import Directory
from callmesh.protocol.headers import FOR_PARTITION
from callmesh.protocol.records import Record
from callmesh.protocol.rows import decode_row
from callmesh.testing.log import MemoryLog
from simulation.agents import Agents
from simulation.auditor import Auditor
from simulation.blobs import Blobs
from simulation.clock import COPY_HEADER, Clock
from simulation.collectors import Collectors
from simulation.commitment import Commitment
from simulation.delays import Delays
from simulation.faults import Faults
from simulation.features import Features
from simulation.group import Group
from simulation.leftovers import check_empty, check_idle, check_store
from simulation.people import People
from simulation.repeats import Repeats
from simulation.services import services
from simulation.steps import Steps
from simulation.takes import Takes
from simulation.timetables import Timetables
from simulation.violation import Violation, require

_NAMESPACE = "sim"
_STORM_SECONDS = 20.0
_CALM_SECONDS = 3000.0
_MAX_TICKS = 100_000
_LOCATED = re.compile(rb'"type":"locate".*"home"')


class SeedFailed(AssertionError):
    def __init__(self, simulation, why):
        self.why = why
        super().__init__(
            f"{simulation.clock.transcript()}\n\nSeed {simulation.seed} failed: {why}\n"
            f"To run it again: make simulate FIRST={simulation.seed} SEEDS=1"
            + " BLOBS=1"
            * simulation.blobs.is_on
        )


class Simulation:
    """With `plan_of`, every run follows the plan that it gives for the run's name.

    With `features`, it uses those that are named, in place of those that the seed would draw.
    """

    def __init__(self, seed, plan_of=None, *, has_blobs=False, features=None):
        self.seed, self.plan_of = seed, plan_of
        self.features = Features(seed, () if plan_of else features)
        self.rng = rng = random.Random(seed)
        self.log = MemoryLog(_NAMESPACE, rng.randint(1, 3))
        self.clock = Clock(self.log)
        self.blobs = Blobs(self, is_on=has_blobs)
        self.seen = Counter()
        self.latency = rng.choice([0.01, 0.05, 0.3])
        self.skew = rng.choice([0, 0, 0.5, 5])
        self.layout = {"max_runs_in_memory": rng.choice([0, 1, 1000, 1000])}
        self.layout |= {"sweep_after": rng.choice([10, 5000]), "agent_queue": rng.choice([0, 256])}
        if rng.random() < 0.3:
            self.layout |= {"overflow_at": 1, "max_queued": 2, "max_deferred": 2}
        self.slowest_read = rng.choice([0.1, 1.5])  # of a few records of history
        self.log.deletions_kept_seconds = 120.0
        if seed % 3 == 2:  # so small that the work of one input is spread over several commits
            self.layout["max_batch_bytes"] = 2000
        self.layout |= self.features.layout
        self.groups = [Group(self, service) for service in self._draw_services()]
        self.heavy_steps = rng.choice([0, 0, 0.1, 0.5])
        self.repeats = Repeats(self.seen)
        self.takes = Takes(self)
        # A chosen plan looks for one race, which the commits of steps would make rarer.
        self.steps = Steps(self, is_on=plan_of is None)
        self.commitment = Commitment()
        self.carrier_news = rng.choice([0, 0.1, 0.5])
        self.silent = set()
        self.may_blame_the_innocent = False
        self.directory = Directory()
        self.agents = Agents(rng, self.clock)
        self.people = People(self)
        self.delays = Delays(self)
        self.timetables = Timetables(self)
        self.collectors = Collectors(self)
        self.faults = Faults(self)
        self.auditor = Auditor(self)
        self._deaths = {group: [] for group in self.groups}
        self._read_up_to = 0
        self._asked = set()

    def _draw_services(self):
        features, most_runs = self.features, self.rng.choice([1, 2, 1000])
        options = (most_runs, features.declaration) if features.fairness else (most_runs,)
        self.without_schedules = services(*options)
        if not features.schedules or features.rng.random() < 0.6:
            return self.without_schedules
        capability = features.rng.choice(["flow", "keyed", "child", "plain"])
        overlap = features.rng.choice(["allow", "skip", "wait"])
        return services(most_runs, features.declaration, (capability, overlap))

    def run(self):
        try:
            with self.features.limits():
                self._begin()
                self._run_to_the_end()
            self.collectors.check_all_expired()
            for group in self.groups:
                check_empty(self.log, group)
        except Violation as violation:
            raise SeedFailed(self, str(violation)) from None
        except Exception:
            raise SeedFailed(self, traceback.format_exc()) from None
        return self

    def _run_to_the_end(self):
        for _ in range(_MAX_TICKS):
            self._follow_log()
            if not self.clock.tick():
                return
        require(False, f"it is still busy after {_MAX_TICKS:,} ticks")

    def group_of(self, capability):
        name = self.directory.find(capability).service
        return next(group for group in self.groups if group.service.name == name)

    def count_death(self, group, by_poison):
        """Work fails as `crashed` once three workers died with it, and the last had it alone."""
        deaths = self._deaths[group]
        deaths.append(by_poison)
        self.seen["poisonings"] += by_poison
        self.may_blame_the_innocent |= len(deaths) >= 3 and not by_poison

    def on_outage_changed(self):
        self.silent = {group.service.name for group in self.groups if group.down}
        for group in self.groups:
            for worker in group.alive:
                worker.wake()

    def _begin(self):
        self.clock.note("seed", self.seed, "has", self.log.partitions, "partitions;", self.layout)
        self.clock.note("seed", "uses", self.features.names, self.features.small_limits)
        for group in self.groups:
            records = _registry_records(group.service, self.log.partitions)
            self.log.append(records)
            for record in records:
                self.directory.apply(record)
            for _ in range(self.rng.randint(1, 3)):
                group.start_worker()
        self._read_up_to = len(self.log.in_order)
        self.people.schedule(_STORM_SECONDS)
        if self.features.schedules:
            self.timetables.schedule(_STORM_SECONDS)
        self.faults.schedule(_STORM_SECONDS)
        self.clock.after(_STORM_SECONDS + _CALM_SECONDS, self._demand_progress)

    def _follow_log(self):
        records = self.log.in_order
        while self._read_up_to < len(records):
            record = records[self._read_up_to]
            self._read_up_to += 1
            is_copy = COPY_HEADER in record.headers
            self.clock.note("  copy" if is_copy else "", record)
            if record.topic.endswith((".state", ".history")):
                self._count_row(record)
                if record.key.startswith(b"job/") and b'"outcome"' in (record.value or b""):
                    self.repeats.on_ended(record.key.decode())
                if self.features.lasting and record.key.startswith(b"entry/"):
                    self.collectors.on_entry(record)
                self._look_for_question(record)
                continue
            if record.topic == self.log.topics.registry:
                self.directory.apply(record)
            if not is_copy:
                self.auditor.read(record)
                self.seen["carried records"] += record.header(FOR_PARTITION) is not None
                for kind in "lease", "handback", "recall":
                    self.seen[f"{kind}s"] += f'"type":"{kind}"'.encode() in (record.value or b"")
                self.seen["runs located"] += bool(_LOCATED.search(record.value or b""))
                if record.topic.endswith((".requests", ".replies", ".control")):
                    self.faults.maybe_copy(record)
            self._wake_readers(record)
        self.auditor.on_transaction_read()

    def _count_row(self, record):
        self.seen["deferred messages"] += record.key.startswith(b"deferred/") and bool(record.value)
        self.seen["signals in mailboxes"] += record.key.startswith(b"mail/") and bool(record.value)
        for what in b'"dormant"', b'"share"', b'"line":"woken"', b'"line":"new"', b'"line":"job"':
            self.seen[f"rows with {what.decode()}"] += what in (record.value or b"")

    def _look_for_question(self, record):
        if record.value and record.key.startswith(b"question/"):
            row = decode_row("", record.value)
            if row.state == "open" and (row.id, row.asked_at) not in self._asked:
                self._asked.add((row.id, row.asked_at))  # a sweep writes its row again
                service, _ = self.log.topics.split(record.topic)
                self.commitment.on_question(row)
                self.people.on_question(service, record.partition, row)

    def _wake_readers(self, record):
        for_all = record.topic == self.log.topics.registry
        source = record.topic, record.partition
        for group in self.groups:
            for worker in group.processes:
                if for_all or source in worker.host.fetched:
                    worker.wake()

    def _demand_progress(self):
        self.auditor.check_all_ended()
        self.takes.check_all_taken()
        for group in self.groups:
            for worker in group.alive:
                check_idle(worker)
                check_store(worker)
        # Rows must expire under a new owner too.
        self.rng.choice(self.rng.choice(self.groups).alive).die("killed, with all work done")


@cache
def _registry_records(service, partitions):
    topic = MemoryLog(_NAMESPACE, partitions).topics.registry
    entries = registrations(service, _NAMESPACE, partitions, 0.0)
    return [Record(topic, 0, entry.key.encode(), entry.encode()) for entry in entries]
