"""What `callmesh doctor` looks at. It changes nothing."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from callmesh.core.state.directory import Directory
from callmesh.errors import BrokerUnreachable, SetupError, StoreDown
from callmesh.kafka import provision
from callmesh.kafka.checkup_runs import check_runs
from callmesh.kafka.clients import BAD_PROPERTY, Clients
from callmesh.kafka.cluster import Cluster, TopicInfo
from callmesh.kafka.encryption import check_as_client, check_store, users_of
from callmesh.kafka.findings import Finding, some
from callmesh.kafka.inspector import Inspector
from callmesh.kafka.negotiation import WANTED_REPLICAS, TopicPlan
from callmesh.kafka.tuning import Shortfall, number_in, shortfalls
from callmesh.service import Service
from callmesh.settings import Settings

_CONNECT_SECONDS = 3.0
_SCAN = "transaction.abort.timed.out.transaction.cleanup.interval.ms"
_DEFAULT_SCAN_MS = 10_000


def examine(settings: Settings, services: Sequence[Service]) -> Iterator[Finding]:
    """`services` are those that should be running. Any that has topics is looked at as well."""
    try:
        mesh = Inspector(Cluster(Clients(settings)))
    except (SetupError, BrokerUnreachable) as error:
        yield _from_error("brokers", error)
        return
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "brokers": partial(_brokers, mesh),
        "topics": partial(_topics, mesh, services),
        "takeover": partial(_takeover, mesh.cluster),
        "storage": partial(_storage, mesh),
        "capabilities": partial(_capabilities, mesh, services),
        "runs": partial(check_runs, mesh),
    }
    for name, check in checks.items():
        try:
            findings = list(check())
        except (SetupError, BrokerUnreachable, StoreDown) as error:
            findings = [_from_error(name, error)]
        yield from findings
        if name == "brokers" and findings[0].status == "problem":
            return  # every other check would wait for it in turn


def _brokers(mesh: Inspector) -> Iterator[Finding]:
    """Clients go on to the addresses that brokers advertise, which may not work from here."""
    addresses, properties = mesh.cluster.addresses, mesh.cluster.settings.properties
    if silent := [f"{host}:{port}" for host, port in addresses if not _answers(host, port)]:
        detail = f"the cluster advertises {some(silent)}, which cannot be reached from here"
        yield Finding("brokers", "problem", detail, "mend its advertised.listeners, or the network")
        return
    by_token = mesh.cluster.settings.oauth is not None
    protocol = properties.get("security.protocol", "sasl_ssl" if by_token else "plaintext").upper()
    login = f", as {properties['sasl.username']}" if "sasl.username" in properties else ""
    login = ", with a token" if by_token else login
    yield Finding("brokers", "ok", f"{len(addresses)} reached, over {protocol}{login}")
    if (known := mesh.cluster.brokers_known()) > len(addresses):
        detail = f"only {len(addresses)} of the {known} that hold replicas are up"
        yield Finding("brokers", "warning", detail, "bring the others back")


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def _topics(mesh: Inspector, services: Sequence[Service]) -> Iterator[Finding]:
    cluster = mesh.cluster
    known = {name: Service(name) for name in mesh.services()} | {s.name: s for s in services}
    plans = provision.shared_plans(cluster.settings)
    plans += [plan for s in known.values() for plan in provision.service_plans(cluster, s)]
    found = cluster.describe(plan.name for plan in plans)
    # The gateway and `dlq` make these when they first need them. No worker does.
    made_later = cluster.settings.topics.audit, cluster.settings.topics.handled
    histories = {mesh.topics.of(name, "history"): name for name in known}
    needed = dict.fromkeys(p.name for p in plans if p.name not in (*made_later, *histories))
    if missing := [name for name in needed if name not in found]:
        mend = "run `callmesh topics provision`, naming each MODULE:SERVICE"
        yield Finding("topics", "problem", f"missing: {some(missing)}", mend)
        return
    configs = cluster.configs(list(found))
    findings = list(_replication(cluster, found, configs))
    if old := [name for topic, name in histories.items() if topic not in found]:
        detail = f"{some(old)}: in format 1, so ended runs slow every takeover"
        mend = "run `callmesh topics provision --upgrade MODULE:SERVICE`, and restart the workers"
        findings.append(Finding("topics", "warning", detail, mend))
    for service in known.values():
        try:
            provision.check(cluster, service, found)
        except SetupError as error:
            findings.append(_from_error("topics", error))
    yield from dict.fromkeys(findings) or [Finding("topics", "ok", f"{len(found)} are as needed")]
    yield from _tuning([plan for plan in plans if plan.name in found], configs)


def _replication(
    cluster: Cluster, found: Mapping[str, TopicInfo], configs: Mapping[str, Mapping[str, str]]
) -> Iterator[Finding]:
    # A service that does not report it replicates in its own way, such as by majority.
    in_sync = {
        name: number_in(configs[name], "min.insync.replicas") or topic.replicas // 2 + 1
        for name, topic in found.items()
    }
    if stuck := [name for name, topic in found.items() if topic.in_sync < in_sync[name]]:
        detail = f"too few replicas are in sync to take writes: {some(stuck)}"
        yield Finding("topics", "problem", detail, "bring the brokers back")
    if thin := [name for name, topic in found.items() if topic.replicas < 3 or in_sync[name] < 2]:
        mend = "give them 3 replicas and min.insync.replicas=2"
        detail = f"one broker's loss can lose or stop {some(thin)}"
        has_three = cluster.brokers_known() >= WANTED_REPLICAS
        yield Finding("topics", "warning", detail, mend if has_three else f"on 3 brokers, {mend}")


def _tuning(
    plans: Sequence[TopicPlan], configs: Mapping[str, Mapping[str, str]]
) -> Iterator[Finding]:
    compacted = [plan.name for plan in plans if plan.config.get("cleanup.policy") == "compact"]
    if unsure := [name for name in compacted if "cleanup.policy" not in configs[name]]:
        detail = f"Kafka does not report the cleanup.policy of {some(unsure)}"
        yield Finding("topics", "warning", detail, "see that it is compact, or rows will be lost")
    topics: defaultdict[Shortfall, list[str]] = defaultdict(list)
    for plan in plans:
        for shortfall in shortfalls(plan.config, configs[plan.name]):
            topics[shortfall].append(plan.name)
    for (name, wanted, actual, cost), names in topics.items():
        detail = (
            f"{name} is {actual} on {some(names)}: {cost}"
            if actual
            else f"{name} is not reported for {some(names)}; if it is over {wanted}, {cost}"
        )
        yield Finding("tuning", "warning", detail, f"set it to {wanted}, if your service allows")


def _takeover(cluster: Cluster) -> Iterator[Finding]:
    """A new owner waits for a dead worker's open transaction, which only a broker's scan ends."""
    config, clients = cluster.broker_config(), cluster.clients
    least_ms = number_in(config, "group.min.session.timeout.ms")
    if least_ms is not None and least_ms > clients.session_seconds * 1000:
        # Only a warning, as the workers may have been given what this command was not.
        detail = f"group.min.session.timeout.ms is {least_ms:.0f}, so a worker cannot join as it is"
        mend = f"give the workers, and this command, -X session.timeout.ms={least_ms:.0f}"
        yield Finding("takeover", "warning", detail, mend)
    told_ms = number_in(config, _SCAN)
    scan_ms = _DEFAULT_SCAN_MS if told_ms is None else told_ms
    detail = (
        "a dead worker's open transaction can hold up its partitions for "
        f"{clients.transaction_seconds + scan_ms / 1000:g} s"
    )
    if told_ms is None:
        detail += f", if {_SCAN} is Kafka's {scan_ms:.0f}, which this login cannot read"
    else:
        detail += f", as {_SCAN} is {scan_ms:.0f}"
    if scan_ms > _DEFAULT_SCAN_MS:
        yield Finding("takeover", "warning", detail, "lower that on the brokers, to 1000")
    else:
        yield Finding("takeover", "ok", detail)


def _storage(mesh: Inspector) -> Iterator[Finding]:
    storage, directory = mesh.cluster.clients.storage, mesh.directory()
    check_as_client(directory, storage)
    check_store(directory, storage)
    if storage.ring:
        yield Finding("storage", "ok", f"values are encrypted with key {storage.ring.current.id}")
    if storage.bucket and users_of(storage.bucket):
        yield Finding("storage", "ok", f"big values go to {storage.bucket.url}")
    elif storage.bucket:
        detail = f"no worker of this namespace has used {storage.bucket.url}"
        yield Finding("storage", "warning", detail, "give them the same CALLMESH_BLOBS")


def _capabilities(mesh: Inspector, services: Sequence[Service]) -> Iterator[Finding]:
    directory, namespace = mesh.directory(), mesh.topics.namespace
    offered: dict[str, list[str]] = {service.name: [] for service in services}
    for entry in directory.serving():
        offered.setdefault(entry.service, []).append(entry.capability)
    workers = mesh.cluster.members([f"{namespace}.{name}" for name in offered])
    findings = [
        Finding(
            "capabilities",
            "problem",
            f"nobody serves {some(names) or 'anything'} of service {name}",
            "start a worker of it, or read its log",
        )
        for name, names in offered.items()
        if not workers[f"{namespace}.{name}"]
    ]
    findings += [
        Finding("capabilities", "warning", f"{name} is paused", f"callmesh agents resume {name}")
        for name in sorted(directory.paused)
    ]
    findings += _workers_in_trouble(directory)
    findings += _offered_twice(directory, services)
    if not offered:
        detail = f"no service has registered in namespace {namespace}"
        findings.append(Finding("capabilities", "warning", detail, "start a worker, or check -n"))
    yield from findings or [Finding("capabilities", "ok", f"{len(directory.serving())} are served")]


def _workers_in_trouble(directory: Directory) -> Iterator[Finding]:
    for condition in directory.conditions(time.time()):
        mend = (
            "if it lasts, check the brokers and the worker's link to them"
            if condition.recovering
            else "find why it died; a request that is to blame will be in `callmesh dlq list`"
        )
        detail = f"a worker of {condition.service} is {', and '.join(condition.notes)}"
        yield Finding("capabilities", "warning", detail, mend)


def _offered_twice(directory: Directory, services: Sequence[Service]) -> Iterator[Finding]:
    """`services` count even before they have registered."""
    offering: defaultdict[str, set[str]] = defaultdict(set)
    for entry in directory.registrations.values():
        offering[entry.capability].add(entry.service)
    for service in services:
        for name in *service._agents, *service._workflows:
            offering[name].add(service.name)
    for name, offers in sorted(offering.items()):
        if len(offers) > 1:
            chosen = directory.find(name)
            detail = f"{name} is offered by services {' and '.join(sorted(offers))}, and calls go "
            detail += f"to the last to start{f', now {chosen.service}' if chosen else ''}"
            mend = "rename it in one, or take it out of one and start a worker of that service"
            yield Finding("capabilities", "warning", detail, mend)


def _from_error(check: str, error: Exception) -> Finding:
    """Our errors end with their remedy."""
    detail, colon, mend = str(error).rpartition(": ")
    if str(error).startswith(BAD_PROPERTY):  # in librdkafka's words
        return Finding(check, "problem", str(error), "correct it, or the file that it names")
    return Finding(check, "problem", detail, mend) if colon else Finding(check, "problem", mend)
