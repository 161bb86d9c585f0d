"""Prometheus metrics. They share the default registry, so a handler's own are served too."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import get_args

from prometheus_client import REGISTRY, Counter, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from callmesh.core.state.observations import (
    Census,
    Countable,
    Counted,
    Ended,
    Observation,
    Queued,
    WaitedInKafka,
)
from callmesh.monitoring.histograms import Durations
from callmesh.protocol.messages import RunState, Status
from callmesh.protocol.reports import Full
from callmesh.service import Service

# Anyone can name a capability in a request, and every name would be a series for ever.
MAX_CAPABILITIES = 500
_OTHER = "(other)"

_COUNTED: dict[Countable, str] = {
    "retries": "Failed attempts that were tried again",
    "waits": "Attempts that found their capability unavailable, and waited",
    "timeouts": "Calls that ran past their timeout",
    "dead_letters": "Dead letters written",
    "late_replies": "Replies to an attempt that was no longer wanted",
    "repeated_requests": "Requests that were known already",
}
_ENDINGS = {
    "run": ("runs", "Runs that ended"),
    "agent": ("agent_requests", "Requests that an agent finished"),
    "call": ("calls", "Calls of this service's runs that ended"),
}


class Metrics(Collector):
    """Made once in a process. `census` is called from a scrape's thread, and may give None."""

    def __init__(self, service: Service, restarts: int, census: Callable[[], Census | None]):
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._service = service
        self._restarts = restarts
        self._census = census
        self._names: dict[str, None] = {}
        by, by_outcome = ["service", "capability"], ["service", "capability", "outcome"]
        self._counted = {
            name: Counter(f"callmesh_{name}", text, by) for name, text in _COUNTED.items()
        }
        self._ended = {
            kind: Counter(f"callmesh_{name}", text, by_outcome)
            for kind, (name, text) in _ENDINGS.items()
        }
        self._durations = {
            kind: Durations(f"{kind}_duration", f"{text}, by how long they took", by)
            for kind, (_, text) in _ENDINGS.items()
        }
        self._spent = {
            "tokens": Counter("callmesh_tokens", "Tokens that agents reported", by),
            "usd": Counter("callmesh_cost_usd", "US dollars that agents reported", by),
        }
        self._queue = Durations("queue", "Waits in a worker, from ready to begun", by)
        topic_wait = Durations("topic_wait", "Waits of new work in Kafka", ["service"])
        commits = Durations("commit_duration", "Transactions committed", ["service"])
        restores = Durations("restore_duration", "Takeovers of partitions", ["service"])
        self._restored_rows = Counter("callmesh_restored_rows", "Rows restored", ["service"])
        recoveries = Counter("callmesh_recoveries", "Evictions and failed commits", ["service"])
        self._recoveries = recoveries.labels(service.name)
        self._histograms = [*self._durations.values(), self._queue, topic_wait, commits, restores]
        self._topic_wait, self._commits, self._restores = (
            each.series[service.name,] for each in (topic_wait, commits, restores)
        )
        self._start_at_zero("run", service._workflows)
        self._start_at_zero("agent", service._agents)
        self._label(None)
        REGISTRY.register(self)

    def observe(self, observations: Iterable[Observation]) -> None:
        endings: defaultdict[tuple[str, str, Status], list[Ended]] = defaultdict(list)
        for each in observations:
            if type(each) is Ended:
                endings[each.kind, each.row.request.capability, each.outcome.status].append(each)
            elif type(each) is Queued:
                self._queue.series[self._label(each.capability)].observe(each.seconds)
            elif type(each) is WaitedInKafka:
                self._topic_wait.observe(each.seconds)
            elif type(each) is Counted:
                self._counted[each.what].labels(*self._label(each.capability)).inc()
        for (kind, capability, status), alike in endings.items():
            self._observe_ends(kind, self._label(capability), status, alike)

    def note_offers(self, capabilities: Iterable[str]) -> None:
        """What this service's runs could call."""
        if self._service._workflows:
            self._start_at_zero("call", capabilities)

    def note_recovery(self) -> None:
        self._recoveries.inc()

    def note_commit(self, seconds: float) -> None:
        self._commits.observe(seconds)

    def note_restore(self, seconds: float, rows: int) -> None:
        self._restores.observe(seconds)
        self._restored_rows.labels(self._service.name).inc(rows)

    def describe(self) -> list[GaugeMetricFamily]:
        return []  # or registering would take a census

    def collect(self) -> Iterator[Metric]:
        yield from (each.family() for each in self._histograms)
        census = self._census()
        yield self._gauge("ready", "Whether the worker serves", [], {(): census is not None})
        yield self._gauge("fresh_starts", "Failures in a row", [], {(): self._restarts})
        if census is None:
            return
        yield self._gauge("partitions", "Partitions owned", [], {(): census.partitions})
        yield self._gauge("open_questions", "Waits for a person", [], {(): census.questions})
        yield self._gauge("suspects", "Work that is being isolated", [], {(): census.suspects})
        states = itertools.product(self._service._workflows, get_args(RunState))
        runs: dict[tuple[str, ...], float] = dict.fromkeys(states, 0)
        for key, count in census.runs.items():
            runs[key] = count
        yield self._gauge("open_runs", "Open runs", ["capability", "state"], runs)
        yield from self._backpressure(census)
        known = [name for name in list(self._names) if name]
        for name, text, names, values in (
            ("open_agent_requests", "Queued or running", self._service._agents, census.jobs),
            ("oldest_pending_age_seconds", "Of open calls and requests", known, census.oldest_wait),
            ("breaker_open", "Open breakers", known, dict.fromkeys(census.open_breakers, 1)),
        ):
            series: dict[tuple[str, ...], float] = {(each,): 0 for each in names}
            for capability, value in values.items():
                series[self._label(capability)[1:]] = value
            yield self._gauge(name, text, ["capability"], series)

    def _backpressure(self, census: Census) -> Iterator[GaugeMetricFamily]:
        reading = census.reading_history
        yield self._gauge("partitions_reading_history", "New work waits there", [], {(): reading})
        own = *self._service._workflows, *self._service._agents
        queued: dict[tuple[str, ...], float] = {(name,): 0 for name in own}
        queued |= {self._label(name)[1:]: count for name, count in census.queued.items()}
        yield self._gauge("queued_on_disk", "Work that waits for its turn", ["capability"], queued)
        waits = {
            self._label(each.capability)[1]: self._commonest_wait(each) for each in census.full
        }
        full: dict[tuple[str, ...], float] = {
            (name, waits.get(name, "")): name in waits for name in (*own, *waits)
        }
        text = "Whether a capability takes no more work"
        yield self._gauge("capability_full", text, ["capability", "waits_for"], full)

    def _commonest_wait(self, full: Full) -> str:
        if not full.waits:
            return "its handlers" if full.capability in self._service._agents else "its turn"
        return self._label(full.waits[0].callee)[1]

    def _observe_ends(
        self, kind: str, labels: tuple[str, str], status: Status, alike: list[Ended]
    ) -> None:
        _series(self._ended[kind], *labels, status).inc(len(alike))
        durations = self._durations[kind].series[labels]
        for ended in alike:
            durations.observe(ended.at - ended.began)
            if ended.outcome.usage and kind == "agent":  # a run's usage is that of its calls again
                for name, counter in self._spent.items():
                    counter.labels(*labels).inc(ended.outcome.usage.get(name, 0))

    def _start_at_zero(self, kind: str, capabilities: Iterable[str]) -> None:
        """`increase()` cannot see a counter's first step unless it was scraped at zero."""
        for labels in map(self._label, capabilities):
            for status in get_args(Status):
                self._ended[kind].labels(*labels, status)
            for counter in self._spent.values() if kind == "agent" else ():
                counter.labels(*labels)

    def _label(self, capability: str | None) -> tuple[str, str]:
        name = capability or ""
        if name not in self._names:
            name = name if len(self._names) < MAX_CAPABILITIES else _OTHER
            self._names[name] = None
            for counter in self._counted.values():
                counter.labels(self._service.name, name)
        return self._service.name, name

    def _gauge(
        self, name: str, text: str, labels: list[str], values: Mapping[tuple[str, ...], float]
    ) -> GaugeMetricFamily:
        gauge = GaugeMetricFamily(f"callmesh_{name}", text, labels=["service", *labels])
        for key, value in values.items():
            gauge.add_metric([self._service.name, *key], value)
        return gauge


@cache  # bounded by MAX_CAPABILITIES
def _series(metric: Counter, *labels: str) -> Counter:
    return metric.labels(*labels)
