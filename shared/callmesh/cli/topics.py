"""`callmesh topics`."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from callmesh.cli import acls, options, resize
from callmesh.cli.output import EXIT_USAGE, fail, plain, print_json, print_rows, say, to_json

if TYPE_CHECKING:
    from callmesh.kafka.cluster import Cluster, TopicInfo
    from callmesh.kafka.inspector import Inspector
    from callmesh.kafka.negotiation import TopicPlan
    from callmesh.protocol.records import Record


@click.group(commands=[acls.acls, resize.resize])
def topics() -> None:
    """List, create, resize and read a namespace's topics, and print their ACLs."""


@topics.command("list")
@options.output_option
@options.with_inspector
def list_topics(mesh: "Inspector", output: str) -> None:
    """List the namespace's topics, and those that its workflows declare."""
    infos = mesh.cluster.describe(_our_topics(mesh))
    configs = mesh.cluster.configs(list(infos))
    rows = [
        {
            "topic": name,
            "partitions": info.partitions,
            "replicas": info.replicas,
            "cleanup": configs[name].get("cleanup.policy"),
        }
        for name, info in infos.items()
    ]
    columns = {name.upper(): name for name in ("topic", "partitions", "replicas", "cleanup")}
    print_rows(rows, output, columns, f"No topics in {mesh.topics.namespace}.")


@topics.command()
@click.argument("targets", metavar="[MODULE:SERVICE]...", nargs=-1)
@click.option(
    "--dry-run", is_flag=True, help="Only show what is missing, and how it would be made."
)
@click.option(
    "--upgrade", is_flag=True, help="Move the services to the newest format. There is no way back."
)
@options.partitions_option
@options.output_option
@options.with_inspector
def provision(
    mesh: "Inspector", targets: tuple[str, ...], dry_run: bool, upgrade: bool, output: str
) -> None:
    """Create the shared topics and those of the services, and check the ones that exist."""
    from callmesh.kafka import provision as rules
    from callmesh.loading import load_service

    cluster, services = mesh.cluster, [load_service(target) for target in targets]
    plans = {plan.name: plan for plan in rules.shared_plans(cluster.settings)}
    for service in services:
        history = upgrade or not rules.is_in_format_1(cluster, service.name)
        if not history:
            say(f"{service.name} stays in format 1: add --upgrade once no older worker is left.")
        own = rules.service_plans(cluster, service, history=history)
        plans |= {plan.name: plan for plan in own}
    found = existing = cluster.describe(plans)
    missing = [plan for plan in plans.values() if plan.name not in existing]
    if not dry_run:
        found = existing | cluster.create(missing)
        for service in services:
            rules.check(cluster, service, found)
    # Only ours: no login needs the right to read the settings of an input topic.
    configs = cluster.configs([name for name in found if plans[name].config])
    rows = {
        name: _row(plans[name], topic, configs.get(name, {}))
        | {"state": "exists" if name in existing else "created"}
        for name, topic in found.items()
    }
    for offer in _preview(cluster, missing) if dry_run else ():
        rows[offer.name] = _row(plans[offer.name], offer, offer.config) | {"state": "missing"}
    columns: dict[str, Any] = {n.upper(): n for n in ("topic", "partitions", "state", "replicas")}
    if any(row["without"] for row in rows.values()):
        columns["WITHOUT OUR"] = lambda row: ", ".join(row["without"])
    print_rows([rows[name] for name in plans], output, columns, "")


def _preview(cluster: "Cluster", missing: Sequence["TopicPlan"]) -> Sequence["TopicPlan"]:
    from callmesh.kafka.negotiation import DEFAULT_REPLICAS
    from callmesh.kafka.refusals import Denied

    try:
        return cluster.preview(missing)
    except Denied:
        say("This login may not create topics, so Kafka has not checked these plans.")
        return [replace(plan, replicas=DEFAULT_REPLICAS) for plan in missing]


def _row(
    plan: "TopicPlan", topic: "TopicInfo | TopicPlan", config: Mapping[str, str]
) -> dict[str, Any]:
    """`without` has the settings that we ask for, and that the topic does not have."""
    from callmesh.kafka.negotiation import WANTED_REPLICAS

    if plan.config and topic.replicas >= WANTED_REPLICAS:  # with fewer, one in sync is no news
        plan = plan.with_replicas(topic.replicas)
    return {
        "topic": plan.name,
        "partitions": topic.partitions,
        "replicas": topic.replicas if topic.replicas > 0 else None,
        "config": {name: config[name] for name in plan.config if name in config},
        "without": {name: v for name, v in plan.config.items() if config.get(name) != v},
    }


