"""How long one tenant's call waits behind another's backlog, and what `fair_by` costs.

The backlog is written in one go. As soon as Kafka has it all, another tenant's call is written to
the end of each partition, and the longest wait counts. So the worker has read little of the backlog
by then. The meshes with and without `fair_by` take turns.
"""

import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple, get_args

import click
from confluent_kafka import Producer

from benchmarks.environment import use_defaults
from benchmarks.sharing import services
from benchmarks.side_by_side.report import table
from callmesh.cli.output import say
from callmesh.kafka.clients import produce
from callmesh.kafka.reader import Reader, from_beginning
from callmesh.launch import Launcher
from callmesh.local.broker import LocalBroker
from callmesh.protocol.headers import ReplyAddress
from callmesh.protocol.messages import Request
from callmesh.protocol.names import partition_of
from callmesh.protocol.records import Record
from callmesh.settings import Settings

Route = Literal["Calls to an agent", "Calls to a workflow", "Records for a workflow"]

_MOST_WAIT_SECONDS, _MOST_COST = 2.0, 0.15
_PATIENCE_SECONDS = 600


class Turn(NamedTuple):
    written_in: float
    waited: float
    per_second: float


class Desk:
    """One worker, and what it takes to flood it."""

    def __init__(self, launcher: Launcher, route: Route) -> None:
        self._launcher, self._route = launcher, route
        self._settings, self._cluster = launcher.settings, launcher.connect()
        self._producer = Producer({"bootstrap.servers": self._settings.brokers, "linger.ms": 20})
        self._sent = 0

    def flood(self, count: int, tenants: int) -> Turn:
        chance, topics = random.Random(self._sent), self._settings.topics
        backlog = [self._record(f"big-{chance.randrange(tenants)}") for _ in range(count)]
        is_agent = self._route == "Calls to an agent"
        ends = topics.client_replies if is_agent else services.RESULTS._resolve(topics.namespace)
        starts = self._cluster.ends(from_beginning(self._cluster, ends))
        with closing(Reader(self._cluster, starts)) as reader:
            others = [self._record_on(n) for n in range(self._settings.partitions)]
            began = time.time()
            self._write(backlog)
            sent_at = time.time()
            self._write(others)
            outputs = self._outputs(reader, count + len(others))
        waited = max(at for name, at in outputs.items() if name.startswith("small")) - sent_at
        return Turn(sent_at - began, waited, count / (time.time() - began))

    def _write(self, records: list[Record]) -> None:
        for record in records:
            produce(self._producer, record)
        if self._producer.flush(_PATIENCE_SECONDS):
            raise SystemExit("Kafka has not taken the backlog")

    def _record_on(self, partition: int) -> Record:
        while (record := self._record(f"small{partition}")).partition != partition:
            pass
        return record

    def _record(self, tenant: str) -> Record:
        self._sent += 1
        topics, name = self._settings.topics, f"{tenant}-{self._sent}"
        job = {"tenant": tenant, "number": self._sent, "text": os.urandom(500).hex()}
        partition = partition_of(name, self._settings.partitions)
        if self._route == "Records for a workflow":
            topic = services.JOBS._resolve(topics.namespace)
            return Record(topic, partition, name.encode(), json.dumps(job).encode())
        request = Request(capability=services.work.name, call_id=name, input=job)
        address = ReplyAddress(topic=topics.client_replies, partition=0)
        headers = address.request_headers() if self._route == "Calls to an agent" else ()
        topic = topics.of("desk", "requests")
        return Record(topic, partition, name.encode(), request.encode(), headers)

    def _outputs(self, reader: Reader, count: int) -> dict[str, float]:
        outputs: dict[str, float] = {}
        until = time.monotonic() + _PATIENCE_SECONDS
        while len(outputs) < count:
            self._launcher.check()
            if time.monotonic() > until:
                raise SystemExit(f"only {len(outputs):,} of {count:,} calls have ended")
            for record in reader.poll():
                outputs[(record.key or b"").decode()] = float(
                    json.loads(record.value or b"")["output"]
                )
        return outputs


@contextmanager
def desk(brokers: str, route: Route, variant: str) -> Iterator[Desk]:
    kind = "agent" if route == "Calls to an agent" else "workflow"
    namespace = f"{variant}-{os.urandom(4).hex()}"
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(brokers=brokers, namespace=namespace, state_dir=folder)
        with Launcher(settings, say, Path(folder)) as launcher:
            launcher.start_workers({"desk": f"{services.__name__}:{variant}_{kind}"}, {})
            yield Desk(launcher, route)


class Figures(NamedTuple):
    waits: dict[str, list[float]]
    rates: dict[str, list[float]]

    @property
    def cost(self) -> float:
        pairs = zip(self.rates["fair"], self.rates["plain"], strict=True)
        return median(1 - fair / plain for fair, plain in pairs)


def measure(brokers: str, route: Route, backlog: int, tenants: int, rounds: int) -> Figures:
    figures = Figures({"fair": [], "plain": []}, {"fair": [], "plain": []})
    with ExitStack() as stack:
        desks = [(each, stack.enter_context(desk(brokers, route, each))) for each in figures.rates]
        for _, each in desks:
            each.flood(backlog // 4, tenants)  # to warm the broker up
        for _ in range(rounds):
            for variant, each in desks:
                turn = each.flood(backlog, tenants)
                figures.waits[variant].append(turn.waited)
                figures.rates[variant].append(turn.per_second)
                say(
                    f"{route}, {variant}: written in {turn.written_in:.1f} s, "
                    f"waited {turn.waited:.2f} s, {turn.per_second:,.0f} a second"
                )
            desks.reverse()
    return figures


@click.command(help=__doc__)
@click.option("--backlog", default=20_000, show_default=True, type=click.IntRange(100))
@click.option("--tenants", default=1, show_default=True, help="That share the backlog.")
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1, 99))
@click.option("--route", "routes", multiple=True, type=click.Choice(get_args(Route)))
def main(backlog: int, tenants: int, rounds: int, routes: tuple[Route, ...]) -> None:
    use_defaults()
    with LocalBroker() as broker:
        found = {
            p: measure(broker.address, p, backlog, tenants, rounds)
            for p in routes or get_args(Route)
        }
    rows = [
        [
            route,
            f"{median(waits['plain']):.1f}",
            f"{median(waits['fair']):.2f} ({max(waits['fair']):.2f})",
            f"{median(rates['plain']):,.0f}",
            f"{median(rates['fair']):,.0f}",
            f"{found[route].cost:.0%}",
        ]
        for route, (waits, rates) in found.items()
    ]
    heads = "Wait without, s", "Wait with (worst)", "A second without", "With", "Cost"
    click.echo(table([f"Behind {backlog:,}", *heads], rows))
    for route, figures in found.items():
        if max(figures.waits["fair"]) > _MOST_WAIT_SECONDS or figures.cost > _MOST_COST:
            raise SystemExit(
                f"MISSED: {route} may wait {_MOST_WAIT_SECONDS:g} s, and cost {_MOST_COST:.0%}"
            )


if __name__ == "__main__":
    main()
