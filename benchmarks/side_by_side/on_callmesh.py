"""triage-5 on callmesh: a client, and the workers of one of `services.MESHES`."""

import json
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import Any

import psutil
from confluent_kafka.admin import AdminClient

from benchmarks.side_by_side import measuring, services
from callmesh import Client
from callmesh.cli.output import say
from callmesh.kafka.reader import Reader, from_beginning
from callmesh.launch import Launcher
from callmesh.settings import Settings

TWO_WORKERS = "two_workers"  # the one mode that is not simply the name of a mesh
_JOIN_SECONDS = 60


@contextmanager
def workers(brokers: str, mesh: str = "six_default", **settings: Any) -> Iterator[Launcher]:
    """One for each service, in a namespace of their own."""
    namespace = f"bench-{uuid.uuid4().hex[:8]}"
    targets = {each.name: _target(mesh, each.name) for each in services.MESHES[mesh]}
    with tempfile.TemporaryDirectory() as folder:
        chosen = Settings(brokers=brokers, namespace=namespace, state_dir=folder, **settings)
        with Launcher(chosen, say, Path(folder)) as launcher:
            launcher.start_workers(targets, {})
            yield launcher


def _target(mesh: str, service: str) -> str:
    return f"{services.__name__}:{mesh}_{service}"


def _add_worker(launcher: Launcher, target: str) -> None:
    """Returns once the two workers' heartbeats say that they share the partitions."""
    launcher.start("second", ["-m", "callmesh", "worker", target, "--metrics-port=0"], {})
    cluster, until = launcher.connect(), time.monotonic() + _JOIN_SECONDS
    shares: set[tuple[int, ...]] = set()
    registry = from_beginning(cluster, cluster.settings.topics.registry)
    with closing(Reader(cluster, registry)) as news:
        while len(shares) < 2:
            if time.monotonic() > until:
                raise SystemExit(f"the second worker got no partition in {_JOIN_SECONDS} s")
            launcher.check()
            said = (json.loads(record.value or b"{}").get("owns", ()) for record in news.poll())
            shares |= {tuple(each) for each in said if 0 < len(each) < cluster.settings.partitions}


def worker_of(launcher: Launcher, service: str) -> psutil.Process:
    return next(psutil.Process(p.child.pid) for p in launcher._programs if p.child.name == service)


def client_of(launcher: Launcher) -> Client:
    return Client._from(launcher.settings)


def submitting_by(client: Client) -> measuring.Submit:
    async def submit(ticket_id: str, ticket: str, seconds: float) -> str:
        work = services.Work(inputs=[ticket], seconds=seconds)
        return await client.call(services.triage, work, id=ticket_id)

    return submit


@asynccontextmanager
async def runtime(mode: str, brokers: str, **settings: Any) -> AsyncIterator[measuring.Submit]:
    mesh = "one_read_only" if mode == TWO_WORKERS else mode
    with workers(brokers, mesh, **settings) as launcher:
        if mode == TWO_WORKERS:
            _add_worker(launcher, _target(mesh, "supervisor"))
        async with client_of(launcher) as client:
            yield submitting_by(client)
    # The broker outlasts the turn, and each peer's server does not.
    admin, prefix = AdminClient({"bootstrap.servers": brokers}), f"{launcher.settings.namespace}."
    topics = [name for name in admin.list_topics().topics if name.startswith(prefix)]
    for deletion in admin.delete_topics(topics).values():
        deletion.result()


if __name__ == "__main__":
    measuring.main(runtime)