@topics.command()
@click.argument("names", metavar="[TOPIC]...", nargs=-1)
@click.option("--run", "run_id", help="Only the records of this run, and of the calls below it.")
@click.option("-f", "--follow", is_flag=True, help="Keep waiting for new records.")
@click.option("--from-end", is_flag=True, help="Skip what is there, and follow.")
@click.option("--limit", type=click.IntRange(1), help="Stop after so many.")
@options.output_option
@options.with_inspector
def tail(
    mesh: "Inspector",
    names: tuple[str, ...],
    run_id: str | None,
    follow: bool,
    from_end: bool,
    limit: int | None,
    output: str,
) -> None:
    """Print committed records, decoded.

    TOPIC may leave out the namespace, as in `supervisor.replies`. With none, it reads all of
    the namespace's topics but the registry, the state and the history.
    """
    from callmesh.views.records import RunFilter, decode_record

    if output == "json" and (follow or from_end) and limit is None:
        raise click.UsageError("a JSON array would never end: use -o jsonl, or --limit")
    records = _read(mesh, _resolve(mesh, names), from_end, follow or from_end)
    decoded: Iterator[dict[str, Any]] = map(decode_record, records)
    if run_id is not None:
        decoded = filter(RunFilter(*_tree_of(mesh, run_id)), decoded)
    decoded = itertools.islice(decoded, limit)
    if output == "json":
        print_json(list(decoded), output)
        return
    for record in decoded:
        print_json(record, output) if output == "jsonl" else click.echo(_line(record))


def _our_topics(mesh: "Inspector") -> list[str]:
    topics, entries = mesh.topics, mesh.directory().registrations.values()
    shared = {topics.registry, topics.events, topics.dlq, topics.handled, topics.client_replies}
    declared = {name for entry in entries for name in (entry.input_topic, entry.output_topic)}

    def is_ours(name: str) -> bool:
        rest = name.removeprefix(f"{topics.namespace}.")
        return (
            name in shared | declared
            or bool(topics.split(name))
            or (rest != name and "." not in rest)
        )

    return list(filter(is_ours, mesh.cluster.topic_names()))


def _resolve(mesh: "Inspector", names: tuple[str, ...]) -> list[str]:
    if not names:
        ours = _our_topics(mesh)
        return [
            name
            for name in ours
            if name != mesh.topics.registry and not name.endswith((".state", ".history"))
        ]
    existing, resolved = set(mesh.cluster.topic_names()), []
    for name in names:
        found = [full for full in (f"{mesh.topics.namespace}.{name}", name) if full in existing]
        if not found:
            fail(f"there is no topic {name}: see `callmesh topics list`", EXIT_USAGE)
        resolved.append(found[0])
    return resolved


def _tree_of(mesh: "Inspector", run_id: str) -> tuple[str, set[str]]:
    """The run's id, and the ids of the calls known to be below it."""
    try:
        place = mesh.locate(run_id, or_key=True)
    except LookupError:
        return run_id, set()  # it may be long gone, or yet to come
    if place.view is None:
        return place.call_id, set()
    below = {place.call_id}
    for event in mesh.events_of_run(place.view):
        if event.parent in below:
            below.add(event.call_id)
    return place.call_id, below


def _read(mesh: "Inspector", names: list[str], from_end: bool, follow: bool) -> Iterator["Record"]:
    from callmesh.kafka.reader import Reader, from_beginning

    starts = from_beginning(mesh.cluster, *names)
    starts = mesh.cluster.ends(starts) if from_end else starts
    lacks_ring = mesh.cluster.settings.keys is None
    with closing(Reader(mesh.cluster, starts, sealed=lacks_ring)) as reader:
        while follow or not reader.caught_up:
            yield from sorted(reader.poll(), key=lambda record: record.timestamp)


def _line(record: dict[str, Any]) -> str:
    at = datetime.fromtimestamp(min(record["timestamp"], 2**37)).strftime("%H:%M:%S.%f")[:-3]
    where = f"{record['topic']}[{record['partition']}]@{record['offset']}"
    parts = [at, where, to_json(record["key"]), to_json(record["value"])]
    return plain("  ".join([*parts, *([to_json(record["headers"])] if record["headers"] else [])]))
